"""Memory that the recordings of a step share. It lies outside a GPU's graph pool, which never shrinks."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

ALIGNMENT = 512  # as torch's own allocations have, so that a kernel is specialised alike for both


class Buffer:
    """Hands out the same memory at each call. It must have grown to its size before a graph is captured."""

    def __init__(self, device: torch.device) -> None:
        self.memory = torch.empty(0, dtype=torch.uint8, device=device)

    def cut(self, likes: Sequence[Tensor]) -> list[Tensor]:
        """Returns contiguous views of the buffer, with the shapes and types of `likes`."""
        starts = list(accumulate((like.nbytes + -like.nbytes % ALIGNMENT for like in likes), initial=0))
        if starts[-1] > len(self.memory):
            self.memory = self.memory.new_empty(max(starts[-1], 2 * len(self.memory)))
        return [
            self.memory[start : start + like.nbytes].view(like.dtype).view(like.shape)
            for start, like in zip(starts, likes, strict=False)
        ]


class ResidentTable:
    """The page table on a device. It keeps its shape as texts grow, and only the lines that changed are sent."""

    def __init__(self, shape: tuple[int, ...], device: torch.device) -> None:
        self.host, self.tensor = np.zeros(shape, np.int64), torch.zeros(shape, dtype=torch.int64, device=device)

    def update(self, table: np.ndarray) -> None:
        lines, width = table.shape
        changed = np.flatnonzero((self.host[:lines, :width] != table).any(1))
        if len(changed):
            some = slice(changed[0], changed[-1] + 1)
            self.host[some, :width] = table[some]
            self.tensor[some, :width].copy_(torch.from_numpy(table[some]), non_blocking=self.tensor.is_cuda)
