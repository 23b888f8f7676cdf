"""A tensor in a file, in the type that it is stored in. Nothing is mapped or read until its bytes are asked for."""

import math
import mmap
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from target.checkpoint.direct import DirectFile
from target.checkpoint.kinds import DTYPES, dequantize, row_bytes

PIECE = 1 << 22  # values that are expanded at a time


class Identity(NamedTuple):
    """What tells a file from any other, and from itself after a write. No program can set `changed` back."""

    inode: int
    size: int
    modified: int
    changed: int

    @classmethod
    def of(cls, file: Path | int) -> "Identity":
        status = os.stat(file)
        return cls(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


class File:
    """A checkpoint file that is memory-mapped on first use."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @cached_property
    def memory(self) -> mmap.mmap:
        """The file's mapping. It is read-only, so that the system sets no memory aside and can drop pages at will."""
        with self.path.open("rb") as file:
            self._identity = Identity.of(file.fileno())
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)

    @property
    def identity(self) -> Identity:
        """That of the file when it was mapped, which the path may no longer name."""
        _ = self.memory
        return self._identity

    @property
    def unchanged(self) -> bool:
        return self.path.exists() and Identity.of(self.path) == self.identity

    @cached_property
    def direct(self) -> DirectFile:
        return DirectFile(self.path)


@dataclass(frozen=True, slots=True, eq=False, weakref_slot=True)
class Weight:
    """The place, stored type and shape of a tensor, in a file or in an array of bytes."""

    source: File | np.ndarray
    offset: int
    kind: str
    shape: tuple[int, ...]
    scales: "Weight | None" = None  # FP8's multipliers, one for each tile
    tile: tuple[int, int] = (0, 0)

    @classmethod
    def of(cls, tensor: "Tensor | Weight") -> "Weight":
        if isinstance(tensor, Weight):
            return tensor
        data = tensor.detach().contiguous().view(-1).view(torch.uint8).numpy()
        return cls(data, 0, kind_of(tensor), tuple(tensor.shape))

    @property
    def fields(self) -> "tuple[File | np.ndarray, int, str, tuple[int, ...], Weight | None, tuple[int, int]]":
        return self.source, self.offset, self.kind, self.shape, self.scales, self.tile

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def row_bytes(self) -> int:
        return row_bytes(self.kind, self.shape[-1] if self.shape else 1)

    @property
    def size(self) -> int:
        return self.rows * self.row_bytes

    @property
    def bytes(self) -> np.ndarray:
        """The stored bytes as [rows, row bytes], not copied."""
        memory = self.source.memory if isinstance(self.source, File) else self.source.data
        return np.frombuffer(memory, np.uint8, self.size, self.offset).reshape(self.rows, self.row_bytes)

    def unbind(self) -> list["Weight"]:
        """Splits a stack into its matrices, without copying."""
        size = self.size // self.shape[0]
        return [Weight(self.source, self.offset + n * size, self.kind, self.shape[1:]) for n in range(self.shape[0])]

    def gather(self, ids: np.ndarray) -> "Weight":
        """Returns these rows as a weight. They stay packed, unless they share scales with other rows, as in FP8."""
        if self.scales:
            return Weight.of(self.read_rows(ids))
        return replace(self, source=self.bytes[ids].reshape(-1), offset=0, shape=(len(ids), self.shape[-1]))

    def read_rows(self, ids: np.ndarray) -> Tensor:
        """Returns a copy of these rows. Quantized and FP8 values become float32."""
        data = self.bytes[ids]
        if self.kind not in DTYPES:
            return torch.from_numpy(dequantize(data, self.kind))
        rows = torch.from_numpy(data).view(DTYPES[self.kind])
        if not self.scales:
            return rows
        scales = self.scales.read_rows(ids // self.tile[0]).float()
        return rows.float() * scales.repeat_interleave(self.tile[1], 1)[:, : self.shape[-1]]

    def piece_rows(self) -> list[np.ndarray]:
        """Returns the ids of all rows, in pieces that are small enough to dequantize at once."""
        step = max(1, PIECE // self.shape[-1])
        return [np.arange(first, min(first + step, self.rows)) for first in range(0, self.rows, step)]

    def pieces(self) -> Iterator[Tensor]:
        return map(self.read_rows, self.piece_rows())

    def read(self) -> Tensor:
        tensor = self.read_rows(np.arange(self.rows)).view(self.shape)
        self.release()
        return tensor

    def page_in(self) -> None:
        self._advise(mmap.MADV_WILLNEED)
        self.bytes.reshape(-1)[:: mmap.PAGESIZE].sum()

    def release(self) -> None:
        """Gives back the mapped pages, after a copy has been made. They come again if they are read."""
        self._advise(mmap.MADV_DONTNEED)

    def _advise(self, advice: int) -> None:
        if isinstance(self.source, File) and self.size:
            slack = self.offset % mmap.PAGESIZE
            self.source.memory.madvise(advice, self.offset - slack, self.size + slack)


@dataclass(frozen=True, eq=False)
class DerivedWeight(Weight):
    """A vector that its file keeps in another form than the one that models know."""

    function: Callable[[Tensor], Tensor] = torch.clone

    def read_rows(self, ids: np.ndarray) -> Tensor:
        return self.function(super().read_rows(ids).float())


def kind_of(weight: Weight | Tensor) -> str:
    return (
        weight.kind if isinstance(weight, Weight) else next(k for k, dtype in DTYPES.items() if dtype == weight.dtype)
    )


def read(weight: Weight | Tensor) -> Tensor:
    return weight.read() if isinstance(weight, Weight) else weight
