"""Attention for many blocks of many conversations at once. A block sees the context before its anchor, and itself."""

from collections.abc import Sequence

import torch
from torch import Tensor

from drafter.dspark.config import AttentionMask

FAR = 1 << 40  # an anchor that no window reaches the start from


class BlockAttention:
    """The masks of one kind of layer, for one batch."""

    def __init__(
        self, mask: AttentionMask, anchors: Sequence[Tensor], rows: Sequence[int], slots: int, like: Tensor
    ) -> None:
        """`rows` are the contexts' lengths. The masks take the type and device of `like`."""
        self.counts, self.rows, self.biases = [len(own) for own in anchors], list(rows), list[Tensor]()
        ranges = torch.tensor([mask.attention_range(FAR, slot, slots) for slot in range(slots)]) - FAR
        start, stop = ranges.to(like.device).split(1, 1)
        own = torch.arange(slots, device=like.device)
        for chosen, length in zip(anchors, rows, strict=True):
            behind = torch.arange(length, device=like.device) - chosen.to(like.device)[:, None, None]
            near = ((own >= start) & (own < stop)).expand(len(chosen), -1, -1)
            seen = torch.cat([(behind >= start) & (behind < 0), near], -1)
            self.biases.append(torch.where(seen, 0.0, -torch.inf).to(like.dtype))

    def __call__(self, q: Tensor, block: Sequence[Tensor], context: Sequence[Tensor]) -> Tensor:
        """Attends from the last slots of `block` that have a query. Returns [blocks * slots, heads, dim].

        q and the block's keys and values are [blocks, slots, heads, dim], and the context's [rows, heads, dim].
        """
        asking, slots = q.shape[1], block[0].shape[1]
        q = (q * q.shape[-1] ** -0.5).unflatten(2, (context[0].shape[1], -1))
        own_scores = torch.einsum("bskgd,btkd->kgbst", q, block[0]).split(self.counts, 2)
        parts = q.split(self.counts), own_scores, *(part.split(self.rows) for part in context), self.biases
        outs, own_weights = [], []
        for queries, own, keys, values, bias in zip(*parts, strict=True):
            scores = torch.cat([torch.einsum("bskgd,pkd->kgbsp", queries, keys), own], -1)
            scores += bias[:, slots - asking : slots, : len(keys) + slots]
            far, near = scores.softmax(-1).split([len(keys), slots], -1)
            outs.append(torch.einsum("kgbsp,pkd->bskgd", far, values))
            own_weights.append(near)
        out = torch.cat(outs) + torch.einsum("kgbst,btkd->bskgd", torch.cat(own_weights, 2), block[1])
        return out.flatten(2, 3).flatten(0, 1)
