"""Recurrent mixers on the gated delta rule: Qwen3.5's Gated DeltaNet, and GLM-5.3's Kimi Delta Attention (KDA)."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor

from target.checkpoint.config import Config
from target.checkpoint.hf import Shapes
from target.kernels.fusions import Rows
from target.kernels.loader import Loader
from target.kernels.reference.recurrent import DeltaRule
from target.layers.common import Norm
from target.layers.decoder import Step
from target.state.pools import Pool
from target.step.batch import Runs

WIDEST_HEAD, MOST_TAPS = 512, 64


def attention_layers(config: Config, depth: int, names: Sequence[str]) -> list[bool]:
    """Returns whether each layer has attention, which goes by any of these `names`. The others are recurrent."""
    if "layer_types" not in config:
        return [(layer + 1) % config.size("full_attention_interval", 4) == 0 for layer in range(depth)]
    kinds = [names[0] if kind in names else kind for kind in config.items("layer_types", str)]
    return Config({"layer_types": kinds}, config.path).flags("layer_types", names[0], "linear_attention", depth)


@dataclass(frozen=True)
class DeltaSizes:
    """The heads of a recurrent layer. Each value head has a matrix [key_dim, value_dim]."""

    hidden: int
    keys: int
    values: int
    key_dim: int
    value_dim: int
    taps: int
    decays: int = 1  # in a head: one, or one for each key channel
    repeat: int = 1  # these three are as in `DeltaRule`
    first: int = 0
    floor: float = 0

    def checked(self, config: Config) -> "DeltaSizes":
        if self.values % self.keys:
            raise config.error(f"{self.values} recurrent heads cannot share {self.keys} key heads. Correct the counts.")
        if max(self.key_dim, self.value_dim) > WIDEST_HEAD or not 2 <= self.taps <= MOST_TAPS:
            raise config.error(
                f"recurrent heads may be {WIDEST_HEAD} wide, and their convolution may have 2 to {MOST_TAPS} taps. "
                f"These are {max(self.key_dim, self.value_dim)} wide, with {self.taps}. Correct the sizes."
            )
        return self

    @property
    def widths(self) -> tuple[int, int]:
        """Of a row's inputs: its queries, keys and values; and its write strengths and decays."""
        return 2 * self.keys * self.key_dim + self.values * self.value_dim, self.values * (1 + self.decays)

    @property
    def pools(self) -> list[Pool]:
        """The convolution's last inputs, the heads' matrices, and the log."""
        history = Pool.recurring(self.taps - 1, self.widths[0])
        matrices = Pool.recurring(self.values, self.key_dim * self.value_dim)
        return [history, matrices, Pool.recurring(1, sum(self.widths), "log")]

    @property
    def floats(self) -> int:
        """Activation floats per token, for the memory plan."""
        return 2 * sum(self.widths) + 4 * self.values * self.value_dim


