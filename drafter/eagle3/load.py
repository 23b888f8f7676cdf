"""Estimates an EAGLE-3 drafter's memory, and loads it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from drafter.eagle3.config import Eagle3Config
from drafter.eagle3.drafter import Eagle3
from drafter.trained import TrainedSpec
from target.checkpoint.weight import Weight
from target.kernels.loader import Loader
from target.kernels.matrix import Matrix, Packing
from target.models.footprint import FLOAT, Footprint, weigh
from target.step.batch import PAGE_SIZE


@dataclass(frozen=True)
class Eagle3Spec(TrainedSpec):
    """The headers of an EAGLE-3 drafter that fits its target."""

    config: Eagle3Config

    def own_footprint(self, weights: Mapping[str, Weight], packing: Packing) -> Footprint:
        config = self.config
        floats = config.heads.floats + 3 * config.width + 9 * config.hidden + 2 * len(config.taps) * config.tap_width
        layers = weigh(weights.items(), packing, config.heads.pools * config.depth, floats)
        return replace(layers, cache=layers.cache + FLOAT * 2 * config.hidden // PAGE_SIZE)

    def facts(self) -> list[str]:
        switches = [key for key, value in vars(self.config).items() if "norm" in key and value]
        return [
            f"{self.config.depth} layer{'s' * (self.config.depth > 1)}",
            *switches,
            f"chained to {self.block} drafts",
        ]

    def build(self, weights: Loader, head: Matrix | None) -> Eagle3:
        return Eagle3(self.config, weights, self.block, head)
