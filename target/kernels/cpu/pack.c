// Copies a matrix into tiles.
#include "tiles.h"

// A scale that 16 bits cannot hold becomes a NaN.
INLINE uint16_t to_f16(float x) { return to_f16s(splat(x))[0]; }
INLINE u8 to_e4m3(float scale) { return to_f16(scale / unit_of(NVFP4)) >> 7; }

// These two write a block as ggml would.
static void quantize_q8_0(u8 *block, const float *w) {
    float scale = peak(w, BLOCK) / 127, inverse = inverse_of(scale);
    int32_t q[BLOCK];
    for (int i = 0; i < BLOCK; i += LANES) {  // halves round away from zero
        vf scaled = load(w + i) * inverse;
        vf half = pick(scaled < 0, splat(-0x1.fffffep-2f), splat(0x1.fffffep-2f));
        save((float *)q + i, (vf)__builtin_convertvector(scaled + half, vi));
    }
    memcpy(block, &(uint16_t){to_f16(scale)}, 2);
    for (int i = 0; i < BLOCK; i++) block[2 + i] = q[i];
}

static void quantize_q4_0(u8 *block, const float *w) {
    int at = 0;
    for (float top = peak(w, BLOCK); fabsf(w[at]) != top && !isnan(w[at]);) at++;
    float scale = w[at] / -8, inverse = copysignf(inverse_of(fabsf(scale)), scale);
    memcpy(block, &(uint16_t){to_f16(scale)}, 2);
    for (int i = 0; i < BLOCK / 2; i++)
        block[2 + i] = MIN(15, (int)(w[i] * inverse + 8.5f)) | MIN(15, (int)(w[i + 16] * inverse + 8.5f)) << 4;
}

// Packs eight codes into planes, which is the inverse of CODE.
INLINE void join_codes(int bits, uint32_t planes[8], const uint32_t codes[8]) {
    memset(planes, 0, 8 * sizeof *planes);
    UNROLL for (int n = 0; n < 8; n++)
        UNROLL for (int number = 0; number < 3; number++) {
            Piece piece = piece_of(bits, n, number);
            planes[piece.plane] |= (codes[n] & piece.mask) << piece.shift;
        }
}

// Writes four bytes of each plane, `stride` bytes apart.
static void place_codes(int bits, u8 *out, i64 stride, const uint32_t codes[8]) {
    uint32_t planes[8];
#define JOIN(bits)                                                                   \
    case bits:                                                                       \
        join_codes(bits, planes, codes);                                             \
        UNROLL for (int p = 0; p < bits; p++) memcpy(out + p * stride, planes + p, 4); \
        return;
    switch (bits) { JOIN(2) JOIN(3) JOIN(4) JOIN(5) JOIN(6) JOIN(8) }
}

INLINE bytes codes_of(Layout f, int family, const int8_t *levels, const Unpacked *u, int j) {
    if (family == UNSIGNED) return u->q[j];
    chars values = (chars)signed_block(u, j), below = {0};
    if (!f.coded) return (bytes)values + (u8)bias_of(f);
    for (int n = 0; n < (1 << f.bits) - 1; n++) below -= values > levels[n];
    return (bytes)below;
}

// Scales of fewer than 8 bits are packed as weights are, with two rows as one code.
INLINE void place_scales(Layout f, u8 *header, int lane, const Unpacked *u, float unit) {
    uint16_t *multipliers = (uint16_t *)header;
    multipliers[lane] = to_f16(u->d / unit);
    if (f.based) multipliers[TILE + lane] = to_f16(-u->dmin);
    u8 *rows = header + (2 * TILE << f.based) + lane, values[32];
    for (int n = 0; n < RUN / BLOCK << f.halves; n++) {
        int at = f.halves ? n % 2 * 8 + n / 2 : n;
        values[n << f.based] = u->scales[at] + scale_bias(f);
        if (f.based) values[2 * n + 1] = u->mins[at];
    }
    if (f.scale_bits == 8) {
        for (int n = 0; n < scale_rows(f); n++) rows[n * TILE] = values[n];
        return;
    }
    for (int first = 0; first < scale_rows(f); first += 16) {
        uint32_t pairs[8], planes[8];
        UNROLL for (int n = 0; n < 8; n++) pairs[n] = values[first + 2 * n] | values[first + 2 * n + 1] << 8;
        place_codes(f.scale_bits, (u8 *)planes, sizeof *planes, pairs);
        for (int p = 0; p < f.scale_bits; p++, rows += 2 * TILE) rows[0] = planes[p], rows[TILE] = planes[p] >> 8;
    }
}

