"""The names of devices and processors, which need no torch."""

import platform
import re
from pathlib import Path

from target.base.errors import UserError
from target.machine.limits import text_of

# The architectures that can be compiled for without a GPU, and the most shared memory that a program may take on each.
ARCHITECTURES = {"sm_80": 166_912, "sm_89": 101_376, "sm_90": 232_448, "sm_120": 101_376}
ARCHITECTURES |= {"gfx942": 65_536, "gfx1151": 65_536}
TRITON = "triton", "triton_unfused"  # the values of `kernels` that name a GPU's
NAMES = re.compile(r"auto|cpu|mps|cuda(:\d+(,\d+)*)?")


def check_device(device: str) -> None:
    if not NAMES.fullmatch(device):
        raise UserError(f"device={device} is not available. Choose from: auto, cpu, cuda, cuda:0, cuda:0,1, mps.")


def cpu_name() -> str:
    named = re.search(r"model name\s*: (.+)", text_of(Path("/proc/cpuinfo")))
    return named[1] if named else platform.processor() or platform.machine()
