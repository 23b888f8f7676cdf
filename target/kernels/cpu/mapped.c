// Products with a matrix that is read in place from its file, row after row.
//
// An output is summed along its row in fixed lanes, and the lanes are added once at the end. One input row or many,
// the arithmetic is the same: many rows only share the unpacking.
#include "product.h"

#define OUTPUTS 4  // outputs that are unpacked side by side, to share the inputs' time in the first-level cache
#define RUNS 4     // runs of each output that are unpacked at a time
#define SWEEP 48   // input rows that share one unpacking

// A run of inputs in 8 bits, with one scale for all or one for each block, as ggml has it for that weight type.
typedef struct {
    bytes q[8];
    shorts sums;  // the sum of each 16 inputs, laid out as `Unpacked.mins`
    vf8 scale_of, sum_of;
} InputRun;

static void round_runs(const void *context, i64 index) {
    const Product *p = context;
    const float *x = floats(p->x, index / p->x->heads, index % p->x->heads);
    InputRun *runs = memset(p->rounded + index * p->rounded_bytes, 0, p->rounded_bytes);
    float scale = 0;
    for (i64 at = 0; at < p->inputs; at += BLOCK) {
        InputRun *run = runs + at / RUN;
        int32_t q[BLOCK], j = at % RUN / BLOCK;
        if (at % p->rounding == 0) scale = peak(x + at, p->rounding) / 127;
        for (int half = 0; half < 2; half++)
            run->sums[8 * half + j] = round_values(q + 16 * half, x + at + 16 * half, 16, inverse_of(scale));
        for (int i = 0; i < BLOCK; i++) ((int8_t *)&run->q[j])[i] = q[i];
        run->scale_of[j] = scale;
        run->sum_of[j] = scale * (run->sums[j] + run->sums[8 + j]);
    }
}

// The product of a run of weights with that run of one input, as it is summed block by block.
typedef struct {
    words whole;
    vf8 part, other;  // they take turns, so that no sum waits for the one before
} Dot;

INLINE void begin_dot(int family, Dot *dot, const Unpacked *w, const InputRun *x, vf8 *scales) {
    dot->whole = (words){0};
    if (!has_float_scales(family)) return;
    dot->part = family == SMALL ? w->base_of * x->sum_of : (vf8){0}, dot->other = (vf8){0};
    scales[0] = w->scale_of * x->scale_of;
    IN_MEMORY(scales[0]);
    if (family != HALVED) return;
    scales[1] = w->base_of * x->scale_of;
    IN_MEMORY(scales[1]);
}

// Sums of four products of block j, each times its scale, which fills both halves of its word.
INLINE words scaled_quads(int family, const Unpacked *w, const InputRun *x, int j, shorts scales) {
#ifdef ISA_NEON
    return byte_quads(w->q[j], x->q[j]) * ((words)scales >> 16);
#else
    return short_pairs(byte_pairs(w->q[j], family == UNSIGNED ? x->q[j] : with_sign(x->q[j], w->sign[j])), scales);
#endif
}

INLINE void add_block(int family, Dot *dot, const Unpacked *w, const InputRun *x, const vf8 *scales, int j) {
    if (has_float_scales(family)) {
        vf8 sums = __builtin_convertvector(scaled_quads(family, w, x, j, 1 + (shorts){0}), vf8);
        vf8 scale = splat8(((const float *)scales)[j]);
        if (family == HALVED) scale = join_halves(scale, splat8(((const float *)(scales + 1))[j]));
        vf8 part = mul_add8(sums, scale, dot->part);
        IN_REGISTER(part);
        dot->part = dot->other, dot->other = part;
    } else {
        bytes both_bytes = (bytes)((int16_t)(0x0100 + 0x0202 * j) + (shorts){0});
        words whole = dot->whole + scaled_quads(family, w, x, j, (shorts)lookup((bytes)w->scales, both_bytes));
        IN_REGISTER(whole);
        dot->whole = whole;
    }
}

