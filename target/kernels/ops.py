"""The interface between models and back ends: the operations, the memory that they use, and their recording."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import MappingProxyType
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor

from target.checkpoint.kinds import DTYPES
from target.kernels.fusions import Fusions
from target.kernels.reference.operations import Operations
from target.step.batch import CPU_CHUNK
from target.step.piecewise import Outputs, PiecewiseCapture, Recorder, Recording, Shared


class Kernels(Operations):
    """The reference back end, and the base class whose operations a tuned back end overrides."""

    name = "torch"
    tuned = False  # tuned kernels are batch-invariant; torch's are not
    must_be_tuned = False  # whether the reference kernels were not asked for, so that timing them would mislead
    interpreted = False  # whether it runs in an interpreter, so slowly that its times mean nothing
    cache = "f32"  # the type of the KV cache's pools
    prefill_chunk = CPU_CHUNK
    uses_graphs = False  # if so, steps are padded to a few shapes
    architecture = ""  # a GPU's architecture, such as sm_90
    tuning: Mapping[str, dict[str, int]] = MappingProxyType({})  # a GPU's tuning table
    listing: set[str] | None = None  # while this is a set, kernels are noted in it and not launched
    revision = 0  # rises when a fused kernel gives way, which outdates the steps that were recorded with it
    without: frozenset[str] = frozenset()  # the kernels and weight types that have given way
    uncaptured: str | None = None  # a note on why some step runs without a graph
    unreplayed = 0  # counts the steps that ran before they had a graph, or were captured

    def __init__(self, dtype: torch.dtype = torch.float32, device: torch.device = Operations.device) -> None:
        self.dtype, self.device, self.threads = dtype, device, torch.get_num_threads()
        self.in_place = WeakSet()

    @property
    def fused(self) -> Fusions:
        return Fusions(self)

    def unguarded(self) -> "Kernels":
        """Returns the same kernels with nothing to fall back on, for testing them."""
        return self

    def recorder(self, shared: list[Any]) -> Recorder | None:
        """Returns a recorder for a step, or None if operations can only run eagerly."""
        return None

    def record(self, step: Callable[[], Outputs], shared: Shared | None = None) -> Recording[Outputs]:
        return PiecewiseCapture(self).record(step, shared)

    def read(self, tensors: Sequence[Tensor]) -> list[list[Any]]:
        """Returns the tensors' values as lists on the host. A GPU does it in one transfer."""
        return [tensor.tolist() for tensor in tensors]

    def keep_awake(self) -> None:
        """Keeps the worker threads from going to sleep while no step runs."""

    def wait(self) -> None:
        """Waits until the device has done all that it was given."""
        if self.device.type == "mps":
            torch.mps.synchronize()

    def check_device(self) -> None:
        """Raises `DeviceLost` if the device has stopped working."""

    def distrust_replays(self, problem: str) -> None:
        """Hears that a replay has differed from its step's plain run."""

    def compile(self, listed: Collection[str]) -> None:
        """Compiles the kernels that a `listing` has collected."""

    def empty(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.empty(shape, dtype=dtype or self.dtype, device=self.device)

    def zeros(self, *shape: int) -> Tensor:
        return torch.zeros(shape, dtype=self.dtype, device=self.device)

    @property
    def cache_dtype(self) -> torch.dtype:
        return self.dtype if self.cache == "f32" else DTYPES[self.cache]

    def pool(self, slots: int, heads: int, dim: int, dtype: torch.dtype | None = None) -> Tensor:
        """Allocates one KV cache pool [slots, heads, dim]."""
        return self.empty(slots, heads, dim, dtype=dtype or self.cache_dtype)


@contextmanager
def compiling(back_ends: Sequence[Kernels]) -> Iterator[bool]:
    """In the block, GPUs only list their kernels, and values mean nothing. All that is listed then compiles at once.

    It yields false, and lists nothing, where a reference kernel would use those values, or there is nothing to compile.
    """
    listed: dict[Kernels, set[str]] = {ops: set() for ops in back_ends if ops.uses_graphs and not ops.interpreted}
    listed = listed if all(ops.tuned for ops in back_ends) else {}
    try:
        for ops, kernels in listed.items():
            ops.listing = kernels
        yield bool(listed)
    finally:
        for ops in listed:
            ops.listing = None
    for architecture, ops in {ops.architecture: ops for ops in listed}.items():
        ops.compile({kernel for other in listed if other.architecture == architecture for kernel in listed[other]})
