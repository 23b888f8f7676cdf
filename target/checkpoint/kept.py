"""Keeps the matrices that a load has packed in the user's cache, so that the next start only maps them.

A file holds one model's matrices end to end, then an index in JSON, and then that index's length. The index gives each
matrix's place and checksum under a key, which says all that its bytes depend on. Whatever is absent, outdated or
damaged is packed again, so a run never needs the file.
"""

import contextlib
import json
import logging
import mmap
import os
import shutil
import time
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from target.base.errors import UserError, check_range
from target.base.files import atomic, cache_folder, locked
from target.machine.limits import mapped_on_huge_pages
from target.machine.placement import GIB, amount

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
LIMIT, USUAL_GIB = "SPEC_KEEP_GIB", 8  # the variable that bounds the folder, and its default
DISK_SHARE = 0.2  # the most that the folder takes of the space that would be free without it
LEAST_BYTES = 64 << 20  # less is packed in no time
IDLE_SECONDS = 24 * 3600  # only a file unused for so long gives way, or large models would be written in turn for ever
HUGE_SHARE = 0.9  # of a file, whose end lies on small pages anyway
PAGE, HUGE_PAGE, LENGTH_BYTES = 4096, 2 << 20, 8


def folder() -> Path:
    return cache_folder() / f"weights-v{FORMAT_VERSION}"


def limit() -> int:
    """Returns the most bytes that the user allows the folder."""
    try:
        gib = float(given := os.environ.get(LIMIT) or USUAL_GIB)
    except ValueError as error:
        raise UserError(f"{LIMIT}={given} is not a number. Give a size in GiB, or 0 to keep no weights.") from error
    check_range(LIMIT, gib, 0, 1e9)
    return int(gib * GIB)


def checksum(key: str, matrix: np.ndarray) -> int:
    """Returns a CRC of the sum of each page. It runs at the memory's speed, which no hash of the bytes would."""
    words = matrix.reshape(-1).view(np.uint64)
    sums = np.add.reduceat(words, np.arange(0, len(words), PAGE // words.itemsize))
    return zlib.crc32(sums.data, zlib.crc32(repr((key, matrix.shape)).encode()))


class KeptFile:
    """The matrices that an earlier load has left."""

    damaged = False
    in_place: bool | None = None

    def __init__(self, path: Path, allocate: Callable[[int], Tensor]) -> None:
        """`allocate` gives memory on huge pages, which takes the matrices where the file's own pages are small."""
        self.path, self.allocate = path, allocate
        self.index: dict[str, tuple[int, list[int], int]] = {}
        with contextlib.suppress(OSError, ValueError, TypeError, RecursionError), path.open("rb") as file:
            self.memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)  # torch takes no read-only memory
            if (length := int.from_bytes(self.memory[-LENGTH_BYTES:], "little")) < len(self.memory):
                self.index = dict(json.loads(self.memory[-LENGTH_BYTES - length : -LENGTH_BYTES]))

    def take(self, key: str) -> Tensor | None:
        """Returns a matrix's bytes, if the file holds them undamaged."""
        if key not in self.index:
            return None
        if self.in_place is None:
            self.in_place = self._page_in()
        try:
            offset, shape, expected = self.index[key]
            matrix: np.ndarray = np.ndarray(shape, np.uint8, self.memory, offset)
            if checksum(key, matrix) != expected:
                raise ValueError
        except (ValueError, TypeError, OverflowError):
            log.warning("%s is damaged, so those weights are being packed again.", self.path)
            self.index, self.damaged = {}, True
            return None
        if self.in_place:
            return torch.from_numpy(matrix)
        copy = self.allocate(matrix.size).view(shape).copy_(torch.from_numpy(matrix))
        self.memory.madvise(mmap.MADV_DONTNEED, offset - offset % mmap.PAGESIZE, matrix.size)
        return copy

    def _page_in(self) -> bool:
        """Notes that the file is in use. Returns whether it lies on huge pages, as a step streams through all of it."""
        with contextlib.suppress(OSError):
            os.utime(self.path)
        with contextlib.suppress(AttributeError, OSError):  # not every system has huge pages
            self.memory.madvise(mmap.MADV_HUGEPAGE)
        before = mapped_on_huge_pages()
        np.frombuffer(self.memory, np.uint8)[:: mmap.PAGESIZE].sum()
        return mapped_on_huge_pages() - before >= HUGE_SHARE * len(self.memory)


def make_room(path: Path, size: int) -> bool:
    """Deletes the file and, if they must go, those that were used longest ago. Returns whether `size` bytes now fit."""
    path.unlink(missing_ok=True)
    files = {file: file.stat() for file in path.parent.iterdir()}
    held = sum(status.st_size for status in files.values())
    excess = held + size - min(limit(), DISK_SHARE * (shutil.disk_usage(path.parent).free + held))
    idle = [file for file in files if time.time() - files[file].st_mtime > IDLE_SECONDS]
    if excess > sum(files[file].st_size for file in idle):
        return False
    for file in sorted(idle, key=lambda file: files[file].st_mtime):
        if excess > 0:
            file.unlink()
            excess -= files[file].st_size
    return True


def keep(path: Path, matrices: Mapping[str, Tensor]) -> None:
    """Writes the file anew, if there is room and no other process is writing. A failure only leaves it absent."""
    size = sum(matrix.nbytes + PAGE for matrix in matrices.values())
    if size > limit():
        return
    with contextlib.suppress(OSError, UserError), locked(path.parent, wait=False):
        if not make_room(path, size):
            return
        log.info(
            "Keeping %s of packed weights in %s, for faster starts. %s=0 keeps none.", amount(size), folder(), LIMIT
        )
        with atomic(path) as partial:
            partial.touch(0o600)  # as the model's own files may be private
            write(partial, matrices)


def write(path: Path, matrices: Mapping[str, Tensor]) -> None:
    """Writes whole huge pages at a time, as the system caches a file in pieces no larger than its writes."""
    index, pending = {}, bytearray()
    with path.open("wb") as file:
        for key, matrix in matrices.items():
            index[key] = file.tell() + len(pending), matrix.shape, checksum(key, matrix.numpy())
            for piece in matrix.view(-1).split(HUGE_PAGE):
                pending += piece.numpy().data
                if len(pending) >= HUGE_PAGE:
                    del pending[: file.write(memoryview(pending)[:HUGE_PAGE])]
            pending += bytes(-len(pending) % PAGE)
        listed = json.dumps(index).encode()
        file.write(pending + listed + len(listed).to_bytes(LENGTH_BYTES, "little"))
