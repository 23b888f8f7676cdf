"""Holds a paced pair of arms at the plain speed that was asked for, while the machine's own speed drifts.

For a slower target each pass is multiplied. For a faster one the rest is, and the clock is rescaled. All arms take
turns of 6 tokens, and spin only at a turn's end, as spinning between steps lets the caches cool.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field

from spec.bench import metrics
from spec.bench.timing import Arm, time_jobs
from spec.engine.loop import Loop
from spec.prompts.records import Job

log = logging.getLogger(__name__)

LEAST_TARGET = 0.1  # the shortest that a paced target's step can be, as a share of the time outside it
RECENT_STEPS = 18  # from which the machine's present speed is taken
MOST_CORRECTION = 0.3  # the share by which a turn may depart from the speed, to make up for earlier turns


def first_stretches(speeds: Sequence[float], baseline: Loop, jobs: Sequence[Job]) -> list[float]:
    """Returns the stretch that each reachable speed needs, from the t and h of a short plain run."""
    pilot = Arm(baseline)
    for job in jobs:
        time_jobs([pilot], [job], lambda: None)
        if pilot.trials[-1].tokens:
            break
    else:
        return []
    seconds = metrics.mean_seconds(pilot.trials)
    t, h = seconds["target"], sum(seconds.values()) - seconds["target"]
    reachable = [speed for speed in speeds if 1 / speed > (1 + LEAST_TARGET) * h]
    for speed in sorted({*speeds} - {*reachable}):
        log.warning("Leaving out %g t/s: the loop alone takes %.2f ms a step, so no target reaches it.", speed, h * 1e3)
    return [(1 / speed - h) / t for speed in reachable]


@dataclass
class PacedArm(Arm):
    """An arm that takes each turn's stretch from its pair's `Pace`."""

    pace: "Pace" = field(kw_only=True)

    def decode_to(self, tokens: int) -> None:
        self.stretch = self.applied.stretch = self.pace.stretch_at(len(self.trials), tokens)
        super().decode_to(tokens)


class Pace:
    """A plain arm and a speculative one, at one plain speed.

    A turn's stretch is the same for both, and is set before either runs. If it followed the plain arm's own time in
    that turn, it would cancel the machine's noise for that arm alone, and bias the speedup.
    """

    def __init__(self, speed: float, stretch: float, baseline: Loop, loop: Loop) -> None:
        self.speed, self.first = speed, stretch
        self.plain, self.spec = (PacedArm(own, stretch, pace=self) for own in (baseline, loop))
        self.stretches: dict[tuple[int, int], float] = {}  # by trial, and by the tokens at which the turn ends

    def stretch_at(self, trial: int, tokens: int) -> float:
        if (trial, tokens) not in self.stretches:
            self.stretches[trial, tokens] = self._aim()
        return self.stretches[trial, tokens]

    def _aim(self) -> float:
        """Returns the stretch that gives the speed now, and makes up for the error so far over one answer's length."""
        trials = self.plain.trials
        if not (recent := [step.seconds for step in metrics.rounds_of(trials[-RECENT_STEPS:])[-RECENT_STEPS:]]):
            return self.first
        t = sum(seconds.target for seconds in recent) / len(recent)
        h = sum(map(sum, recent)) / len(recent) - t
        late = sum(trial.seconds * self.speed - trial.tokens for trial in trials)  # in steps
        correction = late / max(trials[-1].request.sampling.max_new_tokens, RECENT_STEPS)
        step = (1 - min(max(correction, -MOST_CORRECTION), MOST_CORRECTION)) / self.speed
        return max(step - h, LEAST_TARGET * h) / t


def paces(speeds: Sequence[float], stretches: Sequence[float], baseline: Loop, loop: Loop) -> list[Pace]:
    """Takes what `first_stretches` gave, which leaves out the fastest speeds if they cannot be reached."""
    reachable = [speed for speed in speeds if speed in sorted(speeds)[: len(stretches)]]
    return [Pace(*pair, baseline, loop) for pair in zip(reachable, stretches, strict=True)]
