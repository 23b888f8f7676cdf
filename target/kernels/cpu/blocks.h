// The types that weights are stored in, and how to read them. Every block type unpacks into one common form, so that
// the products are written once.
#pragma once
#include "bytes.h"

#define RUN 256  // weights that are unpacked together
#define BLOCK 32

// How the fields of `Unpacked` make a weight:
enum {
    SMALL,     // sign * q * scale_of[block] + base_of[block]
    UNSIGNED,  // q * scales[16 weights] * d - mins[16 weights] * dmin
    SIGNED,    // sign * q * scales[16 weights] * d
    HALVED,    // sign * q * scale_of[block] in a block's first half, and sign * q * base_of[block] in its second
};

INLINE int has_float_scales(int family) { return family == SMALL || family == HALVED; }

// name, ggml's number for it, family, bytes in a run
#define BLOCK_KINDS(X)                                                                                      \
    X(Q4_0, 2, SMALL, 144) X(Q4_1, 3, SMALL, 160) X(Q5_0, 6, SMALL, 176) X(Q5_1, 7, SMALL, 192)             \
    X(Q8_0, 8, SMALL, 272) X(IQ4_NL, 20, SMALL, 144) X(MXFP4, 39, SMALL, 136)                               \
    X(Q1_0, 41, SMALL, 36) X(NVFP4, 40, HALVED, 144) X(TQ1_0, 34, UNSIGNED, 54) X(TQ2_0, 35, UNSIGNED, 66)  \
    X(Q2_K, 10, UNSIGNED, 84) X(Q3_K, 11, UNSIGNED, 110) X(Q4_K, 12, UNSIGNED, 144)                         \
    X(Q5_K, 13, UNSIGNED, 176) X(Q6_K, 14, UNSIGNED, 210)                                                   \
    X(IQ1_S, 19, SIGNED, 50) X(IQ1_M, 29, SIGNED, 56) X(IQ2_XXS, 16, SIGNED, 66) X(IQ2_XS, 17, SIGNED, 74)  \
    X(IQ2_S, 22, SIGNED, 82) X(IQ3_XXS, 18, SIGNED, 98) X(IQ3_S, 21, SIGNED, 110) X(IQ4_XS, 23, SIGNED, 136)

#define NUMBER(name, number, family, size) name = number,
enum { F32 = 0, F16 = 1, BF16 = 30, BLOCK_KINDS(NUMBER) FP8 = 100, E8M0, FP4 };  // FP4 is MXFP4 as DeepSeek stores it

// A matrix in memory. stored.py writes this layout.
typedef struct {
    const u8 *data;
    i64 kind, row_bytes;                      // of WIDEST_TILE rows, if the matrix is in tiles
    const u8 *table;                          // a codebook, or FP8's or FP4's scales
    i64 scale_kind, tile_rows, tile_columns;  // the type of FP8's scales, and the tile of weights that share one
} Stored;

// Values for each 16 weights lie as the eight even ones, then the eight odd: each half serves its half of a block.
typedef struct {
    bytes q[8], sign[8];
    shorts scales, mins;
    vf8 scale_of, base_of;
    bytes sign_bits[2];  // worked out for the types that store seven signs in eight
    float d, dmin;
} Unpacked;

#define EACH_BLOCK UNROLL for (int j = 0; j < 8; j++)

// Signed bytes as `scales`: from eight even and eight odd ones, or from 16 in order (in both halves of v).
INLINE shorts from_halves(uint64_t even, uint64_t odd) {
    ushorts index = {0, 1, 2, 3, 4, 5, 6, 7, 0, 1, 2, 3, 4, 5, 6, 7};
    return (shorts)lookup((bytes)(quads){even, even, odd, odd}, (bytes)(index << 8 | 0x80)) >> 8;
}

INLINE shorts from_order(bytes v) {
    ushorts index = {0, 2, 4, 6, 8, 10, 12, 14, 1, 3, 5, 7, 9, 11, 13, 15};
    return (shorts)lookup(v, (bytes)(index << 8 | 0x80)) >> 8;
}

// Eight nibbles as bytes.
INLINE uint64_t spread_nibbles(uint64_t x) {
    x = (x | x << 16) & 0x0000ffff0000ffffULL;
    x = (x | x << 8) & 0x00ff00ff00ff00ffULL;
    return (x | x << 4) & EACH_BYTE(15);
}

