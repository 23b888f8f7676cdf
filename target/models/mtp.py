"""A family whose checkpoints may hold a multi-token prediction (MTP) layer, as the layer after their last."""

import re

from target.checkpoint.config import Config
from target.checkpoint.hf import Checkpoint, Shapes
from target.layers.common import under
from target.models.architecture import PreNorm


class WithMtp(PreNorm):
    """Its layer `depth` is an ordinary pre-norm one, whose attention can `remember` rows. drafter/mtp.py runs it."""

    mtp_shares_index = False  # whether later drafts attend to what the first one's indexer chose

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.mtp_layers = config.size("num_nextn_predict_layers", 0, least=0)

    @classmethod
    def declares_mtp(cls, config: Config) -> bool:
        return config.size("num_nextn_predict_layers", 0, least=0) > 0

    def has_mtp(self, checkpoint: Checkpoint) -> bool:
        """Looks for the MTP layer's weights, as a file may declare the layer and leave it out."""
        return f"model.layers.{self.depth}.eh_proj.weight" in checkpoint

    def mtp_shapes(self) -> Shapes:
        norms: Shapes = {f"{name}.weight": (self.hidden,) for name in ("enorm", "hnorm", "shared_head.norm")}
        joint: Shapes = {"eh_proj.weight": (self.hidden, 2 * self.hidden)}
        return under(f"model.layers.{self.depth}", self.layer_shapes(self.depth) | norms | joint)

    def drafter_shapes(self, config: Config) -> Shapes:
        return self.mtp_shapes() if self.declares_mtp(config) else {}

    def spare(self, name: str) -> bool:
        """The MTP layers belong to a drafter."""
        layer = re.match(r"model\.layers\.(\d+)\.", name)
        return bool(layer and self.depth <= int(layer[1]) < self.depth + self.mtp_layers) or super().spare(name)