INLINE vf8 end_dot(int family, const Dot *dot, const Unpacked *w, const InputRun *x, vf8 total) {
    if (has_float_scales(family)) return total + (dot->part + dot->other);
    vf8 run = __builtin_convertvector(dot->whole, vf8) * w->d;
    if (family == UNSIGNED)
        run = mul_add8(__builtin_convertvector(short_pairs(w->mins, x->sums), vf8), splat8(-w->dmin), run);
    return mul_add8(run, x->scale_of, total);
}

INLINE void finish(const Row *row, i64 output, float sum) { row->out[output] = row->add ? sum + row->add[output] : sum; }

INLINE void dot_runs(int family, int n, vf8 *restrict totals, const Unpacked *w, const Row *rows, i64 first, i64 runs) {
    const InputRun *x[4];
    UNROLL for (int r = 0; r < n; r++) x[r] = (const InputRun *)rows[r].input + first;
    for (const Unpacked *stop = w + runs; w < stop; w++) {
        vf8 scales[4][2];
        Dot dot[4];
        UNROLL for (int r = 0; r < n; r++) begin_dot(family, dot + r, w, x[r], scales[r]);
        EACH_BLOCK UNROLL for (int r = 0; r < n; r++) add_block(family, dot + r, w, x[r], scales[r], j);
        UNROLL for (int r = 0; r < n; r++) totals[r] = end_dot(family, dot + r, w, x[r]++, totals[r]);
    }
}

static __attribute__((noinline)) vf8 add_last_run(vf8 total, const Product *p, const Group *group, i64 output) {
    Unpacked w;
    int family = unpack_runs(&w, group->matrix, output, p->inputs / RUN * RUN, p->inputs % RUN, TILE);
    if (family == SMALL) dot_runs(SMALL, 1, &total, &w, group->rows, p->inputs / RUN, 1);
    else dot_runs(HALVED, 1, &total, &w, group->rows, p->inputs / RUN, 1);
    return total;
}

// One input row: the weights go from memory to the product without a stop.
INLINE void stream(int kind, int family, int size, const Product *p, const Group *group, i64 output, i64 stop) {
    const Stored *m = group->matrix;
    const void *book = m->table;
    for (i64 runs = p->inputs / RUN; output < stop; output++) {
        const u8 *data = m->data + output * m->row_bytes;
        const InputRun *x = group->rows->input;
        vf8 total = {0}, scales[2];
        for (const InputRun *end = x + runs; x < end; data += size, x++) {
            Unpacked w;
            prefetch_bytes(data + 4096, size);
            unpack_scales(kind, size, &w, data, RUN);
            Dot dot;
            begin_dot(family, &dot, &w, x, scales);
            EACH_BLOCK {
                unpack_block(kind, size, &w, data, RUN, book, j);
                add_block(family, &dot, &w, x, scales, j);
            }
            total = end_dot(family, &dot, &w, x, total);
        }
        if (has_float_scales(family) && p->inputs % RUN) total = add_last_run(total, p, group, output);
        finish(group->rows, output, sum8(total));
    }
}

static void sweep_blocks(const Product *p, const Stored *m, const Row *rows, i64 count, i64 first) {
    vf8 totals[OUTPUTS][SWEEP];
    Unpacked w[OUTPUTS][RUNS];
    i64 outputs = MIN(OUTPUTS, p->outputs - first);
    for (i64 o = 0; o < outputs; o++) memset(totals[o], 0, count * sizeof(vf8));
    for (i64 at = 0; at < p->inputs; at += RUNS * RUN) {
        i64 width = MIN(RUNS * RUN, p->inputs - at), family = 0;
        for (i64 o = 0; o < outputs; o++) family = unpack_runs(w[o], m, first + o, at, width, OUTPUTS);
        for (i64 r = 0; r < count; r += 4)
            for (i64 o = 0; o < outputs; o++) {
#define DOT(f, n) case 4 * f + n: dot_runs(f, n, totals[o] + r, w[o], rows + r, at / RUN, CEIL_DIV(width, RUN)); break;
#define DOTS(f) DOT(f, 1) DOT(f, 2) DOT(f, 3) DOT(f, 4)
                switch (4 * family + MIN(4, count - r)) { DOTS(SMALL) DOTS(UNSIGNED) DOTS(SIGNED) DOTS(HALVED) }
            }
    }
    for (i64 r = 0; r < count; r++)
        for (i64 o = 0; o < outputs; o++) finish(rows + r, first + o, sum8(totals[o][r]));
}

