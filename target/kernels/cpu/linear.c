// Packed matrices and their products.
//
// A matrix is stored as tiles of 16 output rows, interleaved so that one vector lane is one output. A tile is read
// from memory once and serves every input row from cache. No sum crosses lanes or threads, so a row's bits do not
// depend on its neighbours.
#include "simd.h"

enum { F32, BF16, Q8_0 };  // as KINDS in ops.py

#define TILE 16
#define VECTORS (TILE / LANES)
#define BLOCK 32
#define PASS_ROWS (LANES / 2)  // input rows whose sums fit in registers together
#define TASK_BYTES 32768

// Weights are kept as q + 128, because VNNI multiplies unsigned by signed bytes. `offset` takes the 128 out again.
typedef struct {
    uint16_t scale[TILE];
    uint8_t q[BLOCK / 4][TILE][4];
} WeightBlock;

#ifdef ISA_VNNI
typedef int8_t Quant;
static const int BYTE_OF[4] = {0, 1, 2, 3};
#else
typedef int16_t Quant;
static const int BYTE_OF[4] = {0, 2, 1, 3};  // a mask gives inputs 0 and 1, a shift gives 2 and 3
#endif

typedef struct {
    Quant q[BLOCK];
    float scale;
    int32_t offset;
} InputBlock;

i64 tile_bytes(i64 kind, i64 inputs) {
    return kind == Q8_0 ? inputs / BLOCK * (i64)sizeof(WeightBlock) : inputs * TILE * (kind == F32 ? 4 : 2);
}

INLINE float block_peak(const float *x) {
    vf top = {0};
    UNROLL for (int i = 0; i < BLOCK; i += LANES) top = larger((vf)((vi)load(x + i) & 0x7fffffff), top);
    return lane_max(top);
}

INLINE uint16_t to_f16(float positive) {
    if (positive < 0x1p-14f) return (uint16_t)lrintf(positive * 0x1p24f);
    uint32_t bits;
    memcpy(&bits, &positive, 4);
    return MIN((bits + 0xfff + (bits >> 13 & 1) - (112u << 23)) >> 13, 0x7bff);
}

static void pack_q8_0(WeightBlock *block, int lane, const float *w) {
    float scale = block_peak(w) / 127, inverse = scale > 1e-30f ? 1 / scale : 0;
    int32_t q[BLOCK];
    for (int i = 0; i < BLOCK; i += LANES) {  // halves round away from zero, as in ggml
        vf scaled = load(w + i) * inverse;
        vf half = pick(scaled < 0, splat(-0x1.fffffep-2f), splat(0x1.fffffep-2f));
        save((float *)q + i, (vf)__builtin_convertvector(scaled + half, vi));
    }
    block->scale[lane] = to_f16(scale);
    UNROLL for (int i = 0; i < BLOCK / 4; i++)
        UNROLL for (int j = 0; j < 4; j++) block->q[i][lane][BYTE_OF[j]] = q[4 * i + j] + 128;
}

static void pack_tile(const void *context, i64 index) {
    const Op *op = context;
    const View *packed = &op->view[0], *source = &op->view[1];
    i64 kind = op->arg[0], group = index / packed->heads, tile = index % packed->heads;
    char *out = (char *)floats(packed, group, tile);
    memset(out, 0, packed->dim);
    for (int lane = 0; lane < MIN(TILE, source->heads - tile * TILE); lane++) {
        const float *w = floats(source, group, tile * TILE + lane);
        if (kind == Q8_0)
            for (i64 b = 0; b < source->dim / BLOCK; b++) pack_q8_0((WeightBlock *)out + b, lane, w + b * BLOCK);
        else if (kind == F32)
            for (i64 i = 0; i < source->dim; i++) ((float *)out)[i * TILE + lane] = w[i];
        else
            for (i64 i = 0; i < source->dim; i++) memcpy(out + 2 * (i * TILE + lane), (char *)&w[i] + 2, 2);
    }
}

// packed [groups, tiles, tile bytes] <- source [groups, outputs, inputs]; args: kind
void op_pack(const Op *op) { parallel(pack_tile, op, op->view[0].rows * op->view[0].heads); }

// One input row on its way through one matrix.
typedef struct {
    const void *input;
    const float *add;
    float *out;
} Row;

// The rows that share a matrix.
typedef struct {
    const char *matrix;
    Row *rows;
    i64 count;
} Group;

typedef struct {
    const View *x;
    InputBlock *blocks;
    Group *groups;
    i64 kind, outputs, tiles, tile_bytes, tiles_per_task, tasks_per_group;
} Product;

