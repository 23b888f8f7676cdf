"""The layers of a V4 drafter, with their cache of recent rows."""

import torch
from torch import Tensor

from target.batch import Batch
from target.cache import RecentMaps, allocate
from target.checkpoint.loader import Loader
from target.kernels.fusions import Rows
from target.models.decoder import Step
from target.models.deepseek_v4 import DeepSeekV4
from target.models.hyper import HyperConnection
from target.models.layers import Norm

NO_ANGLES = torch.empty(0)  # as each layer works out its own


class Stages:
    """Whole V4 layers that see a window alone, and the last one's merging of the streams and final norm."""

    def __init__(self, v4: DeepSeekV4, weights: Loader, count: int) -> None:
        self.v4, self.kernels, last = v4, weights.kernels, weights / "mtp" / (count - 1)
        self.layers = [v4.layer(weights / "mtp" / stage, v4.depth) for stage in range(count)]
        self.merged, self.norm = HyperConnection(last / "hc_head", v4.hyper).merged, Norm(last / "norm", v4.eps)

    def allocate(self, pages: int, recent: RecentMaps | None) -> None:
        ops = self.kernels
        recent = recent or RecentMaps(RecentMaps.for_one_text([self.v4.sizes.window], pages), pages, [ops])
        self.recent = recent.on[ops]
        self.cache = [allocate(self.v4.pools(self.v4.depth), pages, ops, recent) for _ in self.layers]

    def remember(self, x: Tensor, batch: Batch) -> None:
        """Caches in each stage the rows whose attention has the input x."""
        step = Step(batch, NO_ANGLES, recent=self.recent)
        for layer, pools in zip(self.layers, self.cache, strict=True):
            layer.attention.remember(x, step, pools)

    def __call__(self, streams: Tensor, batch: Batch, slots: int = 0) -> Tensor:
        step = Step(batch, NO_ANGLES, recent=self.recent, slots=slots)
        rows: Rows = streams
        for layer, pools in zip(self.layers, self.cache, strict=True):
            _, rows = layer(rows, step, pools)
        return self.kernels.fused.total(rows)
