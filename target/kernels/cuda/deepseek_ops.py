"""Launches the kernels of hyper-connections and compressed attention.

Each serves a plain operation, and with more arguments the fused operation that begins with it.
"""

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from target.kernels.cuda import deepseek
from target.kernels.cuda.arguments import strided, terms_of
from target.kernels.cuda.attention_ops import Attention
from target.kernels.cuda.fused import consumers
from target.kernels.fusions import Norming, Pooled, Rows, as_sum
from target.kernels.reference.deepseek import Mixing, most_visible
from target.step.batch import Pooling, Visible

NO_NORM = None, 0.0


class Compressed(Attention):
    """Adds DeepSeek's own operations, and RoPE."""

    def rope(self, x: Tensor, angles: Tensor, interleaved: bool) -> Tensor:
        return self.rotated(x[:, None], None, angles, 0, interleaved)

    def rotated(self, x: Tensor, norm: Norming | None, angles: Tensor, first: int, interleaved: bool) -> Tensor:
        """Adds up x [rows, segments, heads, dim], norms each head, and rotates its pairs from element `first` on."""
        (count, segments, heads, dim), together = x.shape, self.tiles.heads
        out, strides = self.empty(count, heads, dim), (x.stride(0), x.stride(2), x.stride(1) * (segments > 1))
        arguments = x, *strides, *(norm or NO_NORM), angles, heads, dim, first, angles.shape[2], interleaved, segments
        grid, warps = (count, cdiv(heads, together)), max(1, min(4, next_power_of_2(dim) // 128))
        self.launch(consumers.rope, grid, out, *arguments, together, num_warps=warps, enable_fp_fusion=False)
        return out

    def sinkhorn(self, mixes: Tensor, x: Tensor, mixing: Mixing) -> Tensor:
        return self.weighed(mixes[:, None], x, mixing, None)[0]

    def weighed(self, mixes: Tensor, x: Tensor, mixing: Mixing, norm: Norming | None) -> list[Tensor]:
        """Returns the weights, from the segments of the mixes. Given a norm, it adds what `read_streams` does."""
        (count, segments, width), (_, streams, dim) = mixes.shape, x.shape
        out, merged = self.empty(count, width), [self.empty(count, dim) for _ in range(2 if norm else 0)]
        arguments = *strided(mixes), *strided(x), *mixing, *(merged or (None, None)), *(norm or NO_NORM)
        warps = max(1, min(8, next_power_of_2(dim) // 256))
        sizes = streams, width, dim, segments
        self.launch(deepseek.sinkhorn, (count,), out, *arguments, *sizes, num_warps=warps, enable_fp_fusion=False)
        return [out, *merged]

    def combine(self, streams: Tensor, weights: Tensor, y: Rows | None = None, post: Tensor | None = None) -> Tensor:
        (count, inputs, dim), outputs, block = streams.shape, weights.shape[2], self.tiles.block
        out, grid = self.empty(count, outputs, dim), (count * outputs, cdiv(dim, block))
        *terms, segments, top_k = terms_of(None if y is None else as_sum(y))
        arguments = *strided(streams), *strided(weights), *terms, *strided(post)[:2], dim, inputs, outputs
        self.launch(deepseek.combine, grid, out, *arguments, segments, top_k, block, enable_fp_fusion=False)
        return out

    def remap(self, slots: Tensor, recent: Tensor) -> Tensor:
        out = self.empty(len(slots), dtype=torch.int64)
        self.launch(deepseek.remap, (len(slots),), out, *strided(slots)[:2], recent, num_warps=1)
        return out

    def compress(
        self,
        states: Tensor,
        bias: Tensor,
        seen: Visible,
        recent: Tensor,
        overlaps: bool,
        pooling: Pooling,
        to: Pooled | None = None,
    ) -> tuple[Tensor, Tensor]:
        (ratio, width), (pages, ranges, _), count = bias.shape, seen, len(seen.ranges)
        dim, tokens = width // (1 + overlaps), next_power_of_2(ratio * (1 + overlaps))
        out, places = self.empty(count, dim), self.empty(count, 2, dtype=torch.int64)
        arguments = *strided(states)[:2], bias, *strided(pages)[:2], *strided(ranges)[:2], recent, *pooling[1:]
        cached = (to.pool, *to.norm, to.frequencies, len(to.frequencies)) if to else (None, *NO_NORM, None, 0)
        sizes = ratio, width, dim, tokens, min(max(16, 4 * self.tiles.block // tokens), next_power_of_2(dim))
        self.launch(deepseek.compress, (count,), out, places, *arguments, *cached, *sizes, num_warps=8)
        return out, places

    def visible(self, seen: Visible, recent: Tensor, window: int, pooling: Pooling) -> tuple[Tensor, Tensor]:
        (pages, ranges, selection), width = seen, most_visible(seen, window, pooling.ratio)
        lists, counts = (self.empty(len(ranges), n, dtype=torch.int64) for n in (width, 3))
        arguments = *strided(pages)[:2], *strided(ranges)[:2], recent, selection, width, *pooling[1:]
        self.launch(
            deepseek.visible, (len(ranges), cdiv(width, 256)), lists, counts, *arguments, window, pooling.ratio, 256
        )
        return lists, counts
