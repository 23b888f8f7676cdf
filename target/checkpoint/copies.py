"""Whether one tensor repeats another, which must be seen before it is left unread."""

import numpy as np
import torch

from target.checkpoint.weight import Weight

SAMPLED_ROWS = 256
ROUNDING_ERROR = 0.5  # of a matrix's norm; two bits a weight lose about 0.3


def is_copy(first: Weight, second: Weight) -> bool:
    """Returns whether every value is the same. It reads only as far as the first difference."""
    same = first.shape == second.shape and all(
        torch.equal(ours.float(), theirs.float()) for ours, theirs in zip(first.pieces(), second.pieces(), strict=True)
    )
    first.release()
    second.release()
    return same


def is_rounded_copy(first: Weight, second: Weight) -> bool:
    """Returns whether they are the same, but for the rounding of two different types."""
    if first.kind == second.kind or first.shape != second.shape:
        return is_copy(first, second)
    sample = np.arange(0, first.rows, max(1, first.rows // SAMPLED_ROWS))
    ours, theirs = (weight.read_rows(sample).float() for weight in (first, second))
    return bool((ours - theirs).norm() <= ROUNDING_ERROR * theirs.norm())
