"""The DSpark backbone: the target's taps become a context, and a block of masked slots reads it."""

from collections.abc import Callable
from functools import partial

from torch import Tensor

from drafter.config import TrainedConfig
from drafter.dspark.config import DSparkConfig
from target.kernels.fusions import Rows
from target.kernels.loader import Loader
from target.layers.common import Mlp, Norm
from target.layers.gqa import Projections

# (layer, queries, the block's keys, the block's values) -> attended values. Drafting reads a paged cache here, and
# training reads whole sequences.
Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]
Sublayer = Callable[[Tensor, Tensor | None], Rows]  # (input, residual) -> output
Around = Callable[[Sublayer, Tensor, Tensor, int], Rows]
After = Callable[[int, Rows], Rows]  # (layer, its output) -> the next layer's input


class Convolution:
    """DFlash2's two causal convolutions around a sublayer, whose weights also depend on the sublayer's input."""

    def __init__(self, weights: Loader) -> None:
        self.kernels, self.deltas = weights.kernels, weights.matrix("kernel_projection")
        self.bases = [self.kernels.put(side.to(self.kernels.dtype).clone()) for side in weights["base_kernel"]]

    def __call__(self, sublayer: Sublayer, x: Tensor, residual: Tensor, slots: int) -> Tensor:
        ops, (first, second) = self.kernels, self.bases
        before, after = ops.linear(x, self.deltas).unflatten(1, (2, len(first), -1)).unbind(1)
        out = ops.fused.total(sublayer(ops.convolve(x, first, before, slots), None))
        return ops.convolve(out, second, after, slots, residual)


def unconvolved(sublayer: Sublayer, x: Tensor, residual: Tensor, slots: int) -> Rows:
    return sublayer(x, residual)


class Layer:
    """The parts of one Llama or Qwen3 decoder layer."""

    def __init__(self, weights: Loader, config: TrainedConfig) -> None:
        self.input_norm = Norm(weights / "input_layernorm", config.eps)
        self.mlp_norm = Norm(weights / "post_attention_layernorm", config.eps)
        self.attention, self.mlp = Projections(weights / "self_attn", config.heads, config.eps), Mlp(weights / "mlp")


class Backbone:
    """The drafter's transformer layers, which drafting and training share."""

    def __init__(self, config: DSparkConfig, weights: Loader) -> None:
        self.config, self.kernels, eps = config, weights.kernels, config.eps
        rotary = config.rotary
        self.frequencies, self.gain = self.kernels.put(rotary.frequencies), rotary.gain
        self.fc, self.context_norm = weights.matrix("fc"), Norm(weights / "hidden_norm", eps)
        layers = [weights / "layers" / layer for layer in range(config.depth)]
        self.layers = [Layer(layer, config) for layer in layers]
        self.around: list[list[Around]] = [
            [Convolution(layer / name) if config.conv_taps else unconvolved for name in ("attention_conv", "mlp_conv")]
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
            (layer.attention.rotate(keys, layer.attention.k_norm, angles), values)
            for layer, keys, values in zip(self.layers, parts[0::2], parts[1::2], strict=True)
        ]

    def block(self, x: Tensor, positions: Tensor, attend: Attend, slots: int, after: After | None = None) -> Tensor:
        """Returns the final hidden state of every slot, from the embeddings of the anchors and mask tokens."""
        angles = self.kernels.angles(positions, self.frequencies, self.gain)

        def attention(index: int, x: Tensor, residual: Tensor | None) -> Rows:
            projections = self.layers[index].attention
            return projections.merge(attend(index, *projections.split(x, angles)), residual)

        rows: Rows = x
        for index, layer in enumerate(self.layers):
            around_attention, around_mlp = self.around[index]
            x, normed = layer.input_norm.after(rows)
            x, normed = layer.mlp_norm.after(around_attention(partial(attention, index), normed, x, slots))
            rows = around_mlp(layer.mlp, normed, x, slots)
            rows = after(index, rows) if after else rows
        return self.norm.after(rows)[1]
