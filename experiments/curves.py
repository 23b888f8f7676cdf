"""One curve of a sweep: a measured point, paced points, and the modelled line through them."""

import logging
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any, NamedTuple

import numpy as np

from experiments.best_k import Search, speedups_by_k
from experiments.pacing import Pace, first_stretches, paces
from experiments.pricing import Pricing, break_even_interval, samples_of
from spec.bench import metrics
from spec.bench.paired import Bench, baseline_of, compare, repeated, saving
from spec.bench.timing import Arm, Trial, time_jobs, time_widths, verify_costs, warm_up
from spec.engine.loop import Loop
from spec.policy.base import Fixed
from spec.prompts.records import Job
from spec.results.journal import NO_JOURNAL, Journal
from spec.verify import rule_for
from target.base.progress import progress

log = logging.getLogger(__name__)

STRETCHES = (1.4, 1 / 2.5, 1 / 8)  # factors on the target's real time, when no speeds are asked for
FASTER = (1 / 3, 1 / 12)  # the same for a sweep that spends its time on sweep.slow_speed
LINE_POINTS = 80
SLOWEST = 10.0  # t/s at which the modelled line starts, unless a point lies lower

# Cited from the write-up of GLM-5.2's port to the ds4 engine, which measured them on its own drafter and machine.
WRITE_UP = {"slow_speedup": 1.74, "fast_speedup": 0.89, "break_even_tps": 130.0}


class Point(NamedTuple):
    """A speedup at one target speed, which is measured, paced or modelled. It is a row of sweep.csv."""

    curve: str
    kind: str
    target_tps: float
    speedup: float
    speedup_low: float | None = None
    speedup_high: float | None = None


class Curve(NamedTuple):
    """A sweep's results for one target and drafter."""

    measured: Bench
    figures: dict[str, Any]
    points: list[Point]


def timed_point(label: str, plain: Arm, spec: Arm, prompts: int) -> Point:
    speeds = metrics.speeds(plain.trials, spec.trials, prompts)
    figures = (speeds[name] for name in ("baseline_tps", "speedup", "speedup_low", "speedup_high"))
    return Point(label, "measured" if plain.stretch == 1 else "paced", *figures)


def modelled_line(label: str, pricing: Pricing, timed: list[float], break_even: float | None) -> list[Point]:
    reached = [*timed, break_even or SLOWEST]
    line = np.geomspace(min(SLOWEST, *reached), min(1.5 * max(reached), 1 / pricing.h), LINE_POINTS).tolist()
    return [Point(label, "modelled", tps, pricing.speedup(tps)) for tps in sorted({*line, *timed})]


def whole_block(loop: Loop, jobs: Sequence[Job], journal: Journal, label: str) -> list[Trial]:
    """Runs the jobs untimed with every draft verified, to show the acceptance that a short K or a threshold hides."""
    arm = Arm(loop, policy=Fixed())
    with progress("Verifying whole blocks", len(jobs)) as advance:
        time_jobs([arm], jobs, advance, journal, f"Whole blocks of {label}")
    return arm.trials


def acceptance_of(trials: Sequence[Trial]) -> dict[str, Any]:
    domains = {name: metrics.acceptance(metrics.rounds_of(some)) for name, some in metrics.by_domain(trials).items()}
    return metrics.acceptance(metrics.rounds_of(trials)) | {"domains": domains}


def settle_k(
    loop: Loop, job: Job, search: Search | None, journal: Journal, label: str
) -> tuple[dict[int, float], list[float]]:
    """Returns each width's verify cost, and each K's modelled speedup. A `search` leaves the best K as the policy."""
    others = whole_block(loop, search.jobs, journal, f"{label}, to find K") if search else []
    widths, by_k = time_widths(loop, job), []
    if search:
        requests = [trial.request for trial in others]
        by_k = journal.once(f"K of {label}", lambda: speedups_by_k(requests, widths)[: search.most_k])
    if by_k:
        loop.policy = Fixed(1 + by_k.index(max(by_k)))
        log.info(
            "Of 1 to %d, K=%d suits this pair best, on prompts that are not timed. policy.k sets another.",
            len(by_k),
            loop.k,
        )
    return verify_costs(widths), by_k


