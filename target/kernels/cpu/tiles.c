// Matrices repacked into tiles, and their products.
//
// A tile is 16 output rows, interleaved so that one vector lane is one output. It is read from memory once and serves
// every input row from cache. No sum crosses lanes or threads, so a row's bits do not depend on its neighbours.
#include "product.h"

#define VECTORS (TILE / LANES)
#ifdef ISA_NEON
#define PASS_ROWS 4  // input rows whose sums fit in registers together
#else
#define PASS_ROWS (LANES / 2)
#endif

#ifdef ISA_NEON
#define BIAS 0
#else
#define BIAS 128  // x86 multiplies unsigned by signed bytes
#endif

// Weights are kept as q + BIAS. The input's `offsets` take that out again.
typedef struct {
    uint16_t scale[TILE];
    uint8_t q[BLOCK / 4][TILE][4];
} ByteBlock;

// The low nibbles are the first 16 weights, plus 8.
typedef struct {
    uint16_t scale[TILE];
    uint8_t q[BLOCK / 8][TILE][4];
} NibbleBlock;

typedef struct {
    int8_t q[BLOCK];
    float scale;
    int32_t offsets[2];  // for each half of the block, in the form of `add_small`
} InputBlock;

INLINE uint16_t to_f16(float x) {
    float size = fabsf(x);
    uint32_t bits = u32_at(&size), sign = u32_at(&x) >> 31 << 15;
    if (size < 0x1p-14f) return sign | lrintf(size * 0x1p24f);
    return sign | MIN((bits + 0xfff + (bits >> 13 & 1) - (112u << 23)) >> 13, 0x7bff);
}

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
    for (float top = peak(w, BLOCK); at < BLOCK - 1 && fabsf(w[at]) != top;) at++;
    float scale = w[at] / -8, inverse = copysignf(inverse_of(fabsf(scale)), scale);
    memcpy(block, &(uint16_t){to_f16(scale)}, 2);
    for (int i = 0; i < BLOCK / 2; i++)
        block[2 + i] = MIN(15, (int)(w[i] * inverse + 8.5f)) | MIN(15, (int)(w[i + 16] * inverse + 8.5f)) << 4;
}

// Puts `count` weights, from input `first` on, into a lane of a tile of their own type.
static void place(u8 *tile, i64 kind, int lane, const u8 *data, i64 first, i64 count) {
    if (kind == Q8_0) {
        for (ByteBlock *block = (ByteBlock *)tile + first / BLOCK; count > 0; count -= BLOCK, data += 34, block++) {
            block->scale[lane] = u16_at(data);
            UNROLL for (int i = 0; i < BLOCK / 4; i++)
                memcpy(block->q[i][lane], &(uint32_t){u32_at(data + 2 + 4 * i) ^ 0x01010101u * BIAS}, 4);
        }
    } else if (kind == Q4_0) {
        for (NibbleBlock *block = (NibbleBlock *)tile + first / BLOCK; count > 0; count -= BLOCK, data += 18, block++) {
            block->scale[lane] = u16_at(data);
            UNROLL for (int i = 0; i < BLOCK / 8; i++) memcpy(block->q[i][lane], data + 2 + 4 * i, 4);
        }
    } else if (kind == F32) {
        for (i64 i = 0; i < count; i++) memcpy(tile + 4 * ((first + i) * TILE + lane), data + 4 * i, 4);
    } else {
        for (i64 i = 0; i < count; i++) memcpy(tile + 2 * ((first + i) * TILE + lane), data + 2 * i, 2);
    }
}

static void pack_tile(const void *context, i64 index) {
    const Op *op = context;
    const Stored *to = (const Stored *)op->view[0].data, *from = (const Stored *)op->view[1].data;
    i64 first = op->arg[0], count = op->arg[1], inputs = op->arg[2], number = first / TILE + index;
    u8 *tile = (u8 *)to->data + number * to->row_bytes, blocks[RUN / BLOCK * 34];
    for (i64 row = MAX(first, number * TILE); row < MIN(first + count, (number + 1) * TILE); row++) {
        if (from->kind == to->kind) {
            place(tile, to->kind, row % TILE, from->data + (row - first) * from->row_bytes, 0, inputs);
            continue;
        }
        for (i64 at = 0; at < inputs; at += RUN) {
            float w[RUN];
            i64 width = MIN(RUN, inputs - at);
            widen(w, from, row - first, at, width, inputs, 1);
            for (i64 b = 0; b < width / BLOCK; b++) {
                if (to->kind == Q8_0) quantize_q8_0(blocks + 34 * b, w + b * BLOCK);
                if (to->kind == Q4_0) quantize_q4_0(blocks + 18 * b, w + b * BLOCK);
            }
            place(tile, to->kind, row % TILE, to->kind == F32 ? (u8 *)w : blocks, at, width);
        }
    }
}

