"""runs.csv and report.html for a whole multirun."""

from pathlib import Path

from experiments.report import charts
from experiments.report.findings import caveats
from experiments.report.page import Section, png, write_page
from spec.results.folder import write_table
from spec.results.read import Runs

SHOWN = "kind baseline_tps spec_tps decode_tps speedup speedup_low speedup_high accepted_length best_k".split()
SHOWN += ["break_even_tps", "break_even_low", "break_even_high", "identical", "lossy", "fits", "sound"]


def write_merged(folder: Path) -> None:
    runs = Runs(folder)
    table, varied = runs.table, runs.varied
    write_table(folder / "runs.csv", table)
    names = {job: ", ".join(f"{key}={value}" for key, value in keys.items()) for job, keys in varied.items()}
    for job, run in runs.runs.items():
        if run.summary.get("lossy"):
            names[job] += " (lossy)"
    done = table[table["job"].isin(runs.runs)]
    columns = ["job", *next(iter(varied.values()), {}), *(key for key in SHOWN if key in done)]
    timed = done.dropna(subset="speedup") if "speedup" in done else done[:0]
    notes = caveats([run.summary for run in runs.runs.values() if "target" in run.summary])
    text = " ".join([f"{len(done)} of {len(table)} jobs finished. Each has its own folder.", *notes])
    sections = [Section("Jobs", text, png(charts.jobs_chart(timed, names)) if len(timed) else None, done[columns])]
    if runs.errors:
        sections.append(Section("Failed jobs", table=table.dropna(subset="error")[["job", "error"]]))
    write_page(folder / "report.html", f"The runs in {folder.absolute().name}", sections)
