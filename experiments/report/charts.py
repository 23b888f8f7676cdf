"""The charts of a sweep. Each takes what a run folder holds, and returns a figure."""

import textwrap
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter, StrMethodFormatter

from experiments.curves import WRITE_UP
from experiments.report.findings import break_even_label, caveats
from spec.bench import verdict
from target.base.errors import printable

Curves = list[dict[str, Any]]
COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7"]
MOST_DOMAINS = 10  # in a chart, which takes the largest; the table has all
GREY = "#666666"
PARTS = {"target": "target", "draft": "drafting", "observe": "drafter's context", "host": "host"}


def plain(text: str, most: int = 80) -> str:
    """Shortens and escapes a label. Matplotlib reads `$...$` as mathematics, and hides labels that start with `_`."""
    line = " ".join(printable(text).split())
    line = line if len(line) <= most else f"{line[: most // 2]}\u2026{line[-most // 2 + 1 :]}"
    return (" " if line.startswith("_") else "") + line.replace("$", r"\$")


def name(curve: dict[str, Any], k: int | str) -> str:
    return f"{plain(verdict.label(curve), 40)}, K={k}"


def canvas(title: str, x: str, y: str, size: tuple[float, float] = (6, 3.6)) -> tuple[Figure, Axes]:
    figure = Figure(size, dpi=130, layout="constrained")
    axes = figure.subplots()
    axes.set(xlabel=x, ylabel=y)
    axes.set_title(title, loc="left")
    axes.spines[["top", "right"]].set_visible(False)
    return figure, axes


def speed_canvas(title: str, height: float) -> tuple[Figure, Axes]:
    """Returns a canvas for speedup against target speed. Its x axis is logarithmic, with plain numbers on it."""
    figure, axes = canvas(title, "Plain decode speed of the target (tokens/s)", "Speedup", (9, height))
    axes.set_xscale("log")
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,.10g}"))
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.axhline(1, color="black", linewidth=0.8)
    return figure, axes


def speedup_chart(points: pd.DataFrame, curves: Curves) -> Figure:
    figure, axes = speed_canvas("Speedup against target speed", 5.8)
    draw_write_up(axes)
    handles = []
    for place, (curve, colour) in enumerate(zip(curves, COLOURS, strict=False)):
        draw_curve(axes, points[points["curve"] == verdict.label(curve)], colour)
        title = name(curve, "auto" if curve.get("policy") == "auto" else curve["k"])
        title += f", trees of {curve['nodes']}" if curve.get("nodes") and not curve["adaptive"] else ""
        label = f"{title}: measured {curve['speedup']:.2f}x, {break_even_label(curve)}"
        handles.append(Line2D([], [], color=colour, linewidth=4, label=label))
        if speed := curve["break_even_tps"]:
            axes.vlines(speed, 0, 1, colour, "--", linewidth=1)
            text: dict[str, Any] = {"textcoords": "offset points", "color": colour, "backgroundcolor": "white"}
            axes.annotate(f"{speed:.0f} t/s", (speed, 0), (6, 8 + 18 * place), **text)
    draw_break_even_intervals(axes, curves)
    spread = "with 95% interval" if curves[0]["speedup_low"] else "with too few samples for an interval"
    handles += [
        Line2D([], [], color=GREY, marker="o", markersize=8, linestyle="", label=f"measured, {spread}"),
        Line2D([], [], color=GREY, marker="s", markerfacecolor="white", linestyle="", label="paced"),
        Line2D([], [], color=GREY, label="modelled"),
    ]
    axes.set_ylim(0, max(axes.get_ylim()[1], WRITE_UP["slow_speedup"] + 0.15))
    axes.legend(handles=handles, loc="lower left", fontsize=9, framealpha=1, edgecolor="none")
    target = curves[0]["target"]
    weights = "as stored" if target["quant"] == "none" else target["quant"]
    devices = target.get("devices", ["cpu"])
    where = f"{target['threads']} threads" if devices == ["cpu"] else plain(", ".join(devices))
    ran = f"Weights: {weights}. Kernels: {target['kernels']}, {where}."
    cited = "Dotted lines are the ds4 port write-up's measurements, on another model and machine."
    figure.supxlabel("\n".join([f"{ran} {cited}", *caveats(curves)]), fontsize=8, color=GREY)
    return figure


