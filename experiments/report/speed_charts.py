"""The charts of speedup against target speed, for a sweep and for a replay."""

from collections.abc import Sequence
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from experiments.curves import WRITE_UP
from experiments.report.charts import LINES, ROW
from experiments.report.figures import COLOURS, DPI, GREY, canvas, finished, log_ticks, name_rows, plain
from experiments.report.findings import break_even_label, caveats, misses
from spec.bench import verdict

Curves = Sequence[dict[str, Any]]

SPEED = "Plain decode speed of the target (tokens/s)"
WIDTH, HEIGHT = 7.0, 3.6  # inches of the plot
APART = 9 / 72  # inches between the centres of two points that do not touch
MARKS = {"measured": ("o", 7), "paced": ("s", 6)}
MISSED = "Pacing missed a speed that was asked for, so its point is at the speed that it had."
MOVED = "Points that would cover each other are moved apart sideways; sweep.csv has their speeds."


def speed_canvas(title: str, speeds: Sequence[float], width: float = WIDTH) -> Axes:
    axes = canvas(title, SPEED, "Speedup", (width, HEIGHT))
    margin = max((max(speeds) / min(speeds)) ** 0.04, 1.25)
    axes.set_xscale("log")
    log_ticks(axes.xaxis, *axes.set_xlim(min(speeds) / margin, max(speeds) * margin))
    axes.axhline(1, color="black", linewidth=0.8)
    return axes


def speedup_chart(points: pd.DataFrame, curves: Curves) -> Figure:
    points = points.astype({"speedup_low": float, "speedup_high": float})
    timed = points[points["kind"] != "modelled"].sort_values("target_tps")
    speeds = [*points["target_tps"], *filter(None, (curve["break_even_tps"] for curve in (*curves, WRITE_UP)))]
    axes = speed_canvas("Speedup against target speed", speeds, max(WIDTH, APART * (len(timed) + 2)))
    scale_speedups(axes, points)
    placed = timed.assign(x=moved_apart(axes, timed))
    lines = []
    for place, curve in enumerate(curves):
        line = points[(points["curve"] == verdict.label(curve)) & (points["kind"] == "modelled")]
        style: dict[str, Any] = {"color": COLOURS[place], "linestyle": LINES[place]}
        lines += axes.plot(line["target_tps"], line["speedup"], label=legend_entry(curve), **style)
        draw_points(axes, placed[placed["curve"] == verdict.label(curve)], COLOURS[place])
    spread = "with 95% interval" if curves[0]["speedup_low"] else "with too few samples for an interval"
    legend = [
        Line2D([], [], color=GREY, marker="o", markersize=7, linestyle="", label=f"measured,\n{spread}"),
        Line2D([], [], color=GREY, marker="s", markerfacecolor="white", linestyle="", label="paced"),
        Line2D([], [], color=GREY, label="modelled"),
        *lines,
        draw_write_up(axes),
    ]
    draw_break_evens(axes, curves)
    notes = [what_ran(curves[0]["target"]), *[MOVED] * any(placed["x"] != placed["target_tps"])]
    notes += [MISSED] * any(misses(asked) for curve in curves for asked in curve.get("asked_speeds", []))
    return finished(axes, legend, 2, " ".join([*notes, *caveats(curves)]))


def legend_entry(curve: dict[str, Any]) -> str:
    title = f"{plain(verdict.label(curve), 40)}, K={'auto' if curve.get('policy') == 'auto' else curve['k']}"
    title += f", trees of {curve['nodes']}" if curve.get("nodes") and not curve["adaptive"] else ""
    return f"{title}: measured {curve['speedup']:.2f}x,\n{break_even_label(curve)}"


def what_ran(target: dict[str, Any]) -> str:
    weights = "as stored" if target["quant"] == "none" else target["quant"]
    devices = target.get("devices", ["cpu"])
    where = f"{target['threads']} threads" if devices == ["cpu"] else ", ".join(devices)
    return f"Weights: {weights}. Kernels: {target['kernels']}, {where}."


def scale_speedups(axes: Axes, points: pd.DataFrame) -> None:
    """Fits every interval on the axis, which is logarithmic if the widest would flatten the curves."""
    values = points[["speedup", "speedup_low", "speedup_high"]].to_numpy()
    least, most = (
        np.nanmin(values, initial=WRITE_UP["fast_speedup"]),
        np.nanmax(values, initial=WRITE_UP["slow_speedup"]),
    )
    if most > 3 * max(points["speedup"].max(), WRITE_UP["slow_speedup"]):
        margin = (most / least) ** 0.05
        axes.set_yscale("log")
        log_ticks(axes.yaxis, *axes.set_ylim(least / margin, most * margin))
    else:
        axes.set_ylim(min(0, least - 0.03 * most), 1.06 * most)


