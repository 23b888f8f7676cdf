"""Reads 256 weights of each of some rows as floats, from any tuned type. cpu/blocks.h describes the same layouts.

A block type is unpacked eight weights at a time, as two words of signed bytes with a scale and a base. `p` [rows, 1]
points at the 256 weights, and `g` [1, 32] numbers the groups of eight: block `j` holds groups 4j to 4j + 3.
"""

import triton
import triton.language as tl

RUN = tl.constexpr(256)
NIBBLES = tl.constexpr(0x0F0F0F0F)


@triton.jit
def byte(p: tl.tensor) -> tl.tensor:
    return tl.load(p).to(tl.int32)


@triton.jit
def short(p: tl.tensor) -> tl.tensor:
    return tl.load(p.to(tl.pointer_type(tl.uint16))).to(tl.int32)


@triton.jit
def half(p: tl.tensor) -> tl.tensor:
    return tl.load(p.to(tl.pointer_type(tl.float16))).to(tl.float32)


@triton.jit
def word(p: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """Blocks of SIZE bytes keep their words aligned only if that is a multiple of four."""
    return tl.load(p.to(tl.pointer_type(tl.int32))) if SIZE % 4 == 0 else short(p) | short(p + 2) << 16


@triton.jit
def words(p: tl.tensor, shift: tl.tensor, MASK: tl.constexpr, SIZE: tl.constexpr) -> tuple:
    return word(p, SIZE) >> shift & MASK, word(p + 4, SIZE) >> shift & MASK


@triton.jit
def iq4_levels(book: tl.tensor, q: tl.tensor) -> tl.tensor:
    """The book has the two levels of each pair of nibbles."""
    q = q | q >> 4
    return tl.load(book + (q & 255)) | tl.load(book + (q >> 16 & 255)) << 16


@triton.jit
def small_blocks(p: tl.tensor, g: tl.tensor, book: tl.tensor, KIND: tl.constexpr, SIZE: tl.constexpr) -> tuple:
    b, at = p + (g >> 2) * SIZE, g & 3
    scale = half(b)
    base = scale * 0
    if KIND == "q8_0":
        low, high = word(b + 2 + 8 * at, SIZE), word(b + 6 + 8 * at, SIZE)
    else:
        low, high = words(b + (SIZE - 16) + 8 * (at & 1), 4 * (at >> 1), NIBBLES, SIZE)
    if KIND == "q5_0" or KIND == "q5_1":
        fifth = byte(b + (SIZE - 20) + at)  # the product puts each bit in a byte of its own
        low |= ((fifth & 15) * 0x204081 & 0x01010101) << 4
        high |= ((fifth >> 4) * 0x204081 & 0x01010101) << 4
    if KIND == "iq4_nl":
        low, high = iq4_levels(book, low), iq4_levels(book, high)
    elif KIND == "q4_1" or KIND == "q5_1":
        base = half(b + 2)
    elif KIND == "q4_0":
        base = -8 * scale
    elif KIND == "q5_0":
        base = -16 * scale
    return low, high, scale, base


@triton.jit
def k_blocks(p: tl.tensor, g: tl.tensor, KIND: tl.constexpr, SIZE: tl.constexpr) -> tuple:
    j, at, i = g >> 2, 8 * (g & 3), g >> 1
    if KIND == "q2_k":
        low, high = words(p + 16 + (j >> 2) * 32 + at, 2 * (j & 3), 0x03030303, SIZE)
        s = byte(p + i)
        scale, base = half(p + 80) * (s & 15), -half(p + 82) * (s >> 4)
    elif KIND == "q3_k":
        low, high = words(p + 32 + (j >> 2) * 32 + at, 2 * (j & 3), 0x03030303, SIZE)
        top_low, top_high = words(p + at, j, 0x01010101, SIZE)
        low, high = low | top_low << 2, high | top_high << 2
        s = (byte(p + 96 + (i & 7)) >> 4 * (i >> 3) & 15) | (byte(p + 104 + (i & 3)) >> 2 * (i >> 2) & 3) << 4
        scale = half(p + 108) * (s - 32)
        base = -4 * scale
    elif KIND == "q6_k":
        low, high = words(p + (j >> 2) * 64 + (j & 1) * 32 + at, 2 * (j & 2), NIBBLES, SIZE)
        top_low, top_high = words(p + 128 + (j >> 2) * 32 + at, 2 * (j & 3), 0x03030303, SIZE)
        low, high = low | top_low << 4, high | top_high << 4
        scale = half(p + 208) * (byte(p + 192 + i) << 24 >> 24)
        base = -32 * scale
    else:
        low, high = words(p + (SIZE - 128) + (j >> 1) * 32 + at, 4 * (j & 1), NIBBLES, SIZE)
        if KIND == "q5_k":
            top_low, top_high = words(p + 16 + at, j, 0x01010101, SIZE)
            low, high = low | top_low << 4, high | top_high << 4
        s, m, rest = byte(p + 4 + (j & 3)), byte(p + 8 + (j & 3)), byte(p + 12 + (j & 3))
        scale = half(p) * tl.where(j < 4, s & 63, rest & 15 | s >> 6 << 4)
        base = -half(p + 2) * tl.where(j < 4, m & 63, rest >> 4 | m >> 6 << 4)
    return low, high, scale, base


@triton.jit
def even_signs(seven: tl.tensor) -> tl.tensor:
    return seven | (0x6996 >> ((seven ^ seven >> 4) & 15) & 1) << 7


@triton.jit
def codebook_blocks(p: tl.tensor, g: tl.tensor, book: tl.tensor, KIND: tl.constexpr, SIZE: tl.constexpr) -> tuple:
    """These also give a sign bit for each weight. A row of the book is one word for IQ3, and else two."""
    j, at = g >> 2, g & 3
    if KIND == "iq3_xxs" or KIND == "iq3_s":
        both = short(p + 2 + 2 * g)
        first, second = both & 255, both >> 8
        if KIND == "iq3_xxs":
            extra = word(p + 66 + 4 * j, SIZE)
            signs, scale = even_signs(extra >> 7 * at & 127), half(p) * 0.25 * (2 * (extra >> 28 & 15) + 1)
        else:
            extra = byte(p + 66 + j) >> 2 * at
            first, second = first | (extra & 1) << 8, second | (extra & 2) << 7
            signs, scale = byte(p + 74 + g), half(p) * (2 * (byte(p + 106 + (j >> 1)) >> 4 * (j & 1) & 15) + 1)
    else:
        if KIND == "iq2_xxs":
            extra = word(p + 6 + 8 * j, SIZE)
            row, signs, s = byte(p + 2 + 8 * j + at), even_signs(extra >> 7 * at & 127), extra >> 28
        elif KIND == "iq2_xs":
            extra = short(p + 2 + 2 * g)
            row, signs, s = extra & 511, even_signs(extra >> 9), byte(p + 66 + j) >> 2 * (at & 2)
        else:
            row = byte(p + 2 + g) | (byte(p + 66 + j) >> 2 * at & 3) << 8
            signs, s = byte(p + 34 + g), byte(p + 74 + j) >> 2 * (at & 2)
        first, second, scale = 2 * row, 2 * row + 1, half(p) * 0.125 * (2 * (s & 15) + 1)
    return tl.load(book + first), tl.load(book + second), scale, signs


@triton.jit
def other_blocks(p: tl.tensor, g: tl.tensor, book: tl.tensor, KIND: tl.constexpr, SIZE: tl.constexpr) -> tuple:
    j, at = g >> 2, g & 3
    if KIND == "iq4_xs":
        low, high = words(p + 8 + 16 * j + 8 * (at & 1), 4 * (at >> 1), NIBBLES, SIZE)
        low, high = iq4_levels(book, low), iq4_levels(book, high)
        scale = half(p) * (((byte(p + 4 + (j >> 1)) >> 4 * (j & 1) & 15) | (short(p + 2) >> 2 * j & 3) << 4) - 32)
        base = scale * 0
    else:
        if KIND == "iq1_s":
            extra = short(p + 34 + 2 * j)
            row, negative = byte(p + 2 + g) | (extra >> 3 * at & 7) << 8, extra >> 15
            scale = half(p) * (2 * (extra >> 12 & 7) + 1)
        else:
            extra = byte(p + 32 + (g >> 1)) >> 4 * (g & 1)
            row, negative = byte(p + g) | (extra & 7) << 8, extra >> 3 & 1
            d = short(p + 48) >> 12 | short(p + 50) >> 12 << 4 | short(p + 52) >> 12 << 8 | short(p + 54) >> 12 << 12
            s = short(p + 48 + 2 * (g >> 3)) >> 3 * (g >> 1 & 3) & 7
            scale = d.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32) * (2 * s + 1)
        low, high, base = tl.load(book + 2 * row), tl.load(book + 2 * row + 1), scale * (0.125 - 0.25 * negative)
    return low, high, scale, base


