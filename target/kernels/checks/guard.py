"""Checks each new kind of call on this GPU against its reference kernel, and falls back if the check fails."""

import logging
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, TypeVar
from weakref import WeakValueDictionary, finalize

import torch
from torch import Tensor

from target.base.errors import UserError, last_line
from target.checkpoint.scales import scaled
from target.checkpoint.weight import Weight, kind_of
from target.kernels.checks.operations import OPERATIONS, PLAIN
from target.kernels.checks.products import ProductTrial, Sample
from target.kernels.checks.trials import layout, try_operation
from target.kernels.checks.values import Call
from target.kernels.cuda.arguments import heads_of
from target.kernels.cuda.fused.dense_ops import TALL
from target.kernels.cuda.fused.mixture_ops import CUDA_C
from target.kernels.cuda.fused.ops import SELECTED_ROWS, TritonFusions
from target.kernels.cuda.ops import TritonKernels
from target.kernels.cuda.tiles import FEW, MANY
from target.kernels.cuda.tuning import read_tuning
from target.kernels.cuda.upload import download
from target.kernels.fusions import Fusions, as_sum
from target.kernels.matrix import NATIVE, Matrix, Part, Repack, Stack
from target.kernels.ops import Kernels
from target.machine.limits import free_host_memory
from target.machine.placement import amount
from target.step.piecewise import Recorder

log = logging.getLogger(__name__)

OVERLAP = "dependent launch"
WIDTHS = 1, FEW // 2, FEW, 2 * FEW, MANY  # past each of these, a fused product may take another tile or a second one

Result = TypeVar("Result")


