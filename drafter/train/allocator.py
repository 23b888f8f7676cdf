"""Has the C library keep freed memory while a drafter trains on the CPU."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

# glibc's M_TRIM_THRESHOLD, M_MMAP_THRESHOLD and M_MMAP_MAX. The usual values are those that it settles on by itself.
KEEPING = {-1: 2**31 - 1, -4: 0}
USUAL = {-1: 64 << 20, -3: 32 << 20, -4: 65536}


@contextmanager
def keeping_memory() -> Iterator[None]:
    """glibc maps each large tensor afresh, and the page faults then take a quarter of a step."""
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    for option in KEEPING.items():
        libc.mallopt(*option)
    try:
        yield
    finally:
        for option in USUAL.items():
            libc.mallopt(*option)
        libc.malloc_trim(0)
