// Hyper-connections, and the cache of compressed attention. reference/deepseek.py defines what each computes.
#include "keys.h"
#include "rows.c"

// Divides each row or column of an n x n matrix by its sum. `along` is the step within one, and `between` to the next.
static void balance(float *matrix, i64 n, i64 along, i64 between, float eps) {
    for (i64 i = 0; i < n; i++) {
        float *line = matrix + i * between, sum = 0;
        for (i64 j = 0; j < n; j++) sum += line[j * along];
        for (i64 j = 0; j < n; j++) line[j * along] /= sum + eps;
    }
}

// out <- mixes, gains, base, the streams end to end; args: their count, rounds, epsilon, the norm's epsilon
EACH_ROW(sinkhorn) {
    i64 n = arg[0];
    float *out = floats(v, row, 0), *matrix = out + 2 * n, eps = arg[2], scale = norm_scale(floats(v + 4, row, 0), v[4].dim, arg[3]);
    for (i64 i = 0; i < v->dim; i++) {
        float x = floats(v + 1, row, 0)[i] * scale * floats(v + 2, 0, 0)[MIN(i / n, 2)] + floats(v + 3, 0, 0)[i];
        out[i] = i < n ? 1 / (1 + expf(-x)) + eps : i < 2 * n ? 2 / (1 + expf(-x)) : x;
    }
    if (v->dim == n) return;
    for (float *line = matrix; line < matrix + n * n; line += n) {
        float top = largest(line, n), sum = 0;
        for (i64 j = 0; j < n; j++) sum += line[j] = expf(line[j] - top);
        for (i64 j = 0; j < n; j++) line[j] = line[j] / sum + eps;
    }
    for (i64 round = 0; round < arg[1]; round++) {
        if (round) balance(matrix, n, 1, n, eps);
        balance(matrix, n, n, 1, eps);
    }
}

// out <- streams, weights, y, post
EACH_ROW(combine) {
    for (i64 j = 0; j < v->heads; j++) {
        float *out = memset(floats(v, row, j), 0, v->dim * sizeof(float));
        if (v[3].data) accumulate(out, v[4].data ? floats(v + 4, row, 0)[j] : 1, floats(v + 3, row, 0), v->dim);
        for (i64 i = 0; i < v[1].heads; i++) accumulate(out, floats(v + 2, row, i)[j], floats(v + 1, row, i), v->dim);
    }
}

// out <- slots, recent; args: page size
EACH_ROW(remap) { *ints(v, row) = slot_of(ints(v + 2, 0), arg[0], *ints(v + 1, row)); }

// One row's way to the pooled rows. `pooling` is the `Pooling` among an operation's arguments.
typedef struct {
    const i64 *pages;
    i64 page_size, ratio, scratch, first;
    Branch branch;
} Pooled;

INLINE void find_pooled(Pooled *p, const View *pages, const View *ranges, i64 row, i64 page_size, const double *pooling) {
    i64 line = ints(ranges, row)[REQUEST];
    p->pages = ints(pages, line), p->page_size = page_size;
    p->ratio = pooling[0], p->scratch = (i64)pooling[1] + line * SCRATCH_ROWS, p->first = pooling[2];
    read_branch(&p->branch, ranges, row);
}

INLINE i64 scratch_row(const Pooled *p, i64 position) { return p->scratch + place_of(&p->branch, position) % SCRATCH_ROWS; }

INLINE i64 pooled_row(const Pooled *p, i64 number) {
    i64 end = (number + 1) * p->ratio - 1;
    return end < p->branch.fork ? p->first + slot_of(p->pages, p->page_size, number * p->ratio) / p->ratio : scratch_row(p, end);
}

INLINE i64 window_row(const Pooled *p, const View *recent, i64 position) {
    return slot_of(ints(recent, 0), p->page_size, slot_of(p->pages, p->page_size, place_of(&p->branch, position)));
}

// out, places <- states, bias, pages, ranges, recent; args: page size, and `Pooling`
EACH_ROW(compress) {
    i64 stop = ints(v + 5, row)[STOP], ratio = v[3].rows, width = v[3].dim, dim = v->dim, *place = ints(v + 1, row);
    float *out = memset(floats(v, row, 0), 0, dim * sizeof(float));
    Pooled pooled;
    find_pooled(&pooled, v + 4, v + 5, row, arg[0], arg + 1);
    place[0] = scratch_row(&pooled, stop - 1), place[1] = 0;
    if (stop % ratio) return;
    i64 first = MAX(stop - ratio * width / dim, 0), count = stop - first;
    const float *values[count], *biases[count];
    for (i64 t = 0; t < count; t++) {
        i64 half = first + t < stop - ratio ? 0 : width - dim;
        values[t] = floats(v + 2, window_row(&pooled, v + 6, first + t), 0) + half;
        biases[t] = floats(v + 3, t % ratio, 0) + half;
    }
    for (i64 i = 0; i < dim; i += LANES) {
        vf gates[count], top = splat(-INFINITY), total = {0}, sum = {0};
        for (i64 t = 0; t < count; t++) {
            gates[t] = load_some(values[t] + width + i, dim - i, 0) + load_some(biases[t] + i, dim - i, 0);
            top = larger(gates[t], top);
        }
        for (i64 t = 0; t < count; t++) {
            vf weight = exponential(gates[t] - top) - (gates[t] - gates[t]);  // which keeps a NaN
            total += weight, sum = mul_add(weight, load_some(values[t] + i, dim - i, 0), sum);
        }
        save_some(out + i, sum / total, dim - i);
    }
    place[0] = pooled_row(&pooled, stop / ratio - 1), place[1] = stop - ratio;
}

// lists, their ranges <- pages, ranges, recent, selection; args: page size, window, and `Pooling`
EACH_ROW(visible) {
    const i64 *selected = v[5].data ? ints(v + 5, row) : NULL;
    Pooled pooled;
    find_pooled(&pooled, v + 2, v + 3, row, arg[0], arg + 2);
    i64 *list = ints(v, row), stop = ints(v + 3, row)[STOP], window = arg[1], ratio = arg[2], count = 0;
    for (i64 at = MAX(stop - window, 0); at < stop; at++) list[count++] = window_row(&pooled, v + 4, at);
    for (i64 b = 0; ratio && b < MIN(stop / ratio, v->dim - window); b++) {
        list[count++] = pooled_row(&pooled, selected ? MAX(selected[b], 0) : b);
        if (selected && *selected < 0) *list = -1;
    }
    ints(v + 1, row)[REQUEST] = ints(v + 1, row)[START] = 0, ints(v + 1, row)[STOP] = count;
    while (count < v->dim) list[count++] = -1;
}
