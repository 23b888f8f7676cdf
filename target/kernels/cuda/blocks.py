"""Decodes GGUF's block types, 256 weights of each of some rows at a time. cpu/blocks.h describes the same layouts.

The blocks lie in bands, as upload.py describes. Tensors here are [u, b, a, rows, t], for the eight weights from
64t + 32u + 16b + 8a on: each of a row's four threads has one t. So `j = 2t + u` numbers the blocks of 32, and
`at = 2b + a` the eights in one. An address names only the axes that it depends on, so no thread loads a word twice.

A decoder gives each eight as two words of unsigned bytes, a scale, and a base or eight signs. `p` points at the row's
first word of the block, and `d` is the block's scale where that lies apart.
"""

import triton
import triton.language as tl
from triton.language.target_info import is_hip

from target.checkpoint.kinds import block_of
from target.kernels.cuda import upload
from target.kernels.cuda.overlap import COMPILED
from target.kernels.matrix import NATIVE

BAND = tl.constexpr(upload.BAND)
BLOCK_WEIGHTS = tl.constexpr({kind: block_of(kind)[0] for kind in NATIVE})
NIBBLES = tl.constexpr(0x0F0F0F0F)


@triton.jit
def load(p: tl.tensor) -> tl.tensor:
    """Triton deals a flat tensor to its threads in order, so the last axes get threads and the others registers."""
    if COMPILED and is_hip():  # whose compiler cannot reshape pointers in Triton 3.6 and 3.7
        return tl.reshape(tl.load(tl.reshape(p.to(tl.int64), (p.numel,)).to(p.dtype)), p.shape)
    else:
        return tl.reshape(tl.load(tl.reshape(p, (p.numel,))), p.shape)


@triton.jit
def word(p: tl.tensor, n: tl.tensor) -> tl.tensor:
    return load((p + 4 * BAND * n).to(tl.pointer_type(tl.int32)))


@triton.jit
def words(p: tl.tensor, n: tl.tensor, shift: tl.tensor, MASK: tl.constexpr) -> tuple:
    return word(p, n) >> shift & MASK, word(p, n + 1) >> shift & MASK


@triton.jit
def byte(bits: tl.tensor, n: tl.tensor) -> tl.tensor:
    return bits >> 8 * n & 255


