"""A DSpine drafter's shape. Its tensors go by vLLM's names here, whatever format they came in."""

from dataclasses import dataclass

from drafter.dspark.config import DSparkConfig
from target.checkpoint.hf import Shapes
from target.layers.common import under

CODEBOOK = "transfer_codebook"
RELEASED = "Tencent"  # the format of the published drafters


@dataclass(frozen=True, kw_only=True)
class DSpineConfig(DSparkConfig):
    """The sizes of a DSpine drafter, whose layers are a causal DFlash's in the fill-in layout."""

    code: int  # the width of a token's code, and of a slot's guess at it
    message: int
    candidates: int  # how many of a slot's best tokens are scored again

    @classmethod
    def around(cls, layers: DSparkConfig, code: int, message: int, candidates: int) -> "DSpineConfig":
        return cls(**vars(layers), code=code, message=message, candidates=candidates)

    @property
    def name(self) -> str:
        return "DSpine"

    @property
    def whole_vocabulary(self) -> bool:
        return True

    def shapes(self) -> Shapes:
        own: Shapes = {"gate_bias": (self.message,)}
        for name in ("receiver_gate", "predecessor_gate", "message"):
            own[f"{name}.weight"] = (self.message, self.code)
        for layer in range(self.depth):
            own[f"readouts.{layer}.weight"] = (self.code, self.hidden)
            own[f"writes.{layer}.weight"] = (self.hidden, self.message)
        return super().shapes() | under("injection", own) | {CODEBOOK: (self.vocab, self.code)}
