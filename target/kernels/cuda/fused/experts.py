"""The CUDA C kernel for routed experts: which matrices it takes, and its table."""

import functools
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from target.kernels.cpu.stored import codebook
from target.kernels.cuda.nvrtc import CudaKernel
from target.kernels.matrix import Matrix

EXPERTS = CudaKernel(Path(__file__).with_suffix(".cu"))
TABLE_BYTES = {"iq2_xxs": 1 << 16, "iq3_xxs": 1 << 16, "q2_k": 0}  # of shared memory, for each type that it takes


def takes(matrix: Matrix) -> bool:
    """Returns whether the matrix is of one of its types, and has whole pairs of bands."""
    part, *others = matrix
    return not others and part.kind in TABLE_BYTES and part.outputs % 16 == 0 and part.factors is None


@functools.cache
def table_on(kind: str, device: torch.device) -> Tensor:
    """Returns 16 bytes of each half of the table's 256 lines, which the kernel repeats, and then 8 signed levels."""
    table = np.zeros((257, 32), np.uint8)
    if (book := codebook(kind)) is not None:
        signs = np.arange(256)[:, None] >> np.arange(8) & 1
        signs[:, 7] = signs[:, :7].sum(1) & 1  # an even number are negative
        halves = [book.reshape(256, -1), 255 * signs]
        if kind == "iq2_xxs":
            levels = np.unique(book)
            table[256] = np.tile([*levels, 0, *-levels, 0], 4)
            nibbles = np.searchsorted(levels, halves[0]), 4 * signs
            halves = [half[:, 0::2] | half[:, 1::2] << 4 for half in nibbles]
        table[:256] = np.concatenate([np.tile(half, 16 // half.shape[1]) for half in halves], 1)
    return torch.from_numpy(table).to(device)
