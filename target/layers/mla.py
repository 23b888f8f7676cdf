"""Multi-head latent attention in absorbed form, and the DSA indexer that makes it sparse."""

from dataclasses import dataclass

from torch import Tensor

from target.checkpoint.config import Config
from target.checkpoint.hf import Shapes
from target.checkpoint.weight import read
from target.kernels.fusions import HeadNorms, Rows
from target.kernels.loader import Loader
from target.kernels.matrix import Matrix
from target.layers.decoder import Step
from target.layers.rotary import score_gain
from target.state.pools import Pool

INDEX_NORM_EPS = 1e-6


@dataclass(frozen=True)
class LatentSizes:
    """The dimensions and weight layout of multi-head latent attention (MLA) and its indexer."""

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
    # How the key and value matrices are stored: `joined`, as released; `split`, as GGUF has them; or `absorbed`,
    # with the keys' inside the queries' and the values' as wide as a whole cache row.
    kv_b: str = "joined"
    score_gain: float = 1.0

    @classmethod
    def read(cls, config: Config, eps: float, rotates: bool = True) -> "LatentSizes":
        keys = "hidden_size num_attention_heads q_lora_rank kv_lora_rank qk_nope_head_dim v_head_dim"
        hidden, heads, q_rank, kv_rank, nope, value = map(config.size, keys.split())
        rope = config.size("qk_rope_head_dim") if rotates else 0
        index = config.size("index_n_heads"), config.size("index_head_dim", least=rope or 1), config.size("index_topk")
        interleaved = config.get("rope_interleave", bool, True), config.get("indexer_rope_interleave", bool, True)
        kv_b = config.section("gguf").get("kv_b", str, "joined")
        return cls(
            hidden, heads, q_rank, kv_rank, nope, rope, value, *index, *interleaved, eps, kv_b, score_gain(config)
        )

    def pools(self, indexed: bool) -> list[Pool]:
        return [Pool(1, self.kv_rank + self.rope)] + ([Pool(1, self.index_dim)] if indexed else [])

    @property
    def floats(self) -> int:
        """Activation floats per token, for the memory plan."""
        head = self.nope + 3 * self.rope + 2 * self.kv_rank + self.value
        indexer = 2 * self.index_heads * self.index_dim + 4 * self.index_top_k
        return self.heads * head + 2 * (self.q_rank + self.kv_rank + self.rope) + indexer

    def shapes(self) -> Shapes:
        heads, rank = self.heads, self.kv_rank
        layouts: dict[str, Shapes] = {
            "joined": {"kv_b_proj.weight": (heads * (self.nope + self.value), rank)},
            "split": {"k_b_proj.weight": (heads, rank, self.nope), "v_b_proj.weight": (heads, self.value, rank)},
            "absorbed": {"v_b_proj.weight": (heads, self.value, rank + self.rope)},
        }
        return layouts[self.kv_b] | {
            "q_a_proj.weight": (self.q_rank, self.hidden),
            "q_a_layernorm.weight": (self.q_rank,),
            "q_b_proj.weight": (self.heads * (self.nope + self.rope), self.q_rank),
            "kv_a_proj_with_mqa.weight": (self.kv_rank + self.rope, self.hidden),
            "kv_a_layernorm.weight": (self.kv_rank,),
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


def split_kv_b(joined: Tensor, sizes: LatentSizes) -> tuple[Tensor, Tensor]:
    """Returns each head's key matrix, transposed, and value matrix. It takes floats, as FP8's tiles straddle heads."""
    key, value = joined.unflatten(0, (sizes.heads, -1)).split([sizes.nope, sizes.value], 1)
    return key.transpose(1, 2).contiguous(), value.contiguous()


def key_and_value(weights: Loader, sizes: LatentSizes) -> tuple[Matrix | None, Matrix]:
    if sizes.kv_b == "joined":
        key, value = split_kv_b(read(weights.weight("kv_b_proj")), sizes)
        return weights.join(key.unbind()), weights.join(value.unbind())
    stored = weights.join(weights.weight("k_b_proj").unbind()) if sizes.kv_b == "split" else None
    return stored, weights.join(weights.weight("v_b_proj").unbind())


class Indexer:
    """Selects the top-k positions that sparse attention reads, from small keys that it caches itself."""

    def __init__(self, weights: Loader, sizes: LatentSizes) -> None:
        self.kernels, self.sizes = weights.kernels, sizes
        self.query, self.key = weights.matrix("wq_b"), weights.matrix("wk")
        self.norm = weights.vector("k_norm.weight"), weights.vector("k_norm.bias")
        self.head_weights = weights.unrounded.matrix("weights_proj")

    def remember(self, x: Tensor, step: Step, pool: Tensor) -> None:
        ops = self.kernels
        key = ops.layer_norm(ops.linear(x, self.key), *self.norm, INDEX_NORM_EPS)
        ops.store(pool, step.batch.slots, ops.rope(key[:, None], step.angles, self.sizes.index_interleaved))

    def __call__(self, x: Tensor, q_latent: Tensor, step: Step, pool: Tensor) -> Tensor:
        """Returns each row's selection. It omits the published score's two positive constants, which change no rank."""
        ops, sizes, batch = self.kernels, self.sizes, step.batch
        q = ops.linear(q_latent, self.query).unflatten(1, (sizes.index_heads, -1))
        q = ops.rope(q, step.angles, sizes.index_interleaved)
        weights = ops.linear(x, self.head_weights)
        return ops.fused.index(q, weights, pool, batch.visible, sizes.index_top_k)


class LatentAttention:
    """Caches one [latent, rope] row a token. The key and value matrices apply to the query and the output instead."""

    def __init__(self, weights: Loader, sizes: LatentSizes, indexed: bool) -> None:
        self.kernels, self.sizes = weights.kernels, sizes
        self.down = weights.matrix("q_a_proj", "kv_a_proj_with_mqa")
        self.norms = HeadNorms(
            weights.vector("q_a_layernorm.weight"), weights.vector("kv_a_layernorm.weight"), sizes.eps
        )
        self.query = weights.matrix("q_b_proj")
        self.key, self.value = key_and_value(weights, sizes)
        self.out = weights.matrix("o_proj")
        self.indexer = Indexer(weights / "indexer", sizes) if indexed else None
        takes_bf16 = self.kernels.fused.takes_bf16
        self.bf16, self.bf16_latent = (not indexed and takes_bf16(matrix) for matrix in (self.down, self.query))

    def remember(self, x: Tensor, step: Step, pools: list[Tensor]) -> Tensor:
        """Caches these rows, and returns their normed query latents."""
        fused, slots, angles = self.kernels.fused, step.batch.slots, (step.angles, self.sizes.interleaved)
        q_latent = fused.latents(fused.project(x, self.down), self.norms, *angles, pools[0], slots, self.bf16_latent)
        if self.indexer and step.indexes:
            self.indexer.remember(x, step, pools[1])
        return q_latent

    def __call__(self, x: Tensor, residual: Tensor, step: Step, pools: list[Tensor]) -> Rows:
        fused, sizes, batch = self.kernels.fused, self.sizes, step.batch
        q_latent = self.remember(x, step, pools)
        if self.indexer and step.indexes:
            step.selection = self.indexer(x, q_latent, step, pools[1])
        q = fused.absorb(fused.project(q_latent, self.query), self.key, sizes.heads, step.angles, sizes.interleaved)
        scale = sizes.score_gain * (sizes.nope + sizes.rope) ** -0.5  # of the real head, not of the cache row
        seen = pools[0], self.value[0].inputs, batch.visible._replace(selection=step.selection)
        attended = fused.latent_attention(q, *seen, scale, fused.takes_bf16(self.value))
        values = fused.per_head(attended, self.value, fused.takes_bf16(self.out))
        return fused.project(values.flatten(1), self.out, residual)
