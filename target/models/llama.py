"""Llama, and the base of every family with grouped-query attention (GQA)."""

from dataclasses import replace

from target.checkpoint.config import Config
from target.checkpoint.hf import Shapes
from target.kernels.loader import Loader
from target.layers.common import Mlp, layer_shapes
from target.layers.gqa import GroupedAttention, Heads
from target.layers.moe import ExpertOffload, Experts, ExpertSizes
from target.layers.rotary import read_rotary
from target.models.architecture import PreNorm
from target.state.pools import Pool


class Llama(PreNorm):
    """A GQA decoder with dense MLPs. Other families override how its heads and experts are read."""

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        config.require("use_sliding_window", False)
        self.heads, self.experts = self.read_heads(config), self.read_experts(config)
        self.width = config.size("intermediate_size")
        self.rotary = read_rotary(config, self.heads.dim)
        self.floats = self.heads.floats + max(3 * self.width, self.experts.floats if self.experts else 0)

    def read_heads(self, config: Config) -> Heads:
        return Heads.read(config, normed=False)

    def read_experts(self, config: Config) -> ExpertSizes | None:
        return None

    def experts_of(self, layer: int) -> ExpertSizes | None:
        """Returns the sizes of this layer's experts, or None for a dense layer."""
        return self.experts

    def split_heads(self, ranks: int) -> dict[str, int]:
        heads = self.heads
        self.heads = replace(heads, queries=heads.queries // ranks, keys=heads.keys // ranks)
        return {"attention heads": heads.queries, "key-value heads": heads.keys}

    def layer_shapes(self, layer: int) -> Shapes:
        experts = self.experts_of(layer)
        mlp = experts.shapes() if experts else Mlp.shapes(self.hidden, self.width)
        return layer_shapes(self.hidden, self.heads.shapes(), mlp)

    def pools(self, layer: int) -> list[Pool]:
        return self.heads.pools

    def attention(self, weights: Loader, layer: int) -> GroupedAttention:
        return GroupedAttention(weights, self.heads, self.eps)

    def mlp(self, weights: Loader, layer: int, offload: ExpertOffload | None) -> Mlp | Experts:
        experts = self.experts_of(layer)
        return Experts(weights, experts, offload) if experts else Mlp(weights)
