"""Every kernel operation in plain torch. These twins define the arithmetic; a tuned back end overrides each one.

Operations return new tensors and never branch on a value in Python that a back end would have to record.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from target.batch import PAGE_SIZE
from target.sampling import uniform

Outputs = TypeVar("Outputs")
Q8_BLOCK = 32


@dataclass(frozen=True)
class Matrix:
    """One weight matrix or a stack of them, in the layout of the back end that packed it."""

    data: Tensor
    kind: str  # float32, bfloat16 or q8_0
    outputs: int


def round_q8_0(x: Tensor, stored: bool) -> Tensor:
    """The values that Q8_0 keeps. Stored weights follow ggml: 16-bit scales, and halves round away from zero."""
    blocks = x.unflatten(-1, (-1, Q8_BLOCK))
    scale = blocks.abs().amax(-1, keepdim=True) / 127
    scaled = blocks * torch.where(scale > 1e-30, 1 / scale, 0)
    if stored:
        return ((scaled.double() + 0.5 * scaled.sign()).trunc().to(x.dtype) * scale.half()).flatten(-2)
    return (scaled.round() * scale).flatten(-2)


def slots_of(pages: Tensor, positions: Tensor) -> Tensor:
    return pages[positions // PAGE_SIZE] * PAGE_SIZE + positions % PAGE_SIZE


class Kernels:
    name = "torch"
    tuned = False  # tuned kernels give a row the same bits in any batch; torch does not
    dtype = torch.float32

    def __init__(self, dtype: torch.dtype = torch.float32) -> None:
        self.dtype, self.threads = dtype, torch.get_num_threads()

    def record(self, step: Callable[[], Outputs]) -> Callable[[], Outputs]:
        """Makes `step` repeatable on new values in the same tensors. Its outputs last until the next repeat."""
        return step

    @staticmethod
    def kind_of(weight: Tensor, quant: str) -> str:
        """Rows that do not fill whole blocks stay in floats."""
        if quant == "q8_0" and weight.shape[-1] % Q8_BLOCK == 0:
            return "q8_0"
        return "bfloat16" if weight.dtype == torch.bfloat16 else "float32"

    def pack(self, weight: Tensor, quant: str) -> Matrix:
        """`weight` is [outputs, inputs], or a stack of such."""
        kind = self.kind_of(weight, quant)
        data = round_q8_0(weight.float(), stored=True) if kind == "q8_0" else weight
        return Matrix(data.to(self.dtype), kind, weight.shape[-2])

    def linear(self, x: Tensor, matrix: Matrix, add: Tensor | None = None) -> Tensor:
        """x [rows, inputs] through the matrix, plus a residual or bias. A Q8_0 matrix rounds x too."""
        out = F.linear(round_q8_0(x, stored=False) if matrix.kind == "q8_0" else x, matrix.data)
        return out if add is None else out + add

    def grouped(self, x: Tensor, matrices: Matrix, ids: Tensor | None = None) -> Tensor:
        """out[row, h] = matrices[ids[row, h]] . x[row, h]. Without ids, h uses matrix h. x may have one h for all."""
        x = round_q8_0(x, stored=False) if matrices.kind == "q8_0" else x
        if ids is None:
            return torch.einsum("rhi,hoi->rho", x, matrices.data)
        x, out = x.expand(*ids.shape, -1), x.new_empty(*ids.shape, matrices.outputs)
        for group in ids.unique():
            out[ids == group] = F.linear(x[ids == group], matrices.data[group])
        return out

    def take(self, table: Tensor, ids: Tensor) -> Tensor:
        return F.embedding(ids, table).to(self.dtype)

    def store(self, pool: Tensor, slots: Tensor, x: Tensor) -> None:
        pool[slots] = x

    def concat(self, parts: Sequence[Tensor]) -> Tensor:
        """Along the last axis."""
        return torch.cat(list(parts), -1)

    def add(self, x: Tensor, y: Tensor) -> Tensor:
        return x + y

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * weight

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        return F.layer_norm(x, weight.shape, weight, bias, eps)

    def angles(self, positions: Tensor, frequencies: Tensor, gain: float = 1.0) -> Tensor:
        """[rows, cos and sin, pairs]"""
        angle = positions[:, None].to(self.dtype) * frequencies
        return torch.stack([angle.cos(), angle.sin()], 1) * gain

    def rope(self, x: Tensor, angles: Tensor, interleaved: bool) -> Tensor:
        """Turns the leading pairs of x [rows, heads, dim]: neighbours if interleaved, else one from each half."""
        cos, sin = angles[:, :1], angles[:, 1:]
        turned, rest = x.split([2 * cos.shape[-1], x.shape[-1] - 2 * cos.shape[-1]], -1)
        a, b = (turned[..., 0::2], turned[..., 1::2]) if interleaved else turned.chunk(2, -1)
        pair = [a * cos - b * sin, b * cos + a * sin]
        return torch.cat([torch.stack(pair, -1).flatten(-2), rest] if interleaved else [*pair, rest], -1)

    def swiglu(self, x: Tensor) -> Tensor:
        """The last axis holds the gate, then the value."""
        gate, up = x.chunk(2, -1)
        return F.silu(gate) * up

    def blend(self, gate: Tensor, x: Tensor, other: Tensor | None = None) -> Tensor:
        """A share sigmoid(gate) of x, and the rest of `other` (zero if absent)."""
        share = gate.sigmoid()
        return share * x if other is None else share * x + (1 - share) * other

    def tanh(self, x: Tensor) -> Tensor:
        return x.tanh()

    def route(self, logits: Tensor, bias: Tensor, top_k: int, scale: float, normalise: bool) -> tuple[Tensor, Tensor]:
        """Expert ids and weights [rows, top_k]. The bias chooses but does not weigh; ties take the lowest id."""
        scores = logits.sigmoid()
        ids = (scores + bias).argsort(dim=-1, descending=True, stable=True)[:, :top_k]
        weights = scores.gather(1, ids)
        return ids, weights / (weights.sum(-1, keepdim=True) + 1e-20 if normalise else 1) * scale

    def mix(self, parts: Tensor, weights: Tensor, add: Tensor) -> Tensor:
        """add + the sum over k of weights[row, k] * parts[row, k]"""
        return add + (weights[..., None] * parts).sum(1)

    def index(self, q: Tensor, weights: Tensor, keys: Tensor, pages: Tensor, reach: Tensor, top_k: int) -> Tensor:
        """Each row's top_k positions by the sum over heads of weight * relu(q . key), rising, padded with -1."""
        selection = torch.full((len(q), top_k), -1)
        for row, (request, _, stop) in enumerate(reach.tolist()):
            scores = weights[row] @ (q[row] @ keys[slots_of(pages[request], torch.arange(stop)), 0].T).relu()
            best = scores.argsort(descending=True, stable=True)[:top_k]
            selection[row, : len(best)] = best.sort().values
        return selection

    def attention(
        self,
        q: Tensor,
        keys: Tensor,
        values: Tensor,
        pages: Tensor,
        reach: Tensor,
        scale: float,
        selection: Tensor | None = None,
    ) -> Tensor:
        """q [rows, heads, dim] over pools [slots, kv heads, dim], within `reach` or at the selected positions."""
        out = q.new_empty(*q.shape[:2], values.shape[2])
        for request in reach[:, 0].unique():
            rows = reach[:, 0] == request
            positions = torch.arange(int(reach[rows, 1].min()), int(reach[rows, 2].max()))
            seen = (positions >= reach[rows, 1:2]) & (positions < reach[rows, 2:])
            if selection is not None:
                chosen = torch.zeros(len(seen), len(positions) + 1, dtype=torch.bool)
                seen = chosen.scatter(1, selection[rows] + 1, True)[:, 1:]
            slots = slots_of(pages[request], positions)
            scores = torch.einsum("rkgd,pkd->kgrp", q[rows].unflatten(1, (keys.shape[1], -1)), keys[slots]) * scale
            weights = scores.masked_fill(~seen, -torch.inf).softmax(-1)
            out[rows] = torch.einsum("kgrp,pkd->rkgd", weights, values[slots]).flatten(1, 2)
        return out

    def distribution(self, logits: Tensor, filters: Tensor) -> Tensor:
        """Probabilities after each row's temperature, top-k and top-p. Ties at a cutoff stay."""
        out = torch.zeros_like(logits)
        for row, (temperature, top_k, top_p) in enumerate(filters.tolist()):
            if temperature == 0:
                out[row, logits[row].argmax()] = 1
                continue
            weights = ((logits[row] - logits[row].max()) / temperature).exp()
            if 0 < top_k < len(weights):
                weights = weights * (weights >= weights.topk(int(top_k)).values[-1])
            if top_p < 1:
                ranked = weights.sort(descending=True).values
                mass = ranked.cumsum(0)
                weights = weights * (weights >= ranked[(mass < top_p * mass[-1]).sum()])
            out[row] = weights / weights.sum()
        return out

    def sample(self, logits: Tensor, filters: Tensor, keys: Tensor, ids: Tensor | None = None) -> Tensor:
        """One token a row, by Gumbel noise under that row's key. `ids` names the columns of a reduced vocabulary."""
        ids = torch.arange(logits.shape[1]) if ids is None else ids
        if not filters[:, 0].any():
            return ids[logits.argmax(-1)]
        noise = -np.log(uniform(keys.numpy()[:, None], ids.numpy()))
        return ids[(self.distribution(logits, filters) / torch.from_numpy(noise)).argmax(-1)]
