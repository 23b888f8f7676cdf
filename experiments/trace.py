"""A trace: the target's text with the drafter's proposal at every position, and what each kind of round costs."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any, cast

import numpy as np

from drafter.base import Proposal
from spec.bench.paired import baseline_of
from spec.bench.timing import Arm, fixed_at, time_jobs, warm_up
from spec.engine.loop import Loop
from spec.engine.request import Request
from spec.engine.round import Seconds
from spec.engine.step import NO_DRAFTS
from spec.policy.applied import AppliedPolicy
from spec.policy.base import Fixed, Planner
from spec.prompts.records import Job
from spec.results.journal import NO_JOURNAL, Journal
from spec.verify import rule_for
from target.digests import BY_TIMES, checkpoint_digest
from target.errors import UserError
from target.files import ANY_SIZE, read_json, write_text
from target.load import fingerprint
from target.progress import progress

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

    @classmethod
    def of(cls, stored: dict[str, Any]) -> "TracedText":
        return replace(cls(**stored), proposals=[Proposal(**proposal) for proposal in stored["proposals"]])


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

    def save(self, path: Path) -> None:
        write_text(path, json.dumps({"format_version": FORMAT_VERSION, **asdict(self)}))

    @classmethod
    def read(cls, path: Path) -> "Trace":
        stored = read_json(path, most=ANY_SIZE)
        if (version := stored.pop("format_version", None)) != FORMAT_VERSION:
            raise UserError(
                f"{path} is no trace of format version {FORMAT_VERSION} (it has {version}). Check the path."
            )
        try:
            texts = [*map(TracedText.of, stored["texts"])]
            step, *rounds = (Seconds(*map(float, seconds)) for seconds in (stored["step"], *stored["rounds"]))
            stored.update(texts=texts, step=step, rounds=rounds)
            trace = cls(**stored)
            sound = all(text.end <= min(len(text.token_ids), len(text.proposals) + 1) for text in texts)
            if not (sound and len(rounds) == trace.block + 1 and step.target > 0 and trace.target["fingerprint"]):
                raise ValueError
        except (TypeError, KeyError, ValueError) as error:
            raise UserError(f"The trace {path} is damaged. Record it again with task=replay.") from error
        return trace


@dataclass(frozen=True)
class Watching(Fixed):
    """A policy that drafts the whole block and verifies none of it."""

    def planner(self) -> Planner:
        return Watcher()


class Watcher(Planner):
    """The planner of `Watching`, which keeps every proposal."""

    def __init__(self) -> None:
        self.seen: list[Proposal] = []

    def select(self, proposals: Mapping[Request, Proposal]) -> list[Proposal]:
        self.seen += [Proposal(proposal.tokens, proposal.confidences) for proposal in proposals.values()]
        return [NO_DRAFTS for _ in proposals]


def trace_text(loop: Loop, job: Job) -> TracedText:
    """Traces one job. The traced request ignores stops, so a second one takes its tokens to find the real end."""
    sampling, block = job.sampling, loop.drafter.block if loop.drafter else 0
    if not rule_for(sampling).keeps_text:
        raise UserError("Replay is exact only under verify.rule=match, where the text does not depend on the drafts.")
    if sampling.constrained:
        raise UserError("Replay cannot price the tokens that a grammar forces. Time them with task=bench.")
    real, watching = job.request(loop), AppliedPolicy(Watching(), loop.drafter)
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


class Cycling(Arm):
    """An arm that takes each K in turn, so that the machine's drift falls on all alike."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.depths: list[int] = []

    def step(self, request: Request) -> None:
        assert self.loop.drafter
        self.depths.append(len(self.depths) % (self.loop.drafter.block + 1))
        self.loop.step(request, fixed_at(self.depths[-1], self.loop))


def usual(seconds: Sequence[float]) -> float:
    return fmean(np.minimum(seconds, STALL * np.median(seconds)))


def by_count(counts: Sequence[int], seconds: Sequence[float], block: int) -> list[float]:
    """Returns the usual seconds for each draft count up to the block. A count that never came up is interpolated."""
    seen = sorted(set(counts))
    means = [usual([s for count, s in zip(counts, seconds, strict=True) if count == at]) for at in seen]
    return list(np.interp(range(block + 1), seen, means).tolist())


def measure_costs(loop: Loop, jobs: Sequence[Job], block: int) -> tuple[Seconds, list[Seconds]]:
    plain, cycling = Arm(baseline_of(loop)), Cycling(loop)
    for arm in (plain, cycling):
        warm_up(arm.loop, jobs[0])
    sample = jobs[:: -(-len(jobs) // TIMED_PROMPTS)]
    with progress("Timing each K", LEAST_ROUNDS * (block + 1)) as advance:
        while (before := len(cycling.depths)) < LEAST_ROUNDS * (block + 1):
            time_jobs([plain, cycling], sample, lambda: None)
            if len(cycling.depths) == before:
                raise UserError("Every prompt ended at its first token. Raise max_new_tokens, or set ignore_eos=true.")
            advance(len(cycling.depths) - before)
    steps, rounds = ([round for trial in arm.trials for round in trial.request.rounds] for arm in (plain, cycling))
    drafting, *others = zip(*(round.seconds for round in rounds), strict=True)
    verified = [len(round.draft) for round in rounds]
    columns = by_count(cycling.depths, drafting, block), *(by_count(verified, part, block) for part in others)
    step = Seconds(*map(usual, zip(*(step.seconds for step in steps), strict=True)))
    return step, [Seconds(*row) for row in zip(*columns, strict=True)]


def record(loop: Loop, jobs: Sequence[Job], journal: Journal = NO_JOURNAL) -> Trace:
    drafter, texts = loop.drafter, []
    if not drafter:
        raise UserError("A trace needs a drafter. Drop drafter=none.")

    def stored_trace(job: Job) -> dict[str, Any]:
        return asdict(trace_text(loop, job))

    with progress("Tracing", len(jobs)) as advance:
        for number, job in enumerate(jobs):
            texts.append(TracedText.of(journal.once(f"trace {number}", partial(stored_trace, job))))
            advance()
    target = {"label": loop.target.label, "fingerprint": fingerprint(loop.target.checkpoint)}
    if not (digest := checkpoint_digest(loop.target.checkpoint)).startswith(BY_TIMES):  # a trace may travel
        target["digest"] = digest
    costs = measure_costs(loop, jobs, drafter.block)
    return Trace(target, drafter.name, drafter.block, drafter.confident, loop.context, texts, *costs)
