"""Checks each new kind of fused call on this GPU. One that fails gives way to the plain kernels, still in a graph."""

import logging
from collections.abc import Hashable
from functools import partial
from typing import TYPE_CHECKING, Any

from torch import Tensor

from target.kernels.cuda import trials
from target.kernels.cuda.fused.dense_ops import TALL
from target.kernels.cuda.fused.mixture_ops import CUDA_C
from target.kernels.cuda.fused.ops import SELECTED_ROWS, TritonFusions
from target.kernels.cuda.fused.trials import TILED, TRIALS, rows_in, try_fused
from target.kernels.cuda.tiles import FEW, MANY
from target.kernels.fusions import Fusions

if TYPE_CHECKING:
    from target.kernels.cuda.guarded import GuardedKernels

log = logging.getLogger(__name__)

WIDTHS = 1, FEW // 2, FEW, 2 * FEW, MANY  # past each of these, an operation may take another tile or a second one


class GuardedFusions(TritonFusions):
    """The fused operations, each behind its trial. Once a plain kernel has failed none runs, as they share its code."""

    ops: "GuardedKernels"

    def __init__(self, ops: "GuardedKernels") -> None:
        super().__init__(ops)
        for name in TRIALS:
            setattr(self, name, partial(self._attempt, name))

    def _declines(self, name: str, arguments: tuple[Any, ...]) -> bool:
        """Returns whether the call needs no fused kernel, and so no trial."""
        if name == "total":
            return isinstance(arguments[0], Tensor)
        if name == "index":
            return len(arguments[0]) > SELECTED_ROWS
        return name == "routed" and arguments[2].schedule is None

    def _variant(self, name: str, arguments: tuple[Any, ...]) -> str | None:
        if name == "routed":
            return CUDA_C if self.in_cuda_c(arguments[1].gate_up if arguments[3] else arguments[1].down) else None
        matrix = arguments[1] if name == "project" else arguments[2] if name == "scores" else None
        return TALL if matrix and self.is_tall(matrix, len(arguments[0])) else None

    def _signature(self, name: str, arguments: tuple[Any, ...]) -> Hashable:
        if not self.ops.thorough:
            return None
        rows = rows_in(arguments)
        tile = name == "dispatch" and arguments[-1] and self.tile_size(arguments[-1], rows, arguments[2].top_k)
        return trials.layout(arguments), name in TILED and sum(rows > width for width in WIDTHS), tile

    def _attempt(self, name: str, *arguments: Any) -> Any:
        ops, fast = self.ops, partial(getattr(TritonFusions, name), self, *arguments)
        if not ops.tuned or name in ops.without or self._declines(name, arguments):
            return getattr(Fusions, name)(self, *arguments)
        if ops.listing is not None:
            return fast()
        kernel, extent = self._variant(name, arguments) or name, trials.THOROUGH if ops.thorough else trials.BRIEF
        outcome = ops.tried_call(
            ("fused", kernel, self._signature(name, arguments)),
            lambda twin: try_fused(TritonFusions(twin), name, arguments, extent, ops.sample_of),
            fast,
        )
        if not isinstance(outcome, str):
            return outcome[0]
        self._give_way(kernel, outcome)
        return self._attempt(name, *arguments)

    def _give_way(self, kernel: str, problem: str) -> None:
        ops = self.ops
        ops.check_device()
        ops.without, ops.revision = ops.without | {kernel}, ops.revision + 1
        log.warning(
            "The %s kernel is not used on %s: %s. A slower one runs instead. task=selftest writes a report.",
            *(f"fused {kernel}" if kernel in TRIALS else kernel, ops.device, problem),
        )
