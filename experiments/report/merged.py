"""runs.csv and report.html for a whole multirun."""

from pathlib import Path

from experiments.report.charts import interval_chart
from experiments.report.findings import caveats
from experiments.report.page import Chart, Section, write_page
from experiments.report.table import Table
from spec.results.folder import write_table
from spec.results.read import Runs

SHOWN = "kind baseline_tps spec_tps decode_tps speedup speedup_low speedup_high accepted_length best_k".split()
SHOWN += ["break_even_tps", "break_even_low", "break_even_high", "identical", "lossy", "fits", "sound"]
CHARTED = ["job", "kind", "speedup", "speedup_low", "speedup_high"]


def write_merged(folder: Path) -> None:
    runs = Runs(folder)
    table, varied = runs.table, runs.varied
    write_table(folder / "runs.csv", table)
    names = {job: ", ".join(f"{key}={value}" for key, value in keys.items()) for job, keys in varied.items()}
    for job, run in runs.runs.items():
        if run.summary.get("lossy"):
            names[job] += " (lossy)"
    done = table[table["job"].isin(runs.runs)]
    keys = next(iter(varied.values()), {})
    columns = ["job", *keys, *(key for key in SHOWN if key in done)]
    timed = done.dropna(subset="speedup") if "speedup" in done else done[:0]
    notes = caveats([run.summary for run in runs.runs.values() if "target" in run.summary])
    text = f"{len(done)} of {len(table)} jobs finished. Each has its own folder."
    rows = [
        (f"{job}: {names[job]} ({kind})", speedup, low, high)
        for job, kind, speedup, low, high in timed.reindex(columns=CHARTED).to_numpy()
    ]
    title = "Speedup by job, with its interval or range"
    chart = Chart("speedup", interval_chart(rows, title, "Speedup")) if rows else None
    settings = {key: [str(varied[job][key]) for job in done["job"]] for key in keys}  # which must not be rounded
    sections = [Section("Jobs", text, chart, Table.of(done.assign(**settings)[columns]))]
    if runs.errors:
        sections.append(Section("Failed jobs", table=Table.of(table.dropna(subset="error")[["job", "error"]])))
    write_page(folder / "report.html", f"The runs in {folder.absolute().name}", sections, notes)
