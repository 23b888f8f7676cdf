"""Checks each new kind of call on this GPU against its reference kernel, and falls back if the check fails."""

import logging
from collections.abc import Callable, Hashable, Sequence
from functools import partial, wraps
from typing import Any, TypeVar
from weakref import WeakValueDictionary, finalize

import torch
from torch import Tensor
from triton import next_power_of_2

from target.checkpoint.scales import scaled
from target.checkpoint.weight import Weight, kind_of
from target.errors import UserError
from target.kernels.cases import last_line
from target.kernels.cuda.arguments import heads_of
from target.kernels.cuda.fused.guard import GuardedFusions
from target.kernels.cuda.ops import TritonKernels
from target.kernels.cuda.trials import (
    ARGUMENTS,
    BRIEF,
    THOROUGH,
    Sample,
    layout,
    try_look_up,
    try_operation,
    try_product,
)
from target.kernels.cuda.tuning import read_tuning
from target.kernels.cuda.upload import download
from target.kernels.fusions import Fusions
from target.kernels.matrix import NATIVE, Matrix, Part, Repack, Stack
from target.kernels.piecewise import Recorder
from target.kernels.reference import Kernels
from target.limits import free_host_memory
from target.placement import amount

log = logging.getLogger(__name__)

Result = TypeVar("Result")


class GuardedKernels(TritonKernels):
    """Triton kernels with fallbacks for those that fail their trial.

    A failed operation runs its reference kernel on the GPU. Matrices of a failed type are multiplied on the CPU.
    Either way steps are no longer recorded, as both read values on the host.
    """

    def __init__(self, device: torch.device, host: Callable[[], Kernels], fuses: bool = True) -> None:
        super().__init__(device, fuses=fuses)
        if fuses and device.type == "cuda":
            self.tuning = read_tuning(torch.cuda.get_device_name(device))
        self.fusions = GuardedFusions(self)
        self.host, self.reference = host, Kernels(device=device)
        self.thorough = not self.interpreted  # otherwise only a kernel's first call is tried
        self.sound: dict[str, bool] = {}  # by operation or weight type
        self.tried: set[Hashable] = set()
        self.samples: dict[Hashable, Sample] = {}
        self.parts: WeakValueDictionary[int, Part] = WeakValueDictionary()
        self.on_host: dict[int, tuple[Part, Matrix]] = {}
        for name in ARGUMENTS:
            setattr(self, name, self._guard(name, getattr(self, name)))

    def recorder(self, shared: list[Any]) -> Recorder | None:
        return super().recorder(shared) if all(self.sound.values()) else None

    @property
    def fused(self) -> Fusions:
        return self.fusions if self.fuses else Fusions(self)

    def unguarded(self) -> TritonKernels:
        return self.twin()

    def _give_up(self, name: str, problem: str) -> None:
        self.check_device()
        self.sound[name], self.tuned = False, False
        failure = f"The {name} kernel is not used on {self.device}: {problem}."
        instead = "Its reference kernel runs instead"
        if name not in ARGUMENTS:
            size = sum(part.copy.nbytes for part in self.parts.values() if part.kind == name and part.copy is not None)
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

    def _trial(self, trial: Callable[[TritonKernels], str | None]) -> str | None:
        return trial(self.unguarded())

    def tried_call(
        self, key: Hashable, trial: Callable[[TritonKernels], str | None], fast: Callable[[], Result]
    ) -> tuple[Result] | str:
        """Returns the result of `fast` if its trial passes, or else the problem.

        Trials happen in the warm-up run, so never inside a graph.
        """
        try:
            problem = None if key in self.tried else self._trial(trial)
            self.tried.add(key)
            return problem or (fast(),)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # Triton, its compilers and the driver share no narrower type
            if self.capturing:  # the recording fails, and the step then runs eagerly
                raise
            return last_line(error)

    def _attempt(
        self,
        name: str,
        signature: tuple[Hashable, ...],
        trial: Callable[[TritonKernels], str | None],
        fast: Callable[[], Result],
        slow: Callable[[], Result],
    ) -> Result:
        if self.listing is not None:
            return fast()
        if self.sound.setdefault(name, True):
            outcome = self.tried_call((name, signature if self.thorough else signature[0]), trial, fast)
            if not isinstance(outcome, str):
                return outcome[0]
            self._give_up(name, outcome)
        return slow()

    def _guard(self, name: str, fast: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(fast)
        def guarded(*arguments: Any) -> Any:
            if name == "take" and not isinstance(arguments[0], Tensor):
                return fast(*arguments)
            return self._attempt(
                name,
                (name, layout(arguments[name == "zeros" :])),
                lambda ops: try_operation(ops, name, arguments, THOROUGH if self.thorough else BRIEF),
                partial(fast, *arguments),
                partial(getattr(self.reference, name), *arguments),
            )

        return guarded

    def join(self, stacks: Sequence[Stack], quant: str, repack: Repack) -> Matrix:
        if all(kind_of(weight) in NATIVE | {"f64"} for stack in stacks for weight in stack):
            matrix = super().join(stacks, quant, repack)
            self.parts.update({id(part): part for part in matrix})
            return matrix
        if len(stacks) > 1:
            return tuple(part for stack in stacks for part in self.join([stack], quant, repack))
        kind, (outputs, inputs) = kind_of(stacks[0][0]), stacks[0][0].shape
        if self.sound.get(kind, True):
            self._give_up(kind, "there is none")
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

    def sample_of(self, part: Part, routed: bool, halves: int = 1) -> Sample:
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
            return try_product(ops, self.sample_of(part, ids is not None), out, x, part, ids, first, add)

        pairs = None if ids is None else ids.numel()
        tiling = self.tiling(part, len(x), heads_of(out), pairs)
        # `schedule` has a program for each power of two.
        rows = len(x) == 1, len(x) > tiling.rows, pairs and next_power_of_2(pairs)
        signature = "multiply", layout([part, out, x, ids, first, add]), tiling, rows
        self._attempt(part.kind, signature, trial, partial(super().multiply, out, x, part, ids, first, add), on_host)

    def look_up(self, part: Part, ids: Tensor) -> Tensor:
        return self._attempt(
            part.kind,
            ("look_up", layout([part, ids])),
            lambda ops: try_look_up(ops, self.sample_of(part, False), part, ids),
            partial(super().look_up, part, ids),
            lambda: self.put(self.host().take(self._host_matrix(part), ids.cpu())),
        )
