"""Times several engines on the same prompts, taking turns so that the machine's drift falls on all alike."""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from statistics import median_high
from time import perf_counter
from typing import Any, cast

from spec.bench.learning import History
from spec.engine.loop import Loop
from spec.engine.request import Request
from spec.engine.round import Round, Seconds
from spec.policy.applied import AppliedPolicy
from spec.policy.base import Fixed, Policy, Tree
from spec.prompts.records import Job
from spec.results import folder as results
from spec.results.journal import NO_JOURNAL, Journal
from spec.verify import rule_for
from target.base.errors import UserError
from target.kernels.ops import Kernels
from target.models.target import Target

TURN, SHORT_TURN = 12, 6  # tokens that an arm decodes before the next takes over, for a pair and for more arms
COST_SAMPLES = 7
ATTEMPTS = 6  # at timing a job. A new shape of step takes two, and an adaptive policy may then choose another.


@dataclass
class Trial:
    """One job on one arm."""

    request: Request
    domain: str
    prefill_seconds: float = 0.0
    seconds: float = 0.0  # decoding: from the first new token to the last

    @property
    def tokens(self) -> int:
        """The number of decoded tokens. The first new token comes from prefill, so it is not counted."""
        return max(len(self.request.token_ids) - 1, 0)

    @property
    def rounds(self) -> list[Round]:
        return self.request.rounds

    def stored(self) -> list[Any]:
        return [results.generation(self.request, self.domain), self.request.shared, self.prefill_seconds, self.seconds]

    @classmethod
    def of(cls, stored: list[Any], job: Job, loop: Loop) -> "Trial":
        request = results.restored(stored[0], job.request(loop))
        request.shared = stored[1]
        return cls(request, job.domain, *stored[2:])


@dataclass
class Arm:
    """An engine whose target can be paced: made to seem `stretch` times as slow, by spinning."""

    loop: Loop
    stretch: float = 1.0
    policy: Policy | None = None  # replaces the loop's own
    trials: list[Trial] = field(default_factory=list)

    def __post_init__(self) -> None:
        # An empty step to spin on. Sleeping kernel threads would make the next draft slower than in the real loop.
        self.idle = self.loop.target.kernels.keep_awake
        real = None if self.policy or self.stretch != 1 else self.loop.target
        self.applied = AppliedPolicy(self.policy or self.loop.policy, self.loop.drafter, real, self.stretch)
        self.history = History(self.loop, self.applied)

    def start(self, job: Job, cleanup: ExitStack) -> None:
        cleanup.enter_context(self.history.trial([job]))
        self.trials.append(trial := Trial(self.loop.add(job.prompt_ids, job.sampling), job.domain))
        cleanup.callback(self.loop.abort, trial.request)  # an interrupted timing leaves the engine usable
        began = perf_counter()
        while not (trial.request.decoding or trial.request.finish_reason):
            self.loop.step(trial.request, self.applied)
        trial.prefill_seconds = perf_counter() - began

    def step(self, request: Request) -> None:
        self.loop.step(request, self.applied)

    def decode_to(self, tokens: int) -> None:
        trial = self.trials[-1]
        request, first, began = trial.request, len(trial.request.rounds), perf_counter()
        while not request.finish_reason and len(request.tokens) - len(request.prompt_ids) < tokens:
            self.step(request)
        if self.stretch != 1:
            self._pace(began, sum(round.seconds.target for round in request.rounds[first:]))
        trial.seconds += (perf_counter() - began) * min(self.stretch, 1)

    def _pace(self, began: float, target: float) -> None:
        """Spins to pace the target. For a faster target, everything else is slowed and the clock is rescaled.

        The spin comes once a turn. Between steps it would let the CPU's caches cool, and slow the next draft.
        """
        now = perf_counter()
        extra = target * (self.stretch - 1) if self.stretch > 1 else (now - began - target) * (1 / self.stretch - 1)
        while perf_counter() < now + extra:
            self.idle()


@contextmanager
def no_collection() -> Iterator[None]:
    """Pauses garbage collection, as a full one takes as long as ten steps, and would fall on one arm by chance."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def check_kernels(target: Target) -> None:
    """Refuses to time a path that is not the engine's own, unless kernels=torch asked for it."""
    remedy = "kernels=torch times the reference kernels on purpose"
    if any(ops.must_be_tuned and not ops.tuned for ops in cast(list[Kernels], target.piecewise.back_ends)):
        raise UserError(
            "The tuned kernels are not running, and the reference kernels' slow baseline would flatter the speedup. "
            f"Mend what the warning above names, such as a missing C compiler. Or {remedy}."
        )
    if problem := next(filter(None, [target.varying, *(ops.uncaptured for ops in target.back_ends)]), None):
        raise UserError(f"{problem} So nothing is timed. Or {remedy}.")