def draw_break_even_intervals(axes: Axes, curves: Curves) -> None:
    """Draws each as a bar along a speedup of 1. An end that is open, or off the chart, is an arrow."""
    left, right = axes.set_xlim(axes.get_xlim())
    for curve, colour in zip(curves, COLOURS, strict=False):
        if curve.get("break_even_possible") and curve["speedup_low"]:
            ends = np.clip([curve["break_even_low"] or left, curve["break_even_high"] or right], left, right)
            axes.hlines(1, *ends, color=colour, linewidth=7, alpha=0.3, gid="break-even")
            for end, edge, arrow in zip(ends, (left, right), "<>", strict=True):
                axes.plot(end, 1, arrow if end == edge else "|", color=colour, markersize=9, clip_on=False)


def draw_write_up(axes: Axes) -> None:
    line: dict[str, Any] = {"color": GREY, "linestyle": ":", "linewidth": 1}
    text: dict[str, Any] = {"color": GREY, "fontsize": 8, "textcoords": "offset points"}
    for key, target in (("slow_speedup", "slow"), ("fast_speedup", "fast")):
        axes.axhline(WRITE_UP[key], **line)
        label = f"write-up: {WRITE_UP[key]}x on a {target} target"
        axes.annotate(label, (0, WRITE_UP[key]), (4, -10), xycoords=("axes fraction", "data"), **text)
    speed = WRITE_UP["break_even_tps"]
    axes.axvline(speed, **line)
    axes.annotate(
        f"write-up: break-even near {speed:.0f} t/s", (speed, 1), (4, -10), xycoords=("data", "axes fraction"), **text
    )


def draw_curve(axes: Axes, points: pd.DataFrame, colour: str) -> None:
    line = points[points["kind"] == "modelled"]
    axes.plot(line["target_tps"], line["speedup"], color=colour)
    for kind, marker, size, face in (("paced", "s", 6, "white"), ("measured", "o", 8, colour)):
        timed = points[points["kind"] == kind]
        low, high = timed["speedup_low"].astype(float), timed["speedup_high"].astype(float)
        axes.vlines(timed["target_tps"], low, high, colour, linewidth=1)
        axes.plot(timed["target_tps"], timed["speedup"], marker, color=colour, markersize=size, markerfacecolor=face)


def replay_chart(points: pd.DataFrame, table: pd.DataFrame, measured_tps: float, title: str) -> Figure:
    figure, axes = speed_canvas(f"{plain(title)} (modelled)", 5)
    axes.axvline(measured_tps, color=GREY, linestyle=":", label=f"measured speed, {measured_tps:.0f} t/s")
    crossings, lines = table.set_index("policy")["break_even_tps"].dropna(), points.groupby("curve", sort=False)
    best = points.loc[points.groupby("target_tps")["speedup"].idxmax()]
    for place, (curve, line) in enumerate(lines):
        colour = colormaps["viridis"](0.9 * place / lines.ngroups)
        crossing = f"break-even {crossings[str(curve)]:.0f} t/s" if curve in crossings else "no break-even"
        axes.plot(line["target_tps"], line["speedup"], color=colour, label=f"{curve}, {crossing}")
        axes.plot(*best.loc[best["curve"] == curve, ["target_tps", "speedup"]].to_numpy().T, "o", color=colour, ms=4)
    axes.plot([], [], "o", color=GREY, ms=4, label="the best K at that speed")
    figure.legend(loc="outside right center", frameon=False, fontsize=8)
    return figure


def jobs_chart(table: pd.DataFrame, names: dict[str, str]) -> Figure:
    figure, axes = canvas("Speedup by job, with its interval or range", "Speedup", "", (9, 1.2 + 0.3 * len(table)))
    places, ends = range(len(table)), table.reindex(columns=["speedup_low", "speedup_high"]).astype(float)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.hlines(places, ends["speedup_low"], ends["speedup_high"], COLOURS[0], linewidth=1)
    axes.plot(table["speedup"], places, "o", color=COLOURS[0])
    labels = (
        f"{textwrap.shorten(names[job], 60)} ({kind})" for job, kind in zip(table["job"], table["kind"], strict=True)
    )
    axes.set_yticks(places, [*map(plain, labels)], fontsize=8)
    axes.set_ylim(len(table) - 0.5, -0.5)
    return figure


