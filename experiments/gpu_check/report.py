"""report.json: all of one run in one file, with nothing that names the machine or its user."""

import getpass
import json
import platform
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from experiments.gpu_check.results import FORMAT_VERSION, Results

PACKAGES = r"[^\s\"']*/(?:site|dist)-packages/"  # a traceback keeps what follows
PRIVATE = {
    r"\b[a-z][a-z0-9+]*://[^\s\"']+|\b\d{1,3}(?:\.\d{1,3}){3}\b|(?<=host=')[^']+": "ADDRESS",
    r"(?<![\w.)\]])(?:~|FOLDER)?(?:/[^\s\"'/:,]+)+/?|\bFOLDER\b": "PATH",
}


def anonymous(text: str, root: Path, folders: Iterable[Path]) -> str:
    """Paths inside the project, at `root`, become relative. The known `folders` go first, as they may hold spaces."""
    text = text.replace(f"{root}/", "")
    for folder in sorted({str(folder) for folder in (root, *folders) if folder.name}, key=len, reverse=True):
        text = re.sub(rf"(?<![\w.]){re.escape(folder)}\b", "FOLDER", text)
    text = re.sub(PACKAGES, "", text)
    for pattern, word in PRIVATE.items():
        text = re.sub(pattern, word, text)
    names = [platform.node(), platform.node().partition(".")[0]]
    with suppress(KeyError, OSError):  # a container's user may have no name
        names.append(getpass.getuser())
    return re.sub(rf"\b(?:{'|'.join(map(re.escape, filter(None, names))) or '(?!)'})\b", "NAME", text)


def write_report(results: Results, logs: Mapping[str, str], root: Path, folders: list[Path]) -> Path:
    """`logs` has each stage's output."""

    def cleaned(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: each if key in ("stage", "versions") else cleaned(each) for key, each in value.items()}
        if isinstance(value, list):
            return [*map(cleaned, value)]
        return anonymous(value, root, folders) if isinstance(value, str) else value

    table = results.out / "tuning.json"
    report = {
        "format_version": FORMAT_VERSION,
        "verdict": results.verdict(logs),
        "results": [line for stage in logs for line in results.of(stage)],
        "tuning": json.loads(table.read_text()) if "tuning" in logs and table.exists() else None,
        "logs": {stage: log.splitlines() for stage, log in logs.items()},
    }
    (path := results.out / "report.json").write_text(json.dumps(cleaned(report), indent=1) + "\n")
    return path
