"""task=compare's table as CSV, Markdown and LaTeX, and its report."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from experiments.report.charts import interval_chart, position_chart
from experiments.report.page import Chart, Section, write_page
from experiments.report.table import Table, fixed
from experiments.report.text import Record, text_section
from spec.bench import verdict
from spec.results import folder as results
from target.text.tokenizer import Tokenizer

Row = dict[str, Any]

OVERALL = "overall"
CSV_KEYS = "speedup speedup_low speedup_high accepted_length draft_cost identical".split()
KEY = (
    "Measured. Each category has the speedup over one baseline with its 95% interval, and then the accepted length. "
    "The draft cost is a round's time in the drafter, in plain steps."
)


def parts_of(row: Row) -> list[tuple[str, Row]]:
    """Returns the figures by category, if there are several, and then overall."""
    named = [(f"{name} (category)" if name == OVERALL else name, part) for name, part in row["categories"].items()]
    return [*(named if len(named) > 1 else ()), (OVERALL, row)]


def speedup_cell(figures: Row) -> str:
    return f"{figures['speedup']:.2f} ({verdict.interval(figures)})" if figures["speedup"] else "-"


def cells_of(row: Row) -> list[str]:
    pairs = (cell for _, part in parts_of(row) for cell in (speedup_cell(part), fixed(part["accepted_length"])))
    return [row["drafter"], row["policy"], *pairs, fixed(row["draft_cost"]), "yes" if row["identical"] else "no"]


def table_of(rows: list[Row]) -> Table:
    names = [name for name, _ in parts_of(rows[0])]
    header = ["Drafter", "Policy", *["speedup", "length"] * len(names), "Draft cost", "Same text"]
    return Table(header, [*map(cells_of, rows)], ["", "", *(name for name in names for _ in range(2)), "", ""])


def name_of(row: Row) -> str:
    return f"{row['drafter']}, {row['policy']}"


def notes_of(summary: dict[str, Any]) -> list[str]:
    rows = summary["rows"]
    best = max(rows, key=lambda row: row["speedup"])
    found = f"The highest speedup is {speedup_cell(best)}, by {best['drafter']} with {best['policy']}."
    if close := sum(row is not best and (row["speedup_high"] or 0) >= (best["speedup_low"] or 0) for row in rows):
        found += f" It is the highest of {len(rows)} on these prompts, and cannot be told from {close} of the others."
    few = verdict.too_few_sentence(part for row in rows for _, part in parts_of(row))
    return [
        f"Plain decoding ran at {summary['baseline_tps']:.0f} t/s. {found}",
        *filter(None, [few]),
        *verdict.caveats(summary),
    ]


def write_comparison(out: Path, summary: dict[str, Any], records: Sequence[Record], tokenizer: Tokenizer) -> None:
    rows = summary["rows"]
    long = [
        {"drafter": row["drafter"], "policy": row["policy"], "category": name} | {key: part[key] for key in CSV_KEYS}
        for row in rows
        for name, part in parts_of(row)
    ]
    results.write_table(out / "table.csv", pd.DataFrame(long).rename(columns={"identical": "same_text"}))
    (table := table_of(rows)).save(out, KEY)
    deep = (
        "Of the rounds that verified a draft at each depth, the share that kept one. A tree or a policy that adapts "
        "goes deep only where that seems likely to pay, which lifts its line."
    )
    speedups = [(name_of(row), row["speedup"], row["speedup_low"], row["speedup_high"]) for row in rows]
    chart = interval_chart(speedups, "Speedup, with its 95% interval (measured)", "Speedup")
    positions = position_chart([(name_of(row), row["accepted_by_position"]) for row in rows])
    sections = [
        Section("Speedup", " ".join(notes_of(summary)), Chart("speedup", chart)),
        Section("By category", KEY, table=table),
        Section("Acceptance by position", deep, Chart("positions", positions)),
        text_section(records, tokenizer),
    ]
    write_page(out / "report.html", f"Drafters and policies on {summary['target']['label']}", sections)
