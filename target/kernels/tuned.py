"""What the C and Triton back ends do alike."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor

from target.kernels.matrix import Matrix, Part
from target.kernels.ops import Kernels


class TunedKernels(Kernels, ABC):
    """Its kernels write into tensors that it allocates."""

    tuned = True

    def _empty(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """Returns memory for one result."""
        return self.empty(*shape, dtype=dtype)

    @abstractmethod
    def _each(self, op: str, out: Tensor, *operands: Tensor | None, factor: float | None = None) -> Tensor: ...

    @abstractmethod
    def multiply(
        self, out: Tensor, x: Tensor, part: Part, ids: Tensor | None, first: int | None, add: Tensor | None
    ) -> None: ...

    def _multiply(
        self, out: Tensor, x: Tensor, matrix: Matrix, ids: Tensor | None, first: int | None, add: Tensor | None
    ) -> Tensor:
        start = 0
        for part in matrix:
            columns = slice(start, start := start + part.outputs)
            self.multiply(out[..., columns], x, part, ids, first, None if add is None else add[..., columns])
        return out

    def linear(self, x: Tensor, matrix: Matrix, add: Tensor | None = None) -> Tensor:
        out = self._empty(len(x), sum(part.outputs for part in matrix))
        return self._multiply(out, x, matrix, None, None, None if add is None else add.expand_as(out))

    def grouped(self, x: Tensor, matrices: Matrix, ids: Tensor | None = None, first: int | None = None) -> Tensor:
        out = self._empty(len(x), x.shape[1] if ids is None else ids.shape[1], sum(part.outputs for part in matrices))
        return self._multiply(out, x, matrices, ids, first, None)

    def copy(self, out: Tensor, x: Tensor) -> Tensor:
        return self._each("copy", out, x)

    def concat(self, parts: Sequence[Tensor]) -> Tensor:
        widths = [part.shape[-1] for part in parts]
        out = self._empty(*parts[0].shape[:-1], sum(widths))
        for place, part in zip(out.split(widths, -1), parts, strict=True):
            self._each("copy", place, part)
        return out

    def add(self, x: Tensor, y: Tensor) -> Tensor:
        return self._each("add", self._empty(*x.shape), x, y)

    def scale(self, x: Tensor, factor: float) -> Tensor:
        return self._each("scale", self._empty(*x.shape), x, factor=float(factor))

    def swiglu(self, x: Tensor, limit: float = 0) -> Tensor:
        gate, up = x.chunk(2, -1)
        return self._each("swiglu", self._empty(*gate.shape), gate, up, factor=float(limit) or None)

    def blend(self, gate: Tensor, x: Tensor, other: Tensor | None = None) -> Tensor:
        return self._each("blend", self._empty(*x.shape), gate, x, other)

    def gate(self, function: str, gate: Tensor, x: Tensor) -> Tensor:
        return self._each(f"{function}_gate", self._empty(*x.shape), gate, x)

    def tanh(self, x: Tensor, cap: float = 1.0) -> Tensor:
        return self._each("tanh", self._empty(*x.shape), x, factor=float(cap))