def unreplayed(target: Target) -> int:
    """Counts the steps that a GPU has launched kernel by kernel, or captured."""
    return sum(ops.unreplayed for ops in target.back_ends if not ops.interpreted)


def groups_of(arms: Sequence[Arm]) -> list[list[Arm]]:
    """Returns the arms that can take turns. Those that share a plug-in or an expert cache would teach each other."""
    if arms[0].history.expert_cache:
        return [[arm] for arm in arms]
    groups: list[list[Arm]] = [[]]
    for arm in arms:
        groups[-1].append(arm)
        if arm.history.has_plugin:
            groups.append([])
    *closed, rest = groups
    return [closed[0] + rest, *closed[1:]] if closed else [rest]


def time_job(arms: Sequence[Arm], job: Job, number: int) -> None:
    """A job is timed again if a step had no graph yet, as that would slow one arm."""
    target = arms[0].loop.target
    for _ in range(ATTEMPTS):
        before = unreplayed(target)
        take_turns(arms, job, number)
        check_kernels(target)  # on a GPU, one may give way at its first use
        if unreplayed(target) == before:
            return
        for arm in arms:
            arm.trials.pop()
    raise UserError(f"In {ATTEMPTS} tries, a prompt always met a step that had no graph, so it was not timed.")


def take_turns(arms: Sequence[Arm], job: Job, number: int) -> None:
    with no_collection(), ExitStack() as started:
        for arm in arms:
            arm.start(job, started)
        turn = 0
        while not all(arm.trials[-1].request.finish_reason for arm in arms):
            turn += 1
            for arm in arms if (turn + number) % 2 else reversed(arms):
                arm.decode_to(turn * (TURN if len(arms) <= 2 else SHORT_TURN))


def time_jobs(
    arms: Sequence[Arm], jobs: Sequence[Job], advance: Callable[[], None], journal: Journal = NO_JOURNAL, name: str = ""
) -> None:
    """Times each job on every arm. A job's trials go in the journal together, so that a resumed run has whole pairs."""
    groups, name = groups_of(arms), name + max(arm.history.journal_mark for arm in arms)
    for number, job in enumerate(jobs):
        if earlier := journal.earlier.get(key := f"{name} {number}"):
            for arm, stored in zip(arms, earlier, strict=True):
                arm.trials.append(Trial.of(stored, job, arm.loop))
        else:
            for group in groups[:: -1 if number % 2 else 1]:
                time_job(group, job, number)
            if journal.folder:
                journal.note(key, [arm.trials[-1].stored() for arm in arms])
        advance()


def fixed_at(k: int, loop: Loop) -> AppliedPolicy:
    """Returns the policy for a step that must verify k drafts, and must not teach the loop's own planner."""
    return AppliedPolicy(Fixed(k), loop.drafter)


def rehearse(loop: Loop, job: Job, policies: Sequence[AppliedPolicy], most: int) -> list[Round]:
    """Runs a round of at most `most` tokens under each policy, and leaves nothing learnt."""
    with loop.memory.aside():
        request = loop.add(job.prompt_ids, job.sampling.endless(len(policies) * most + 1))
        try:
            while not request.finish_reason and len(request.rounds) < len(policies):
                loop.step(request, policies[len(request.rounds)])
        finally:
            loop.abort(request)
    return request.rounds


def time_widths(loop: Loop, job: Job) -> dict[int, list[Seconds]]:
    """Runs real rounds of every width in turn. The first of each records its step, and is left out."""
    widths = 1 + (loop.drafter.block if loop.drafter else 0)
    seconds: dict[int, list[Seconds]] = {}
    for round in rehearse(loop, job, [fixed_at(k, loop) for k in range(widths)] * (COST_SAMPLES + 1), widths):
        seconds.setdefault(len(round.draft) + 1, []).append(round.seconds)
    return {width: times[1:] for width, times in sorted(seconds.items()) if times[1:]}


def verify_costs(widths: dict[int, list[Seconds]]) -> dict[int, float]:
    """Returns the target's median seconds at each width."""
    return {width: median_high(seconds.target for seconds in times) for width, times in widths.items()}


def warm_up(loop: Loop, job: Job) -> dict[int, float]:
    """Records the step of every width and tree, and returns the costs of a chain's widths."""
    record_trees(loop, job, loop.applied)
    return verify_costs(time_widths(loop, job))


def record_trees(loop: Loop, job: Job, policy: AppliedPolicy) -> None:
    if not (policy.nodes and loop.takes_trees(policy, [rule_for(job.sampling)])):
        return
    sizes = [nodes for nodes in policy.policy.tree_sizes(1, policy.k) if nodes <= policy.nodes] * 2
    rehearse(loop, job, [AppliedPolicy(Tree(policy.k, nodes=size), loop.drafter) for size in sizes], 1 + policy.k)
