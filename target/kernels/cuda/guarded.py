"""A safe first run: each kernel is held to its twin on this card before its first use, and gives way if it fails."""

import logging
from collections.abc import Callable, Sequence
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor

from target.checkpoint.weight import Weight, kind_of
from target.kernels.cases import OPERATIONS, SMALL, disagreement, last_line, matrix_case
from target.kernels.cuda.ops import TritonKernels
from target.kernels.cuda.upload import download
from target.kernels.matrix import NATIVE, Matrix, Part, Repack, Stack
from target.kernels.reference import Kernels
from target.kernels.relay import Recorder

log = logging.getLogger(__name__)


class GuardedKernels(TritonKernels):
    """An operation that fails runs as its twin on the card. Matrices of a type that fails are multiplied on the CPU.

    Either way steps are no longer recorded, as both read values on the host.
    """

    def __init__(self, device: torch.device, host: Callable[[], Kernels]) -> None:
        super().__init__(device)
        self.host, self.twins = host, Kernels(device=device)
        self.twins.clipped = self.clipped
        self.sound: dict[str, bool] = {}  # by operation or weight type
        self.on_host: dict[int, tuple[Part, Matrix]] = {}
        for name in OPERATIONS:
            setattr(self, name, self._guard(name, getattr(self, name)))

    def recorder(self, shared: list[Any]) -> Recorder | None:
        return super().recorder(shared) if all(self.sound.values()) else None

    def unguarded(self) -> Kernels:
        plain = TritonKernels(self.device)
        plain.exact, plain.cache = self.exact, self.cache
        return plain

    def _passes(self, name: str) -> bool:
        if name not in self.sound:
            plain = self.unguarded()
            cases = OPERATIONS[name](SMALL) if name in OPERATIONS else matrix_case(name, SMALL)
            self.sound[name] = True
            if problem := next(filter(None, (disagreement(case, plain) for case in cases)), None):
                self._give_up(name, problem)
        return self.sound[name]

    def _give_up(self, name: str, problem: str) -> None:
        self.sound[name], self.tuned = False, False
        instead = "Its torch twin runs" if name in OPERATIONS else "The CPU multiplies those weights"
        log.warning(
            "The %s kernel is not used on %s: %s. %s instead, which is slow. task=selftest writes a report.",
            *(name, self.device, problem, instead),
        )

    def _attempt(self, name: str, fast: Callable[[], Any], slow: Callable[[], Any]) -> Any:
        """The real sizes compile other code than the check's, so that can still fail."""
        if self._passes(name):
            try:
                return fast()
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # Triton, its compilers and the driver share no narrower type
                self._give_up(name, last_line(error))
        return slow()

    def _guard(self, name: str, fast: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(fast)
        def guarded(*arguments: Any, **options: Any) -> Any:
            if name == "take" and not isinstance(arguments[0], Tensor):
                return fast(*arguments, **options)
            slow = getattr(self.twins, name)
            return self._attempt(name, partial(fast, *arguments, **options), partial(slow, *arguments, **options))

        return guarded

    def join(self, stacks: Sequence[Stack], quant: str, repack: Repack) -> Matrix:
        if all(kind_of(weight) in NATIVE | {"f64"} for stack in stacks for weight in stack):
            return super().join(stacks, quant, repack)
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
            self.on_host[id(part)] = part, self.host().join([weights], "none", repack=False)
        return self.on_host[id(part)][1]

    def multiply(
        self, out: Tensor, x: Tensor, part: Part, ids: Tensor | None, first: int | None, add: Tensor | None
    ) -> None:
        def on_host() -> None:
            host, matrix = self.host(), self._host_matrix(part)
            if out.ndim == 2:
                out.copy_(host.linear(x.cpu(), matrix, None if add is None else add.cpu()))
            else:
                out.copy_(host.grouped(x.cpu(), matrix, None if ids is None else ids.cpu(), first))

        self._attempt(part.kind, partial(super().multiply, out, x, part, ids, first, add), on_host)

    def look_up(self, part: Part, ids: Tensor) -> Tensor:
        def on_host() -> Tensor:
            return self.put(self.host().take(self._host_matrix(part), ids.cpu()))

        return self._attempt(part.kind, partial(super().look_up, part, ids), on_host)
