"""The norm and the MLP, which every model family and drafter shares."""

from torch import Tensor

from target.checkpoint.hf import Shapes
from target.kernels.fusions import Activation, Norming, Rows
from target.kernels.loader import Loader


def under(prefix: str, shapes: Shapes) -> Shapes:
    return {f"{prefix}.{name}": shape for name, shape in shapes.items()}


def layer_shapes(hidden: int, attention: Shapes, mlp: Shapes, mixer: str = "self_attn") -> Shapes:
    norms: Shapes = {"input_layernorm.weight": (hidden,), "post_attention_layernorm.weight": (hidden,)}
    return norms | under(mixer, attention) | under("mlp", mlp)


class Norm:
    """RMSNorm with a learned weight."""

    def __init__(self, weights: Loader, eps: float) -> None:
        self.kernels, self.weight, self.eps = weights.kernels, weights.vector("weight"), eps

    def __call__(self, x: Tensor) -> Tensor:
        return self.kernels.rms_norm(x, self.weight, self.eps)

    @property
    def norming(self) -> Norming:
        return Norming(self.weight, self.eps)

    def after(self, x: Rows, bf16: bool = False) -> tuple[Tensor, Tensor]:
        """Adds up a sublayer's result, and returns it with its norm."""
        return self.kernels.fused.add_norm(x, self.weight, self.eps, bf16)


class Mlp:
    """A gated feed-forward block, which adds its output to the residual."""

    @staticmethod
    def shapes(hidden: int, width: int) -> Shapes:
        return {
            "gate_proj.weight": (width, hidden),
            "up_proj.weight": (width, hidden),
            "down_proj.weight": (hidden, width),
        }

    def __init__(self, weights: Loader, limit: float = 0, gelu: bool = False) -> None:
        self.kernels = weights.kernels
        self.gate_up, self.down = weights.matrix("gate_proj", "up_proj"), weights.matrix("down_proj")
        self.bf16 = self.kernels.fused.takes_bf16(self.gate_up)
        self.activation = Activation(self.kernels.fused.takes_bf16(self.down), limit, gelu)

    def __call__(self, x: Tensor, residual: Tensor | None) -> Rows:
        fused = self.kernels.fused
        return fused.project(fused.activate(fused.project(x, self.gate_up), self.activation), self.down, residual)
