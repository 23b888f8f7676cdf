"""Runs each stage in a process of its own. It needs only Python's library, and so can name a missing package."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from argparse import Namespace
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from math import inf
from pathlib import Path

from experiments.gpu_check.report import write_report
from experiments.gpu_check.results import FAILED, NOT_RUN, PASSED, SKIPPED, UNFINISHED, Outcome, Results
from experiments.gpu_check.stages import Stage

ROOT = Path(__file__).parents[2]
MINUTES, SPARE_SECONDS = 10, 20  # of the whole check, and what it keeps for stopping and reporting
SILENT_SECONDS = 150  # after which a stage has hung
LEAST_GIB = 11  # of a GPU whose size is not known
LOG_BYTES = 1 << 18  # kept of each stage's output
STARTING = "# "  # a stage prints this and a check's name before the check


@dataclass
class Running:
    """A stage's process."""

    process: subprocess.Popen[bytes]
    log: Path
    began: float

    def stop(self) -> None:
        """With all that it started. One that is stuck in the driver cannot be waited for."""
        with suppress(ProcessLookupError, PermissionError):
            if self.process.poll() is None:
                self.process.send_signal(signal.SIGUSR1)  # on which it prints its stack
                time.sleep(0.2)
            os.killpg(self.process.pid, signal.SIGKILL)
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(1)


class Runner:
    """Starts stages in order, as many at once as time nothing and fit the GPU. Each may take all the time left."""

    def __init__(self, stages: Mapping[str, Stage], options: Namespace, scratch: Path, paths: list[Path]) -> None:
        self.stages, self.options, self.scratch, self.waiting = stages, options, scratch, [*stages]
        self.results = Results(
            options.out.absolute(), f"{datetime.now():%Y%m%d-%H%M%S}-{os.getpid()}", options.rehearse
        )
        seconds = 60 * (options.minutes or (inf if options.rehearse else MINUTES))
        self.deadline = time.time() + max(seconds - SPARE_SECONDS, seconds / 2)
        self.running: dict[str, Running] = {}
        self.logs = dict.fromkeys(stages, "")
        places = ROOT, *paths, os.environ.get("PYTHONPATH")
        self.environment = os.environ | {"PYTHONPATH": os.pathsep.join(str(place) for place in places if place)}
        self.environment |= {"PYTHONUNBUFFERED": "1"}
        self.environment |= {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"} if options.rehearse else {}
        self.environment.pop("TRITON_INTERPRET", None)

    def run(self) -> None:
        try:
            while self.waiting or self.running:
                for name in [*self.running]:
                    self._watch(name)
                while following := self._next():
                    self._start(following)
                time.sleep(0.1)
        finally:
            for name in [*self.running]:
                self._end(name, (UNFINISHED, ["the check was interrupted"]))

    def _next(self) -> str | None:
        busy = [self.stages[name].gib for name in self.running if not self.stages[name].background]
        name = next((name for name in self.waiting if self.stages[name].after not in self.running), None)
        if not (name and busy) or time.time() > self.deadline:
            return name
        free = (line.get("free_bytes") for line in self.results.of("versions"))
        room = inf if self.options.rehearse else next(filter(None, free), LEAST_GIB << 30) / (1 << 30)
        wanted = [*busy, self.stages[name].gib]
        return name if all(wanted) and sum(wanted) <= room and len(wanted) <= max(2, cores() // 2) else None

    def _start(self, name: str) -> None:
        self.waiting.remove(name)
        stage, results = self.stages[name], self.results
        if (before := results.statuses([stage.after or ""]).get(stage.after or "", PASSED)) != PASSED:
            return self._note(name, (SKIPPED if before == SKIPPED else UNFINISHED, [f"it needs {stage.after}"]), 0)
        if time.time() > self.deadline:
            return self._note(name, (UNFINISHED, ["no time was left"]), 0)
        offline = {"HF_HUB_OFFLINE": "1"} if self.options.offline or not stage.background else {}
        place = len(self.waiting) if stage.gib else -1
        arguments = name, stage.function, results.out, results.run, self.scratch, int(results.rehearsal), place
        line = [sys.executable, "-m", f"{__package__}.stage", *map(str, arguments)]
        with (log := self.scratch / f"{name}.log").open("wb") as file:
            process = subprocess.Popen(
                line, cwd=ROOT, env=self.environment | offline, stdout=file, stderr=file, start_new_session=True
            )
        self.running[name] = Running(process, log, time.time())

    def _watch(self, name: str) -> None:
        running, now = self.running[name], time.time()
        patient = self.options.rehearse or self.stages[name].background
        if (code := running.process.poll()) is not None:
            self._end(name, (FAILED, [f"it ended with status {code}"]) if code else None)
        elif now > min(self.deadline, running.began + (self.options.limit or inf)):
            self._end(name, (UNFINISHED, ["its time ran out"]))
        elif now - running.log.stat().st_mtime > SILENT_SECONDS * (4 if patient else 1):
            self._end(name, (FAILED, ["it hung"]))

    def _end(self, name: str, ending: Outcome | None) -> None:
        (running := self.running.pop(name)).stop()
        self.logs[name] = output = running.log.read_bytes()[-LOG_BYTES:].decode(errors="replace")
        if ending and (checks := [line for line in output.splitlines() if line.startswith(STARTING)]):
            ending[1][0] += f", in or after {checks[-1].removeprefix(STARTING)}"
        with (self.results.out / "log.txt").open("a") as file:
            file.write(f"==== {name}, in run {self.results.run}\n{output}\n")
        self._note(name, self.results.outcome(name, ending), time.time() - running.began)

    def _note(self, name: str, outcome: Outcome, seconds: float) -> None:
        self.results.append(name, status=outcome[0], reasons=outcome[1], seconds=round(seconds, 1))
        print(f"{name}: {outcome[0]}", file=sys.stderr, flush=True)


def cores() -> int:
    return os.cpu_count() or 1


def run_stages(
    stages: Mapping[str, Stage], options: Namespace, program: str, paths: Callable[[Path], list[Path]]
) -> int:
    """Returns 1 if any stage failed, else 2 if one could not run or finish, and else 0."""
    options.out.mkdir(parents=True, exist_ok=True)
    if "download" in stages and not (options.offline or options.rehearse):
        print("With a GPU and a network, this downloads 21 GB. --offline leaves that out.", file=sys.stderr)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        runner = Runner(stages, options, Path(scratch), paths(Path(scratch)))
        try:
            runner.run()
        finally:
            folders = [runner.results.out, Path(scratch), Path.home(), Path.cwd(), Path(sys.prefix)]
            report = write_report(runner.results, runner.logs, ROOT, folders)
    page, statuses = runner.results.verdict(stages), runner.results.statuses(stages)
    if left := [name for name, status in statuses.items() if status == UNFINISHED]:
        page.append(f"This runs the rest, and finds their kernels compiled: {program} {' '.join(left)}")
    (options.out / "verdict.txt").write_text("\n".join(page) + "\n")
    print("", *page, f"Please attach {report} to a report. It names no path, host or user.", sep="\n")
    return 1 if FAILED in statuses.values() else 2 if left or NOT_RUN in statuses.values() else 0
