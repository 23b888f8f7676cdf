// The layout of a repacked matrix, which pack.c writes and tiles.c multiplies.
//
// A tile is 16 or 32 outputs, interleaved so that one vector lane is one output. A block is 32 weights of each, as unsigned
// codes, in eight steps of four weights. The steps are packed into `bits` planes of [TILE][4 bytes].
//
//   A type with a scale in each block:   block = scale[TILE], base[TILE] if it has one, planes
//   A type with whole-number scales:     run = d[TILE], dmin[TILE] if it has a base, those scales, 8 x planes
//   Floats:                              [inputs][TILE], or for bfloat16 [pairs of inputs][TILE][2]
//
// A tile is as large as its rows in the file, except for the codebook types, whose weights are looked up once, when
// they are packed, and for TQ1_0, TQ2_0 and Q1_0, which share one layout. matrix.py lists their sizes.
#pragma once
#include "product.h"

#define PLANE (4 * TILE)
#define STEPS (BLOCK / 4)

#ifdef ISA_NEON
#define BYTE_BIAS 0
#else
#define BYTE_BIAS 128  // x86 multiplies unsigned by signed bytes
#endif

enum { HALF_FLOAT = 0, POWER_OF_TWO = 1, E4M3 = 2 };  // the values of `scale_bits` for a scale in each block

// A weight is (level - bias) * scale + base. The level is the code itself, or its entry in `levels_of`.
typedef struct {
    int bits, bias, scale_bits;
    int halves;  // whether each 16 weights have their own scale
    int based, coded;
} Layout;

// name, then `Layout`
#define LAYOUTS(X)                                                                                            \
    X(Q8_0, 8, 128, HALF_FLOAT, 0, 0, 0) X(Q4_0, 4, 8, HALF_FLOAT, 0, 0, 0) X(Q4_1, 4, 0, HALF_FLOAT, 0, 1, 0) \
    X(Q5_0, 5, 16, HALF_FLOAT, 0, 0, 0) X(Q5_1, 5, 0, HALF_FLOAT, 0, 1, 0)                                     \
    X(IQ4_NL, 4, 128, HALF_FLOAT, 0, 0, 1) X(MXFP4, 4, 16, POWER_OF_TWO, 0, 0, 1)                              \
    X(NVFP4, 4, 16, E4M3, 1, 0, 1) X(TQ2_0, 2, 1, HALF_FLOAT, 0, 0, 0)                                         \
    X(Q2_K, 2, 0, 4, 1, 1, 0) X(Q3_K, 3, 4, 6, 1, 0, 0) X(Q4_K, 4, 0, 6, 0, 1, 0) X(Q5_K, 5, 0, 6, 0, 1, 0)    \
    X(Q6_K, 6, 32, 8, 1, 0, 0) X(IQ4_XS, 4, 128, 8, 0, 0, 1) X(IQ2_XXS, 3, 128, 8, 0, 0, 1) X(IQ2_XS, 3, 128, 6, 1, 0, 1)

// The type whose layout this one has. They differ only in their levels and their unit.
INLINE int laid_out_as(int kind) {
    switch (kind) {
    case IQ3_XXS: case IQ3_S: return IQ4_XS;
    case IQ1_S: return IQ2_XXS;
    case TQ1_0: case Q1_0: return TQ2_0;
    case IQ2_S: case IQ1_M: return IQ2_XS;
    }
    return kind;
}

INLINE Layout layout_of(int kind) {
#define LAYOUT(name, ...) case name: return (Layout){__VA_ARGS__};
    switch (laid_out_as(kind)) { LAYOUTS(LAYOUT) }
    abort();
}

// Returns the levels that a type's codes stand for, in rising order.
INLINE const int8_t *levels_of(int kind) {
    static const int8_t iq1[16] = {-9, -7, -1, 1, 7, 9, 9, 9}, iq2[16] = {-43, -25, -8, 8, 25, 43, 43, 43};
    static const int8_t iq3_xxs[16] = {-62, -52, -44, -36, -28, -20, -12, -4, 4, 12, 20, 28, 36, 44, 52, 62};
    static const int8_t iq3_s[16] = {-15, -13, -11, -9, -7, -5, -3, -1, 1, 3, 5, 7, 9, 11, 13, 15};
    static const int8_t mxfp4[16] = {-12, -8, -6, -4, -3, -2, -1, 0, 1, 2, 3, 4, 6, 8, 12, 12};
    switch (kind) {
    case IQ1_S: case IQ1_M: return iq1;
    case IQ2_XXS: case IQ2_XS: case IQ2_S: return iq2;
    case IQ3_XXS: return iq3_xxs;
    case IQ3_S: return iq3_s;
    case MXFP4: case NVFP4: return mxfp4;
    }
    return IQ4_LEVELS;
}

INLINE i64 tile_bytes_of(const Stored *m) { return m->row_bytes / (WIDEST_TILE / TILE); }
INLINE int is_float(int kind) { return kind == F32 || kind == F16 || kind == BF16; }
INLINE int has_runs(Layout f) { return f.scale_bits > E4M3; }
INLINE int bias_of(Layout f) { return f.bias == 128 ? BYTE_BIAS : f.bias; }

// A run's whole-number scales are rows of TILE bytes: by block, then by half, then the scale and the base.
INLINE int scale_rows(Layout f) { return RUN / BLOCK << f.halves << f.based; }
INLINE int scale_bias(Layout f) { return f.scale_bits == 6 && !f.based ? 32 : 0; }

// Bytes before the planes of a run, or of a block with its own scale.
INLINE int header_bytes(Layout f) {
    if (f.scale_bits == POWER_OF_TWO || f.scale_bits == E4M3) return TILE << f.halves;
    return (2 * TILE << f.based) + scale_rows(f) * TILE * f.scale_bits / 8;
}

// Eight codes of `bits` bits share `bits` planes. A byte of a plane holds as many whole codes as fit, so that most
// take a shift and a mask to read. The other codes are made of the bits that are left at the top of the planes.
typedef struct {
    int plane, shift;  // to the right, from the plane to the code
    uint32_t mask;     // of the code's bits that the plane has, in each byte
} Piece;

// A code has up to three pieces. The mask of one that it lacks is 0.
INLINE Piece piece_of(int bits, int code, int number) {
    int each = 8 / bits, whole = each * bits, spare = 8 - whole, all = (1 << bits) - 1;
    if (code < whole) return (Piece){code / each, code % each * bits, number ? 0 : all * 0x01010101u};
    int first = (code - whole) * bits, plane = first / MAX(spare, 1) + number;
    int at = plane * spare - first;  // where the plane's spare bits begin in the code
    if (at >= bits) return (Piece){0};
    return (Piece){plane, whole - at, (((1 << (spare + at)) - (1 << MAX(at, 0))) & all) * 0x01010101u};
}

// Code `n` of the eight, as a vector of the given type, from planes that lie `stride` bytes apart.
#define PIECE(type, bits, n, number, planes, stride)                        \
    ({                                                                      \
        Piece piece = piece_of(bits, n, number);                            \
        type plane;                                                         \
        memcpy(&plane, (planes) + piece.plane * (stride), sizeof plane);    \
        plane >> piece.shift & piece.mask;                                  \
    })
#define CODE(type, bits, n, ...)                                                                    \
    (8 % (bits) == 0 ? PIECE(type, bits, n, 0, __VA_ARGS__)                                         \
                     : PIECE(type, bits, n, 0, __VA_ARGS__) | PIECE(type, bits, n, 1, __VA_ARGS__) | \
                           PIECE(type, bits, n, 2, __VA_ARGS__))
