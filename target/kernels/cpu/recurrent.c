// Recurrent layers. reference/recurrent.py defines what each operation computes.
//
// A task takes some channels, or one head, of one text through all its rows. Every token goes through the same code, so
// its bits do not depend on the rows around it.
#include "keys.h"

#define CHANNELS 1024  // in a task of the convolution

// One text's rows, and the position of the first.
typedef struct {
    i64 first, stop, source, target, start;
} Run;

INLINE Run run_of(const View *table, const View *ranges, i64 line) {
    const i64 *own = ints(table, line);
    Run run = {own[0], MIN(own[1], ranges->rows), own[2], own[3], 0};
    if (run.first < run.stop) run.start = ints(ranges, run.first)[STOP] - 1;
    return run;
}

// The lines in use come first.
INLINE i64 lines_in(const View *table) {
    i64 lines = table->rows;
    while (lines && ints(table, lines - 1)[0] >= ints(table, lines - 1)[1]) lines--;
    return lines;
}

INLINE i64 row_at(const Run *run, const Branch *branch, i64 position) {
    return run->first + place_of(branch, position) - run->start;
}

static void convolve_channels(const void *context, i64 index) {
    static const float zeros[CHANNELS];
    const View *v = ((const Op *)context)->view, *history = v + 3;
    i64 parts = CEIL_DIV(v->dim, CHANNELS), at = index % parts * CHANNELS, n = MIN(CHANNELS, v->dim - at), taps = v[2].rows;
    Run run = run_of(v + 4, v + 5, index / parts);
    const float *inputs[taps];
    for (i64 row = run.first; row < run.stop; row++) {
        Branch branch;
        read_branch(&branch, v + 5, row);
        for (i64 t = 0, position = ints(v + 5, row)[STOP] - taps; t < taps; t++, position++)
            inputs[t] = position >= run.start ? floats(v + 1, row_at(&run, &branch, position), 0) + at
                        : run.start ? floats(history, run.source, position - run.start + taps - 1) + at : zeros;
        for (i64 i = 0; i < n; i += LANES) {
            vf sum = {0};
            for (i64 t = 0; t < taps; t++)
                sum = mul_add(load_some(inputs[t] + i, n - i, 0), load_some(floats(v + 2, t, 0) + at + i, n - i, 0), sum);
            save_some(floats(v, row, 0) + at + i, sum * sigmoid(sum), n - i);
        }
    }
    for (i64 t = 1; run.first < run.stop && run.target >= 0 && t < taps; t++)
        memcpy(floats(history, run.target, t - 1) + at, inputs[t], n * sizeof(float));
}

// out <- x, weight, history, runs, ranges
void op_short_convolution(const Op *op) {
    const View *v = op->view;
    spread(convolve_channels, op, lines_in(v + 4) * CEIL_DIV(v->dim, CHANNELS), v->rows * v->dim);
}

enum { ANSWERS, MIXED, GATES, DECAY, STATES, TABLE, RANGES };  // the views of the delta rule
enum { KEY_HEADS, KEY_DIM, REPEAT, FIRST_HEAD, FLOOR };        // its arguments

INLINE float inverse_length(const float *x, i64 n) {
    float squares = dot(x, x, n);
    return isinf(squares) ? NAN : 1 / sqrtf(squares + 1e-6f);
}

// Writes the decay of each key channel, or the one of them all.
static void find_decays(float *decays, const Op *op, i64 row, i64 head) {
    const View *v = op->view;
    i64 n = v[DECAY].dim;
    const float *gates = floats(v + GATES, row, 0) + v->heads + head * n;
    for (i64 i = 0; i < n; i += LANES) {
        vf rates = load_some(floats(v + DECAY, head, 0) + i, n - i, 0);
        vf drive = finite_or_nan(load_some(gates + i, n - i, 0)) + load_some(floats(v + DECAY, head, 1) + i, n - i, 0);
        for (i64 j = 0; !op->arg[FLOOR] && j < MIN(LANES, n - i); j++) drive[j] = drive[j] > 20 ? drive[j] : log1pf(expf(drive[j]));
        save(decays + i, exponential(op->arg[FLOOR] ? (float)op->arg[FLOOR] * sigmoid(rates * drive) : -rates * drive));
    }
}

// The next head's matrix in the slots that a run reads and writes. It is fetched while this head computes.
typedef struct {
    const float *source, *target;
} NextHead;

INLINE void prefetch_head(NextHead next, i64 at) {
    if (next.source) prefetch_bytes((const u8 *)(next.source + at), WIDE / 2 * sizeof(float));
    if (next.target) prefetch_outputs((float *)next.target + at, WIDE / 2);
}

