"""Gemma 4's decoder layer, which norms each sublayer's output too, and the embeddings that its layers may have."""

from torch import Tensor

from target.checkpoint.hf import Shapes
from target.kernels.fusions import Rows, Sum
from target.kernels.loader import Loader
from target.layers.common import Mlp, Norm
from target.layers.decoder import Attention, Joined, Step, whole
from target.layers.moe import Experts

NORMS = "input_layernorm", "post_attention_layernorm", "pre_feedforward_layernorm", "post_feedforward_layernorm"
EXPERT_NORMS = (
    "post_feedforward_layernorm_1",
    "pre_feedforward_layernorm_2",
    "post_feedforward_layernorm_2",
    "router_norm",
)


class LayerEmbeddings:
    """Gives each layer an input of its own, from a second table and a projection of the usual embedding."""

    @staticmethod
    def shapes(vocab: int, hidden: int, depth: int, width: int) -> Shapes:
        return {
            "embed_tokens_per_layer.weight": (vocab, depth * width),
            "per_layer_model_projection.weight": (depth * width, hidden),
            "per_layer_projection_norm.weight": (width,),
        }

    def __init__(self, weights: Loader, eps: float) -> None:
        self.kernels, self.norm = weights.kernels, Norm(weights / "per_layer_projection_norm", eps)
        self.table, self.projection = (
            weights.table("embed_tokens_per_layer"),
            weights.matrix("per_layer_model_projection"),
        )

    def __call__(self, tokens: Tensor, embedded: Tensor) -> Tensor:
        ops, width = self.kernels, len(self.norm.weight)
        projected = ops.scale(ops.linear(embedded, self.projection), embedded.shape[1] ** -0.5)
        own = ops.scale(ops.take(self.table, tokens), width**0.5)
        return ops.scale(ops.add(self.norm(projected.unflatten(1, (-1, width))).flatten(1), own), 0.5**0.5)


class SandwichLayer:
    """Attention; an MLP, with any experts beside it; and any input of its own. The result is scaled."""

    @staticmethod
    def shapes(hidden: int, experts: bool, width: int) -> Shapes:
        """`width` is that of its own input."""
        norms = *NORMS, *EXPERT_NORMS * experts, *["post_per_layer_input_norm"] * bool(width)
        own: Shapes = {"per_layer_input_gate.weight": (width, hidden), "per_layer_projection.weight": (hidden, width)}
        return {f"{name}.weight": (hidden,) for name in norms} | (own if width else {}) | {"layer_scalar": (1,)}

    def __init__(self, weights: Loader, eps: float, attention: Attention, experts: Experts | None, own: range) -> None:
        """`own` is its columns of `Step.layer_inputs`."""
        self.kernels, self.attention, self.experts, self.own = weights.kernels, attention, experts, own
        self.dense, self.factor = Mlp(weights / "mlp", gelu=True), float(weights["layer_scalar"])
        self.input_norm, self.attended_norm, self.dense_norm, self.output_norm = (
            Norm(weights / name, eps) for name in NORMS
        )
        self.mlp, self.mlp_norm = experts or self.dense, self.dense_norm
        if experts:
            self.beside_norm, self.experts_norm, self.mixed_norm, self.mlp_norm = (
                Norm(weights / name, eps) for name in EXPERT_NORMS
            )
            self.mlp_norm.weight = self.mlp_norm.weight * experts.sizes.hidden**-0.5
        if own:
            self.own_gate, self.own_out = weights.matrix("per_layer_input_gate"), weights.matrix("per_layer_projection")
            self.own_norm = Norm(weights / "post_per_layer_input_norm", eps)

    def __call__(self, rows: Rows, step: Step, pools: list[Tensor], joined: Joined = whole) -> tuple[Tensor, Rows]:
        ops, (first, normed) = self.kernels, self.input_norm.after(rows, self.attention.bf16)
        zeros = step.once("zeros", lambda: ops.zeros(*first.shape))
        _, attended = self.attended_norm.after(joined(lambda onto: self.attention(normed, onto, step, pools), zeros))
        x, normed = self.dense_norm.after(plus(first, attended), self.dense.bf16)
        y = joined(lambda onto: self.dense(normed, onto), zeros)
        if experts := self.experts:
            mixed = joined(lambda onto: experts(self.experts_norm(x), onto, None, x, self.mlp_norm(x)), zeros)
            y = plus(self.beside_norm.after(y)[1], self.mixed_norm.after(mixed)[1])
        out = ops.add(x, self.output_norm.after(y)[1])
        if self.own and step.layer_inputs is not None:
            inner = ops.gate(
                "gelu", ops.linear(out, self.own_gate), step.layer_inputs[:, self.own.start : self.own.stop]
            )
            out = ops.add(out, self.own_norm(ops.linear(inner, self.own_out)))
        return first, ops.scale(out, self.factor)


def plus(x: Tensor, y: Tensor) -> Rows:
    return Sum(x[:, None], y)
