"""Checks a fused kernel against its plain operations on the CPU, with the real call's sizes, types and weights."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from target.kernels.cases import FLOAT, ROUNDED, difference, exact_reference
from target.kernels.cuda import trials
from target.kernels.cuda.fused.dense_ops import FLOAT_KINDS, as_sum
from target.kernels.cuda.fused.ops import TritonFusions
from target.kernels.cuda.tiles import FEW, RUN
from target.kernels.cuda.trials import Extent, Maker, Sample, on_host
from target.kernels.fusions import Dispatch, Fusions, Rounded, Routed, Rows, Schedule, Slots
from target.kernels.matrix import Matrix, Part
from target.kernels.reference import round_inputs
from target.kernels.router import Routing

CLOSE = 0.01  # the error allowed where a value may round the other way, to bfloat16 or to an input's 8 bits
LONG = Extent(5, 40_000)  # for selecting, as a chunk must have several blocks

Sampler = Callable[[Part, bool, int], Sample]


class Trial(NamedTuple):
    """What every trial is given."""

    fused: TritonFusions
    make: Maker
    sample: Sampler

    @property
    def reference(self) -> Fusions:
        return exact_reference().fused

    @property
    def tolerance(self) -> float:
        """The error allowed in a product."""
        return FLOAT if self.fused.ops.exact else ROUNDED

    def rows(self, real: Any) -> Any:
        return tree_map(self.make.floats, real)

    def pool(self, real: Tensor) -> Tensor:
        return self.make.floats(real, 2 * self.make.rows)

    def sampled(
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

    def alike(self, name: str, *arguments: Any, tolerance: float = FLOAT) -> str | None:
        """Compares an operation that has no weights: its results, and what it leaves in its arguments."""
        theirs = on_host(arguments)
        found, right = getattr(self.fused, name)(*arguments), getattr(self.reference, name)(*theirs)
        return differences(found, right, tolerance) or differences(arguments, theirs, FLOAT)

    def dense(self, x: Tensor, matrix: Matrix, found: Rows) -> str | None:
        """Checks a dense product. A tall tile must also give the bits of a short one."""
        theirs, outputs = self.sampled(matrix)
        problem = self.product(found, outputs, self.reference.ops.linear(on_host(x), theirs))
        if problem or not self.fused.is_tall(matrix, len(x)):
            return problem
        few, many = (self.reference.total(on_host(rows)) for rows in (self.fused.project(x[:FEW], matrix), found))
        return None if torch.equal(few, many[:FEW]) else "its bits differ from those of a step of few rows"

    def product(self, found: Rows, outputs: list[int], right: Tensor, tolerance: float | None = None) -> str | None:
        """Compares the sampled outputs of a product. Its other outputs must be numbers."""
        whole = self.reference.total(on_host(found))
        if not whole.isfinite().all():
            return "some of its outputs are not numbers"
        return difference(whole[..., outputs].flatten(), right.flatten(), tolerance or self.tolerance)


def differences(found: Any, right: Any, tolerance: float) -> str | None:
    for ours, theirs in zip(tree_leaves(found), tree_leaves(right), strict=True):
        if isinstance(ours, Tensor) and (
            problem := difference(ours, theirs, max(tolerance, CLOSE * (ours.itemsize == 2)))
        ):
            return problem
    return None


def heads(
    trial: Trial, qkv: Rows, counts: Any, norms: Any, angles: Tensor, interleaved: bool, cache: Slots | None
) -> str | None:
    slots = cache and Slots(
        trial.pool(cache.keys), trial.pool(cache.values), trial.make.ids(cache.slots, 2 * trial.make.rows)
    )
    return trial.alike("heads", trial.rows(qkv), counts, norms, trial.rows(angles), interleaved, slots)


def latents(
    trial: Trial, x: Rows, norms: Any, angles: Tensor, interleaved: bool, pool: Tensor, slots: Tensor, narrow: bool
) -> str | None:
    cache = trial.pool(pool), trial.make.ids(slots, 2 * trial.make.rows)
    return trial.alike("latents", trial.rows(x), norms, trial.rows(angles), interleaved, *cache, narrow)


def latent_attention(trial: Trial, q: Tensor, pool: Tensor, width: int, *rest: Any) -> str | None:
    q, pool, _, *seen = trials.attention(trial.make, q, pool, pool, *rest[:-1])
    return trial.alike("latent_attention", q, pool, width, *seen, rest[-1], tolerance=trial.tolerance)


def project(trial: Trial, x: Tensor, matrix: Matrix, add: Tensor | None = None) -> str | None:
    """The result only names what it adds, so that is left out."""
    x = trial.rows(x)
    return trial.dense(x, matrix, trial.fused.project(x, matrix))


def per_head(trial: Trial, x: Tensor, matrices: Matrix, narrow: bool) -> str | None:
    x, (theirs, outputs) = trial.rows(x), trial.sampled(matrices)
    right = trial.reference.per_head(on_host(x), theirs, narrow)
    return trial.product(trial.fused.per_head(x, matrices, narrow), outputs, right)


def scores(trial: Trial, x: Tensor, router: Matrix, beside: Matrix | None) -> str | None:
    x, (theirs, outputs) = trial.rows(x), trial.sampled(router)
    (logits, shared), right = trial.fused.scores(x, router, beside), trial.reference.ops.linear(on_host(x), theirs)
    problem = trial.product(logits, outputs, right, FLOAT if router[0].kind in FLOAT_KINDS else None)
    return problem or (trial.dense(x, beside, shared) if beside and shared is not None else None)


def absorb(trial: Trial, q: Rows, key: Matrix | None, count: int, angles: Tensor, interleaved: bool) -> str | None:
    q, angles = trial.rows(q), trial.rows(angles)
    theirs, outputs = trial.sampled(key) if key else (None, [])
    found = trial.fused.absorb(q, key, count, angles, interleaved)
    right = trial.reference.absorb(on_host(q), theirs, count, on_host(angles), interleaved)
    return trial.product(found, [*outputs, *range(key[0].outputs if key else 0, found.shape[2])], right)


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


def dispatch(
    trial: Trial, x: Tensor, logits: Tensor, routing: Routing, shared: Rows | None, narrow: bool, experts: Routed | None
) -> str | None:
    logits, *choosing = trials.route(trial.make, logits, *routing)
    arguments = trial.rows(x), logits, Routing(*choosing), trial.rows(shared), narrow
    found, right = trial.fused.dispatch(*arguments, experts), trial.reference.dispatch(*on_host((*arguments, None)))
    if found.schedule and experts:
        own = enumerate((right.ids.flatten() - (experts.first or 0)).tolist())
        if scheduled(found.schedule) != [(pair, id) for pair, id in own if 0 <= id < experts.down[0].groups]:
            return "its schedule is not that of the experts that were chosen"
    if found.rounded:
        ours, theirs = (
            r.levels.cpu() * r.scales.cpu()[..., None] for r in (found.rounded, rounded_of(on_host(arguments[0])))
        )
        if problem := difference(ours, theirs, CLOSE):
            return problem
    return differences(found[:3], right[:3], FLOAT)


def routed(trial: Trial, x: Tensor, experts: Routed, real: Dispatch, gated: bool) -> str | None:
    assert real.schedule
    fused, make, matrix = trial.fused, trial.make, experts.gate_up if gated else experts.down
    integers, halves = fused.in_cuda_c(matrix), 2 if gated and len(matrix) == 1 else 1
    x, (theirs, outputs) = trial.rows(x), trial.sampled(matrix, True, halves, RUN if integers else 0)
    elsewhere = [] if experts.first is None else [matrix[0].groups]  # an expert that another rank holds
    choices = torch.tensor(trial.sample(matrix[0], True, halves).groups + elsewhere)
    picks = torch.randint(len(choices), real.ids.shape, generator=make.generator)
    tiles = make.like(real.schedule.tiles, schedule_of(choices[picks], matrix[0].groups, real.schedule))
    rounded = Rounded(*map(fused.ops.put, rounded_of(on_host(x)))) if gated and real.rounded else None
    found = fused.routed(
        x, experts, real._replace(schedule=Schedule(tiles, real.schedule.size), rounded=rounded), gated
    )
    right = trial.reference.routed(on_host(x), Routed(theirs, theirs), real._replace(ids=picks), gated)
    return trial.product(found, outputs[: right.shape[2]], right, CLOSE if integers else None)


TRIALS: dict[str, Callable[..., str | None]] = {
    "total": lambda trial, x: trial.alike("total", trial.rows(x)),
    "add_norm": lambda trial, x, *rest: trial.alike("add_norm", trial.rows(x), *rest),
    "activate": lambda trial, x, narrow: trial.alike("activate", trial.rows(x), narrow),
    "index": lambda trial, *real: trial.alike("index", *trials.index(trial.make, *real)),
    "sample": lambda trial, *real: trial.alike("sample", *trials.sample(trial.make, *real)),
    **{trial.__name__: trial for trial in (heads, latents, latent_attention)},
    **{trial.__name__: trial for trial in (project, per_head, scores, absorb, dispatch, routed)},
}
TILED = "project", "per_head", "scores", "absorb", "dispatch", "routed"  # whose programs depend on the count of rows


def rows_in(arguments: Sequence[Any]) -> int:
    return len(as_sum(arguments[0]).segments)


def try_fused(fused: TritonFusions, name: str, real: Sequence[Any], extent: Extent, sample: Sampler) -> str | None:
    """Says how the fused operation departs from its plain ones, or returns None if they agree."""
    if name in TILED:
        extent = Extent(rows_in(real), 0)
    elif name == "index" and extent != trials.BRIEF:
        extent = LONG
    return TRIALS[name](Trial(fused, Maker(fused.ops.device, extent), sample), *real)
