"""What sample calls of the kernels are made from: their sizes, and random inputs that every back end shares."""

from collections.abc import Callable
from itertools import count
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from target.batch import PAGE_SIZE
from target.kernels.reference import Kernels


class Sizes(NamedTuple):
    """The model and batch dimensions that cases are built at."""

    rows: int
    hidden: int
    outputs: int
    width: int  # of an expert
    experts: int
    top_k: int
    heads: int
    latent: int
    rope: int
    context: int
    index_top_k: int
    vocab: int


SMALL = Sizes(3, 1024, 21, 19, 5, 2, 18, 40, 8, 150, 70, 1001)
REAL = Sizes(8, 6144, 16384, 2048, 256, 8, 64, 512, 64, 8192, 2048, 154880)
PREFILL = REAL._replace(rows=128)
LAST = 8  # positions at the end of a text, which the rows take in turn
FILTERS = (1, 0, 0.9), (0, 0, 1), (0.7, 20, 1)  # top-p, greedy and top-k


class Case(NamedTuple):
    """One call of a kernel operation, which any back end can run on the same inputs."""

    name: str  # the operation or weight type, then what tells its cases apart
    rows: int
    prepare: Callable[[Kernels], Callable[[], Any]]  # makes the inputs on that back end, and returns the call
    size: int = 0  # bytes that the call must read, where they are many
    rounds: bool = False


class Inputs:
    """Makes random inputs: the same for every back end, with the same first rows for any count of rows."""

    def __init__(self, ops: Kernels) -> None:
        self.ops, self.generators = ops, map(np.random.default_rng, count(1))

    def _normal(self, shape: tuple[int, ...]) -> Tensor:
        if self.ops.device.type == "meta":
            return torch.empty(shape, device="meta")
        return torch.from_numpy(next(self.generators).standard_normal(shape, np.float32))

    def floats(self, *shape: int) -> Tensor:
        return self.ops.put(self._normal(shape))

    def whole(self, *shape: int) -> Tensor:
        """Returns small whole numbers, whose products and sums are exact in any precision."""
        return self.ops.put(self._normal(shape).round().clamp(-2, 2))

    def cached(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        """Returns values that any KV cache type holds exactly, in `dtype` or else the back end's cache type."""
        values = (self._normal(shape) * 32).round() / 32
        return self.ops.put(values.to(dtype or self.ops.cache_dtype))

    def distinct(self, rows: int, count: int, among: int) -> Tensor:
        return self.ops.put(self._normal((rows, among)).argsort(stable=True)[:, :count].contiguous())

    def paged(self, rows: int, context: int) -> tuple[Tensor, Tensor, int]:
        """Returns a page table, the attention ranges of the text's last rows, and the pool's number of slots."""
        pages = -(-context // PAGE_SIZE)
        ranges = torch.tensor([[0, 0, *branch_to(context - row % LAST, row % 2)] for row in range(rows)])
        return self.distinct(1, pages, pages), self.ops.put(ranges), pages * PAGE_SIZE


def branch_to(reach: int, forks: int) -> tuple[int, int, int]:
    """Returns the stop, fork and path of a row whose place is before `reach`. If it `forks`, it skips three places."""
    return (reach - 3, reach - 6, 0b10101) if forks and reach > 6 else (reach, reach, 0)


def index_inputs(make: Inputs, s: Sizes) -> tuple[Any, ...]:
    pages, ranges, slots = make.paged(s.rows, s.context)
    q, weights = make.whole(s.rows, s.heads // 2, 2 * s.rope), make.whole(s.rows, s.heads // 2)
    return q, weights, make.whole(slots, 1, 2 * s.rope).to(make.ops.cache_dtype), pages, ranges, s.index_top_k


def sampling_inputs(make: Inputs, s: Sizes) -> tuple[Tensor, Tensor]:
    filters = torch.tensor(FILTERS).repeat(s.rows, 1)[: s.rows]
    return 3 * make.floats(s.rows, s.vocab), make.ops.put(filters)
