"""Fits the forecast's constants to published measurements, and scores it on each source without that source.

python -m experiments.forecast.check published-speedups.csv
"""

import itertools
import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from experiments.curves import WRITE_UP
from experiments.forecast.model import Constants
from experiments.forecast.published import Row, read_rows

GRID = [
    Constants(*values)
    for values in itertools.product((0.3, 0.4, 0.5, 0.7), (0, 0.25, 0.5, 0.75, 1), (0, 1e-3, 2e-3, 4e-3, 8e-3, 16e-3))
]
COVERAGE = 0.85  # of the fitted rows, which leaves about 80% of a new source's
MISS = 0.2


class Score(NamedTuple):
    """A published row, with the speedup that was forecast for it."""

    row: Row
    predicted: float
    covered: bool | None = None

    @property
    def error(self) -> float:
        assert self.row.speedup
        return self.predicted / self.row.speedup - 1


def weights(rows: Sequence[Row]) -> np.ndarray:
    """Returns row weights under which each source counts once."""
    counts = Counter(row.source for row in rows)
    return np.array([1 / counts[row.source] for row in rows])


def quantile(values: Sequence[float] | np.ndarray, weight: np.ndarray, share: float) -> float:
    order = np.argsort(values)
    return float(np.asarray(values)[order][np.searchsorted(weight[order].cumsum(), share * weight.sum())])


def log_error(row: Row, constants: Constants) -> float:
    """Returns the log error of the speedup if the row gives an accepted length, or else of the verify pass's speed."""
    assert row.forecast
    forecast = replace(row.forecast, constants=constants)
    if row.length and row.speedup:
        return float(np.log(row.length / forecast.round(row.k) / row.speedup))
    assert row.verify
    return float(np.log(row.verify * forecast.step / forecast.verify(row.k)))


class Check:
    """Leave-one-source-out validation of the forecast, over a grid of constants."""

    def __init__(self, rows: list[Row]) -> None:
        self.timed = [row for row in rows if row.length and row.speedup]
        # A length that follows from a rate and a guessed K cannot test a blind forecast.
        self.rows = [row for row in rows if row.forecast and (row.verify or (row in self.timed and not row.inferred))]
        self.errors = np.array([[log_error(row, constants) for row in self.rows] for constants in GRID])
        self.resolved = np.array([row.source for row in self.rows])
        self.scored = np.array([row in self.timed for row in self.rows])

    def fit(self, *without: str) -> int:
        return int((np.abs(self.errors) @ (weights(self.rows) * ~np.isin(self.resolved, without))).argmin())

    def spread(self, *without: str) -> float:
        """Returns the factor either way that covers most rows, when each is forecast without its own source."""
        errors = np.array([self.errors[self.fit(source, *without), n] for n, source in enumerate(self.resolved)])
        kept = self.scored & ~np.isin(self.resolved, without)
        return covering_factor(errors[kept])

    def blind(self) -> list[Score]:
        scores = []
        for source in dict.fromkeys(self.resolved[self.scored]):
            errors, spread = self.errors[self.fit(source)], self.spread(source)
            for n in np.flatnonzero(self.scored & (self.resolved == source)):
                row, factor = self.rows[n], float(np.exp(errors[n]))
                scores.append(Score(row, (row.speedup or 0) * factor, 1 / spread <= factor <= spread))
        return scores

    def untimed(self) -> tuple[list[Score], list[float]]:
        """Forecasts each row without its plain speed. Returns the scores, and the errors in that speed."""
        scores, speeds = [], []
        for row, *_ in self.blind():
            assert row.forecast and row.length
            forecast = replace(row.forecast, measured_step=None, constants=GRID[self.fit(row.source)])
            scores.append(Score(row, row.length / forecast.round(row.k)))
            speeds += [forecast.plain_tps / row.baseline_tps - 1] if row.baseline_tps else []
        return scores, speeds

    def given_one(self) -> list[Score]:
        """Forecasts each row from each other workload of its set-up. At one K, that needs no constants."""
        pairs = [(a, b) for a, b in itertools.permutations(self.timed, 2) if a.setup == b.setup]
        return [Score(row, (row.length or 0) * (known.speedup or 0) / (known.length or 1)) for known, row in pairs]


def medians(scores: Sequence[Score]) -> tuple[float, float]:
    """Returns the median absolute error over rows, and the same with each source counting once."""
    errors = np.abs([score.error for score in scores])
    return float(np.median(errors)), quantile(errors, weights([score.row for score in scores]), 0.5)


def rules(scores: Sequence[Score]) -> dict[str, list[Score]]:
    """Scores the two rules of thumb on the same rows."""

    def by_speed(row: Row) -> float:
        return WRITE_UP["fast_speedup" if (row.baseline_tps or 0) > WRITE_UP["break_even_tps"] else "slow_speedup"]

    return {
        "Speedup = accepted length": [Score(row, row.length or 0) for row, *_ in scores],
        "The 130 t/s rule": [Score(row, by_speed(row)) for row, *_ in scores],
    }


def covering_factor(log_errors: np.ndarray) -> float:
    return float(np.exp(np.quantile(np.abs(log_errors), COVERAGE)))


def main(path: str) -> None:
    check = Check(read_rows(Path(path)))
    blind, given, (untimed, speeds) = check.blind(), check.given_one(), check.untimed()
    glm = [score for score in blind if "GLM" in score.row.label]
    forecasts = {"Given one timed workload": given, "Blind": blind, "Blind, GLM": glm, "With no plain speed": untimed}
    print("| Forecast | Cases | Sources | Median error | By source | Worst | Range |\n" + "|---" * 7 + "|")
    for name, scores in (forecasts | rules(blind)).items():
        counts, (by_row, by_source) = f"{len(scores)} | {len({s.row.source for s in scores})}", medians(scores)
        errors = [score.error for score in scores]
        worst, spread = max(errors, key=abs), covering_factor(np.log1p(errors))
        print(f"| {name} | {counts} | {by_row:.1%} | {by_source:.1%} | {worst:+.0%} | {spread:.2f} |")
    print(f"\nThe blind range covers {np.mean([bool(score.covered) for score in blind]):.0%} of rows.")
    print(f"On all rows: {GRID[check.fit()]}; the range is a factor of {check.spread():.2f}.")
    print(
        f"A modelled plain speed misses by a median {np.median(np.abs(speeds)):.0%}, up to {max(speeds, key=abs):+.0%}."
    )
    print("\n| Source | Blind miss | K | Published | Forecast | Error |\n|---|---|---|---|---|---|")
    for score in blind:
        if abs(score.error) > MISS:
            row, k = score.row, score.row.k if score.row.k_given else "guessed"
            print(
                f"| {row.source} | {row.label} | {k} | {row.speedup:.2f} | {score.predicted:.2f} | {score.error:+.0%} |"
            )


if __name__ == "__main__":
    main(*sys.argv[1:])
