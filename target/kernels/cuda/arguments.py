"""Tensors, as kernels take them: an address and its strides."""

from typing import Any

from torch import Tensor

from target.checkpoint.kinds import block_of
from target.kernels.fusions import Sum
from target.kernels.matrix import Part
from target.kernels.reference.router import Routing


def strided(tensor: Tensor | None) -> tuple[Tensor | None, int, int]:
    """Returns the tensor with its row and head strides."""
    if tensor is None:
        return None, 0, 0
    return tensor, tensor.stride(0), tensor.stride(1) if tensor.ndim == 3 and tensor.shape[1] > 1 else 0


def heads_of(tensor: Tensor) -> int:
    return tensor.shape[1] if tensor.ndim == 3 else 1


def terms_of(x: Sum | None) -> tuple[Any, ...]:
    """Returns a sum's terms, as consumers.py takes them, and then the counts of its segments and its experts."""
    segments, add, experts, weights = x or (None,) * 4
    counts = (0 if tensor is None else tensor.shape[1] for tensor in (segments, weights))
    return *strided(segments), *strided(add)[:2], experts, weights, *counts


def stack_of(part: Part) -> tuple[Tensor, int, Tensor | None, int]:
    """Returns a part's weights and its codebook or scales, each with the stride between its matrices."""
    assert part.copy is not None
    scales_apart = part.stored.stride(0) if part.kind == "fp8" and part.stored is not None else 0
    return part.copy, part.copy.stride(0), part.stored, scales_apart


def row_bytes_of(part: Part) -> int:
    assert part.copy is not None
    return part.copy.shape[2]


def format_of(part: Part) -> dict[str, Any]:
    return {"KIND": part.kind, "SIZE": block_of(part.kind)[1], "TILE_ROWS": part.tile[0], "TILE_COLUMNS": part.tile[1]}


def routing_of(logits: Tensor, routing: Routing, tokens: Tensor | None) -> tuple[Any, ...]:
    """Returns the arguments of `router.route`, from its logits to its kept groups."""
    bias, top_k, scale, *settings, table = routing
    return logits, bias, table, *strided(tokens)[:2], float(scale), *logits.shape, top_k, *settings
