"""Pads a step's inputs to a few shapes, so that a GPU needs few graphs.

Padding repeats the last row. Its copies write the same bits to the same slot, and activate no further expert.
"""

from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from target.step.batch import PageTable

EXACT = 8  # rows up to which every count has its own graph

Item = TypeVar("Item")


def bucket(rows: int) -> int:
    """Returns the padded count of rows. There are four sizes for each doubling, all multiples of four."""
    if rows <= EXACT:
        return rows
    step = max(4, 1 << (rows - 1).bit_length() - 3)
    return -(-rows // step) * step


def padded(value: Any, rows: int) -> Any:
    """Pads an array or tensor to that many rows by repeating its last. An empty array gets zeros."""
    if len(value) == rows:
        return value
    if isinstance(value, Tensor):
        return torch.cat([value, value[-1:].expand(rows - len(value), *value.shape[1:])])
    if not len(value):
        return np.zeros((rows, *value.shape[1:]), value.dtype)
    return value[np.minimum(np.arange(rows), len(value) - 1)]


def pad_rows(values: Sequence[Any], least: int = 0) -> list[Any]:
    """Pads the values to the first one's bucket, except for a page table and anything empty."""
    rows = bucket(max(len(values[0]), least))
    return [value if isinstance(value, PageTable) or not len(value) else padded(value, rows) for value in values]


def pad_requests(requests: Sequence[Item]) -> list[Item]:
    """Pads the requests to a power of two, as a drafter has a graph for each count of requests at each K."""
    return [*requests, *[requests[-1]] * ((1 << (len(requests) - 1).bit_length()) - len(requests))]
