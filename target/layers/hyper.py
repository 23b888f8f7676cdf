"""Hyper-connections: several residual streams, which each sublayer reads as one and then mixes."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from torch import Tensor

from target.checkpoint.config import Config
from target.checkpoint.hf import Shapes
from target.kernels.fusions import Fusions, Rows, Sum
from target.kernels.loader import Loader
from target.kernels.ops import Kernels
from target.kernels.reference.deepseek import Mixing
from target.layers.common import Mlp, Norm, under
from target.layers.decoder import Attention, Joined, Step, whole
from target.layers.moe import Experts
from target.layers.residual import Residual

MOST_STREAMS, MOST_ROUNDS = 16, 1000


@dataclass(frozen=True)
class HyperSizes:
    """The streams, and the settings of Sinkhorn's normalisation."""

    hidden: int
    streams: int
    rounds: int
    eps: float
    norm_eps: float

    @classmethod
    def read(cls, config: Config, norm_eps: float) -> "HyperSizes":
        streams, rounds = (
            config.size("hc_mult", least=2, most=MOST_STREAMS),
            config.size("hc_sinkhorn_iters", most=MOST_ROUNDS),
        )
        return cls(config.size("hidden_size"), streams, rounds, config.get("hc_eps", float), norm_eps)

    def layer_shapes(self) -> Shapes:
        return under("attn_hc", self.shapes()) | under("ffn_hc", self.shapes())

    def shapes(self, last: bool = False) -> Shapes:
        """The `last` one only merges the streams."""
        mixes = self.streams if last else self.streams * (2 + self.streams)
        return {"fn": (mixes, self.streams * self.hidden), "base": (mixes,), "scale": (1 if last else 3,)}


class HyperConnection:
    """Weighs the streams [rows, streams * hidden] by their own values."""

    def __init__(self, weights: Loader, sizes: HyperSizes) -> None:
        self.kernels, self.sizes = weights.kernels, sizes
        self.fn = weights.unrounded.join([weights.tensors[f"{weights.prefix}fn"]])
        self.mixing = Mixing(weights.vector("scale"), weights.vector("base"), sizes.rounds, sizes.eps, sizes.norm_eps)

    def merged(self, x: Tensor) -> Tensor:
        ops, streams = self.kernels, x.unflatten(1, (self.sizes.streams, -1))
        weights = ops.sinkhorn(ops.linear(x, self.fn), streams, self.mixing)
        return ops.combine(streams, weights[:, : self.sizes.streams, None])[:, 0]

    def around(self, sublayer: Callable[[Tensor, Tensor], Rows], norm: Norm, x: Tensor) -> Tensor:
        """The sublayer gets the merged streams after the norm, and before it."""
        fused, streams = self.kernels.fused, x.unflatten(1, (self.sizes.streams, -1))
        weights, merged, normed = fused.read_streams(fused.project(x, self.fn), streams, self.mixing, norm.norming)
        weights = weights.unflatten(1, (-1, self.sizes.streams))
        return fused.write_streams(streams, weights[:, 2:], sublayer(normed, merged), weights[:, 1]).flatten(1)


class Streams(Residual):
    """Every stream starts as the embedding. A tap is their mean, and the readout weighs them as a sublayer does."""

    def __init__(self, sizes: HyperSizes) -> None:
        self.sizes, self.streams, self.last_taps = sizes, sizes.streams, sizes.streams + 1

    def shapes(self) -> Shapes:
        return under("hc_head", self.sizes.shapes(last=True))

    def enter(self, ops: Kernels, embedded: Tensor) -> Tensor:
        return ops.concat([embedded] * self.streams)

    def tap(self, ops: Kernels, x: Tensor) -> Tensor:
        return ops.scale(Fusions(ops).total(Sum(x.unflatten(1, (self.streams, -1)))), 1 / self.streams)

    def readout(self, weights: Loader) -> Callable[[Tensor], Tensor]:
        return HyperConnection(weights / "hc_head", self.sizes).merged


class MeanStreams(Streams):
    """The readout is the streams' mean, and so is the last tap."""

    def __init__(self, sizes: HyperSizes) -> None:
        super().__init__(sizes)
        self.last_taps = 0

    def shapes(self) -> Shapes:
        return {}

    def readout(self, weights: Loader) -> Callable[[Tensor], Tensor]:
        return partial(self.tap, weights.kernels)


class HyperLayer(NamedTuple):
    """Attention and then an MLP, each inside a hyper-connection. There is no other residual."""

    attention_streams: HyperConnection
    input_norm: Norm
    attention: Attention
    mlp_streams: HyperConnection
    mlp_norm: Norm
    mlp: Mlp | Experts

    @classmethod
    def of(cls, weights: Loader, sizes: HyperSizes, attention: Attention, mlp: Mlp | Experts) -> "HyperLayer":
        streams = [HyperConnection(weights / name, sizes) for name in ("attn_hc", "ffn_hc")]
        norms = [Norm(weights / name, sizes.norm_eps) for name in ("input_layernorm", "post_attention_layernorm")]
        return cls(streams[0], norms[0], attention, streams[1], norms[1], mlp)

    def __call__(self, rows: Rows, step: Step, pools: list[Tensor], joined: Joined = whole) -> tuple[Tensor, Rows]:
        ops = self.input_norm.kernels
        first = ops.fused.total(rows)
        zeros = step.once("zeros", lambda: ops.zeros(len(first), self.mlp_streams.sizes.hidden))

        def attend(x: Tensor, _: Tensor) -> Rows:
            return joined(lambda onto: self.attention(x, onto, step, pools), zeros)

        def mix(x: Tensor, raw: Tensor) -> Rows:
            hints = (step.batch.tokens, raw) if isinstance(self.mlp, Experts) else ()
            return joined(lambda onto: self.mlp(x, onto, *hints), zeros)

        attended = self.attention_streams.around(attend, self.input_norm, first)
        return first, self.mlp_streams.around(mix, self.mlp_norm, attended)