// tiles <- a matrix of their type, or of any if they are F32, Q8_0 or Q4_0. args: its first row there, its rows, inputs
void op_pack(const Op *op) {
    i64 first = op->arg[0], count = op->arg[1];
    parallel(pack_tile, op, CEIL_DIV(first + count, TILE) - first / TILE);
}

#define HALF (BLOCK / 2 / LANES)  // vectors in half a block

// The sums over the two sets of eight, in half a block, that share a 16-bit sum: lanes 0 and 2 have them.
INLINE vf eights(const vf v[HALF]) {
    vf sum = HALF == 4 ? (v[0] + v[2 % HALF]) + (v[1 % HALF] + v[3 % HALF]) : HALF == 2 ? v[0] + v[1 % HALF] : v[0];
    UNROLL for (int distance = LANES / 2; distance >= 4; distance /= 2) sum += across(sum, distance);
    return sum + across(sum, 1);
}

// Without VNNI, products are added in 16 bits. Two neighbours' saturate unless those inputs add up to at most 128. A
// sum of eight may wrap on the way, and ends right if the inputs' sizes add up to at most 255. So the scale of a Q8_0
// input leaves room for both, and for rounding. It is the same on every CPU.
INLINE float narrow_peak(const float *x) {
    vf top = {0}, sizes[HALF];
    UNROLL for (int half = 0; half < 2; half++) {
        UNROLL for (int i = 0; i < HALF; i++) {
            vf v = load(x + (half * HALF + i) * LANES);
            top = larger(larger(sizes[i] = absolute(v), absolute(v + across(v, 1))), top);
        }
        top = larger(eights(sizes) * (float)(127.0 / 251), top);
    }
    return lane_max(top);
}

static void round_blocks(const void *context, i64 index) {
    const Product *p = context;
    const float *x = floats(p->x, index / p->x->heads, index % p->x->heads);
    InputBlock *blocks = (InputBlock *)(p->rounded + index * p->rounded_bytes);
    i64 count = p->inputs / BLOCK, bytes = p->kind == Q8_0;
    // Two loops, so that no block waits for its scale.
    for (i64 b = 0; b < count; b++) blocks[b].scale = (bytes ? narrow_peak(x + b * BLOCK) : peak(x + b * BLOCK, BLOCK)) / 127;
    for (InputBlock *block = blocks; block < blocks + count; block++, x += BLOCK) {
        float inverse = inverse_of(block->scale);
        int32_t q[BLOCK];
        UNROLL for (int half = 0; half < 2; half++) {
            vf whole[HALF];
            UNROLL for (int i = 0; i < HALF; i++) {
                whole[i] = nearest(load(x + (half * HALF + i) * LANES) * inverse);
                save((float *)q + (half * HALF + i) * LANES, (vf)__builtin_convertvector(whole[i], vi));
            }
            vu sums = (vu)__builtin_convertvector(eights(whole), vi) * (bytes ? -BIAS : -8);
            block->offsets[half] = HALF_SUMS ? (sums[0] & 0xffff) | sums[2] << 16 : sums[0] + sums[2];
        }
        for (int i = 0; i < BLOCK; i++) block->q[i] = q[i];
    }
}

// Where to prefetch during one pass over a tile. The passes share the next tile between them, so that memory stays
// busy while later rows compute.
typedef struct {
    const char *at;
    i64 step;
} Ahead;

INLINE void prefetch(Ahead *ahead) {
    for (i64 i = 0; i < ahead->step; i += 64) __builtin_prefetch(ahead->at + i, 0, 2);
    ahead->at += ahead->step;
}

