"""Lists the kernels of the stages that run together, on tensors with no values, and compiles them all at once."""

from collections.abc import Collection, Sequence
from itertools import chain
from time import perf_counter
from typing import Any

import torch
from torch import Tensor

from experiments.gpu_check.deepseek import v4_engine
from experiments.gpu_check.kernels import extent
from experiments.gpu_check.model import glm_loop
from experiments.gpu_check.stage import Setup
from spec.engine import precompile
from spec.selftest.widths import cases_by_width
from target.kernels.checks.cases import selected
from target.kernels.checks.compile import absent_kernels, list_cases
from target.kernels.cuda.ops import TritonKernels
from target.kernels.cuda.workers import compile_in_parallel


class Lister(TritonKernels):
    """Makes the launches of a GPU's kernels, and keeps what an engine would have compiled."""

    def __init__(self, ops: TritonKernels) -> None:
        vars(self).update(vars(ops.twin(torch.device("meta"))))
        self.listed: set[str] = set()

    def compile(self, listed: Collection[str]) -> None:
        self.listed.update(listed)

    def read(self, tensors: Sequence[Tensor]) -> list[list[Any]]:
        return [torch.zeros(tensor.shape, dtype=tensor.dtype).tolist() for tensor in tensors]


def kernels_of(setup: Setup, ops: TritonKernels) -> set[str]:
    lister, (only, sizes, widths) = Lister(ops), extent(setup)
    for engine in (glm_loop, v4_engine):
        precompile.compile_all(engine(setup, lister))
    return lister.listed | list_cases(ops, selected(chain(*cases_by_width(sizes, only, widths)), ()))


def compile_all(setup: Setup) -> None:
    ops = absent_kernels("sm_90") if setup.rehearsal else setup.kernels().unguarded()
    listed, began = sorted(kernels_of(setup, ops)), perf_counter()
    some = setup.sized(listed, [kernel for kernel in listed if "rope" in kernel][:3])
    setup.check("compiling", lambda: (failed := compile_in_parallel(some, ops.architecture)) and f"{failed} failed")
    seconds = perf_counter() - began
    setup.note(kernels=len(some), compile_seconds=seconds, headline=f"{len(some)} kernels in {seconds:.0f} s")
