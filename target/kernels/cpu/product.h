// What the two layouts of a matrix product share.
#pragma once
#include "blocks.h"

// The outputs in the smallest piece of work. Each input that is loaded then serves at least two vectors.
#define TILE (LANES == 16 ? 32 : 16)
#define WIDEST_TILE 32  // as matrix.py's TILE, in which copies are allocated

// One input row on its way through one matrix.
typedef struct {
    const void *input;
    const float *add;
    float *out;
} Row;

// The rows that share a matrix.
typedef struct {
    const Stored *matrix;
    Row *rows;
    i64 count;
} Group;

typedef struct {
    const View *x;
    char *rounded;  // the inputs in 8 bits, `rounded_bytes` for each
    Group *groups;
    i64 kind, rounding, rounded_bytes, inputs, outputs, tiles, tiles_per_task, tasks_per_group;
    i64 used, bytes;  // the groups that have rows; the size of this with its groups, rows and rounded inputs
} Product;

// The greatest size, or a NaN if there is one. As a scale, it then carries that NaN through the product.
INLINE float peak(const float *x, int count) {
    vf top = {0};
    for (int i = 0; i < count; i += LANES) top = larger_size(absolute(load(x + i)), top);
    return lane_max_size(top);
}

INLINE float inverse_of(float scale) { return scale > 1e-30f ? 1 / scale : 0; }

// q = x * inverse for a multiple of 16 values, to the nearest whole number. Returns their sum.
INLINE float round_values(int32_t *q, const float *x, int count, float inverse) {
    vf sum = {0};
    UNROLL for (int i = 0; i < count; i += LANES) {
        vf whole = nearest(load(x + i) * inverse);
        sum += whole;
        save((float *)q + i, (vf)__builtin_convertvector(whole, vi));
    }
    return lane_sum(sum);
}
