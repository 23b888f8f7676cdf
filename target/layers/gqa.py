"""Grouped-query attention (GQA)."""

from dataclasses import dataclass

from torch import Tensor

from target.checkpoint.config import Config
from target.checkpoint.hf import Shapes
from target.kernels.fusions import HeadNorms, Rows, Slots
from target.kernels.loader import Loader
from target.layers.common import Norm
from target.layers.decoder import Step
from target.state.pools import Pool


@dataclass(frozen=True)
class Heads:
    """The sizes of grouped-query attention."""

    hidden: int
    queries: int
    keys: int
    dim: int
    normed: bool  # Qwen3 norms each query and key head
    biased: bool
    interleaved: bool = False  # rotary pairs are neighbours
    out_unbiased: bool = False  # Qwen2 biases only the queries, keys and values
    scale: float | None = None  # multiplies the attention scores; None means one over the root of `dim`
    out_scale: float = 1.0
    gated: bool = False  # Qwen3.5 follows each query with a gate for its head's output

    @classmethod
    def read(cls, config: Config, normed: bool) -> "Heads":
        hidden, queries = config.size("hidden_size"), config.size("num_attention_heads")
        keys, dim = config.size("num_key_value_heads", queries), config.size("head_dim", hidden // queries)
        if dim % 2:
            raise config.error(f"rotary heads of width {dim} cannot be paired. Correct 'head_dim'.")
        if queries % keys:
            raise config.error(f"{queries} attention heads cannot share {keys} key-value heads. Correct the counts.")
        interleaved = config.section("gguf").get("interleaved", bool, False)
        return cls(hidden, queries, keys, dim, normed, config.get("attention_bias", bool, False), interleaved)

    @property
    def pools(self) -> list[Pool]:
        return [Pool(self.keys, self.dim)] * 2

    @property
    def floats(self) -> int:
        """Activation floats per token, for the memory plan."""
        return ((4 + 6 * self.gated) * self.queries + 4 * self.keys) * self.dim

    def shapes(self) -> Shapes:
        q, kv = (self.queries * self.dim, self.hidden), (self.keys * self.dim, self.hidden)
        matrices = {"q_proj": (q[0] * (1 + self.gated), q[1]), "k_proj": kv, "v_proj": kv, "o_proj": q[::-1]}
        shapes: Shapes = {f"{name}.weight": shape for name, shape in matrices.items()}
        if self.biased:
            shapes |= {f"{name}.bias": shape[:1] for name, shape in matrices.items()}
            if self.out_unbiased:
                del shapes["o_proj.bias"]
        if self.normed:
            shapes |= {"q_norm.weight": (self.dim,), "k_norm.weight": (self.dim,)}
        return shapes


class Projections:
    """The projections before and after GQA's softmax. The caller decides what the queries attend to."""

    def __init__(self, weights: Loader, heads: Heads, eps: float) -> None:
        self.kernels, self.heads = weights.kernels, heads
        self.scale = heads.dim**-0.5 if heads.scale is None else heads.scale
        names = "q_proj", "k_proj", "v_proj"
        self.qkv, self.qkv_bias = weights.matrix(*names), weights.bias(*names)
        self.out, self.out_bias = weights.matrix("o_proj"), weights.bias("o_proj")
        self.q_norm, self.k_norm = (
            Norm(weights / name, eps) if heads.normed else None for name in ("q_norm", "k_norm")
        )
        self.norms = HeadNorms(self.q_norm.weight, self.k_norm.weight, eps) if self.q_norm and self.k_norm else None
        self.bf16 = self.kernels.fused.takes_bf16(self.qkv)

    def rotate(self, x: Tensor, norm: Norm | None, angles: Tensor) -> Tensor:
        return self.kernels.rope(norm(x) if norm else x, angles, self.heads.interleaved)

    def split(self, x: Tensor, angles: Tensor, cache: Slots | None = None) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the queries, keys and values, each [rows, heads, dim]."""
        fused, heads = self.kernels.fused, self.heads
        qkv = fused.project(x, self.qkv, self.qkv_bias)
        return fused.heads(qkv, (heads.queries, heads.keys), self.norms, angles, heads.interleaved, cache)

    def merge(self, attended: Tensor, residual: Tensor | None) -> Rows:
        ops, scale = self.kernels, self.heads.out_scale
        if self.out_bias is None and scale == 1:
            return ops.fused.project(attended.flatten(1), self.out, residual)
        out = ops.linear(attended.flatten(1), self.out, self.out_bias)
        out = out if scale == 1 else ops.scale(out, scale)
        return out if residual is None else ops.add(out, residual)


class GroupedAttention(Projections):
    """A target layer's GQA, which writes the paged KV cache and attends over it."""

    def remember(self, x: Tensor, step: Step, pools: list[Tensor]) -> Tensor:
        """Caches these rows, and returns their queries."""
        return self.split(x, step.angles, Slots(pools[0], pools[1], step.batch.slots))[0]

    def __call__(self, x: Tensor, residual: Tensor, step: Step, pools: list[Tensor]) -> Rows:
        q = self.remember(x, step, pools)
        return self.merge(self.kernels.attention(q, pools[0], pools[1], step.batch.visible, self.scale), residual)


class GatedAttention(Projections):
    """GQA whose heads' outputs pass sigmoid gates."""

    def remember(self, x: Tensor, step: Step, pools: list[Tensor]) -> tuple[Tensor, Tensor]:
        """Caches these rows, and returns their queries and gates. Gates are rotated too, in vain, to save a copy."""
        fused, heads, cache = self.kernels.fused, self.heads, Slots(pools[0], pools[1], step.batch.slots)
        qkv, both = fused.total(fused.project(x, self.qkv, self.qkv_bias)), 2 * heads.queries
        q, _, _ = fused.heads(qkv, (both, heads.keys), self.norms, step.angles, heads.interleaved, cache)
        return q[:, ::2], qkv.unflatten(1, (-1, heads.dim))[:, 1:both:2]

    def __call__(self, x: Tensor, residual: Tensor, step: Step, pools: list[Tensor]) -> Rows:
        ops, (q, gates) = self.kernels, self.remember(x, step, pools)
        attended = ops.attention(q, pools[0], pools[1], step.batch.visible, self.scale)
        return self.merge(ops.gate("sigmoid", gates, attended), residual)
