"""Estimates a DSpine drafter's memory, and loads it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from drafter.config import HEAD
from drafter.dspark.load import DSparkSpec, with_tables
from drafter.dspine.config import DSpineConfig
from drafter.dspine.drafter import DSpine
from target.checkpoint.kinds import FLOATS
from target.checkpoint.weight import Weight
from target.kernels.loader import Loader
from target.kernels.matrix import Matrix, Packing
from target.models.footprint import Footprint


@dataclass(frozen=True)
class DSpineSpec(DSparkSpec):
    """The headers of a DSpine drafter that fits its target."""

    config: DSpineConfig

    def own_footprint(self, weights: Mapping[str, Weight], packing: Packing) -> Footprint:
        """The candidates' rows are looked up in the head as it is stored, so a GPU holds that beside a packed one."""
        config, own = self.config, super().own_footprint(weights, packing)
        head = weights.get(HEAD, self.target_head)
        stored = head.size if packing.quant != "none" and head.kind in FLOATS else 0
        floats = 4 * config.hidden + 3 * config.code + 6 * config.message
        return replace(own, floats=own.floats + floats, repeated=own.repeated + stored)

    def head_fact(self) -> str:
        return f"codes of {self.config.code} and {self.config.candidates} candidates"

    def build(self, weights: Loader, head: Matrix | None) -> DSpine:
        return DSpine(self.config, with_tables(weights), head)
