"""Reads a run of weights from each of some rows, of any tuned type: as float32, or as bfloat16 two at a time."""

import triton
import triton.language as tl

from target.kernels.cuda.blocks import decode, has_signs

RUN = tl.constexpr(256)
# A byte, read as a bfloat16, is itself times 2^-133. So one multiply-add makes two weights of two bytes, with no
# conversion. No scale could undo all of that, and the weights come out SHRUNK.
RAISED, SHRUNK = tl.constexpr(2.0**100), tl.constexpr(2.0**-33)


@triton.jit
def twice(x: tl.tensor) -> tl.tensor:
    return tl.inline_asm_elementwise("cvt.rn.bf16x2.f32 $0, $1, $1;", "=r,f", [x], tl.int32, True, 1)


@triton.jit
def pair(
    q: tl.tensor, scale: tl.tensor, extra: tl.tensor, N: tl.constexpr, SIGNS: tl.constexpr, FAST: tl.constexpr
) -> tl.tensor:
    """Returns weights N and N + 1 of each eight. `extra` is the eight's signs or its base."""
    if FAST:
        # The product puts a second copy of the signs 15 bits up, so that neighbours land on the two sign bits.
        factor = twice(scale * RAISED) ^ (extra * 0x8001 << 15 - N & -0x7FFF8000) if SIGNS else twice(scale * RAISED)
        base = tl.zeros_like(q) if SIGNS else twice(extra * SHRUNK)
        one, two = tl.inline_asm_elementwise(
            "{.reg .b32 w; prmt.b32 w, $2, 0, $3; fma.rn.bf16x2 w, w, $4, $5; mov.b32 {$0, $1}, w;}",
            "=h,=h,r,r,r,r",
            [q, tl.full(q.shape, 0x4342 if N % 4 else 0x4140, tl.int32), factor, base],
            (tl.bfloat16, tl.bfloat16),
            True,
            1,
        )
    else:
        one, two = (q >> N % 4 * 8 & 255) * scale, (q >> N % 4 * 8 + 8 & 255) * scale
        if SIGNS:
            one, two = tl.where(extra >> N & 1 == 1, -one, one), tl.where(extra >> N & 2 == 2, -two, two)
        else:
            one, two = one + extra, two + extra
    return tl.join(one, two)


@triton.jit
def unpack_blocks(
    data: tl.tensor,
    book: tl.tensor,
    rows: tl.tensor,
    first: tl.tensor,
    inputs: tl.tensor,
    row_bytes: tl.tensor,
    KIND: tl.constexpr,
    SIZE: tl.constexpr,
    FAST: tl.constexpr,
) -> tl.tensor:
    """Returns weights [rows, RUN] of a block type. Joins, reshapes and permutations only rename registers."""
    low, high, scale, extra = decode(data, book, rows, first, inputs, row_bytes, KIND, SIZE)
    SIGNS: tl.constexpr = has_signs(KIND)
    lower = tl.join(pair(low, scale, extra, 0, SIGNS, FAST), pair(low, scale, extra, 2, SIGNS, FAST))
    upper = tl.join(pair(high, scale, extra, 4, SIGNS, FAST), pair(high, scale, extra, 6, SIGNS, FAST))
    weights = tl.permute(tl.join(lower, upper), (3, 4, 0, 1, 2, 7, 6, 5))
    return tl.reshape(weights, (rows.shape[0], RUN))


@triton.jit
def unpack_floats(
    data: tl.tensor,
    scales: tl.tensor,
    rows: tl.tensor,
    first: tl.tensor,
    inputs: tl.tensor,
    KIND: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """Returns weights [rows, WIDTH] of a float type, with zeros past the row's end."""
    start, at = rows[:, None].to(tl.int64) * inputs, first + tl.arange(0, WIDTH)[None, :]
    if KIND == "fp8":  # the top of a 16-bit float whose exponent lacks a bit; older GPUs have no FP8 type
        bits = tl.load(data + start + at, at < inputs, 0).to(tl.int8, bitcast=True).to(tl.int32) << 7
        bits ^= bits + 128 & 0x4000  # only a NaN's seven ones carry into that bit
        across = tl.cdiv(inputs, TILE_COLUMNS)
        column = first // TILE_COLUMNS if TILE_COLUMNS % WIDTH == 0 else tl.minimum(at // TILE_COLUMNS, across - 1)
        scale = tl.load(scales + rows[:, None] // TILE_ROWS * across + column)
        weights = bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32) * (scale * 256)
    else:
        typed = data.to(tl.pointer_type(tl.float32 if KIND == "f32" else tl.float16 if KIND == "f16" else tl.bfloat16))
        weights = tl.load(typed + start + at, at < inputs, 0).to(tl.float32)
    return weights
