"""A run's folder: writing it without touching earlier results, and reading it back as DataFrames."""

import json
import os
import platform
import re
from datetime import datetime
from importlib import metadata
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from spec.loop import Loop
from spec.prompts import Job
from spec.request import Request, Round, Seconds
from target.devices import cpu_name
from target.errors import UserError
from target.files import ANY_SIZE, read_json, write_json, write_text

if TYPE_CHECKING:
    import pandas as pd

FORMAT_VERSION = 1
SETTINGS, SUMMARY, GENERATIONS, SWEEP = "settings.json", "summary.json", "generations.jsonl", "sweep.csv"
JOURNAL = "unfinished.jsonl"
# A spreadsheet runs a cell that starts like a formula, unless an apostrophe comes first.
FORMULA = re.compile(r"'*\s*[=+\-@\t\r]")


def default_out(task: str) -> str:
    return f"runs/{datetime.now():%Y%m%d-%H%M%S}-{task}-{os.getpid()}"


def used(folder: Path) -> UserError:
    return UserError(
        f"out={folder} is already in use, and results are never overwritten. Choose a new or empty folder."
    )


def unfinished(folder: Path, setting: str) -> UserError:
    return UserError(
        f"out={folder} is already in use, by an unfinished run whose `{setting}` differs. "
        f"Repeat the settings in its {SETTINGS} to resume it, or choose a new folder."
    )


def check_unused(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise used(folder)


def claim(folder: Path, settings: dict[str, Any]) -> None:
    """Of two runs that start on one folder, only one gets it."""
    check_unused(folder)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / SETTINGS).touch(exist_ok=False)
    except FileExistsError as error:
        raise used(folder) from error
    except OSError as error:
        raise UserError(f"Cannot write to out={folder}: {error.strerror}. Choose another folder.") from error
    write_json(folder / SETTINGS, {"format_version": FORMAT_VERSION, "settings": settings})


def generation(request: Request, domain: str, turn: int = 0) -> dict[str, Any]:
    rounds = [round._asdict() | {"seconds": round.seconds._asdict()} for round in request.rounds]
    record = {name: getattr(request, name) for name in ("prompt_ids", "token_ids", "text", "finish_reason")}
    sampling = request.sampling
    return record | {"domain": domain, "turn": turn, "seed": sampling.seed, "rule": sampling.rule, "rounds": rounds}


def restored(record: dict[str, Any], job: Job, loop: Loop) -> Request:
    """The finished request that a generation was made from."""
    request = Request(job.prompt_ids, job.sampling, loop.tokenizer, loop.context)
    try:
        request.commit(record["token_ids"])
        request.finish(record["finish_reason"])
        request.rounds = [Round(**round | {"seconds": Seconds(**round["seconds"])}) for round in record["rounds"]]
        if record["prompt_ids"] != job.prompt_ids:
            raise ValueError
    except (KeyError, TypeError, ValueError) as error:
        raise UserError(
            "The finished prompts in `out` are not this run's, or are damaged. Choose a new folder."
        ) from error
    return request


def write_table(path: Path, table: "pd.DataFrame") -> None:
    def inert(cell: Any) -> Any:
        return f"'{cell}" if isinstance(cell, str) and FORMULA.match(cell) else cell

    write_text(path, table.map(inert).to_csv(index=False))


def write_summary(folder: Path, settings: dict[str, Any], figures: dict[str, Any]) -> dict[str, Any]:
    summary = {
        "format_version": FORMAT_VERSION,
        **figures,
        "settings": settings,
        "versions": versions(),
        "hardware": hardware(figures.get("target", {}).get("devices", ["cpu"])),
    }
    write_json(folder / SUMMARY, summary)
    return summary


def versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for package in ("spec", "torch", "triton", "numpy", "tokenizers", "hydra-core"):
        found[package] = next((d.version for d in metadata.distributions(name=package)), "not installed")
    return found


def hardware(devices: list[str]) -> dict[str, Any]:
    return {
        "device": ", ".join(devices),
        "cpu": cpu_name(),
        "cores": os.cpu_count(),
        "memory_bytes": os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"),
        "system": f"{platform.system()} {platform.machine()}",
    }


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
