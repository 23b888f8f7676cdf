"""results.jsonl, and the one-page verdict on a run's lines."""

import json
from pathlib import Path
from typing import NamedTuple

FORMAT_VERSION = 1
PASSED, FAILED, NOT_RUN = "passed", "failed", "not run"
MOST_SHOWN = 3  # problems of a stage


class Results(NamedTuple):
    """One run's lines. Stages that run at once append whole lines to the one file."""

    out: Path
    run: str
    rehearsal: bool

    def append(self, stage, **values):
        line = {"format_version": FORMAT_VERSION, "run": self.run, "stage": stage}
        line |= {"kind": "rehearsal" if self.rehearsal else "measured"} | values
        with (self.out / "results.jsonl").open("ab", buffering=0) as file:
            file.write(json.dumps(line).encode() + b"\n")

    def of(self, stage):
        path = self.out / "results.jsonl"
        mine = f'"run": "{self.run}", "stage": "{stage}"'
        lines = path.read_text().splitlines(keepends=True) if path.exists() else []
        return [json.loads(line) for line in lines if mine in line and line.endswith("}\n")]

    def outcome(self, stage, ending):
        """A stage's status and why. `ending` says how its process ended, if it ended badly."""
        lines = self.of(stage)
        problems = [f"{line['check']}: {line['problem']}" for line in lines if line.get("problem")]
        if problems or ending:
            return FAILED, [ending] * bool(ending) + problems
        reasons = [line["not_run"] for line in lines if "not_run" in line]
        return (NOT_RUN, reasons or ["it reported nothing"]) if reasons or not lines else (PASSED, [])

    def verdict(self, stages):
        what = "A rehearsal with no GPU, at tiny sizes. Its timings say nothing of a GPU."
        page, statuses = [f"GPU check {self.run}. " + (what if self.rehearsal else "Figures are measured."), ""], []
        for stage in stages:
            *lines, last = self.of(stage)
            statuses.append(last["status"])
            checks = sum("check" in line for line in lines)
            page.append(f"{stage:<11}{last['status']:<9}{last['seconds']:>4.0f} s  {checks} checks")
            notes = last["reasons"][:MOST_SHOWN] + [f"and {len(last['reasons']) - MOST_SHOWN} more"] * (
                len(last["reasons"]) > MOST_SHOWN
            )
            label = "rehearsal: " * self.rehearsal
            notes += [label + line["headline"] for line in lines if "headline" in line]
            page += ["    " + " ".join(note.split())[:220] for note in notes]
        counts = ", ".join(f"{statuses.count(status)} {status}" for status in (PASSED, FAILED, NOT_RUN))
        return "\n".join([*page, "", f"{counts}. Results are in {self.out}"]) + "\n"
