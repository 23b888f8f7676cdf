"""The DSpark backbone: the target's taps become a context, and a block of masked slots reads it."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from drafter.dspark.config import DSparkConfig
from target.checkpoint.loader import Loader
from target.models.gqa import Projections
from target.models.layers import Mlp, Norm

# (layer, queries, the block's keys, the block's values) -> attended values. Drafting reads a paged cache here, and
# training reads whole sequences.
Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]


class Layer(NamedTuple):
    """The parts of one Qwen3-style decoder layer."""

    input_norm: Norm
    attention: Projections
    mlp_norm: Norm
    mlp: Mlp


class Backbone:
    """The drafter's transformer layers, which drafting and training share."""

    def __init__(self, config: DSparkConfig, weights: Loader) -> None:
        self.config, self.kernels, eps = config, weights.kernels, config.eps
        rotary = config.rotary
        self.frequencies, self.gain = self.kernels.put(rotary.frequencies), rotary.gain
        self.fc, self.context_norm = weights.matrix("fc"), Norm(weights / "hidden_norm", eps)
        layers = [weights / "layers" / layer for layer in range(len(config.masks))]
        self.layers = [
            Layer(
                Norm(layer / "input_layernorm", eps),
                Projections(layer / "self_attn", config.heads, eps),
                Norm(layer / "post_attention_layernorm", eps),
                Mlp(layer / "mlp"),
            )
            for layer in layers
        ]
        # Every layer projects the same context, so one product serves them all.
        names = [f"layers.{layer}.self_attn.{part}_proj" for layer in range(len(layers)) for part in "kv"]
        self.context_kv, self.context_bias = weights.matrix(*names), weights.bias(*names)
        self.norm = Norm(weights / "norm", eps)

    def context(self, taps: Tensor, positions: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Returns each layer's keys and values for context rows.

        A row depends on its own taps and position alone, so the KV cache only needs appending to.
        """
        ops, heads = self.kernels, self.config.heads
        angles = ops.angles(positions, self.frequencies, self.gain)
        rows = ops.linear(self.context_norm(ops.linear(taps, self.fc)), self.context_kv, self.context_bias)
        parts = rows.unflatten(1, (-1, heads.keys, heads.dim)).unbind(1)
        return [
            (layer.attention.turn(keys, layer.attention.k_norm, angles), values)
            for layer, keys, values in zip(self.layers, parts[0::2], parts[1::2], strict=True)
        ]

    def block(self, x: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        """Returns the final hidden state of every slot, from the embeddings of the anchors and mask tokens."""
        angles = self.kernels.angles(positions, self.frequencies, self.gain)
        for index, layer in enumerate(self.layers):
            x = layer.attention.merge(attend(index, *layer.attention.split(layer.input_norm(x), angles)), x)
            x = layer.mlp(layer.mlp_norm(x), x)
        return self.norm(x)
