"""A mixture of experts with a sigmoid router and a shared expert."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from torch import Tensor

from target.checkpoint.config import Config
from target.checkpoint.hf import Shapes
from target.checkpoint.loader import Loader
from target.kernels.reference import Kernels
from target.kernels.relay import Relay
from target.models.layers import Mlp, under


@dataclass(frozen=True)
class ExpertSizes:
    hidden: int
    width: int
    routed: int
    shared: int
    top_k: int
    scale: float
    normalise: bool
    held: range | None = None  # where the experts are shared out, this process's

    @classmethod
    def read(cls, config: Config) -> "ExpertSizes":
        config.require("scoring_func", "sigmoid")
        config.require("n_group", 1)
        top_k = config.size("num_experts_per_tok")
        return cls(
            config.size("hidden_size"),
            config.size("moe_intermediate_size"),
            config.size("n_routed_experts", least=top_k),
            config.size("n_shared_experts", least=0),
            top_k,
            config.get("routed_scaling_factor", float),
            config.get("norm_topk_prob", bool, True),
        )

    @property
    def floats(self) -> int:
        """Of working memory, for each row."""
        return self.top_k * self.hidden + 3 * self.width * (self.top_k + self.shared) + 2 * self.routed

    def shapes(self) -> Shapes:
        shapes: Shapes = {"gate.weight": (self.routed, self.hidden), "gate.e_score_correction_bias": (self.routed,)}
        for expert in self.held or range(self.routed):
            shapes |= under(f"experts.{expert}", Mlp.shapes(self.hidden, self.width))
        if self.shared:
            shapes |= under("shared_experts", Mlp.shapes(self.hidden, self.width * self.shared))
        return shapes


class Elsewhere(NamedTuple):
    """Another back end, for the routed experts."""

    kernels: Kernels
    relay: Relay


class Experts:
    def __init__(self, weights: Loader, sizes: ExpertSizes, elsewhere: Elsewhere | None = None) -> None:
        self.kernels, self.sizes, self.elsewhere = weights.kernels, sizes, elsewhere
        self.router = weights.unrounded.matrix("gate")
        self.bias = weights.vector("gate.e_score_correction_bias")
        self.shared = Mlp(weights / "shared_experts") if sizes.shared else None
        weights = replace(weights, kernels=elsewhere.kernels) if elsewhere else weights
        experts = [weights / "experts" / expert for expert in sizes.held or range(sizes.routed)]
        gate, up, down = ([expert.weight(f"{part}_proj") for expert in experts] for part in ("gate", "up", "down"))
        self.gate_up, self.down = weights.join(gate, up), weights.join(down)

    def __call__(self, x: Tensor, residual: Tensor) -> Tensor:
        ops, sizes = self.kernels, self.sizes
        ids, weights = ops.route(ops.linear(x, self.router), self.bias, sizes.top_k, sizes.scale, sizes.normalise)
        residual = self.shared(x, residual) if self.shared else residual
        if not self.elsewhere:
            return self._routed(ops, x, ids, weights, residual)
        there, relay = self.elsewhere
        return relay.send([self._routed(there, *relay.send([x, ids, weights, residual], there))], ops)[0]

    def _routed(self, ops: Kernels, x: Tensor, ids: Tensor, weights: Tensor, residual: Tensor) -> Tensor:
        first = self.sizes.held.start if self.sizes.held else None
        inner = ops.swiglu(ops.grouped(x[:, None], self.gate_up, ids, first))
        return ops.mix(ops.grouped(inner, self.down, ids, first), weights, residual)
