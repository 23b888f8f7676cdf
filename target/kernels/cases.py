"""Sample calls of every kernel operation, at small ragged sizes or at GLM-5.2's, to check, time and compile."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from target.batch import RANGES, branches
from target.checkpoint.kinds import block_of, row_bytes
from target.checkpoint.scales import scaled
from target.checkpoint.synthetic import random_weight
from target.checkpoint.weight import Weight
from target.kernels.case_inputs import LAST, REAL, Case, Inputs, Sizes, index_inputs, sampling_inputs
from target.kernels.deepseek_cases import DEEPSEEK
from target.kernels.fused_cases import fused_cases
from target.kernels.matrix import NATIVE
from target.kernels.reference import Kernels
from target.kernels.trees import Node

WIDTHS = 1, 8, 9, 16, 17, 33, 128  # on each side of every change of tile
MOVES = (3, 0), (3, 1), (5, 3), (9, 5), (2, 7)  # the last lies past the count
IN_PLACE = "store", "move"  # the operations whose result is their first argument
ROUNDED, FLOAT = 0.03, 2e-4  # the error allowed, as a share of the answer's size, with and without rounded factors
CUTOFF = 0.005  # the error allowed in a distribution, as rounding may move one token of many across the top-p cutoff


def case(name: str, s: Sizes, inputs: Callable[[Inputs], tuple[Any, ...]], size: int = 0, rounds: bool = False) -> Case:
    def prepare(ops: Kernels) -> Callable[[], Any]:
        arguments, call = inputs(Inputs(ops)), getattr(ops, name.split()[0])
        return (lambda: call(*arguments) or arguments[0]) if name in IN_PLACE else lambda: call(*arguments)

    return Case(name, s.rows, prepare, size, rounds)


def matrix_case(kind: str, s: Sizes) -> Iterator[Case]:
    """Yields one weight type's cases. At small sizes, rows end inside a run of 256 where the type allows that."""
    inputs = s.hidden + (block_of(kind)[0] if s.hidden < REAL.hidden else 0)
    experts = min(s.experts, 2 * s.top_k)

    def weights(ops: Kernels, *shape: int) -> Weight:
        return random_weight(kind, shape, hollow=ops.device.type == "meta")

    def as_in_files(weight: Weight, number: int = 0) -> Weight:
        return scaled(weight, [0.7 + 0.1 * number]) if kind == "nvfp4" else weight

    def dense(ops: Kernels, repack: bool = True) -> Callable[[], Tensor]:
        make, matrix = Inputs(ops), ops.pack(as_in_files(weights(ops, s.outputs, inputs)), "none", repack)
        x, add = make.floats(s.rows, inputs), make.floats(s.rows, s.outputs)
        return lambda: ops.linear(x, matrix, add)

    def routed(ops: Kernels) -> Callable[[], Tensor]:
        stack = [random_weight(kind, (s.width, inputs), seed, ops.device.type == "meta") for seed in range(experts)]
        make, matrices = Inputs(ops), ops.join([[*map(as_in_files, stack, range(experts))]], "none", repack=True)
        x, ids = make.floats(s.rows, 1, inputs), make.distinct(s.rows, s.top_k, experts)
        return lambda: ops.grouped(x, matrices, ids)

    def rows(ops: Kernels) -> Callable[[], Tensor]:
        table, ids = (
            ops.pack(weights(ops, s.width, inputs), "none", repack=False),
            Inputs(ops).distinct(s.rows, 1, s.width),
        )
        return lambda: ops.take(table, ids[:, 0])

    chosen = len(Inputs(Kernels()).distinct(s.rows, s.top_k, experts).unique())
    yield Case(f"{kind} dense", s.rows, dense, s.outputs * row_bytes(kind, inputs), rounds=True)
    yield Case(f"{kind} mapped", s.rows, partial(dense, repack=False), s.outputs * row_bytes(kind, inputs), rounds=True)
    yield Case(f"{kind} experts", s.rows, routed, chosen * s.width * row_bytes(kind, inputs), rounds=True)
    yield Case(f"{kind} rows", s.rows, rows)


def per_head_cases(s: Sizes) -> Iterator[Case]:
    """Yields the case of latent attention's key matrices: one for each head, with rows shorter than a run of 256."""

    def prepare(ops: Kernels) -> Callable[[], Tensor]:
        matrices = ops.pack(
            random_weight("q8_0", (s.heads, s.latent, 192), hollow=ops.device.type == "meta"), "none", False
        )
        x = Inputs(ops).floats(s.rows, s.heads, 256)[..., :192]
        return lambda: ops.grouped(x, matrices)

    yield Case("q8_0 heads", s.rows, prepare, s.heads * s.latent * row_bytes("q8_0", 192), rounds=True)


