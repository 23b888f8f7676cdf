"""Compiles the C kernels into the user's cache, once per instruction set."""

import ctypes
import functools
import hashlib
import logging
import os
import platform
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

from target.base.errors import UserError
from target.base.files import cache_folder, write_bytes

log = logging.getLogger(__name__)

SOURCES = Path(__file__).parent
COMMON = "-O3 -std=gnu11 -shared -fPIC -pthread -ffp-contract=off -fno-math-errno -fno-strict-aliasing -Wno-psabi"
ELSEWHERE = "Set SPEC_CACHE to a folder that can be written, and from which programs may run."
AVX2 = "-mavx2 -mfma -mf16c -mprfchw"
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
def compile_library(source: str, flags: str, sources: Path = SOURCES) -> ctypes.CDLL:
    """Loads a library from the cache, and builds it if it is absent or damaged.

    A file's name ends in the hash of its bytes, as loading one that is cut short would crash the process.
    """
    compiler, folder = os.environ.get("CC") or "cc", cache_folder() / "kernels"
    recipe = f"{compiler} {COMMON} {flags} {platform.system()} {platform.machine()} {platform.libc_ver()}".encode()
    stem = f"{Path(source).stem}-{hash_of(recipe + b''.join(map(Path.read_bytes, sorted(sources.glob('*.[ch]*')))))}"

    def path_for(library: bytes) -> Path:
        return folder / f"{stem}-{hash_of(library)}.so"

    try:
        cached = list(folder.glob(f"{stem}-*.so"))
        if not (path := next((file for file in cached if file == path_for(file.read_bytes())), None)):
            if cached:
                log.warning("%s is damaged, so it is being compiled again.", cached[0])
            elif source == "program.c":
                log.info("Compiling the CPU kernels, which is needed only once.")
            library = build(compiler, sources / source, flags)
            write_bytes(path := path_for(library), library)
    except OSError as error:
        raise BuildError(f"The CPU kernels cannot be kept in {folder}: {error.strerror}. {ELSEWHERE}") from error
    try:
        return ctypes.CDLL(str(path))
    except OSError as error:
        if sys.platform == "linux" and os.statvfs(folder).f_flag & os.ST_NOEXEC:
            raise BuildError(f"{folder} is on a noexec mount, from which no library can load. {ELSEWHERE}") from error
        raise BuildError(f"The CPU kernels were compiled, but cannot be loaded ({error}). {ELSEWHERE}") from error


def hash_of(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def build(compiler: str, source: Path, flags: str) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder, "library.so")
        try:
            line = [*shlex.split(f"{compiler} {COMMON} {flags}"), "-o", str(out), str(source), "-lm"]
            subprocess.run(line, check=True, capture_output=True, text=True)
            return out.read_bytes()
        except subprocess.CalledProcessError as error:
            reason = next((line for line in error.stderr.splitlines() if "error" in line), f"status {error.returncode}")
            remedy = f"Free some space in {out.parents[1]}" if "No space" in error.stderr else "Set CC to gcc or clang"
            raise BuildError(f"'{compiler}' could not compile the CPU kernels ({reason}). {remedy}.") from error
        except OSError as error:
            raise BuildError(f"The CPU kernels could not be built ({error}). They need gcc or clang (CC).") from error
