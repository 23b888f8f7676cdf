"""Ridge regression with many features, in bounded memory."""

import torch
from torch import Tensor

from target.kernels.reference import Kernels

MOST_SIDE = 16384  # of the system that is solved, which then takes 1 GiB
MOST_VALUES = 3 << 28  # of the inputs, in bfloat16
PIECE = 2048


def most_rows(features: int) -> int:
    """Returns how many rows a regression can take. Past MOST_SIDE features, they are the side of its system."""
    return min(MOST_VALUES // features, MOST_SIDE if features > MOST_SIDE else MOST_VALUES)


def product(a: Tensor, b: Tensor, ops: Kernels) -> Tensor:
    """Returns a.T @ b. The pieces are multiplied in the kernels' type, and summed in float32."""
    total = torch.zeros(a.shape[1], b.shape[1], device=ops.device)
    for left, right in zip(a.split(PIECE), b.split(PIECE), strict=True):
        total += left.to(ops.device, ops.dtype).T @ right.to(ops.device, ops.dtype)
    return total


def solved(a: Tensor, right: Tensor, penalty: float, ops: Kernels) -> Tensor:
    """Solves (a.T @ a + penalty) w = right. Only the lower triangle is built, as the factorisation reads no more."""
    gram = torch.zeros(a.shape[1], a.shape[1], device=ops.device)
    for start in range(0, len(gram), PIECE):
        stop = start + PIECE
        gram[start:stop, :stop] = product(a[:, start:stop], a[:, :stop], ops)
    gram.diagonal().add_(penalty)
    return torch.cholesky_solve(right.to(ops.device, torch.float32), torch.linalg.cholesky(gram))


def ridge(x: Tensor, y: Tensor, strength: float, ops: Kernels) -> Tensor:
    """Returns the matrix [outputs, features] that best maps rows of x to those of y. It scales x in place.

    Each feature counts by its own spread, and the penalty is `strength` for each feature.
    """
    squares = sum((piece.float().square().sum(0) for piece in x.split(PIECE)), torch.zeros((), device=x.device))
    spread, penalty = (squares / len(x)).sqrt().clamp(min=1e-6), strength * x.shape[1]
    for piece in x.split(PIECE):
        piece.div_(spread)
    if len(x) >= x.shape[1]:
        weights = solved(x, product(x, y, ops), penalty, ops)
    else:
        weights = product(x, solved(x.T, y, penalty, ops), ops)
    return (weights / spread.to(ops.device)[:, None]).T
