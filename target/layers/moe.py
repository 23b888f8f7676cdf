"""A mixture of experts and its router, with any shared expert."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from torch import Tensor

from target.base.errors import UserError
from target.checkpoint.config import Config
from target.checkpoint.hf import Shapes
from target.checkpoint.scales import scaled
from target.checkpoint.weight import Weight
from target.kernels.fusions import Activation, Dispatch, Routed, Rows
from target.kernels.loader import Loader
from target.kernels.ops import Kernels
from target.kernels.reference.router import Routing
from target.layers.common import Mlp, Norm, under
from target.offload.cache import ExpertCache
from target.offload.experts import CachedExperts
from target.step.piecewise import PiecewiseCapture

EXPERT_COUNTS = "num_local_experts", "num_experts"  # transformers reads either key


@dataclass(frozen=True)
class ExpertSizes:
    """The dimensions and routing settings of one mixture-of-experts layer."""

    hidden: int
    width: int
    routed: int
    shared: int
    top_k: int
    scale: float
    normalise: bool
    score: str  # of the router, which has a bias unless this is a softmax
    groups: int = 1
    kept: int = 1  # the groups that experts may come from
    held: range | None = None  # under tensor parallelism, the experts that this rank holds
    limit: float = 0  # of the activations' inputs
    hashed: int = 0  # the vocabulary, if each token's experts come from a table
    gelu: bool = False
    gated_width: int = 0  # of a shared expert that has its own width, and a sigmoid gate
    scaled: bool = False  # whether each expert's output has a factor

    @classmethod
    def softmax(cls, config: Config, width_key: str, scale: float, normalise: bool) -> "ExpertSizes":
        """Reads the sizes of a mixture with a softmax router and no shared expert."""
        top_k = config.size("num_experts_per_tok")
        routed = config.size(next((key for key in EXPERT_COUNTS if key in config), EXPERT_COUNTS[0]), least=top_k)
        return cls(config.size("hidden_size"), config.size(width_key), routed, 0, top_k, scale, normalise, "softmax")

    @classmethod
    def deepseek(cls, config: Config, score: str) -> "ExpertSizes":
        """Reads the sizes of a mixture under DeepSeek's keys, which GLM has too."""
        top_k, hidden, width = map(config.size, ("num_experts_per_tok", "hidden_size", "moe_intermediate_size"))
        routed, shared = config.size("n_routed_experts", least=top_k), config.size("n_shared_experts", least=0)
        scale, normalise = config.get("routed_scaling_factor", float), config.get("norm_topk_prob", bool, True)
        return cls(hidden, width, routed, shared, top_k, scale, normalise, score)

    @property
    def biased(self) -> bool:
        return self.score != "softmax" and not self.hashed

    @property
    def floats(self) -> int:
        """Activation floats per token, for the memory plan."""
        return (
            self.top_k * self.hidden
            + 3 * self.width * (self.top_k + self.shared)
            + 4 * self.gated_width
            + 2 * self.routed
        )

    def shapes(self) -> Shapes:
        shapes: Shapes = {"gate.weight": (self.routed, self.hidden)}
        if self.hashed:
            shapes["gate.tid2eid"] = (self.hashed, self.top_k)
        if self.biased:
            shapes["gate.e_score_correction_bias"] = (self.routed,)
        for expert in self.held or range(self.routed):
            shapes |= under(f"experts.{expert}", Mlp.shapes(self.hidden, self.width))
        if width := self.gated_width or self.width * self.shared:
            shapes |= under("shared_experts", Mlp.shapes(self.hidden, width))
        if self.gated_width:
            shapes["shared_expert_gate.weight"] = (1, self.hidden)
        if self.scaled:
            shapes["gate.per_expert_scale"] = (self.routed,)
        return shapes


def read_table(weights: Loader, experts: int) -> Tensor:
    if (table := weights["gate.tid2eid"].long()).min() < 0 or table.max() >= experts:
        raise UserError(f"{weights.prefix}gate.tid2eid names experts that the model lacks. Fetch the weights again.")
    return weights.kernels.put(table)


class ExpertOffload(NamedTuple):
    """The back end that runs a layer's routed experts, the capture that sends tensors to it, and any cache."""

    kernels: Kernels
    piecewise: PiecewiseCapture
    cache: ExpertCache | None = None  # if the experts stay on disk


