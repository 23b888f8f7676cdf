"""Runs each stage in a process of its own. It needs only Python's library, and so can name a missing package."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import datetime
from itertools import groupby
from pathlib import Path

from tests.gpu_check.results import FAILED, NOT_RUN, Results
from tests.gpu_check.stages import PACK, REHEARSAL_SECONDS, ROOT, STAGES
from tests.gpu_check.wheels import unpack_wheels

LOG_BYTES = 1 << 19  # kept of each stage's output
STARTING = "# "  # a stage prints this and a check's name before the check


class Runner:
    def __init__(self, results, scratch):
        self.results, self.scratch, self.running = results, scratch, set()
        paths = [ROOT, *unpack_wheels(scratch / "site"), os.environ.get("PYTHONPATH")]
        self.environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(str(path) for path in paths if path),
            **dict.fromkeys(["PYTHONUNBUFFERED", "HF_HUB_OFFLINE"], "1"),
            **({"SPEC_SHARED": str(PACK / "shared")} if (PACK / "shared").exists() else {}),
            **({"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"} if results.rehearsal else {}),
        }
        self.environment.pop("TRITON_INTERPRET", None)

    def run(self, name, limit):
        results, began, log = self.results, time.monotonic(), self.scratch / f"{name}.log"
        arguments = name, results.out, results.run, self.scratch, int(results.rehearsal)
        line = [sys.executable, "-m", "tests.gpu_check.stage", *map(str, arguments)]
        with log.open("wb") as file:
            process = subprocess.Popen(
                line, cwd=ROOT, env=self.environment, stdout=file, stderr=file, start_new_session=True
            )
        self.running.add(process)
        try:
            ending = f"it ended with status {code}" if (code := process.wait(limit)) else None
        except subprocess.TimeoutExpired:
            ending = f"it hung, or ran past its limit of {limit:.0f} s"
            process.send_signal(signal.SIGUSR1)  # on which it prints its stack
            time.sleep(0.3)
        finally:
            stop(process)
            self.running.discard(process)
        output = log.read_bytes()[-LOG_BYTES:].decode(errors="replace")
        if ending and (checks := [line for line in output.splitlines() if line.startswith(STARTING)]):
            ending += f", in or after {checks[-1].removeprefix(STARTING)}"
        status, reasons = results.outcome(name, ending)
        results.append(name, status=status, reasons=reasons, seconds=round(time.monotonic() - began, 1))
        with (results.out / "log.txt").open("ab", buffering=0) as file:
            file.write(f"==== {name}, in run {results.run}\n{output}\n".encode())
        print(f"{name}: {status}", file=sys.stderr, flush=True)
        return status


def stop(process):
    """With all that it started. One that is stuck in the driver cannot be waited for."""
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
    with suppress(subprocess.TimeoutExpired):
        process.wait(1)


def run_stages(chosen, out, rehearsal, limit):
    """Returns 0 if every stage passed, 1 if any failed, and else 2. Time that a stage leaves goes to the next."""
    out.mkdir(parents=True, exist_ok=True)
    results = Results(out, f"{datetime.now():%Y%m%d-%H%M%S}-{os.getpid()}", rehearsal)
    names, statuses, spare = [name for name in STAGES if name in chosen], [], 0.0
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        runner, pool = Runner(results, Path(scratch)), ThreadPoolExecutor(max(2, os.cpu_count() // 2))
        try:
            for _, group in groupby(names, lambda name: STAGES[name].together or name):
                began, wave = time.monotonic(), list(group)
                own = STAGES[wave[0]].seconds + spare
                seconds = limit or (REHEARSAL_SECONDS if rehearsal else own)
                statuses += pool.map(runner.run, wave, [seconds] * len(wave))
                spare = max(own - (time.monotonic() - began), 0)
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
            for process in list(runner.running):
                stop(process)
    (out / "verdict.txt").write_text(verdict := results.verdict(names))
    print(f"\n{verdict}", end="")
    return 1 if FAILED in statuses else 2 if NOT_RUN in statuses else 0
