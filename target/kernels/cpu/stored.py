"""Describes matrices to the C kernels, as blocks.h's `Stored`."""

import functools
from collections.abc import Sequence

import gguf
import numpy as np
import torch
from torch import Tensor

from target.checkpoint.fp4 import Fp4Weight
from target.checkpoint.kinds import GGML
from target.checkpoint.weight import Weight
from target.kernels.matrix import NATIVE, tile_bytes

NUMBERS = {kind: int(GGML[kind]) for kind in NATIVE - {"fp8"}} | {"fp8": 100, "e8m0": 101}
FP4 = 102


@functools.cache
def codebook(kind: str) -> np.ndarray | None:
    reader = getattr(gguf.quants, kind.upper(), None)
    if reader is None or reader.grid_hex is None:
        return None
    reader.init_grid()
    return np.ascontiguousarray(reader.grid.astype(np.int8))


def in_place(weights: Sequence[Weight]) -> Tensor:
    """Describes weights that are read in place. The result holds their addresses, so they must outlive it."""
    rows = []
    for weight in weights:
        if isinstance(weight, Fp4Weight):
            codes, exponents = (part.bytes.ctypes.data for part in (weight.codes, weight.exponents))
            rows.append((codes, FP4, weight.codes.row_bytes, exponents, 0, 0, 0))
            continue
        table = weight.scales.bytes if weight.scales else codebook(weight.kind)
        addresses = weight.bytes.ctypes.data, 0 if table is None else table.ctypes.data
        scales = NUMBERS[weight.scales.kind] if weight.scales else 0
        rows.append((addresses[0], NUMBERS[weight.kind], weight.row_bytes, addresses[1], scales, *weight.tile))
    return torch.tensor(rows)


def in_tiles(tiles: Tensor, kind: str) -> Tensor:
    """Describes repacked matrices. `tiles` is [matrices, tiles, bytes]."""
    return torch.tensor([(matrix.data_ptr(), NUMBERS[kind], tiles.shape[2], 0, 0, 0, 0) for matrix in tiles])


def unplaced_tiles(count: int, kind: str, inputs: int) -> Tensor:
    """Describes repacked matrices whose addresses, in the first column, are yet to be written."""
    return torch.tensor([(0, NUMBERS[kind], tile_bytes(kind, inputs), 0, 0, 0, 0)] * count)
