"""A recorded list of native calls, and the memory that they work in."""

import ctypes
import math
import struct
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import cast

import numpy as np
import torch
from torch import Tensor

VIEWS, ARGS = 8, 5
OP = struct.Struct(f"{1 + 6 * VIEWS}q{ARGS}d")  # `Op` in core.h
ALIGNMENT, SLAB = 64, 32 << 20

Steps = list[bytearray | Callable[[], object]]  # native calls, and any Python between them


def describe(tensor: Tensor | None) -> tuple[int, ...]:
    """Returns the fields of core.h's `View` for a tensor of one to three axes."""
    if tensor is None:
        return (0,) * 6
    shape, stride, size = tensor.shape, tensor.stride(), tensor.element_size()
    if len(shape) == 1:
        return tensor.data_ptr(), shape[0], 1, 1, stride[0] * size, 0
    assert stride[-1] == 1 or shape[-1] == 1, "the last axis must be contiguous"
    if len(shape) == 2:
        return tensor.data_ptr(), shape[0], 1, shape[1], stride[0] * size, 0
    return tensor.data_ptr(), *shape, stride[0] * size, stride[1] * size


class Program:
    """Operations run in the order recorded, so a buffer is free for reuse as soon as Python drops its last view.

    Buffers are cut from `slabs`. Programs that never need each other's values can have the same ones.
    """

    def __init__(self, library: ctypes.CDLL, slabs: list[np.ndarray] | None = None) -> None:
        self.library, self.slabs = library, [] if slabs is None else slabs
        self.taken: dict[int, int] = defaultdict(int)  # bytes in use, by slab
        self.steps: Steps = [bytearray()]
        self.free: dict[int, list[np.ndarray]] = defaultdict(list)
        self.buffers: dict[int, np.ndarray] = {}  # by address
        self.operands: list[object] = []  # memory from elsewhere, which must outlive the program

    @property
    def size(self) -> int:
        return sum(map(len, self.buffers.values()))

    def empty(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        if self.free[size]:
            buffer = self.free[size].pop()
        else:
            buffer = self._cut(size)
            self.buffers[buffer.ctypes.data] = buffer
        lease = buffer[:]
        weakref.finalize(lease, self.free[size].append, buffer)
        return torch.from_numpy(lease).view(dtype).view(shape)

    def _cut(self, size: int) -> np.ndarray:
        room = size + ALIGNMENT - size % ALIGNMENT
        n = next((n for n, slab in enumerate(self.slabs) if self.taken[n] + room <= len(slab)), len(self.slabs))
        if n == len(self.slabs):  # the system commits only what is written
            memory = np.empty(max(SLAB, 1 << room.bit_length()), np.uint8)
            self.slabs.append(memory[-memory.ctypes.data % ALIGNMENT :])
        self.taken[n] += room
        return self.slabs[n][self.taken[n] - room :][:size]

    def add(self, name: str, tensors: Sequence[Tensor | None], args: Sequence[float]) -> None:
        address = ctypes.c_void_p.from_buffer(getattr(self.library, f"op_{name}")).value
        views = [field for tensor in (*tensors, *[None] * (VIEWS - len(tensors))) for field in describe(tensor)]
        cast(bytearray, self.steps[-1]).extend(OP.pack(address, *views, *args, *[0] * (ARGS - len(args))))
        self.operands += [t for t in tensors if t is not None and t.untyped_storage().data_ptr() not in self.buffers]

    def add_python(self, function: Callable[..., object], tensors: Sequence[Tensor | None]) -> None:
        self.steps += [partial(function, *map(self._unleased, tensors)), bytearray()]

    def _unleased(self, tensor: Tensor | None) -> Tensor | None:
        """Returns the same view in a form that does not keep its buffer from reuse."""
        if tensor is None or (buffer := self.buffers.get(tensor.untyped_storage().data_ptr())) is None:
            return tensor
        whole = torch.from_numpy(buffer).view(tensor.dtype)
        return whole.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    def cut(self) -> Steps:
        """Removes and returns the steps that were added since the last cut."""
        steps, self.steps = self.steps, [bytearray()]
        return steps

    def run(self, steps: Steps, threads: int) -> None:
        for step in steps:
            if not isinstance(step, bytearray):
                step()
                continue
            code = (ctypes.c_char * len(step)).from_buffer(step)
            if self.library.run(code, ctypes.c_int64(len(step) // OP.size), threads):
                raise MemoryError("The CPU kernels ran out of working memory.")
