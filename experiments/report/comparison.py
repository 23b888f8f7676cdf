"""task=compare's table as CSV, Markdown and LaTeX, and its report."""

import re
from collections.abc import Callable, Iterator
from itertools import cycle
from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from experiments.report import charts
from experiments.report.page import Section, fixed, png, write_page
from spec.bench import verdict
from spec.results import folder as results
from target.base.errors import printable
from target.base.files import write_text

Row = dict[str, Any]

OVERALL = "overall"
CSV_KEYS = "speedup speedup_low speedup_high accepted_length draft_cost identical".split()
LATEX = {char: f"\\{char}" for char in "&%$#_{}"} | {"~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
LATEX |= {"\\": r"\textbackslash{}", "<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}"}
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


def header_of(row: Row) -> list[str]:
    pairs = (cell for name, _ in parts_of(row) for cell in (name, "length"))
    return ["Drafter", "Policy", *pairs, "Draft cost", "Same text"]


def escaped(cells: list[str], escape: Callable[[str], str]) -> Iterator[str]:
    return (escape(printable(" ".join(cell.split()))) for cell in cells)


def markdown(rows: list[Row]) -> str:
    def escape(cell: str) -> str:
        return re.sub(r"([\\`*_\[\]<>|&$~])", r"\\\1", cell)

    header = header_of(rows[0])
    lines = [escaped(cells, escape) for cells in (header, ["---"] * len(header), *map(cells_of, rows))]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def latex(rows: list[Row]) -> str:
    """Returns a `tabular`, which needs the booktabs package."""

    def escape(cell: str) -> str:
        return "".join(LATEX.get(char, char) for char in re.sub(r"(?<=\.\d\d)-(?=\d+\.\d\d\)$)", "--", cell))

    names = [*escaped([name for name, _ in parts_of(rows[0])], escape)]
    lines = [
        f"\\begin{{tabular}}{{ll{'cc' * len(names)}cc}}",
        r"\toprule",
        " & ".join(["", "", *(f"\\multicolumn{{2}}{{c}}{{{name}}}" for name in names), "", ""]) + r" \\",
        " & ".join(["Drafter", "Policy", *(["Speedup", r"$\tau$"] * len(names)), "Draft cost", "Same text"]) + r" \\",
        r"\midrule",
        *(" & ".join(escaped(cells_of(row), escape)) + r" \\" for row in rows),
        r"\bottomrule",
        r"\end{tabular}",
    ]
    return "\n".join(lines) + "\n"


def name_of(row: Row) -> str:
    return charts.plain(f"{row['drafter']}, {row['policy']}", 50)


def speedup_chart(rows: list[Row]) -> Figure:
    figure, axes = charts.canvas("Speedup, with its 95% interval (measured)", "Speedup", "", (9, 1.2 + 0.3 * len(rows)))
    axes.axvline(1, color="black", linewidth=0.8)
    for place, row in enumerate(rows):
        if row["speedup_low"]:
            axes.hlines(place, row["speedup_low"], row["speedup_high"], charts.COLOURS[0], linewidth=1)
        axes.plot(row["speedup"], place, "o", color=charts.COLOURS[0])
    axes.set_yticks(range(len(rows)), [*map(name_of, rows)], fontsize=8)
    axes.set_ylim(len(rows) - 0.5, -0.5)
    return figure


def position_chart(rows: list[Row]) -> Figure:
    """Each drafter has a colour, and each policy a marker."""
    figure, axes = charts.canvas("Acceptance by position (measured)", "Depth of the draft", "Share kept", (9, 4.5))
    colours = dict(zip(dict.fromkeys(row["drafter"] for row in rows), cycle(map(colormaps["tab10"], range(10)))))
    markers = dict(zip(dict.fromkeys(row["policy"] for row in rows), cycle("osD^vP*X")))
    for row in rows:
        shares = row["accepted_by_position"]
        style: dict[str, Any] = {"marker": markers[row["policy"]], "linestyle": ":" if row["adaptive"] else "-"}
        axes.plot(range(1, len(shares) + 1), shares, color=colours[row["drafter"]], label=name_of(row), **style)
    axes.set_ylim(0, 1)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    figure.legend(loc="outside right center", frameon=False, fontsize=8)
    return figure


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


def write_comparison(out: Path, summary: dict[str, Any]) -> None:
    rows = summary["rows"]
    long = [
        {"drafter": row["drafter"], "policy": row["policy"], "category": name} | {key: part[key] for key in CSV_KEYS}
        for row in rows
        for name, part in parts_of(row)
    ]
    results.write_table(out / "table.csv", pd.DataFrame(long).rename(columns={"identical": "same_text"}))
    write_text(out / "table.md", f"{markdown(rows)}\n{KEY}\n")
    write_text(out / "table.tex", latex(rows))
    table = pd.DataFrame(map(cells_of, rows), columns=header_of(rows[0]))
    deep = (
        "Of the rounds that verified a draft at each depth, the share that kept one. A tree or a policy that adapts "
        "goes deep only where that seems likely to pay, which lifts its line."
    )
    sections = [
        Section("Speedup", " ".join(notes_of(summary)), png(speedup_chart(rows))),
        Section("By category", KEY, table=table),
        Section("Acceptance by position", deep, png(position_chart(rows))),
    ]
    write_page(out / "report.html", f"Drafters and policies on {summary['target']['label']}", sections)
