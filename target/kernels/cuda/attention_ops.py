"""Launches the kernels that read the KV cache."""

from math import prod

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from target.kernels.cuda import attention, indexer
from target.kernels.cuda.arguments import strided
from target.kernels.cuda.keys import slide
from target.kernels.cuda.product_ops import Products
from target.kernels.cuda.tiles import attention_name
from target.step.batch import PAGE_SIZE, UNPOOLED, Pooling, Visible

SPAN = 64  # keys at a time
HAND = 256  # positions that a split is dealt at a time. Selected keys are fewer, and are dealt a span at a time.
COLUMNS = 128  # of a key or a value at a time

Keys = tuple[Tensor | None, Tensor, Tensor | None]  # as `Visible`. With no pages, the selection holds slots.
Chosen = tuple[Tensor | None, int, Tensor | None, int]  # ranges and any selection, each with its stride


class Attention(Products):
    """Adds attention of every kind, and the indexer."""

    def ranks(
        self, q: Tensor, weights: Tensor, keys: Tensor, seen: Visible, top_k: int, pooling: Pooling = UNPOOLED
    ) -> Tensor:
        """Returns the indexer's score of every position, as `indexer.score` writes it."""
        (count, heads, dim), (pages, ranges, _) = q.shape, seen
        ranks = self.empty(count, room := pages.shape[1] * PAGE_SIZE // pooling.ratio, dtype=torch.int32)
        if room > top_k:
            tensors = *strided(q), weights, *strided(keys)[:2], pages, pages.shape[1], *strided(ranges)[:2]
            sizes = self.precision("f16"), max(16, next_power_of_2(heads)), max(16, next_power_of_2(dim)), SPAN
            grid = cdiv(room, SPAN), count
            options = {"TREES": ranges.shape[1] > 3, "RATIO": pooling.ratio, "num_warps": 8, "maxnreg": 128}
            self.launch(indexer.score, grid, ranks, *tensors, heads, dim, top_k, *pooling[1:], *sizes, **options)
        return ranks

    def index(
        self, q: Tensor, weights: Tensor, keys: Tensor, seen: Visible, top_k: int, pooling: Pooling = UNPOOLED
    ) -> Tensor:
        ranks = self.ranks(q, weights, keys, seen, top_k, pooling)
        (count, room), out = ranks.shape, self.empty(len(q), top_k, dtype=torch.int64)
        arguments = ranks, room, *strided(seen.ranges)[:2], top_k, 2 * self.tiles.block, pooling.ratio
        self.launch(indexer.select, (count,), out, *arguments, num_warps=16, maxnreg=128)
        return out

    def extend(self, selection: Tensor, positions: Tensor) -> Tensor:
        (count, width), block = selection.shape, self.tiles.block
        out = self.empty(count, width + 1, dtype=torch.int64)
        self.launch(
            indexer.extend, (count, cdiv(width + 1, block)), out, selection, *strided(positions)[:2], width, block
        )
        return out

    def slide(self, seen: Visible, recent: Tensor, window: int) -> Visible:
        ranges = self.empty(*seen.ranges.shape, dtype=torch.int64)
        self.launch(slide, (len(ranges),), ranges, *strided(seen.ranges)[:2], window, ranges.shape[1], num_warps=1)
        pages = self._each(
            "take", self.empty(seen.pages.numel(), 1, dtype=torch.int64), recent[:, None], seen.pages.flatten()
        )
        return Visible(pages.view(seen.pages.shape), ranges)

    def unpool(self, selection: Tensor, ranges: Tensor, ratio: int) -> tuple[Tensor, Tensor]:
        (count, pools), columns = selection.shape, ranges.shape[1]
        out, counts = (self.empty(count, n, dtype=torch.int64) for n in ((pools + 1) * ratio - 1, columns))
        arguments = selection, *strided(ranges)[:2], pools, columns, ratio, 256
        self.launch(indexer.unpool, (count, cdiv(out.shape[1], 256)), out, counts, *arguments)
        return out, counts

    def attention(self, q: Tensor, keys: Tensor, values: Tensor, seen: Visible, scale: float) -> Tensor:
        return self._attention(q, keys, values, seen, scale, None)

    def attend(self, q: Tensor, pool: Tensor, lists: Tensor, ranges: Tensor, sinks: Tensor, scale: float) -> Tensor:
        return self._attention(q, pool, pool, (None, ranges, lists), scale, sinks)

    def _attention(
        self, q: Tensor, keys: Tensor, values: Tensor, seen: Keys, scale: float, sinks: Tensor | None
    ) -> Tensor:
        (count, heads, dim), (_, kv, value), (pages, ranges, selection) = q.shape, values.shape, seen
        tiles, group = self.tiles_for(attention_name(heads, kv, dim)), heads // kv
        piece, columns = (max(16, min(COLUMNS, next_power_of_2(size))) for size in (dim, value))
        members = 16 if not self.has_cores() else tiles.members if dim <= 2 * COLUMNS else tiles.latent_members
        piece, warps = (piece // 2, 8) if dim > COLUMNS else (piece, 4)  # or the registers would not hold it all
        members = max(16, min(members, next_power_of_2(group))) if pages is None else members
        rows, hand = 1 if pages is None else max(1, members // group), HAND if selection is None else SPAN
        grid = cdiv(count, rows), cdiv(value, columns), kv * cdiv(rows * group, members)
        apart = 1 if prod(grid) >= tiles.filling else tiles.splits
        crew, out = min(tiles.splits, min(rows, count) * apart), self.empty(count, heads, value)
        parts, totals = (out if apart == 1 else self.empty(count, heads, apart, size) for size in (value, 2))
        chosen = *strided(ranges)[:2], selection, 0 if selection is None else selection.shape[1]
        self.launch(
            attention.attend,
            (grid[0] * crew, *grid[1:]),
            *(parts, totals, sinks, *strided(q), *strided(keys), *strided(values), *strided(pages)[:2], *chosen),
            *(float(scale), count, crew, apart, dim, heads, group, dim, value, self.precision()),
            *(tiles.splits, hand, tiles.keys, piece, columns, members, rows),
            **dict(TREES=ranges.shape[1] > 3, num_warps=warps, num_stages=1, enable_fp_fusion=False),
            **({"maxnreg": 255} if dim > COLUMNS else {}),  # left to itself, the assembler spills at 128
        )
        if apart > 1:
            self.merge(out, parts, totals, sinks, chosen, hand, means=False)
        return out

    def merge(
        self, out: Tensor, parts: Tensor, totals: Tensor, sinks: Tensor | None, chosen: Chosen, hand: int, means: bool
    ) -> None:
        (count, heads, value), together = out.shape, self.tiles.heads
        block = min(next_power_of_2(value), 4 * COLUMNS)
        grid, sizes = (
            (cdiv(count * heads, together), cdiv(value, block)),
            (heads, value, parts.shape[2], hand, together, block),
        )
        self.launch(
            attention.merge,
            grid,
            out,
            parts,
            totals,
            sinks,
            *chosen,
            count * heads,
            *sizes,
            means,
            enable_fp_fusion=False,
        )
