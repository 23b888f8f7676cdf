"""Records a step once for each shape of its inputs, and replays it."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Generic

import numpy as np
import torch

from target.kernels.reference import Kernels, Outputs, Recording

KEPT = 32  # recordings
SPARE_BYTES = 128 << 20  # the most working memory that they hold beside the newest one's


class Captured(Generic[Outputs]):
    """`step` takes tensors and calls only kernel operations. This takes arrays; outputs last until the next call."""

    def __init__(self, kernels: Kernels, step: Callable[..., Outputs]) -> None:
        self.kernels = kernels
        self.step = step
        self.recordings: OrderedDict[object, tuple[list[np.ndarray], Recording[Outputs]]] = OrderedDict()

    def __call__(self, *inputs: np.ndarray) -> Outputs:
        shapes = tuple([array.shape for array in inputs])
        if shapes not in self.recordings:
            buffers = [array.copy() for array in inputs]
            tensors = [torch.from_numpy(buffer) for buffer in buffers]
            self.recordings[shapes] = buffers, self.kernels.record(lambda: self.step(*tensors))
            self._trim()
        self.recordings.move_to_end(shapes)
        buffers, replay = self.recordings[shapes]
        for buffer, array in zip(buffers, inputs, strict=True):
            buffer[...] = array
        return replay()

    def _trim(self) -> None:
        sizes = [replay.size + sum(buffer.nbytes for buffer in buffers) for buffers, replay in self.recordings.values()]
        while len(sizes) > KEPT or sum(sizes[:-1]) > SPARE_BYTES:
            self.recordings.popitem(last=False)
            del sizes[0]
