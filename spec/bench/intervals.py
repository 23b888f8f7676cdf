"""95% intervals for figures that are functions of sums, by the jackknife and Student's t."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

LEAST_SAMPLES = 5  # with fewer, one odd sample decides the interval, and it misses too often
MOST_SAMPLES = 10_000  # a difference that needs more is not worth settling
POWER = 0.84  # standard errors to spare, so that the samples asked for settle it four times in five

Statistic = Callable[..., Any]  # from the sum of each column to one figure or several


def t_quantile(freedom: int) -> float:
    """Returns the 97.5th percentile of Student's t by its Cornish-Fisher series, within 0.001 from 4 degrees on."""
    return float(np.polyval([1.5895341, 2.5558497, 2.8224986, 2.3722712, 1.959964], 1 / freedom))


class Samples(NamedTuple):
    """Independent samples, each a row of amounts that add up."""

    table: np.ndarray
    unit: str

    @classmethod
    def of(cls, rows: Sequence[Sequence[float]], prompts: int | None = None, unit: str = "pairs") -> "Samples":
        """Takes a row for each trial, in passes over `prompts`. Rows whose first amount is 0 are left out.

        A prompt's repeats tell nothing new about other prompts, so they make one sample. With too few prompts for
        that each trial is one, and the interval holds for those prompts only.
        """
        table = np.array(rows, float)
        if prompts:
            merged = table.reshape(-1, prompts, table.shape[1]).sum(0)
            if np.count_nonzero(merged[:, 0]) >= LEAST_SAMPLES:
                table, unit = merged, "prompts"
        return cls(table[table[:, 0] > 0], unit)

    @property
    def enough(self) -> bool:
        return len(self.table) >= LEAST_SAMPLES

    def covariance(self, statistic: Statistic) -> np.ndarray:
        """Returns the covariance of the statistic's figures, from their values with each sample left out in turn."""
        count = len(self.table)
        with np.errstate(all="ignore"):
            values = np.atleast_2d(statistic(*(self.table.sum(0) - self.table).T))
            return np.atleast_2d(np.cov(values, bias=True) * (count - 1))

    def ratio(self, name: str, statistic: Statistic) -> dict[str, Any]:
        """Returns a positive figure's interval, and the samples needed if that is absent or holds 1."""
        count, low, high = len(self.table), None, None
        needed: int | None = max(LEAST_SAMPLES, count + 1)
        error = math.sqrt(self.covariance(lambda *sums: np.log(statistic(*sums)))[0, 0]) if count > 1 else math.nan
        if math.isfinite(error):
            value = float(statistic(*self.table.sum(0)))
            if self.enough:
                factor = math.exp(t_quantile(count - 1) * error)
                low, high = value / factor, value * factor
            needed = samples_to_settle(abs(math.log(value)), error * math.sqrt(count), count)
        counts = {"samples": count, "sample_unit": self.unit, "samples_needed": needed}
        return {f"{name}_low": low, f"{name}_high": high} | counts


def samples_to_settle(effect: float, deviation: float, count: int) -> int | None:
    """Returns how many samples would show the effect, or None if these `count` do, or if no feasible number would."""
    if count >= LEAST_SAMPLES and effect * math.sqrt(count) > t_quantile(count - 1) * deviation:
        return None
    more = range(max(LEAST_SAMPLES, count + 1), MOST_SAMPLES)
    return next((n for n in more if effect * math.sqrt(n) > (t_quantile(n - 1) + POWER) * deviation), None)
