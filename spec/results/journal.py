"""What an unfinished run has done, so that the same command can resume it. The file goes when the run ends."""

import json
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from spec.engine.request import Request
from spec.results import folder as results
from spec.results.format import GENERATIONS, JOURNAL, flatten
from target.base.errors import UserError
from target.base.files import append_line, write_text

FORMAT_VERSION = 1
FREE = "out", "download", "overcommit"  # settings that may change when a run resumes


def damaged(path: Path) -> UserError:
    return UserError(f"{path} is damaged, so the run cannot resume. Choose a new folder.")


def whole_lines(path: Path) -> list[Any]:
    """Returns a JSON Lines file's values. A last line that is not whole is removed, so that more can follow."""
    if not path.exists():
        return []
    with path.open("r+b") as file:
        lines = [line for line in file if line.endswith(b"\n")]
        if lines and b"\0" in lines[-1]:  # its blocks reached the disk out of order
            lines.pop()
        try:
            values = [json.loads(line) for line in lines]
        except (ValueError, RecursionError) as error:
            raise damaged(path) from error
        file.truncate(sum(map(len, lines)))
    return values


def first_change(earlier: dict[str, Any], now: dict[str, Any], free: Collection[str] = FREE) -> str | None:
    """Returns the first setting that differs. Those that one release has and the other lacks do not count."""
    earlier, now = flatten(earlier), flatten(json.loads(json.dumps(now)))
    keys = [key for key in earlier if key in now and key not in free]
    keys = [key for key in keys if key.endswith("options") or not isinstance(now[key], dict)]
    return next((key for key in keys if earlier[key] != now[key]), None)


class Journal:
    """The record from which a run resumes. With no folder it keeps nothing.

    The file's first line says what the run is, and each other line holds a key and a value.
    """

    def __init__(self, folder: Path | None = None) -> None:
        self.folder = folder
        self.facts: dict[str, Any] = {}  # what must not change between attempts
        self.earlier: dict[str, Any] = {}  # the entries of an earlier attempt
        self.generations: list[dict[str, Any]] = []  # the prompts that it finished

    def begin(self, facts: dict[str, Any]) -> None:
        """Starts the journal, or reads an earlier attempt's and checks it against these facts."""
        assert self.folder
        if (path := self.folder / JOURNAL).exists():
            lines = whole_lines(path)
            try:
                later = lines[0]["format_version"] != FORMAT_VERSION
                self.facts, self.earlier = ({}, {}) if later else (dict(lines[0]["facts"]), dict(lines[1:]))
            except (TypeError, LookupError, AttributeError, ValueError) as error:
                raise damaged(path) from error
            if later:
                raise UserError(f"{path} is from a later release. Upgrade, or choose a new folder.")
        self.require(facts)
        self.generations = whole_lines(self.folder / GENERATIONS)

    def require(self, facts: dict[str, Any]) -> None:
        """Refuses facts that differ from an earlier attempt's, and records those that are new."""
        assert self.folder
        if changed := first_change(self.facts, facts):
            raise UserError(
                f"out={self.folder} holds an unfinished run, but {changed} changed. "
                "Undo that to resume it, or choose a new folder."
            )
        if facts.keys() - self.facts.keys():
            self.facts |= facts
            lines = {"format_version": FORMAT_VERSION, "facts": self.facts}, *whole_lines(self.folder / JOURNAL)[1:]
            write_text(self.folder / JOURNAL, "".join(json.dumps(line) + "\n" for line in lines))

    def note(self, key: str, value: Any) -> None:
        if self.folder:
            append_line(self.folder / JOURNAL, [key, value])

    def once(self, key: str, work: Callable[[], Any]) -> Any:
        """Returns the stored result for `key`, or runs `work` and stores it. JSON must give it back unchanged."""
        if key in self.earlier:
            return self.earlier[key]
        self.note(key, value := work())
        return value

    def save_generation(self, number: int, request: Request, domain: str, turn: int) -> None:
        if self.folder and number >= len(self.generations):
            append_line(self.folder / GENERATIONS, results.generation(request, domain, turn))


NO_JOURNAL = Journal()