def moved_apart(axes: Axes, timed: pd.DataFrame) -> np.ndarray:
    """Returns where to draw points that are sorted by speed: at their speeds, unless some would cover others."""

    def inches(column: str) -> np.ndarray:
        return axes.transData.transform(np.c_[timed["target_tps"], timed[column].fillna(timed["speedup"])]).T / DPI

    (x, low), (_, high) = inches("speedup_low"), inches("speedup_high")
    gaps = (max(x[b] - x[a], low[a] - high[b], low[b] - high[a]) for a, b in combinations(range(len(x)), 2))
    if min(gaps, default=APART) >= APART:
        return timed["target_tps"].to_numpy()
    steps = APART * np.arange(len(x))  # without these, points are far enough apart just if they are in order
    pushed_right, pushed_left = np.maximum.accumulate(x - steps), np.minimum.accumulate((x - steps)[::-1])[::-1]
    x = np.clip((pushed_right + pushed_left) / 2, APART, axes.bbox.width / DPI - APART - steps[-1]) + steps
    return axes.transData.inverted().transform(np.c_[x, low] * DPI)[:, 0]


def draw_points(axes: Axes, points: pd.DataFrame, colour: str) -> None:
    for point in points.to_dict("records"):
        if point["speedup_low"] > 0:
            ends = point["speedup_low"], point["speedup_high"]
            axes.plot([point["x"]] * 2, ends, "_-", color=colour, linewidth=1, markersize=5, gid="interval")
        (marker, size), face = MARKS[point["kind"]], colour if point["kind"] == "measured" else "white"
        axes.plot(point["x"], point["speedup"], marker, color=colour, ms=size, mfc=face, zorder=3, gid="point")


def draw_write_up(axes: Axes) -> Line2D:
    style: dict[str, Any] = {"color": GREY, "linestyle": ":", "linewidth": 1}
    slow, fast, speed = (WRITE_UP[key] for key in ("slow_speedup", "fast_speedup", "break_even_tps"))
    axes.axhline(slow, **style)
    label = (
        f"the ds4 port write-up, on another model and machine:\n"
        f"{slow}x on a slow target, {fast}x on a fast one, break-even near {speed:.0f} t/s"
    )
    return axes.axhline(fast, label=label, **style)


def draw_break_evens(axes: Axes, curves: Curves) -> None:
    """Gives each break-even a row under the plot. An end that is open, or off the chart, is an arrow."""
    shown = [(curve, COLOURS[place]) for place, curve in enumerate(curves) if curve["break_even_tps"] or bounded(curve)]
    shown.append(({"curve": "the write-up", "break_even_tps": WRITE_UP["break_even_tps"]}, GREY))
    left, right = axes.get_xlim()
    height = 1.4 * ROW * len(shown) / HEIGHT
    strip = axes.figure.add_axes((0, -height - 0.02, 1, height), sharex=axes, xlabel=SPEED)
    strip.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel("")
    axes.tick_params(labelbottom=False)
    for row, (curve, colour) in enumerate(shown):
        if bounded(curve):
            ends = np.clip([curve["break_even_low"] or left, curve["break_even_high"] or right], left, right)
            strip.plot(ends, [row, row], color=colour, linewidth=7, alpha=0.3, solid_capstyle="butt", gid="break-even")
            for end, edge, arrow in zip(ends, (left, right), "<>", strict=True):
                strip.plot(end, row, arrow if end == edge else "|", color=colour, markersize=7, clip_on=False)
        if speed := curve["break_even_tps"]:
            strip.plot(speed, row, "D", color=colour, markersize=5)
    name_rows(strip, [f"break-even of\n{plain(verdict.label(curve), 18)}" for curve, _ in shown])
    for label, (_, colour) in zip(strip.get_yticklabels(), shown, strict=True):
        label.set_color(colour)


def bounded(curve: dict[str, Any]) -> bool:
    """Returns whether the curve's break-even has an interval."""
    return bool(curve.get("break_even_possible") and curve["speedup_low"])


def replay_chart(points: pd.DataFrame, table: pd.DataFrame, measured_tps: float, title: str) -> Figure:
    axes = speed_canvas(f"{title} (modelled)", [*points["target_tps"], measured_tps])
    legend = [axes.axvline(measured_tps, color=GREY, linestyle=":", label=f"measured speed, {measured_tps:.0f} t/s")]
    crossings, lines = table.set_index("policy")["break_even_tps"].dropna(), points.groupby("curve", sort=False)
    best = points.loc[points.groupby("target_tps")["speedup"].idxmax()]
    for place, (curve, line) in enumerate(lines):
        colour = colormaps["viridis"](0.9 * place / lines.ngroups)
        crossing = f"break-even {crossings[str(curve)]:.0f} t/s" if curve in crossings else "no break-even"
        legend += axes.plot(line["target_tps"], line["speedup"], color=colour, label=f"{curve}, {crossing}")
        axes.plot(*best.loc[best["curve"] == curve, ["target_tps", "speedup"]].to_numpy().T, "o", color=colour, ms=4)
    legend.append(Line2D([], [], color=GREY, marker="o", ms=4, linestyle="", label="the best K at that speed"))
    axes.ticklabel_format(axis="y", style="plain", useOffset=False)
    return finished(axes, legend, columns=2)
