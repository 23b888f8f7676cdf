"""Tile sizes: the safe defaults for each kind of GPU, and how they cut a product."""

from collections.abc import Sequence
from typing import NamedTuple

from triton import cdiv, next_power_of_2

from target.checkpoint.kinds import QUANTIZED
from target.kernels.matrix import Part

FEW = 16  # up to this many rows, a product is bound by memory and not by arithmetic
MANY = 64  # past this many, a dense product takes its tallest tile
RUN = 256
ROOMY = "q4_1 q5_0 q5_1 q2_k q3_k q6_k iq4_nl mxfp4 nvfp4 iq4_xs iq1_m iq3_s".split()  # types that need more registers


class Tiles(NamedTuple):
    """The tile sizes that suit one kind of device. A tuning table changes some of them for one kernel or matrix."""

    outputs: int  # outputs in a tile, for a product with few rows
    wide_outputs: int  # the same for many rows
    wide_rows: int
    step: int  # inputs at a time, of a matrix of floats
    splits: int  # how many ways a row's keys are split
    block: int  # elements of a row
    heads: int
    members: int = 64  # heads, of one row or several, that share one read of their keys
    keys: int = 32  # that attention reads at a time
    filling: int = 128  # programs that fill a large GPU, so that their sums need not be cut up for more
    programs: int = 512  # programs that a product should have, to keep a large GPU's memory busy
    least_rows: int = 8  # in a tile of a quantized product
    tall_rows: int = 128  # in a tile of a dense, quantized product of very many rows
    tall_float_rows: int = 128  # the same for floats, whose tile takes less shared memory
    latent_splits: int = 8  # as `splits`, for the keys that an indexer selects
    latent_members: int = 64  # as `members`, for a latent cache's wide keys
    span: int = 64  # latent keys at a time
    chunks: int = 32  # programs that share a row to select or sample from it
    warps: int = 8  # of a fused kernel that multiplies no matrix in Triton
    ahead: int = 2  # runs that the CUDA C kernel prefetches


class Tiling(NamedTuple):
    """The tile sizes and launch options of one product."""

    rows: int
    outputs: int
    step: int
    segment: int  # inputs that are summed together
    segments: int  # how many segments have programs of their own
    warps: int
    registers: int


GPU = Tiles(outputs=64, wide_outputs=128, wide_rows=32, step=64, splits=32, block=1024, heads=1)  # chosen on an H200
# The interpreter takes as long over a large tile as over a small one.
INTERPRETER = Tiles(
    **dict(outputs=512, wide_outputs=512, wide_rows=64, step=RUN, splits=2, block=1024, heads=16),
    **dict(least_rows=16, latent_splits=2, span=256, chunks=2, warps=2, keys=64, filling=8),
)


def default_tiles(architecture: str) -> Tiles:
    if architecture.startswith("gfx"):
        return GPU._replace(
            members=16, latent_members=16, span=16, least_rows=16, tall_rows=32, tall_float_rows=32, warps=4
        )
    return GPU if architecture == "sm_90" else GPU._replace(latent_members=16, span=32, tall_rows=32)


def name_of(parts: Sequence[Part]) -> str:
    """Returns a matrix's name in a tuning table."""
    return " + ".join(f"{part.kind} {part.groups}x{part.outputs}x{part.inputs}" for part in parts)


def attention_name(heads: int, key_heads: int, dim: int) -> str:
    return f"attention {heads}x{key_heads}x{dim}"


def tiling_of(tiles: Tiles, part: Part, count: int, heads: int, pairs: int | None, cores: bool) -> Tiling:
    """Chooses a product's tiling, with tensor `cores` or without, which have no use for a large tile.

    `pairs` counts the (row, choice) pairs, where rows choose their matrices.
    """
    blocks = part.kind in QUANTIZED
    # Few rows choose any one expert.
    share = count if pairs is None else min(count, 2 * pairs // part.groups)
    wide = cores and share > FEW
    # With floats, a narrower tile would take other instructions, and so break batch invariance.
    few = share <= FEW // 2 and blocks
    width = tiles.wide_outputs if wide else tiles.outputs if cores else 16
    width = min(width, max(16, next_power_of_2(part.outputs))) if width > GPU.wide_outputs else width
    roomy = part.kind in ROOMY or (part.kind == "q5_k" and pairs is not None and count > 1)
    runs = cdiv(part.inputs, RUN)
    segment = RUN * cdiv(runs, max(1, min(runs // 2, tiles.programs // (cdiv(part.outputs, 64) * heads))))
    rows = tiles.wide_rows if wide else tiles.least_rows if few else FEW
    # Past MANY rows the segments' sums weigh as much as the weights, so a half-filled GPU is the lesser loss.
    whole = cdiv(count, rows) * heads * cdiv(part.outputs, width) >= tiles.filling // (1 if count <= MANY else 2)
    return Tiling(
        rows=rows,
        outputs=width,
        step=RUN if blocks or not cores else tiles.step,
        segment=segment,
        segments=1 if count > FEW and (whole or pairs is not None) else cdiv(part.inputs, segment),
        warps=min(8, width // 16) if cores else 8,
        registers=(168 if roomy else 128) if few and cores else 255,
    )