// Eight weights store seven signs; the eighth makes the count of minus signs even.
INLINE void set_sign_bits(Unpacked *u, bytes sevens) {
    static const u8 odd[16] = {0, 128, 128, 0, 128, 0, 0, 128, 128, 0, 0, 128, 0, 128, 128, 0};
    quads all = (quads)(sevens | lookup(twice(odd), (sevens & 15) ^ field(sevens, 4, 15)));
    u->sign_bits[0] = (bytes)(quads){all[0], all[1], all[0], all[1]};
    u->sign_bits[1] = (bytes)(quads){all[2], all[3], all[2], all[3]};
}

// The power of two that a type's stored scale is multiplied by.
INLINE float unit_of(int kind) {
    switch (kind) {
    case IQ1_S: case IQ1_M: case IQ2_XXS: case IQ2_XS: case IQ2_S: return 0.125f;
    case IQ3_XXS: return 0.25f;
    case MXFP4: return 0.5f;
    case NVFP4: return 128;  // its levels are doubled, and its scales are read as FP8 is
    }
    return 1;
}

// The codebook types store s for a scale of 2s + 1.
INLINE void set_odd_scales(Unpacked *u, uint64_t even, uint64_t odd, uint16_t d, float unit) {
    u->scales = 2 * from_halves(even, odd) + 1, u->d = from_f16(d) * unit;
}

// Each block's word holds four times seven signs, then its scale.
INLINE void set_from_words(Unpacked *u, uwords w, uint16_t d, float unit) {
    set_sign_bits(u, (bytes)((w & 0x7f) | (w << 1 & 0x7f00) | (w << 2 & 0x7f0000) | (w << 3 & 0x7f000000)));
    quads four = (quads)lookup((bytes)(w >> 28), (bytes)(0x0c080400 + (uwords){0}));
    uint64_t scales = (uint32_t)four[0] | four[2] << 32;
    set_odd_scales(u, scales, scales, d, unit);
}

// Finds the file's block that holds block j. A row of such blocks may end inside a run, whose rest is then zero.
INLINE const u8 *small_block(int kind, const u8 *run, int size, int j, i64 left) {
    static const u8 nothing[36];
    int together = kind == Q1_0 ? 4 : kind == NVFP4 ? 2 : 1;
    return j * BLOCK < left ? run + j / together * (size * together / 8) : nothing;
}

// NVFP4's scales, one in each byte, without their unused sign. ggml reads the NaN as zero.
INLINE vh8 fp4_scales(vh8 stored) { return stored & 0x7f & (vh8)((stored & 0xff) != 0x7f); }

