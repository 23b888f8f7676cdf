"""Ridge regression with many features, in bounded memory."""

import torch
from torch import Tensor

from target.kernels.ops import Kernels

MOST_SIDE = 16384  # of the system that is solved, which then takes 1 GiB
MOST_VALUES = 3 << 28  # of the inputs, in bfloat16
PIECE = 2048
LEAST_VARIANCE = 1e-3  # of the outputs' mean; a direction with less is hardly rescaled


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


def standardise(x: Tensor) -> Tensor:
    """Divides each feature by its spread, in place, and returns the spreads."""
    squares = sum((piece.float().square().sum(0) for piece in x.split(PIECE)), torch.zeros((), device=x.device))
    spread = (squares / len(x)).sqrt().clamp(min=1e-6)
    for piece in x.split(PIECE):
        piece.div_(spread)
    return spread


def coefficients(x: Tensor, y: Tensor, strength: float, ops: Kernels) -> Tensor:
    """Returns the matrix [features, outputs] of a ridge regression, whose penalty is `strength` for each feature."""
    penalty = strength * x.shape[1]
    if len(x) >= x.shape[1]:
        return solved(x, product(x, y, ops), penalty, ops)
    return product(x, solved(x.T, y, penalty, ops), ops)


def ridge(x: Tensor, y: Tensor, strength: float, ops: Kernels) -> Tensor:
    """Returns the matrix [outputs, features] that best maps rows of x to those of y. It scales x in place."""
    spread = standardise(x)
    return coefficients(x, y, strength, ops).T / spread.to(ops.device)


def moments_to(power: float, rows: Tensor, floor: Tensor, ops: Kernels) -> Tensor:
    """Returns a power of the rows' second moments, a matrix."""
    exact = Kernels(torch.float32, ops.device)  # as bfloat16's rounding would swamp the small directions
    values, vectors = torch.linalg.eigh(product(rows, rows, exact) / len(rows))
    return (vectors * (values.clamp(min=0) + floor) ** power) @ vectors.T


def unshrunk_ridge(x: Tensor, y: Tensor, strength: float, keeps_size: bool, ops: Kernels) -> Tensor:
    """Returns a matrix like `ridge`'s whose outputs vary as much as y does, in every direction. It scales x and y.

    A ridge shrinks what is hard to predict, such as a rare token, and a drafter would then read a blurred context.
    Rows count alike whatever their size. Unless it `keeps_size`, only the direction of an output matters.
    """
    spread = standardise(x)
    for inputs, outputs in zip(x.split(PIECE), y.split(PIECE), strict=True):
        size = inputs.float().square().mean(1, keepdim=True).sqrt().clamp(min=1e-6)
        inputs.div_(size)
        outputs.div_(size if keeps_size else 1)
    weights, floor = coefficients(x, y, strength, ops), LEAST_VARIANCE * y.square().mean().to(ops.device)
    found = torch.cat([piece.to(ops.device, ops.dtype) @ weights.to(ops.dtype) for piece in x.split(PIECE)])
    return moments_to(0.5, y, floor, ops) @ moments_to(-0.5, found, floor, ops) @ weights.T / spread.to(ops.device)
