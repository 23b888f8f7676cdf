"""DeepSeek V4's attention: a window of recent rows, and beyond it one pooled row for each block of tokens."""

from dataclasses import dataclass

import torch
from torch import Tensor

from target.checkpoint.hf import Shapes
from target.checkpoint.narrow import narrow
from target.checkpoint.weight import Weight
from target.kernels.fusions import Rows
from target.kernels.loader import Loader
from target.kernels.matrix import Stack
from target.kernels.ops import Kernels
from target.layers.common import Norm, under
from target.layers.decoder import Step
from target.state.pools import Pool
from target.step.batch import Pooling, Visible

SPARSE, HEAVY = 4, 128  # the two ratios. Blocks of the first overlap, and an indexer chooses among them.


@dataclass(frozen=True)
class CompressedSizes:
    """The dimensions of compressed attention and its indexer."""

    hidden: int
    heads: int
    dim: int
    q_rank: int
    groups: int
    o_rank: int
    window: int
    index_heads: int
    index_dim: int
    index_top_k: int
    eps: float

    def compressed(self, ratio: int) -> dict[str, int]:
        """Returns the name and row size of each of a layer's compressors."""
        own = {"compressor": self.dim} if ratio else {}
        return own | ({"compressor.indexer": self.index_dim} if ratio == SPARSE else {})

    def pools(self, ratio: int) -> list[Pool]:
        """Returns the pools of the rows that attention sees, the compressors' states, and the indexer's keys."""
        blocks = 1 + (ratio == SPARSE)
        states = Pool(1, 2 * blocks * sum(self.compressed(ratio).values()), 0, blocks * ratio, exact=True)
        pools = [Pool(1, self.dim, ratio, self.window), states, Pool(1, self.index_dim, ratio)]
        return pools[: 1 + len(self.compressed(ratio))]

    @property
    def floats(self) -> int:
        """Activation floats per token, for the memory plan."""
        indexer = 3 * self.index_heads * self.index_dim + 4 * self.index_top_k
        return 4 * self.heads * self.dim + 12 * self.dim + 2 * self.q_rank + self.groups * self.o_rank + indexer

    def shapes(self, ratio: int) -> Shapes:
        shapes: Shapes = {
            "q_a_proj.weight": (self.q_rank, self.hidden),
            "q_a_norm.weight": (self.q_rank,),
            "q_b_proj.weight": (self.heads * self.dim, self.q_rank),
            "kv_proj.weight": (self.dim, self.hidden),
            "kv_norm.weight": (self.dim,),
            "sinks": (self.heads,),
            "o_a_proj.weight": (self.groups * self.o_rank, self.heads * self.dim // self.groups),
            "o_b_proj.weight": (self.hidden, self.groups * self.o_rank),
        }
        for name, dim in self.compressed(ratio).items():
            width = dim * (1 + (ratio == SPARSE))
            matrices: Shapes = dict.fromkeys(["kv_proj.weight", "gate_proj.weight"], (width, self.hidden))
            shapes |= under(name, matrices | {"position_bias": (ratio, width), "kv_norm.weight": (dim,)})
        if ratio == SPARSE:
            shapes["compressor.indexer.q_b_proj.weight"] = (self.index_heads * self.index_dim, self.q_rank)
            shapes["compressor.indexer.scorer.weights_proj.weight"] = (self.index_heads, self.hidden)
        return shapes


def rotated(ops: Kernels, x: Tensor, angles: Tensor) -> Tensor:
    """Rotates the last pairs of each head."""
    plain, last = x.split([x.shape[2] - 2 * angles.shape[2], 2 * angles.shape[2]], 2)
    return ops.concat([plain, ops.rope(last, angles, True)]) if plain.shape[2] else ops.rope(last, angles, True)


def by_group(weight: Weight | Tensor, groups: int) -> Stack:
    """Cuts a matrix into each group's rows. They become floats if a tile of FP8 would straddle two groups."""
    weight = Weight.of(weight)
    rows = weight.rows // groups
    if weight.scales and rows % weight.tile[0]:
        return weight.read().chunk(groups)
    return [narrow(weight, 0, range(group * rows, (group + 1) * rows)) for group in range(groups)]


class Compressor:
    """Pools each finished block into a row, from the values and gates that its tokens left by position."""

    def __init__(self, weights: Loader, eps: float) -> None:
        self.kernels, self.bias = weights.kernels, weights.vector("position_bias")
        self.norm = Norm(weights / "kv_norm", eps)

    def __call__(
        self, states: Tensor, step: Step, window: int, frequencies: Tensor, pool: Tensor, pooling: Pooling
    ) -> None:
        ops, overlaps = self.kernels, len(self.bias) == SPARSE
        rows, places = ops.compress(states, self.bias, step.batch.visible, step.view.maps[window], overlaps, pooling)
        angles = step.once(("pooled angles", window), lambda: ops.angles(places[:, 1], frequencies))
        ops.store(pool, places[:, 0], rotated(ops, self.norm(rows)[:, None], angles))


class CompressedAttention:
    """One vector is a row's key and its value for every head, so each head's output is rotated back."""

    bf16 = False

    def __init__(self, weights: Loader, sizes: CompressedSizes, ratio: int, frequencies: Tensor) -> None:
        self.kernels, self.sizes, self.ratio, self.pools = weights.kernels, sizes, ratio, sizes.pools(ratio)
        self.frequencies, self.backwards, self.ones = map(
            self.kernels.put, (frequencies, -frequencies, torch.ones(sizes.dim))
        )
        self.down, self.key, self.query = (weights.matrix(name) for name in ("q_a_proj", "kv_proj", "q_b_proj"))
        self.q_norm, self.key_norm = (Norm(weights / name, sizes.eps) for name in ("q_a_norm", "kv_norm"))
        self.sinks, self.out = weights.vector("sinks"), weights.matrix("o_b_proj")
        self.by_group = weights.join(by_group(weights.weight("o_a_proj"), sizes.groups))
        self.compressors = [Compressor(weights / name, sizes.eps) for name in sizes.compressed(ratio)]
        if ratio:
            self.states = weights.matrix(
                *(f"{name}.{part}_proj" for name in sizes.compressed(ratio) for part in ("kv", "gate"))
            )
        if ratio == SPARSE:
            self.index_query = weights.matrix("compressor.indexer.q_b_proj")
            self.index_weights = weights.unrounded.matrix("compressor.indexer.scorer.weights_proj")

    def _angles(self, step: Step, back: bool = False) -> Tensor:
        frequencies = self.backwards if back else self.frequencies
        return step.once(
            ("angles", self.ratio > 0, back), lambda: self.kernels.angles(step.batch.positions, frequencies)
        )

    def _slots(self, step: Step, window: int) -> Tensor:
        return step.once(("slots", window), lambda: self.kernels.remap(step.batch.slots, step.view.maps[window]))

    def remember(self, x: Tensor, step: Step, pools: list[Tensor]) -> None:
        """Caches these rows, and the blocks that they finish."""
        ops, window = self.kernels, self.sizes.window
        row = rotated(ops, self.key_norm(ops.linear(x, self.key))[:, None], self._angles(step))
        ops.store(pools[0], self._slots(step, window), row)
        if self.ratio:
            ops.store(pools[1], self._slots(step, window := self.pools[1].window), ops.linear(x, self.states)[:, None])
            states = pools[1].split([2 * compressor.bias.shape[1] for compressor in self.compressors], 2)
            for compressor, own, pool, kind in zip(self.compressors, states, pools[::2], self.pools[::2], strict=True):
                compressor(own, step, window, self.frequencies, pool, step.view.capacity.pooling(kind))

    def _select(self, x: Tensor, latent: Tensor, step: Step, keys: Tensor) -> Tensor:
        """It omits the published score's positive constant, which changes no rank."""
        ops, sizes, batch = self.kernels, self.sizes, step.batch
        q = rotated(ops, ops.linear(latent, self.index_query).unflatten(1, (sizes.index_heads, -1)), self._angles(step))
        weights, pooling = ops.linear(x, self.index_weights), step.view.capacity.pooling(self.pools[2])
        return ops.index(q, weights, keys, batch.visible, sizes.index_top_k, pooling)

    def __call__(self, x: Tensor, residual: Tensor, step: Step, pools: list[Tensor]) -> Rows:
        ops, sizes, batch = self.kernels, self.sizes, step.batch
        self.remember(x, step, pools)
        latent = self.q_norm(ops.linear(x, self.down))
        recent = step.view.maps[sizes.window]
        keys = sizes.window + step.slots, step.view.capacity.pooling(self.pools[0])
        if self.ratio == SPARSE:
            seen = ops.visible(
                Visible(batch.pages, batch.ranges, self._select(x, latent, step, pools[2])), recent, *keys
            )
        else:
            seen = step.once(keys, lambda: ops.visible(batch.visible, recent, *keys))
        q = ops.rms_norm(ops.linear(latent, self.query).unflatten(1, (sizes.heads, -1)), self.ones, sizes.eps)
        heads = ops.attend(rotated(ops, q, self._angles(step)), pools[0], seen[0], seen[1], self.sinks, sizes.dim**-0.5)
        groups = rotated(ops, heads, self._angles(step, back=True)).view(len(x), sizes.groups, -1)
        return ops.fused.project(ops.grouped(groups, self.by_group).flatten(1), self.out, residual)
