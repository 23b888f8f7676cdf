"""Recorded rounds priced with a cost curve: speedup = tau (t + h) / (v t + o). docs/experiments.md derives it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from spec.bench.intervals import Samples, t_quantile
from spec.bench.paired import Bench
from spec.engine.round import Round


@dataclass(frozen=True)
class Pricing:
    """The terms of the speedup formula, which give the speedup at any target speed."""

    tau: float  # tokens delivered per round
    t: float  # seconds of a one-row target step
    v: float  # mean cost of a verify pass, in one-row steps
    h: float  # seconds of a plain step outside the target
    o: float  # seconds of a round outside the target

    @classmethod
    def of(cls, samples: Samples) -> "Pricing":
        return cls.of_sums(*samples.table.sum(0).tolist())

    @classmethod
    def of_sums(cls, *sums: Any) -> "Pricing":
        """Takes the columns that `amounts` gives, as numbers or as arrays."""
        _, steps, step_target, step_seconds, tokens, rounds, target, seconds = sums
        t = step_target / steps
        return cls(tokens / rounds, t, target / rounds / t, step_seconds / steps - t, (seconds - target) / rounds)

    def step_at(self, tps: float) -> float:
        """Returns the t that gives this plain speed. It is not positive for a speed that h alone rules out."""
        return 1 / tps - self.h

    def speedup(self, tps: float) -> float:
        return self.tau / tps / (self.v * self.step_at(tps) + self.o)

    def break_even(self) -> tuple[float | None, str | None]:
        """Returns the plain speed above which speculation loses, or why there is none."""
        if self.tau <= self.v:
            cause = f"a verify pass costs {self.v:.2f} steps and yields {self.tau:.2f} tokens"
            return None, f"{cause}, so even a slow target loses"
        if self.o <= self.tau * self.h:
            cause = "a round spends less outside the target than the plain steps that it replaces"
            return None, f"{cause}, so every speed wins"
        return 1 / ((self.o - self.tau * self.h) / (self.tau - self.v) + self.h), None

    def overhead_for(self, tps: float) -> float | None:
        """Returns the o that would put break-even at this speed, or None if no o would."""
        o = self.tau / tps - self.v * self.step_at(tps)
        return o if self.tau > self.v and self.step_at(tps) > 0 else None


def amounts(steps: Sequence[float], tokens: int, rounds: Sequence[Round], seconds: float) -> list[float]:
    """Returns one sample's row. `steps` are the baseline's count, its seconds in the target, and all its seconds."""
    return [steps[0] + len(rounds), *steps, tokens, len(rounds), sum(round.seconds.target for round in rounds), seconds]


def samples_of(measured: Bench) -> Samples:
    rows = []
    for plain, spec in zip(measured.plain, measured.spec, strict=True):
        steps = len(plain.rounds), sum(step.seconds.target for step in plain.rounds), plain.seconds
        rows.append(amounts(steps, spec.tokens, spec.rounds, spec.seconds))
    return Samples.of(rows, measured.figures["prompts"])


def break_even_interval(samples: Samples) -> dict[str, Any]:
    """Returns the speeds at which a gain cannot be told from a loss, by Fieller's method. An open end is None.

    Where a plain step takes x seconds a round saves a x - b, and the ends are where that is just significant. As a
    nears 0 no slow speed is sure to gain, which an interval made from the estimate's own spread would hide.
    """

    def line(*sums: Any) -> list[Any]:
        pricing = Pricing.of_sums(*sums)
        return [pricing.tau - pricing.v, pricing.o - pricing.v * pricing.h]

    low, high, possible = None, None, True
    if samples.enough:
        (a, b), h = line(*samples.table.sum(0)), Pricing.of(samples).h
        spread = np.outer([a, b], [a, b]) - t_quantile(len(samples.table) - 1) ** 2 * samples.covariance(line)
        surety = [spread[0, 0], -2 * spread[0, 1], spread[1, 1]]  # a polynomial in x, positive where the sign is sure
        if np.isfinite(surety).all():
            ends = [float(x) for x in np.roots(surety).real if x > h]
            sure_when_fastest = np.polyval(surety, h) > 0
            possible = bool(ends) or not sure_when_fastest
            if a > 0 and surety[0] > 0 and ends:
                low = 1 / max(ends)
            if a * h < b and sure_when_fastest and ends:
                high = 1 / min(ends)
    return {"break_even_low": low, "break_even_high": high, "break_even_possible": possible}
