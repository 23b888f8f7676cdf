"""Reads parts of a file past the page cache, so that they take memory only where the reader puts them."""

import errno
import fcntl
import mmap
import os
import sys
import weakref
from pathlib import Path

import numpy as np

ALIGNMENT = 4096  # of a direct read's offset, length and buffer


def room_for(size: int) -> int:
    """Returns the bytes of buffer that a read of this size needs, wherever it starts."""
    return size + -size % ALIGNMENT + ALIGNMENT


def aligned(size: int) -> np.ndarray:
    """Returns bytes that start on a page. The system commits them as they are written."""
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    if sys.platform == "linux" and os.path.exists("/sys/kernel/mm/transparent_hugepage"):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, np.uint8)


class DirectFile:
    """An open file that several threads can read at once."""

    def __init__(self, path: Path) -> None:
        self.path, self.evicts = path, False
        try:
            self.descriptor = os.open(path, os.O_RDONLY | getattr(os, "O_DIRECT", 0))
        except OSError as error:
            if error.errno != errno.EINVAL:
                raise
            # This file system has no direct reads, so each read's pages are evicted after it.
            self.descriptor, self.evicts = os.open(path, os.O_RDONLY), True
        weakref.finalize(self, os.close, self.descriptor)
        if sys.platform == "darwin":
            fcntl.fcntl(self.descriptor, fcntl.F_NOCACHE, 1)

    def read(self, offset: int, size: int, buffer: np.ndarray) -> np.ndarray:
        """Reads into an aligned buffer of at least `room_for(size)` bytes, and returns the part that was asked for."""
        slack, done = offset % ALIGNMENT, 0
        start, stop = offset - slack, slack + size
        while done < stop:
            count = os.preadv(self.descriptor, [buffer[done : stop + -stop % ALIGNMENT].data], start + done)
            done += count
            if done < stop and (not count or done % ALIGNMENT):
                raise OSError(errno.EIO, "the file ends too soon")
        if self.evicts and sys.platform == "linux":
            os.posix_fadvise(self.descriptor, start, done, os.POSIX_FADV_DONTNEED)
        return buffer[slack:stop]
