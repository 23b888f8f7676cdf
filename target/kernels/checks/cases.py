"""Calls that any back end can run on the same inputs: the table's examples, and products with each type of weight."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor
from torch.utils._pytree import tree_map

from target.base.errors import last_line
from target.checkpoint.kinds import block_of, row_bytes
from target.checkpoint.scales import scaled
from target.checkpoint.synthetic import random_weight
from target.checkpoint.weight import Weight
from target.kernels.checks import examples, values
from target.kernels.checks.compare import FLOAT, ROUNDED, difference, exact_reference
from target.kernels.checks.examples import SMALL, Sizes, matrix_of
from target.kernels.checks.inputs import Inputs
from target.kernels.checks.operations import OPERATIONS, Example, method_of
from target.kernels.fusions import Activation, Routed, Sum
from target.kernels.matrix import NATIVE
from target.kernels.ops import Kernels

WIDTHS = 1, 8, 9, 16, 17, 33, 128  # on each side of every change of tile
FUSED = "fused", "mixture"  # the first words of the fused operations' cases


class Mixture(NamedTuple):
    """The types of a layer's experts, and how they are routed."""

    gate_up: str
    down: str
    routing: str = "sigmoid"
    activation: Activation = Activation()


# Those that the CUDA C kernel takes, and then three that it does not.
MIXTURES = (
    Mixture("iq2_xxs", "iq3_xxs"),
    Mixture("q2_k", "q2_k"),
    Mixture("iq3_xxs", "iq2_xxs"),
    Mixture("iq2_xxs", "q2_k", "sqrtsoftplus", Activation(limit=1.5)),
    Mixture("q4_k", "q8_0"),
    Mixture("q2_k", "q5_0", "softmax", Activation(gelu=True)),
    Mixture("mxfp4", "mxfp4", "hashed", Activation(limit=1.5)),
)


class Case(NamedTuple):
    """One call of a kernel operation."""

    name: str  # the operation or weight type, then what tells its cases apart
    rows: int
    prepare: Callable[[Kernels], Callable[[], Any]]  # makes the inputs on that back end, and returns the call
    size: int = 0  # bytes that the call must read, where they are many
    tolerance: float = FLOAT

    def difference(self, ops: Kernels, found: Any, right: Any) -> str | None:
        return difference(found, right, FLOAT if ops.exact else self.tolerance, self.name.startswith(FUSED))


def prepare_example(name: str, example: Example, s: Sizes, ops: Kernels) -> Callable[[], Any]:
    make, operation, method = Inputs(ops, s.rows, ragged=not s.real), OPERATIONS[name], method_of(ops, name)
    call = example(make, s) if ops.device.type == "meta" else operation.vary(make, *example(make, s))

    def total(result: Any) -> Any:
        return ops.fused.total(result) if isinstance(result, Sum) else result

    def run() -> Any:
        result = tree_map(total, method(*call), is_leaf=lambda each: isinstance(each, Sum))
        return result, operation.writes(*call)

    return run


def operation_cases(s: Sizes) -> Iterator[Case]:
    floats = {"attention latent": s.latent + s.rope, "attention grouped": s.heads * s.rope}  # read for each key
    for name, operation in OPERATIONS.items():
        listed = operation.examples if isinstance(operation.examples, Mapping) else {"": operation.examples}
        for variant, example in listed.items():
            size = 2 * s.index_top_k * floats.get(whole := f"{name} {variant}".strip(), 0)
            yield Case(whole, s.rows, partial(prepare_example, name, example, s), size, operation.tolerance)


