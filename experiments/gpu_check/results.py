"""results.jsonl, and the one-page verdict on a run's lines.

A result has its `run`, `stage` and `kind`, then a `check` and its `problem`, or figures. A stage's last result has
`status`, `reasons` and `seconds`.
"""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

FORMAT_VERSION = 1
# A stage that is skipped does not apply to this machine. One that is not run lacks something that it should have.
STATUSES = PASSED, FAILED, NOT_RUN, UNFINISHED, SKIPPED = "passed", "failed", "not run", "unfinished", "skipped"
MOST_SHOWN = 3  # problems of a stage

Line = dict[str, Any]
Outcome = tuple[str, list[str]]  # a status, and the reasons for it


class Results(NamedTuple):
    """One run's lines. Stages that run at once append whole lines to the one file."""

    out: Path
    run: str
    rehearsal: bool

    def append(self, stage: str, **values: object) -> None:
        line = {"format_version": FORMAT_VERSION, "run": self.run, "stage": stage}
        line |= {"kind": "rehearsal" if self.rehearsal else "measured"} | values
        with (self.out / "results.jsonl").open("ab", buffering=0) as file:
            file.write(json.dumps(line).encode() + b"\n")

    def of(self, stage: str) -> list[Line]:
        path = self.out / "results.jsonl"
        mine = f'"run": "{self.run}", "stage": "{stage}"'
        lines = path.read_text().splitlines(keepends=True) if path.exists() else []
        return [json.loads(line) for line in lines if mine in line and line.endswith("}\n")]

    def outcome(self, stage: str, ending: Outcome | None) -> Outcome:
        """`ending` says how its process ended, if that was not as usual."""
        lines, (status, reasons) = self.of(stage), ending or (PASSED, [])
        if problems := [f"{line['check']}: {line['problem']}" for line in lines if line.get("problem")]:
            return FAILED, reasons + problems
        for status_asked, key in () if ending else ((NOT_RUN, "not_run"), (SKIPPED, "skipped")):
            if given := [line[key] for line in lines if key in line]:
                return status_asked, given
        return (status, reasons) if lines or ending else (NOT_RUN, ["it reported nothing"])

    def statuses(self, stages: Iterable[str]) -> dict[str, str]:
        return {stage: line["status"] for stage in stages for line in self.of(stage) if "status" in line}

    def verdict(self, stages: Iterable[str]) -> list[str]:
        what = "A rehearsal with no GPU, at tiny sizes. Its timings say nothing of a GPU."
        page = [f"GPU check {self.run}. " + (what if self.rehearsal else "Figures are measured."), ""]
        for stage in (statuses := self.statuses(stages)):
            *lines, last = self.of(stage)
            checks, more = sum("check" in line for line in lines), len(last["reasons"]) - MOST_SHOWN
            page.append(f"{stage:<11}{last['status']:<11}{last['seconds']:>4.0f} s  {checks} checks")
            notes = last["reasons"][:MOST_SHOWN] + [f"and {more} more"] * (more > 0)
            notes += ["rehearsal: " * self.rehearsal + line["headline"] for line in lines if "headline" in line]
            page += ["    " + " ".join(note.split())[:260] for note in notes]
        found = [*statuses.values()]
        return [*page, "", ", ".join(f"{found.count(status)} {status}" for status in STATUSES) + "."]
