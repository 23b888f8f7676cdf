"""Applies a policy to each step: how deep to draft, how much of that to verify, and what to learn from it."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from drafter.base import Proposal
from spec.calibration import Calibration
from spec.costs import POINT_RATE, Curve, Load, Profile, load_of
from spec.policy import Fixed
from spec.request import Request, Seconds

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
        (-chance, place, line) for line, chances in enumerate(survivals) for place, chance in enumerate(chances)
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


class Steady:
    """For the policies that learn nothing."""

    paused = False

    def __init__(self, policy: Fixed) -> None:
        self.policy = policy

    def depth(self, requests: Sequence[Request], most: int) -> int:
        return most

    def lengths(self, proposals: Mapping[Request, Proposal]) -> list[int]:
        return [self.policy.length(proposal) for proposal in proposals.values()]

    def learn(self, proposals: Mapping[Request, Proposal], seconds: Seconds | None) -> None:
        pass


@dataclass
class Place:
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
class Record:
    """What has been seen under one load."""

    target: Curve  # with the host's time
    drafter: Curve = field(default_factory=Curve)
    places: dict[int, Place] = field(default_factory=lambda: defaultdict(Place))
    verifying: list[float] = field(default_factory=list)  # the two curves and the best depth, as last revised
    drafting: list[float] = field(default_factory=list)
    depth: int = 1
    close: bool = False  # whether drafting barely pays
    steps: int = 0
    plain_at: int = 0  # the last step of one row a request
    probe_at: int = 0  # while drafting is paused, the step that tries again


class Scheduler:
    """policy=auto. `stretch` makes the target seem that many times as slow, as a paced sweep does."""

    record: Record  # of the last step's load

    def __init__(self, profile: Profile, stretch: float = 1.0) -> None:
        self.profile, self.stretch = profile, stretch
        self.records: dict[Load, Record] = {}
        self.calibrations: dict[tuple[str, float], Calibration] = defaultdict(Calibration)
        self.paused = self.probing = self.revising = False
        self.spacing = 1

    def _calibration(self, request: Request) -> Calibration:
        sampling = request.sampling
        return self.calibrations["ratio" if sampling.rejects else "match", round(sampling.temperature * 4) / 4]

    def depth(self, requests: Sequence[Request], most: int) -> int:
        """How many drafts to ask for."""
        load = load_of(len(requests), sum([request.consumed for request in requests]))
        if load not in self.records:
            self.records[load] = Record(self.profile.curves.setdefault(load, Curve()))
            # A crowd passes through many loads, too briefly to try each. A longer context makes no draft cheaper.
            grown = self.records.get((load[0], load[1] - 1))
            if self.paused and (len(requests) > 4 or grown is self.record):
                self.records[load].probe_at = FIRST_PAUSE
        self.record = record = self.records[load]
        record.steps += 1
        self.spacing = -(-len(requests) // 4)  # many requests teach as much in fewer steps
        self.paused, self.probing = record.steps < record.probe_at, record.steps == record.probe_at
        due = record.steps - record.plain_at > (CLOSE_REMEASURE if record.close and not self.probing else REMEASURE)
        if self.paused or not record.target.knows(0) or due:
            record.probe_at += self.probing
            self.drafts, self.probing = 0, False
            return 0
        # Python runs slowly on the caches that a step leaves, so a settled plan is revised only now and then.
        settled = record.places[most].rounds * len(requests) >= FIRST_ROUNDS
        self.revising = self.probing or not settled or record.steps % REVISE == 0 or len(record.verifying) != most + 1
        if self.revising:
            record.verifying, record.drafting = (
                record.target.table(most, TREND * (len(requests) > 2 or load[1] >= LONG)),
                record.drafter.table(most),
            )
        if self.probing:
            self.drafts = min(PROBE_DRAFTS if self.spacing == 1 else 1, most)
        elif len(requests) > 2 and not record.target.knows(1):  # whole blocks for many could cost many steps
            self.drafts, self.revising = 1, True
        elif record.steps % (EXPLORE * self.spacing) == 0 or not settled:
            self.drafts = most
        else:
            self.drafts = min(record.depth, most)
        return self.drafts

    def _best(self) -> tuple[float, int]:
        """The best speedup that the places' records promise, and its depth."""
        verifying, tokens, best = self.record.verifying, 1.0, (0.0, 1)
        seconds = verifying[0]
        for depth in range(1, len(verifying)):
            place = self.record.places[depth]
            tokens += place.accepted
            seconds += place.verified * (verifying[depth] - verifying[depth - 1])
            best = max(best, (tokens * verifying[0] / (seconds + self.record.drafting[depth]), depth))
        return best

    def lengths(self, proposals: Mapping[Request, Proposal]) -> list[int]:
        offered = [min(len(proposal.tokens), self.drafts) for proposal in proposals.values()]
        if self.probing:
            return offered
        verifying, count, spent = [*self.record.verifying, 0.0], len(proposals), self.record.drafting[self.drafts]

        def seconds(drafts: int) -> float:
            each, extra = divmod(drafts, count)
            return spent + verifying[each] + extra / count * (verifying[each + 1] - verifying[each])

        survivals = [self._calibration(request).survival(p)[: self.drafts] for request, p in proposals.items()]
        early_stop = any(request.sampling.rejects for request in proposals)
        lengths = schedule(survivals, seconds, early_stop, ROW_STEP if count > 1 else 1)
        if self.record.steps % (EXPLORE * self.spacing) == 0:  # a width that once seemed dear is measured again
            lengths = [min(length + 1, most) for length, most in zip(lengths, offered, strict=True)]
        return lengths

    def learn(self, proposals: Mapping[Request, Proposal], seconds: Seconds | None) -> None:
        """Called once the rounds are committed. A step that also ran a prompt has no `seconds`."""
        record = self.record
        if self.paused and record.steps % EXPLORE:
            return
        rounds = [request.rounds[-1] for request in proposals]
        verified = sum([len(round.draft) for round in rounds])
        if not verified:
            record.plain_at = record.steps
        if seconds:
            rate = CLOSE_RATE if record.close and not self.paused else POINT_RATE
            record.target.add(verified and verified / len(rounds), seconds.target * self.stretch + seconds.host, rate)
            self.profile.save()
        if not rounds:
            return
        if seconds and not self.probing:  # a probe's time includes the rows that waited
            record.drafter.add(self.drafts, seconds.draft + seconds.observe)
        for request, proposal in proposals.items():
            if self.probing:
                self._calibration(request).doubt()
            self._calibration(request).learn(proposal, verdicts(request, proposal))
        for place in range(1, self.drafts + 1):
            sent, kept = sum([len(r.draft) >= place for r in rounds]), sum([r.accepted >= place for r in rounds])
            record.places[place].add(sent / len(rounds), kept / len(rounds), record.steps)
        if self.revising:
            speedup, record.depth = self._best()
            record.close = len(rounds) == 1 and speedup < CLOSE
            if (
                record.places[1].rounds * len(rounds) >= FIRST_ROUNDS
                and record.places[1].rounds > 2
                and speedup < (SLACK if self.spacing == 1 else CROWDED_SLACK)
            ):
                record.probe_at = record.steps + 1 + self._pause()

    def _pause(self) -> int:
        """In steps. It is a power of two, so that the rows that wait come in few shapes."""
        drafts, plain = min(PROBE_DRAFTS, len(self.record.verifying) - 1), self.record.verifying[0]
        excess = (self.record.verifying[drafts] + self.record.drafting[drafts]) / plain - 1
        return min(1 << math.ceil(math.log2(max(excess / PROBE_SHARE, 1))), LONGEST_PAUSE)


def verdicts(request: Request, proposal: Proposal) -> list[bool]:
    """Whether each draft that was reached passed. Under `match`, the target's own token judges one more for free."""
    round = request.rounds[-1]
    if request.finish_reason:  # the round may have been cut short
        return []
    judged = min(round.length, len(round.draft)) if request.sampling.rejects else round.length
    tokens = request.tokens[len(request.tokens) - round.length :][:judged]
    return [draft == token for draft, token in zip(proposal.tokens, tokens, strict=False)]
