"""runs.csv and report.html for a whole multirun."""

from pathlib import Path

from experiments import charts
from experiments.page import Section, png, write_page
from spec.results import write_table
from spec.runs import Runs
from spec.verdict import caveats

SHOWN = "kind baseline_tps spec_tps decode_tps speedup speedup_low speedup_high accepted_length best_k".split()
SHOWN += ["break_even_tps", "identical", "fits", "sound"]


def write_merged(folder: Path) -> None:
    runs = Runs(folder)
    table, varied = runs.table, runs.varied
    write_table(folder / "runs.csv", table)
    names = {job: ", ".join(f"{key}={value}" for key, value in keys.items()) for job, keys in varied.items()}
    done = table[table["job"].isin(runs.runs)]
    columns = ["job", *next(iter(varied.values()), {}), *(key for key in SHOWN if key in done)]
    timed = done.dropna(subset="speedup") if "speedup" in done else done[:0]
    targets = [run.summary["target"] for run in runs.runs.values() if "target" in run.summary]
    notes = dict.fromkeys(note for target in targets for note in caveats(target))
    text = " ".join([f"{len(done)} of {len(table)} jobs finished. Each has its own folder.", *notes])
    sections = [Section("Jobs", text, png(charts.jobs_chart(timed, names)) if len(timed) else None, done[columns])]
    if runs.errors:
        sections.append(Section("Failed jobs", table=table.dropna(subset="error")[["job", "error"]]))
    write_page(folder / "report.html", f"The runs in {folder.absolute().name}", sections)