// Unpacks what the blocks of the run at `b` share. Its row has `left` weights from there on.
// `kind` and `size` are constants.
INLINE void unpack_scales(int kind, int size, Unpacked *u, const u8 *b, i64 left) {
    uint64_t s, t;
    switch (kind) {
    case Q2_K:
        u->scales = from_order(twice(b) & 15), u->mins = from_order(field(twice(b), 4, 15));
        u->d = from_f16(u16_at(b + 80)), u->dmin = from_f16(u16_at(b + 82));
        return;
    case Q3_K:
        t = u32_at(b + 104), t |= t >> 2 << 32;
        s = (u64_at(b + 96) & EACH_BYTE(15)) | (t & EACH_BYTE(3)) << 4;
        t = (u64_at(b + 96) >> 4 & EACH_BYTE(15)) | (t & EACH_BYTE(0x30));
        u->scales = u->mins = from_order((bytes)(quads){s, t, s, t} - 32);
        u->d = from_f16(u16_at(b + 108)), u->dmin = 4 * u->d;
        return;
    case Q4_K: case Q5_K:
        s = u32_at(b + 4), t = u32_at(b + 8);
        s = (s & 0x3f3f3f3f) | ((u32_at(b + 12) & 0x0f0f0f0f) | (s >> 2 & 0x30303030)) << 32;
        t = (t & 0x3f3f3f3f) | ((u32_at(b + 12) >> 4 & 0x0f0f0f0f) | (t >> 2 & 0x30303030)) << 32;
        u->scales = from_halves(s, s), u->mins = from_halves(t, t);
        u->d = from_f16(u16_at(b)), u->dmin = from_f16(u16_at(b + 2));
        return;
    case Q6_K:
        u->scales = u->mins = from_order(twice(b + 192));
        u->d = from_f16(u16_at(b + 208)), u->dmin = 32 * u->d;
        return;
    case IQ1_S:
        s = 0;
        EACH_BLOCK s |= (uint64_t)(b[35 + 2 * j] >> 4 & 7) << 8 * j;
        return set_odd_scales(u, s, s, u16_at(b), unit_of(kind));
    case IQ1_M:  // its d lies in the top nibbles of the scales' four words
        t = u64_at(b + 48), s = (t & 0x003f003f003f003fULL) | (t << 2 & 0x3f003f003f003f00ULL);
        t = (t >> 12 & 15) | (t >> 24 & 0xf0) | (t >> 36 & 0xf00) | (t >> 48 & 0xf000);
        return set_odd_scales(u, s & EACH_BYTE(7), s >> 3 & EACH_BYTE(7), t, unit_of(kind));
    case IQ2_XXS: {
        uwords x = (uwords)bytes_at(b + 2), y = (uwords)bytes_at(b + 34);
        return set_from_words(u, (uwords){x[1], x[3], x[5], x[7], y[1], y[3], y[5], y[7]}, u16_at(b), unit_of(kind));
    }
    case IQ2_XS: {
        bytes high = (bytes)(0x0f0d0b0907050301ULL + (quads){0});
        quads x = (quads)lookup(bytes_at(b + 2), high), y = (quads)lookup(bytes_at(b + 34), high);
        set_sign_bits(u, field((bytes)(quads){x[0], x[2], y[0], y[2]}, 1, 0x7f));
    }  // fall through
    case IQ2_S:
        s = u64_at(b + size - 8);
        return set_odd_scales(u, s & EACH_BYTE(15), s >> 4 & EACH_BYTE(15), u16_at(b), unit_of(kind));
    case IQ3_XXS: return set_from_words(u, (uwords)bytes_at(b + 66), u16_at(b), unit_of(kind));
    case IQ3_S:
        s = spread_nibbles(u32_at(b + 106));
        return set_odd_scales(u, s, s, u16_at(b), unit_of(kind));
    case IQ4_XS:
        t = spread_nibbles(u16_at(b + 2));  // two scales' top bits in each byte
        s = spread_nibbles(u32_at(b + 4)) | spread_nibbles((t & 0x03030303) | (t << 2 & 0x30303030)) << 4;
        u->scales = from_halves(s, s) - 32, u->d = from_f16(u16_at(b));
        return;
    case TQ1_0: case TQ2_0:
        u->scales = u->mins = 1 + (shorts){0}, u->d = u->dmin = from_f16(u16_at(b + size - 2));
        return;
    case NVFP4: {
        vh8 pairs;
        EACH_BLOCK pairs[j] = u16_at(small_block(kind, b, size, j, left) + j % 2 * 2);
        u->scale_of = from_f16s(fp4_scales(pairs) << 7) * unit_of(kind);
        u->base_of = from_f16s(fp4_scales(pairs >> 8) << 7) * unit_of(kind);
        return;
    }
    case MXFP4: {  // its scale is a float's exponent
        uwords exponents;
        EACH_BLOCK exponents[j] = *small_block(kind, b, size, j, left);
        u->scale_of = (vf8)(exponents << 23) * unit_of(kind), u->base_of = (vf8){0};
        return;
    }
    }
    vh8 scales = {0}, bases = {0};
    EACH_BLOCK {
        scales[j] = u16_at(small_block(kind, b, size, j, left));
        if (kind == Q4_1 || kind == Q5_1) bases[j] = u16_at(small_block(kind, b, size, j, left) + 2);
    }
    u->scale_of = from_f16s(scales), u->base_of = from_f16s(bases);
}

// x86 multiplies unsigned by signed bytes, so there a weight's sign moves to the input. On Arm it stays in q.
#ifdef ISA_NEON
INLINE void set_signed(Unpacked *u, int j, bytes values) { u->q[j] = values; }
INLINE void set_block(Unpacked *u, int j, bytes q, bytes sign) { set_signed(u, j, with_sign(q, sign)); }
INLINE bytes signed_block(const Unpacked *u, int j) { return u->q[j]; }
#else
INLINE void set_block(Unpacked *u, int j, bytes q, bytes sign) { u->q[j] = q, u->sign[j] = sign; }
INLINE void set_signed(Unpacked *u, int j, bytes values) { set_block(u, j, magnitude(values), values); }
INLINE bytes signed_block(const Unpacked *u, int j) { return with_sign(u->q[j], u->sign[j]); }
#endif

