"""The layers of a V4 drafter."""

from typing import cast

import torch
from torch import Tensor

from target.kernels.fusions import Rows
from target.kernels.loader import Loader
from target.layers.common import Norm
from target.layers.decoder import Remembering, Step
from target.models.deepseek_v4 import DeepSeekV4
from target.state.store import Cache
from target.step.batch import Batch

NO_ANGLES = torch.empty(0)  # as each layer works out its own


class Stages:
    """Whole V4 layers that see a window alone, and the last one's readout and final norm."""

    def __init__(self, v4: DeepSeekV4, weights: Loader, count: int) -> None:
        self.v4, self.kernels, last = v4, weights.kernels, weights / "mtp" / (count - 1)
        self.layers = [v4.layer(weights / "mtp" / stage, v4.depth) for stage in range(count)]
        self.readout, self.norm = v4.residual.readout(last), Norm(last / "norm", v4.eps)
        self.pools = [v4.pools(v4.depth)] * count

    def remember(self, x: Tensor, batch: Batch, cache: Cache) -> None:
        """Caches in each stage the rows whose attention has the input x."""
        step = Step(batch, NO_ANGLES, view=cache.store.view(self.kernels))
        for layer, pools in zip(self.layers, cache.layers, strict=True):
            cast(Remembering, layer.attention).remember(x, step, pools)

    def __call__(self, streams: Tensor, batch: Batch, cache: Cache, slots: int = 0) -> Tensor:
        step = Step(batch, NO_ANGLES, view=cache.store.view(self.kernels), slots=slots)
        rows: Rows = streams
        for layer, pools in zip(self.layers, cache.layers, strict=True):
            _, rows = layer(rows, step, pools)
        return self.kernels.fused.total(rows)
