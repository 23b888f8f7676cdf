"""The reference kernels of attention, and of the indexer that makes it sparse."""

import torch
import torch.nn.functional as F
from torch import Tensor

from target.kernels.reference.deepseek import pooled_rows, slots_of
from target.kernels.reference.trees import placed, places_of
from target.step.batch import UNPOOLED, Pooling, Visible


class AttentionKernels:
    """The part of `Kernels` that reads the KV cache."""

    def index(
        self, q: Tensor, weights: Tensor, keys: Tensor, seen: Visible, top_k: int, pooling: Pooling = UNPOOLED
    ) -> Tensor:
        """Returns each row's top_k positions by the sum over heads of weight * relu(q . key), rising, -1 padded.

        A row that must choose by scores that are not finite selects nothing, and attention to nothing is NaN.
        Where keys are pooled, it selects among those that are finished.
        """
        selection, pages = torch.full((len(q), top_k), -1, device=q.device), seen.pages
        for row, own in enumerate(seen.ranges.tolist()):
            numbers = torch.arange(stop := own[2] // pooling.ratio, device=q.device)
            if pooling.ratio > 1:
                held = keys[pooled_rows(pages, own, numbers, pooling), 0].to(q.dtype)
            else:
                held = keys[slots_of(pages[own[0]], placed(numbers, own)), 0].to(q.dtype)
            matches = q[row] @ held.T
            scores = weights[row] @ matches.relu()
            if stop <= top_k or (scores + matches.amin(0)).isfinite().all():
                best = scores.argsort(descending=True, stable=True)[:top_k]
                selection[row, : len(best)] = best.sort().values
        return selection

    def extend(self, selection: Tensor, positions: Tensor) -> Tensor:
        """Adds each row's own position to its selection, which was made for the position before."""
        wider = F.pad(selection, (0, 1), value=-1)
        return wider.scatter(1, positions[:, None].clamp(max=selection.shape[1]), positions[:, None])

    def slide(self, seen: Visible, recent: Tensor, window: int) -> Visible:
        """Returns each row's last `window` keys, in the pages that `recent` maps the store's to."""
        ranges = seen.ranges.clone()
        ranges[:, 1] = (ranges[:, 2] - window).clamp(min=0)
        return Visible(recent[seen.pages], ranges)

    def unpool(self, selection: Tensor, ranges: Tensor, ratio: int) -> tuple[Tensor, Tensor]:
        """Returns the positions of the selected pools and the unfinished one, and ranges that stop at their count."""
        at, stops = torch.arange((selection.shape[1] + 1) * ratio - 1, device=ranges.device), ranges[:, 2:3]
        pooled = (stops // ratio).clamp(max=selection.shape[1]) * ratio
        members = (F.pad(selection, (0, 1))[:, at // ratio] * ratio + at % ratio).clamp(min=-1)
        counts = pooled + stops % ratio
        positions = members.where(at < pooled, stops - counts + at).where(at < counts, -1)
        return positions, torch.cat([ranges[:, :2], counts, ranges[:, 3:]], 1)

    def attention(self, q: Tensor, keys: Tensor, values: Tensor, seen: Visible, scale: float) -> Tensor:
        """Attends from q [rows, heads, dim] to pools [slots, kv heads, dim]."""
        out, (pages, ranges, selection) = q.new_empty(*q.shape[:2], values.shape[2]), seen
        listed = ranges.tolist()
        # Rows share their keys, unless they lie on a tree's branches.
        groups = [(own[0], row if places_of(own) else -1) for row, own in enumerate(listed)]
        for request, branch in dict.fromkeys(groups):
            rows = torch.tensor([group == (request, branch) for group in groups], device=q.device)
            stop = ranges[rows, 2].max() if selection is None else selection[rows].max().clamp(min=0) + 1
            positions = torch.arange(int(ranges[rows, 1].min()), int(stop), device=q.device)
            allowed = (positions >= ranges[rows, 1:2]) & (positions < ranges[rows, 2:3])
            if selection is not None:
                chosen = torch.zeros(len(allowed), len(positions) + 1, dtype=torch.bool, device=q.device)
                allowed = chosen.scatter(1, selection[rows] + 1, True)[:, 1:] & (selection[rows, :1] >= 0)
            slots = slots_of(pages[request], positions if branch < 0 else placed(positions, listed[branch]))
            grouped = q[rows].unflatten(1, (keys.shape[1], -1))
            scores = torch.einsum("rkgd,pkd->kgrp", grouped, keys[slots].to(q.dtype)) * scale
            held = values[slots].to(q.dtype)
            if (bad := ~held.sum(-1).isfinite()).any():  # a weight of zero would not keep these from other rows
                scores, held = scores.masked_fill(bad.T[:, None, None], torch.nan), held.masked_fill(bad[..., None], 0)
            weights = scores.masked_fill(~allowed, -torch.inf).softmax(-1)
            out[rows] = torch.einsum("kgrp,pkd->rkgd", weights, held).flatten(1, 2)
        return out
