"""Checks and times each kernel on the hardware at hand, and compiles the GPUs' kernels where there is no GPU."""

import json
import os
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import Any, cast

import torch

from spec.selftest.widths import cases_by_width, check_widths
from target.checkpoint.synthetic import random_weight
from target.kernels.checks.cases import all_cases, case_named, disagreement, selected
from target.kernels.checks.examples import REAL, SMALL
from target.kernels.checks.inputs import Inputs
from target.kernels.ops import Kernels
from target.machine.limits import usable_cpus

REPEATS = 5
FLUSH_BYTES = 512 << 20  # more than any cache holds
ROOT = str(Path(__file__).parents[2])


class Clock:
    """Times recorded calls from cold caches, as a real step finds them."""

    def __init__(self, ops: Kernels, repeats: int = REPEATS) -> None:
        self.ops, self.repeats, self.ballast = ops, repeats, torch.ones(FLUSH_BYTES // 4, device=ops.device)

    def once(self, call: Callable[[], object]) -> float:
        self.ballast.sum()
        if self.ops.device.type != "cuda":
            self.ops.wait()
            began = perf_counter()
            call()
            self.ops.wait()
            return perf_counter() - began
        with torch.cuda.device(self.ops.device):
            start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            start.record()
            call()
            stop.record()
            stop.synchronize()
        return float(start.elapsed_time(stop)) / 1000

    def seconds(self, call: Callable[[], object]) -> float:
        replay = self.ops.record(call)
        replay(), replay()
        return median(self.once(replay) for _ in range(self.repeats))

    def bandwidth(self) -> float:
        """Returns the bytes read per second, in the best of several plain sums over a large buffer."""
        return FLUSH_BYTES / min(self.once(self.ballast.sum) for _ in range(REPEATS))


def check(ops: Kernels, only: Sequence[str]) -> Iterator[dict[str, Any]]:
    """Yields each case's name and problem, if any.

    On a GPU, real sizes and other widths compile to other programs, so those are checked too.
    """
    small, real = selected(all_cases(SMALL), only), {}
    if ops.uses_graphs and not ops.interpreted:
        from target.kernels.checks.compile import list_cases

        ops.compile(list_cases(cast(Any, ops), chain(small, *cases_by_width(REAL, only))))
        real = {name: problem() for name, problem in check_widths(ops, only)}
    for case in small:
        yield {"case": case.name, "problem": disagreement(case, ops) or real.get(case.name)}
    yield {"case": "batch invariance", "problem": batch_dependence(ops)}


def batch_dependence(ops: Kernels) -> str | None:
    x, matrix = Inputs(ops).floats(70, 1536), ops.pack(random_weight("q4_k", (70, 1536)), "none")
    alone = ops.linear(x[:1], matrix)[0]
    widths = [rows for rows in (8, 70) if not torch.equal(ops.linear(x[:rows], matrix)[0], alone)]
    return f"a row's bits change in a batch of {widths[0]}" if widths and ops.tuned else None


def time_case(clock: Clock, name: str, bandwidth: float) -> dict[str, Any]:
    """Times a case at GLM-5.2's sizes, for one row and for eight."""
    one, eight = (case_named(name, REAL._replace(rows=rows)) for rows in (1, 8))
    seconds = [clock.seconds(case.prepare(clock.ops)) for case in (one, eight)]
    share = one.size / seconds[0] / bandwidth if one.size else None
    return {"seconds": seconds[0], "bandwidth_share": share, "eight_rows": seconds[1] / seconds[0]}


def compile_for(architecture: str, only: Sequence[str]) -> list[dict[str, Any]]:
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    line = [sys.executable, "-m", "target.kernels.checks.compile", architecture, *only]
    result = subprocess.run(line, env=environment, cwd=ROOT, capture_output=True, text=True)
    reports = [json.loads(line) for line in result.stdout.splitlines() if line.startswith("{")]
    if result.returncode:
        reports.append({"case": "the compiler", "kernel": "", "problem": result.stderr.strip()[-300:]})
    return reports


def compile_everywhere(architectures: Sequence[str], only: Sequence[str]) -> Iterator[tuple[str, list[dict[str, Any]]]]:
    with ThreadPoolExecutor(usable_cpus()) as pool:
        yield from zip(architectures, pool.map(lambda name: compile_for(name, only), architectures), strict=True)
