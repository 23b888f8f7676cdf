"""policy=auto: the statistics by which it chooses how deep to draft, how much to verify, and when to pause.

- Chances are the drafter's confidences, calibrated as rounds come in, or else the acceptance observed. When sampling
  under `verify.rule=match`, they also weigh how clearly the target's noise favours each draft, even with no confidence
  head.
- Verifying follows the DSpark paper's scheduler, which admits all requests' drafts in order of chance, and keeps the
  count with the most expected tokens a second.
- Depth is what has paid best over about 40 steps. Whole blocks and plain steps come now and then, to keep costs fresh.
  While the speedup stays above 1.25, only one step in four is learnt from, and counted here.
- It pauses below 0.99 of the plain speed, or 1.06 with over four requests, whose many shapes must each be recorded.
  Trying again then takes about 0.5% of the time, but comes after 8 steps where drafting has usually gained. Under such
  a load, a new batch size inherits the pause.

Under a rule with no lookahead, such as `ratio`, the scheduler stops at the first draft that lowers the speed, as
looking further would bias the distribution.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from drafter.base import Drafter, Proposal
from drafter.lookup.copier import COPYING
from drafter.lookup.drafters import LONG_MATCH
from drafter.snapshot import is_plugin
from spec.engine.request import Request
from spec.policy.base import USUAL_NODES, Planner, Policy, StepResult, check_nodes
from spec.policy.calibration import Calibration
from spec.policy.costs import POINT_RATE, Curve, Load, Profile, Waits, identity_of, load_of
from target.models.target import Target
from target.offload.cache import ExpertCache
from target.step.batch import MOST_NODES

MEMORY, BOLDEST = 40, 0.2  # steps over which a position's statistics fade, and the most weight that one round gets
FIRST_ROUNDS = 6  # rounds under a new load before drafting may pause
CROWD = 4  # more requests than this are a crowd
# Drafting pauses when it would reach less than this share of the plain speed. A crowd must gain more, as its steps come
# in more shapes, and the curves leave out the time to record those.
SLACK, CROWDED_SLACK = 0.99, 1.06
# A pause ends with a probe: a step that drafts again, on which the drafter must first catch up.
PROBE_SHARE, PROBE_DRAFTS = 0.005, 2  # the share of the time that probes may take, and their drafts
FIRST_PAUSE, LONGEST_PAUSE, LONGEST_CROWDED_PAUSE = 64, 256, 2048  # in steps
# Where drafting usually gains, a loss is more likely one hard passage, and the pause is brief. The usual speedup
# follows each revision at USUAL_RATE, or at DOUBT_RATE if that pauses.
BRIEF_FROM, BRIEF_PAUSE, USUAL_RATE, DOUBT_RATE = 1.05, 8, 0.02, 0.1
FEW, ROW_STEP = 8, 4  # past FEW rows, a step's rows come in multiples of ROW_STEP, as each new width must be recorded
# For many requests, or from load LONG (2,048 tokens) on, a dear width costs too much to try. An unmeasured one is then
# priced at TREND times the slope of the measured ones.
TREND, LONG = 0.7, 4
REVISE, EXPLORE, REMEASURE = 4, 12, 256  # steps between revisions, between whole blocks, and between plain steps
# Below a speedup of CLOSE, a small error in a cost decides wrongly, and a plain step loses next to nothing. So one
# comes every few steps, and the curve's shape follows them at CLOSE_RATE.
CLOSE, CLOSE_REMEASURE, CLOSE_RATE = 1.15, 3, 0.2
# From a speedup of CLEAR, little is left to decide, and learning costs a small model 2% of a round. So each step that
# teaches is followed by REPEATS that only repeat its plan, and that none of the counts above includes.
CLEAR, REPEATS = 1.25, 3
# Steps for which a curve that was measured again stands. They double each time, as some machines are never steady.
LEAST_PATIENCE, MOST_PATIENCE = 16, 1024
CPU_NODES = 7  # a CPU decodes each weight once for eight rows, so a larger tree only costs its trials
COPY_ROWS, COPY_STEP = 48, 8  # the most rows of a step that copies, and what they are a multiple of past FEW
SHORT_MATCH = 2  # from which lookup copies, where no drafter would run anyway
# A drafter that takes this share of a plain step gives way to a shorter match. It is also slow to catch up, so a copy
# that breaks off gets a few rounds to find its place again.
DEAR, GRACE = 0.3, 4
COPY_EXPLORE = 32  # copies between those that try the next width
LEAST_SLOPE = 0.1  # of a tree's calibration, which must keep the drafter's order


def schedule(
    survivals: Sequence[Sequence[float]], seconds: Callable[[int], float], early_stop: bool, multiple: int = 1
) -> list[int]:
    """Returns how many drafts to verify for each request, by the DSpark paper's scheduler.

    `seconds` prices a step by its total drafts, which are admitted in order of their chance. A draft's chance depends
    on the one before it, so looking past the first that lowers the speed would bias rejection sampling: `early_stop`
    forbids that. Without it, the total rows can also be kept to a `multiple`.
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
    """The recent means of one position in the block, over the rounds that drafted it."""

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

    target: Curve  # includes the host's time, but no wait for experts on disk
    waits: Waits = field(default_factory=Waits)
    drafter: Curve = field(default_factory=Curve)
    positions: dict[int, PositionStats] = field(default_factory=lambda: defaultdict(PositionStats))
    verifying: list[float] = field(default_factory=list)  # the two curves and the best depth, as last revised
    drafting: list[float] = field(default_factory=list)
    depth: int = 1
    close: bool = False  # whether drafting barely pays
    clear: bool = False  # whether it pays well, now and usually
    repeats: int = 0  # the steps to come that only repeat the plan
    steps: int = 0
    copies: int = 0  # the steps that have copied, which `steps` leaves out
    patience: int = 0  # the steps until the curve can be refuted
    plain_at: int = 0  # the last step with no drafts
    drafted_at: int = 0  # the last step with some
    probe_at: int = 0  # while drafting is paused, the step that tries again
    pause: int = 0  # the length of that pause, until drafting gains again
    gains: bool = False  # whether drafting has been seen to pay
    usual: float = 1.0  # the speedup over a long time
    catching_up: float = 0.0  # the most seconds that drafting has taken since the last pause, catching up included

    def passed(self, period: int) -> bool:
        """Returns whether a multiple of `period` has come since drafting last ran, as a plain step may fall on it."""
        return self.steps // period > self.drafted_at // period