class Experts:
    """A mixture-of-experts MLP: the router, the routed experts and any shared expert."""

    chosen: list[Tensor] | None = None  # while this is a list, it gains the ids that the router chooses
    bf16 = False  # as the router reads float32
    following: "tuple[Norm, Experts] | None" = None  # the next mixture and its input's norm, for prefetching

    def __init__(self, weights: Loader, sizes: ExpertSizes, offload: ExpertOffload | None = None) -> None:
        self.kernels, self.sizes, self.offload = weights.kernels, sizes, offload
        self.router = weights.unrounded.matrix("gate")
        bias = weights.vector("gate.e_score_correction_bias") if sizes.biased else None
        table = read_table(weights, sizes.routed) if sizes.hashed else None
        self.routing = Routing(
            bias, sizes.top_k, sizes.scale, sizes.normalise, sizes.score, sizes.groups, sizes.kept, table
        )
        self.shared = Mlp(weights / "shared_experts", sizes.limit) if sizes.shared or sizes.gated_width else None
        self.shared_gate = weights.unrounded.matrix("shared_expert_gate") if sizes.gated_width else None
        weights = replace(weights, kernels=offload.kernels) if offload else weights
        held, activation = sizes.held or range(sizes.routed), Activation(False, sizes.limit, sizes.gelu)
        experts = [weights / "experts" / expert for expert in held]
        gate, up, down = ([expert.weight(f"{part}_proj") for expert in experts] for part in ("gate", "up", "down"))
        if sizes.scaled:
            factors = weights["gate.per_expert_scale"].float().tolist()
            down = [scaled(Weight.of(matrix), [factors[expert]]) for matrix, expert in zip(down, held, strict=True)]
        self.routed: Routed | CachedExperts
        if offload and offload.cache:
            self.routed = CachedExperts(weights, (gate, up, down), offload.cache, activation)
        else:
            first = sizes.held.start if sizes.held else None
            self.routed = Routed(weights.join(gate, up), weights.join(down), first, activation)

    def precede(self, norm: Norm, other: "Experts") -> None:
        """Has this layer prefetch for the next, if both have their experts on disk and their routers together."""
        if isinstance(self.routed, CachedExperts) and isinstance(other.routed, CachedExperts):
            self.routed.following = other.routed
            self.following = (norm, other) if other.kernels is self.kernels else None

    def __call__(
        self,
        x: Tensor,
        residual: Tensor,
        tokens: Tensor | None = None,
        raw: Tensor | None = None,
        routed_by: Tensor | None = None,
    ) -> Rows:
        """`raw` is x before its norm, if that is not the residual. `routed_by` is the router's input, if not x."""
        ops, fused, shared = self.kernels, self.kernels.fused, self.shared
        logits, gate_up = fused.scores(
            x if routed_by is None else routed_by, self.router, shared.gate_up if shared else None
        )
        here = self.routed if isinstance(self.routed, Routed) and not self.offload else None
        activation = shared.activation if shared and not self.shared_gate else Activation()
        dispatch = fused.dispatch(x, logits, self.routing, self._hashed(tokens), gate_up, activation, here)
        if self.chosen is not None:
            self.chosen.append(dispatch.ids)
        onto: Rows = residual
        if shared and (inner := dispatch.shared) is not None:
            if self.shared_gate:
                inner = ops.gate("sigmoid", ops.linear(x, self.shared_gate), inner)
            onto = fused.project(inner, shared.down, residual)
        if not self.offload:
            return self._mix(ops, x, dispatch, onto)
        there, piecewise, _ = self.offload
        prefetch = self._prefetch_ids(residual if raw is None else raw, tokens)
        leaving = [x, dispatch.ids, dispatch.weights, fused.total(onto), *prefetch]
        x, ids, weights, onto, *prefetch = piecewise.send(leaving, there)
        return piecewise.send([there.fused.total(self._mix(there, x, Dispatch(ids, weights), onto, *prefetch))], ops)[0]

    def _hashed(self, tokens: Tensor | None) -> Tensor | None:
        return tokens if self.sizes.hashed else None

    def _prefetch_ids(self, residual: Tensor, tokens: Tensor | None) -> list[Tensor]:
        """Returns the ids that the next mixture would choose if the residual did not change."""
        if not self.following:
            return []
        ops, (norm, other) = self.kernels, self.following
        ids, _ = ops.route(ops.linear(norm(residual), other.router), other.routing, other._hashed(tokens))
        return [ids]

    def _mix(self, ops: Kernels, x: Tensor, dispatch: Dispatch, onto: Rows, prefetch: Tensor | None = None) -> Rows:
        if isinstance(self.routed, CachedExperts):
            outputs = self.routed(x, dispatch.ids, prefetch)
        else:
            outputs = ops.fused.outputs(x, self.routed, dispatch)
        return ops.fused.mixed(outputs, dispatch.weights, onto)
