"""The chart and the report of task=speeds, made from its folder."""

from dataclasses import fields
from statistics import median
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from experiments.curves import Point, modelled_line
from experiments.forecast.write_up import PLAIN_TPS, SPEEDUP
from experiments.pricing import Pricing
from experiments.report import rounds
from experiments.report.answer import BET, SIDES, times
from experiments.report.charts import line_style
from experiments.report.figures import GREY, finished, plain
from experiments.report.findings import caveats, outcome
from experiments.report.page import Chart, Section, write_page
from experiments.report.rounds import Curves
from experiments.report.speed_charts import MOVED, draw_write_up, moved_apart, scale_speedups, speed_canvas
from experiments.report.table import Table, fixed
from spec.bench import verdict
from spec.bench.metrics import DEFINITIONS
from spec.results.read import Run

MEDIAN = "the median target"
UNITS = {"tau": 1, "v": 1, "o": 1e3}
KEY = (
    f"Every row is measured. Speedup is {DEFINITIONS['speedup']}. A round yields \u03c4 tokens, verifies them for v "
    "plain steps of the target, and spends o outside it."
)
LINE = (
    "The line is speedup = \u03c4 (t + h) / (v t + o) with the median of each term, as the target's step t varies. "
    "A target lies off it as far as its own terms differ."
)


def points_of(timed: Curves) -> list[Point]:
    """An adaptive policy changes its rounds with the target's speed, so it has no line."""
    names = "baseline_tps", "speedup", "speedup_low", "speedup_high"
    points = [Point(row["curve"], "measured", *(row[name] for name in names)) for row in timed]
    if any(row["adaptive"] for row in timed):
        return points
    pricing = Pricing(*(median(row["pricing"][term.name] for row in timed) for term in fields(Pricing)))
    speeds = [point.target_tps for point in points if pricing.step_at(point.target_tps) > 0]
    return points + modelled_line(MEDIAN, pricing, speeds, None)


def targets_table(timed: Curves) -> Table:
    header = ["Target", "K", "Plain t/s", "Speculative t/s", "Speedup", "95% interval", "\u03c4", "v", "o, ms"]
    rows = []
    for row in sorted(timed, key=lambda row: row["baseline_tps"]):
        speeds = fixed(row["baseline_tps"], 1), fixed(row["spec_tps"], 1), fixed(row["speedup"]), verdict.interval(row)
        terms = (fixed(unit * row["pricing"][term]) for term, unit in UNITS.items())
        rows.append([row["curve"], str(row["k"]), *speeds, *terms])
    return Table(header, rows)


def findings_of(rows: Curves) -> list[str]:
    timed = sorted((row for row in rows if "error" not in row), key=lambda row: row["baseline_tps"])
    gains, losses = (sum(outcome(row) == sign for row in timed) for sign in (1, -1))
    found = [
        f"Speculation gains on {gains} of the {len(timed)} targets that were timed, and loses on {losses or 'none'}."
    ]
    for row, end in zip((timed[0], timed[-1]), ["slowest", "fastest"] * (len(timed) > 1) or ["only one"], strict=False):
        found.append(f"On the {end}, {row['curve']} at {row['baseline_tps']:.0f} t/s, it is {times(row)}.")
    found += [f"{row['curve']}: {verdict.text_sentence(row)}" for row in timed if not row["identical"]]
    return found + [f"{row['curve']} is left out. {row['error']}" for row in rows if "error" in row]


def on_the_bet(timed: Curves) -> str:
    row = min(timed, key=lambda row: max(row["baseline_tps"] / PLAIN_TPS, PLAIN_TPS / row["baseline_tps"]))
    side = SIDES[outcome(row, SPEEDUP)]
    return (
        f"{BET} The nearest target here is {row['curve']}, at {row['baseline_tps']:.0f} t/s. Its {row['speedup']:.2f}x "
        f"{side} {SPEEDUP}x. That holds for this model and machine. A mixture of experts, as GLM-5.2 is, pays more for "
        "each row that it verifies than a dense model does."
    )


def speeds_chart(run: Run) -> Figure:
    points = run.sweep.astype({"speedup_low": float, "speedup_high": float})
    line, timed = points[points["kind"] == "modelled"], points[points["kind"] == "measured"].sort_values("target_tps")
    rows = {row["curve"]: row for row in run.summary["targets"] if "error" not in row}
    axes = speed_canvas("Speedup against target speed, measured", [*points["target_tps"]])
    scale_speedups(axes, points)
    placed, legend = timed.assign(x=moved_apart(axes, timed)), []
    for place, point in enumerate(placed.to_dict("records")):
        style: dict[str, Any] = line_style(place) | {"linestyle": "", "markersize": 7}
        if pd.notna(point["speedup_low"]):
            ends = point["speedup_low"], point["speedup_high"]
            axes.plot([point["x"]] * 2, ends, "_-", color=style["color"], linewidth=1, markersize=5, gid="interval")
        name = f"{plain(point['curve'], 40)}: {point['speedup']:.2f}x at {point['target_tps']:.0f} t/s"
        legend += axes.plot(point["x"], point["speedup"], label=name, zorder=3, gid="point", **style)
    if len(line):
        legend += axes.plot(line["target_tps"], line["speedup"], color=GREY, label=f"modelled, for {MEDIAN}")
    legend.append(draw_write_up(axes))
    notes = ["Bars are 95% intervals.", rounds.machine_of(run.summary), *caveats([*rows.values()])]
    return finished(axes, legend, 2, " ".join(notes + [MOVED] * any(placed["x"] != placed["target_tps"])))


def write_report(run: Run) -> None:
    rows = run.summary["targets"]
    timed = [row for row in rows if "error" not in row]
    (table := targets_table(timed)).save(run.folder, KEY)
    folders = "; ".join(f"`{row['folder']}` for {row['curve']}" for row in timed)
    sections = [
        Section("", chart=Chart("speedup", speeds_chart(run))),
        Section(
            "", f"{KEY} {LINE}\nEach target has its own report, in a folder beside this page: {folders}.", table=table
        ),
        Section("Does the write-up's bet hold?", on_the_bet(timed)),
        Section("By domain", table=rounds.domain_table(timed)),
        rounds.run_section(run.summary),
    ]
    title = "Speedup against target speed, on real targets"
    write_page(run.folder / "report.html", title, sections, caveats(timed), " ".join(findings_of(rows)))
