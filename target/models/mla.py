"""Multi-head latent attention in absorbed form, and the DSA indexer that makes it sparse."""

from dataclasses import dataclass

from torch import Tensor

from target.checkpoint.config import Config
from target.checkpoint.hf import Shapes
from target.checkpoint.loader import Loader
from target.models.decoder import Step
from target.models.layers import Norm

INDEX_NORM_EPS = 1e-6


@dataclass(frozen=True)
class LatentSizes:
    hidden: int
    heads: int
    q_rank: int
    kv_rank: int
    nope: int
    rope: int
    value: int
    index_heads: int
    index_dim: int
    index_top_k: int
    interleaved: bool
    index_interleaved: bool
    eps: float  # of the two latent norms

    @classmethod
    def read(cls, config: Config, eps: float) -> "LatentSizes":
        keys = "hidden_size num_attention_heads q_lora_rank kv_lora_rank qk_nope_head_dim qk_rope_head_dim v_head_dim"
        hidden, heads, q_rank, kv_rank, nope, rope, value = map(config.size, keys.split())
        index = config.size("index_n_heads"), config.size("index_head_dim", least=rope), config.size("index_topk")
        interleaved = config.get("rope_interleave", bool, True), config.get("indexer_rope_interleave", bool, True)
        return cls(hidden, heads, q_rank, kv_rank, nope, rope, value, *index, *interleaved, eps)

    def shapes(self) -> Shapes:
        return {
            "q_a_proj.weight": (self.q_rank, self.hidden),
            "q_a_layernorm.weight": (self.q_rank,),
            "q_b_proj.weight": (self.heads * (self.nope + self.rope), self.q_rank),
            "kv_a_proj_with_mqa.weight": (self.kv_rank + self.rope, self.hidden),
            "kv_a_layernorm.weight": (self.kv_rank,),
            "kv_b_proj.weight": (self.heads * (self.nope + self.value), self.kv_rank),
            "o_proj.weight": (self.hidden, self.heads * self.value),
        }

    def indexer_shapes(self) -> Shapes:
        return {
            "indexer.wq_b.weight": (self.index_heads * self.index_dim, self.q_rank),
            "indexer.wk.weight": (self.index_dim, self.hidden),
            "indexer.k_norm.weight": (self.index_dim,),
            "indexer.k_norm.bias": (self.index_dim,),
            "indexer.weights_proj.weight": (self.index_heads, self.hidden),
        }


class Indexer:
    def __init__(self, weights: Loader, sizes: LatentSizes) -> None:
        self.kernels, self.sizes = weights.kernels, sizes
        self.query, self.key = weights.matrix("wq_b"), weights.matrix("wk")
        self.norm = weights.vector("k_norm.weight"), weights.vector("k_norm.bias")
        self.head_weights = self.kernels.pack(weights["weights_proj.weight"], "none")

    def __call__(self, x: Tensor, q_latent: Tensor, step: Step, pool: Tensor) -> Tensor:
        """The published score has two more factors. Both are positive constants, so the ranking is the same."""
        ops, sizes, batch = self.kernels, self.sizes, step.batch
        key = ops.layer_norm(ops.linear(x, self.key), *self.norm, INDEX_NORM_EPS)
        ops.store(pool, batch.slots, ops.rope(key[:, None], step.angles, sizes.index_interleaved))
        q = ops.linear(q_latent, self.query).unflatten(1, (sizes.index_heads, -1))
        q = ops.rope(q, step.angles, sizes.index_interleaved)
        return ops.index(q, ops.linear(x, self.head_weights), pool, batch.pages, batch.reach, sizes.index_top_k)


class LatentAttention:
    """Caches one [latent, rope] row a token. The key and value matrices apply to the query and the output instead."""

    def __init__(self, weights: Loader, sizes: LatentSizes, indexed: bool) -> None:
        self.kernels, self.sizes = weights.kernels, sizes
        self.down = weights.matrix("q_a_proj", "kv_a_proj_with_mqa")
        self.q_norm = Norm(weights / "q_a_layernorm", sizes.eps)
        self.kv_norm = Norm(weights / "kv_a_layernorm", sizes.eps)
        self.query = weights.matrix("q_b_proj")
        key, value = weights["kv_b_proj.weight"].unflatten(0, (sizes.heads, -1)).split([sizes.nope, sizes.value], 1)
        self.key, self.value = weights.pack(key.transpose(1, 2)), weights.pack(value)
        self.out = weights.matrix("o_proj")
        self.indexer = Indexer(weights / "indexer", sizes) if indexed else None
        self.pools = [(1, sizes.kv_rank + sizes.rope)] + [(1, sizes.index_dim)] * indexed

    def __call__(self, x: Tensor, residual: Tensor, step: Step, pools: list[Tensor]) -> Tensor:
        ops, sizes, batch, rows = self.kernels, self.sizes, step.batch, pools[0]
        latents, rope_keys = rows.split([sizes.kv_rank, sizes.rope], 2)
        q_latent, latent, k_rope = ops.linear(x, self.down).split([sizes.q_rank, sizes.kv_rank, sizes.rope], 1)
        ops.store(latents, batch.slots, self.kv_norm(latent)[:, None])
        ops.store(rope_keys, batch.slots, ops.rope(k_rope[:, None], step.angles, sizes.interleaved))

        q_latent = self.q_norm(q_latent)
        if self.indexer:
            step.selection = self.indexer(x, q_latent, step, pools[1])
        q_nope, q_rope = (
            ops.linear(q_latent, self.query).unflatten(1, (sizes.heads, -1)).split([sizes.nope, sizes.rope], 2)
        )
        q = ops.concat([ops.grouped(q_nope, self.key), ops.rope(q_rope, step.angles, sizes.interleaved)])
        scale = (sizes.nope + sizes.rope) ** -0.5  # of the real head, not of the cache row
        attended = ops.attention(q, rows, latents, batch.pages, batch.reach, scale, step.selection)
        return ops.linear(ops.grouped(attended, self.value).flatten(1), self.out, residual)
