"""Records a step once for each shape of its inputs, and replays it."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Generic

import numpy as np
import torch
from torch import Tensor

from target.kernels.reference import Kernels
from target.kernels.relay import Outputs, Recording, Relay, Shared

KEPT = 256  # recordings
SPARE_BYTES = 128 << 20  # the most memory that they hold beside the newest one's
CARD_SHARES = 8  # times as much on a card, which keeps gigabytes back and takes long to record
ALIGNMENT = 16

Input = np.ndarray | Tensor  # on the host, or on the device already


class Inputs:
    """The tensors that a recording reads. The host's arrays lie in one buffer, so one transfer takes them all."""

    def __init__(self, inputs: Sequence[Input], device: torch.device) -> None:
        sizes = [value.nbytes if isinstance(value, np.ndarray) or device.type == "cpu" else 0 for value in inputs]
        starts = list(accumulate((size + -size % ALIGNMENT for size in sizes), initial=0))
        self.host = torch.from_numpy(np.empty(starts[-1] + ALIGNMENT, np.uint8))
        self.device = self.host if device.type == "cpu" else torch.empty_like(self.host, device=device)
        self.tensors: list[Tensor] = []
        self.arrays: list[np.ndarray | None] = []
        for value, start, size in zip(inputs, starts, sizes, strict=False):
            dtype = value.dtype if isinstance(value, Tensor) else torch.from_numpy(np.empty(0, value.dtype)).dtype
            host, there = (buffer[start : start + size].view(dtype) for buffer in (self.host, self.device))
            self.arrays.append(host.view(value.shape).numpy() if size else None)
            self.tensors.append(
                there.view(value.shape) if size else torch.empty(value.shape, dtype=dtype, device=device)
            )

    def fill(self, inputs: Sequence[Input]) -> None:
        for array, tensor, value in zip(self.arrays, self.tensors, inputs, strict=True):
            if array is not None:  # in NumPy, as torch's threads would compete with the kernels'
                array[...] = value if isinstance(value, np.ndarray) else value.numpy()
            elif isinstance(value, Tensor):
                tensor.copy_(value)
        if self.device is not self.host:  # CUDA has read unpinned memory by the time that this returns
            self.device.copy_(self.host, non_blocking=self.device.is_cuda)


class Captured(Generic[Outputs]):
    """`step` takes tensors and calls only kernel operations. Its outputs last until the next call."""

    def __init__(self, kernels: Kernels | Relay, step: Callable[..., Outputs]) -> None:
        self.kernels = kernels
        self.step = step
        self.recordings: OrderedDict[object, tuple[Inputs, Recording[Outputs]]] = OrderedDict()
        self.shared: Shared = {}

    def __call__(self, *values: Input) -> Outputs:
        shapes = tuple([value.shape for value in values])
        if shapes not in self.recordings:
            new = Inputs(values, self.kernels.device)
            self.recordings[shapes] = new, self.kernels.record(lambda: self.step(*new.tensors), self.shared)
        self.recordings.move_to_end(shapes)
        inputs, replay = self.recordings[shapes]
        inputs.fill(values)
        fresh, outputs = not replay.rehearsed or replay.replay is None, replay()
        if fresh:
            self._trim()
        return outputs

    def _trim(self) -> None:
        sizes = [replay.held + sum(t.nbytes for t in inputs.tensors) for inputs, replay in self.recordings.values()]
        spare = sum(sizes[:-1])
        while len(self.recordings) > KEPT or spare > SPARE_BYTES * (
            CARD_SHARES if self.kernels.device.type == "cuda" else 1
        ):
            self.recordings.popitem(last=False)
            spare -= sizes.pop(0)
