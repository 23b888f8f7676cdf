"""A trace: the target's text with the drafter's proposal at every position, and what each kind of round costs.

The file has `format_version` 1, the `target`, the `drafter` and its `block`, `texts` with `proposals`, and the seconds
of a `step` and of `rounds` by K. With trees, the texts have `trees` of `tree_depth`, and `tree_rounds` has the seconds
by nodes.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any, cast

import numpy as np

from drafter.base import Drafter, Proposal, defines
from spec.bench.learning import History
from spec.bench.paired import baseline_of
from spec.bench.timing import Arm, time_jobs, warm_up
from spec.engine.loop import Loop
from spec.engine.request import Request
from spec.engine.round import Seconds
from spec.engine.step import NO_DRAFTS
from spec.policy.applied import AppliedPolicy
from spec.policy.base import Fixed, FixedPlanner, Planner, Tree
from spec.prompts.records import Job
from spec.results.journal import NO_JOURNAL, Journal
from spec.verify import rule_for
from target.base.errors import UserError
from target.base.files import ANY_SIZE, read_json, write_text
from target.base.progress import progress
from target.checkpoint.digests import BY_TIMES, checkpoint_digest
from target.models.load import fingerprint

FORMAT_VERSION = 1
TIMED_PROMPTS, LEAST_ROUNDS = 12, 8  # the most prompts to time, and the fewest rounds for each K
STALL = 2  # a time this many times the median is a recording or an interruption


@dataclass(frozen=True)
class TracedText:
    """One prompt's answer, with the drafter's proposal at each new token."""

    prompt_ids: list[int]
    token_ids: list[int]  # these go on past max_new_tokens, as far as the last round can look
    end: int  # how many of them the request keeps
    finish_reason: str
    domain: str
    proposals: list[Proposal]  # the n-th has token_ids[n] as its anchor
    trees: list[Proposal] = field(default_factory=list)  # the same, if the trace has trees

    @classmethod
    def of(cls, stored: dict[str, Any]) -> "TracedText":
        text = cls(**stored)
        proposals, trees = ([Proposal(**one) for one in stored.get(key, ())] for key in ("proposals", "trees"))
        return replace(text, proposals=proposals, trees=trees)


@dataclass(frozen=True)
class Trace:
    """The texts and measured costs from which any policy's rounds can be replayed."""

    target: dict[str, str]  # its label and fingerprint, and the digest of one that is small enough to read
    drafter: str
    block: int
    confident: bool
    context: int
    texts: list[TracedText]
    step: Seconds  # the baseline's
    rounds: list[Seconds]  # by K, from 0
    tree_depth: int = 0
    tree_rounds: list[Seconds] = field(default_factory=list)  # by nodes, from 0

    @property
    def nodes(self) -> int:
        """The size of its trees, or 0."""
        return max(len(self.tree_rounds) - 1, 0)

    def save(self, path: Path) -> None:
        write_text(path, json.dumps({"format_version": FORMAT_VERSION, **asdict(self)}))

    @classmethod
    def read(cls, path: Path) -> "Trace":
        stored = read_json(path, most=ANY_SIZE)
        if (version := stored.pop("format_version", None)) != FORMAT_VERSION:
            raise UserError(
                f"{path} is not a trace of format version {FORMAT_VERSION} (it has {version}). Check the path."
            )
        try:
            texts = [*map(TracedText.of, stored["texts"])]
            step, *rounds = (Seconds(*map(float, seconds)) for seconds in (stored["step"], *stored["rounds"]))
            tree_rounds = [Seconds(*map(float, seconds)) for seconds in stored.get("tree_rounds", ())]
            stored.update(texts=texts, step=step, rounds=rounds, tree_rounds=tree_rounds)
            trace = cls(**stored)
            sound = all(text.end <= min(len(text.token_ids), len(text.proposals) + 1) for text in texts)
            sound = sound and all(len(text.trees) == len(text.proposals) for text in texts if trace.nodes)
            if not (sound and len(rounds) == trace.block + 1 and step.target > 0 and trace.target["fingerprint"]):
                raise ValueError
        except (TypeError, KeyError, ValueError) as error:
            raise UserError(f"The trace {path} is damaged. Record it again with task=replay.") from error
        return trace


@dataclass(frozen=True)
class Watching(Fixed):
    """A policy that drafts the whole block, or a tree of `nodes`, and verifies none of it."""

    nodes: int = 0

    def planner(self) -> Planner:
        return Watcher(self)

    def most_nodes(self, drafter: Drafter) -> int:
        return self.nodes


class Watcher(FixedPlanner):
    """The planner of `Watching`, which keeps every proposal."""

    def __init__(self, policy: Fixed) -> None:
        super().__init__(policy)
        self.seen: list[Proposal] = []

    def select(self, proposals: Mapping[Request, Proposal]) -> list[Proposal]:
        self.seen += [replace(proposal, probabilities=None) for proposal in proposals.values()]
        return [NO_DRAFTS for _ in proposals]


