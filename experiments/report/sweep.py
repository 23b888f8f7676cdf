"""The report of a sweep, made from its folder."""

import math
from typing import Any

import pandas as pd

from experiments.curves import WRITE_UP
from experiments.forecast.write_up import forecast_write_up
from experiments.report import answer, findings, rounds
from experiments.report.charts import known
from experiments.report.page import Chart, Section, write_page
from experiments.report.rounds import Curves
from experiments.report.speed_charts import speedup_chart
from experiments.report.table import Table, fixed
from experiments.report.text import text_section
from spec.bench.metrics import DEFINITIONS
from spec.bench.verdict import interval, label, too_few_sentence
from spec.results.read import Run
from target.text.tokenizer import Tokenizer

KINDS = (
    "A measured point is the wall clock of the real loop. A paced point is the same loop with time stretched by "
    "spinning, which checks the accounting and not the hardware. The modelled line prices the recorded rounds with the "
    f"measured costs. Speedup is {DEFINITIONS['speedup']}."
)
FORMULA = (
    "Speedup is \u03c4 (t + h) / (v t + o). A round saves \u03c4 \u2212 v target steps and pays an overhead o, so "
    "break-even is where the steps saved are worth just that overhead. The ds4 port write-up measured {fast_speedup}x "
    "on a fast dense target, {slow_speedup}x on a slow one, and break-even near {break_even_tps:.0f} t/s. Those "
    "figures belong to its drafter and its machine. A cheaper drafter moves break-even up; fewer accepted drafts or a "
    "dearer verify pass, as on a mixture of experts, move it down."
).format(**WRITE_UP)


def points_table(points: pd.DataFrame, curves: Curves) -> Table:
    line = points[points["kind"] == "modelled"]
    modelled = dict(zip(zip(line["curve"], line["target_tps"], strict=True), line["speedup"], strict=True))
    missed = [(label(c), asked) for c in curves for asked in c.get("asked_speeds", []) if findings.misses(asked)]
    rows = []
    for point in points.drop(line.index).sort_values(["curve", "target_tps"]).to_dict("records"):
        name, kind, speed = point["curve"], point["kind"], point["target_tps"]
        for own, asked in missed:
            if own == name and math.isclose(asked["target_tps"], speed):
                kind += f", missed {asked['asked_tps']:g} t/s"
        spread = interval({end: known(point[end]) for end in ("speedup_low", "speedup_high")})
        rows.append([name, kind, fixed(speed, 1), fixed(point["speedup"]), spread, fixed(modelled.get((name, speed)))])
    return Table(["Target", "Kind", "Plain t/s", "Speedup", "95% interval", "Modelled"], rows)


def break_even_section(curves: Curves) -> Section:
    header = ["Measured", "\u03c4: tokens delivered a round", "v: verify cost, steps"]
    header += ["t: target step, ms", "h: plain overhead, ms", "o: round overhead, ms"]
    units = {"tau": 1, "v": 1, "t": 1e3, "h": 1e3, "o": 1e3}
    rows = [[label(curve), *(fixed(unit * curve["pricing"][key]) for key, unit in units.items())] for curve in curves]
    text = "\n".join([FORMULA, *map(findings.against_write_up, curves)])
    return Section("Why break-even lies where it does", text, table=Table(header, rows))


def forecast_section(forecast: dict[str, Any]) -> Section:
    text = (
        f"This is a forecast, and nothing in it comes from this run. Allow a factor of {forecast['range_factor']} "
        "either way. On the one published GLM-5.2 set-up, a blind forecast was up to 17% too low.\n"
        f"The write-up expected 1.7x. {findings.on_the_forecast(forecast)} Each workload's accepted length was "
        "measured by others at one K, mostly on FP8 weights, and is extended to the rest with an equal chance for each "
        "draft. That flatters MTP, which is trained for one."
    )
    rows = [
        [f"{row['drafter']}, {row['workload']}", *map(fixed, row["speedups"]), fixed(row["shared"])]
        for row in forecast["rows"]
    ]
    for drafter, lengths in forecast["needed_lengths"].items():
        cells = (fixed(length) + " (too many)" * (length > k + 1) for k, length in enumerate(lengths, 1))
        rows.append([f"{drafter}: the accepted length that 1.7x needs", *cells, ""])
    header = ["Forecast speedup", *(f"K={k}" for k in forecast["k"]), "Best, if the step is mostly overhead"]
    return Section("Forecast: 2-bit GLM-5.2 at 16 t/s on two H200s", text, table=Table(header, rows))


def write_report(run: Run, tokenizer: Tokenizer | None = None) -> None:
    """`tokenizer` is the first curve's, whose text is shown."""
    summary, points = run.summary, run.sweep
    curves, name = summary["curves"], summary["target"]["label"]
    whole = [(f"{label(curve)}, K={curve['whole_block']['k']}", curve["whole_block"]) for curve in curves]
    few = too_few_sentence(curves[0]["domains"].values())
    (table := points_table(points, curves)).save(run.folder, KINDS)
    bet = [*answer.on_the_bet(curves[0], points), answer.on_the_forecast(forecast := forecast_write_up())]
    sections = [
        Section("", chart=Chart("speedup", speedup_chart(points, curves))),
        Section("Does the write-up's bet hold?", "\n".join(bet)),
        *(Section(label(curve), "\n".join(findings.findings(curve, points))) for curve in curves),
        Section("The measured and paced points", KINDS, table=table),
        Section("By domain", f"These are the measured runs, at their own K. {few}", table=rounds.domain_table(curves)),
        break_even_section(curves),
        forecast_section(forecast),
        *rounds.acceptance_sections(whole, "For these charts the drafter's whole block was verified."),
        *rounds.cost_sections(curves),
        text_section(run.generations.to_dict("records"), tokenizer, f"The text that {name} wrote"),
        rounds.run_section(summary),
    ]
    title, lead = f"Does speculation pay on {name}?", answer.opening(curves[0], points)
    write_page(run.folder / "report.html", title, sections, findings.caveats(curves), lead)
