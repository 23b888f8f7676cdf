"""Launches the fused kernels of routed experts, in CUDA C where it takes their type and otherwise in Triton."""

import torch
from torch import Tensor
from triton import cdiv

from target.checkpoint.kinds import block_of
from target.kernels.cuda import router
from target.kernels.cuda.arguments import routing_of, strided
from target.kernels.cuda.fused import experts
from target.kernels.cuda.fused.dense_ops import DenseFusions
from target.kernels.cuda.tiles import RUN, name_of
from target.kernels.fusions import Activation, Dispatch, Rounded, Routed, Rows, Schedule
from target.kernels.matrix import Part
from target.kernels.reference.router import Routing

CUDA_C = "CUDA C experts"  # a variant, which can give way to Triton's product


class MixtureFusions(DenseFusions):
    """Adds the operations between a router's logits and its experts' outputs."""

    def in_cuda_c(self, held: Routed, gated: bool) -> bool:
        barred = CUDA_C in self.ops.without or self.ops.exact or self.ops.amd or (gated and held.activation.gelu)
        return not barred and experts.takes(held.gate_up if gated else held.down)

    def tile_size(self, held: Routed, count: int, top_k: int) -> int:
        """Returns the pairs in a tile that serves all the experts' matrices."""
        return max(self.ops.tiling(part, count, top_k, count * top_k).rows for part in (*held.gate_up, *held.down))

    def _rounded(self, count: int, inputs: int) -> Rounded:
        runs = inputs // RUN
        return Rounded(self.ops.empty(count, runs, RUN, dtype=torch.int8), self.ops.empty(count, runs))

    def dispatch(
        self,
        x: Tensor,
        logits: Tensor,
        routing: Routing,
        tokens: Tensor | None,
        shared: Rows | None,
        activation: Activation,
        experts: Routed | None,
    ) -> Dispatch:
        ops, count, top_k, block = self.ops, len(logits), routing.top_k, self.ops.tiles.block
        ids, weights = ops.empty(count, top_k, dtype=torch.int64), ops.empty(count, top_k)
        inside, rounded, first, groups, size = None, None, 0, 0, 0
        if experts:
            size, first, groups = self.tile_size(experts, count, top_k), experts.first or 0, experts.down[0].groups
            rounded = self._rounded(*x.shape) if self.in_cuda_c(experts, True) else None
            if count <= router.ROUTED.value and routing.table is None:  # a table may name an expert twice for one token
                inside = Schedule(ops.empty(Schedule.length(count * top_k, groups, size), dtype=torch.int32), size)
        terms = None if shared is None else self._segments(shared)
        segments, width = (0, 0) if terms is None else (terms.shape[1], terms.shape[2] // 2)
        inner = self._empty(activation.bf16, count, width) if width else None
        runs = x.shape[1] // RUN if rounded else 0
        self._launch(
            "dispatch",
            router.route,
            (cdiv(count, router.ROUTED.value) + count * (cdiv(runs, router.RUNS.value) + cdiv(width, block)),),
            *(ids, weights, *routing_of(logits, routing, tokens)),
            *(inside and inside.tiles, first, groups, inside and inside.size),
            *(*(rounded or (None, None)), *strided(x)[:2], runs, inner, *strided(terms), width),
            *(float(activation.limit) or None, segments, block),
        )
        schedule = inside or (ops.schedule(ids, groups, first, size) if experts else None)
        return Dispatch(ids, weights, inner, schedule, rounded)

    def round_inputs(self, x: Tensor) -> Rounded:
        rounded, runs = self._rounded(*x.shape), x.shape[1] // RUN
        grid = (len(x) * cdiv(runs, router.RUNS.value),)
        self._launch("dispatch", router.round_inputs, grid, *rounded, *strided(x)[:2], runs)
        return rounded

    def routed(self, x: Tensor, experts: Routed, dispatch: Dispatch, gated: bool) -> Tensor:
        if dispatch.schedule is None:
            return super().routed(x, experts, dispatch, gated)
        ops, matrix, (count, top_k) = self.ops, experts.gate_up if gated else experts.down, dispatch.ids.shape
        if self.in_cuda_c(experts, gated):
            rounded = dispatch.rounded if gated and dispatch.rounded else self.round_inputs(x.flatten(0, -2))
            shape = count, top_k, matrix[0].outputs // (2 if gated else 1)
            out = ops.empty(*shape) if experts.first is None else ops.zeros(*shape)
            return self._integer_product(
                out, rounded, matrix[0], dispatch.schedule, gated, experts.activation.limit * gated
            )
        out = ops.empty(count, top_k, sum(part.outputs for part in matrix))
        for part, columns in zip(matrix, out.split([part.outputs for part in matrix], 2), strict=True):
            tiling = ops.tiling(part, count, top_k, count * top_k)
            if tiling.rows != dispatch.schedule.size:
                tiling = tiling._replace(rows=dispatch.schedule.size, registers=255)
            ops.multiply_tiles(columns, x[:, None] if gated else x, part, tiling, dispatch.schedule, experts.first)
        if not gated:
            return out
        return self.activate(out.flatten(0, 1), experts.activation).unflatten(0, (count, top_k))

    def _integer_product(
        self, out: Tensor, x: Rounded, part: Part, schedule: Schedule, gated: bool, limit: float
    ) -> Tensor:
        tiles = self.ops.tiles_for(name_of([part]))
        outputs = out.shape[2]
        table = experts.table_on(part.kind, self.ops.device)
        self.ops.launch(
            experts.EXPERTS,
            (cdiv(part.outputs, 16 * tiles.warps), schedule.room),
            *(out, schedule.tiles, *x, part.copy, table, outputs, part.inputs // RUN, out.shape[1] if gated else 1),
            **{part.kind.upper(): True, "SIZE": block_of(part.kind)[1], "PAIRS": schedule.size, "GATED": gated},
            **dict(WARPS=tiles.warps, AHEAD=tiles.ahead, LIMIT=limit or 0),
            **dict(architecture=self.ops.architecture, shared=experts.TABLE_BYTES[part.kind]),
        )
        return out