class GuardedKernels(TritonKernels):
    """Triton kernels with fallbacks for those that fail their trial.

    A fused operation gives way to the plain ones, still in a graph. A plain one runs its reference kernel on the GPU,
    and matrices of a failed type are multiplied on the CPU. Both of those read values on the host, so steps are then no
    longer recorded. Nor does any fused kernel run, as they share the plain ones' code.
    """

    trusts_replays = True

    def __init__(self, device: torch.device, host: Callable[[], Kernels], fuses: bool = True) -> None:
        super().__init__(device, fuses=fuses)
        if fuses and device.type == "cuda":
            self.tuning = read_tuning(torch.cuda.get_device_name(device))
        self.host, self.reference, self.fusions = host, Kernels(device=device), TritonFusions(self)
        self.thorough = not self.interpreted  # otherwise only a kernel's first call is tried
        self.tried: dict[str, set[Hashable]] = {}  # the kinds of call of each kernel or weight type
        self.samples: dict[Hashable, Sample] = {}
        self.parts: WeakValueDictionary[int, Part] = WeakValueDictionary()
        self.on_host: dict[int, tuple[Part, Matrix]] = {}
        for name in OPERATIONS:
            setattr(self if name in PLAIN else self.fusions, name.split()[-1], partial(self._guarded, name))

    def recorder(self, shared: list[Any]) -> Recorder | None:
        return super().recorder(shared) if self.tuned and self.trusts_replays else None

    @property
    def fused(self) -> Fusions:
        return self.fusions if self.fuses else Fusions(self)

    def unguarded(self) -> TritonKernels:
        return self.twin()

    def _trial(self, trial: Callable[[TritonKernels], str | None]) -> str | None:
        return trial(self.unguarded())

    def _attempt(
        self,
        kernel: str,
        signature: tuple[Hashable, ...],
        trial: Callable[[TritonKernels], str | None],
        fast: Callable[[], Result],
        slow: Callable[[], Result],
    ) -> Result:
        """Returns the result of `fast` if its trial passes. Trials happen in the warm-up run, never inside a graph."""
        if self.listing is not None:
            return fast()
        if kernel not in self.without:
            tried, kind = self.tried.setdefault(kernel, set()), signature if self.thorough else signature[0]
            try:
                if not (problem := None if kind in tried else self._trial(trial)):
                    tried.add(kind)
                    return fast()
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # Triton, its compilers and the driver share no narrower type
                if self.capturing:  # the recording fails, and the step then runs eagerly
                    raise
                problem = last_line(error)
            self._give_way(kernel, problem)
        return slow()

    def _give_way(self, kernel: str, problem: str) -> None:
        self.check_device()
        self.without |= {kernel}
        failure = f"The {kernel} kernel is not used on {self.device}: {problem}."
        if kernel in (CUDA_C, TALL) or kernel.startswith("fused"):
            self.revision += 1
            log.warning("%s A slower one runs instead. task=selftest writes a report.", failure)
            return
        self.tuned, instead = False, "Its reference kernel runs instead"
        if kernel not in PLAIN:
            parts = (part for part in self.parts.values() if part.kind == kernel)
            size = sum(part.copy.nbytes for part in parts if part.copy is not None)
            if size > (free := free_host_memory()):
                raise UserError(
                    f"{failure} The CPU cannot take over, as those weights are {amount(size)} and {amount(free)} of "
                    "its memory is free. Use device=cpu, or another type of weights. task=selftest writes a report."
                )
            instead = "The CPU multiplies those weights instead" + (f", from a copy of {amount(size)}" if size else "")
        log.warning(
            "%s %s. No step is a graph now, so expect it to take several times as long. task=selftest writes a report.",
            *(failure, instead),
        )

    def distrust_replays(self, problem: str) -> None:
        """Kernels that overlap are the likeliest to race, so that is given up first, and then graphs."""
        self.revision += 1
        if self.overlaps:
            self.overlaps, self.without = False, self.without | {OVERLAP}
            log.warning("%s Kernels no longer overlap.", problem)
        else:
            self.trusts_replays, self.uncaptured = False, f"{problem} No step is a graph now."
            log.warning(self.uncaptured)

    def _guarded(self, name: str, *call: Any) -> Any:
        operation, method, plain = OPERATIONS[name], name.split()[-1], name in PLAIN
        if plain:
            fast = partial(getattr(TritonKernels, method), self, *call)
            slow = partial(getattr(self.reference, method), *call)
            if name == "take" and not isinstance(call[0], Tensor):  # which `look_up` guards
                return fast()
        else:
            fast, slow = (partial(getattr(kind, method), self.fusions, *call) for kind in (TritonFusions, Fusions))
            if not self.tuned or name in self.without or needs_no_fused_kernel(method, call):
                return slow()
        if not operation.weighted:
            trial = partial(try_operation, name=name, real=call, thorough=self.thorough)
            return self._attempt(name, (name, layout(call[name == "zeros" :])), trial, fast, slow)

        def product_trial(ops: TritonKernels) -> str | None:
            trial = ProductTrial(ops, rows, self.sample_of)
            return getattr(trial, method)(*operation.vary(trial.make, *call))

        rows, variant = len(as_sum(call[0]).segments), self._variant(method, call)
        tile = method == "dispatch" and call[-1] and self.fusions.tile_size(call[-1], rows, call[2].top_k)
        if matrix := dense_matrix(method, call):
            tile = self.fusions.tiling(matrix, matrix[:1], rows)
        signature = name, layout(call), sum(rows > width for width in WIDTHS), tile
        again = partial(self._guarded, name, *call)
        return self._attempt(variant or name, signature, product_trial, fast, again)

    def _variant(self, method: str, call: Call) -> str | None:
        """Returns the variant of a fused product that the call would take. It can give way to the usual kernel."""
        if method == "routed":
            return CUDA_C if self.fusions.in_cuda_c(call[1], call[3]) else None
        matrix = dense_matrix(method, call)
        return TALL if matrix and self.fusions.is_tall(matrix, len(call[0])) else None

    def join(self, stacks: Sequence[Stack], quant: str, repack: Repack) -> Matrix:
        if all(kind_of(weight) in NATIVE | {"f64"} for stack in stacks for weight in stack):
            matrix = super().join(stacks, quant, repack)
            self.parts.update({id(part): part for part in matrix})
            return matrix
        if len(stacks) > 1:
            return tuple(part for stack in stacks for part in self.join([stack], quant, repack))
        kind, (outputs, inputs) = kind_of(stacks[0][0]), stacks[0][0].shape
        if kind not in self.without:
            self._give_way(kind, "there is none")
        return (Part(outputs, inputs, 0, weights=[*map(Weight.of, stacks[0])], kind=kind),)

    def _host_matrix(self, part: Part) -> Matrix:
        if id(part) not in self.on_host:
            weights = list(part.weights)
            for n, data in enumerate(() if part.copy is None else download(part.copy, part.kind, part.outputs)):
                scales = Weight.of(part.stored[n].cpu()) if part.kind == "fp8" and part.stored is not None else None
                weights.append(
                    Weight(data.numpy().reshape(-1), 0, part.kind, (part.outputs, part.inputs), scales, part.tile)
                )
            if part.factors is not None:
                weights = [
                    scaled(weight, [factor]) for weight, factor in zip(weights, part.factors.tolist(), strict=True)
                ]
            self.on_host[id(part)] = part, self.host().join([weights], "none", repack=False)
        return self.on_host[id(part)][1]

    def sample_of(self, part: Part, routed: bool, halves: int) -> Sample:
        """Returns a sample of the part's weights, read once for all the tilings that it is tried with."""
        if (key := (id(part), routed, halves)) not in self.samples:
            self.samples[key] = Sample.of(part, routed, halves)
            finalize(part, self.samples.pop, key)
        return self.samples[key]

    def multiply(
        self, out: Tensor, x: Tensor, part: Part, ids: Tensor | None, first: int | None, add: Tensor | None
    ) -> None:
        def on_host() -> None:
            host, matrix = self.host(), self._host_matrix(part)
            if out.ndim == 2:
                out.copy_(host.linear(x.cpu().float(), matrix, None if add is None else add.cpu()))
            else:
                out.copy_(host.grouped(x.cpu().float(), matrix, None if ids is None else ids.cpu(), first))

        def trial(ops: TritonKernels) -> str | None:
            return ProductTrial(ops, len(x), self.sample_of).multiply(out, x, part, ids, first, add)

        pairs = None if ids is None else ids.numel()
        tiling = self.tiling(part, len(x), heads_of(out), pairs)
        signature = "multiply", layout([part, out, x, ids, first, add]), tiling, len(x) == 1, len(x) > tiling.rows
        self._attempt(part.kind, signature, trial, partial(super().multiply, out, x, part, ids, first, add), on_host)

    def look_up(self, part: Part, ids: Tensor) -> Tensor:
        return self._attempt(
            part.kind,
            ("look_up", layout([part, ids])),
            lambda ops: ProductTrial(ops, len(ids), self.sample_of).look_up(part, ids),
            partial(super().look_up, part, ids),
            lambda: self.put(self.host().take(self._host_matrix(part), ids.cpu())),
        )


def dense_matrix(method: str, call: Call) -> Matrix | None:
    return call[1] if method == "project" else call[2] if method == "scores" else None


def needs_no_fused_kernel(method: str, call: Call) -> bool:
    if method == "total":
        return isinstance(call[0], Tensor)
    return len(call[0]) > SELECTED_ROWS if method == "index" else method == "routed" and call[2].schedule is None