@dataclass(frozen=True)
class Auto(Policy):
    """Verifies as many of at most k drafts as pay on this machine, and stops drafting where none do.

    The drafts form a tree where they can. `nodes` is its largest size, and 0 keeps to chains. `lookup` says whether
    lookup joins the drafter, which by default it does for all but a user's own.
    """

    nodes: int | None = field(default=None, kw_only=True, repr=False)
    lookup: bool | None = field(default=None, kw_only=True, repr=False)

    weighs_noise = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_nodes(self._nodes, 0)

    @property
    def _nodes(self) -> int:
        return min(self.k or USUAL_NODES, MOST_NODES) if self.nodes is None else self.nodes

    def planner(self) -> Planner:
        return AutoPlanner()

    def label(self, block: int) -> str:
        return self.name if self.nodes is None else f"{self.name} {self.nodes or 'chain'}"

    def adds_lookup(self, drafter: Drafter) -> bool:
        return not is_plugin(drafter) if self.lookup is None else self.lookup

    def most_copied(self, requests: int) -> int:
        return 0 if requests > CROWD else COPY_ROWS // requests - 1 if self.k is None else self.k

    def without_lookup(self) -> "Auto":
        return replace(self, lookup=False)

    def most_nodes(self, drafter: Drafter) -> int:
        if not drafter.branches:
            return 0
        unsized = self.nodes is None and self.k is None
        return max(drafter.block, CPU_NODES) if unsized and not drafter.captures else self._nodes

    def tree_sizes(self, requests: int, k: int) -> Sequence[int]:
        return range(largest_tree(self._nodes, requests, k), 0, -1)


