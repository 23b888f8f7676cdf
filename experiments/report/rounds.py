"""The sections that a benchmark and a sweep share: what a round yields, what it costs, and what ran."""

import json
from collections.abc import Sequence
from typing import Any

from experiments.report.charts import position_chart
from experiments.report.page import Chart, Passage, Section, Span
from experiments.report.round_charts import PARTS, cost_chart, domain_chart, time_chart
from experiments.report.table import Table, fixed
from spec.bench import verdict
from spec.bench.metrics import DEFINITIONS

Curves = Sequence[dict[str, Any]]


def parts_of(figures: dict[str, Any]) -> list[tuple[str, dict[str, Any]]]:
    """Returns the figures by domain, and then overall if there are several."""
    return [*figures["domains"].items(), *[("All prompts", figures)] * (len(figures["domains"]) > 1)]


def domain_table(curves: Curves) -> Table:
    """The first column, which names the target, is there only if there are several."""
    header = ["Target", "Domain", "Plain t/s", "Spec t/s", "Speedup", "95% interval", "Accepted length", "Rate"]
    rows = [
        [
            verdict.label(curve),
            domain,
            fixed(row["baseline_tps"], 1),
            fixed(row["spec_tps"], 1),
            fixed(row["speedup"]),
            verdict.interval(row),
            fixed(row["accepted_length"]),
            fixed(row["acceptance_rate"]),
        ]
        for curve in curves
        for domain, row in parts_of(curve)
        if row["speedup"]
    ]
    first = int(len(curves) == 1)
    return Table(header[first:], [row[first:] for row in rows])


def acceptance_sections(series: Sequence[tuple[str, dict[str, Any]]], text: str = "") -> list[Section]:
    """Takes each series' name, and its figures of acceptance."""
    defined = (
        f"Accepted length is {DEFINITIONS['accepted_length']}. Acceptance rate is {DEFINITIONS['acceptance_rate']}."
    )
    by_domain = domain_chart([(name, figures["domains"]) for name, figures in series])
    sections = [Section("Accepted length", f"{defined} {text}", Chart("domains", by_domain))]
    if depth := max(len(figures["accepted_by_position"]) for _, figures in series):
        lines = [(name, figures["accepted_by_position"]) for name, figures in series]
        rows = []
        for name, figures in series:
            for domain, own in parts_of(figures):
                shares = [*map(fixed, own["accepted_by_position"])]
                rows.append([f"{name}, {domain}", *shares, *["-"] * (depth - len(shares))])
        table = Table(["Share kept, by depth", *map(str, range(1, depth + 1))], rows)
        sections.append(Section("", "", Chart("positions", position_chart(lines)), table))
    return sections


def cost_sections(curves: Curves) -> list[Section]:
    costs = [{cost["width"]: 1e3 * cost["seconds"] for cost in curve["verify_costs"]} for curve in curves]
    widths, names = sorted({width for own in costs for width in own}), [*map(verdict.label, curves)]
    passes = [[name, *(fixed(own.get(width)) for width in widths)] for name, own in zip(names, costs, strict=True)]
    parts = [[verdict.label(c), *(fixed(1e3 * c["round_seconds"][part]) for part in PARTS)] for c in curves]
    return [
        Section(
            "Verify cost, and where a round's time goes",
            chart=Chart("verify_cost", cost_chart(curves)),
            table=Table(["Verify pass in ms, by width", *map(str, widths)], passes),
        ),
        Section("", "", Chart("round_time", time_chart(curves)), Table(["A round, ms", *PARTS.values()], parts)),
    ]


def machine_of(summary: dict[str, Any]) -> str:
    machine = summary["hardware"]["cpu"]
    if target := summary.get("target"):
        machine += f", {target['threads']} threads, {target['kernels']} kernels"
    return f"{machine}."


def run_section(summary: dict[str, Any]) -> Section:
    """Says what ran, from any summary that `write_summary` returned."""
    settings, text = summary["settings"], machine_of(summary)
    if "prompts" in summary and "rule" in summary:
        text += (
            f" Prompts: {summary['prompts']}, with at most {settings['max_new_tokens']} new tokens each, "
            f"at temperature {settings['temperature']} under the rule `{summary['rule']}`."
        )
    stored = json.dumps({key: summary[key] for key in ("settings", "versions", "hardware")}, indent=2)
    return Section("What ran", text, texts=[Passage("Settings and versions", [Span("plain", stored)], folded=True)])
