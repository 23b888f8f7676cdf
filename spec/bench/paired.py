"""Speculation against the baseline: the same loop, kernels and prompts, in pairs."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from spec.bench import metrics
from spec.bench.departure import common_prefix, departure
from spec.bench.intervals import LEAST_SAMPLES
from spec.bench.learning import unseen
from spec.bench.routing import distinct_experts
from spec.bench.timing import Arm, Trial, check_kernels, time_jobs, warm_up
from spec.engine.loop import Loop
from spec.engine.precompile import precompile
from spec.engine.request import Request
from spec.prompts.records import Job
from spec.results.journal import NO_JOURNAL, Journal
from spec.verify import rule_for, rule_labels
from target.base.errors import UserError, check_least
from target.base.progress import progress
from target.models.target import Target
from target.state.pages import pages_for
from target.step.batch import Chunk


@dataclass(frozen=True)
class Bench:
    """The trials of both arms, and the figures for summary.json."""

    plain: list[Trial]
    spec: list[Trial]
    figures: dict[str, Any]


def baseline_of(loop: Loop) -> Loop:
    precompile(baseline := Loop(loop.target, loop.tokenizer, **asdict(loop.options)))
    return baseline


def repeated(jobs: Sequence[Job], repeats: int | None) -> list[Job]:
    check_least("repeats", repeats, 1)
    if not jobs:
        raise UserError("There is nothing to time. Give at least one prompt.")
    return list(jobs) * (repeats or -(-LEAST_SAMPLES // len(jobs)))


def saving(
    arm: Arm, jobs: Sequence[Job], trials: int, journal: Journal, advance: Callable[[], None]
) -> Callable[[], None]:
    """Returns an `advance` for `time_jobs` that also saves the arm's generations of the last pass as they finish."""

    def save() -> None:
        if (number := len(arm.trials) - 1 - (trials - len(jobs))) >= 0:
            journal.save_generation(number, arm.trials[-1].request, jobs[number].domain, jobs[number].turn)
        advance()

    return save


def bench(loop: Loop, jobs: Sequence[Job], repeats: int | None = None, journal: Journal = NO_JOURNAL) -> Bench:
    """Times a loop against its baseline. With no drafter the two are the same, which shows the machine's noise."""
    check_kernels(loop.target)
    trials = repeated(jobs, repeats)
    with unseen(loop, jobs) as learns, progress("Timing", len(trials)) as advance:
        applied = loop.policy_for(rule_for(job.sampling) for job in jobs)
        plain, spec = Arm(baseline_of(loop)), Arm(loop, policy=None if applied is loop.applied else applied.policy)
        warm_up(plain.loop, jobs[0])
        costs = warm_up(loop, jobs[0])
        time_jobs([plain, spec], trials, saving(spec, jobs, len(trials), journal, advance), journal)
    measured = compare(plain, spec, len(jobs), costs)
    measured.figures["drafter_learns"] = learns
    if loop.target.architecture.experts:
        answers = [trial.request for trial in plain.trials[: len(jobs)]]
        measured.figures["distinct_experts"] = distinct_experts(loop.target, answers, loop.k)
    return measured


def compare(plain_arm: Arm, spec_arm: Arm, prompts: int, costs: dict[int, float]) -> Bench:
    plain, spec, loop = plain_arm.trials, spec_arm.trials, spec_arm.loop
    if not metrics.rounds_of(plain) or not metrics.rounds_of(spec):
        raise UserError(
            "Every prompt ended at its first token, so nothing was timed. Raise max_new_tokens, or set ignore_eos=true."
        )
    sampling, rule = spec[0].request.sampling, spec[0].request.rule
    differing = [n for n, (a, b) in enumerate(zip(plain, spec, strict=True)) if a.request.tokens != b.request.tokens]
    promised, applied = rule.keeps_text, spec_arm.applied
    kept = spec[-prompts:]  # the last pass, which is saved; under policy=auto the passes' rounds differ
    plain_domains, kept_domains = metrics.by_domain(plain), metrics.by_domain(kept)
    domains = {
        domain: metrics.speeds(plain_domains[domain], trials, len(kept_domains[domain]))
        | acceptance(kept_domains[domain], trials)
        for domain, trials in metrics.by_domain(spec).items()
    }
    figures = {
        "kind": "measured",
        "k": applied.k,
        "nodes": applied.nodes if loop.takes_trees(applied, [rule]) else 0,
        "policy": applied.policy.name,
        "adaptive": applied.policy.adapts,
        "drafter_name": applied.drafter.name if applied.drafter else None,
        **rule_labels(sampling),
        "prompts": prompts,
        "trials": len(spec),
        **metrics.speeds(plain, spec, prompts),
        "prefill_tps": prefill_tps(plain),
        "spec_prefill_tps": prefill_tps(spec),
        **acceptance(kept, spec),
        "identical": not differing,
        "mismatches": [
            {"prompt": n, **mismatch(loop.target, plain[n].request, spec[n].request)}
            for n in differing
            if promised and n < prompts
        ],
        "domains": domains,
        "step_seconds": metrics.mean_seconds(plain),
        "round_seconds": metrics.mean_seconds(spec),
        "verify_costs": [{"width": width, "seconds": seconds} for width, seconds in costs.items()],
        "definitions": metrics.DEFINITIONS,
    }
    if rule.lossy:
        pairs = [(a.request, b.request) for a, b in zip(plain[-prompts:], kept, strict=True)]
        figures["departure"] = departure(loop.target, pairs)
    return Bench(plain, spec, figures)


def prefill_tps(trials: Sequence[Trial]) -> float | None:
    tokens = sum(len(trial.request.prompt_ids) - trial.request.shared for trial in trials)
    return metrics.share(tokens, sum(trial.prefill_seconds for trial in trials))


def acceptance(kept: Sequence[Trial], timed: Sequence[Trial]) -> dict[str, Any]:
    return metrics.acceptance(metrics.rounds_of(kept)) | {"rounds": len(metrics.rounds_of(timed))}


def mismatch(target: Target, plain: Request, spec: Request) -> dict[str, float]:
    """Returns where two texts first differ, and the gap between the two tokens' logits. A near-tie is only rounding."""
    at = common_prefix(plain.tokens, spec.tokens)
    pages = pages_for(at)
    logits = target.logits(Chunk(plain.tokens[:at], 0, range(pages), 1), target.allocate(pages))
    assert logits is not None
    gap = abs(float(logits[0, plain.tokens[at]] - logits[0, spec.tokens[at]]))
    return {"position": at - len(plain.prompt_ids), "logit_gap": gap}
