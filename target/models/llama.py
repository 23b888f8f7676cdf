"""Llama, and the base of every family with grouped-query attention (GQA)."""

from torch import Tensor

from target.checkpoint.config import Config
from target.checkpoint.hf import Shapes
from target.checkpoint.loader import Loader
from target.models.decoder import Architecture, Step
from target.models.layers import Heads, Mlp, Pools, Projections, layer_shapes
from target.models.moe import Elsewhere, Experts, ExpertSizes
from target.models.rotary import read_rotary


class GroupedAttention(Projections):
    def __call__(self, x: Tensor, residual: Tensor, step: Step, pools: list[Tensor]) -> Tensor:
        ops, batch, (keys, values) = self.kernels, step.batch, pools
        q, k, v = self.split(x, step.angles)
        ops.store(keys, batch.slots, k)
        ops.store(values, batch.slots, v)
        return self.merge(ops.attention(q, keys, values, batch.pages, batch.reach, self.scale), residual)


class Llama(Architecture):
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
        """None for a dense layer."""
        return self.experts

    def layer_shapes(self, layer: int) -> Shapes:
        experts = self.experts_of(layer)
        mlp = experts.shapes() if experts else Mlp.shapes(self.hidden, self.width)
        return layer_shapes(self.hidden, self.heads.shapes(), mlp)

    def pools(self, layer: int) -> Pools:
        return self.heads.pools

    def attention(self, weights: Loader, layer: int) -> GroupedAttention:
        return GroupedAttention(weights, self.heads, self.eps)

    def mlp(self, weights: Loader, layer: int, elsewhere: Elsewhere | None) -> Mlp | Experts:
        experts = self.experts_of(layer)
        return Experts(weights, experts, elsewhere) if experts else Mlp(weights)