INLINE void dot_floats(int n, vf totals[][OUTPUTS], float w[][RUN], const Row *rows, i64 first, i64 width) {
    vf total[3][OUTPUTS], x[3];
    UNROLL for (int r = 0; r < n; r++) UNROLL for (int o = 0; o < OUTPUTS; o++) total[r][o] = totals[r][o];
#define STEP(read)                                                                                  \
    UNROLL for (int r = 0; r < n; r++) x[r] = read((const float *)rows[r].input + first + i);       \
    UNROLL for (int o = 0; o < OUTPUTS; o++) {                                                      \
        vf weight = read(w[o] + i);                                                                 \
        IN_REGISTER(weight);                                                                        \
        UNROLL for (int r = 0; r < n; r++) total[r][o] = mul_add(weight, x[r], total[r][o]);        \
    }
#define LOAD_REST(p) load_some(p, width - i, 0)
    i64 i = 0;
    for (; i + LANES <= width; i += LANES) { STEP(load) }
    if (i < width) { STEP(LOAD_REST) }
    UNROLL for (int r = 0; r < n; r++) UNROLL for (int o = 0; o < OUTPUTS; o++) totals[r][o] = total[r][o];
}

// Inputs that are not rounded meet the weights as floats, whatever their type.
static void sweep_floats(const Product *p, const Stored *m, const Row *rows, i64 count, i64 first) {
    vf totals[SWEEP][OUTPUTS];
    _Alignas(64) float w[OUTPUTS][RUN];
    memset(totals, 0, count * sizeof totals[0]);
    for (i64 at = 0; at < p->inputs; at += RUN) {
        i64 width = MIN(RUN, p->inputs - at);
        for (int o = 0; o < OUTPUTS; o++) widen(w[o], m, MIN(first + o, p->outputs - 1), at, width, p->inputs, OUTPUTS);
        for (i64 r = 0; r < count; r += 3) UP_TO_THREE(count - r, dot_floats, totals + r, w, rows + r, at, width);
    }
    for (i64 r = 0; r < count; r++) {
        vf4 sums = lane_sums(totals[r]);
        for (i64 o = 0; o < MIN(OUTPUTS, p->outputs - first); o++) finish(rows + r, first + o, sums[o]);
    }
}

static void multiply_mapped(const void *context, i64 index) {
    const Product *p = context;
    const Group *group = &p->groups[index / p->tasks_per_group];
    i64 first = index % p->tasks_per_group * p->tiles_per_task * TILE;
    i64 stop = MIN(first + p->tiles_per_task * TILE, p->outputs);
#define STREAM(name, number, family, size) case name: return stream(name, family, size, p, group, first, stop);
    if (p->rounding && group->count == 1) switch (p->kind) { BLOCK_KINDS(STREAM) }
    for (i64 r = 0; r < group->count; r += SWEEP)
        for (i64 output = first; output < stop; output += OUTPUTS)
            (p->rounding ? sweep_blocks : sweep_floats)(p, group->matrix, group->rows + r, MIN(SWEEP, group->count - r), output);
}

static void take_stored_row(const void *context, i64 row) {
    const View *v = ((const Op *)context)->view;
    for (i64 at = 0; at < v->dim; at += RUN)
        widen(floats(v, row, 0) + at, (const Stored *)v[1].data, *ints(v + 2, row), at, MIN(RUN, v->dim - at), v->dim, 0);
}

// out <- stored, ids
void op_take_stored(const Op *op) { spread(take_stored_row, op, op->view->rows, op->view->rows * op->view->dim); }