@triton.jit
def value(q: tl.tensor, scale: tl.tensor, extra: tl.tensor, N: tl.constexpr, SIGNS: tl.constexpr) -> tl.tensor:
    """Weight N of each group. `extra` is the groups' signs or their bases."""
    whole = (q << (24 - N % 4 * 8) >> 24).to(tl.float32)
    if SIGNS:
        weight = ((whole * scale).to(tl.int32, bitcast=True) ^ (extra >> N << 31)).to(tl.float32, bitcast=True)
    else:
        weight = whole * scale + extra
    return weight


@triton.jit
def pair(
    low: tl.tensor, high: tl.tensor, scale: tl.tensor, extra: tl.tensor, N: tl.constexpr, SIGNS: tl.constexpr
) -> tl.tensor:
    return tl.join(value(low, scale, extra, N, SIGNS), value(high, scale, extra, N + 4, SIGNS))


@triton.jit
def unpack(
    data: tl.tensor,
    table: tl.tensor,
    rows: tl.tensor,
    first: tl.tensor,
    inputs: tl.tensor,
    row_bytes: tl.tensor,
    KIND: tl.constexpr,
    SIZE: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
) -> tl.tensor:
    """[rows, RUN] from input `first` on. Past the row's end it is finite, and means nothing.

    SIZE is the bytes of a block. `table` is the type's codebook, or FP8's scales.
    """
    start = data + rows[:, None].to(tl.int64) * row_bytes
    at = first + tl.arange(0, RUN)[None, :]
    if KIND == "fp8":  # the top of a 16-bit float whose exponent lacks a bit; older cards have no FP8 type
        bits = tl.load(start + at, at < inputs, 0).to(tl.int32)
        bits = (bits & 128) << 8 | (bits & 127) << 7
        across = tl.cdiv(inputs, TILE_COLUMNS)
        scales = table + rows[:, None] // TILE_ROWS * across
        if TILE_COLUMNS == RUN // 2:
            column = first // TILE_COLUMNS
            scale = tl.where(
                at < first + TILE_COLUMNS,
                tl.load(scales + column),
                tl.load(scales + tl.minimum(column + 1, across - 1)),
            )
        else:
            scale = tl.load(scales + tl.minimum(at // TILE_COLUMNS, across - 1))
        weights = bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32) * (scale * 256)
    elif KIND == "f32" or KIND == "f16" or KIND == "bf16":
        typed = data.to(tl.pointer_type(tl.float32 if KIND == "f32" else tl.float16 if KIND == "f16" else tl.bfloat16))
        weights = tl.load(typed + rows[:, None].to(tl.int64) * inputs + at, at < inputs, 0).to(tl.float32)
    else:
        g = tl.arange(0, RUN // 8)[None, :]
        SMALL: tl.constexpr = SIZE <= 34
        SIGNS: tl.constexpr = (KIND == "iq2_xxs" or KIND == "iq2_xs") or (
            KIND == "iq2_s" or (KIND == "iq3_xxs" or KIND == "iq3_s")
        )
        if SMALL:
            p, g = start + first // 32 * SIZE, tl.minimum(g, (inputs - first) // 8 - 1)
            low, high, scale, extra = small_blocks(p, g, table, KIND, SIZE)
        elif SIGNS:
            low, high, scale, extra = codebook_blocks(start + first // RUN * SIZE, g, table, KIND, SIZE)
        elif KIND == "iq4_xs" or (KIND == "iq1_s" or KIND == "iq1_m"):
            low, high, scale, extra = other_blocks(start + first // RUN * SIZE, g, table, KIND, SIZE)
        else:
            low, high, scale, extra = k_blocks(start + first // RUN * SIZE, g, KIND, SIZE)
        # Joining keeps a group's eight weights in one thread's registers.
        even = tl.join(pair(low, high, scale, extra, 0, SIGNS), pair(low, high, scale, extra, 2, SIGNS))
        odd = tl.join(pair(low, high, scale, extra, 1, SIGNS), pair(low, high, scale, extra, 3, SIGNS))
        weights = tl.reshape(tl.join(even, odd), (rows.shape[0], RUN))
    return weights