INLINE bytes five_bits(const u8 *p) { return nibbles(p + 4) | field(signs_of(u32_at(p)), 3, 16); }

static const int8_t IQ4_LEVELS[16] = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};
static const int8_t FP4_LEVELS[16] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};  // E2M1, doubled

INLINE bytes levels_at(const int8_t *levels, const u8 *p) { return lookup(twice(levels), nibbles(p)); }

// The 1-bit types add 1/8 or -1/8 to a codebook of -1, 0 and 1. Eight times that is whole.
INLINE bytes ternary(bytes rows, quads negative) { return field(rows, -3, 0xf8) + ((bytes)-negative | 1); }

// A byte of TQ1_0 is a fraction of five digits in base 3. Times a power of 3, another digit comes first.
INLINE bytes first_digits(bytes v, ushorts powers) {
    ushorts even = (ushorts)v * powers & 0xff, odd = ((ushorts)v >> 8) * powers & 0xff;
    return (bytes)(even * 3 >> 8 | (odd * 3 & 0x300));
}

// A run has the five digits of 32 bytes, then the five of 16 more, then four of the last 4.
INLINE bytes ternary_block(const u8 *b, int j) {
    static const uint16_t powers[5] = {1, 3, 9, 27, 81};
    if (j < 5) return first_digits(bytes_at(b), powers[j] + (ushorts){0});
    ushorts ends = {1, 1, 1, 1, 1, 1, 1, 1, 3, 3, 3, 3, 3, 3, 3, 3};
    if (j < 7) return first_digits(twice(b + 32), ends * powers[2 * (j - 5)]);
    uint64_t last = u32_at(b + 48) * 0x100000001ULL;
    ends = (ushorts){81, 81, 81, 81, 81, 81, 81, 81, 1, 1, 3, 3, 9, 9, 27, 27};
    return first_digits((bytes)(quads){u64_at(b + 32), u64_at(b + 40), last, last}, ends);
}

// Each 8 bytes of NVFP4 hold 16 weights: the low nibbles, then the high ones.
INLINE bytes fp4_block(const u8 *p) {
    uint64_t first = u64_at(p), second = u64_at(p + 8);
    return lookup(twice(FP4_LEVELS), (bytes)((quads){first, first, second, second} >> (quads){0, 4, 0, 4}) & 15);
}

// Rows of the codebook, whose numbers are `expression` for i from 0 up.
#define ROWS(count, rows, expression) \
    ({ uint32_t index[count]; UNROLL for (int i = 0; i < count; i++) index[i] = expression; rows(book, index); })
#define FOUR(expression) ROWS(4, four_rows, expression)
#define EIGHT(expression) ROWS(8, eight_rows, expression)