// Without VNNI, half a block's products fit in 16 bits for Q8_0, and a whole block's for Q4_0.
INLINE void pass_blocks(int n, int kind, vf total[][VECTORS], const char *tile, const Row *rows, i64 inputs, Ahead ahead) {
    for (i64 b = 0; b < inputs / BLOCK; b++) {
        const ByteBlock *bytes = (const ByteBlock *)tile + b;
        const NibbleBlock *nibbles = (const NibbleBlock *)tile + b;
        const InputBlock *x[PASS_ROWS];
        vi sum[PASS_ROWS][VECTORS], first[PASS_ROWS][VECTORS];
        int split = HALF_SUMS && kind == Q8_0;
        prefetch(&ahead);
        UNROLL for (int r = 0; r < n; r++) {
            x[r] = (const InputBlock *)rows[r].input + b;
            vi start = splat_bits(x[r]->offsets), other = splat_bits(x[r]->offsets + 1);
            if (!split) start = HALF_SUMS ? (vi)((vs)start + (vs)other) : start + other;
            UNROLL for (int v = 0; v < VECTORS; v++) sum[r][v] = start;
        }
        UNROLL for (int i = 0; i < BLOCK / 4; i++) {
            vi q[VECTORS];
            UNROLL for (int v = 0; v < VECTORS; v++) {
                if (kind == Q8_0) q[v] = (vi)load(bytes->q[i][v * LANES]);
                else q[v] = (vi)load(nibbles->q[i / 2][v * LANES]) >> i % 2 * 4 & 0x0f0f0f0f;
                IN_REGISTER(q[v]);
            }
            UNROLL for (int r = 0; r < n; r++) {
                vi four = splat_bits(x[r]->q + (kind == Q8_0 ? 4 * i : i / 2 * 4 + i % 2 * 16));
                UNROLL for (int v = 0; v < VECTORS; v++) {
                    if (split && i == BLOCK / 8) first[r][v] = total_small(sum[r][v]), sum[r][v] = splat_bits(x[r]->offsets + 1);
                    sum[r][v] = add_small(sum[r][v], q[v], four);
                    IN_REGISTER(sum[r][v]);
                }
            }
        }
        UNROLL for (int v = 0; v < VECTORS; v++) {
            vf scale = load_f16((kind == Q8_0 ? bytes->scale : nibbles->scale) + v * LANES);
            UNROLL for (int r = 0; r < n; r++) {
                vi whole = split ? first[r][v] + total_small(sum[r][v]) : total_small(sum[r][v]);
                total[r][v] = mul_add(__builtin_convertvector(whole, vf), scale * x[r]->scale, total[r][v]);
            }
        }
    }
}

INLINE void pass_float(int n, int kind, vf total[][VECTORS], const char *tile, const Row *rows, i64 inputs,
                       Ahead ahead) {
    for (i64 i = 0; i < inputs; i++) {
        if (i % BLOCK == 0) prefetch(&ahead);
        UNROLL for (int v = 0; v < VECTORS; v++) {
            i64 at = i * TILE + v * LANES;
            vf w = kind == F32 ? load(tile + 4 * at) : kind == F16 ? load_f16(tile + 2 * at) : load_bf16(tile + 2 * at);
            UNROLL for (int r = 0; r < n; r++)
                total[r][v] = mul_add(w, splat(((const float *)rows[r].input)[i]), total[r][v]);
        }
    }
}

INLINE void pass(int n, const Product *p, const char *tile, i64 first, const Row *rows, Ahead ahead) {
    vf total[PASS_ROWS][VECTORS] = {0};
    if (p->kind == Q8_0) pass_blocks(n, Q8_0, total, tile, rows, p->inputs, ahead);
    else if (p->kind == Q4_0) pass_blocks(n, Q4_0, total, tile, rows, p->inputs, ahead);
    else if (p->kind == F16) pass_float(n, F16, total, tile, rows, p->inputs, ahead);
    else if (p->kind == BF16) pass_float(n, BF16, total, tile, rows, p->inputs, ahead);
    else pass_float(n, F32, total, tile, rows, p->inputs, ahead);
    UNROLL for (int r = 0; r < n; r++)
        UNROLL for (int v = 0; v < VECTORS; v++) {
            i64 at = first + v * LANES, left = p->outputs - at;
            if (rows[r].add) total[r][v] += load_some(rows[r].add + at, left, 0);
            save_some(rows[r].out + at, total[r][v], left);
        }
}

static void multiply_tiles(const void *context, i64 index) {
    const Product *p = context;
    const Group *group = &p->groups[index / p->tasks_per_group];
    i64 first = index % p->tasks_per_group * p->tiles_per_task, passes = CEIL_DIV(group->count, PASS_ROWS);
    i64 tile_bytes = group->matrix->row_bytes, share = tile_bytes / passes, step = CEIL_DIV(share, CEIL_DIV(p->inputs, BLOCK));
    i64 distance = passes > 1 ? tile_bytes : 4096, even = CEIL_DIV(group->count, passes);
    for (i64 t = first; t < MIN(first + p->tiles_per_task, p->tiles); t++) {
        const char *tile = (const char *)group->matrix->data + t * tile_bytes;
        Ahead ahead = {tile + distance, step};
        for (i64 row = 0; row < group->count; row += even, ahead.at += share) {
#define CASE(n) case n: pass(n, p, tile, t * TILE, group->rows + row, ahead); break;
            switch (MIN(even, group->count - row)) {
                CASE(1) CASE(2)
#if PASS_ROWS > 2
                CASE(3) CASE(4)
#endif
#if PASS_ROWS > 4
                CASE(5) CASE(6) CASE(7) CASE(8)
#endif
            }
        }
    }
}
