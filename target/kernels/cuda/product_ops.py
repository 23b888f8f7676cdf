"""Uploads matrices to a GPU, and launches their products."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from target.checkpoint.kinds import QUANTIZED
from target.checkpoint.weight import Weight
from target.kernels.cuda import linear, router
from target.kernels.cuda.arguments import format_of, heads_of, row_bytes_of, stack_of, strided
from target.kernels.cuda.fused import experts
from target.kernels.cuda.launcher import Launcher
from target.kernels.cuda.tiles import RUN, Tiles, Tiling, name_of, tiling_of
from target.kernels.cuda.upload import book_on, upload
from target.kernels.fusions import Schedule
from target.kernels.matrix import Matrix, Packing, Part, Repack, Stack, alike


class Products(Launcher):
    """Adds the operations that read weights."""

    def _join(self, stacks: Sequence[Stack], quant: str, repack: Repack) -> Matrix:
        weights, kinds = [[*map(Weight.of, stack)] for stack in stacks], []
        for stack in weights:
            found = {Packing(quant, False, self.exact).kind_of_copy(w.kind, w.shape[1]) or w.kind for w in stack}
            kinds.append(found.pop() if len(found) == 1 else "f32")
        runs = alike(weights, [None if kind == "fp8" else kind for kind in kinds])
        return tuple(self._upload(run, kind or "fp8") for kind, run in runs)

    def _upload(self, stacks: list[list[Weight]], kind: str) -> Part:
        """Uploads a lone matrix only once, even if it is both embedding and head, or the drafter shares it."""
        first = stacks[0][0]
        known = self.uploaded.setdefault(first, {}) if len(stacks) == len(stacks[0]) == 1 else {}
        if kind not in known:
            data, table = upload(stacks, kind, self.device), book_on(kind, self.device)
            if kind in experts.TABLE_BYTES:  # now, as a step must copy nothing from the host
                experts.table_on(kind, self.device)
            if kind == "fp8":
                table = self.put(torch.stack([weight.scales.read().float() for weight in stacks[0] if weight.scales]))
            tile = first.tile if kind == "fp8" else (0, 0)
            known[kind] = Part(
                sum(stack[0].rows for stack in stacks), first.shape[1], 0, data, stored=table, kind=kind, tile=tile
            )
        return known[kind]

    def hosted(self, table: Matrix) -> Matrix:
        """A kernel reads pinned memory across the bus, inside its graph."""
        (part,) = table
        if part.copy is None or not part.copy.is_cuda:
            return table
        moved = replace(part, copy=torch.empty_like(part.copy, device="cpu", pin_memory=True).copy_(part.copy))
        for known in self.uploaded.values():
            known |= {kind: moved for kind, held in known.items() if held is part}
        return (moved,)

    def schedule(self, ids: Tensor, groups: int, first: int, size: int) -> Schedule:
        tiles = self.empty(Schedule.length(ids.numel(), groups, size), dtype=torch.int32)
        sizes = size, max(32, next_power_of_2(groups)), self.tiles.block
        self.launch(router.schedule, (groups,), tiles, ids, ids.numel(), first, *sizes)
        return Schedule(tiles, size)

    def tiling(self, part: Part, count: int, heads: int, pairs: int | None, tiles: Tiles | None = None) -> Tiling:
        return tiling_of(tiles or self.tiles_for(name_of([part])), part, count, heads, pairs, self.has_cores(part.kind))

    def product_options(self, part: Part, tiling: Tiling) -> dict[str, Any]:
        sizes = dict(ROWS=tiling.rows, OUTPUTS=tiling.outputs, STEP=tiling.step, PRECISION=self.precision(part.kind))
        stages = 1 if part.kind in QUANTIZED else 2 if self.amd else 3
        return format_of(part) | sizes | dict(num_warps=tiling.warps, num_stages=stages, maxnreg=tiling.registers)

    def multiply(
        self, out: Tensor, x: Tensor, part: Part, ids: Tensor | None, first: int | None, add: Tensor | None
    ) -> None:
        tiling = self.tiling(part, len(x), heads_of(out), None if ids is None else ids.numel())
        chosen = ids if ids is None or len(x) == 1 else self.schedule(ids, part.groups, first or 0, tiling.rows)
        self.multiply_tiles(out, x, part, tiling, chosen, first, add)

    def multiply_tiles(
        self,
        out: Tensor,
        x: Tensor,
        part: Part,
        tiling: Tiling,
        chosen: Schedule | Tensor | None,
        first: int | None = None,
        add: Tensor | None = None,
    ) -> None:
        """Multiplies by the matrices that a schedule or a lone row's ids have `chosen`, or else by each in turn."""
        count, heads, outputs, segments = len(x), heads_of(out), part.outputs, tiling.segments
        if isinstance(chosen, Schedule):
            tiles, ids, count_tiles = chosen.tiles, None, chosen.room
        else:
            tiles, ids, count_tiles = None, chosen, cdiv(count, tiling.rows) * heads
        parts = out if segments == 1 else self.empty(segments * count, heads, outputs)
        if first is not None:  # some pairs belong to no tile
            self._each("zeros", parts)
        self.launch(
            linear.multiply,
            (count_tiles, cdiv(outputs, tiling.outputs), segments),
            *(*strided(parts), count * heads * outputs, *strided(x), *strided(add if segments == 1 else None)[:2]),
            *(tiles, ids, first or 0, part.groups, *stack_of(part)),
            *(part.factors, count, heads, outputs, part.inputs, row_bytes_of(part), tiling.segment),
            **self.product_options(part, tiling),
            WALK=segments == 1,
        )
        if segments > 1:
            arguments = *strided(out), parts, count * heads * outputs, *strided(add)[:2], heads, outputs, segments
            self.launch(
                linear.add_segments, (count * heads, cdiv(outputs, self.tiles.block)), *arguments, self.tiles.block
            )

    def look_up(self, part: Part, ids: Tensor) -> Tensor:
        assert part.copy is not None
        out, grid = self.empty(len(ids), part.inputs), (len(ids), cdiv(part.inputs, RUN))
        arguments = *strided(ids)[:2], part.copy, part.stored, part.inputs, part.copy.shape[2]
        self.launch(linear.look_up, grid, out, *arguments, **format_of(part), num_warps=1)
        return out

    def take(self, table: Tensor | Matrix, ids: Tensor) -> Tensor:
        if isinstance(table, Tensor):
            out = self.empty(len(ids), table.shape[1], dtype=None if table.is_floating_point() else table.dtype)
            return self._each("take", out, table, ids)
        return self.look_up(table[0], ids)
