// Products with a matrix in tiles.
//
// A tile is read from memory once and serves every input row from cache, and a block is decoded once for all the rows
// of a pass. No sum crosses lanes or threads, so a row's result is batch-invariant.
#include "tiles.h"

#define AHEAD 8192  // bytes between a single pass and its prefetches, which cover the memory's latency
#define VECTORS (TILE / LANES)
#define PASS_ROWS (LANES == 16 ? 8 : 4)  // input rows whose sums fit in registers together
#define EACH_SUM UNROLL for (int r = 0; r < n; r++) UNROLL for (int v = 0; v < VECTORS; v++)

enum { PAIRED_BF16 = BF16 + 1 };  // stands for bfloat16 weights whose inputs are rounded to bfloat16 too

// Inputs in 8 bits. Their sums are for each half where a product totals the halves apart, and else for the whole.
typedef struct {
    int8_t q[BLOCK];
    float scale;
    union {
        int32_t offsets[2];  // these cancel the levels' bias, in the form of `add_small`
        float sums[2];       // these multiply the bases. No type has both a bias and a base.
    };
} InputBlock;

// Without VNNI, a whole block's products fit in 16 bits only for weights of up to 16.
INLINE int splits(Layout f) { return f.halves || (HALF_SUMS && (f.bias ? f.bias : (1 << f.bits) - 1) > 16); }

#define HALF (BLOCK / 2 / LANES)  // vectors in half a block

// The sums over the two sets of eight, in half a block, that share a 16-bit sum: lanes 0 and 2 have them.
INLINE vf eights(const vf v[HALF]) {
    vf sum = HALF == 4 ? (v[0] + v[2 % HALF]) + (v[1 % HALF] + v[3 % HALF]) : HALF == 2 ? v[0] + v[1 % HALF] : v[0];
    UNROLL for (int distance = LANES / 2; distance >= 4; distance /= 2) sum += across(sum, distance);
    return sum + across(sum, 1);
}

// Without VNNI, products are added in 16 bits. Two neighbours' saturate unless those inputs add up to at most 128. A
// sum of eight may wrap on the way, and ends right if the inputs' sizes add up to at most 255. So where levels fill
// a byte, the inputs' scale leaves room for both, and for rounding. It is the same on every CPU.
INLINE float narrow_peak(const float *x) {
    vf top = {0}, sizes[HALF];
    UNROLL for (int half = 0; half < 2; half++) {
        UNROLL for (int i = 0; i < HALF; i++) {
            vf v = load(x + (half * HALF + i) * LANES);
            top = larger_size(larger_size(sizes[i] = absolute(v), absolute(v + across(v, 1))), top);
        }
        top = larger_size(eights(sizes) * (float)(127.0 / 251), top);
    }
    return lane_max_size(top);
}

static void round_blocks(const void *context, i64 index) {
    const Product *p = context;
    const float *x = floats(p->x, index / p->x->heads, index % p->x->heads);
    InputBlock *blocks = (InputBlock *)(p->rounded + index * p->rounded_bytes);
    Layout f = layout_of(p->kind);
    i64 count = p->inputs / BLOCK;
    float unit = unit_of(p->kind);
    // Two loops, so that no block waits for its scale.
    for (i64 b = 0; b < count; b++)
        blocks[b].scale = (f.bias == 128 ? narrow_peak(x + b * BLOCK) : peak(x + b * BLOCK, BLOCK)) / 127;
    for (InputBlock *block = blocks; block < blocks + count; block++, x += BLOCK) {
        float inverse = inverse_of(block->scale);
        int32_t q[BLOCK];
        vf sums[2];
        UNROLL for (int half = 0; half < 2; half++) {
            vf whole[HALF];
            UNROLL for (int i = 0; i < HALF; i++) {
                whole[i] = nearest(load(x + (half * HALF + i) * LANES) * inverse);
                save((float *)q + (half * HALF + i) * LANES, (vf)__builtin_convertvector(whole[i], vi));
            }
            sums[half] = eights(whole);
        }
        if (f.based ? !f.halves : !splits(f)) sums[0] += sums[1];
        UNROLL for (int half = 0; half < 2; half++) {
            vu offsets = (vu)__builtin_convertvector(sums[half], vi) * -bias_of(f);
            if (f.based) block->sums[half] = sums[half][0] + sums[half][2];
            else block->offsets[half] = HALF_SUMS ? (offsets[0] & 0xffff) | offsets[2] << 16 : offsets[0] + offsets[2];
        }
        for (int i = 0; i < BLOCK; i++) block->q[i] = q[i];
        block->scale *= unit;
    }
}

