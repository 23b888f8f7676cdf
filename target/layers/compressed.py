"""DeepSeek V4's attention: a window of recent rows, and beyond it one pooled row for each block of tokens."""

from dataclasses import dataclass

import torch
from torch import Tensor

from target.checkpoint.hf import Shapes
from target.checkpoint.narrow import narrow
from target.checkpoint.weight import Weight
from target.kernels.fusions import HeadNorms, Norming, Pooled, Rows
from target.kernels.loader import Loader
from target.kernels.matrix import Stack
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
        seen, to = (step.batch.visible, step.view.maps[window]), Pooled(self.norm.norming, frequencies, pool)
        self.kernels.fused.compress(states, self.bias, *seen, len(self.bias) == SPARSE, pooling, to)


class CompressedAttention:
    """One vector is a row's key and its value for every head, so each head's output is rotated back."""

    bf16 = False

    def __init__(self, weights: Loader, sizes: CompressedSizes, ratio: int, frequencies: Tensor) -> None:
        self.kernels, self.sizes, self.ratio, self.pools = weights.kernels, sizes, ratio, sizes.pools(ratio)
        self.frequencies, self.backwards = self.kernels.put(frequencies), self.kernels.put(-frequencies)
        states = (f"{name}.{part}_proj" for name in sizes.compressed(ratio) for part in ("kv", "gate"))
        self.down, self.query = weights.matrix("q_a_proj", "kv_proj", *states), weights.matrix("q_b_proj")
        self.norms = HeadNorms(weights.vector("q_a_norm.weight"), weights.vector("kv_norm.weight"), sizes.eps)
        self.head_norm = Norming(self.kernels.put(torch.ones(sizes.dim)), sizes.eps)
        self.sinks, self.out = weights.vector("sinks"), weights.matrix("o_b_proj")
        self.by_group = weights.join(by_group(weights.weight("o_a_proj"), sizes.groups))
        self.compressors = [Compressor(weights / name, sizes.eps) for name in sizes.compressed(ratio)]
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

    def remember(self, x: Tensor, step: Step, pools: list[Tensor], down: Rows | None = None) -> Tensor:
        """Caches these rows and the blocks that they finish, and returns their query latents. `down` is x's product."""
        fused, window = self.kernels.fused, self.pools[1].window if self.ratio else 0
        cached, states = (pools[0], self._slots(step, self.sizes.window)), None
        if self.ratio:
            states = pools[1], self._slots(step, window)
        down = fused.project(x, self.down) if down is None else down
        latent = fused.latents(down, self.norms, self._angles(step), True, *cached, False, states)
        if self.ratio:
            held = pools[1].split([2 * compressor.bias.shape[1] for compressor in self.compressors], 2)
            for compressor, own, pool, kind in zip(self.compressors, held, pools[::2], self.pools[::2], strict=True):
                compressor(own, step, window, self.frequencies, pool, step.view.capacity.pooling(kind))
        return latent

    def _select(self, weights: Tensor, latent: Tensor, step: Step, keys: Tensor) -> Tensor:
        """It omits the published score's positive constant, which changes no rank."""
        ops, sizes, pooling = self.kernels, self.sizes, step.view.capacity.pooling(self.pools[2])
        q = ops.fused.rotate(ops.fused.project(latent, self.index_query), sizes.index_heads, None, self._angles(step))
        return ops.index(q, weights, keys, step.batch.visible, sizes.index_top_k, pooling)

    def __call__(self, x: Tensor, residual: Tensor, step: Step, pools: list[Tensor]) -> Rows:
        ops, fused, sizes, batch = self.kernels, self.kernels.fused, self.sizes, step.batch
        recent = step.view.maps[sizes.window]
        keys = sizes.window + step.slots, step.view.capacity.pooling(self.pools[0])
        if self.ratio == SPARSE:
            weights, down = fused.scores(x, self.index_weights, self.down)
            latent = self.remember(x, step, pools, down)
            selection = self._select(weights, latent, step, pools[2])
            seen = ops.visible(Visible(batch.pages, batch.ranges, selection), recent, *keys)
        else:
            latent = self.remember(x, step, pools)
            seen = step.once(keys, lambda: ops.visible(batch.visible, recent, *keys))
        q = fused.rotate(fused.project(latent, self.query), sizes.heads, self.head_norm, self._angles(step))
        heads = ops.attend(q, pools[0], seen[0], seen[1], self.sinks, sizes.dim**-0.5).flatten(1)
        groups = fused.rotate(heads, sizes.heads, None, self._angles(step, back=True)).view(len(x), sizes.groups, -1)
        return fused.project(ops.grouped(groups, self.by_group).flatten(1), self.out, residual)
