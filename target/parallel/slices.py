"""A tensor parallel rank's slice of every layer: some heads, some experts, and part of each dense MLP's width."""

import copy
from dataclasses import replace

import numpy as np
import torch

from target.checkpoint.kinds import block_of, row_bytes
from target.checkpoint.weight import Weight
from target.errors import UserError
from target.models.decoder import Architecture


def part_of(count: int, rank: int, ranks: int) -> range:
    return range(count * rank // ranks, count * (rank + 1) // ranks)


def slice_architecture(architecture: Architecture, rank: int, ranks: int) -> Architecture:
    """Returns one rank's sizes. Routers, indexers, norms and the latent projections stay whole on every rank."""
    sliced = copy.copy(architecture)
    for name, count in sliced.split_heads(ranks).items():
        if count % ranks:
            fitting = [n for n in range(2, min(count, 16) + 1) if count % n == 0]
            others = f"{' or '.join(map(str, fitting))} processes, or " if fitting else ""
            raise UserError(f"split=heads: {ranks} ranks do not divide {count} {name}. Use {others}split=layers.")
    if experts := sliced.experts:
        if experts.routed < ranks:
            raise UserError(
                f"split=heads: {ranks} ranks cannot share {experts.routed} experts. Use fewer, or split=layers."
            )
        sliced.experts = replace(experts, held=part_of(experts.routed, rank, ranks))
    return sliced


BY_ROWS = "q_proj k_proj v_proj q_b_proj kv_b_proj k_b_proj v_b_proj gate_proj up_proj".split()
BY_COLUMNS = "o_proj", "down_proj"


def slice_weight(name: str, weight: Weight, rank: int, ranks: int, hollow: bool = False) -> Weight:
    """Returns one rank's slice of a weight. A `hollow` slice has the right type and shape, and reads nothing."""
    *_, module, kind = name.split(".")
    if ".experts." in name or module not in (*BY_ROWS, *BY_COLUMNS):
        return weight
    if kind == "bias" and module in BY_COLUMNS:  # only rank 0 adds it, as the ranks' outputs are summed
        return weight if rank == 0 else Weight.of(torch.zeros(weight.shape))
    axis = int(module in BY_COLUMNS)
    return narrow(weight, axis, part_of(weight.shape[axis], rank, ranks), hollow)


def narrow(weight: Weight, axis: int, kept: range, hollow: bool) -> Weight:
    """Slices one axis. Rows stay in their file; columns are copied. A cut through a block gives floats."""
    shape = (*weight.shape[:axis], len(kept), *weight.shape[axis + 1 :])
    block = weight.tile[axis] if weight.scales else block_of(weight.kind)[0] if axis else 1
    if kept.start % block or (kept.stop % block and not weight.scales):
        if hollow:
            return Weight(weight.source, 0, "f32", shape)
        return Weight.of(weight.read().narrow(axis, kept.start, len(kept)))
    if scales := weight.scales:
        scales = narrow(scales, axis, range(kept.start // block, -(-kept.stop // block)), hollow)
    if axis == 0 or hollow:
        offset = weight.offset + (kept.start * (weight.size // weight.shape[0]) if axis == 0 else 0)
        return replace(weight, offset=offset, shape=shape, scales=scales)
    data = np.array(weight.bytes[:, row_bytes(weight.kind, kept.start) : row_bytes(weight.kind, kept.stop)])
    weight.release()
    return replace(weight, source=data.reshape(-1), offset=0, shape=shape, scales=scales)