def largest_tree(nodes: int, requests: int, k: int) -> int:
    """A few requests share the nodes, and a crowd has chains."""
    return 0 if requests > CROWD else min(nodes, max(k, nodes // requests))


class AutoPlanner(Planner):
    """Learns the cost of each width and the chance of each draft, apart for each load.

    A tree's nodes come best first, so that it too is cut to a prefix. A "position" is then a node's rank.
    """

    load: Load  # the last step's, and its statistics
    stats: LoadStats
    expert_cache: ExpertCache | None = None

    def __init__(self) -> None:
        self.profile = Profile()
        self.by_load: dict[Load, LoadStats] = {}
        self.branching = False  # whether the last step's drafts were to be a tree
        self.calibrations: dict[tuple[str, float, bool, bool], Calibration] = defaultdict(Calibration)
        self.paused = self.probing = self.revising = self.exploring = self.repeating = False
        self.count = self.spacing = 1
        self.grace = 0

    def bind(self, target: Target) -> None:
        self.profile, self.expert_cache = Profile(identity_of(target)), target.expert_cache

    def take_costs(self, earlier: "AutoPlanner") -> None:
        """A crowd's statistics stay whole. They are means over many texts, and relearning its pause is costly."""
        self.profile = earlier.profile
        for load, stats in earlier.by_load.items():
            crowded = load[0] > load_of(CROWD, 0)[0]
            self.by_load[load] = stats if crowded else LoadStats(stats.target, stats.waits, stats.drafter)

    def _calibration(self, request: Request) -> Calibration:
        temperature = round(request.sampling.temperature * 4) / 4
        return self.calibrations[request.rule.name, temperature, self.branching, self.copying]

    def _stats_for(self, load: Load, crowded: bool) -> LoadStats:
        """A crowd passes through many loads, too briefly to try each, so a new load may inherit the last one's pause.

        Neither more requests nor a longer context makes a draft cheaper. Fewer requests may, and are tried sooner.
        """
        if load not in self.by_load:
            stats = LoadStats(self.profile.curves.setdefault(load, Curve()))
            grown = self.by_load.get((load[0], load[1] - 1))
            lighter = [other for at, other in self.by_load.items() if at[0] <= load[0] and at[1] <= load[1]]
            if crowded and (pause := max([other.pause for other in lighter], default=0)):
                stats.probe_at = max(FIRST_PAUSE, pause)
            elif self.paused and (crowded or grown is self.stats):
                stats.probe_at = FIRST_PAUSE
            self.by_load[load] = stats
        return self.by_load[load]

    def depth(self, requests: Sequence[Request], most: int) -> int:
        self.count = len(requests)
        self.load = load_of(self.count, sum([len(request.tokens) - 1 for request in requests]))
        self.stats = self._stats_for(self.load, self.count > CROWD)
        self.copying = self.copied > 0 and self.stats.target.knows(0) and self._copies()
        if self.copying:  # such drafts cost nothing, so even a pause lets them through
            return self._copy()
        largest = largest_tree(self.room, len(requests), most)
        self.branching = largest > 0
        if not self.branching:
            self.nodes = 0
            return self._drafts(requests, most)
        self.nodes = self._drafts(requests, largest)
        for request in requests:
            calibration = self._calibration(request)
            request.calibration = max(calibration.slope, LEAST_SLOPE), calibration.bias
        return min(self.nodes, most)

    def _copies(self) -> bool:
        """Returns whether lookup is to draft in the drafter's place."""
        stats, grace = self.stats, self.grace
        dear = stats.drafter.seconds(stats.depth) > DEAR * stats.target.seconds(0)
        self.grace = min(grace + 1, GRACE) * dear if self.matched >= COPYING else max(grace - 1, 0)
        least = SHORT_MATCH if self.lookup_alone or self.paused else LONG_MATCH if dear else COPYING
        return self.matched >= least or grace > 0

    def _copy(self) -> int:
        """A width may be dear, so none is tried that is over twice the widest that has been measured."""
        self.stats.copies += 1
        self.nodes, self.branching, self.repeating, self.probing = 0, False, False, False
        self.exploring = self.stats.copies % COPY_EXPLORE == 0
        self.drafts = min(self.copied, 2 * max(1 + self.stats.target.widest, FEW) - 1)
        self._price(self.drafts)
        return self.drafts

    def _drafts(self, requests: Sequence[Request], most: int) -> int:
        stats, crowded = self.stats, self.count > CROWD
        self.repeating = stats.repeats > 0 and len(stats.verifying) == most + 1
        stats.repeats = stats.repeats - 1 if self.repeating else 0
        if self.repeating:
            self.drafts, self.paused, self.probing, self.exploring = stats.depth, False, False, False
            return self.drafts
        stats.steps += 1
        self.spacing = -(-self.count // CROWD)  # many requests teach as much in fewer steps
        self.paused, self.probing = stats.steps < stats.probe_at, stats.steps == stats.probe_at
        due = stats.steps - stats.plain_at > (CLOSE_REMEASURE if stats.close and not self.probing else REMEASURE)
        # A step with a prompt in it is not timed, so a crowd that has yet to show a gain does not draft in one.
        waits = crowded and not stats.gains and not all([request.decoding for request in requests])
        if self.paused or not stats.target.knows(0) or due or waits:
            stats.probe_at += self.probing
            self.paused = self.paused or self.probing or (crowded and not stats.gains)
            self.drafts, self.probing = 0, False
            return 0
        # Python runs slowly on the caches that a step leaves, so a settled plan is revised only now and then.
        settled = stats.positions[most].rounds * len(requests) >= FIRST_ROUNDS
        self.exploring = not self.probing and stats.passed(EXPLORE * self.spacing)
        self.revising = self.probing or not settled or stats.passed(REVISE) or len(stats.verifying) != most + 1
        stats.drafted_at = stats.steps
        if self.revising:
            self._price(most)
        if self.probing:
            self.drafts = min(1 if crowded else PROBE_DRAFTS, most)
        elif len(requests) > 2 and not stats.target.knows(1):  # whole blocks for many could cost many steps
            self.drafts, self.revising = 1, True
        elif self.exploring or not settled:
            self.drafts = most
        else:
            self.drafts = min(stats.depth, most)
        return self.drafts

    def _price(self, most: int) -> None:
        stats = self.stats
        table = stats.target.table(most, TREND if self.count > 2 or self.load[1] >= LONG else 0)
        stats.verifying = [seconds + stats.waits.of(self.count * rows) for rows, seconds in enumerate(table, 1)]
        stats.drafting = stats.drafter.table(most)

    def _best(self) -> tuple[float, int]:
        """Returns the best speedup that the positions' statistics promise, and its depth."""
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
        verifying, count = [*self.stats.verifying, 0.0], len(proposals)
        spent = 0.0 if self.copying else self.stats.drafting[self.drafts]

        def seconds(drafts: int) -> float:
            each, extra = divmod(drafts, count)
            return spent + verifying[each] + extra / count * (verifying[each + 1] - verifying[each])

        survivals = [self._calibration(request).survival(p) for request, p in proposals.items()]
        early_stop = not all(request.rule.allows_lookahead for request in proposals)
        lengths = schedule(survivals, seconds, early_stop, ROW_STEP if count > 1 else COPY_STEP if self.copying else 1)
        if self.exploring:  # a width that once seemed dear is measured again
            lengths = [
                length + (COPY_STEP if self.copying and count == 1 and length + 1 >= FEW else 1) for length in lengths
            ]
        return [proposal.prefix(length) for proposal, length in zip(proposals.values(), lengths, strict=True)]

    def learn(self, result: StepResult) -> None:
        stats, proposals, seconds = self.stats, result.proposals, result.seconds
        if self.repeating or (self.paused and not self.copying and stats.steps % EXPLORE and stats.target.knows(0)):
            return
        rounds = list(result.rounds.values())
        verified = sum([len(round.draft) for round in rounds])
        if not verified:
            stats.plain_at = stats.steps
        if seconds:
            waits = self.expert_cache.waits() if self.expert_cache else []
            stats.waits.add(waits)
            sample = verified / len(rounds) if verified else 0, seconds.target + seconds.host - sum(waits)
            if stats.steps + stats.copies > stats.patience and stats.target.refuted_by(*sample):
                return self._measure_again()
            stats.target.add(*sample, CLOSE_RATE if stats.close and not self.paused else POINT_RATE)
            self.profile.save()
        for request, proposal in proposals.items():
            if self.probing:
                self._calibration(request).doubt()
            self._calibration(request).learn(proposal, judging(request))
        if not rounds or self.copying:  # which says nothing of the drafter
            return
        if seconds:
            stats.catching_up = max(stats.catching_up, seconds.draft)
            if not self.probing:  # a probe's time includes the drafter's catching up
                stats.drafter.add(self.drafts, seconds.draft + seconds.observe)
        passed = [position for request, proposal in proposals.items() for position in accepted_of(request, proposal)]
        for position in range(1, self.drafts + 1):
            sent, kept = sum([len(r.draft) >= position for r in rounds]), passed.count(position)
            stats.positions[position].add(sent / len(rounds), kept / len(rounds), stats.steps)
        if self.revising:
            self._revise(len(rounds))
        stats.repeats = REPEATS * stats.clear

    def _revise(self, requests: int) -> None:
        stats, crowded = self.stats, self.count > CROWD
        speedup, stats.depth = self._best()
        stats.close, stats.clear = self.count == 1 and speedup < CLOSE, min(speedup, stats.usual) > CLEAR
        if stats.positions[1].rounds * requests < FIRST_ROUNDS or stats.positions[1].rounds <= 2:
            return
        stats.gains, stats.pause = speedup >= (CROWDED_SLACK if crowded else SLACK), 0
        stats.usual += (USUAL_RATE if stats.gains else DOUBT_RATE) * (speedup - stats.usual)
        if not stats.gains and stats.usual > BRIEF_FROM and not crowded:
            stats.probe_at = stats.steps + 1 + BRIEF_PAUSE
        elif not stats.gains and stats.target.cached:  # a pause measures little, so an old curve must not cause one
            self._measure_again()
        elif not stats.gains:
            stats.pause = self._pause(crowded)
            stats.probe_at, stats.catching_up = stats.steps + 1 + stats.pause, 0.0

    def _measure_again(self) -> None:
        """Forgets all that was learnt under this load, as it was all decided by the curve."""
        patience = min(max(2 * self.stats.patience, LEAST_PATIENCE), MOST_PATIENCE)
        self.stats = self.by_load[self.load] = LoadStats(Curve(), patience=patience)
        self.profile.curves[self.load], self.paused = self.stats.target, False

    def _pause(self, crowded: bool) -> int:
        """Returns the steps that pay for one probe. It is a power of two, so that catching up comes in few shapes."""
        stats = self.stats
        drafts = min(PROBE_DRAFTS, len(stats.verifying) - 1)
        drafting = max(stats.drafting[drafts], stats.catching_up) if crowded else stats.drafting[drafts]
        excess = (stats.verifying[drafts] + drafting) / stats.verifying[0] - 1
        steps = 1 << math.ceil(math.log2(max(excess / PROBE_SHARE, 1)))
        return min(steps, LONGEST_CROWDED_PAUSE if crowded else LONGEST_PAUSE)


def judging(request: Request) -> list[int]:
    """Returns the last round's tokens that judge its drafts. If the text is kept, the bonus token is one of them."""
    round = request.rounds[-1]
    if request.finish_reason:  # the round may have been cut short
        return []
    judged = round.length if request.rule.keeps_text else min(round.length, len(round.draft))
    return request.tokens[len(request.tokens) - round.length :][:judged]


def accepted_of(request: Request, proposal: Proposal) -> Sequence[int]:
    """Returns the positions, from 1, of the drafts that the last round accepted."""
    round = request.rounds[-1]
    if not proposal.parents:
        return range(1, round.accepted + 1)
    return [node + 1 for node in proposal.path(round.draft[: round.accepted])]
