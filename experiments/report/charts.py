"""The charts that any task can use. Each takes plain rows, and returns a figure."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from experiments.report.figures import COLOURS, canvas, finished, log_ticks, name_rows, plain

Interval = tuple[str, float | None, float | None, float | None]  # a label, a ratio, and the ends of its interval

ROW = 0.28  # inches
WIDE = 20  # the ratio of the largest value to the smallest, above which an axis is logarithmic
MARKERS = "osD^vP*X"
LINES = "-", "--", ":", "-."


def known(value: float | None) -> float | None:
    """Returns the value if it is a ratio that can be drawn."""
    return value if value is not None and 0 < value < math.inf else None


def number(value: float) -> str:
    return f"{value:.2f}" if 0.01 <= value < 1000 else f"{value:.2g}"


def interval_chart(rows: Sequence[Interval], title: str, axis: str) -> Figure:
    """Draws each ratio beside a line at 1. Its figures stand at the right, as a dot can hide a narrow interval."""
    axes = canvas(title, axis, "", (5, ROW * max(len(rows), 2)))
    axes.axvline(1, color="black", linewidth=0.8)
    reached, figures = [0.95, 1.05], []
    for place, (_, *values) in enumerate(rows):
        value, low, high = map(known, values)
        figures.append(number(value) if value else "-")
        if low and high:
            axes.plot([low, high], [place, place], "|-", color=COLOURS[0], linewidth=1.2, gid="interval")
            figures[-1] += f" ({number(low)} to {number(high)})"
            reached += [low, high]
        elif value:
            figures[-1] += " (no interval)"
        if value:
            axes.plot(value, place, "o", color=COLOURS[0], markersize=5, gid="point")
            reached.append(value)
    least, most = min(reached), max(reached)
    if most / least > WIDE:
        margin = (most / least) ** 0.05
        axes.set_xscale("log")
        log_ticks(axes.xaxis, *axes.set_xlim(least / margin, most * margin))
    else:
        axes.set_xlim(least - 0.05 * (most - least), most + 0.05 * (most - least))
        axes.xaxis.set_major_locator(MaxNLocator(7, steps=[1, 2, 5, 10]))
    name_rows(axes, [plain(row[0], 60) for row in rows])
    for place, text in enumerate(figures):
        axes.text(1.02, place, text, transform=axes.get_yaxis_transform(), va="center", fontsize=9)
    return finished(axes)


def line_style(place: int) -> dict[str, Any]:
    """Returns a style that also tells lines apart in grey. The first 56 all differ."""
    colour, marker, line = (options[place % len(options)] for options in (COLOURS, MARKERS, LINES))
    return {"color": colour, "marker": marker, "linestyle": line, "markersize": 5}


def position_chart(lines: Sequence[tuple[str, Sequence[float | None]]]) -> Figure:
    """Takes each line's name, and its `accepted_by_position`."""
    axes = canvas("Acceptance by position (measured)", "Depth of the draft", "Share of rounds that keep it")
    for place, (name, shares) in enumerate(lines):
        axes.plot(range(1, len(shares) + 1), np.array(shares, float), label=plain(name, 50), **line_style(place))
    axes.set(ylim=(-0.04, 1.04), xlim=(0.5, 0.5 + max([1, *(len(shares) for _, shares in lines)])))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    return finished(axes, axes.lines, columns=1 + (len(lines) > 4))


def training_chart(history: list[dict[str, float]], method: str) -> Figure:
    axes = canvas(f"Training {method}", "Step", "Training loss")
    other = axes.twinx()
    other.spines[["top", "left"]].set_visible(False)
    lines = (axes, "loss", "Training loss"), (other, "accepted_length", "Held-out accepted length")
    for (own, key, label), colour in zip(lines, COLOURS, strict=False):
        known_at = [entry for entry in history if key in entry]
        own.plot(
            [entry["step"] for entry in known_at], [entry[key] for entry in known_at], "o-", color=colour, markersize=4
        )
        own.set_ylabel(label, color=colour)
        own.ticklabel_format(axis="y", style="plain", useOffset=False)
    axes.set_xlim(left=0)
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    return finished(axes)
