"""Launches the kernels that read the KV cache."""

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from target.kernels.cuda import attention, deepseek
from target.kernels.cuda.arguments import strided
from target.kernels.cuda.product_ops import Products
from target.kernels.reference.deepseek import most_visible
from target.step.batch import PAGE_SIZE, UNPOOLED, Pooling, Visible

ATTENTION_ROWS = 32  # rows at a time, which bounds the splits' working memory
SPAN = 64  # keys at a time

Keys = tuple[Tensor | None, Tensor, Tensor | None]  # as `Visible`. With no pages, the selection holds slots.


class Attention(Products):
    """Adds attention of every kind, and the indexer."""

    def ranks(
        self, q: Tensor, weights: Tensor, keys: Tensor, seen: Visible, top_k: int, pooling: Pooling = UNPOOLED
    ) -> Tensor:
        """Returns the indexer's score of every position, as `attention.score` writes it."""
        (count, heads, dim), (pages, ranges, _) = q.shape, seen
        ranks = self.empty(count, room := pages.shape[1] * PAGE_SIZE // pooling.ratio, dtype=torch.int32)
        if room > top_k:
            tensors = *strided(q), weights, *strided(keys)[:2], pages, pages.shape[1], *strided(ranges)[:2]
            sizes = self.precision("f16"), max(16, next_power_of_2(heads)), max(16, next_power_of_2(dim)), SPAN
            grid = cdiv(room, SPAN), count
            options = {"TREES": ranges.shape[1] > 3, "RATIO": pooling.ratio, "num_warps": 8, "maxnreg": 128}
            self.launch(attention.score, grid, ranks, *tensors, heads, dim, top_k, *pooling[1:], *sizes, **options)
        return ranks

    def index(
        self, q: Tensor, weights: Tensor, keys: Tensor, seen: Visible, top_k: int, pooling: Pooling = UNPOOLED
    ) -> Tensor:
        ranks = self.ranks(q, weights, keys, seen, top_k, pooling)
        (count, room), out = ranks.shape, self.empty(len(q), top_k, dtype=torch.int64)
        arguments = ranks, room, *strided(seen.ranges)[:2], top_k, 2 * self.tiles.block, pooling.ratio
        self.launch(attention.select, (count,), out, *arguments, num_warps=16, maxnreg=128)
        return out

    def extend(self, selection: Tensor, positions: Tensor) -> Tensor:
        (count, width), block = selection.shape, self.tiles.block
        out = self.empty(count, width + 1, dtype=torch.int64)
        self.launch(
            attention.extend, (count, cdiv(width + 1, block)), out, selection, *strided(positions)[:2], width, block
        )
        return out

    def slide(self, seen: Visible, recent: Tensor, window: int) -> Visible:
        ranges = self.empty(*seen.ranges.shape, dtype=torch.int64)
        self.launch(
            attention.slide, (len(ranges),), ranges, *strided(seen.ranges)[:2], window, ranges.shape[1], num_warps=1
        )
        pages = self._each(
            "take", self.empty(seen.pages.numel(), 1, dtype=torch.int64), recent[:, None], seen.pages.flatten()
        )
        return Visible(pages.view(seen.pages.shape), ranges)

    def unpool(self, selection: Tensor, ranges: Tensor, ratio: int) -> tuple[Tensor, Tensor]:
        (count, pools), columns = selection.shape, ranges.shape[1]
        out, counts = (self.empty(count, n, dtype=torch.int64) for n in ((pools + 1) * ratio - 1, columns))
        arguments = selection, *strided(ranges)[:2], pools, columns, ratio, 256
        self.launch(attention.unpool, (count, cdiv(out.shape[1], 256)), out, counts, *arguments)
        return out, counts

    def attention(self, q: Tensor, keys: Tensor, values: Tensor, seen: Visible, scale: float) -> Tensor:
        return self._attention(q, keys, values, seen, scale, None)

    def attend(self, q: Tensor, pool: Tensor, lists: Tensor, ranges: Tensor, sinks: Tensor, scale: float) -> Tensor:
        return self._attention(q, pool, pool, (None, ranges, lists), scale, sinks)

    def _attention(
        self, q: Tensor, keys: Tensor, values: Tensor, seen: Keys, scale: float, sinks: Tensor | None
    ) -> Tensor:
        (count, heads, dim), (_, kv, value), tiles = q.shape, values.shape, self.tiles_for("attention")
        out, most, group = self.empty(count, heads, value), min(count, ATTENTION_ROWS), heads // kv
        parts, totals = self.empty(most, heads, tiles.splits, value), self.empty(most, heads, tiles.splits, 2)
        (pages, ranges, selection), columns = seen, max(16, min(256, next_power_of_2(value)))
        piece = max(16, min(64, next_power_of_2(dim)))
        members = max(16, min(tiles.members, next_power_of_2(group)))
        for start in range(0, count, ATTENTION_ROWS):
            some, n = slice(start, start + ATTENTION_ROWS), min(ATTENTION_ROWS, count - start)
            chosen = (None, 0) if selection is None else (selection[some], selection.shape[1])
            self.launch(
                attention.attend,
                (n, tiles.splits * cdiv(value, columns), kv * cdiv(group, members)),
                *(parts, totals, *strided(q[some]), *strided(keys), *strided(values)),
                *(*strided(pages)[:2], *strided(ranges[some])[:2], *chosen, float(scale)),
                *(heads, group, dim, value, self.precision(), tiles.splits, SPAN, piece, columns, members),
                TREES=ranges.shape[1] > 3,
                num_warps=8 if columns > 128 else 4,
                num_stages=1,
            )
            grid = cdiv(n * heads, tiles.heads), cdiv(value, columns)
            sizes = value, tiles.splits, tiles.heads, columns
            self.launch(attention.merge, grid, out[some], parts, totals, sinks, n * heads, heads, *sizes)
        return out

    def remap(self, slots: Tensor, recent: Tensor) -> Tensor:
        out = self.empty(len(slots), dtype=torch.int64)
        self.launch(deepseek.remap, (len(slots),), out, *strided(slots)[:2], recent, num_warps=1)
        return out

    def compress(
        self, states: Tensor, bias: Tensor, seen: Visible, recent: Tensor, overlaps: bool, pooling: Pooling
    ) -> tuple[Tensor, Tensor]:
        (ratio, width), (pages, ranges, _), count = bias.shape, seen, len(seen.ranges)
        dim, tokens = width // (1 + overlaps), next_power_of_2(ratio * (1 + overlaps))
        out, places = self.empty(count, dim), self.empty(count, 2, dtype=torch.int64)
        arguments = *strided(states)[:2], bias, *strided(pages)[:2], *strided(ranges)[:2], recent, *pooling[1:]
        block = min(max(16, 2 * self.tiles.block // tokens), next_power_of_2(dim))
        self.launch(
            deepseek.compress, (count, cdiv(dim, block)), out, places, *arguments, ratio, width, dim, tokens, block
        )
        return out, places

    def visible(self, seen: Visible, recent: Tensor, window: int, pooling: Pooling) -> tuple[Tensor, Tensor]:
        (pages, ranges, selection), width = seen, most_visible(seen, window, pooling.ratio)
        lists, counts = (self.empty(len(ranges), n, dtype=torch.int64) for n in (width, 3))
        arguments = *strided(pages)[:2], *strided(ranges)[:2], recent, selection, width, *pooling[1:]
        self.launch(
            deepseek.visible, (len(ranges), cdiv(width, 256)), lists, counts, *arguments, window, pooling.ratio, 256
        )
        return lists, counts