static void round_to_bf16(const void *context, i64 index) {
    const Product *p = context;
    const float *x = floats(p->x, index / p->x->heads, index % p->x->heads);
    vh *rounded = (vh *)(p->rounded + index * p->rounded_bytes);
    for (i64 i = 0; i < p->inputs; i += LANES)
        *rounded++ = __builtin_convertvector(to_bf16s(load_some(x + i, p->inputs - i, 0)), vh);
}

// Where to prefetch during one pass over a tile. The passes share the next task between them, so that memory stays
// busy while later rows compute.
typedef struct {
    const char *at, *due;
    i64 step;
} Ahead;

INLINE void prefetch(Ahead *ahead) {
    for (ahead->due += ahead->step; ahead->at < ahead->due; ahead->at += 64) {
        __builtin_prefetch(ahead->at, 0, 3);
        __asm__("" : "+r"(ahead->at));  // or the compiler works out where the loop ends a second time
    }
}

typedef uint32_t TwoRows __attribute__((vector_size(2 * TILE)));
typedef uint8_t TwoRowsOfBytes __attribute__((vector_size(2 * TILE)));

// Where a block's scales are: in its own header, or in its run's, whose whole numbers are unpacked to `rows`.
typedef struct {
    const u8 *header;
    const int8_t *rows;
    vf multipliers[2][VECTORS];
} Scales;

INLINE void begin_run(Layout f, Scales *s, TwoRows *unpacked) {
    const u8 *stored = s->header + (2 * TILE << f.based);
    UNROLL for (int n = 0; n <= f.based; n++)
        UNROLL for (int v = 0; v < VECTORS; v++) s->multipliers[n][v] = load_f16(s->header + 2 * (n * TILE + v * LANES));
    s->rows = f.scale_bits == 8 ? (const int8_t *)stored : (const int8_t *)unpacked;
    const int pairs = f.scale_bits == 8 ? 0 : scale_rows(f) / 2;
    UNROLL for (int n = 0; n < pairs; n++) {
        TwoRows rows = CODE(TwoRows, f.scale_bits, n % 8, stored + n / 8 * f.scale_bits * 2 * TILE, 2 * TILE);
        unpacked[n] = (TwoRows)((TwoRowsOfBytes)rows - (u8)scale_bias(f));
    }
}

// Loads FP8 values that have no sign, as the tops of 16-bit floats, and so 256 times too small.
INLINE vf load_e4m3(const u8 *p) {
#if LANES == 16 && !defined(EMULATED)
    vh halves = (vh)_mm256_cvtepu8_epi16(_mm_loadu_si128((const void *)p)) << 7;
#elif LANES == 8 && !defined(EMULATED)
    vh halves = (vh)_mm_cvtepu8_epi16(_mm_loadl_epi64((const void *)p)) << 7;
#else
    vh halves = __builtin_convertvector(load_i8(p) << 7, vh);
#endif
    return load_f16(&halves);
}

// The scale of half a block, or its base.
INLINE vf scale_of(Layout f, const Scales *s, int half, int base, int v) {
    if (f.scale_bits == HALF_FLOAT) return load_f16(s->header + 2 * (base * TILE + v * LANES));
    if (f.scale_bits == POWER_OF_TWO) return (vf)((vu)load_i8(s->header + v * LANES) << 24 >> 1);
    if (f.scale_bits == E4M3) return load_e4m3(s->header + half * TILE + v * LANES);
    vi whole = load_i8(s->rows + ((half << f.based) + base) * TILE + v * LANES);
    return __builtin_convertvector(whole, vf) * s->multipliers[base][v];
}

// The halves of a block meet in `product`, so that the inputs' scale multiplies them once.
INLINE void add_scaled(int n, Layout f, vf total[][VECTORS], vf product[][VECTORS], vi whole[][VECTORS], const Scales *s,
                       const InputBlock *const *x, int half) {
    UNROLL for (int v = 0; v < VECTORS; v++) {
        vf scale = scale_of(f, s, half, 0, v), base = f.based ? scale_of(f, s, half, 1, v) : scale;
        UNROLL for (int r = 0; r < n; r++) {
            vf found = __builtin_convertvector(whole[r][v], vf);
            product[r][v] = half ? mul_add(found, scale, product[r][v]) : found * scale;
            if (f.based) product[r][v] = mul_add(base, splat(x[r]->sums[half]), product[r][v]);
            if (half == f.halves) total[r][v] = mul_add(product[r][v], splat(x[r]->scale), total[r][v]);
        }
    }
}