def attention_cases(s: Sizes) -> Iterator[Case]:
    def latent(make: Inputs) -> tuple[Any, ...]:
        pages, ranges, slots = make.paged(s.rows, s.context)
        pool, selection = (
            make.cached(slots, 1, s.latent + s.rope),
            make.distinct(s.rows, s.index_top_k, s.context - LAST - 6),
        )
        q = make.floats(s.rows, s.heads, s.latent + s.rope)
        return q, pool, pool[..., : s.latent], pages, ranges, s.latent**-0.5, selection

    def grouped(make: Inputs) -> tuple[Any, ...]:
        pages, ranges, slots = make.paged(s.rows, s.index_top_k + LAST)
        keys, values = (make.cached(slots, s.heads // 2, s.rope) for _ in "kv")
        return make.floats(s.rows, s.heads, s.rope), keys, values, pages, ranges, s.rope**-0.5

    yield case("attention latent", s, latent, 2 * s.index_top_k * (s.latent + s.rope), rounds=True)
    yield case("attention grouped", s, grouped, 2 * s.index_top_k * s.heads * s.rope, rounds=True)


def route_cases(s: Sizes) -> Iterator[Case]:
    yield case("route sigmoid", s, lambda m: (m.floats(s.rows, s.experts), m.floats(s.experts) / 4, s.top_k, 2.5, True))
    yield case("route softmax", s, lambda m: (m.floats(s.rows, s.experts), None, s.top_k, 0.5, False))


def children_inputs(make: Inputs, s: Sizes) -> tuple[Any, ...]:
    (logits, filters), ids = sampling_inputs(make, s), make.distinct(1, s.vocab, s.vocab)[0]
    return logits, 8, filters, make.distinct(s.rows, 1, 500)[:, 0] - 250, ids, make.distinct(s.rows, 1, 500)[:, 0]


def frontier_of(lines: int, width: int, expanded: int = 1) -> Tensor:
    """Returns a frontier whose nodes are ever less likely, and of which the first has been picked."""
    nodes = [Node(-0.4 - 0.1 * n, -0.4, n % 20, n // width, 1) for n in range(width * expanded)]
    rows = [nodes[0], nodes[0]._replace(depth=0), *nodes[1:]] if nodes else [Node(0, 0, 0, 0, 0)]
    return torch.tensor([rows] * lines, dtype=torch.float32)


def levels_of(lines: int, parents: int, beam: int, columns: int) -> tuple[Tensor, Tensor]:
    """Returns the attention ranges of a tree's first level, or of its root alone, and those that `beam` finishes."""
    first = 0 if parents == 1 else 1
    above = [(0, 0, *branch) for branch in branches(30, [-1] * parents)][first : first + parents]
    ranges = [(0, 0, above[0][2] + 1, 31 + first * parents + n, 0) for n in range(beam)]
    sets = lines, 1, columns // RANGES
    return torch.tensor(above).repeat(sets), torch.tensor(ranges).repeat(sets)


def beam_inputs(make: Inputs, s: Sizes) -> tuple[Any, ...]:
    above, ranges = map(make.ops.put, levels_of(s.rows, 4, 4, 2 * RANGES))
    children = -make.floats(s.rows, 16).abs(), make.distinct(s.rows, 16, 20)
    return -make.floats(s.rows, 4).abs(), above, *children, ranges, 0.5 + make.floats(s.rows, 2).abs()


def spoilt(logits: Tensor) -> Tensor:
    """Puts a NaN in the second row of every three, and an infinity in the third."""
    logits[1::3, -1], logits[2::3, 0] = torch.nan, -torch.inf
    return logits


def listed(operation: str, s: Sizes) -> list[Case]:
    names = [name for name in LISTED if name.split()[0] == operation]
    return [case(name, s, partial(inputs_of, name, s), rounds=name == "attend") for name in names]


def inputs_of(name: str, s: Sizes, make: Inputs) -> tuple[Any, ...]:
    return LISTED[name](make, s)


SIMPLE: dict[str, Callable[[Inputs, Sizes], tuple[Any, ...]]] = {
    "zeros": lambda m, s: (s.rows, s.width),
    "take": lambda m, s: (m.floats(s.width, s.hidden), m.distinct(1, s.rows, s.width)[0]),
    "store": lambda m, s: (
        m.cached(s.width, 2, s.rope),
        m.distinct(1, s.rows, s.width)[0],
        m.cached(s.rows, 2, s.rope, dtype=torch.float32),
    ),
    "concat": lambda m, s: ([m.floats(s.rows, s.heads, s.latent), m.floats(s.rows, s.heads, s.rope)],),
    "add": lambda m, s: (m.floats(s.rows, s.hidden), m.floats(s.rows, s.hidden)),
    "scale": lambda m, s: (m.floats(s.rows, s.hidden), 0.22),
    "swiglu": lambda m, s: (m.floats(s.rows, s.top_k, 2 * s.width),),
    "blend": lambda m, s: tuple(m.floats(s.rows, s.latent) for _ in range(3)),
    "tanh": lambda m, s: (m.floats(s.rows, s.latent),),
    "rms_norm": lambda m, s: (m.floats(s.rows, s.hidden - 8), m.floats(s.hidden - 8), 1e-5),
    "layer_norm": lambda m, s: (m.floats(s.rows, s.latent), m.floats(s.latent), m.floats(s.latent), 1e-6),
    "angles": lambda m, s: (m.distinct(1, s.rows, 100_000)[0], m.floats(s.rope // 2).abs() / 4, 1.0),
    "rope": lambda m, s: (m.floats(s.rows, s.heads, 2 * s.rope), m.floats(s.rows, 2, s.rope // 2), True),
    "mix": lambda m, s: (m.floats(s.rows, s.top_k, s.hidden), m.floats(s.rows, s.top_k), m.floats(s.rows, s.hidden)),
    "index": index_inputs,
    "extend": lambda m, s: (m.distinct(s.rows, s.index_top_k, s.context), m.distinct(1, s.rows, 500)[0] + s.context),
    "distribution": sampling_inputs,
    "sample": lambda m, s: (*sampling_inputs(m, s), (m.distinct(s.rows, 4, 500) - 250)[:, 2]),
    "convolve": lambda m, s: (
        *(m.floats(s.rows, s.hidden), m.floats(2, s.hidden), m.floats(s.rows, 2, s.hidden // 16)),
        *(LAST, m.floats(s.rows, s.hidden)),
    ),
    "rescore": lambda m, s: (
        *(m.distinct(s.rows, 16, s.vocab), m.floats(s.rows, 16), m.floats(s.rows, 16, s.latent)),
        *(m.floats(s.rows, s.latent), m.floats(s.rows, s.latent), s.vocab),
    ),
    "move": lambda m, s: (m.cached(s.width, 2, s.rope), m.ops.put(torch.tensor(MOVES))),
    "children": children_inputs,
    "pick": lambda m, s: (
        *(m.ops.put(frontier_of(s.rows, 8)), -m.floats(s.rows, 8).abs(), m.distinct(s.rows, 8, 20)),
        *(m.distinct(s.rows, 3, 500), m.floats(s.rows, 2).abs()),
    ),
    "beam": beam_inputs,
    "finite": lambda m, s: (spoilt(m.floats(s.rows, s.vocab)), m.distinct(1, s.rows, 500)[0]),
}
LISTED = SIMPLE | DEEPSEEK
OPERATIONS: dict[str, Callable[[Sizes], Any]] = {name.split()[0]: partial(listed, name.split()[0]) for name in LISTED}
OPERATIONS |= {"attention": attention_cases, "route": route_cases}


def all_cases(s: Sizes) -> Iterator[Case]:
    for kind in sorted(NATIVE):
        yield from matrix_case(kind, s)
    for cases in (per_head_cases, *OPERATIONS.values(), fused_cases):
        yield from cases(s)


def selected(cases: Iterable[Case], only: Sequence[str]) -> list[Case]:
    """Returns the cases of the operations and weight types in `only`, or all if it is empty."""
    return [case for case in cases if not only or case.name.split()[0] in only]


def last_line(error: Exception) -> str:
    """Triton's errors quote the source first, and end with the reason."""
    return f"{type(error).__name__}: {(str(error).strip() or '?').splitlines()[-1]}"


def exact_reference() -> Kernels:
    """Returns reference kernels that run on the CPU and round nothing."""
    reference = Kernels()
    reference.exact = True
    return reference


def outputs_of(result: Tensor | tuple[Tensor, ...]) -> list[Tensor]:
    return [tensor.cpu() for tensor in (result if isinstance(result, tuple) else [result])]


def difference(found: Any, right: Any, tolerance: float) -> str | None:
    """Says how a result departs from the reference, if it does.

    Each row is held to its own magnitude, so that a large row hides no error in another.
    """
    for ours, theirs in zip(outputs_of(found), outputs_of(right), strict=True):
        if not theirs.is_floating_point():
            if not torch.equal(ours, theirs):
                return "it chooses otherwise than its reference kernel"
        elif theirs.numel():
            ours, theirs = (torch.atleast_2d(tensor).flatten(1).float() for tensor in (ours, theirs))
            barred = ours.isneginf() & theirs.isneginf()
            ours, theirs = ours.masked_fill(barred, 0), theirs.masked_fill(barred, 0)
            theirs = theirs.masked_fill(theirs.isinf(), torch.nan)
            errors, sizes = (ours - theirs).abs().amax(1), theirs.abs().amax(1)
            for row in (~(errors <= tolerance * sizes)).nonzero().flatten().tolist():
                return f"it is {errors[row]:.2g} from its reference kernel, on values of up to {sizes[row]:.2g}"
    return None


def tolerance_for(case: Case, ops: Kernels) -> float:
    if ops.exact:
        return FLOAT
    return ROUNDED if case.rounds else CUTOFF if case.name == "distribution" else FLOAT


def disagreement(case: Case, ops: Kernels) -> str | None:
    """Says how the back end fails the case, or returns None if it passes."""
    try:
        return difference(case.prepare(ops)(), case.prepare(exact_reference())(), tolerance_for(case, ops))
    except Exception as error:  # Triton, its compilers and the driver share no narrower type
        return last_line(error)
