"""The paged KV cache: for each layer, pools of slots in the kernels' cache type.

A compressed model keeps most of a token's rows only while it is recent. Such pools have few pages, and a map says which
of them stands for each of the cache's. Rows lie by position there too, so a rejection only moves a length.
"""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from target.batch import GPU_CHUNK, PAGE_SIZE
from target.capture import captured
from target.kernels.reference import Kernels

Pools = list[tuple[int, int]]  # the heads and head size of each pool that a layer caches in
Change = tuple[int, int, int]  # a reach, a page of the cache, and the recent page that now stands for it


class Pool(NamedTuple):
    """A pool that need not have a row for each token. Recent rows come first, then a spare one, then pooled rows."""

    heads: int
    dim: int
    ratio: int = 1  # tokens for each lasting row, or 0 if none last
    reach: int = 0  # how many of a text's last tokens have a recent row
    exact: bool = False  # whether it is float32, whatever the cache's type


AnyPools = Sequence[tuple[int, int] | Pool]


class Recent(NamedTuple):
    """The recent rows of one reach, on one device."""

    map: Tensor  # [pages]
    rows: int


class RecentMaps:
    """`counts` has the recent pages for each reach. One more takes the writes to pages that have none."""

    def __init__(self, counts: Mapping[int, int], pages: int, back_ends: Iterable[Kernels]) -> None:
        """Until it is changed, the map goes round the pages. That serves one text, in chunks of up to GPU_CHUNK."""
        self.counts = dict(counts)
        self.on = {
            ops: {reach: Recent(ops.put(torch.arange(pages) % n), (n + 1) * PAGE_SIZE) for reach, n in counts.items()}
            for ops in back_ends
        }

    @staticmethod
    def for_one_text(reaches: Iterable[int], pages: int) -> dict[int, int]:
        return {reach: min(pages, (reach + GPU_CHUNK) // PAGE_SIZE + 2) for reach in reaches}

    def change(self, changes: Sequence[Change]) -> None:
        for reach in self.counts:
            if own := {page: place for at, page, place in changes if at == reach}:
                for ops, maps in self.on.items():
                    maps[reach].map[ops.put(torch.tensor([*own]))] = ops.put(torch.tensor([*own.values()]))


class Cache(list[list[Tensor]]):
    """The KV cache pools of each layer that this process holds."""

    number = 0  # identifies this cache to the other ranks, which each hold a share of it

    def __init__(
        self, layers: Iterable[list[Tensor]], back_ends: Sequence[Kernels] = (), recent: RecentMaps | None = None
    ) -> None:
        """`back_ends` has each layer's kernels."""
        super().__init__(layers)
        self.recent = recent or RecentMaps({}, 0, back_ends)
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


def allocate(pools: AnyPools, pages: int, kernels: Kernels, recent: RecentMaps | None = None) -> list[Tensor]:
    """Returns one layer's pools, each [slots, heads, dim]."""
    made = []
    for heads, dim, ratio, reach, exact in (Pool(*pool) for pool in pools):
        rows = (ratio > 1) + -(-pages * PAGE_SIZE // ratio) if ratio else 0
        rows += recent.on[kernels][reach].rows if recent and reach else 0
        made.append(kernels.pool(rows, heads, dim, torch.float32 if exact else None))
    return [pool.zero_() for pool in made] if kernels.claims else made