def matrix_case(kind: str, s: Sizes) -> Iterator[Case]:
    """Yields one weight type's cases. At small sizes, rows end inside a run of 256 where the type allows that."""
    inputs = s.hidden + (0 if s.real else block_of(kind)[0])
    experts = min(s.experts, 2 * s.top_k)

    def weights(ops: Kernels, *shape: int) -> Weight:
        return random_weight(kind, shape, header_only=ops.device.type == "meta")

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
        table = ops.pack(weights(ops, s.width, inputs), "none", repack=False)
        ids = Inputs(ops).distinct(s.rows, 1, s.width)
        return lambda: ops.take(table, ids[:, 0])

    chosen = len(Inputs(Kernels()).distinct(s.rows, s.top_k, experts).unique())
    yield Case(f"{kind} dense", s.rows, dense, s.outputs * row_bytes(kind, inputs), ROUNDED)
    yield Case(f"{kind} mapped", s.rows, partial(dense, repack=False), s.outputs * row_bytes(kind, inputs), ROUNDED)
    yield Case(f"{kind} experts", s.rows, routed, chosen * s.width * row_bytes(kind, inputs), ROUNDED)
    yield Case(f"{kind} rows", s.rows, rows)


def per_head_cases(s: Sizes) -> Iterator[Case]:
    """Yields the case of latent attention's key matrices: one for each head, with rows shorter than a run of 256."""

    def prepare(ops: Kernels) -> Callable[[], Tensor]:
        matrices = ops.pack(
            random_weight("q8_0", (s.heads, s.latent, 192), header_only=ops.device.type == "meta"), "none", False
        )
        x = Inputs(ops).floats(s.rows, s.heads, 256)[..., :192]
        return lambda: ops.grouped(x, matrices)

    yield Case("q8_0 heads", s.rows, prepare, s.heads * s.latent * row_bytes("q8_0", 192), ROUNDED)


def mixture(kind: Mixture, s: Sizes) -> Case:
    hidden, width, outputs = (s.hidden, s.width, s.hidden) if s.real else (512, 256, 48)
    count = min(s.experts, 2 * s.top_k)

    def prepare(ops: Kernels) -> Callable[[], Any]:
        make, fused = Inputs(ops, s.rows), ops.fused
        gate_up = matrix_of(ops, hidden, (kind.gate_up, 2 * width), groups=count)
        experts = Routed(gate_up, matrix_of(ops, width, (kind.down, outputs), groups=count), None, kind.activation)
        x, inner = make.floats(s.rows, hidden), make.floats(s.rows, s.top_k, width)
        routing = values.route(make, make.normal(1, count), *examples.routing(make, count, s.top_k, kind.routing))
        shared = Sum(make.floats(s.rows, 3, 2 * s.width)), kind.activation._replace(gelu=False)

        def call() -> Any:
            chosen = fused.dispatch(x, routing[0], routing[1], routing[2], *shared, experts)
            return *chosen[:3], fused.routed(x, experts, chosen, True), fused.routed(inner, experts, chosen, False)

        return call

    size = 2 * width * row_bytes(kind.gate_up, hidden) + hidden * row_bytes(kind.down, width)
    return Case(f"mixture {kind.gate_up} {kind.down}", s.rows, prepare, min(count, s.rows * s.top_k) * size, ROUNDED)


def all_cases(s: Sizes) -> Iterator[Case]:
    for kind in sorted(NATIVE):
        yield from matrix_case(kind, s)
    yield from per_head_cases(s)
    yield from operation_cases(s)
    yield from (mixture(kind, s) for kind in MIXTURES)


def case_named(name: str, s: Sizes = SMALL) -> Case:
    return next(case for case in all_cases(s) if case.name == name)


def selected(cases: Iterable[Case], only: Sequence[str]) -> list[Case]:
    """Returns the cases of the operations and weight types in `only`, or all if it is empty."""
    return [case for case in cases if not only or case.name.split()[0] in only]


def disagreement(case: Case, ops: Kernels) -> str | None:
    """Says how the back end fails the case, or returns None if it passes."""
    try:
        return case.difference(ops, case.prepare(ops)(), case.prepare(exact_reference())())
    except Exception as error:  # Triton, its compilers and the driver share no narrower type
        return last_line(error)
