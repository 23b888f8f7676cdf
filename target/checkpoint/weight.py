"""A tensor in a file, read only when asked for."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor


@dataclass(frozen=True)
class Weight:
    path: Path
    offset: int
    dtype: torch.dtype
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def read(self) -> Tensor:
        """A private copy, so that a packed model does not keep its float file in memory too."""
        data = np.fromfile(self.path, np.uint8, self.size, offset=self.offset)
        return torch.from_numpy(data).view(self.dtype).view(self.shape)
