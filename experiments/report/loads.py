"""The page, the table and the closing sentences of task=traffic's bursts."""

from pathlib import Path
from typing import Any

from experiments.report.charts import interval_chart
from experiments.report.page import Chart, Section, write_page
from experiments.report.table import Table, fixed
from spec.bench import verdict


def write_report(out: Path, figures: dict[str, Any]) -> tuple[Table, list[str]]:
    def cells(load: dict[str, Any]) -> list[str]:
        speeds = fixed(load["baseline_tps"], 1), fixed(load["spec_tps"], 1), fixed(load["speedup"])
        return [str(load["clients"]), *speeds, verdict.interval(load), "equal" if load["identical"] else "differs"]

    loads, notes = figures["loads"], notes_of(figures)
    table = Table(["Clients", "Plain t/s", "Speculative t/s", "Speedup", "95% interval", "Text"], [*map(cells, loads)])
    lines = [
        (f"{load['clients']} at once", load["speedup"], load["speedup_low"], load["speedup_high"]) for load in loads
    ]
    chart = Chart("speedup", interval_chart(lines, "Speedup through the server (measured)", "Speedup"))
    table.save(out, notes[0])
    sections = [Section("Speedup by load", "\n".join(notes), chart, table)]
    write_page(out / "report.html", f"Serving {figures['target']['label']}", sections)
    return table, notes


def notes_of(figures: dict[str, Any]) -> list[str]:
    drafter = verdict.drafter_phrase(figures)
    notes = [f"Measured through the server, with {drafter}: new tokens over the whole wall clock, prompts included."]
    for load in figures["loads"]:
        if note := verdict.samples_sentence(load):
            notes.append(f"With {load['clients']} at once, whether it pays is not settled. {note}")
    for found in (load["library"] for load in figures["loads"] if "library" in load):
        share, interval = found["share"], verdict.interval(found, "share_low", "share_high", digits=3)
        notes.append(f"For one client the server has {share:.3f} of the library's speed (95% interval: {interval}).")
    return notes + verdict.caveats(figures)