// Unpacks block j of the run, after its scales. One at a time, a block is used before the next needs the registers.
INLINE void unpack_block(int kind, int size, Unpacked *u, const u8 *b, i64 left, const void *book, int j) {
    const u8 *small = small_block(kind, b, size, j, left);
    uint32_t high;
    switch (kind) {
    case Q4_0: return set_signed(u, j, nibbles(small + 2) - 8);
    case Q4_1: return set_signed(u, j, nibbles(small + 4));
    case Q5_0: return set_signed(u, j, five_bits(small + 2) - 16);
    case Q5_1: return set_signed(u, j, five_bits(small + 4));
    case Q8_0: return set_signed(u, j, bytes_at(small + 2));
    case IQ4_NL: return set_signed(u, j, levels_at(IQ4_LEVELS, small + 2));
    case MXFP4: return set_signed(u, j, levels_at(FP4_LEVELS, small + 1));
    case NVFP4: return set_signed(u, j, fp4_block(small + 4 + j % 2 * 16));
    case Q1_0: return set_block(u, j, 1 + (bytes){0}, signs_of(~u32_at(small + 2 + j % 4 * 4)));
    case TQ1_0: u->q[j] = ternary_block(b, j); return;
    case TQ2_0: u->q[j] = field(bytes_at(b + j / 4 * 32), j % 4 * 2, 3); return;
    case IQ4_XS: return set_signed(u, j, levels_at(IQ4_LEVELS, b + 8 + 16 * j));
    case Q2_K: u->q[j] = field(bytes_at(b + 16 + j / 4 * 32), j % 4 * 2, 3); return;
    case Q3_K: u->q[j] = field(bytes_at(b + 32 + j / 4 * 32), j % 4 * 2, 3) | field(bytes_at(b), j - 2, 4); return;
    case Q4_K: u->q[j] = field(bytes_at(b + 16 + j / 2 * 32), j % 2 * 4, 15); return;
    case Q5_K: u->q[j] = field(bytes_at(b + 48 + j / 2 * 32), j % 2 * 4, 15) | field(bytes_at(b + 16), j - 4, 16); return;
    case Q6_K:
        u->q[j] = field(bytes_at(b + j / 4 * 64 + j % 2 * 32), j % 4 / 2 * 4, 15) |
                  field(bytes_at(b + 128 + j / 4 * 32), j % 4 * 2 - 4, 0x30);
        return;
    case IQ1_S:
        high = u16_at(b + 34 + 2 * j);
        return set_signed(u, j, ternary(FOUR(b[2 + 4 * j + i] | (high >> 3 * i & 7) << 8), (high >> 15) + (quads){0}));
    case IQ1_M:
        high = u16_at(b + 32 + 2 * j);
        quads negative = (high + (quads){0}) >> (quads){3, 7, 11, 15} & 1;
        return set_signed(u, j, ternary(FOUR(b[4 * j + i] | (high >> 4 * i & 7) << 8), negative));
    case IQ2_XXS: return set_block(u, j, FOUR(b[2 + 8 * j + i]), signs_in(u->sign_bits[j / 4], j % 4));
    case IQ2_XS: return set_block(u, j, FOUR(u16_at(b + 2 + 8 * j + 2 * i) & 511), signs_in(u->sign_bits[j / 4], j % 4));
    case IQ2_S:
        return set_block(u, j, FOUR(b[2 + 4 * j + i] | (b[66 + j] << (8 - 2 * i) & 0x300)), signs_of(u32_at(b + 34 + 4 * j)));
    case IQ3_XXS: return set_block(u, j, EIGHT(b[2 + 8 * j + i]), signs_in(u->sign_bits[j / 4], j % 4));
    case IQ3_S:
        return set_block(u, j, EIGHT(b[2 + 8 * j + i] | (b[66 + j] << (8 - i) & 0x100)), signs_of(u32_at(b + 74 + 4 * j)));
    }
}

INLINE void prefetch_bytes(const u8 *p, i64 size) {
    for (i64 i = 0; i < size; i += 64) __builtin_prefetch(p + i, 0, 2);
}

// Writes `count` FP4 weights of a row as MXFP4's blocks, which pair column j with j + 16 and not with its neighbour.
static void join_fp4(u8 *restrict out, const Stored *m, i64 row, i64 first, i64 count) {
    typedef uint16_t pairs __attribute__((vector_size(16)));
    typedef u8 eight __attribute__((vector_size(8)));
    const u8 *codes = m->data + row * m->row_bytes + first / 2, *scales = m->table + (row * m->row_bytes * 2 + first) / BLOCK;
    for (i64 b = 0; b < count / BLOCK; b++, codes += 16, out += 17) {
        pairs low = __builtin_convertvector((eight)u64_at(codes), pairs), high = __builtin_convertvector((eight)u64_at(codes + 8), pairs);
        pairs joined = ((low | low << 4) & 0x0f0f) | ((high | high << 4) & 0x0f0f) << 4;
        *out = scales[b];
        memcpy(out + 1, &joined, 16);
    }
}

