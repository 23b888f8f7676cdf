"""The reference kernels of DeepSeek's own operations: hyper-connections, compressed attention and their routers.

`recent` is a map from the KV cache's pages to the few that hold recent rows, as `target/cache.py` explains.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from target.batch import PAGE_SIZE


class Gating(NamedTuple):
    """The settings of `gate`."""

    top_k: int
    scale: float
    normalise: bool
    rooted: bool  # whether a score is sqrt(softplus), or a sigmoid
    groups: int = 1
    kept: int = 1  # the groups that experts may come from


class Sight(NamedTuple):
    """What a row of compressed attention sees."""

    window: int
    ratio: int = 0  # tokens for each pooled row, or 0 if there are none
    first: int = 0  # the pool's first pooled row

    def width(self, pages: Tensor, selection: Tensor | None) -> int:
        pooled = pages.shape[1] * PAGE_SIZE // self.ratio if self.ratio else 0
        return self.window + (pooled if selection is None else selection.shape[1])


def slots_of(pages: Tensor, positions: Tensor) -> Tensor:
    return pages[positions // PAGE_SIZE] * PAGE_SIZE + positions % PAGE_SIZE


class DeepSeekKernels:
    """A base of `Kernels`."""

    def sinkhorn(self, mixes: Tensor, gains: Tensor, base: Tensor, streams: int, rounds: int, eps: float) -> Tensor:
        """Returns a hyper-connection's weights: of each stream in the input, of the output in each, and between them.

        The last form a doubly stochastic matrix, row by row. Given only `streams` mixes, it returns only the first.
        """
        parts = torch.arange(len(base), device=base.device).div(streams, rounding_mode="floor").clamp(max=2)
        mixes = mixes * gains[parts] + base
        pre = mixes[:, :streams].sigmoid() + eps
        if len(base) == streams:
            return pre
        matrix = mixes[:, 2 * streams :].unflatten(1, (streams, streams)).softmax(2) + eps
        for axis in [1, *[2, 1] * (rounds - 1)]:
            matrix = matrix / (matrix.sum(axis, keepdim=True) + eps)
        return torch.cat([pre, 2 * mixes[:, streams : 2 * streams].sigmoid(), matrix.flatten(1)], 1)

    def combine(self, streams: Tensor, weights: Tensor, y: Tensor | None = None, post: Tensor | None = None) -> Tensor:
        """out[row, j] = the sum over i of weights[row, i, j] * streams[row, i], plus any post[row, j] * y[row]."""
        out = (weights[..., None] * streams[:, :, None]).sum(1)
        return out if y is None or post is None else out + post[..., None] * y[:, None]

    def gate(
        self, logits: Tensor, bias: Tensor | None, table: Tensor | None, tokens: Tensor | None, gating: Gating
    ) -> tuple[Tensor, Tensor]:
        """As `route`, with groups ranked by their two best experts. A `table` gives each token's experts instead."""
        scores = F.softplus(logits).sqrt() if gating.rooted else logits.sigmoid()
        ranked = scores if bias is None else scores + bias
        if gating.kept < gating.groups:
            groups = ranked.unflatten(1, (gating.groups, -1))
            order = groups.topk(2).values.sum(2).argsort(dim=1, descending=True, stable=True)
            ranked = groups.masked_fill((order.argsort(dim=1) >= gating.kept)[..., None], -torch.inf).flatten(1)
        ids = ranked.argsort(dim=1, descending=True, stable=True)[:, : gating.top_k] if table is None else table[tokens]
        sound = (logits if bias is None else logits + bias).isfinite().all(1, keepdim=True)
        weights = scores.gather(1, ids).where(sound, torch.nan)
        return ids, weights / (weights.sum(1, keepdim=True) + 1e-20 if gating.normalise else 1) * gating.scale

    def remap(self, slots: Tensor, recent: Tensor) -> Tensor:
        """Returns the rows that a pool of recent rows keeps these slots in."""
        return slots_of(recent, slots)

    def compress(
        self, states: Tensor, bias: Tensor, pages: Tensor, ranges: Tensor, recent: Tensor, overlaps: bool
    ) -> tuple[Tensor, Tensor]:
        """Pools the block that each row finishes, by a softmax over its tokens in each channel.

        `states` has each token's values and then its gates, and `bias` [ratio, width] is added to those. If blocks
        overlap, the first halves come from the block before. Beside the pooled rows it returns each one's place in
        its pool plus one, and its block's first position. A row that finishes no block gets zeros.
        """
        ratio, width = bias.shape
        out, places = bias.new_zeros(len(ranges), width // (1 + overlaps)), ranges.new_zeros(len(ranges), 2)
        for row, (line, _, stop, *_) in enumerate(ranges.tolist()):
            if stop % ratio == 0:
                positions = torch.arange(max(stop - ratio * (1 + overlaps), 0), stop, device=states.device)
                slots = slots_of(pages[line], positions)
                values, gates = states[slots_of(recent, slots), 0].chunk(2, 1)
                gates = gates + bias[positions % ratio]
                if overlaps:
                    earlier = (positions < stop - ratio)[:, None]
                    values, gates = (
                        part[:, : width // 2].where(earlier, part[:, width // 2 :]) for part in (values, gates)
                    )
                out[row] = (gates.softmax(0) * values).sum(0)
                places[row, 0], places[row, 1] = slots[-ratio] // ratio + 1, stop - ratio
        return out, places

    def visible(
        self, pages: Tensor, ranges: Tensor, recent: Tensor, selection: Tensor | None, sight: Sight
    ) -> tuple[Tensor, Tensor]:
        """Lists the pool's rows that each row sees: its window, and then all the pooled rows or those selected.

        Returns the lists, -1 padded, and their ranges. A list starts with -1 if its selection failed.
        """
        window, ratio, first = sight
        lists, counts = (
            pages.new_full((len(ranges), sight.width(pages, selection)), -1),
            torch.zeros_like(ranges[:, :3]),
        )
        for row, (line, _, stop, *_) in enumerate(ranges.tolist()):
            seen = slots_of(
                recent, slots_of(pages[line], torch.arange(max(stop - window, 0), stop, device=pages.device))
            )
            if ratio and stop >= ratio:
                blocks = torch.arange(stop // ratio, device=pages.device)
                blocks = blocks if selection is None else selection[row, : stop // ratio]
                seen = torch.cat([seen, first + slots_of(pages[line], blocks.clamp(min=0) * ratio) // ratio])
                seen[0] = seen[0].where(blocks[0] >= 0, -1)
            lists[row, : len(seen)], counts[row, 2] = seen, len(seen)
        return lists, counts

    def attend(self, q: Tensor, pool: Tensor, lists: Tensor, ranges: Tensor, sinks: Tensor, scale: float) -> Tensor:
        """Attends to the rows that `visible` listed, each a key and a value. A sink is a score that has no value."""
        out = torch.full_like(q, torch.nan)
        for row, count in enumerate(ranges[:, 2].tolist()):
            if lists[row, 0] >= 0:
                seen = pool[lists[row, :count], 0].to(q.dtype)
                out[row] = torch.cat([q[row] @ seen.T * scale, sinks[:, None]], 1).softmax(1)[:, :-1] @ seen
        return out
