"""The paged KV cache: for each layer, pools of slots in the kernels' cache type."""

from collections.abc import Iterable, Sequence
from functools import partial

import numpy as np
from torch import Tensor

from target.batch import PAGE_SIZE
from target.capture import captured
from target.kernels.reference import Kernels

Pools = list[tuple[int, int]]  # the heads and head size of each pool that a layer caches in


class Cache(list[list[Tensor]]):
    """The KV cache pools of each layer that this process holds."""

    number = 0  # identifies this cache to the other ranks, which each hold a share of it

    def __init__(self, layers: Iterable[list[Tensor]], back_ends: Sequence[Kernels] = ()) -> None:
        """`back_ends` has each layer's kernels."""
        super().__init__(layers)
        pools: dict[Kernels, list[Tensor]] = {}
        for layer, ops in enumerate(back_ends):
            pools.setdefault(ops, []).extend(self[layer])
        self.movers = [captured(ops, partial(move, ops, own)) for ops, own in pools.items()]

    def commit(self, moves: Sequence[Sequence[int]], room: int) -> None:
        """Moves the rows of trees' kept paths into place. `room` is at least their count, and is the step's shape."""
        table = np.zeros((1 + room, 2), np.int64)
        table[: 1 + len(moves)] = [(len(moves), 0), *moves]
        for mover in self.movers:
            mover(table)


def move(ops: Kernels, pools: list[Tensor], moves: Tensor) -> None:
    for pool in pools:
        ops.move(pool, moves)


def allocate(pools: Pools, pages: int, kernels: Kernels) -> list[Tensor]:
    """Returns one layer's pools, each [slots, heads, dim]."""
    made = [kernels.pool(pages * PAGE_SIZE, *pool) for pool in pools]
    return [pool.zero_() for pool in made] if kernels.claims else made