// Puts `count` weights of a row, from input `first` on, into a lane. They are at most a run, and begin at `m`.
INLINE void place_blocks(Layout f, u8 *tile, int lane, const Stored *m, i64 first, i64 count) {
    Unpacked u;
    int family = unpack_runs(&u, m, 0, 0, count, 1), header = header_bytes(f), planes = f.bits * PLANE;
    u8 *at = tile + first / BLOCK * planes + first / (has_runs(f) ? RUN : BLOCK) * header;
    if (has_runs(f)) place_scales(f, at, lane, &u, unit_of(m->kind)), at += header;
    for (int j = 0; j < count / BLOCK; j++, at += planes) {
        if (!has_runs(f)) {  // the block begins with its scale, and then its base
            const u8 *block = m->data + j * (header + planes) / TILE;
            if (f.scale_bits == POWER_OF_TWO) at[lane] = *block;
            else if (f.scale_bits == E4M3) at[lane] = to_e4m3(u.scale_of[j]), at[TILE + lane] = to_e4m3(u.base_of[j]);
            else if (f.bits == 2) ((uint16_t *)at)[lane] = to_f16(family == SMALL ? u.scale_of[j] : u.d);
            else for (int n = 0; n <= f.based; n++) memcpy(at + 2 * (n * TILE + lane), block + 2 * n, 2);
            at += header;
        }
        bytes codes = codes_of(f, family, levels_of(m->kind), &u, j);
        place_codes(f.bits, at + 4 * lane, PLANE, (const uint32_t *)&codes);
    }
}

static void place(u8 *tile, int lane, const Stored *m, i64 first, i64 count) {
    if (!is_float(m->kind)) place_blocks(layout_of(m->kind), tile, lane, m, first, count);
    else if (m->kind == F32) for (i64 i = 0; i < count; i++) memcpy(tile + 4 * ((first + i) * TILE + lane), m->data + 4 * i, 4);
    else if (m->kind == F16) for (i64 i = 0; i < count; i++) memcpy(tile + 2 * ((first + i) * TILE + lane), m->data + 2 * i, 2);
    else for (i64 i = 0; i < count; i += 2) {
        uint32_t pair = i + 1 < count ? u32_at(m->data + 2 * i) : u16_at(m->data + 2 * i);
        memcpy(tile + 4 * ((first + i) / 2 * TILE + lane), &pair, 4);
    }
}

static void pack_tile(const void *context, i64 index) {
    const Op *op = context;
    const Stored *to = (const Stored *)op->view[0].data, *from = (const Stored *)op->view[1].data;
    i64 first = op->arg[0], count = op->arg[1], inputs = op->arg[2], number = first / TILE + index;
    u8 *tile = (u8 *)to->data + number * tile_bytes_of(to), blocks[RUN / BLOCK * 34];
    for (i64 row = MAX(first, number * TILE); row < MIN(first + count, (number + 1) * TILE); row++)
        for (i64 at = 0; at < inputs; at += RUN) {
            float w[RUN];
            i64 width = MIN(RUN, inputs - at);
            Stored run = *from;
            run.data += (row - first) * from->row_bytes + at * from->row_bytes / inputs;
            if (from->kind == FP4 && to->kind == MXFP4) {
                join_fp4(blocks, from, row - first, at, width);
                run = (Stored){blocks, MXFP4};
            } else if (from->kind != to->kind) {
                widen(w, from, row - first, at, width, inputs, 1);
                for (i64 b = 0; b < width / BLOCK; b++) {
                    if (to->kind == Q8_0) quantize_q8_0(blocks + 34 * b, w + b * BLOCK);
                    if (to->kind == Q4_0) quantize_q4_0(blocks + 18 * b, w + b * BLOCK);
                }
                run = (Stored){to->kind == F32 ? (u8 *)w : blocks, to->kind};
            }
            place(tile, row % TILE, &run, at, width);
        }
}

// tiles <- a matrix of their type, or of any if they are F32, Q8_0 or Q4_0. args: its first row there, its rows, inputs
void op_pack(const Op *op) {
    i64 first = op->arg[0], count = op->arg[1];
    parallel(pack_tile, op, CEIL_DIV(first + count, TILE) - first / TILE);
}