def trace_text(loop: Loop, job: Job, policy: Watching) -> TracedText:
    """Traces one job. The traced request ignores stops, so a second one takes its tokens to find the real end."""
    sampling, block = job.sampling, loop.drafter.block if loop.drafter else 0
    if not rule_for(sampling).keeps_text:
        raise UserError("Replay is exact only under verify.rule=match, where the text does not depend on the drafts.")
    if sampling.constrained:
        raise UserError("Replay cannot price the tokens that a grammar forces. Time them with task=bench.")
    real, watching = job.request(loop), AppliedPolicy(policy, loop.drafter)
    request = loop.add(job.prompt_ids, sampling.endless(sampling.max_new_tokens + block))
    try:
        while not request.finish_reason and real.finish_reason != "stop":
            loop.step(request, watching)
            if request.decoding and not real.finish_reason:
                real.commit(request.tokens[-1:])
    finally:
        loop.abort(request)
    seen = cast(Watcher, watching.planner).seen
    proposals = seen + [NO_DRAFTS] * (len(request.token_ids) - len(seen))  # past the drafter's context
    end = len(real.token_ids)
    return TracedText(job.prompt_ids, request.token_ids, end, str(real.finish_reason), job.domain, proposals[:end])


@dataclass
class Cycling(Arm):
    """An arm that takes each of its policies in turn, so that the machine's drift falls on all alike."""

    policies: Sequence[Fixed] = ()
    turns: list[int] = field(default_factory=list)

    def step(self, request: Request) -> None:
        self.turns.append(len(self.turns) % len(self.policies))
        self.loop.step(request, AppliedPolicy(self.policies[self.turns[-1]], self.loop.drafter))


def usual(seconds: Sequence[float]) -> float:
    return fmean(np.minimum(seconds, STALL * np.median(seconds)))


def by_count(counts: Sequence[int], seconds: Sequence[float], block: int) -> list[float]:
    """Returns the usual seconds for each draft count up to the block. A count that never came up is interpolated."""
    seen = sorted(set(counts))
    means = [usual([s for count, s in zip(counts, seconds, strict=True) if count == at]) for at in seen]
    return list(np.interp(range(block + 1), seen, means).tolist())


def measure_costs(loop: Loop, jobs: Sequence[Job], policies: Sequence[Fixed]) -> tuple[Seconds, list[Seconds]]:
    """Returns the seconds of a plain step, and of a round under each policy. The n-th has n drafts."""
    plain, cycling, block = Arm(baseline_of(loop)), Cycling(loop, policies=policies), len(policies) - 1
    for arm in (plain, cycling):
        warm_up(arm.loop, jobs[0])
    sample = jobs[:: -(-len(jobs) // TIMED_PROMPTS)]
    with progress("Timing each K", LEAST_ROUNDS * (block + 1)) as advance:
        while (before := len(cycling.turns)) < LEAST_ROUNDS * (block + 1):
            time_jobs([plain, cycling], sample, lambda: None)
            if len(cycling.turns) == before:
                raise UserError("Every prompt ended at its first token. Raise max_new_tokens, or set ignore_eos=true.")
            advance(len(cycling.turns) - before)
    steps, rounds = ([round for trial in arm.trials for round in trial.request.rounds] for arm in (plain, cycling))
    drafting, *others = zip(*(round.seconds for round in rounds), strict=True)
    verified = [len(round.draft) for round in rounds]
    columns = by_count(cycling.turns, drafting, block), *(by_count(verified, part, block) for part in others)
    step = Seconds(*map(usual, zip(*(step.seconds for step in steps), strict=True)))
    return step, [Seconds(*row) for row in zip(*columns, strict=True)]


def record(loop: Loop, jobs: Sequence[Job], journal: Journal = NO_JOURNAL) -> Trace:
    drafter, texts = loop.drafter, []
    if not drafter:
        raise UserError("A trace needs a drafter. Drop drafter=none.")
    if defines(drafter, "feedback"):
        raise UserError(
            f"{drafter.name} takes feedback, so its drafts depend on K, and one trace cannot hold them. "
            "Time each K with task=compare, as in 'compare.policies=[fixed:1,fixed:2]'."
        )

    nodes = loop.applied.nodes if loop.policy.needs_trees else 0
    depth = loop.k if nodes else 0

    histories = [History(loop, AppliedPolicy(policy, drafter)) for policy in (Watching(), Watching(depth, nodes))]

    def traced(job: Job, history: History) -> TracedText:
        with history.trial([job]):
            return trace_text(loop, job, cast(Watching, history.applied.policy))

    def stored_trace(job: Job) -> dict[str, Any]:
        trees = traced(job, histories[1]).proposals if nodes else []
        return asdict(replace(traced(job, histories[0]), trees=trees))

    with progress("Tracing", len(jobs)) as advance:
        for number, job in enumerate(jobs):
            texts.append(
                TracedText.of(journal.once(f"trace{histories[0].journal_mark} {number}", partial(stored_trace, job)))
            )
            advance()
    target = {"label": loop.target.label, "fingerprint": fingerprint(loop.target.checkpoint)}
    if not (digest := checkpoint_digest(loop.target.checkpoint)).startswith(BY_TIMES):  # a trace may travel
        target["digest"] = digest
    costs = measure_costs(loop, jobs, [*map(Fixed, range(drafter.block + 1))])
    trees = [Tree(depth, nodes=size) for size in range(1, nodes + 1)]
    tree_rounds = measure_costs(loop, jobs, [Fixed(0), *trees])[1] if trees else []
    return Trace(
        target, drafter.name, drafter.block, drafter.confident, loop.context, texts, *costs, depth, tree_rounds
    )
