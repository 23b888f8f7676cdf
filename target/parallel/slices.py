"""A tensor parallel rank's slice of every layer: some heads, some experts, and part of each dense MLP's width."""

import copy
from dataclasses import replace

import torch

from target.base.errors import UserError
from target.checkpoint.narrow import narrow
from target.checkpoint.weight import Weight
from target.models.architecture import Architecture


def part_of(count: int, rank: int, ranks: int) -> range:
    return range(count * rank // ranks, count * (rank + 1) // ranks)


def slice_architecture(architecture: Architecture, rank: int, ranks: int) -> Architecture:
    """Returns one rank's sizes. Routers, indexers, compressors, norms and latent projections stay whole."""
    sliced = copy.copy(architecture)
    sliced.rank = rank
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


BY_ROWS = "q_proj k_proj v_proj q_b_proj kv_b_proj k_b_proj v_b_proj o_a_proj gate_proj up_proj".split()
BY_ROWS += (
    "in_proj_v in_proj_z in_proj_a in_proj_b conv1d_v q_conv1d k_conv1d v_conv1d b_proj f_b_proj g_b_proj".split()
)
BY_COLUMNS = "o_proj", "o_b_proj", "out_proj", "down_proj"
BY_HEADS = "sinks", "A_log", "dt_bias"


def slice_weight(name: str, weight: Weight, rank: int, ranks: int, header_only: bool = False) -> Weight:
    """Returns one rank's slice of a weight. A `header_only` slice has the right type and shape, and reads nothing."""
    *_, module, kind = name.split(".")
    if (
        ".experts." in name
        or ".compressor." in name
        or (module not in (*BY_ROWS, *BY_COLUMNS) and kind not in BY_HEADS)
    ):
        return weight
    if kind == "bias" and module in BY_COLUMNS:  # only rank 0 adds it, as the ranks' outputs are summed
        return weight if rank == 0 else Weight.of(torch.zeros(weight.shape))
    axis = int(module in BY_COLUMNS)
    return narrow(weight, axis, part_of(weight.shape[axis], rank, ranks), header_only)
