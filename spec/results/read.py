"""Reads run folders as DataFrames. It loads no model code."""

import json
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from spec.results.format import FAILED, FORMAT_VERSION, FORMULA, GENERATIONS, SETTINGS, SUMMARY, SWEEP, flatten
from target.base.errors import UserError
from target.base.files import ANY_SIZE, read_json

if TYPE_CHECKING:
    import pandas as pd

FRESH = "out", "seed"  # settings that differ between runs by default


class Run:
    """A finished run. pandas is imported only when a table is asked for."""

    def __init__(self, folder: str | PathLike[str]) -> None:
        self.folder = Path(folder)
        self.summary = read_json(self.folder / SUMMARY, most=ANY_SIZE)
        if (version := self.summary.get("format_version")) != FORMAT_VERSION:
            raise UserError(
                f"{self.folder} has format version {version}, and this release reads {FORMAT_VERSION}. Upgrade."
            )

    def _file(self, name: str) -> Path:
        if not (self.folder / name).exists():
            raise UserError(f"{self.folder} has no {name}: task={self.summary['settings']['task']} does not write one.")
        return self.folder / name

    def _records(self) -> list[dict[str, Any]]:
        return [json.loads(line) for line in self._file(GENERATIONS).read_bytes().splitlines()]

    @property
    def generations(self) -> "pd.DataFrame":
        """A row for each prompt."""
        import pandas as pd

        return pd.DataFrame(self._records())

    @property
    def rounds(self) -> "pd.DataFrame":
        """A row for each round of each prompt."""
        import pandas as pd

        rows = [
            {"prompt": number, "domain": record["domain"], "drafted": len(round["draft"])}
            | {name: round[name] for name in ("accepted", "length")}
            | {"parents": round.get("parents", [*range(-1, len(round["draft"]) - 1)])}
            | {f"{part}_seconds": seconds for part, seconds in round["seconds"].items()}
            for number, record in enumerate(self._records())
            for round in record["rounds"]
        ]
        return pd.DataFrame(rows)

    @property
    def sweep(self) -> "pd.DataFrame":
        """A row for each point of the chart."""
        import pandas as pd

        def name(cell: str) -> str:
            return cell[1:] if cell.startswith("'") and FORMULA.match(cell) else cell

        return pd.read_csv(self._file(SWEEP), converters={"curve": name}, keep_default_na=False, na_values=[""])


class Runs:
    """The jobs of a multirun, or any runs in one folder, as one set of DataFrames."""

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
