"""The jobs of a multirun, or any runs in one folder, as one set of DataFrames."""

from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from spec.config import flatten
from spec.results import GENERATIONS, SETTINGS, SUMMARY, SWEEP, Run
from target.errors import UserError

if TYPE_CHECKING:
    import pandas as pd

FAILED = ".failed.txt"  # after a job's name; it holds the job's overrides and its error
FRESH = "out", "seed"  # which differ from run to run unasked


class Runs:
    def __init__(self, folder: str | PathLike[str]) -> None:
        self.folder = Path(folder)
        self.errors = {
            file.name.removesuffix(FAILED): file.read_text(errors="replace") for file in self.folder.glob(f"*{FAILED}")
        }
        begun = {file.parent.name for name in (SETTINGS, SUMMARY) for file in self.folder.glob(f"*/{name}")}
        if not begun and not self.errors:
            raise UserError(f"{self.folder} holds no runs. Give the folder that holds their folders.")
        self.jobs = sorted(begun | set(self.errors), key=lambda job: (len(job), job))
        self.runs: dict[str, Run] = {}
        for job in sorted(begun, key=self.jobs.index):
            try:
                self.runs[job] = Run(self.folder / job)
            except UserError as error:
                self.errors.setdefault(job, str(error) if (self.folder / job / SUMMARY).exists() else "Unfinished.")

    @property
    def varied(self) -> dict[str, dict[str, Any]]:
        """For each finished job, the settings in which the jobs differ."""
        every = {job: flatten(run.summary.get("settings", {})) for job, run in self.runs.items()}
        keys = dict.fromkeys(key for settings in every.values() for key in settings if key not in FRESH)
        plain = [key for key in keys if not any(isinstance(settings.get(key), dict) for settings in every.values())]
        differing = [key for key in plain if len({repr(settings.get(key)) for settings in every.values()}) > 1]
        return {job: {key: settings.get(key) for key in differing or ["seed"]} for job, settings in every.items()}

    @property
    def table(self) -> "pd.DataFrame":
        """A row for each job: the settings that vary, every single figure, and any error."""
        import pandas as pd

        varied, rows = self.varied, []
        for job in self.jobs:
            summary = self.runs[job].summary if job in self.runs else {}
            figures = {key: value for key, value in summary.items() if isinstance(value, int | float | str)}
            rows.append({"job": job} | varied.get(job, {}) | figures | {"error": self.errors.get(job)})
        return pd.DataFrame(rows).drop(columns="format_version", errors="ignore")

    def _joined(self, name: str, file: str) -> "pd.DataFrame":
        import pandas as pd

        varied = self.varied
        tables = [
            (table := getattr(run, name)).assign(job=job, **{k: [v] * len(table) for k, v in varied[job].items()})
            for job, run in self.runs.items()
            if (run.folder / file).exists()
        ]
        return pd.concat(tables, ignore_index=True) if tables else pd.DataFrame()

    @property
    def generations(self) -> "pd.DataFrame":
        return self._joined("generations", GENERATIONS)

    @property
    def rounds(self) -> "pd.DataFrame":
        return self._joined("rounds", GENERATIONS)

    @property
    def sweep(self) -> "pd.DataFrame":
        return self._joined("sweep", SWEEP)
