"""task=tune's tables, for the terminal and for its page."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from experiments.report.charts import interval_chart
from experiments.report.page import Chart, Passage, Section, Span, write_page
from experiments.report.table import Table, fixed
from spec.bench.verdict import interval

Figures = dict[str, Any]

SEARCH_KEY = (
    "These were measured on the prompts of the search, so the winner's figure here is likely to be too high. "
    "The length is the tokens that a pass of the model gives, and the cost is its time in plain steps."
)
STAGES = {"probe": "probe", "search": "race", "failed": "failed"}


def ratio_row(name: str, part: Figures) -> tuple[str, float | None, float | None, float | None]:
    return name, part["speedup"], part["speedup_low"], part["speedup_high"]


def parts_of(figures: Figures) -> list[tuple[str, Figures]]:
    kinds = figures["domains"]
    return [*(kinds.items() if len(kinds) > 1 else ()), ("all prompts", figures)]


def kind_table(figures: Figures) -> Table:
    beside = [row for row in figures["rows"] if row["stage"] == "beside"]
    header = ["Kind", "Plain t/s", "Best t/s", "Speedup", "95% interval", "Length"]
    header += [name for _ in beside for name in ("This engine's t/s", "Over their plain")]

    def cells(name: str, part: Figures) -> list[str]:
        ours = (row if part is figures else row["domains"][name] for row in beside)
        return [
            *(name, fixed(part["baseline_tps"], 1), fixed(part["spec_tps"], 1), fixed(part["speedup"])),
            *(interval(part), fixed(part["accepted_length"])),
            *(
                cell
                for our in ours
                for cell in (fixed(our["spec_tps"], 1), f"{fixed(our['speedup'])} ({interval(our)})")
            ),
        ]

    return Table(header, [cells(*pair) for pair in parts_of(figures)])


def search_table(rows: Sequence[Figures]) -> Table:
    def cells(row: Figures) -> list[str]:
        if row["stage"] == "failed":
            return ["-"] * 5
        figures = fixed(row["speedup"]), interval(row), fixed(row["accepted_length"]), fixed(row["round_steps"])
        return [str(row["samples"]), *figures]

    header = ["Setting", "Stage", "Prompts", "Speedup", "95% interval", "Length", "Cost"]
    return Table(
        header, [[row["setting"], STAGES[row["stage"]], *cells(row)] for row in rows if row["stage"] in STAGES]
    )


def failures(rows: Sequence[Figures]) -> list[Passage]:
    failed = (row for row in rows if row["stage"] == "failed")
    return [Passage(row["setting"], [Span("plain", f"{row['error']}\n{row['output']}".strip())]) for row in failed]


def write_search(out: Path, figures: Figures, answer: str, notes: Sequence[str], texts: Sequence[Section]) -> None:
    rows, sections = figures["rows"], [Section("The answer", answer, texts=[figures["command"]])]
    if figures["best"]:
        ratios = [ratio_row(*pair) for pair in parts_of(figures)]
        chart = interval_chart(ratios, "Speedup, with its 95% interval (measured)", "Speedup")
        (table := kind_table(figures)).save(out, answer)
        sections.append(Section("By kind of prompt", "\n".join(notes), Chart("speedup", chart), table))
    timed = [
        ratio_row(f"{row['setting']} ({STAGES[row['stage']]})", row)
        for row in rows
        if row["stage"] in ("probe", "search")
    ]
    chart = interval_chart(timed, "The search (measured on other prompts)", "Speedup")
    sections.append(Section("The search", SEARCH_KEY, Chart("search", chart) if timed else None, search_table(rows)))
    if modelled := [row for row in rows if row["stage"] == "modelled"]:
        lines = [
            [row["setting"], ", ".join(f"K={k}: {value:.2f}" for k, value in row["speedups_by_k"].items())]
            for row in modelled
        ]
        text = "These speedups are modelled from one timing of each drafter, and for lookup from the baseline's text."
        text += " They only chose what to time."
        sections.append(
            Section("The round model", text, table=Table(["At its deepest", "Modelled speedup by K"], lines))
        )
    if failed := failures(rows):
        sections.append(Section("What failed", texts=failed))
    write_page(out / "report.html", f"The fastest settings for {figures['target']['label']}", [*sections, *texts])


def speed_table(figures: Figures) -> Table:
    def cells(part: Figures) -> list[str]:
        spread = interval(part, "decode_tps_low", "decode_tps_high", 1)
        return [fixed(part["decode_tps"], 1), spread, fixed(part["accepted_length"]), fixed(part["acceptance_rate"])]

    header = ["Kind", "Measured t/s", "95% interval", "Length", "Drafts accepted"]
    return Table(header, [[name, *cells(part)] for name, part in parts_of(figures)])


def forecast_table(figures: Figures) -> Table:
    rows = [[row["setting"], fixed(row["spec_tps"], 1), fixed(row["speedup"])] for row in figures["rows"]]
    return Table(["Other setting", "Modelled t/s", "Over the measured"], rows)


def write_running(out: Path, figures: Figures, notes: Sequence[str]) -> None:
    (table := speed_table(figures)).save(out)
    sections = [Section("As it runs", "\n".join(notes), table=table)]
    if rows := [(row["setting"], row["speedup"], None, None) for row in figures["rows"]]:
        chart = Chart("forecast", interval_chart(rows, "Other settings (modelled)", "Speed, over the measured"))
        sections.append(Section("Other settings", figures["forecast"], chart, forecast_table(figures)))
    write_page(out / "report.html", f"The server of {figures['target']['label']}", sections)