def heads_chart(variants: list[dict[str, Any]]) -> Figure:
    figure, axes = canvas("Acceptance by position (measured)", "Draft", "Share of rounds that keep it", (8, 4))
    for variant in variants:
        shares = variant["accepted_by_position"]
        style = "o--" if variant["head"] == "DFlash" else "o-"
        axes.plot(range(1, len(shares) + 1), shares, style, ms=3, label=f"{variant['head']}, block {variant['block']}")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.legend(frameon=False, fontsize=8)
    return figure


def position_chart(curves: Curves) -> Figure:
    figure, axes = canvas("Acceptance by position (measured)", "Draft", "Share of rounds that keep it")
    for curve, colour in zip(curves, COLOURS, strict=False):
        shares = curve["whole_block"]["accepted_by_position"]
        axes.plot(range(1, len(shares) + 1), shares, "o-", color=colour, label=name(curve, curve["whole_block"]["k"]))
    axes.set_ylim(0, 1)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.legend(frameon=False)
    return figure


def domain_chart(curves: Curves) -> Figure:
    figure, axes = canvas("Accepted length by domain (measured)", "", "Tokens per round")
    rounds, width = {domain: row["rounds"] for domain, row in curves[0]["domains"].items()}, 0.8 / len(curves)
    domains = sorted(sorted(rounds, key=lambda domain: -rounds[domain])[:MOST_DOMAINS])
    slant: dict[str, Any] = {"rotation": 30, "ha": "right"} if len("".join(domains)) > 40 else {}
    for place, (curve, colour) in enumerate(zip(curves, COLOURS, strict=False)):
        lengths = [curve["whole_block"]["domains"][domain]["accepted_length"] or 0 for domain in domains]
        places = [n - 0.4 + width * (place + 0.5) for n in range(len(domains))]
        bars = axes.bar(places, lengths, width, color=colour, label=name(curve, curve["whole_block"]["k"]))
        axes.bar_label(bars, fmt="%.2f", fontsize=8)
    axes.set_xticks(range(len(domains)), [plain(domain, 20) for domain in domains], **slant)
    axes.margins(y=0.35)
    axes.legend(frameon=False, loc="upper left")
    return figure


def cost_chart(curves: Curves) -> Figure:
    figure, axes = canvas("Verify cost by width (measured)", "Rows: the anchor and its drafts", "Cost in one-row steps")
    for curve, colour in zip(curves, COLOURS, strict=False):
        costs = curve["verify_costs"]
        steps = [cost["seconds"] / costs[0]["seconds"] for cost in costs]
        axes.plot([cost["width"] for cost in costs], steps, "o-", color=colour, label=plain(verdict.label(curve), 30))
    axes.set_ylim(bottom=0)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.legend(frameon=False)
    return figure


def time_chart(curves: Curves) -> Figure:
    figure, axes = canvas("Where the time goes (measured)", "Milliseconds", "")
    bars = [(curve, kind) for curve in curves for kind in ("step", "round")]
    ends = [0.0] * len(bars)
    for (part, label), colour in zip(PARTS.items(), [GREY, "#009e73", "#e69f00", "#cc79a7"], strict=True):
        widths = [curve[f"{kind}_seconds"][part] * 1e3 for curve, kind in bars]
        axes.barh(range(len(bars)), widths, left=ends, color=colour, label=label)
        ends = [end + width for end, width in zip(ends, widths, strict=True)]
    labels = [
        plain(verdict.label(curve), 30) + ("\nplain step" if kind == "step" else "\nround") for curve, kind in bars
    ]
    axes.set_yticks(range(len(bars)), labels, fontsize=8)
    axes.invert_yaxis()
    figure.legend(loc="outside lower center", ncols=4, frameon=False, fontsize=8)
    return figure


def training_chart(history: list[dict[str, float]], method: str) -> Figure:
    figure, axes = canvas(f"Training {method}", "Step", "Training loss")
    other = axes.twinx()
    other.spines[["top", "left"]].set_visible(False)
    lines = (axes, "loss", "Training loss"), (other, "accepted_length", "Held-out accepted length")
    for (own, key, label), colour in zip(lines, COLOURS, strict=False):
        points = [(entry["step"], entry[key]) for entry in history if key in entry]
        own.plot(*zip(*points, strict=True), "o-", color=colour, markersize=4)
        own.set_ylabel(label, color=colour)
    axes.set_xlim(left=0)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    return figure
