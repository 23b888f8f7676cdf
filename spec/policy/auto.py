"""policy=auto: the statistics by which it chooses how deep to draft, how much to verify, and when to pause."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from drafter.base import Proposal
from spec.engine.request import Request
from spec.policy.base import Fixed, Planner, StepResult
from spec.policy.calibration import Calibration
from spec.policy.costs import POINT_RATE, Curve, Load, Profile, identity_of, load_of
from target.models.target import Target

MEMORY, BOLDEST = 40, 0.2  # steps over which a place's record fades, and the most that one round counts for
FIRST_ROUNDS = 6  # under a new load, before drafting may pause
# Drafting pauses when it would reach less than this share of the plain speed. For many requests it must gain, as their
# steps come in more shapes, and the curves leave out the time to record those.
SLACK, CROWDED_SLACK = 0.99, 1.06
PROBE_SHARE, LONGEST_PAUSE = 0.005, 256  # of the time, to spend on trying again; in steps
PROBE_DRAFTS, FIRST_PAUSE = 2, 64
FEW, ROW_STEP = 8, 4  # past that many rows, a step's rows come in multiples, as each new width must be recorded
TREND, LONG = 0.7, 4  # for many requests, or from 2,048 tokens on, a width that is too dear costs too much to try
REVISE, EXPLORE, REMEASURE = 4, 12, 256  # steps between plans, between whole blocks, and between plain steps
# Below this speedup, a cost that is a little out decides wrongly, and a plain step loses next to nothing. So one comes
# every few steps, and the curve's shape follows them at this rate.
CLOSE, CLOSE_REMEASURE, CLOSE_RATE = 1.15, 3, 0.2


def schedule(
    survivals: Sequence[Sequence[float]], seconds: Callable[[int], float], early_stop: bool, multiple: int = 1
) -> list[int]:
    """The DSpark paper's scheduler: the drafts to verify for each request, given a step's seconds by total drafts.

    It admits drafts in order of their chance. A draft's chance depends on the one before it, so to look past the first
    that lowers the speed would bias the ratio rule. `match` emits only the target's samples, and allows any cut.
    Then it can also keep to cuts whose rows are a `multiple`.
    """
    order = sorted(
        (-chance, position, line) for line, chances in enumerate(survivals) for position, chance in enumerate(chances)
    )
    tokens, admitted = float(len(survivals)), 0
    best = tokens / seconds(0)
    for count, (minus, _, _) in enumerate(order, 1):
        tokens -= minus
        if not early_stop and (rows := len(survivals) + count) > FEW and rows % multiple:
            continue
        if (speed := tokens / seconds(count)) > best:
            best, admitted = speed, count
        elif early_stop:
            break
    lengths = [0] * len(survivals)
    for _, _, line in order[:admitted]:
        lengths[line] += 1
    return lengths


@dataclass
class PositionStats:
    """The recent means of one place in the block, for each request and round that drafted it."""

    verified: float = 0.0
    accepted: float = 0.0
    rounds: int = 0
    step: int = 0  # when it was last drafted

    def add(self, verified: float, accepted: float, step: int) -> None:
        self.rounds += 1
        weight = max(min((step - self.step) / MEMORY, BOLDEST), 1 / self.rounds)
        self.verified += weight * (verified - self.verified)
        self.accepted += weight * (accepted - self.accepted)
        self.step = step


@dataclass
class LoadStats:
    """What has been seen under one load."""

    target: Curve  # with the host's time
    drafter: Curve = field(default_factory=Curve)
    positions: dict[int, PositionStats] = field(default_factory=lambda: defaultdict(PositionStats))
    verifying: list[float] = field(default_factory=list)  # the two curves and the best depth, as last revised
    drafting: list[float] = field(default_factory=list)
    depth: int = 1
    close: bool = False  # whether drafting barely pays
    steps: int = 0
    plain_at: int = 0  # the last step of one row a request
    probe_at: int = 0  # while drafting is paused, the step that tries again


@dataclass(frozen=True)
class Auto(Fixed):
    """Verifies as many of at most k drafts as pay on this machine, and stops drafting where none do."""

    adapts = True

    def planner(self) -> Planner:
        return AutoPlanner()


class AutoPlanner(Planner):
    """Learns the cost of each width and the chance of each draft, apart for each load."""

    stats: LoadStats  # of the last step's load

    def __init__(self) -> None:
        self.profile = Profile()
        self.by_load: dict[Load, LoadStats] = {}
        self.calibrations: dict[tuple[str, float], Calibration] = defaultdict(Calibration)
        self.paused = self.probing = self.revising = False
        self.spacing = 1

    def bind(self, target: Target) -> None:
        self.profile = Profile(identity_of(target))

    def _calibration(self, request: Request) -> Calibration:
        return self.calibrations[request.rule.name, round(request.sampling.temperature * 4) / 4]

    def depth(self, requests: Sequence[Request], most: int) -> int:
        load = load_of(len(requests), sum([len(request.tokens) - 1 for request in requests]))
        if load not in self.by_load:
            self.by_load[load] = LoadStats(self.profile.curves.setdefault(load, Curve()))
            # A crowd passes through many loads, too briefly to try each. A longer context makes no draft cheaper.
            grown = self.by_load.get((load[0], load[1] - 1))
            if self.paused and (len(requests) > 4 or grown is self.stats):
                self.by_load[load].probe_at = FIRST_PAUSE
        self.stats = stats = self.by_load[load]
        stats.steps += 1
        self.spacing = -(-len(requests) // 4)  # many requests teach as much in fewer steps
        self.paused, self.probing = stats.steps < stats.probe_at, stats.steps == stats.probe_at
        due = stats.steps - stats.plain_at > (CLOSE_REMEASURE if stats.close and not self.probing else REMEASURE)
        if self.paused or not stats.target.knows(0) or due:
            stats.probe_at += self.probing
            self.drafts, self.probing = 0, False
            return 0
        # Python runs slowly on the caches that a step leaves, so a settled plan is revised only now and then.
        settled = stats.positions[most].rounds * len(requests) >= FIRST_ROUNDS
        self.revising = self.probing or not settled or stats.steps % REVISE == 0 or len(stats.verifying) != most + 1
        if self.revising:
            stats.verifying, stats.drafting = (
                stats.target.table(most, TREND * (len(requests) > 2 or load[1] >= LONG)),
                stats.drafter.table(most),
            )
        if self.probing:
            self.drafts = min(PROBE_DRAFTS if self.spacing == 1 else 1, most)
        elif len(requests) > 2 and not stats.target.knows(1):  # whole blocks for many could cost many steps
            self.drafts, self.revising = 1, True
        elif stats.steps % (EXPLORE * self.spacing) == 0 or not settled:
            self.drafts = most
        else:
            self.drafts = min(stats.depth, most)
        return self.drafts

    def _best(self) -> tuple[float, int]:
        """The best speedup that the places' records promise, and its depth."""
        verifying, tokens, best = self.stats.verifying, 1.0, (0.0, 1)
        seconds = verifying[0]
        for depth in range(1, len(verifying)):
            position = self.stats.positions[depth]
            tokens += position.accepted
            seconds += position.verified * (verifying[depth] - verifying[depth - 1])
            best = max(best, (tokens * verifying[0] / (seconds + self.stats.drafting[depth]), depth))
        return best

    def select(self, proposals: Mapping[Request, Proposal]) -> list[Proposal]:
        if self.probing:
            return list(proposals.values())
        verifying, count, spent = [*self.stats.verifying, 0.0], len(proposals), self.stats.drafting[self.drafts]

        def seconds(drafts: int) -> float:
            each, extra = divmod(drafts, count)
            return spent + verifying[each] + extra / count * (verifying[each + 1] - verifying[each])

        survivals = [self._calibration(request).survival(p) for request, p in proposals.items()]
        early_stop = not all(request.rule.allows_lookahead for request in proposals)
        lengths = schedule(survivals, seconds, early_stop, ROW_STEP if count > 1 else 1)
        if self.stats.steps % (EXPLORE * self.spacing) == 0:  # a width that once seemed dear is measured again
            lengths = [length + 1 for length in lengths]
        return [proposal.prefix(length) for proposal, length in zip(proposals.values(), lengths, strict=True)]

    def learn(self, result: StepResult) -> None:
        stats, proposals, seconds = self.stats, result.proposals, result.seconds
        if self.paused and stats.steps % EXPLORE:
            return
        rounds = list(result.rounds.values())
        verified = sum([len(round.draft) for round in rounds])
        if not verified:
            stats.plain_at = stats.steps
        if seconds:
            rate = CLOSE_RATE if stats.close and not self.paused else POINT_RATE
            stats.target.add(verified and verified / len(rounds), seconds.target + seconds.host, rate)
            self.profile.save()
        if not rounds:
            return
        if seconds and not self.probing:  # a probe's time includes the rows that waited
            stats.drafter.add(self.drafts, seconds.draft + seconds.observe)
        for request, proposal in proposals.items():
            if self.probing:
                self._calibration(request).doubt()
            self._calibration(request).learn(proposal, verdicts(request, proposal))
        for position in range(1, self.drafts + 1):
            sent, kept = sum([len(r.draft) >= position for r in rounds]), sum([r.accepted >= position for r in rounds])
            stats.positions[position].add(sent / len(rounds), kept / len(rounds), stats.steps)
        if self.revising:
            speedup, stats.depth = self._best()
            stats.close = len(rounds) == 1 and speedup < CLOSE
            if (
                stats.positions[1].rounds * len(rounds) >= FIRST_ROUNDS
                and stats.positions[1].rounds > 2
                and speedup < (SLACK if self.spacing == 1 else CROWDED_SLACK)
            ):
                stats.probe_at = stats.steps + 1 + self._pause()

    def _pause(self) -> int:
        """In steps. It is a power of two, so that the rows that wait come in few shapes."""
        drafts, plain = min(PROBE_DRAFTS, len(self.stats.verifying) - 1), self.stats.verifying[0]
        excess = (self.stats.verifying[drafts] + self.stats.drafting[drafts]) / plain - 1
        return min(1 << math.ceil(math.log2(max(excess / PROBE_SHARE, 1))), LONGEST_PAUSE)


def verdicts(request: Request, proposal: Proposal) -> list[bool]:
    """Whether each draft that was reached passed. Under `match`, the target's own token judges one more for free."""
    round = request.rounds[-1]
    if request.finish_reason:  # the round may have been cut short
        return []
    judged = round.length if request.rule.keeps_text else min(round.length, len(round.draft))
    tokens = request.tokens[len(request.tokens) - round.length :][:judged]
    return [draft == token for draft, token in zip(proposal.tokens, tokens, strict=False)]
