"""Compiles kernels into Triton's cache, on all cores. A worker is this module, and needs no GPU."""

import hashlib
import json
import os
import subprocess
import sys
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path
from queue import SimpleQueue

import triton
from triton.backends.compiler import GPUTarget

from target.base.progress import progress
from target.kernels.cuda.graphs import Launch
from target.kernels.cuda.specialization import launch_of
from target.kernels.source import source_digest
from target.machine.limits import usable_cpus

MOST_WORKERS = 16  # each takes about 0.7 GB
LEAST_EACH = 3  # kernels for each worker, as starting one takes as long as compiling one or two
ROOT = str(Path(__file__).parents[3])
SLOW = "multiply", "project", "absorb", "attend", "attend_latents"  # these are started first
DONE = "done\n"


class AbsentGpu:
    """Stands in for Triton's driver, so that arguments are bound and specialised just as for a real launch."""

    def __init__(self, architecture: str) -> None:
        if architecture.startswith("gfx"):
            self.target = GPUTarget("hip", architecture, 64 if architecture.startswith("gfx9") else 32)
        else:
            self.target = GPUTarget("cuda", int(architecture.removeprefix("sm_")), 32)

    def get_current_target(self) -> GPUTarget:
        return self.target

    def get_current_device(self) -> int | str:
        return self.target.arch  # Triton keeps its compiled kernels by device

    def get_current_stream(self, device: int | str) -> int:
        return 0


def compile_launch(launch: Launch, architecture: str) -> triton.compiler.CompiledKernel:
    triton.runtime.driver.set_active(AbsentGpu(architecture))
    return launch.kernel.run(*launch.arguments, grid=launch.grid, warmup=True, **launch.options)


def marker_of(specialization: str, architecture: str) -> Path:
    """Returns the path of the empty file that marks a kernel as compiled. It is cleared with Triton's cache."""
    name = hashlib.sha256(repr([source_digest(), triton.__version__, architecture, specialization]).encode())
    return Path(triton.knobs.cache.dir) / "spec" / name.hexdigest()[:32]


def compile_in_parallel(specializations: Collection[str], architecture: str) -> int:
    """Returns how many failed. Those fail again at their first use, which reports them."""
    missing = [one for one in specializations if not marker_of(one, architecture).exists()]
    if not missing:
        return 0
    missing.sort(key=lambda one: (json.loads(one)[1] not in SLOW, one))
    count, pipe = min(-(-len(missing) // LEAST_EACH), usable_cpus(), MOST_WORKERS), subprocess.PIPE
    line = [sys.executable, "-m", __name__, architecture]
    idle: SimpleQueue[subprocess.Popen[str]] = SimpleQueue()

    def compile_one(specialization: str) -> None:
        worker = idle.get()
        assert worker.stdin and worker.stdout
        with suppress(BrokenPipeError):
            os.write(worker.stdin.fileno(), f"{specialization}\n".encode())
            next((answer for answer in worker.stdout if answer == DONE), None)
        idle.put(worker)

    with ExitStack() as stack:
        advance = stack.enter_context(progress(f"Compiling {len(missing)} kernels, once only", len(missing)))
        workers = [
            stack.enter_context(
                subprocess.Popen(line, cwd=ROOT, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, text=True)
            )
            for _ in range(count)
        ]
        threads = stack.enter_context(ThreadPoolExecutor(count))
        for worker in workers:
            stack.callback(worker.kill)
            idle.put(worker)
        for _ in threads.map(compile_one, missing):
            advance()
    return sum(not marker_of(one, architecture).exists() for one in missing)


def work(architecture: str) -> None:
    for line in sys.stdin:
        with suppress(Exception):  # the compiler's stages share no narrower type
            compiled = compile_launch(launch_of(line), architecture)
            (marker := marker_of(line.rstrip("\n"), architecture)).parent.mkdir(parents=True, exist_ok=True)
            marker.touch()
            if triton.__version__.startswith("3.6.") and architecture.startswith(
                "sm_"
            ):  # which builds a launcher in C for each kernel
                triton.backends.nvidia.driver.CudaLauncher(compiled.src, compiled.metadata)
        print(DONE, end="", flush=True)


if __name__ == "__main__":
    work(sys.argv[1])