// Takes WIDE columns of a head's matrix, from `at` on, past one token, and gives their answer to its query.
static void absorb_token(vf (*restrict state)[4], vf answer[4], const Op *op, i64 row, i64 head, i64 at, NextHead next) {
    const View *v = op->view;
    i64 keys = op->arg[KEY_HEADS], dim = op->arg[KEY_DIM], own = ((i64)op->arg[FIRST_HEAD] + head) / (i64)op->arg[REPEAT] % keys;
    const float *x = floats(v + MIXED, row, 0), *q = x + own * dim, *k = q + keys * dim, *value = x + 2 * keys * dim + head * v->dim + at;
    float decays[dim + LANES], key_scale = inverse_length(k, dim), query_scale = inverse_length(q, dim) / sqrtf(dim);
    find_decays(decays, op, row, head);
    if (row + 1 < v->rows) {  // a row's inputs lie too far from the last one's for the hardware to foresee
        i64 apart = v[MIXED].row_stride, gates = v->heads + head * v[DECAY].dim;
        prefetch_bytes((const u8 *)q + apart, dim * sizeof(float)), prefetch_bytes((const u8 *)k + apart, dim * sizeof(float));
        prefetch_bytes((const u8 *)value + apart, WIDE * sizeof(float));
        prefetch_bytes((const u8 *)(floats(v + GATES, row + 1, 0) + gates), v[DECAY].dim * sizeof(float));
    }
    i64 step = v[DECAY].dim > 1, width = v->dim;
    vf held[4] = {0}, change[4], sums[4] = {0}, strength = sigmoid(finite_or_nan(splat(floats(v + GATES, row, 0)[head])));
    for (i64 i = 0; i < dim; i++) {
        vf key = splat(k[i] * decays[i * step]);
        prefetch_head(next, at * dim + i * WIDE / 2);
        EACH_OF_FOUR held[j] = mul_add(key, state[i][j], held[j]);
    }
    EACH_OF_FOUR change[j] = (load_some(value + j * LANES, width - at - j * LANES, 0) - held[j] * key_scale) * strength * key_scale;
    for (i64 i = 0; i < dim; i++) {
        vf key = splat(k[i]), query = splat(q[i]), decay = splat(decays[i * step]);
        prefetch_head(next, at * dim + (dim + i) * WIDE / 2);
        EACH_OF_FOUR sums[j] = mul_add(query, state[i][j] = mul_add(key, change[j], state[i][j] * decay), sums[j]);
    }
    EACH_OF_FOUR answer[j] = sums[j] * query_scale;
}

static void advance_head(const void *context, i64 index) {
    const Op *op = context;
    const View *v = op->view;
    i64 head = index % v->heads, dim = op->arg[KEY_DIM], width = v->dim;
    Run run = run_of(v + TABLE, v + RANGES, index / v->heads);
    vf state[dim][4], answer[4];
    for (i64 at = 0; at < width && run.first < run.stop; at += WIDE) {
        const float *before = floats(v + STATES, run.source, head) + at;
        i64 after = MIN(head + 1, v->heads - 1), moves = run.target >= 0 && run.target != run.source;
        NextHead next = {floats(v + STATES, run.source, after), moves ? floats(v + STATES, run.target, after) : NULL};
        for (i64 row = run.first, last = -1; row < run.stop; row++) {  // `last` is the place that `state` has reached
            Branch branch;
            read_branch(&branch, v + RANGES, row);
            i64 stop = ints(v + RANGES, row)[STOP], place = place_of(&branch, stop - 1);
            i64 position = place == last ? stop : place_of(&branch, stop - 2) == last ? stop - 1 : run.start;
            for (i64 i = 0; position == run.start && i < dim; i++)
                EACH_OF_FOUR state[i][j] = run.start ? load_some(before + i * width + j * LANES, width - at - j * LANES, 0) : (vf){0};
            for (; position < stop; position++, next = (NextHead){0})
                absorb_token(state, answer, op, row_at(&run, &branch, position), head, at, next);
            EACH_OF_FOUR save_some(floats(v, row, head) + at + j * LANES, answer[j], width - at - j * LANES);
            last = place;
        }
        for (i64 i = 0; run.target >= 0 && i < dim; i++)
            EACH_OF_FOUR save_some(floats(v + STATES, run.target, head) + i * width + at + j * LANES, state[i][j], width - at - j * LANES);
    }
}

// out <- x, gates, decay, states, runs, ranges; args: the rest of `DeltaRule`
void op_delta_rule(const Op *op) {
    i64 heads = lines_in(op->view + TABLE) * op->view->heads;
    spread(advance_head, op, heads, heads * op->view[STATES].dim);
}
