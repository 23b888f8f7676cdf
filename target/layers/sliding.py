"""Gemma 4's attention: over a sliding window or the whole text, with normed values, and maybe another layer's cache."""

from dataclasses import dataclass

import torch
from torch import Tensor

from target.checkpoint.hf import Shapes
from target.kernels.fusions import Rows
from target.kernels.loader import Loader
from target.layers.common import Norm
from target.layers.decoder import Step
from target.state.pools import Pool
from target.step.batch import Visible


@dataclass(frozen=True)
class SlidingHeads:
    """The sizes of one kind of layer."""

    hidden: int
    queries: int
    keys: int
    dim: int
    frequencies: Tensor
    window: int  # the tokens that a row sees, itself included, or 0 for all
    keys_are_values: bool  # before the keys' norm and rotation

    @property
    def pools(self) -> list[Pool]:
        return [Pool(self.keys, self.dim, 0 if self.window else 1, self.window)] * 2

    @property
    def floats(self) -> int:
        """Activation floats per token, for the memory plan."""
        return (4 * self.queries + 5 * self.keys) * self.dim

    def parts(self, caches: bool) -> str:
        """Returns the projections of a layer that writes the cache, or of one that only reads it."""
        return "q" if not caches else "qk" if self.keys_are_values else "qkv"

    def shapes(self, caches: bool) -> Shapes:
        heads = {part: self.queries if part == "q" else self.keys for part in self.parts(caches)}
        shapes: Shapes = {f"{part}_proj.weight": (count * self.dim, self.hidden) for part, count in heads.items()}
        shapes |= {f"{part}_norm.weight": (self.dim,) for part in heads if part != "v"}
        return shapes | {"o_proj.weight": (self.hidden, self.queries * self.dim)}


class SlidingAttention:
    """GQA whose scores are not scaled. Unless it `caches`, its pools are those of a layer below."""

    def __init__(self, weights: Loader, heads: SlidingHeads, eps: float, caches: bool) -> None:
        ops = self.kernels = weights.kernels
        self.heads, self.frequencies, self.ones = heads, ops.put(heads.frequencies), ops.put(torch.ones(heads.dim))
        self.inputs, self.out = (
            weights.matrix(*(f"{part}_proj" for part in heads.parts(caches))),
            weights.matrix("o_proj"),
        )
        self.q_norm, self.k_norm = Norm(weights / "q_norm", eps), Norm(weights / "k_norm", eps) if caches else None
        self.bf16 = ops.fused.takes_bf16(self.inputs)

    def _places(self, step: Step) -> tuple[Tensor, Tensor, Visible]:
        """Returns the rows' angles, their slots, and the keys that they see."""
        ops, batch, window = self.kernels, step.batch, self.heads.window
        angles = ops.angles(batch.positions, self.frequencies)
        if not window:
            return angles, batch.slots, batch.visible
        recent = step.view.maps[window]
        return angles, ops.remap(batch.slots, recent), ops.slide(batch.visible, recent, window)

    def __call__(self, x: Tensor, residual: Tensor, step: Step, pools: list[Tensor]) -> Rows:
        ops, heads, (keys, values) = self.kernels, self.heads, pools
        angles, slots, seen = step.once(("places", heads.window), lambda: self._places(step))
        qkv = ops.fused.total(ops.fused.project(x, self.inputs)).unflatten(1, (-1, heads.dim))
        if self.k_norm:
            ops.store(keys, slots, ops.rope(self.k_norm(qkv[:, heads.queries :][:, : heads.keys]), angles, False))
            ops.store(values, slots, ops.rms_norm(qkv[:, -heads.keys :], self.ones, self.k_norm.eps))
        q = ops.rope(self.q_norm(qkv[:, : heads.queries]), angles, False)
        return ops.fused.project(ops.attention(q, keys, values, seen, 1.0).flatten(1), self.out, residual)
