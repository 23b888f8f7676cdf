"""The charts of what a round yields and costs. Each takes the figures of a benchmark, or of a sweep's curves."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from experiments.report.charts import ROW, line_style
from experiments.report.figures import COLOURS, GREY, canvas, finished, name_rows, plain
from spec.bench import verdict

MOST_DOMAINS = 10  # in a chart, which takes the largest; the table has all
PARTS = {"target": "target", "draft": "drafting", "observe": "drafter's context", "host": "host"}


def domain_chart(series: Sequence[tuple[str, dict[str, dict[str, Any]]]]) -> Figure:
    """Takes each series' name, and its figures by domain."""
    rounds, height = {domain: row["rounds"] for domain, row in series[0][1].items()}, 0.8 / len(series)
    domains = sorted(sorted(rounds, key=lambda domain: -rounds[domain])[:MOST_DOMAINS])
    size = 5, ROW * max(len(series) * len(domains), 2)
    axes = canvas("Accepted length by domain (measured)", "Tokens per round", "", size)
    for place, (name, rows) in enumerate(series):
        lengths = [rows.get(domain, {}).get("accepted_length") or 0 for domain in domains]
        places = np.arange(len(domains)) - 0.4 + height * (place + 0.5)
        bars = axes.barh(places, lengths, height, color=COLOURS[place], label=plain(name, 50))
        axes.bar_label(bars, [f"{length:.2f}" if length else "-" for length in lengths], fontsize=8, padding=3)
    axes.set_xlim(0, 1.1 * max(1, axes.dataLim.x1))
    name_rows(axes, [plain(domain, 30) for domain in domains])
    note = f"These are the {len(domains)} largest of {len(rounds)} domains." if len(domains) < len(rounds) else ""
    return finished(axes, axes.containers, note=note)  # type: ignore[arg-type]


def cost_chart(curves: Sequence[dict[str, Any]]) -> Figure:
    axes = canvas("Verify cost by width (measured)", "Rows: the anchor and its drafts", "Cost in one-row steps")
    for place, curve in enumerate(curves):
        widths, seconds = ([cost[key] for cost in curve["verify_costs"]] for key in ("width", "seconds"))
        axes.plot(widths, np.divide(seconds, seconds[:1]), label=plain(verdict.label(curve), 50), **line_style(place))
    axes.set_ylim(0, 1.08 * max(1, axes.dataLim.y1))
    axes.set_xlim(0.5, 0.5 + max(1, axes.dataLim.x1))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    return finished(axes, axes.lines)


def time_chart(curves: Sequence[dict[str, Any]]) -> Figure:
    bars = [(curve, kind) for curve in curves for kind in ("step", "round")]
    axes = canvas("Where the time goes (measured)", "Milliseconds", "", (5, 1.6 * ROW * len(bars)))
    ends = np.zeros(len(bars))
    for (part, label), colour in zip(PARTS.items(), [GREY, "#009e73", "#e69f00", "#cc79a7"], strict=True):
        widths = np.array([curve[f"{kind}_seconds"][part] * 1e3 for curve, kind in bars])
        axes.barh(range(len(bars)), widths, left=ends, color=colour, label=label)
        ends = ends + widths
    axes.set_xlim(0, 1.04 * ends.max())
    axes.xaxis.set_major_locator(MaxNLocator(5))
    axes.ticklabel_format(axis="x", style="plain")
    kinds = {"step": "plain step", "round": "round"}
    name_rows(axes, [f"{plain(verdict.label(curve), 30)}\n{kinds[kind]}" for curve, kind in bars])
    return finished(axes, axes.containers, columns=4)  # type: ignore[arg-type]
