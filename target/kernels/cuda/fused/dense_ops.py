"""Launches the fused kernels of every layer: products, and the kernels that add up their segments."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from target.checkpoint.kinds import QUANTIZED, block_of
from target.kernels.cuda.arguments import row_bytes_of, stack_of, strided, terms_of
from target.kernels.cuda.deepseek_ops import Compressed
from target.kernels.cuda.fused import consumers, products
from target.kernels.cuda.sampling_ops import Sampler
from target.kernels.cuda.tiles import FEW, MANY, Tiling, name_of
from target.kernels.fusions import Activation, Fusions, HeadNorms, Norming, Pooled, Rows, Slots, Sum, as_sum
from target.kernels.matrix import Matrix, Part
from target.kernels.reference.deepseek import Mixing
from target.step.batch import Pooling, Visible

TALL = "tall product"  # a variant, which can give way to the usual tile
TALL_KINDS = "f16", "bf16", "fp8"
FLOAT_KINDS = "f32", "f16", "bf16"  # the types that the router's kernel takes


def pairable(*parts: Part) -> bool:
    """Returns whether products with these parts can share a launch, as they take the same tile."""
    return all(part.kind in QUANTIZED and part.factors is None for part in parts)


def router_programs(router: Part | None) -> int:
    return cdiv(router.outputs, products.SCORED.value) if router else 0


class DenseFusions(Fusions):
    """The fused products and norms of a GPU."""

    ops: Sampler

    def _launch(self, name: str, kernel: Any, grid: tuple[int, ...], *arguments: Any) -> None:
        """Launches a kernel that multiplies no matrix, with the warps of the operation `name`."""
        self.ops.launch(kernel, grid, *arguments, num_warps=self.ops.tiles_for(name).warps, enable_fp_fusion=False)

    def _empty(self, bf16: bool, *shape: int) -> Tensor:
        return self.ops.empty(*shape, dtype=torch.bfloat16 if bf16 else None)

    def takes_bf16(self, *readers: Matrix) -> bool:
        parts = (part for matrix in readers for part in matrix)
        return not self.ops.exact and all(part.kind not in ("f32", "f16") and part.factors is None for part in parts)

    def _add_norm(self, x: Sum, out: Tensor | None, normed: Tensor | None, weight: Tensor | None, eps: float) -> None:
        (count, _, dim), (*terms, segments, top_k) = x.segments.shape, terms_of(x)
        arguments = out, normed, *terms, weight, dim, float(eps), segments, top_k, (block := next_power_of_2(dim))
        warps = max(1, min(self.ops.tiles_for("add_norm").warps * (2 if block > 4096 else 1), block // 128))
        self.ops.launch(consumers.add_norm, (count,), *arguments, num_warps=warps, enable_fp_fusion=False)

    def total(self, x: Rows) -> Tensor:
        if isinstance(x, Tensor):
            return x
        self._add_norm(x, out := self.ops.empty(*x.segments.shape[::2]), None, None, 0)
        return out

    def add_norm(self, x: Rows, weight: Tensor, eps: float, bf16: bool) -> tuple[Tensor, Tensor]:
        shape = as_sum(x).segments.shape[::2]
        total, normed = x if isinstance(x, Tensor) else self.ops.empty(*shape), self._empty(bf16, *shape)
        self._add_norm(as_sum(x), None if total is x else total, normed, weight, eps)
        return total, normed

    def activate(self, x: Rows, activation: Activation) -> Tensor:
        if activation.gelu:
            return super().activate(x, activation)
        (count, segments, both), block = (terms := self._segments(x)).shape, self.ops.tiles.block
        out, grid = self._empty(activation.bf16, count, both // 2), (count * cdiv(both // 2, block),)
        arguments = *strided(terms), both // 2, float(activation.limit) or None, segments, block
        self._launch("activate", consumers.activate, grid, out, *arguments)
        return out

    def _segments(self, x: Rows) -> Tensor:
        """Returns the rows as segments alone, for a kernel that takes no other terms."""
        x = as_sum(x)
        return x.segments if x.add is None and x.experts is None else self.total(x)[:, None]

    def heads(
        self,
        qkv: Rows,
        counts: tuple[int, int],
        norms: HeadNorms | None,
        angles: Tensor,
        interleaved: bool,
        cache: Slots | None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        x, sizes, together = as_sum(qkv), [*counts, counts[1]], 4 * self.ops.tiles.heads
        count, segments, width = x.segments.shape
        out = self.ops.empty(count, sum(sizes), dim := width // sum(sizes))
        pools = (cache.keys, cache.values, *strided(cache.slots)[:2]) if cache else (None, None, None, 0)
        self._launch(
            "heads",
            consumers.heads,
            (count, cdiv(sum(sizes), together)),
            *(out, *strided(x.segments), *strided(x.add)[:2], *(norms or (None, None, 0.0)), angles, angles.shape[2]),
            *(*pools, *counts, dim, interleaved, segments, together, next_power_of_2(dim)),
        )
        q, k, v = out.split(sizes, 1)
        return q, k, v

    def latents(
        self,
        x: Rows,
        norms: HeadNorms,
        angles: Tensor,
        interleaved: bool,
        pool: Tensor,
        slots: Tensor,
        bf16: bool,
        states: tuple[Tensor, Tensor] | None = None,
    ) -> Tensor:
        terms, out, width = self._segments(x), self._empty(bf16, len(slots), len(norms.query)), pool.shape[2]
        tensors = out, *strided(terms), *norms, angles, pool, *strided(slots)[:2], *(states or (None, None))
        kept, pairs = states[0].shape[2] if states else 0, angles.shape[2]
        sizes = kept, len(norms.key) == width, len(norms.query), width - 2 * pairs, pairs, interleaved, terms.shape[1]
        grid = len(slots), 3 + cdiv(kept, consumers.STATE_BLOCK.value)
        self._launch("latents", consumers.latents, grid, *tensors, *sizes)
        return out

    def rotate(self, x: Rows, heads: int, norm: Norming | None, angles: Tensor) -> Tensor:
        terms = self._segments(x).unflatten(2, (heads, -1))
        return self.ops.rotated(terms, norm, angles, terms.shape[3] - 2 * angles.shape[2], True)

    def compress(
        self, states: Tensor, bias: Tensor, seen: Visible, recent: Tensor, overlaps: bool, pooling: Pooling, to: Pooled
    ) -> None:
        Compressed.compress(self.ops, states, bias, seen, recent, overlaps, pooling, to)

    def read_streams(self, mixes: Rows, x: Tensor, mixing: Mixing, norm: Norming) -> tuple[Tensor, Tensor, Tensor]:
        weights, merged, normed = self.ops.weighed(self._segments(mixes), x, mixing, norm)
        return weights, merged, normed

    def write_streams(self, x: Tensor, weights: Tensor, y: Rows, post: Tensor) -> Tensor:
        return Compressed.combine(self.ops, x, weights, y, post)

    def _tall_rows(self, matrix: Matrix, part: Part, count: int) -> int:
        """Returns the rows in a tile of this part, if they are more than usual, or else 0."""
        tiles = self.ops.tiles_for(name_of(matrix))
        rows = tiles.tall_rows if pairable(part) else tiles.tall_float_rows if part.kind in TALL_KINDS else 0
        return rows if count > MANY and rows > tiles.wide_rows and TALL not in self.ops.without else 0

    def is_tall(self, matrix: Matrix, count: int) -> bool:
        """Returns whether a dense product has a tile of more rows than usual, and so may take other instructions."""
        return any(self._tall_rows(matrix, part, count) for part in matrix)

    def tiling(self, matrix: Matrix, parts: Matrix, count: int) -> Tiling:
        """Returns the tiling of some parts of a dense matrix. Its segments are those of the whole."""
        tiles, outputs = self.ops.tiles_for(name_of(matrix)), sum(part.outputs for part in matrix)
        tiles = tiles._replace(wide_rows=self._tall_rows(matrix, parts[0], count) or tiles.wide_rows)
        tilings = [self.ops.tiling(replace(part, outputs=outputs), count, 1, None, tiles) for part in parts]
        return max(tilings, key=lambda tiling: tiling.registers)

    def _project(self, x: Tensor, matrix: Matrix, router: Part | None = None, logits: Tensor | None = None) -> Tensor:
        """Returns the product's segments. Two parts share a launch where they can, and a router shares the first."""
        count, segments = len(x), self.tiling(matrix, matrix[:1], len(x)).segments
        out, rest, start = self.ops.empty(count, segments, sum(part.outputs for part in matrix)), matrix, 0
        while rest:
            parts = rest[: 2 if pairable(*rest[:2]) else 1]
            (part, other), tiling = (*parts, None)[:2], self.tiling(matrix, parts, count)
            assert part
            columns = sum(cdiv(each.outputs, tiling.outputs) for each in parts)
            self.ops.launch(
                products.project,
                (cdiv(count, tiling.rows), columns + cdiv(router_programs(router), segments), segments),
                *(*strided(out[..., start:]), *strided(x)[:2], count, tiling.segment),
                *(part.copy, part.stored, part.factors, part.outputs, row_bytes_of(part)),
                *((other.copy, other.stored, other.outputs, row_bytes_of(other)) if other else (None, None, 0, 0)),
                *(logits if router else None, router and router.copy),
                **self.ops.product_options(part, tiling),
                **dict(NEXT_KIND=other and other.kind, NEXT_SIZE=other and block_of(other.kind)[1]),
                **dict(EXPERTS=router and router.outputs, TYPE=router and router.kind),
                **dict(INPUTS=part.inputs, WALK=segments == 1),
            )
            rest, start, router = rest[len(parts) :], start + sum(each.outputs for each in parts), None
        return out

    def project(self, x: Tensor, matrix: Matrix, add: Tensor | None = None) -> Rows:
        out = self._project(x, matrix)
        return Sum(out, None if add is None else add.expand_as(out[:, 0]))

    def scores(self, x: Tensor, router: Matrix, beside: Matrix | None) -> tuple[Tensor, Rows | None]:
        (part,), count = router, len(x)
        if part.kind not in FLOAT_KINDS or part.factors is not None:
            return super().scores(x, router, beside)
        logits = self.ops.empty(count, part.outputs)
        if beside and count <= FEW:
            return logits, Sum(self._project(x, beside, part, logits))
        arguments = logits, *strided(x)[:2], part.copy, count, part.outputs, part.inputs, part.kind, FEW
        self._launch("scores", products.router, (cdiv(count, FEW), router_programs(part)), *arguments)
        return logits, Sum(self._project(x, beside)) if beside else None

    def absorb(self, q: Rows, key: Matrix | None, heads: int, angles: Tensor, interleaved: bool) -> Tensor:
        if key is None:
            return super().absorb(q, key, heads, angles, interleaved)
        (part,), terms, count, pairs = key, self._segments(q), len(angles), angles.shape[2]
        tiling = self.ops.tiling(part, count, heads, None)
        out = self._empty(not self.ops.exact, count, heads, part.outputs + 2 * pairs)
        self.ops.launch(
            products.absorb,
            (cdiv(count, tiling.rows) * heads, cdiv(part.outputs, tiling.outputs) + 1),
            *(out, *strided(terms), angles, count, *stack_of(part), part.factors, row_bytes_of(part)),
            **self.ops.product_options(part, tiling) | dict(maxnreg=255),
            **dict(HEADS=heads, RANK=part.outputs, INPUTS=part.inputs, PAIRS=pairs, INTERLEAVED=interleaved),
            SEGMENTS=terms.shape[1],
        )
        return out

    def per_head(self, x: Tensor, matrices: Matrix, bf16: bool) -> Tensor:
        (part,), (count, heads, _) = matrices, x.shape
        out = self._empty(bf16, count, heads, part.outputs)
        self.ops.multiply_tiles(out, x, part, self.ops.tiling(part, count, heads, None), None)
        return out
