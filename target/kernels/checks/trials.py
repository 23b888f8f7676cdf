"""Checks a kernel against its reference kernel, on random values with the real call's sizes, types and strides.

So the program that is tried is the one that will run.
"""

import sys
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from target.kernels.checks.compare import FLOAT, ROUNDED, difference, exact_reference, on_host
from target.kernels.checks.inputs import Inputs
from target.kernels.checks.operations import OPERATIONS, PLAIN, method_of
from target.kernels.checks.values import FILTERS, Call
from target.kernels.cuda.ops import TritonKernels
from target.kernels.matrix import Part


class Extent(NamedTuple):
    """How many rows a trial has, and how many positions they attend to."""

    rows: int
    context: int


THOROUGH = Extent(33, 2600)  # past a tile of attention's rows and a hand of its keys, and past GLM-5.2's top-k
BRIEF = Extent(3, 150)  # for the interpreter
LONG = Extent(5, 40_000)  # for the fused indexer, as a chunk must have several blocks


def layout(value: Any) -> Any:
    """Returns what in an argument can change the program or its arithmetic, apart from the number of rows."""
    if isinstance(value, Tensor):
        return value.shape[1:], value.stride(), value.dtype, value.data_ptr() % 16 == 0
    if isinstance(value, Part):
        return value.kind, value.groups, value.outputs, value.inputs, value.tile, value.factors is None
    return tuple(map(layout, value)) if isinstance(value, list | tuple) else value


def walks_alike(ops: TritonKernels, name: str, call: Call) -> bool:
    wide, narrow = twins = ops.twin(), ops.twin()
    wide.tiles, narrow.tiles = (ops.tiles._replace(filling=programs) for programs in (0, sys.maxsize))
    return torch.equal(*(method_of(twin, name)(*call) for twin in twins))


def try_operation(ops: TritonKernels, name: str, real: Call, thorough: bool) -> str | None:
    """Says how the operation departs from its reference kernel, in its result or in what it leaves in its arguments."""
    operation = OPERATIONS[name]
    rows, context = BRIEF if not thorough else LONG if name == "fused index" else THOROUGH
    ours = operation.vary(
        Inputs(ops, len(FILTERS) if operation.whole_vocabulary else rows, context, coarse=True), *real
    )
    theirs, rounds = on_host(ours), name not in PLAIN
    found, right = method_of(ops, name)(*ours), method_of(exact_reference(), name)(*theirs)
    if operation.walks and ops.uses_graphs and not walks_alike(ops, name, ours):
        return "its bits in a wide step differ from those in a narrow one"
    tolerance = FLOAT if ops.exact and operation.tolerance == ROUNDED else operation.tolerance
    ours, theirs = tree_map_only(Tensor, lambda tensor: torch.nan_to_num(tensor.cpu(), 1e4, 1e4, -1e4), (ours, theirs))
    return difference(found, right, tolerance, rounds) or difference(ours, theirs, FLOAT, rounds)