// Unpacks `count` weights of a row from `first` on, and prefetches the same part of the row that lies `ahead`.
// Returns the family.
static int unpack_runs(Unpacked *restrict u, const Stored *m, i64 row, i64 first, i64 count, i64 ahead) {
    const u8 *data = m->data + row * m->row_bytes;
    const void *book = m->table;
    ahead *= m->row_bytes;
    if (m->kind == FP4) {
        u8 blocks[CEIL_DIV(count, RUN) * 136];
        prefetch_bytes(data + first / 2 + ahead, count / 2);
        join_fp4(blocks, m, row, first, count);
        return unpack_runs(u, &(Stored){blocks, MXFP4}, 0, 0, count, 0);
    }
#define UNPACK(name, size, left)                                     \
    prefetch_bytes(data + ahead, size);                              \
    unpack_scales(name, size, u, data, left);                        \
    EACH_BLOCK unpack_block(name, size, u, data, left, book, j);
#define UNPACK_RUNS(name, number, family, size)                                                          \
    case name:                                                                                           \
        for (data += first / RUN * size; count >= RUN; count -= RUN, data += size, u++) { UNPACK(name, size, RUN) } \
        if (has_float_scales(family) && count) { UNPACK(name, size, count) }                             \
        return family;
    switch (m->kind) { BLOCK_KINDS(UNPACK_RUNS) }
    abort();
}

INLINE float fp8_scale(const Stored *m, i64 at) {
    if (m->scale_kind == F16) return from_f16(u16_at(m->table + 2 * at));
    if (m->scale_kind == E8M0) return m->table[at] == 255 ? NAN : ldexpf(1, m->table[at] - 127);
    uint32_t bits = m->scale_kind == F32 ? u32_at(m->table + 4 * at) : (uint32_t)u16_at(m->table + 2 * at) << 16;
    return *(float *)&bits;
}

// E4M3 is the top of a 16-bit float whose exponent lacks a bit, and so is 256 times too small. That bit is set only
// for a NaN, whose seven ones carry into it.
INLINE void widen_fp8(float *restrict out, const u8 *p, i64 count, float scale) {
    uint16_t halves[RUN + LANES];
    for (i64 i = 0; i < count; i++) {
        uint16_t half = (int8_t)p[i] * 128;
        halves[i] = half ^ ((half + 128) & 0x4000);
    }
    for (i64 i = 0; i < count; i += LANES) save_some(out + i, load_f16(halves + i) * (256 * scale), count - i);
}

// Converts up to a run of a row to floats. `first` is a multiple of RUN.
static void widen(float *restrict out, const Stored *m, i64 row, i64 first, i64 count, i64 inputs, i64 ahead) {
    const u8 *data = m->data + row * m->row_bytes;
    if (m->kind == F32 || m->kind == F16 || m->kind == BF16 || m->kind == FP8) {
        i64 size = m->kind == F32 ? 4 : m->kind == FP8 ? 1 : 2, i = 0;
        data += first * size;
        prefetch_bytes(data + ahead * m->row_bytes, count * size);
        if (m->kind == F32) {
            memcpy(out, data, count * 4);
        } else if (m->kind == FP8) {
            i64 scales = row / m->tile_rows * CEIL_DIV(inputs, m->tile_columns);
            for (i64 tile = first / m->tile_columns, stop; i < count; i = stop, tile++) {
                stop = MIN(count, (tile + 1) * m->tile_columns - first);
                widen_fp8(out + i, data + i, stop - i, fp8_scale(m, scales + tile));
            }
        } else {
            uint16_t last[LANES] = {0};
            if (count % LANES) memcpy(last, data + count / LANES * LANES * 2, count % LANES * 2);
            if (m->kind == F16) for (; i + LANES <= count; i += LANES) save(out + i, load_f16(data + 2 * i));
            else for (; i + LANES <= count; i += LANES) save(out + i, load_bf16(data + 2 * i));
            save_some(out + i, m->kind == F16 ? load_f16(last) : load_bf16(last), count - i);
        }
        return;
    }
    Unpacked u;
    int family = unpack_runs(&u, m, row, first, count, ahead);
    for (int half = 0; half < count / 16; half++) {
        int j = half / 2, at = half % 2 * 8 + j;
        bytes block = family == UNSIGNED ? u.q[j] : signed_block(&u, j);  // an unsigned q is below 64
        const int8_t *q = (const int8_t *)&block + half % 2 * 16;
        float scale = !has_float_scales(family) ? u.d * u.scales[at] : family == HALVED && half % 2 ? u.base_of[j] : u.scale_of[j];
        float base = family == SMALL ? u.base_of[j] : family == UNSIGNED ? -u.dmin * u.mins[at] : 0;
        for (int i = 0; i < 16; i++) out[16 * half + i] = scale * q[i] + base;
    }
}