INLINE void add_block_of_tile(int n, Layout f, vf total[][VECTORS], const u8 *planes, const Scales *s,
                              const InputBlock *const *x, vi levels) {
    vi sum[PASS_ROWS][VECTORS], whole[PASS_ROWS][VECTORS];
    vf product[PASS_ROWS][VECTORS];
    const int parts = 1 + splits(f);
    UNROLL for (int part = 0; part < parts; part++) {
        EACH_SUM sum[r][v] = bias_of(f) ? splat_bits(x[r]->offsets + part) : (vi){0};
        UNROLL for (int i = 0; i < STEPS / parts; i++) {
            int step = part * STEPS / 2 + i;
            vi q[VECTORS];
            UNROLL for (int v = 0; v < VECTORS; v++) {
                q[v] = (vi)CODE(vu, f.bits, step, planes + 4 * v * LANES, PLANE);
                if (f.coded) q[v] = look_up_bytes(levels, q[v]);
                IN_REGISTER(q[v]);
            }
            EACH_SUM {
                sum[r][v] = add_small(sum[r][v], q[v], splat_bits(x[r]->q + 4 * step));
                IN_REGISTER(sum[r][v]);
            }
        }
        EACH_SUM whole[r][v] = part && !f.halves ? whole[r][v] + total_small(sum[r][v]) : total_small(sum[r][v]);
        if (f.halves || part == parts - 1) add_scaled(n, f, total, product, whole, s, x, f.halves ? part : 0);
    }
}

INLINE void pass_blocks(int n, Layout f, vf total[][VECTORS], const Product *p, const u8 *at, const Row *rows, Ahead ahead) {
    const int blocks = has_runs(f) ? RUN / BLOCK : 1;
    vi levels = f.coded ? byte_table(levels_of(p->kind), bias_of(f)) : (vi){0};
    const InputBlock *inputs[PASS_ROWS], *x[PASS_ROWS];
    UNROLL for (int r = 0; r < n; r++) inputs[r] = rows[r].input;
    for (i64 b = 0, count = p->inputs / BLOCK; b < count;) {
        Scales scales = {at};
        TwoRows unpacked[16];
        if (has_runs(f)) begin_run(f, &scales, unpacked);
        at += header_bytes(f);
        NO_UNROLL for (int j = 0; j < blocks; j++, b++, at += f.bits * PLANE) {
            prefetch(&ahead);
            UNROLL for (int r = 0; r < n; r++) x[r] = inputs[r] + b;
            add_block_of_tile(n, f, total, at, &scales, x, levels);
            if (has_runs(f)) scales.rows += TILE << f.halves << f.based;
        }
    }
}

// Multiplies by the weights of input i, which for bfloat16 are one half of each pair.
INLINE void add_input(int n, int kind, vf total[][VECTORS], const u8 *tile, const Row *rows, i64 i, int odd) {
    UNROLL for (int v = 0; v < VECTORS; v++) {
        vf w = kind == F16 ? load_f16(tile + 2 * (i * TILE + v * LANES)) : load(tile + 4 * (i / (kind == F32 ? 1 : 2) * TILE + v * LANES));
        if (kind == BF16) w = (vf)(odd ? (vu)w & 0xffff0000 : (vu)w << 16);
        UNROLL for (int r = 0; r < n; r++) total[r][v] = mul_add(w, splat(((const float *)rows[r].input)[i]), total[r][v]);
    }
}

INLINE void add_pair(int n, int kind, vf total[][VECTORS], const u8 *tile, const Row *rows, i64 i) {
    if (kind != PAIRED_BF16) return add_input(n, kind, total, tile, rows, i, 0), add_input(n, kind, total, tile, rows, i + 1, 1);
#ifdef BF16_DOT
    EACH_SUM {
        vi w = (vi)load(tile + 2 * i * TILE + 4 * v * LANES);
        total[r][v] = dot2_bf16(total[r][v], w, splat_bits((const uint16_t *)rows[r].input + i));
    }
#endif
}

