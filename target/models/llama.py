"""Llama and Qwen3."""

from torch import Tensor

from target.checkpoint.config import Config
from target.checkpoint.hf import Shapes
from target.checkpoint.loader import Loader
from target.models.decoder import Architecture, Step
from target.models.layers import Heads, Mlp, Pools, Projections, layer_shapes
from target.models.moe import Elsewhere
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
        self.heads = Heads.read(config, normed=config.get("model_type", str) == "qwen3")
        self.width = config.size("intermediate_size")
        self.rotary = read_rotary(config, self.heads.dim)
        self.floats = self.heads.floats + 3 * self.width

    def layer_shapes(self, layer: int) -> Shapes:
        return layer_shapes(self.hidden, self.heads.shapes(), Mlp.shapes(self.hidden, self.width))

    def pools(self, layer: int) -> Pools:
        return self.heads.pools

    def attention(self, weights: Loader, layer: int) -> GroupedAttention:
        return GroupedAttention(weights, self.heads, self.eps)

    def mlp(self, weights: Loader, layer: int, elsewhere: Elsewhere | None) -> Mlp:
        return Mlp(weights)
