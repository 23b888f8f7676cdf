"""Records a step once for each shape of its inputs, and replays it."""

import logging
from collections import OrderedDict
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Generic, cast

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten

from target.step.batch import PageTable
from target.step.buffers import Buffer, ResidentTable
from target.step.piecewise import BackEnd, Outputs, PiecewiseCapture, Recording, Shared

log = logging.getLogger(__name__)

KEPT = 256  # the most recordings that a step keeps
SPARE_BYTES = 128 << 20  # the most memory that those recordings hold, apart from the newest
GRAPH_SPARE_BYTES = 1 << 30  # the same limit for a GPU's graphs, apart from the largest
LARGE_OUTPUT = 64 << 10  # bytes from which an output leaves the graph pool
ALIGNMENT = 16

Input = np.ndarray | Tensor  # on the host, or on the device already


class Inputs:
    """The tensors that a recording reads. The host's arrays lie in one buffer, so one transfer takes them all."""

    def __init__(self, inputs: Sequence[Input], device: torch.device, shared: Buffer) -> None:
        """Inputs that are already on a GPU are given space in `shared`."""
        hosted = [isinstance(value, np.ndarray) or device.type == "cpu" for value in inputs]
        sizes = [value.nbytes if on_host else 0 for value, on_host in zip(inputs, hosted, strict=True)]
        starts = list(accumulate((size + -size % ALIGNMENT for size in sizes), initial=0))
        self.host = torch.from_numpy(np.empty(starts[-1] + ALIGNMENT, np.uint8))
        self.device = self.host if device.type == "cpu" else torch.empty_like(self.host, device=device)
        places = iter(shared.cut([cast(Tensor, v) for v, on_host in zip(inputs, hosted, strict=True) if not on_host]))
        self.tensors: list[Tensor] = []
        self.arrays: list[np.ndarray | None] = []
        for value, start, size, on_host in zip(inputs, starts, sizes, hosted, strict=False):
            dtype = value.dtype if isinstance(value, Tensor) else torch.from_numpy(np.empty(0, value.dtype)).dtype
            host, there = (buffer[start : start + size].view(dtype) for buffer in (self.host, self.device))
            self.arrays.append(host.view(value.shape).numpy() if on_host else None)
            self.tensors.append(there.view(value.shape) if on_host else next(places))

    def fill(self, inputs: Sequence[Input]) -> None:
        for array, tensor, value in zip(self.arrays, self.tensors, inputs, strict=True):
            if array is not None:  # in NumPy, as torch's threads would compete with the kernels'
                array[...] = value if isinstance(value, np.ndarray) else value.numpy()
            elif isinstance(value, Tensor):
                tensor.copy_(value)
        if self.device is not self.host:  # CUDA has read unpinned memory by the time that this returns
            self.device.copy_(self.host, non_blocking=self.device.is_cuda)


class Captured(Generic[Outputs]):
    """A step that is recorded once for each shape of its inputs, and then replayed.

    `step` takes tensors and calls only kernel operations. Its outputs last until the next call.
    """

    def __init__(self, piecewise: PiecewiseCapture, step: Callable[..., Outputs]) -> None:
        self.piecewise, self.step = piecewise, step
        self.recordings: OrderedDict[object, tuple[Inputs, Recording[Outputs]]] = OrderedDict()
        self.shared: Shared = {}
        self.inputs = Buffer(piecewise.device)
        self.hits = self.misses = 0  # calls that only replayed, and the others

    def __call__(self, *values: Input) -> Outputs:
        shapes = tuple([value.shape for value in values])
        if shapes not in self.recordings:
            new = Inputs(values, self.piecewise.device, self.inputs)
            self.recordings[shapes] = new, self.piecewise.record(lambda: self._run(new.tensors), self.shared)
        self.recordings.move_to_end(shapes)
        inputs, replay = self.recordings[shapes]
        inputs.fill(values)
        fresh, hit, outputs = not replay.warmed_up or replay.replay is None, replay.replays, replay()
        self.hits, self.misses = self.hits + hit, self.misses + (not hit)
        if fresh:
            self._trim()
        return outputs

    def _run(self, tensors: list[Tensor]) -> Outputs:
        return self.step(*tensors)

    def _trim(self) -> None:
        sizes = [replay.held + sum(t.nbytes for t in inputs.tensors) for inputs, replay in self.recordings.values()]
        spare = sum(sizes[:-1])
        while len(self.recordings) > KEPT or spare > SPARE_BYTES:
            self.recordings.popitem(last=False)
            spare -= sizes.pop(0)


class CapturedGraphs(Captured[Outputs]):
    """On a GPU, the graphs of a step share one page table and one buffer for their large outputs.

    So none keeps memory of its own, and their pool stays near the size of the largest step.
    """

    def __init__(self, piecewise: PiecewiseCapture, step: Callable[..., Outputs]) -> None:
        super().__init__(piecewise, step)
        self.kernels, self.outputs = piecewise.back_ends[0], Buffer(piecewise.device)
        self.table, self.table_at = ResidentTable((0, 0), piecewise.device), -1
        self.revision = piecewise.revision

    def __call__(self, *values: Input) -> Outputs:
        if self.revision != self.piecewise.revision:  # or a row's bits would depend on when its graph was captured
            self.revision = self.piecewise.revision
            self._drop_all()
        for self.table_at, table in [(at, value) for at, value in enumerate(values) if isinstance(value, PageTable)]:
            if (shape := tuple(map(max, table.shape, self.table.host.shape))) != self.table.host.shape:
                self.table = ResidentTable(shape, self.piecewise.device)
                self._drop_all()
            self.table.update(table)
        others = [value for value in values if not isinstance(value, PageTable)]
        if self.kernels.listing is None:
            return super().__call__(*others)
        return self.piecewise.dry_run(lambda: self._run(Inputs(others, self.piecewise.device, self.inputs).tensors))

    def _run(self, tensors: list[Tensor]) -> Outputs:
        if self.table_at >= 0:
            tensors = [*tensors[: self.table_at], self.table.tensor, *tensors[self.table_at :]]
        leaves, tree = tree_flatten(self.step(*tensors))
        large = [at for at, leaf in enumerate(leaves) if isinstance(leaf, Tensor) and leaf.nbytes >= LARGE_OUTPUT]
        for at, place in zip(large, self.outputs.cut([leaves[at] for at in large]), strict=True):
            leaves[at] = self.kernels.copy(place, leaves[at])
        return cast(Outputs, tree_unflatten(leaves, tree))

    def _trim(self) -> None:
        """Drops all the graphs once they exceed the limits, as dropping one would free nothing from their pool."""
        sizes = [replay.held for _, replay in self.recordings.values()]
        if len(sizes) > KEPT or sum(sizes) - max(sizes) > GRAPH_SPARE_BYTES:
            log.warning("A step's %d graphs have outgrown their memory, and will be captured again.", len(sizes))
            self._drop_all()

    def _drop_all(self) -> None:
        self.recordings.clear()
        self.shared = {}


def captured(kernels: BackEnd | PiecewiseCapture, step: Callable[..., Outputs]) -> Captured[Outputs]:
    piecewise = kernels if isinstance(kernels, PiecewiseCapture) else PiecewiseCapture(kernels)
    return CapturedGraphs(piecewise, step) if piecewise.uses_graphs else Captured(piecewise, step)
