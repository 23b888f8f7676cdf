"""Random inputs for checking kernels."""

import itertools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from target.kernels.ops import Kernels
from target.step.batch import PAGE_SIZE, RANGES, Visible

LAST = 8  # positions at the end of a text, which the rows of a timed call take in turn


class Inputs:
    """Makes random inputs: the same for every back end, with the same first rows for any `count` of rows.

    Rows attend to at most `context` positions. Unless `ragged`, they all lie at the end of one text, as in a round.
    If `coarse`, bfloat16 holds every float exactly.
    """

    def __init__(
        self, ops: Kernels, count: int = 0, context: int = 1 << 30, ragged: bool = True, coarse: bool = False
    ) -> None:
        self.ops, self.count, self.context, self.ragged, self.coarse = ops, count, context, ragged, coarse
        self.generators = map(np.random.default_rng, itertools.count(1))

    def normal(self, *shape: int) -> Tensor:
        return torch.from_numpy(next(self.generators).standard_normal(shape, np.float32))

    def order(self, *shape: int) -> Tensor:
        """Returns permutations along the last axis, on the host."""
        return self.normal(*shape).argsort(stable=True)

    def floats(self, *shape: int) -> Tensor:
        return self.ops.put(self.normal(*shape))

    def distinct(self, rows: int, count: int, among: int) -> Tensor:
        return self.ops.put(self.order(rows, among)[:, :count].contiguous())

    def blank(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        """Returns zeros [count, *shape], which stand for an argument in an example call."""
        return torch.zeros(self.count, *shape, dtype=dtype, device=self.ops.device)

    def blank_ids(self, *shape: int) -> Tensor:
        return self.blank(*shape, dtype=torch.int64)

    def blank_pool(self, heads: int, dim: int) -> Tensor:
        return self.blank(heads, dim, dtype=self.ops.cache_dtype)

    def blank_keys(self, context: int, selected: int = 0) -> Visible:
        selection = self.blank_ids(selected) if selected else None
        return Visible(self.blank_ids(-(-context // PAGE_SIZE)), self.blank_ids(RANGES), selection)

    def like(self, real: Tensor, values: Tensor) -> Tensor:
        """Returns the values with the strides and alignment of `real`. Where that broadcasts one row, they do too."""
        offset, strides = real.data_ptr() % 16 // real.itemsize, real.stride()
        size = offset + 1 + sum((length - 1) * stride for length, stride in zip(values.shape, strides, strict=True))
        memory = torch.zeros(size, dtype=real.dtype)
        own = values[tuple(slice(None if stride else 1) for stride in strides)]
        memory.as_strided(own.shape, strides, offset).copy_(own)
        return memory.to(self.ops.device).as_strided(values.shape, strides, offset)

    def varied(self, real: Any, spread: float = 1) -> Any:
        """Returns floats for each row. An argument that is not a tensor stays as it is."""
        if not isinstance(real, Tensor):
            return real
        if self.coarse or real.itemsize == 2:
            return self.cached(real, self.count, spread)
        return self.like(real, spread * self.normal(self.count, *real.shape[1:]))

    def cached(self, real: Tensor, rows: int, spread: float = 1) -> Tensor:
        """Returns values that any KV cache type holds exactly."""
        return self.like(real, (spread * self.normal(rows, *real.shape[1:])).bfloat16().half())

    def whole(self, real: Tensor, rows: int) -> Tensor:
        """Returns small whole numbers, whose products and sums are exact in any precision."""
        return self.like(real, self.normal(rows, *real.shape[1:]).round())

    def ids(self, real: Tensor, among: int, least: int = 0) -> Tensor:
        """Returns a number for each row. They are distinct if there are enough."""
        return self.like(real, least + self.order(among)[torch.arange(self.count) % among])

    def stops(self, most: int) -> Tensor:
        """Returns how many positions each row sees. Three ragged rows already have the most and the fewest."""
        if not self.ragged:
            return most - torch.arange(self.count) % LAST
        shares = [1, 0.77, 0, *(row * 0.618 % 1 for row in range(3, self.count))]
        return torch.tensor([1 + int((most - 1) * share) for share in shares[: self.count]])

    def paged(self, real: Visible, windows: bool = False, ratio: int = 1) -> tuple[Visible, int]:
        """Returns the keys of two texts, and their count of slots.

        Of three rows, two lie on a tree's branch, and the other may have a window. Even rows finish `ratio` tokens.
        """
        pages, ranges, selection = real
        used = min(pages.shape[1], -(-self.context // PAGE_SIZE))
        table, drawn = torch.zeros(2, pages.shape[1], dtype=torch.int64), []
        table[:, :used], slots = self.order(2, used), used * PAGE_SIZE
        for row, stop in enumerate(self.stops(slots).tolist()):
            straight = row % 3 == (1 if self.ragged else 0)
            forks = not straight and ranges.shape[1] > 3 and stop > 6
            stop -= 3 * forks
            stop = stop if row % 2 else max(stop // ratio, 1) * ratio
            branch = (stop - 3, 0b10101) if forks and stop + 3 <= slots else (stop, 0)
            place = (row % 2, stop // 3 if windows and straight and selection is None else 0) if self.ragged else (0, 0)
            drawn.append((*place, stop, *branch)[: ranges.shape[1]])
        ranges = self.like(ranges, torch.tensor(drawn))
        selection = None if selection is None else self.selection(selection, ranges[:, 2] // ratio, slots)
        return Visible(self.like(pages, table), ranges, selection), slots

    def selection(self, real: Tensor, stops: Tensor, most: int) -> Tensor:
        """Returns some of the positions before each row's stop, rising, and -1 padded."""
        stops, positions = stops.cpu()[:, None], torch.arange(max(most, real.shape[1]))
        noise = self.normal(self.count, len(positions)).masked_fill(positions >= stops, -torch.inf)
        chosen = noise.topk(real.shape[1]).indices.sort().values
        return self.like(real, chosen.where(chosen < stops, -1))