class DeltaNet(ABC):
    """A family's mixer gives the projections. The recurrence, its log and the gated norm are the same in all."""

    bf16 = False
    gate: str  # the function of the output's gate

    def __init__(self, weights: Loader, sizes: DeltaSizes, norm: Norm, out: str, *convolutions: str) -> None:
        ops = self.kernels = weights.kernels
        self.sizes, self.norm, self.out = sizes, norm, weights.matrix(out)
        self.taps = torch.cat([weights.vector(f"{name}.weight") for name in convolutions]).T.contiguous()
        rates, biases = weights["A_log"].float().exp()[:, None], weights["dt_bias"].float().view(sizes.values, -1)
        decay = ops.put(torch.stack([rates.expand_as(biases), biases], 1).to(ops.dtype))
        self.rule = DeltaRule(decay, sizes.keys, sizes.key_dim, sizes.repeat, sizes.first, sizes.floor)

    @abstractmethod
    def project(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the two inputs of `DeltaSizes.widths`, and the output's gate."""

    def _recur(self, x: Tensor, gates: Tensor, runs: Runs, pools: list[Tensor]) -> Tensor:
        ops = self.kernels
        return ops.delta_rule(ops.short_convolution(x, self.taps, pools[0], runs), gates, pools[1], runs, self.rule)

    def fold(self, runs: Runs, pools: list[Tensor]) -> None:
        """Runs logged rows again, by the same kernels, to keep the states that they end in."""
        x, gates = pools[2][:, 0].split([*self.sizes.widths], 1)
        self._recur(x, gates, runs, pools)

    def __call__(self, x: Tensor, residual: Tensor, step: Step, pools: list[Tensor]) -> Rows:
        ops, (mixed, gates, output_gate) = self.kernels, self.project(x)
        for logged, inputs in zip(pools[2][: len(x), 0].split([*self.sizes.widths], 1), (mixed, gates), strict=True):
            ops.copy(logged, inputs[: len(logged)])
        y = self._recur(mixed, gates, Runs(cast(Tensor, step.view.runs), step.batch.ranges), pools)
        y = ops.gate(self.gate, output_gate.unflatten(1, y.shape[1:]), self.norm(y))
        return ops.fused.project(y.flatten(1), self.out, residual)


class GatedDeltaNet(DeltaNet):
    """Several value heads share a key head, and each has one decay."""

    gate = "silu"

    @staticmethod
    def shapes(sizes: DeltaSizes) -> Shapes:
        keys, values, heads = 2 * sizes.keys * sizes.key_dim, sizes.values * sizes.value_dim, sizes.values
        outputs = {"qk": keys, "v": values, "z": values, "b": heads, "a": heads}
        return {f"in_proj_{name}.weight": (size, sizes.hidden) for name, size in outputs.items()} | {
            "conv1d_qk.weight": (keys, sizes.taps),
            "conv1d_v.weight": (values, sizes.taps),
            "A_log": (heads,),
            "dt_bias": (heads,),
            "norm.weight": (sizes.value_dim,),
            "out_proj.weight": (sizes.hidden, values),
        }

    def __init__(self, weights: Loader, sizes: DeltaSizes, eps: float) -> None:
        super().__init__(weights, sizes, Norm(weights / "norm", eps), "out_proj", "conv1d_qk", "conv1d_v")
        self.inputs = weights.matrix("in_proj_qk", "in_proj_v", "in_proj_z")
        self.gates = weights.unrounded.matrix("in_proj_b", "in_proj_a")

    def project(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        ops, width = self.kernels, self.sizes.widths[0]
        both = ops.fused.total(ops.fused.project(x, self.inputs))
        return both[:, :width], ops.linear(x, self.gates), both[:, width:]


class KimiDelta(DeltaNet):
    """Each key channel has a decay of its own. That and the output's gate come from products of low rank."""

    gate = "sigmoid"

    @staticmethod
    def shapes(sizes: DeltaSizes) -> Shapes:
        hidden, dim, width = sizes.hidden, sizes.key_dim, sizes.values * sizes.key_dim
        return {
            **{f"{part}_proj.weight": (width, hidden) for part in "qkv"},
            **{f"{part}_conv1d.weight": (width, sizes.taps) for part in "qkv"},
            **{f"{part}_a_proj.weight": (dim, hidden) for part in "fg"},
            **{f"{part}_b_proj.weight": (width, dim) for part in "fg"},
            "b_proj.weight": (sizes.values, hidden),
            "A_log": (sizes.values,),
            "dt_bias": (width,),
            "o_norm.weight": (dim,),
            "o_proj.weight": (hidden, width),
        }

    def __init__(self, weights: Loader, sizes: DeltaSizes, eps: float) -> None:
        super().__init__(weights, sizes, Norm(weights / "o_norm", eps), "o_proj", "q_conv1d", "k_conv1d", "v_conv1d")
        self.inputs = weights.matrix("q_proj", "k_proj", "v_proj")
        self.down = weights.unrounded.matrix("b_proj", "f_a_proj", "g_a_proj")
        self.decay_up, self.gate_up = (weights.unrounded.matrix(name) for name in ("f_b_proj", "g_b_proj"))

    def project(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        ops, sizes = self.kernels, self.sizes
        strengths, decays, gates = ops.linear(x, self.down).split([sizes.values, sizes.key_dim, sizes.key_dim], 1)
        mixed = ops.fused.total(ops.fused.project(x, self.inputs))
        return mixed, ops.concat([strengths, ops.linear(decays, self.decay_up)]), ops.linear(gates, self.gate_up)
