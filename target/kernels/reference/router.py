"""The one router of every family: its settings, and its reference kernel."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

SCORES = "softmax", "sigmoid", "sqrtsoftplus"


class Routing(NamedTuple):
    """How a layer turns its router's logits into experts and their weights."""

    bias: Tensor | None  # which chooses but does not weigh. A softmax has none.
    top_k: int
    scale: float
    normalise: bool
    score: str = "softmax"
    groups: int = 1  # each is ranked by its two best experts
    kept: int = 1  # the groups that experts may come from
    table: Tensor | None = None  # [vocab, top_k], which gives each token's experts instead


class RouterKernels:
    """The part of `Kernels` that only mixtures of experts use."""

    def route(self, logits: Tensor, routing: Routing, tokens: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Returns expert ids and weights [rows, top_k]. Ties take the lowest id. Only a table needs the `tokens`.

        A row's weights are NaN if any of its logits or biases is not finite.
        """
        bias, top_k, scale, normalise, score, groups, kept, table = routing
        if score == "softmax":
            scores, ranks = logits.softmax(1), logits
        else:
            scores = logits.sigmoid() if score == "sigmoid" else F.softplus(logits).sqrt()
            ranks = scores if bias is None else scores + bias
        if kept < groups:
            ranks = ranks.unflatten(1, (groups, -1))
            order = ranks.topk(2).values.sum(2).argsort(dim=1, descending=True, stable=True)
            ranks = ranks.masked_fill((order.argsort(dim=1) >= kept)[..., None], -torch.inf).flatten(1)
        ids = ranks.argsort(dim=1, descending=True, stable=True)[:, :top_k] if table is None else table[tokens]
        sound = (logits if bias is None else logits + bias).isfinite().all(1, keepdim=True)
        weights = scores.gather(1, ids).where(sound, torch.nan)
        return ids, weights / (weights.sum(1, keepdim=True) + 1e-20 if normalise else 1) * scale