@triton.jit
def half(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def entry(book: tl.tensor, row: tl.tensor) -> tuple:
    both = load(book.to(tl.pointer_type(tl.int64)) + row)
    return both.to(tl.int32), (both >> 32).to(tl.int32)


@triton.jit
def iq4_levels(book: tl.tensor, q: tl.tensor) -> tl.tensor:
    """Looks up IQ4 or FP4 levels. The codebook holds the two levels of each pair of nibbles."""
    q = q | q >> 4
    return load(book + byte(q, 0)) | load(book + byte(q, 2)) << 16


@triton.jit
def four_bits(bits: tl.tensor) -> tl.tensor:
    """Puts each of the lowest four bits in a byte of its own."""
    return (bits & 15) * 0x204081 & 0x01010101


@triton.jit
def small_blocks(
    p: tl.tensor, d: tl.tensor, axes: tl.tuple, book: tl.tensor, KIND: tl.constexpr, SIZE: tl.constexpr
) -> tuple:
    _, _, b, a = axes
    if KIND == "q8_0":
        low, high = word(p, 4 * b + 2 * a) ^ -0x7F7F7F80, word(p, 4 * b + 2 * a + 1) ^ -0x7F7F7F80  # plus 128
    else:
        low, high = words(p, SIZE // 4 - 4 + 2 * a, 4 * b, NIBBLES)
    if KIND == "q5_0" or KIND == "q5_1":
        fifth = byte(word(p, SIZE // 4 - 5), 2 * b + a)
        low, high = low | four_bits(fifth) << 4, high | four_bits(fifth >> 4) << 4
    if KIND == "iq4_nl" or KIND == "mxfp4":
        low, high = iq4_levels(book, low), iq4_levels(book, high)
    if KIND == "q4_1" or KIND == "q5_1":
        both = word(p, 0)
        scale, base = half(both), half(both >> 16)
    else:
        scale, base = d, d * (-8 if KIND == "q4_0" else -16 if KIND == "q5_0" else -128)
    return low, high, scale, base


@triton.jit
def k_blocks(p: tl.tensor, d: tl.tensor, axes: tl.tuple, KIND: tl.constexpr, SIZE: tl.constexpr) -> tuple:
    t, u, b, a = axes
    j, n = 2 * t + u, 4 * b + 2 * a
    if KIND == "q2_k":
        low, high = words(p, 4 + 8 * (t >> 1) + n, 2 * (j & 3), 0x03030303)
        s, both = byte(word(p, t), 2 * u + b), word(p, 20)
        scale, base = half(both) * (s & 15), -half(both >> 16) * (s >> 4)
    elif KIND == "q3_k":
        low, high = words(p, 8 + 8 * (t >> 1) + n, 2 * (j & 3), 0x03030303)
        top_low, top_high = words(p, n, j, 0x01010101)
        low, high = low | top_low << 2, high | top_high << 2
        s = (word(p, 24 + (t & 1)) >> 4 * (t >> 1) & NIBBLES) | (word(p, 26) >> 2 * t & 0x03030303) << 4
        scale = d * (byte(s, 2 * u + b) - 32)
        base = -4 * scale
    elif KIND == "q6_k":
        low, high = words(p, 16 * (t >> 1) + 8 * u + n, 4 * (t & 1), NIBBLES)
        top_low, top_high = words(p, 32 + 8 * (t >> 1) + n, 2 * (j & 3), 0x03030303)
        low, high = low | top_low << 4, high | top_high << 4
        scale = d * (byte(word(p, 48 + t), 2 * u + b) << 24 >> 24)
        base = -32 * scale
    else:
        low, high = words(p, SIZE // 4 - 32 + 8 * t + n, 4 * u, NIBBLES)
        if KIND == "q5_k":
            top_low, top_high = words(p, 4 + n, j, 0x01010101)
            low, high = low | top_low << 4, high | top_high << 4
        both, s, m, rest = word(p, 0), word(p, 1), word(p, 2), word(p, 3)
        s = tl.where(t < 2, s & 0x3F3F3F3F, rest & NIBBLES | s >> 2 & 0x30303030)
        m = tl.where(t < 2, m & 0x3F3F3F3F, rest >> 4 & NIBBLES | m >> 2 & 0x30303030)
        scale, base = half(both) * byte(s, j & 3), -half(both >> 16) * byte(m, j & 3)
    return low, high, scale, base


@triton.jit
def even_signs(sevens: tl.tensor) -> tl.tensor:
    """Gives the seven bits in each byte an eighth, which makes their count even."""
    odd = sevens ^ sevens << 4
    odd ^= odd << 2
    return sevens | (odd ^ odd << 1) & -0x7F7F7F80


@triton.jit
def spread(extra: tl.tensor) -> tl.tensor:
    """Spreads four fields of seven bits into a byte each."""
    return extra & 0x7F | extra << 1 & 0x7F00 | extra << 2 & 0x7F0000 | extra << 3 & 0x7F000000


@triton.jit
def codebook_blocks(p: tl.tensor, d: tl.tensor, axes: tl.tuple, book: tl.tensor, KIND: tl.constexpr) -> tuple:
    """Decodes IQ2 and IQ3, which give signs and no base. A codebook row is one word for IQ3, and two for IQ2."""
    t, u, b, a = axes
    j, at = 2 * t + u, 2 * b + a
    if KIND == "iq3_xxs" or KIND == "iq3_s":
        rows = word(p, 2 * j + b)
        first, second = byte(rows, 2 * a), byte(rows, 2 * a + 1)
        if KIND == "iq3_xxs":
            extra = word(p, 16 + j)
            signs, scale = byte(even_signs(spread(extra)), at), d * 0.25 * (2 * (extra >> 28 & 15) + 1)
        else:
            extra = byte(word(p, 16 + (t >> 1)), j & 3) >> 2 * at
            first, second = first | (extra & 1) << 8, second | (extra & 2) << 7
            signs, scale = byte(word(p, 18 + j), at), d * (2 * (word(p, 26) >> 4 * j & 15) + 1)
        low, high = load(book + first), load(book + second)
    else:
        if KIND == "iq2_xxs":
            extra = word(p, 2 * j + 1)
            row, signs, s = byte(word(p, 2 * j), at), byte(even_signs(spread(extra)), at), extra >> 28
        elif KIND == "iq2_xs":
            extra = word(p, 2 * j + b)
            row, signs = extra >> 16 * a & 511, byte(even_signs(extra >> 9 & 0x7F007F), 2 * a)
            s = byte(word(p, 16 + (t >> 1)), j & 3) >> 4 * b
        else:
            row = byte(word(p, j), at) | (byte(word(p, 16 + (t >> 1)), j & 3) >> 2 * at & 3) << 8
            signs, s = byte(word(p, 8 + j), at), byte(word(p, 18 + (t >> 1)), j & 3) >> 4 * b
        low, high = entry(book, row)
        scale = d * 0.125 * (2 * (s & 15) + 1)
    return low, high, scale, signs


@triton.jit
def other_blocks(p: tl.tensor, d: tl.tensor, axes: tl.tuple, book: tl.tensor, KIND: tl.constexpr) -> tuple:
    t, u, b, a = axes
    j, at = 2 * t + u, 2 * b + a
    if KIND == "iq4_xs":
        low, high = words(p, 2 + 4 * j + 2 * a, 4 * b, NIBBLES)
        low, high, head = iq4_levels(book, low), iq4_levels(book, high), word(p, 0)
        scale = half(head) * (((word(p, 1) >> 4 * j & 15) | (head >> 16 + 2 * j & 3) << 4) - 32)
        base = -128 * scale
    else:
        if KIND == "iq1_s":
            extra = word(p, 8 + t) >> 16 * u
            row, negative = byte(word(p, j), at) | (extra >> 3 * at & 7) << 8, extra >> 15 & 1
            scale = d * (2 * (extra >> 12 & 7) + 1)
        else:
            extra, one, two = word(p, 8 + t) >> 4 * (4 * u + at), word(p, 12), word(p, 13)
            row, negative = byte(word(p, j), at) | (extra & 7) << 8, extra >> 3 & 1
            nibbles = one >> 12 & 15 | one >> 24 & 0xF0 | two >> 4 & 0xF00 | two >> 16 & 0xF000
            scale = half(nibbles) * (2 * (tl.where(t < 2, one, two) >> 16 * (t & 1) + 3 * (2 * u + b) & 7) + 1)
        low, high = entry(book, row)
        base = scale * (-0.875 - 0.25 * negative)  # the book's levels are raised by one
    return low, high, scale, base


@triton.jit
def nvfp4_blocks(p: tl.tensor, axes: tl.tuple, book: tl.tensor) -> tuple:
    """Its levels are doubled, and its E4M3 scales are read as the tops of 16-bit floats. ggml reads the NaN as zero."""
    _, u, b, a = axes
    low, high = words(p, 1 + 4 * u + 2 * b, 4 * a, NIBBLES)
    s = byte(word(p, 0), 2 * u + b)
    scale = half(tl.where(s == 127, 0, s & 127) << 7) * 128
    return iq4_levels(book, low), iq4_levels(book, high), scale, -128 * scale


@triton.jit
def digits(q: tl.tensor, place: tl.tensor) -> tl.tensor:
    """Returns a digit of each byte, which is a fraction of five digits in base 3."""
    power = tl.where(place < 4, byte(tl.full(place.shape, 0x1B090301, tl.int32), place & 3), 81)
    even, odd = (q & 0x00FF00FF) * power & 0x00FF00FF, (q >> 8 & 0x00FF00FF) * power & 0x00FF00FF
    return even * 3 >> 8 & 0x00030003 | odd * 3 & 0x03000300


@triton.jit
def ternary_blocks(p: tl.tensor, d: tl.tensor, axes: tl.tuple, KIND: tl.constexpr) -> tuple:
    """Decodes TQ1_0, TQ2_0 and Q1_0, whose weights are -1, 0 or 1 times the scale."""
    t, u, b, a = axes
    j, n = 2 * t + u, 4 * b + 2 * a
    if KIND == "q1_0":
        bits = byte(word(p, j & 3), 2 * b + a)
        low, high = four_bits(bits) << 1, four_bits(bits >> 4) << 1
    elif KIND == "tq2_0":
        low, high = words(p, 8 * (t >> 1) + n, 2 * (j & 3), 0x03030303)
    else:  # five digits of 32 bytes, then five of 16 more, then four of the last 4
        sixteen = 2 * j + b
        last = (sixteen == 15).to(tl.int32)
        n = tl.where(j < 5, n, tl.where(last == 1, 12, 8 + 2 * a))
        place = tl.where(j < 5, j, tl.where(last == 1, 2 * a, sixteen - 10))
        low, high = digits(word(p, n), place), digits(word(p, n + 1 - last), place + last)
    return low, high, d, -d


@triton.constexpr_function
def weights_in(kind: str) -> int:
    return BLOCK_WEIGHTS.value[kind]


@triton.constexpr_function
def has_signs(kind: str) -> bool:
    return kind.startswith(("iq2", "iq3"))


@triton.jit
def decode(
    data: tl.tensor,
    book: tl.tensor,
    rows: tl.tensor,
    first: tl.tensor,
    inputs: tl.tensor,
    row_bytes: tl.tensor,
    KIND: tl.constexpr,
    SIZE: tl.constexpr,
) -> tuple:
    """Decodes 256 weights from input `first` on. SIZE is a block's bytes. Past a row's end, its last block repeats."""
    two = tl.arange(0, 2)
    t, u = tl.reshape(tl.arange(0, 4), (1, 1, 1, 1, 4)), tl.reshape(two, (2, 1, 1, 1, 1))
    axes = t, u, tl.reshape(two, (1, 2, 1, 1, 1)), tl.reshape(two, (1, 1, 2, 1, 1))
    rows = rows[None, None, None, :, None]
    WEIGHTS: tl.constexpr = weights_in(KIND)
    if WEIGHTS == 256:
        block = first // 256 + 0 * t
    else:
        block = 2 * t + u if WEIGHTS == 32 else t if WEIGHTS == 64 else t >> 1
        block = tl.minimum(first // WEIGHTS + block, inputs // WEIGHTS - 1)
    start, member = data + (rows // BAND * BAND).to(tl.int64) * row_bytes + block * (BAND * SIZE), rows % BAND
    p, d = start + 4 * member, 0.0
    if KIND == "mxfp4":  # a float's exponent, for levels that are doubled
        d = (load(start + BAND * (SIZE - 1) + member).to(tl.int32) << 23).to(tl.float32, bitcast=True) * 0.5
    elif SIZE % 4:
        d = load((start + BAND * (SIZE - 2) + 2 * member).to(tl.pointer_type(tl.float16))).to(tl.float32)
    if WEIGHTS == 32:
        low, high, scale, extra = small_blocks(p, d, axes, book, KIND, SIZE)
    elif KIND == "nvfp4":
        low, high, scale, extra = nvfp4_blocks(p, axes, book)
    elif KIND == "q1_0" or (KIND == "tq1_0" or KIND == "tq2_0"):
        low, high, scale, extra = ternary_blocks(p, d, axes, KIND)
    elif has_signs(KIND):
        low, high, scale, extra = codebook_blocks(p, d, axes, book, KIND)
    elif KIND == "iq4_xs" or (KIND == "iq1_s" or KIND == "iq1_m"):
        low, high, scale, extra = other_blocks(p, d, axes, book, KIND)
    else:
        low, high, scale, extra = k_blocks(p, d, axes, KIND, SIZE)
    return low, high, scale, extra