INLINE void pass_float(int n, int kind, vf total[][VECTORS], const u8 *tile, const Row *rows, i64 inputs, Ahead ahead) {
    i64 i = 0, paired = kind == PAIRED_BF16 ? inputs : inputs - 1;  // rounded inputs are padded with zeros
    for (ahead.step = CEIL_DIV(ahead.step, BLOCK / 8); i < paired; i += 2) {
        if (i % 8 == 0) prefetch(&ahead);
        add_pair(n, kind, total, tile, rows, i);
    }
    if (i < inputs) add_input(n, kind, total, tile, rows, i, 0);
}

static __attribute__((noinline)) void write_outputs(i64 n, vf total[][VECTORS], const Row *rows, i64 first, i64 outputs) {
    for (i64 r = 0; r < n; r++)
        UNROLL for (int v = 0; v < VECTORS; v++) {
            i64 at = first + v * LANES;
            vf sum = rows[r].add ? total[r][v] + load_some(rows[r].add + at, outputs - at, 0) : total[r][v];
            save_some(rows[r].out + at, sum, outputs - at);
        }
}

// `kind` and n are constants.
INLINE void pass(int n, int kind, vf out[][VECTORS], const Product *p, const u8 *tile, const Row *rows, Ahead ahead) {
    vf total[PASS_ROWS][VECTORS] = {0};
    if (is_float(kind) || kind == PAIRED_BF16) pass_float(n, kind, total, tile, rows, p->inputs, ahead);
    else pass_blocks(n, layout_of(kind), total, p, tile, rows, ahead);
    EACH_SUM out[r][v] = total[r][v];
}

typedef void Pass(i64 count, vf out[][VECTORS], const Product *p, const u8 *tile, const Row *rows, Ahead ahead);

#define PASS_OF(n, kind) case n: if (n <= PASS_ROWS) pass(MIN(n, PASS_ROWS), kind, out, p, tile, rows, ahead); return;
#define DEFINE_PASS(kind, ...)                                                                                    \
    static void pass_##kind(i64 count, vf out[][VECTORS], const Product *p, const u8 *tile, const Row *rows, Ahead ahead) { \
        switch (count) {                                                                                          \
            PASS_OF(1, kind) PASS_OF(2, kind) PASS_OF(3, kind) PASS_OF(4, kind)                                   \
            PASS_OF(5, kind) PASS_OF(6, kind) PASS_OF(7, kind) PASS_OF(8, kind)                                   \
        }                                                                                                         \
    }
#define TILED_KINDS(X) LAYOUTS(X) X(F32) X(F16) X(BF16) X(PAIRED_BF16)
TILED_KINDS(DEFINE_PASS)

static void multiply_tiles(const void *context, i64 index) {
#define PASS_ENTRY(kind, ...) [kind] = pass_##kind,
    static Pass *const by_kind[] = {TILED_KINDS(PASS_ENTRY)};
    const Product *p = context;
    const Group *group = &p->groups[index / p->tasks_per_group];
    Pass *pass = by_kind[p->kind == BF16 && p->rounding ? PAIRED_BF16 : laid_out_as(p->kind)];
    i64 first = index % p->tasks_per_group * p->tiles_per_task, stop = MIN(first + p->tiles_per_task, p->tiles);
    i64 passes = CEIL_DIV(group->count, PASS_ROWS), even = CEIL_DIV(group->count, passes);
    i64 tile_bytes = tile_bytes_of(group->matrix), share = tile_bytes / passes, step = CEIL_DIV(share, CEIL_DIV(p->inputs, BLOCK));
    const u8 *tiles = group->matrix->data;
    const char *due = (const char *)tiles + (passes > 1 ? stop * tile_bytes : first * tile_bytes + AHEAD);
    for (const Row *rows = group->rows, *end = rows + group->count; rows < end; rows += even)
        for (i64 t = first, count = MIN(even, end - rows); t < stop; t++, due += share) {
            vf totals[PASS_ROWS][VECTORS];
            for (const Row *r = rows; r < rows + count; r++) {
                prefetch_outputs(r->out + t * TILE, TILE);
                for (i64 i = 0; r->add && i < TILE; i += 16) __builtin_prefetch(r->add + t * TILE + i);
            }
            pass(count, totals, p, tiles + t * tile_bytes, rows, (Ahead){due, due, step});
            write_outputs(count, totals, rows, t * TILE, p->outputs);
        }
}
