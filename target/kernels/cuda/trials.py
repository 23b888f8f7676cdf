"""Checks a kernel against its reference kernel, on random values with the real call's sizes, types and strides.

So the program that is tried is the one that will run.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from target.batch import PAGE_SIZE, Pooling
from target.kernels.case_inputs import FILTERS, branch_to
from target.kernels.cases import (
    CUTOFF,
    FLOAT,
    IN_PLACE,
    MOVES,
    ROUNDED,
    difference,
    exact_reference,
    frontier_of,
    levels_of,
    spoilt,
)
from target.kernels.cuda.ops import TritonKernels
from target.kernels.cuda.upload import read_back
from target.kernels.deepseek import Gating
from target.kernels.matrix import Part

SPAN = 128  # outputs at each end of a matrix that are compared, which is the widest tile
EXPERTS = 8  # the number of experts among which a trial's rows choose


class Extent(NamedTuple):
    """How many rows a trial has, and how many positions they attend to."""

    rows: int
    context: int


THOROUGH = Extent(33, 2600)  # past one round of attention's rows and of its splits, and past GLM-5.2's top-k
BRIEF = Extent(3, 150)  # for the interpreter


def layout(value: Any) -> Any:
    """Returns what in an argument can change the program or its arithmetic, apart from the number of rows."""
    if isinstance(value, Tensor):
        return value.shape[1:], value.stride(), value.dtype, value.data_ptr() % 16 == 0
    if isinstance(value, Part):
        return value.kind, value.groups, value.outputs, value.inputs, value.tile, value.factors is None
    return tuple(map(layout, value)) if isinstance(value, list | tuple) else value


class Maker:
    """Makes a trial's random arguments, laid out in memory as the real ones are."""

    def __init__(self, device: torch.device, extent: Extent) -> None:
        self.device, self.rows, self.context = device, *extent
        self.generator = torch.Generator().manual_seed(0)

    def like(self, real: Tensor, values: Tensor) -> Tensor:
        """Returns the values with the strides and alignment of `real`. Where that broadcasts one row, they do too."""
        offset, strides = real.data_ptr() % 16 // real.itemsize, real.stride()
        size = offset + 1 + sum((length - 1) * stride for length, stride in zip(values.shape, strides, strict=True))
        memory = torch.zeros(size, dtype=real.dtype)
        own = values[tuple(slice(None if stride else 1) for stride in strides)]
        memory.as_strided(own.shape, strides, offset).copy_(own)
        return memory.to(self.device).as_strided(values.shape, strides, offset)

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator)

    def order(self, count: int) -> Tensor:
        return torch.randperm(count, generator=self.generator)

    def floats(self, real: Any, rows: int | None = None, spread: float = 1) -> Any:
        """Returns values that any KV cache type holds exactly. An argument that is not a tensor stays as it is."""
        if not isinstance(real, Tensor):
            return real
        return self.like(real, (spread * self.normal(rows or self.rows, *real.shape[1:])).bfloat16().half())

    def whole(self, real: Tensor, rows: int | None = None) -> Tensor:
        """Returns small whole numbers, whose products and sums are exact in any precision."""
        return self.like(real, self.normal(rows or self.rows, *real.shape[1:]).round())

    def ids(self, real: Tensor, among: int) -> Tensor:
        return self.like(real, self.order(among)[: self.rows])

    def paged(self, pages: Tensor, ranges: Tensor, windows: bool) -> tuple[Tensor, Tensor, int]:
        """Returns a two-line page table, attention ranges from the full context to one position, and the slot count."""
        used = min(pages.shape[1], -(-self.context // PAGE_SIZE))
        table = torch.zeros(2, pages.shape[1], dtype=torch.int64)
        table[:, :used] = torch.stack([self.order(used), self.order(used)])
        row = torch.arange(self.rows)
        stops = 1 + (used * PAGE_SIZE - 1) * (1 - (row / (self.rows - 1)) ** 2)
        starts = torch.where(row % 3 == 1, stops.long() // 3, 0) if windows else torch.zeros_like(row)
        forks = ranges.shape[1] > 3
        ends = torch.tensor([branch_to(int(stop), forks and n % 3 != 1) for n, stop in enumerate(stops)])
        drawn = torch.cat([torch.stack([row % 2, starts], 1), ends], 1)[:, : ranges.shape[1]]
        return self.like(pages, table), self.like(ranges, drawn), used * PAGE_SIZE

    def selection(self, real: Tensor, stops: Tensor) -> Tensor:
        chosen = torch.full((self.rows, real.shape[1]), -1)
        for line, stop in zip(chosen, stops.tolist(), strict=True):
            line[: min(stop, len(line))] = self.order(stop)[: len(line)].sort().values
        return self.like(real, chosen)


def by_row(make: Maker, *arguments: Any) -> Sequence[Any]:
    return [make.floats(argument) for argument in arguments]


def first_by_row(make: Maker, x: Tensor, *rest: Any) -> Sequence[Any]:
    return make.floats(x), *rest


def route(make: Maker, logits: Tensor, bias: Tensor | None, *rest: Any) -> Sequence[Any]:
    """The experts' ranks are evenly spaced, so that no rounding can reorder them."""
    experts = logits.shape[1]
    ranks = 0.3 + 0.65 * torch.stack([make.order(experts) for _ in range(make.rows)]) / experts
    if bias is None:
        return make.like(logits, 8 * ranks), None, *rest
    offsets = make.order(experts) / (4 * experts)
    return make.like(logits, (ranks - offsets).logit()), make.like(bias, offsets), *rest


def index(
    make: Maker, q: Tensor, weights: Tensor, keys: Tensor, pages: Tensor, ranges: Tensor, *sizes: int
) -> Sequence[Any]:
    pages, ranges, slots = make.paged(pages, ranges, windows=False)
    return make.whole(q), make.whole(weights), make.whole(keys, slots), pages, ranges, *sizes


def extend(make: Maker, selection: Tensor, positions: Tensor) -> Sequence[Any]:
    stops = torch.linspace(1, 2 * selection.shape[1], make.rows).long()
    return make.selection(selection, stops), make.like(positions, stops)


def attention(
    make: Maker,
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    pages: Tensor,
    ranges: Tensor,
    scale: float,
    selection: Tensor | None = None,
) -> Sequence[Any]:
    pages, ranges, slots = make.paged(pages, ranges, windows=selection is None)
    chosen = None if selection is None else make.selection(selection, ranges[:, 2])
    q = make.floats(q, spread=1.5 / (scale * q.shape[2] ** 0.5))  # so that the weights are far from even
    return q, make.floats(keys, slots), make.floats(values, slots), pages, ranges, scale, chosen


def sample(make: Maker, logits: Tensor, filters: Tensor, keys: Tensor, ids: Tensor | None = None) -> Sequence[Any]:
    return *distribution(make, logits, filters), make.ids(keys, 500), ids


def distribution(make: Maker, logits: Tensor, filters: Tensor) -> Sequence[Any]:
    make.rows = len(FILTERS)
    return make.like(logits, 3 * make.normal(make.rows, logits.shape[1])), make.like(filters, torch.tensor(FILTERS))


def finite(make: Maker, logits: Tensor, sampled: Tensor) -> Sequence[Any]:
    make.rows = 3
    return make.like(logits, spoilt(make.normal(make.rows, logits.shape[1]))), make.ids(sampled, 500)


def convolve(
    make: Maker, x: Tensor, base: Tensor, delta: Tensor, slots: int, add: Tensor | None = None
) -> Sequence[Any]:
    return make.floats(x), make.floats(base, len(base)), make.floats(delta), slots, make.floats(add)


def rescore(make: Maker, tokens: Tensor, *rest: Any) -> Sequence[Any]:
    *floats, vocab = rest
    shortlists = torch.stack([make.order(vocab)[: tokens.shape[1]] for _ in range(make.rows)])
    return make.like(tokens, shortlists), *by_row(make, *floats), vocab


def children(make: Maker, logits: Tensor, count: int, *drawn: Any) -> Sequence[Any]:
    if not drawn:
        return make.like(logits, 3 * make.normal(3, logits.shape[1])), count
    filters, keys, ids, sampled = drawn
    logits, *rest = sample(make, logits, filters, keys, ids)
    columns = make.order(logits.shape[1])[: make.rows]
    return logits, count, *rest, make.like(sampled, columns if ids is None else ids.cpu()[columns])


def pick(
    make: Maker, frontier: Tensor, chances: Tensor, tokens: Tensor, keys: Tensor, calibration: Tensor
) -> Sequence[Any]:
    width, rows = chances.shape[1], make.rows
    return (
        make.like(frontier, frontier_of(rows, width, (frontier.shape[1] - 1) // width)),
        make.like(chances, -make.normal(rows, width).abs()),
        make.like(tokens, make.order(rows * width).view(rows, -1) % 20),
        make.like(keys, make.order(rows * keys.shape[1]).view(rows, -1)),
        make.like(calibration, 0.5 + make.normal(rows, 2).abs()),
    )


def beam(
    make: Maker, scores: Tensor, above: Tensor, chances: Tensor, tokens: Tensor, ranges: Tensor, calibration: Tensor
) -> Sequence[Any]:
    levels, rows, children = levels_of(make.rows, scores.shape[1], *ranges.shape[1:]), make.rows, chances.shape[1]
    return (
        make.floats(scores),
        make.like(above, levels[0]),
        make.like(chances, -make.normal(rows, children).abs()),
        make.like(tokens, make.order(rows * children).view(rows, -1)),
        make.like(ranges, levels[1]),
        make.like(calibration, 0.5 + make.normal(rows, 2).abs()),
    )


def gate(
    make: Maker, logits: Tensor, bias: Tensor | None, table: Tensor | None, tokens: Tensor | None, gating: Gating
) -> Sequence[Any]:
    """Scores stay below 1, and with the bias they are distinct whole numbers and a fraction, so no ranks are close."""
    experts, among = logits.shape[1], 40 if table is None else min(len(table), 40)
    logits = make.like(logits, make.normal(make.rows, experts).clamp(-2, 0.5))
    bias = None if bias is None else make.like(bias, 2.0 * make.order(experts))
    tokens = None if tokens is None else make.like(tokens, torch.arange(make.rows) % among)
    return logits, bias, table, tokens, gating


def compress(
    make: Maker, states: Tensor, bias: Tensor, pages: Tensor, ranges: Tensor, recent: Tensor, overlaps: bool
) -> Sequence[Any]:
    pages, drawn, slots = make.paged(pages, ranges, windows=False)
    ends = drawn.cpu()
    ends[::2, 2] = (ends[::2, 2] // len(bias)).clamp(min=1) * len(bias)
    recent = make.like(recent, make.order(slots // PAGE_SIZE) % 20)
    return make.floats(states, 20 * PAGE_SIZE), bias, pages, make.like(ranges, ends), recent, overlaps


def visible(
    make: Maker, pages: Tensor, ranges: Tensor, recent: Tensor, selection: Tensor | None, window: int, pooling: Pooling
) -> Sequence[Any]:
    pages, ranges, slots = make.paged(pages, ranges, windows=False)
    chosen = None if selection is None else make.selection(selection, ranges[:, 2] // pooling.ratio)
    return pages, ranges, make.like(recent, make.order(slots // PAGE_SIZE)), chosen, window, pooling


def attend(
    make: Maker, q: Tensor, pool: Tensor, lists: Tensor, ranges: Tensor, sinks: Tensor, scale: float
) -> Sequence[Any]:
    most = min(lists.shape[1], make.context)
    counts = torch.linspace(most, 1, make.rows).long()
    q = make.floats(q, spread=1.5 / (scale * q.shape[2] ** 0.5))
    ranges = make.like(ranges, counts[:, None] * torch.tensor([0, 0, 1]))
    return q, make.floats(pool, most), make.selection(lists, counts), ranges, make.floats(sinks, len(sinks)), scale


ARGUMENTS: dict[str, Callable[..., Sequence[Any]]] = {
    **dict.fromkeys(["add", "scale", "swiglu", "blend", "tanh", "rope", "mix", "copy", "combine"], by_row),
    **dict.fromkeys(["rms_norm", "layer_norm", "sinkhorn"], first_by_row),
    **{function.__name__: function for function in (route, index, extend, attention, sample, distribution, finite)},
    **{function.__name__: function for function in (convolve, rescore, children, pick, beam)},
    **{function.__name__: function for function in (gate, compress, visible, attend)},
    "remap": lambda make, slots, recent: (make.ids(slots, 40 * PAGE_SIZE), make.like(recent, make.order(40))),
    "move": lambda make, pool, moves: (make.floats(pool, 40), make.like(moves, torch.tensor(MOVES))),
    "zeros": lambda make, rows, *shape: (make.rows, *shape),
    "concat": lambda make, parts: [by_row(make, *parts)],
    "angles": lambda make, positions, *rest: (make.ids(positions, 100_000), *rest),
    "take": lambda make, table, ids: (make.floats(table, 40), make.ids(ids, 40)),
    "store": lambda make, pool, slots, x: (make.floats(pool, 40), make.ids(slots, 40), make.floats(x)),
}


def on_host(arguments: Any) -> Any:
    """Returns copies for a reference kernel, whose floats have 32 bits."""
    return tree_map_only(
        Tensor, lambda t: t.to("cpu", torch.float32 if t.is_floating_point() else None, copy=True), arguments
    )


def try_operation(ops: TritonKernels, name: str, real: Sequence[Any], extent: Extent) -> str | None:
    """Says how the operation departs from its reference kernel, or returns None if they agree."""
    ours = ARGUMENTS[name](Maker(ops.device, extent), *real)
    theirs = on_host(ours)
    found, right = getattr(ops, name)(*ours), getattr(exact_reference(), name)(*theirs)
    if name in IN_PLACE:
        found, right = ours[0], theirs[0]
    tolerances = dict.fromkeys(["attention", "attend"], FLOAT if ops.exact else ROUNDED) | {"distribution": CUTOFF}
    return difference(found, right, tolerances.get(name, FLOAT))


class Sample(NamedTuple):
    """Some weights of a part, as floats on the host."""

    groups: list[int]
    outputs: list[int]
    weights: Tensor  # [groups, outputs, inputs]

    @classmethod
    def of(cls, part: Part, routed: bool, halves: int = 1) -> "Sample":
        """Takes the outputs at each end of the matrix, or of each of its two `halves`."""
        groups = torch.linspace(0, part.groups - 1, EXPERTS if routed else part.groups).round().long().unique().tolist()
        size = part.outputs // halves
        ends = [(at, min(at + SPAN, size)) for at in sorted({0, (size - 1) // SPAN * SPAN})]
        spans = [range(half * size + start, half * size + stop) for half in range(halves) for start, stop in ends]
        weights = [torch.cat([read_back(part, group, span) for span in spans]) for group in groups]
        return cls(groups, [output for span in spans for output in span], torch.stack(weights))


def try_product(
    ops: TritonKernels,
    sample: Sample,
    out: Tensor,
    x: Tensor,
    part: Part,
    ids: Tensor | None,
    first: int | None,
    add: Tensor | None,
) -> str | None:
    """Says how a product fails, if it does. The trial has the real count of rows, as that chooses the tile."""
    make = Maker(ops.device, Extent(len(x), 0))
    out, x, add = make.like(out, torch.full(out.shape, torch.nan)), make.floats(x), make.floats(add)
    picks = None
    if ids is not None:
        elsewhere = [] if first is None else [part.groups]  # an expert that another rank holds
        choices = torch.tensor(sample.groups + elsewhere)
        picks = torch.randint(len(choices), ids.shape, generator=make.generator)
        ids = make.like(ids, choices[picks] + (first or 0))
    ops.multiply(out, x, part, ids, first, add)
    if not out.isfinite().all():
        return "some of its outputs are not numbers"
    reference = exact_reference()
    matrices = (Part(len(sample.outputs), part.inputs, 0, sample.weights),)
    if out.ndim == 2:
        right = reference.linear(on_host(x), matrices, None if add is None else add[:, sample.outputs].cpu())
    else:
        right = reference.grouped(on_host(x), matrices, picks)
    return difference(out[..., sample.outputs].flatten(), right.flatten(), FLOAT if ops.exact else ROUNDED)


def try_look_up(ops: TritonKernels, sample: Sample, part: Part, ids: Tensor) -> str | None:
    picks = [0, len(sample.outputs) // 2, -1]
    ids = Maker(ops.device, BRIEF).like(ids, torch.tensor(sample.outputs)[picks])
    return difference(ops.look_up(part, ids), sample.weights[0, picks], FLOAT)
