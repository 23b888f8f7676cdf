"""The reference kernels of DeepSeek's own operations: hyper-connections and compressed attention.

`recent` is a map from the store's pages to the few that a window has, as `target/state/window.py` explains.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from target.kernels.reference.rows import nan_unless_finite
from target.kernels.reference.trees import placed
from target.step.batch import PAGE_SIZE, SCRATCH_ROWS, Pooling, Visible, scratch_row


def most_visible(seen: Visible, window: int, ratio: int) -> int:
    """Returns how many keys a row of compressed attention can see."""
    pooled = seen.pages.shape[1] * PAGE_SIZE // ratio if ratio else 0
    return window + (pooled if seen.selection is None else seen.selection.shape[1])


def slots_of(pages: Tensor, positions: Tensor) -> Tensor:
    return pages[positions // PAGE_SIZE] * PAGE_SIZE + positions % PAGE_SIZE


def pooled_rows(pages: Tensor, ranges: list[int], numbers: Tensor, pooling: Pooling) -> Tensor:
    """Returns where one row finds these pooled rows. Those that a node of its branch finished are in scratch rows."""
    (ratio, scratch, first), line = pooling, ranges[0]
    places = placed(ends := (numbers + 1) * ratio - 1, ranges)
    lasting = first + slots_of(pages[line], numbers * ratio) // ratio
    return lasting.where(places == ends, scratch + line * SCRATCH_ROWS + places % SCRATCH_ROWS)


class Mixing(NamedTuple):
    """The constants of a hyper-connection."""

    gains: Tensor
    base: Tensor
    rounds: int  # of Sinkhorn's normalisation
    eps: float
    norm_eps: float


class DeepSeekKernels:
    """A base of `Kernels`."""

    def sinkhorn(self, mixes: Tensor, x: Tensor, mixing: Mixing) -> Tensor:
        """Returns a hyper-connection's weights: of each stream in the input, of the output in each, and between them.

        The last form a doubly stochastic matrix, row by row. Given a mix for each stream, it returns only the first.
        The mixes are a product with x [rows, streams, dim], and are scaled here as if x had been normed as a whole.
        """
        (gains, base, rounds, eps, norm_eps), streams, squares = mixing, x.shape[1], x.square().mean((1, 2))[:, None]
        mixes = mixes * nan_unless_finite(torch.rsqrt(squares + norm_eps), squares)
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
        """out[row, j] = the sum over i of weights[row, i, j] * streams[row, i], plus any y[row] * post[row, j].

        With one j, and no `post`, it mixes experts' outputs onto a residual.
        """
        out = (weights[..., None] * streams[:, :, None]).sum(1)
        return out if y is None else out + y[:, None] * (1 if post is None else post[..., None])

    def remap(self, slots: Tensor, recent: Tensor) -> Tensor:
        """Returns the rows that a pool of recent rows keeps these slots in."""
        return slots_of(recent, slots)

    def compress(
        self, states: Tensor, bias: Tensor, seen: Visible, recent: Tensor, overlaps: bool, pooling: Pooling
    ) -> tuple[Tensor, Tensor]:
        """Pools the block that each row finishes, by a softmax over its tokens in each channel.

        `states` has each token's values and then its gates, and `bias` [ratio, width] is added to those. If blocks
        overlap, the first halves come from the block before. Beside the pooled rows it returns each one's place in
        its pool, and its block's first position. A row that finishes no block gets zeros, and its scratch row.
        """
        (ratio, width), (pages, ranges, _) = bias.shape, seen
        out, places = bias.new_zeros(len(ranges), width // (1 + overlaps)), ranges.new_zeros(len(ranges), 2)
        for row, own in enumerate(ranges.tolist()):
            line, _, stop, *_ = own
            places[row, 0] = pooling.scratch + scratch_row(line, int(placed(torch.tensor(stop - 1), own)))
            if stop % ratio == 0:
                positions = torch.arange(max(stop - ratio * (1 + overlaps), 0), stop, device=states.device)
                values, gates = states[slots_of(recent, slots_of(pages[line], placed(positions, own))), 0].chunk(2, 1)
                gates = gates + bias[positions % ratio]
                if overlaps:
                    earlier = (positions < stop - ratio)[:, None]
                    values, gates = (
                        part[:, : width // 2].where(earlier, part[:, width // 2 :]) for part in (values, gates)
                    )
                out[row] = (gates.softmax(0) * values).sum(0)
                places[row, 0], places[row, 1] = pooled_rows(pages, own, positions[-1] // ratio, pooling), stop - ratio
        return out, places

    def visible(self, seen: Visible, recent: Tensor, window: int, pooling: Pooling) -> tuple[Tensor, Tensor]:
        """Lists the pool's rows that each row sees: its window, and then all the pooled rows or those selected.

        Returns the lists, -1 padded, and their ranges. A list starts with -1 if its selection failed.
        """
        (pages, ranges, selection), ratio, counts = seen, pooling.ratio, torch.zeros_like(seen.ranges[:, :3])
        lists = pages.new_full((len(ranges), most_visible(seen, window, ratio)), -1)
        for row, own in enumerate(ranges.tolist()):
            line, _, stop, *_ = own
            places = placed(torch.arange(max(stop - window, 0), stop, device=pages.device), own)
            rows = slots_of(recent, slots_of(pages[line], places))
            if ratio and stop >= ratio:
                blocks = torch.arange(stop // ratio, device=pages.device)
                blocks = blocks if selection is None else selection[row, : stop // ratio]
                rows = torch.cat([rows, pooled_rows(pages, own, blocks.clamp(min=0), pooling)])
                rows[0] = rows[0].where(blocks[0] >= 0, -1)
            lists[row, : len(rows)], counts[row, 2] = rows, len(rows)
        return lists, counts

    def attend(self, q: Tensor, pool: Tensor, lists: Tensor, ranges: Tensor, sinks: Tensor, scale: float) -> Tensor:
        """Attends to the rows that `visible` listed, each a key and a value. A sink is a score that has no value."""
        out = torch.full_like(q, torch.nan)
        for row, count in enumerate(ranges[:, 2].tolist()):
            if lists[row, 0] >= 0:
                seen = pool[lists[row, :count], 0].to(q.dtype)
                out[row] = torch.cat([q[row] @ seen.T * scale, sinks[:, None]], 1).softmax(1)[:, :-1] @ seen
        return out
