"""Writes a run's folder, without touching earlier results."""

from __future__ import annotations

import errno
import os
import platform
from datetime import datetime
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any

from spec.engine.round import Round, Seconds
from spec.results.format import FORMAT_VERSION, FORMULA, SETTINGS, SUMMARY
from spec.verify import rule_labels
from target.base.errors import UserError
from target.base.files import PARTIAL, locked, write_json, write_text
from target.machine.names import cpu_name

if TYPE_CHECKING:
    import pandas as pd

    from spec.engine.request import Request

FULL = errno.ENOSPC, errno.EDQUOT, errno.EFBIG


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


def contents(folder: Path) -> set[str]:
    """Returns the names in a folder, without what a kill or a full disk left half written."""
    kept = (path for path in folder.glob("*") if not path.match(PARTIAL))
    return {path.name for path in kept if path.name != SETTINGS or path.stat().st_size}


def check_unused(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or contents(folder)):
        raise used(folder)


def claim(folder: Path, settings: dict[str, Any], inputs: dict[str, str] | None = None) -> None:
    """Takes a folder and writes the run's settings there. Of two runs that start on one folder, only one gets it."""
    path, record = folder / SETTINGS, {"format_version": FORMAT_VERSION, "settings": settings}
    check_unused(folder)
    try:
        with locked(folder, wait=False):
            abandoned = path.exists()
            check_unused(folder)
            path.touch(exist_ok=abandoned)  # this decides where the disk has no locks
            write_json(path, record | ({"inputs": inputs} if inputs else {}))
    except FileExistsError as error:
        raise used(folder) from error
    except OSError as error:
        remedy = "Free some space and run it again" if error.errno in FULL else "Choose another folder"
        raise UserError(f"Cannot write to out={folder}: {error.strerror}. {remedy}.") from error


def generation(request: Request, domain: str, turn: int = 0) -> dict[str, Any]:
    rounds = [round._asdict() | {"seconds": round.seconds._asdict()} for round in request.rounds]
    record = {name: getattr(request, name) for name in ("prompt_ids", "token_ids", "text", "finish_reason")}
    record |= {"domain": domain, "turn": turn, "seed": request.sampling.seed}
    return record | rule_labels(request.sampling) | {"rounds": rounds}


def restored(record: dict[str, Any], request: Request) -> Request:
    """Fills a new request from its stored generation."""
    try:
        request.commit(record["token_ids"])
        request.finish(record["finish_reason"])
        request.rounds = [*map(restored_round, record["rounds"])]
        if record["prompt_ids"] != request.prompt_ids:
            raise ValueError
    except (KeyError, TypeError, ValueError) as error:
        raise UserError(
            "The finished prompts in `out` are not this run's, or are damaged. Choose a new folder."
        ) from error
    return request


def restored_round(stored: dict[str, Any]) -> Round:
    parents = stored.get("parents", [*range(-1, len(stored["draft"]) - 1)])  # the first runs had only chains
    return Round(stored["draft"], stored["accepted"], stored["length"], Seconds(**stored["seconds"]), parents)


def write_table(path: Path, table: pd.DataFrame) -> None:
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
    try:
        write_json(folder / SUMMARY, summary)
    except OSError:
        if contents(folder) == {SETTINGS}:  # a task with no journal starts again, and needs an unused folder
            (folder / SETTINGS).unlink()
        raise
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
