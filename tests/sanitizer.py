"""Runs a process with the CPU kernels built under AddressSanitizer."""

import os
import subprocess

import torch

from target.kernels.cpu.ops import CpuKernels
from target.kernels.cpu.program import Program

ACTIVE = "libasan" in os.environ.get("LD_PRELOAD", "")
# With its checks inline, the unrolled kernels take minutes to compile.
COMPILER = "gcc -fsanitize=address --param asan-instrumentation-with-call-threshold=0"


def environment():
    lines = (["gcc", f"-print-file-name={name}.so"] for name in ("libasan", "libstdc++"))
    runtime = " ".join(subprocess.check_output(line, text=True).strip() for line in lines)
    return os.environ | {"CC": COMPILER, "LD_PRELOAD": runtime, "ASAN_OPTIONS": "detect_leaks=0"}


def allocate_apart():
    """The sanitizer guards only whole allocations from the heap, so nothing may be cut from a slab or mapped."""

    def pool(self, slots, heads, dim, dtype=None):
        return torch.zeros(heads, slots, dim, dtype=dtype or self.cache_dtype).transpose(0, 1)

    Program._cut = lambda self, size: torch.empty(max(size, 1), dtype=torch.uint8).numpy()[:size]
    CpuKernels._weight_memory = lambda self, size: torch.zeros(size, dtype=torch.uint8)
    CpuKernels.pool = pool
