"""A recorded list of native calls, and the memory that they work in."""

import ctypes
import math
import struct
import weakref
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

VIEWS, ARGS = 7, 3
OP = struct.Struct(f"{1 + 6 * VIEWS}q{ARGS}d")  # `Op` in core.h
ALIGNMENT = 64


def describe(tensor: Tensor | None) -> tuple[int, ...]:
    """A tensor of one to three axes as core.h's `View`."""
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
    """Operations run in the order recorded, so a buffer is free for reuse as soon as Python drops its last view."""

    def __init__(self, library: ctypes.CDLL) -> None:
        self.library = library
        self.code = b""
        self.ops: list[bytes] = []
        self.free: dict[int, list[np.ndarray]] = defaultdict(list)
        self.buffers: dict[int, np.ndarray] = {}  # by address
        self.operands: list[Tensor] = []  # memory from elsewhere, which must outlive the program

    def empty(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        if self.free[size]:
            buffer = self.free[size].pop()
        else:
            memory = np.empty(size + ALIGNMENT, np.uint8)
            buffer = memory[-memory.ctypes.data % ALIGNMENT :][:size]
            self.buffers[buffer.ctypes.data] = buffer
        lease = buffer[:]
        weakref.finalize(lease, self.free[size].append, buffer)
        return torch.from_numpy(lease).view(dtype).view(shape)

    def add(self, name: str, tensors: Sequence[Tensor | None], args: Sequence[float]) -> None:
        address = ctypes.c_void_p.from_buffer(getattr(self.library, f"op_{name}")).value
        views = [field for tensor in (*tensors, *[None] * (VIEWS - len(tensors))) for field in describe(tensor)]
        self.ops.append(OP.pack(address, *views, *args, *[0] * (ARGS - len(args))))
        self.operands += [t for t in tensors if t is not None and t.untyped_storage().data_ptr() not in self.buffers]

    def run(self, threads: int) -> None:
        self.code = self.code or b"".join(self.ops)
        if self.library.run(self.code, ctypes.c_int64(len(self.ops)), threads):
            raise MemoryError("The CPU kernels ran out of working memory.")
