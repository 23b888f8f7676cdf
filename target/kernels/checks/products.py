"""Tries a GPU's products on a sample of their real weights, as the reference kernels would take long over them all."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from target.kernels.checks.compare import CLOSE, FLOAT, ROUNDED, difference, exact_reference, on_host
from target.kernels.checks.inputs import Inputs
from target.kernels.cuda.fused.dense_ops import FLOAT_KINDS
from target.kernels.cuda.fused.ops import TritonFusions
from target.kernels.cuda.ops import TritonKernels
from target.kernels.cuda.tiles import FEW, RUN
from target.kernels.cuda.upload import read_back
from target.kernels.fusions import Dispatch, Rounded, Routed, Rows, Schedule
from target.kernels.matrix import Matrix, Part
from target.kernels.reference.products import round_inputs

SPAN = 128  # outputs at each end of a matrix that are compared, which is the widest tile
EXPERTS = 8  # the number of experts among which a trial's rows choose


class Sample(NamedTuple):
    """Some weights of a part, as floats on the host."""

    groups: list[int]
    outputs: list[int]
    weights: Tensor  # [groups, outputs, inputs]

    @classmethod
    def of(cls, part: Part, routed: bool, halves: int) -> "Sample":
        """Takes the outputs at each end of the matrix, or of each of its two `halves`."""
        groups = torch.linspace(0, part.groups - 1, EXPERTS if routed else part.groups).round().long().unique().tolist()
        size = part.outputs // halves
        ends = [(at, min(at + SPAN, size)) for at in sorted({0, (size - 1) // SPAN * SPAN})]
        spans = [range(half * size + start, half * size + stop) for half in range(halves) for start, stop in ends]
        weights = [torch.cat([read_back(part, group, span) for span in spans]) for group in groups]
        return cls(groups, [output for span in spans for output in span], torch.stack(weights))


Sampler = Callable[[Part, bool, int], Sample]


class ProductTrial:
    """Each method is named for an operation, and takes its arguments. It returns how the operation fails, if it does.

    The trial has the real count of rows, as that chooses the tile.
    """

    def __init__(self, ops: TritonKernels, rows: int, sample: Sampler) -> None:
        self.ops, self.fused, self.reference = ops, TritonFusions(ops), exact_reference().fused
        self.make, self.sample = Inputs(ops, rows, coarse=True), sample

    def _sampled(
        self, matrix: Matrix, routed: bool = False, halves: int = 1, rounding: int = 0
    ) -> tuple[Matrix, list[int]]:
        """Returns a matrix of some of the outputs for the reference kernels, and which outputs those are."""
        parts, outputs, start = [], [], 0
        for part in matrix:
            sample = self.sample(part, routed, halves)
            parts.append(Part(len(sample.outputs), part.inputs, rounding, sample.weights))
            outputs += [start + output for output in sample.outputs]
            start += part.outputs
        return tuple(parts), outputs

    def _dense(self, x: Tensor, matrix: Matrix, found: Rows) -> str | None:
        """Checks a dense product. A tall tile must also give the bits of a short one."""
        theirs, outputs = self._sampled(matrix)
        problem = self._product(found, outputs, self.reference.ops.linear(on_host(x), theirs))
        if problem or not self.fused.is_tall(matrix, len(x)):
            return problem
        few, many = (self.reference.total(on_host(rows)) for rows in (self.fused.project(x[:FEW], matrix), found))
        return None if torch.equal(few, many[:FEW]) else "its bits differ from those of a step of few rows"

    def _product(self, found: Rows, outputs: list[int], right: Tensor, tolerance: float = 0) -> str | None:
        """Compares the sampled outputs of a product. Its other outputs must be numbers."""
        whole, usual = self.reference.total(on_host(found)), FLOAT if self.ops.exact else ROUNDED
        if not whole.isfinite().all():
            return "some of its outputs are not numbers"
        return difference(whole[..., outputs].flatten(), right.flatten(), tolerance or usual)

    def _choose(self, ids: Tensor, part: Part, halves: int, first: int | None) -> tuple[Tensor, Tensor]:
        """Returns experts for each row: by their place in the sample, and in the part. Another rank may hold one."""
        choices = torch.tensor(self.sample(part, True, halves).groups + [part.groups] * (first is not None))
        picks = (self.make.normal(*ids.shape).abs() * 1000).long() % len(choices)
        return picks, choices[picks]

    def multiply(
        self, out: Tensor, x: Tensor, part: Part, ids: Tensor | None, first: int | None, add: Tensor | None
    ) -> str | None:
        make, plain, picks = self.make, self.reference.ops, None
        out, x, add = make.like(out, torch.full(out.shape, torch.nan)), make.varied(x), make.varied(add)
        theirs, outputs = self._sampled((part,), ids is not None)
        if ids is not None:
            picks, chosen = self._choose(ids, part, 1, first)
            ids = make.like(ids, chosen + (first or 0))
        self.ops.multiply(out, x, part, ids, first, add)
        if out.ndim == 3:
            return self._product(out, outputs, plain.grouped(on_host(x), theirs, picks))
        right = plain.linear(on_host(x), theirs, None if add is None else add[:, outputs].cpu())
        return self._product(out, outputs, right)

    def look_up(self, part: Part, ids: Tensor) -> str | None:
        sample = self.sample(part, False, 1)
        picks = [0, len(sample.outputs) // 2, -1]
        found = self.ops.look_up(part, self.make.like(ids, torch.tensor(sample.outputs)[picks]))
        return difference(found, sample.weights[0, picks], FLOAT)

    def project(self, x: Tensor, matrix: Matrix, add: Tensor | None = None) -> str | None:
        """The result only names what it adds, so that is left out."""
        return self._dense(x, matrix, self.fused.project(x, matrix))

    def per_head(self, x: Tensor, matrices: Matrix, bf16: bool) -> str | None:
        theirs, outputs = self._sampled(matrices)
        right = self.reference.per_head(on_host(x), theirs, bf16)
        return self._product(self.fused.per_head(x, matrices, bf16), outputs, right)

    def scores(self, x: Tensor, router: Matrix, beside: Matrix | None) -> str | None:
        (logits, shared), (theirs, outputs) = self.fused.scores(x, router, beside), self._sampled(router)
        right = self.reference.ops.linear(on_host(x), theirs)
        problem = self._product(logits, outputs, right, FLOAT if router[0].kind in FLOAT_KINDS else 0)
        return problem or (self._dense(x, beside, shared) if beside and shared is not None else None)

    def absorb(self, q: Rows, key: Matrix | None, count: int, angles: Tensor, interleaved: bool) -> str | None:
        theirs, outputs = self._sampled(key) if key else (None, [])
        found = self.fused.absorb(q, key, count, angles, interleaved)
        right = self.reference.absorb(on_host(q), theirs, count, on_host(angles), interleaved)
        return self._product(found, [*outputs, *range(key[0].outputs if key else 0, found.shape[2])], right)

    def dispatch(self, *call: Any) -> str | None:
        x, *_, experts = call
        found, right = self.fused.dispatch(*call), self.reference.dispatch(*on_host((*call[:-1], None)))
        if found.schedule and experts:
            own = enumerate((right.ids.flatten() - (experts.first or 0)).tolist())
            if scheduled(found.schedule) != [(pair, id) for pair, id in own if 0 <= id < experts.down[0].groups]:
                return "its schedule is not that of the experts that were chosen"
        if found.rounded:
            ours, theirs = (r.levels * r.scales[..., None] for r in (on_host(found.rounded), rounded_of(on_host(x))))
            if problem := difference(ours, theirs, CLOSE):
                return problem
        return difference(found[:3], right[:3], FLOAT, rounds=True)

    def routed(self, x: Tensor, experts: Routed, real: Dispatch, gated: bool) -> str | None:
        assert real.schedule
        matrix = experts.gate_up if gated else experts.down
        integers, halves = self.fused.in_cuda_c(experts, gated), 2 if gated and len(matrix) == 1 else 1
        theirs, outputs = self._sampled(matrix, True, halves, RUN if integers else 0)
        picks, chosen = self._choose(real.ids, matrix[0], halves, experts.first)
        tiles = self.make.like(real.schedule.tiles, schedule_of(chosen, matrix[0].groups, real.schedule))
        rounded = Rounded(*map(self.ops.put, rounded_of(on_host(x)))) if gated and real.rounded else None
        ours = real._replace(schedule=Schedule(tiles, real.schedule.size), rounded=rounded)
        sampled = Routed(theirs, theirs, activation=experts.activation)
        right = self.reference.routed(on_host(x), sampled, real._replace(ids=picks), gated)
        found = self.fused.routed(x, experts, ours, gated)
        return self._product(found, outputs[: right.shape[2]], right, CLOSE if integers else 0)


def in_kernel_order(levels: Tensor) -> Tensor:
    """Of each 64, the first eight of both 32s come first, then their second eights, and so on."""
    return levels.unflatten(-1, (-1, 2, 4, 8)).transpose(-3, -2).flatten(-4)


def rounded_of(x: Tensor) -> Rounded:
    scales = (runs := round_inputs(x, RUN).unflatten(1, (-1, RUN))).abs().amax(2) / 127
    return Rounded(in_kernel_order((runs / scales[..., None]).round().to(torch.int8)), scales)


def scheduled(schedule: Schedule) -> list[tuple[int, int]]:
    """Returns each pair that a schedule holds, in order, with its expert."""
    tiles = schedule.tiles[1:].view(schedule.room, -1)[: max(int(schedule.tiles[0]), 0)].tolist()
    return sorted((pair - 1, expert) for expert, *pairs in tiles for pair in pairs if pair)


def schedule_of(ids: Tensor, groups: int, like: Schedule) -> Tensor:
    tiles, count = torch.zeros_like(like.tiles, device="cpu"), 0
    for expert in ids[ids < groups].unique().tolist():
        for pairs in (ids.flatten() == expert).nonzero().flatten().split(like.size):
            start, count = 1 + count * (1 + like.size), count + 1
            tiles[0], tiles[start], tiles[start + 1 : start + 1 + len(pairs)] = count, expert, pairs + 1
    return tiles
