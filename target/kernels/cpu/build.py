"""Compiles the C kernels into the user's cache, once per instruction set."""

import ctypes
import functools
import hashlib
import logging
import os
import platform
import shlex
import subprocess
from pathlib import Path

from target.errors import UserError
from target.files import atomic, cache_folder

log = logging.getLogger(__name__)

SOURCES = Path(__file__).parent
COMMON = "-O3 -std=gnu11 -shared -fPIC -pthread -ffp-contract=off -fno-math-errno -fno-strict-aliasing -Wno-psabi"
AVX2 = "-mavx2 -mfma -mf16c"
AVX512 = f"{AVX2} -mavx512f -mavx512bw -mavx512vl -mavx512dq"
# name: (the bit that probe.c sets, compiler flags), fastest first
INSTRUCTION_SETS = {
    "avx512_vnni": (8, f"{AVX512} -mavx512vnni -DISA_AVX512 -DISA_VNNI"),
    "avx512": (4, f"{AVX512} -DISA_AVX512"),
    "avx2_vnni": (2, f"{AVX2} -mavxvnni -DISA_AVX2 -DISA_VNNI"),
    "avx2": (1, f"{AVX2} -DISA_AVX2"),
    "neon": (16, "-march=armv8.2-a+dotprod -DISA_NEON"),
    "portable": (0, ""),
}


class BuildError(UserError):
    """The kernels cannot be compiled or loaded on this machine."""


def runnable() -> list[str]:
    """Returns the instruction sets that this CPU has, fastest first."""
    features = compile_library("probe.c", "").features()
    return [name for name, (bit, _) in INSTRUCTION_SETS.items() if features & bit == bit]


def load_library(instruction_set: str) -> ctypes.CDLL:
    return compile_library("program.c", INSTRUCTION_SETS[instruction_set][1])


@functools.cache
def compile_library(source: str, flags: str) -> ctypes.CDLL:
    compiler = os.environ.get("CC") or "cc"
    digest = hashlib.sha256(f"{compiler} {COMMON} {flags} {platform.system()} {platform.machine()}".encode())
    for file in sorted(SOURCES.glob("*.[ch]")):
        digest.update(file.read_bytes())
    path = cache_folder() / "kernels" / f"{Path(source).stem}-{digest.hexdigest()[:16]}.so"
    try:
        if not path.exists():
            if source != "probe.c":
                log.info("Compiling the CPU kernels (once)")
            with atomic(path) as partial:
                options = [*shlex.split(f"{compiler} {COMMON} {flags}"), "-o", str(partial)]
                subprocess.run([*options, str(SOURCES / source), "-lm"], check=True, capture_output=True, text=True)
        return ctypes.CDLL(str(path))
    except subprocess.CalledProcessError as error:
        reason = next((line for line in error.stderr.splitlines() if "error" in line), f"status {error.returncode}")
        raise BuildError(
            f"'{compiler}' could not compile the CPU kernels ({reason}). Set CC to gcc or clang."
        ) from error
    except OSError as error:
        raise BuildError(
            f"The CPU kernels could not be built ({error}). They need gcc or clang (CC) and a writable SPEC_CACHE."
        ) from error
