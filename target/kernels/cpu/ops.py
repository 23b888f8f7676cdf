"""The kernel operations, as calls into the C library."""

import contextlib
import ctypes
import mmap
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from target.batch import PAGE_SIZE
from target.kernels.cpu.program import Program
from target.kernels.reference import Kernels, Matrix, Outputs

KINDS = {"float32": 0, "bfloat16": 1, "q8_0": 2}  # as in linear.c
TILE = 16
SLAB = 32 << 20


class CpuKernels(Kernels):
    """Outside `record` an operation runs at once; inside, it joins the program."""

    tuned = True

    def __init__(self, name: str, library: ctypes.CDLL, threads: int) -> None:
        self.name = name
        self.library = library
        self.library.tile_bytes.argtypes = [ctypes.c_int64] * 2
        self.library.tile_bytes.restype = ctypes.c_int64
        self.threads = threads
        self.program: Program | None = None
        self.slab = torch.empty(0, dtype=torch.uint8)

    def record(self, step: Callable[[], Outputs]) -> Callable[[], Outputs]:
        self.program = program = Program(self.library)
        try:
            outputs = step()
        finally:
            self.program = None

        def replay() -> Outputs:
            program.run(self.threads)
            return outputs

        return replay

    def _empty(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return self.program.empty(*shape, dtype=dtype) if self.program else torch.empty(shape, dtype=dtype)

    def _call(self, name: str, out: Tensor, *operands: Tensor | None, args: Sequence[float] = ()) -> Tensor:
        program = self.program or Program(self.library)
        program.add(name, (out, *operands), args)
        if not self.program:
            program.run(self.threads)
        return out

    def _weight_memory(self, size: int) -> Tensor:
        """Weights lie end to end on huge pages: a step streams through all of them."""
        if size > len(self.slab):
            memory = mmap.mmap(-1, max(size, SLAB), flags=mmap.MAP_PRIVATE)
            with contextlib.suppress(AttributeError, OSError):  # not every system has huge pages
                memory.madvise(mmap.MADV_HUGEPAGE)
            self.slab = torch.frombuffer(memory, dtype=torch.uint8)
        taken, self.slab = self.slab[:size], self.slab[-(-size // 64) * 64 :]
        return taken

    def pack(self, weight: Tensor, quant: str) -> Matrix:
        kind = self.kind_of(weight, quant)
        stack = weight.reshape(-1, *weight.shape[-2:])
        groups, outputs, inputs = stack.shape
        tiles, size = -(-outputs // TILE), self.library.tile_bytes(KINDS[kind], inputs)
        data = self._weight_memory(groups * tiles * size).view(groups, tiles, size)
        for group in range(groups):
            source = stack[group : group + 1].float().contiguous()
            self._call("pack", data[group : group + 1], source, args=[KINDS[kind]])
        return Matrix(data, kind, outputs)

    def linear(self, x: Tensor, matrix: Matrix, add: Tensor | None = None) -> Tensor:
        out = self._empty(len(x), matrix.outputs)
        add = None if add is None else add.expand_as(out)
        return self._call("linear", out, x, matrix.data, None, add, args=[KINDS[matrix.kind]])

    def grouped(self, x: Tensor, matrices: Matrix, ids: Tensor | None = None) -> Tensor:
        out = self._empty(len(x), x.shape[1] if ids is None else ids.shape[1], matrices.outputs)
        return self._call("linear", out, x, matrices.data, ids, args=[KINDS[matrices.kind]])

    def take(self, table: Tensor, ids: Tensor) -> Tensor:
        out = self._empty(len(ids), table.shape[1])
        return self._call("take", out, table, ids, args=[table.dtype == torch.bfloat16])

    def store(self, pool: Tensor, slots: Tensor, x: Tensor) -> None:
        self._call("store", x, pool, slots)

    def concat(self, parts: Sequence[Tensor]) -> Tensor:
        widths = [part.shape[-1] for part in parts]
        out = self._empty(*parts[0].shape[:-1], sum(widths))
        for place, part in zip(out.split(widths, -1), parts, strict=True):
            self._call("copy", place, part)
        return out

    def add(self, x: Tensor, y: Tensor) -> Tensor:
        return self._call("add", self._empty(*x.shape), x, y)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return self._call("rms_norm", self._empty(*x.shape), x, weight, args=[eps])

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        return self._call("layer_norm", self._empty(*x.shape), x, weight, bias, args=[eps])

    def angles(self, positions: Tensor, frequencies: Tensor, gain: float = 1.0) -> Tensor:
        out = self._empty(len(positions), 2, len(frequencies))
        return self._call("angles", out, positions, frequencies, args=[gain])

    def rope(self, x: Tensor, angles: Tensor, interleaved: bool) -> Tensor:
        return self._call("rope", self._empty(*x.shape), x, angles, args=[interleaved])

    def swiglu(self, x: Tensor) -> Tensor:
        gate, up = x.chunk(2, -1)
        return self._call("swiglu", self._empty(*gate.shape), gate, up)

    def blend(self, gate: Tensor, x: Tensor, other: Tensor | None = None) -> Tensor:
        return self._call("blend", self._empty(*x.shape), gate, x, other)

    def tanh(self, x: Tensor) -> Tensor:
        return self._call("tanh", self._empty(*x.shape), x)

    def route(self, logits: Tensor, bias: Tensor, top_k: int, scale: float, normalise: bool) -> tuple[Tensor, Tensor]:
        ids, weights = self._empty(len(logits), top_k, dtype=torch.int64), self._empty(len(logits), top_k)
        self._call("route", self._empty(*logits.shape), ids, weights, logits, bias, args=[scale, normalise])
        return ids, weights

    def mix(self, parts: Tensor, weights: Tensor, add: Tensor) -> Tensor:
        return self._call("mix", self._empty(*add.shape), parts, weights, add)

    def index(self, q: Tensor, weights: Tensor, keys: Tensor, pages: Tensor, reach: Tensor, top_k: int) -> Tensor:
        out = self._empty(len(q), top_k, dtype=torch.int64)
        return self._call("index", out, q, weights, keys, pages, reach, args=[PAGE_SIZE])

    def attention(
        self,
        q: Tensor,
        keys: Tensor,
        values: Tensor,
        pages: Tensor,
        reach: Tensor,
        scale: float,
        selection: Tensor | None = None,
    ) -> Tensor:
        out = self._empty(*q.shape[:2], values.shape[2])
        return self._call("attention", out, q, keys, values, pages, reach, selection, args=[PAGE_SIZE, scale])

    def sample(self, logits: Tensor, filters: Tensor, keys: Tensor, ids: Tensor | None = None) -> Tensor:
        return self._call("sample", self._empty(len(logits), dtype=torch.int64), logits, filters, keys, ids)

    def distribution(self, logits: Tensor, filters: Tensor) -> Tensor:
        return self._call("distribution", self._empty(*logits.shape), logits, filters)