static void quantize_row(const void *context, i64 index) {
    const Product *p = context;
    const float *x = floats(p->x, index / p->x->heads, index % p->x->heads);
    InputBlock *block = p->blocks + index * (p->x->dim / BLOCK);
    for (i64 b = 0; b < p->x->dim / BLOCK; b++, block++, x += BLOCK) {
        float scale = block_peak(x) / 127, inverse = scale > 1e-30f ? 1 / scale : 0;
        int32_t q[BLOCK];
        vf sum = {0};
        UNROLL for (int i = 0; i < BLOCK; i += LANES) {
            vf whole = nearest(load(x + i) * inverse);
            sum += whole;
            save((float *)q + i, (vf)__builtin_convertvector(whole, vi));
        }
        for (int i = 0; i < BLOCK; i++) block->q[i] = q[i];
        block->scale = scale;
        block->offset = -128 * lane_sum(sum);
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

INLINE void pass_q8_0(int n, vf total[][VECTORS], const char *tile, const Row *rows, i64 inputs, Ahead ahead) {
    for (i64 b = 0; b < inputs / BLOCK; b++) {
        const WeightBlock *w = (const WeightBlock *)tile + b;
        const InputBlock *x[PASS_ROWS];
        vi sum[PASS_ROWS][VECTORS];
        prefetch(&ahead);
        UNROLL for (int r = 0; r < n; r++) {
            x[r] = (const InputBlock *)rows[r].input + b;
            UNROLL for (int v = 0; v < VECTORS; v++) sum[r][v] = splat_bits(&x[r]->offset);
        }
        UNROLL for (int i = 0; i < BLOCK / 4; i++) {
#ifdef ISA_VNNI
            UNROLL for (int r = 0; r < n; r++)
                UNROLL for (int v = 0; v < VECTORS; v++)
                    sum[r][v] = dot4(sum[r][v], (vi)load(w->q[i][v * LANES]), splat_bits(x[r]->q + 4 * i));
#else
            typedef uint16_t pairs __attribute__((vector_size(4 * LANES)));
            UNROLL for (int half = 0; half < 2; half++) {
                vi wide[VECTORS];
                UNROLL for (int v = 0; v < VECTORS; v++) {
                    pairs bytes = (pairs)load(w->q[i][v * LANES]);
                    wide[v] = (vi)(half ? bytes >> 8 : bytes & 0xff);
                }
                UNROLL for (int r = 0; r < n; r++)
                    UNROLL for (int v = 0; v < VECTORS; v++) {
                        sum[r][v] += dot2(wide[v], splat_bits(x[r]->q + 4 * i + 2 * half));
                        IN_REGISTER(sum[r][v]);
                    }
            }
#endif
        }
        UNROLL for (int v = 0; v < VECTORS; v++) {
            vf scale = load_f16(w->scale + v * LANES);
            UNROLL for (int r = 0; r < n; r++)
                total[r][v] = mul_add(__builtin_convertvector(sum[r][v], vf), scale * x[r]->scale, total[r][v]);
        }
    }
}

INLINE void pass_float(int n, int kind, vf total[][VECTORS], const char *tile, const Row *rows, i64 inputs,
                       Ahead ahead) {
    for (i64 i = 0; i < inputs; i++) {
        if (i % BLOCK == 0) prefetch(&ahead);
        UNROLL for (int v = 0; v < VECTORS; v++) {
            i64 at = i * TILE + v * LANES;
            vf w = kind == F32 ? load(tile + 4 * at) : load_bf16(tile + 2 * at);
            UNROLL for (int r = 0; r < n; r++)
                total[r][v] = mul_add(w, splat(((const float *)rows[r].input)[i]), total[r][v]);
        }
    }
}

INLINE void pass(int n, const Product *p, const char *tile, i64 first, const Row *rows, Ahead ahead) {
    vf total[PASS_ROWS][VECTORS] = {0};
    if (p->kind == Q8_0) pass_q8_0(n, total, tile, rows, p->x->dim, ahead);
    else if (p->kind == BF16) pass_float(n, BF16, total, tile, rows, p->x->dim, ahead);
    else pass_float(n, F32, total, tile, rows, p->x->dim, ahead);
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
    i64 share = p->tile_bytes / passes, step = CEIL_DIV(share, CEIL_DIV(p->x->dim, BLOCK));
    i64 distance = passes > 1 ? p->tile_bytes : 4096, even = CEIL_DIV(group->count, passes);
    for (i64 t = first; t < MIN(first + p->tiles_per_task, p->tiles); t++) {
        const char *tile = group->matrix + t * p->tile_bytes;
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

// out[row, h] = packed[ids[row, h]] . x[row, h] + add[row, h]. Without `ids`, head h uses matrix h. An `x` with one
// head serves every h. args: kind
void op_linear(const Op *op) {
    const View *out = &op->view[0], *x = &op->view[1], *packed = &op->view[2], *ids = &op->view[3], *add = &op->view[4];
    Product p = {.x = x, .kind = op->arg[0], .outputs = out->dim, .tiles = packed->heads, .tile_bytes = packed->dim};
    i64 inputs = x->rows * x->heads, blocks = x->dim / BLOCK, used = 0;
    if (p.kind == Q8_0) {
        p.blocks = scratch(inputs * blocks * sizeof(InputBlock));
        spread(quantize_row, &p, inputs, inputs * x->dim);
    }

    Group *groups = p.groups = scratch(packed->rows * sizeof(Group));
    Row *next = scratch(out->rows * out->heads * sizeof(Row));
    memset(groups, 0, packed->rows * sizeof(Group));
    for (i64 row = 0; row < out->rows; row++)
        for (i64 h = 0; h < out->heads; h++) groups[ids->data ? ints(ids, row)[h] : h].count++;
    for (i64 g = 0; g < packed->rows; g++) {
        i64 count = groups[g].count;
        groups[g] = (Group){(char *)floats(packed, g, 0), next, 0};
        next += count;
    }
    for (i64 row = 0; row < out->rows; row++)
        for (i64 h = 0; h < out->heads; h++) {
            Group *group = &groups[ids->data ? ints(ids, row)[h] : h];
            i64 head = x->heads > 1 ? h : 0;
            const void *input = floats(x, row, head);
            if (p.kind == Q8_0) input = p.blocks + (row * x->heads + head) * blocks;
            group->rows[group->count++] = (Row){input, add->data ? floats(add, row, h) : NULL, floats(out, row, h)};
        }
    for (i64 g = 0; g < packed->rows; g++)
        if (groups[g].count) groups[used++] = groups[g];

    p.tiles_per_task = MAX(1, TASK_BYTES / p.tile_bytes);
    p.tasks_per_group = CEIL_DIV(p.tiles, p.tiles_per_task);
    parallel(multiply_tiles, &p, used * p.tasks_per_group);
}