def sweep_curve(
    loop: Loop,
    jobs: Sequence[Job],
    speeds: Sequence[float],
    repeats: int | None,
    suffix: str = "",
    journal: Journal = NO_JOURNAL,
    saves: bool = False,
    search: Search | None = None,
    slow: float | None = None,
    usual: Sequence[float] = STRETCHES,
) -> Curve:
    """Measures one curve, with all speeds taking turns in one paired timing.

    `loop` needs a batch size of one more than the number of paced speeds. With `saves`, the curve's generations become
    the run's. Without `speeds` it has the `usual` stretches, and then `slow` is timed by itself.
    """
    label = loop.target.label + suffix + (" (lossy)" if rule_for(jobs[0].sampling).lossy else "")
    baseline, trials = baseline_of(loop), repeated(jobs, repeats)

    def stretched(stretches: Sequence[float]) -> list[tuple[Arm, Arm]]:
        return [(Arm(baseline, stretch), Arm(loop, stretch)) for stretch in stretches]

    def run(title: str, pairs: list[tuple[Arm, Arm]]) -> list[tuple[Arm, Arm]]:
        with progress(title, len(trials)) as advance:
            kept = journal if saves and pairs[0][0].stretch == 1 else NO_JOURNAL
            saved = saving(pairs[0][1], jobs, len(trials), kept, advance)
            time_jobs([arm for pair in pairs for arm in pair], trials, saved, journal, title)
        return pairs

    def paced(title: str, asked: Sequence[float]) -> list[Pace]:
        stretches = journal.once(title, lambda: first_stretches(asked, baseline, jobs)) if asked else []
        return paces(asked, stretches, baseline, loop)

    warm_up(baseline, jobs[0])
    costs, by_k = settle_k(loop, jobs[0], search, journal, label)
    held = paced(label, speeds)
    pairs = run(f"Timing {label}", stretched([1] if speeds else [1, *usual]) + [(p.plain, p.spec) for p in held])
    measured = compare(*pairs[0], len(jobs), costs)
    pricing = Pricing.of(samples := samples_of(measured))
    adapts = loop.policy.adapts  # then its rounds change with the speed, and one pricing cannot hold
    adapting = f"policy={loop.policy.name} changes its rounds with the target's speed"
    break_even, reason = (None, adapting) if adapts else pricing.break_even()
    if break_even and not speeds:  # make sure that a paced point lies on each side
        at, done = pricing.step_at(break_even) / pricing.t, [plain.stretch for plain, _ in pairs[1:]]
        missing = [at / 2] if min(done) > at / 1.2 else []
        if max(done) < at < 3.5:
            missing.append(min(at * 1.5, 4))
        if missing:
            pairs += run(f"Pacing {label} past break-even", stretched(missing))
    if slow and not speeds:
        held = paced(f"{label} at {slow:g} t/s", speeds := [slow])
        for pace in held:
            pairs += run(f"Pacing {label} at {slow:g} t/s", [(pace.plain, pace.spec)])

    whole = whole_block(loop, jobs, journal, label)
    points = [timed_point(label, *pair, len(jobs)) for pair in pairs]
    reached = {pace.speed: timed_point(label, pace.plain, pace.spec, len(jobs)).target_tps for pace in held}
    errors = [abs(point.speedup / pricing.speedup(point.target_tps) - 1) for point in points[1:] if not adapts]
    points += [] if adapts else modelled_line(label, pricing, [point.target_tps for point in points], break_even)
    figures = {
        "curve": label,
        "break_even_tps": break_even,
        **{key: None if adapts else end for key, end in break_even_interval(samples).items()},
        "break_even_reason": reason,
        "whole_block": {"k": loop.drafter.block if loop.drafter else 0, **acceptance_of(whole)},
        "modelled_speedup_by_k": {str(k): speedup for k, speedup in enumerate(by_k, 1)},
        "pricing": asdict(pricing),
        "paced_error": max(errors, default=None),
        "asked_speeds": [{"asked_tps": speed, "target_tps": reached.get(speed)} for speed in speeds],
        "overhead_for_write_up": None if adapts else pricing.overhead_for(WRITE_UP["break_even_tps"]),
    }
    return Curve(measured, measured.figures | figures, points)
