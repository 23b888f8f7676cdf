"""GLM-5.3's latent attention, which has no rotated part, and whose indexer chooses among pools of tokens."""

from torch import Tensor

from target.checkpoint.hf import Shapes
from target.kernels.fusions import Rows
from target.kernels.loader import Loader
from target.layers.decoder import Step
from target.layers.mla import INDEX_NORM_EPS, Indexer, LatentAttention, LatentSizes
from target.state.pools import Pool
from target.step.batch import Visible


def index_pools(sizes: LatentSizes, ratio: int, drafts: bool) -> list[Pool]:
    """Returns the pools of the tokens' keys and gates, and of the pooled keys.

    A layer that `drafts` keeps every token's, as it may read a text long after the window has moved on.
    """
    return [
        Pool(1, 2 * sizes.index_dim, int(drafts), 0 if drafts else ratio, exact=True),
        Pool(1, sizes.index_dim, ratio),
    ]


def pooling_shapes(sizes: LatentSizes, ratio: int) -> Shapes:
    return {
        "indexer.pool_gate.weight": (sizes.index_dim, sizes.hidden),
        "indexer.position_bias": (ratio, sizes.index_dim),
    }


class PooledIndexer(Indexer):
    """Each finished pool has one key: a softmax over its tokens' keys, in each channel."""

    def __init__(self, weights: Loader, sizes: LatentSizes, pools: list[Pool]) -> None:
        super().__init__(weights, sizes)
        self.gates, self.bias = weights.matrix("pool_gate"), weights.vector("position_bias")
        self.members, self.pooled = pools

    def pool(self, x: Tensor, step: Step, members: Tensor, pooled: Tensor) -> None:
        ops, batch, recent = self.kernels, step.batch, step.view.maps[self.members.window]
        key = ops.layer_norm(ops.linear(x, self.key), *self.norm, INDEX_NORM_EPS)
        slots = step.once("pooled slots", lambda: ops.remap(batch.slots, recent))
        ops.store(members, slots, ops.concat([key, ops.linear(x, self.gates)])[:, None])
        pooling = step.view.capacity.pooling(self.pooled)
        keys, places = ops.compress(members, self.bias, batch.visible, recent, False, pooling)
        ops.store(pooled, places[:, 0], keys[:, None])

    def visible(self, x: Tensor, q_latent: Tensor, step: Step, pooled: Tensor) -> Visible:
        """Returns the tokens of each row's best pools, and those of its unfinished one."""
        ops, sizes, batch, ratio = self.kernels, self.sizes, step.batch, self.pooled.ratio
        q, weights = (
            ops.linear(q_latent, self.query).unflatten(1, (sizes.index_heads, -1)),
            ops.linear(x, self.head_weights),
        )
        best = ops.index(
            q, weights, pooled, batch.visible, sizes.index_top_k // ratio, step.view.capacity.pooling(self.pooled)
        )
        positions, ranges = ops.unpool(best, batch.ranges, ratio)
        return Visible(batch.pages, ranges, positions)


class PooledLatentAttention(LatentAttention):
    """A token caches only its latent. With no `index_pools`, the attention is dense."""

    def __init__(self, weights: Loader, sizes: LatentSizes, index_pools: list[Pool]) -> None:
        super().__init__(weights, sizes, indexed=False)
        self.chooser = PooledIndexer(weights / "indexer", sizes, index_pools) if index_pools else None
        self.bf16 = False

    def remember(self, x: Tensor, step: Step, pools: list[Tensor]) -> Tensor:
        ops, sizes, norms = self.kernels, self.sizes, self.norms
        q_latent, latent = ops.fused.total(ops.fused.project(x, self.down)).split([sizes.q_rank, sizes.kv_rank], 1)
        ops.store(pools[0], step.batch.slots, ops.rms_norm(latent, norms.key, norms.eps)[:, None])
        if self.chooser:
            self.chooser.pool(x, step, pools[1], pools[2])
        return ops.rms_norm(q_latent, norms.query, norms.eps)

    def __call__(self, x: Tensor, residual: Tensor, step: Step, pools: list[Tensor]) -> Rows:
        ops, fused, sizes, q_latent = self.kernels, self.kernels.fused, self.sizes, self.remember(x, step, pools)
        seen = self.chooser.visible(x, q_latent, step, pools[2]) if self.chooser else step.batch.visible
        assert self.key
        q = fused.per_head(
            fused.total(fused.project(q_latent, self.query)).unflatten(1, (sizes.heads, -1)), self.key, False
        )
        values = fused.per_head(ops.attention(q, pools[0], pools[0], seen, sizes.nope**-0.5), self.value, False)
        return fused.project(values.flatten(1), self.out, residual)
