"""Keeps one job's failure from the others, and finds the folder that they share."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path

from spec.cli.overrides import unquoted, values_of
from spec.results import folder as results
from spec.results.format import FAILED, SETTINGS, SUMMARY
from target.base.errors import UserError
from target.base.files import write_text

SWEEP_DIR = "hydra.sweep.dir"


def shared_folder(arguments: list[str]) -> Path | None:
    """Returns a multirun's folder, or None for a single run and on all ranks but the first.

    Hydra's default folder is appended to `arguments`, so that Hydra and this code agree on it.
    """
    if not {"-m", "--multirun", "hydra.mode=MULTIRUN"} & set(arguments) or os.environ.get("RANK", "0") != "0":
        return None
    given = dict(argument.lstrip("+").partition("=")[::2] for argument in arguments)
    if SWEEP_DIR not in given:
        given[SWEEP_DIR] = f"multirun/{datetime.now():%Y-%m-%d/%H-%M-%S}"
        arguments.append(f"{SWEEP_DIR}={given[SWEEP_DIR]}")
    out = values_of("out", given.get("out", "null"), multirun=True)[0]
    folder = Path(given[SWEEP_DIR] if out == "null" else unquoted(out)).expanduser()
    if (folder / SETTINGS).exists():  # a single run's folder, with a report of its own
        raise results.used(folder)
    return folder


def mixes_kinds(arguments: list[str]) -> bool:
    """Returns whether the jobs differ in their task or drafter, so that a setting may be meant for only some."""
    return any(re.fullmatch(r"(task|drafter|\+?experiment)=.*,.*", argument) for argument in arguments)


def ended_jobs(folder: Path) -> set[tuple[Path, int]]:
    """Returns each ended job's summary or failure file with its time, as a resumed job writes its summary again."""
    files = *folder.glob(f"*/{SUMMARY}"), *folder.glob(f"*{FAILED}")
    return {(file, file.stat().st_mtime_ns) for file in files}


@contextmanager
def noting_failure(out: Path, overrides: Sequence[str]) -> Iterator[None]:
    """Writes a job's failure to a file. An exit becomes an error, after which Hydra lets the other jobs finish."""
    note = out.with_name(out.name + FAILED)
    try:
        yield
    except (Exception, SystemExit) as error:
        pairs = (override.partition("=") for override in overrides)
        write_text(note, " ".join(f"{key}={unquoted(value)}" for key, _, value in pairs) + f"\n{error}")
        if isinstance(error, SystemExit):
            raise UserError(str(error)) from error
        raise
    note.unlink(missing_ok=True)
