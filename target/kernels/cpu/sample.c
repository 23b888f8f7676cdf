// Filters and keyed sampling. target/step/sampling.py describes the noise.
#include "simd.h"

enum { TEMPERATURE, TOP_K, TOP_P };  // the columns of `filters`
enum { STRETCH = 64, FEW = 1024 };   // weights that are passed over together, and that are quick to bisect

static i64 argmax(const float *x, i64 n) {
    float top = -INFINITY;
    i64 best = 0;
    for (i64 i = 0; i < n; i += 256) {
        float here = largest(x + i, MIN(256, n - i));
        if (here > top) top = here, best = i;
    }
    for (i64 i = best; i < n; i++)
        if (x[i] == top) return i;
    return 0;
}

// The number, or with `by_weight` the sum, of the weights that reach `floor`.
INLINE float measure(const float *w, i64 n, float floor, int by_weight) {
    vf sum = {0};
    for (i64 i = 0; i < n; i += LANES) {
        vf weight = load_some(w + i, n - i, -1);
        sum += pick(weight >= floor, by_weight ? weight : splat(1), splat(0));
    }
    return lane_sum(sum);
}

// The highest floor at which the weights' measure reaches `goal`. It bisects on the floor's bits.
INLINE float bisect(const float *w, i64 n, float goal, int by_weight) {
    union { uint32_t bits; float value; } floor = {0}, trial;
    for (uint32_t bit = 1u << 29; bit; bit >>= 1) {
        trial.bits = floor.bits | bit;
        if (trial.value <= 1 && measure(w, n, trial.value, by_weight) >= goal) floor = trial;
    }
    return floor.value;
}

// The k-th largest weight, or 0 with no top-k. It is at least the k-th largest of the runs' tops, and few weights are.
static float top_k_floor(const float *w, i64 n, float k) {
    if (!(k > 0 && k < n)) return 0;
    float few[FEW];
    i64 run = CEIL_DIV(n, FEW * STRETCH) * STRETCH, count = 0;
    for (i64 i = 0; i < n; i += run) few[count++] = largest(w + i, MIN(run, n - i));
    float least = bisect(few, count, k, 0);
    if (measure(w, n, least, 0) > FEW) return bisect(w, n, k, 0);
    count = 0;
    for (i64 first = 0; first < n; first += STRETCH)
        if (largest(w + first, MIN(STRETCH, n - first)) >= least)
            for (i64 i = first; i < MIN(first + STRETCH, n); i++)
                if (w[i] >= least) few[count++] = w[i];
    return bisect(few, count, k, 0);
}

// Probabilities at a temperature, scaled so that the largest is 1.
static void weigh(float *w, const float *logits, i64 n, float top, float temperature) {
    for (i64 i = 0; i < n; i += LANES) save_some(w + i, exponential((load_some(logits + i, n - i, 0) - top) / temperature), n - i);
}

#define GOLDEN 0x9e3779b97f4a7c15

INLINE uint64_t scrambled(uint64_t z) {
    z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9;
    z = (z ^ z >> 27) * 0x94d049bb133111eb;
    return z ^ z >> 31;
}

INLINE double in_unit(uint64_t bits) { return ((i64)(bits >> 12) + 0.5) * 0x1p-52; }
INLINE double uniform(uint64_t key, uint64_t token) { return in_unit(scrambled(key + (token + 1) * GOLDEN)); }

// The largest uniform number of some columns. Compilers make vectors of these loops.
INLINE double luckiest(uint64_t key, const i64 *ids, i64 first, i64 stop) {
    uint64_t best = 0, z = key + first * GOLDEN, bits;
    if (ids) for (i64 i = first; i < stop; i++) bits = scrambled(key + (ids[i] + (uint64_t)1) * GOLDEN), best = MAX(bits, best);
    else for (i64 i = first; i < stop; i++) bits = scrambled(z += GOLDEN), best = MAX(bits, best);
    return in_unit(best);
}

// The Gumbel maximum among the weights that reach `floor`, which is the largest w / -log(u). As -log(u) >= 1 - u, few
// tokens need the logarithm, and most runs lose even with their largest w and their largest u. `top` has the weight 1.
static i64 race(const float *w, i64 n, float floor, uint64_t key, const i64 *ids, i64 top) {
    double record = 0.5 / -log(uniform(key, ids ? ids[top] : top));
    i64 best = top;
    for (i64 first = 0; first < n; first += STRETCH) {
        i64 stop = MIN(first + STRETCH, n);
        float most = largest(w + first, stop - first);
        if (!(most > 0 && most >= floor && most > record * (1 - luckiest(key, ids, first, stop)))) continue;
        for (i64 i = first; i < stop; i++) {
            if (!(w[i] >= floor)) continue;
            double u = uniform(key, ids ? ids[i] : i);
            if (w[i] > record * (1 - u) && w[i] / -log(u) > record) record = w[i] / -log(u), best = i;
        }
    }
    return best;
}

typedef struct {
    const View *view;
    float *weights;
} Sampler;

static void sample_row(const void *context, i64 row) {
    const Sampler *s = context;
    const View *v = s->view;
    const float *logits = floats(v + 1, row, 0), *filters = floats(v + 2, row, 0);
    const i64 *ids = ints(v + 4, 0);
    i64 n = v[1].dim, top = argmax(logits, n), best = top;
    if (filters[TEMPERATURE] > 0) {
        float *w = s->weights + row * n;
        weigh(w, logits, n, logits[top], filters[TEMPERATURE]);
        float floor = top_k_floor(w, n, filters[TOP_K]);
        best = race(w, n, floor, *ints(v + 3, row), ids, top);
        // Top-p needs no cutoff: a winner with the nucleus's mass above it rules out all that weigh no more.
        if (filters[TOP_P] < 1 && best != top) {
            float nucleus = filters[TOP_P] * measure(w, n, floor, 1);
            while (best != top && w[best] < 1 && measure(w, n, floor = nextafterf(w[best], 1), 1) >= nucleus)
                best = race(w, n, floor, *ints(v + 3, row), ids, top);
        }
    }
    *ints(v, row) = ids ? ids[best] : best;
}

// tokens <- logits, filters, keys, ids
void op_sample(const Op *op) {
    const View *logits = &op->view[1];
    Sampler s = {op->view, scratch(logits->rows * logits->dim * sizeof(float))};
    parallel(sample_row, &s, logits->rows);
}

static void finite_row(const void *context, i64 row) {
    const View *v = context;
    *ints(v, row) = all_finite(floats(v + 1, row, 0), v[1].dim) ? *ints(v + 2, row) : -1;
}

// tokens <- logits, sampled
void op_finite(const Op *op) { parallel(finite_row, op->view, op->view[0].rows); }

enum { NUMBER, LEVEL, BIAS, FACTOR, OFFSET, GAP };  // the rows of a table of penalties

INLINE i64 occurrences(const float *numbers, i64 count, float number) {
    int found = 0;
    for (i64 i = 0; i < count; i++) found += numbers[i] == number;
    return found;
}

INLINE void lower(float *logit, float bias, i64 level, const View *tables, i64 line) {
    float value = *logit + bias, factor = floats(tables, line, FACTOR)[level];
    *logit = (value > 0 ? value / factor : value * factor) - floats(tables, line, OFFSET)[level];
}

static void penalise_row(const void *context, i64 row) {
    const View *v = context, *tables = v + 1;
    i64 line = row / (v->rows / tables->rows), depth = 0;
    const float *numbers = floats(tables, line, NUMBER), *path = floats(v + 2, row, 0);
    float *logits = floats(v, row, 0);
    while (depth < v[2].dim && path[depth]) depth++;
    for (i64 i = 0; i < tables->dim; i++) {
        if (!numbers[i] || numbers[i] > v->dim) continue;
        i64 level = floats(tables, line, LEVEL)[i], times = occurrences(path, depth, numbers[i]);
        lower(logits + (i64)numbers[i] - 1, floats(tables, line, BIAS)[i], times ? MAX(level, 1) + times : level, tables, line);
    }
    for (i64 i = 0; i < depth; i++)
        if (path[i] <= v->dim && !occurrences(path, i, path[i]) && !occurrences(numbers, tables->dim, path[i]))
            lower(logits + (i64)path[i] - 1, 0, 1 + occurrences(path, depth, path[i]), tables, line);
    float gap = *floats(tables, line, GAP);
    if (gap == -INFINITY) return;
    float least = largest(logits, v->dim) + gap;
    for (i64 i = 0; i < v->dim; i += LANES) {
        vf some = load_some(logits + i, v->dim - i, 0);
        save_some(logits + i, pick(some < least, splat(-INFINITY), some), v->dim - i);
    }
}

// logits <- tables, paths
void op_penalise(const Op *op) { spread(penalise_row, op->view, op->view->rows, (op->view->rows - 1) * op->view[1].dim); }

static void mask_row(const void *context, i64 row) {
    const View *v = context;
    const uint32_t *words = (const uint32_t *)floats(v + 1, row, 0);
    float *logits = floats(v, row, 0);
    vu places;
    UNROLL for (int lane = 0; lane < LANES; lane++) places[lane] = 1u << lane;
    for (i64 i = 0, n = v->dim; i < n; i += LANES) {
        vi barred = (words[i >> 5] >> (i & 31) & places) == 0;
        save_some(logits + i, pick(barred, splat(-INFINITY), load_some(logits + i, n - i, 0)), n - i);
    }
}

// logits <- bits
void op_mask(const Op *op) { parallel(mask_row, op->view, op->view[0].rows); }

static void distribution_row(const void *context, i64 row) {
    const View *v = context;
    float *out = floats(v, row, 0), *logits = floats(v + 1, row, 0), *filters = floats(v + 2, row, 0);
    if (filters[TEMPERATURE] > 0) {
        weigh(out, logits, v->dim, largest(logits, v->dim), filters[TEMPERATURE]);
        float floor = top_k_floor(out, v->dim, filters[TOP_K]);
        if (filters[TOP_P] < 1) {
            float cutoff = bisect(out, v->dim, filters[TOP_P] * measure(out, v->dim, floor, 1), 1);
            floor = MAX(cutoff, floor);
        }
        float total = measure(out, v->dim, floor, 1);
        for (i64 i = 0; i < v->dim; i++) out[i] = (out[i] < floor ? 0 : out[i]) / total;
    } else {
        memset(out, 0, v->dim * sizeof(float));
        out[argmax(logits, v->dim)] = 1;
    }
}

// out <- logits, filters
void op_distribution(const Op *op) { parallel(distribution_row, op->view, op->view[0].rows); }

static void residual_row(const void *context, i64 row) {
    const View *v = ((const Op *)context)->view;
    float *out = floats(v, row, 0), *p = floats(v + 1, row, 0), *q = v[2].data ? floats(v + 2, row, 0) : NULL;
    i64 n = v->dim, draft = *ints(v + 3, row);
    if (*floats(v + 4, row, 0) * (q ? q[draft] : 1) < p[draft]) {
        for (i64 i = 0; i < n; i++) out[i] = i == draft ? 0 : -INFINITY;
        return;
    }
    for (i64 i = 0; i < n; i++) out[i] = MAX(p[i] - (q ? q[i] : i == draft), 0);
    const float *weights = measure(out, n, 0, 1) > ((const Op *)context)->arg[0] ? out : p;
    for (i64 i = 0; i < n; i++) out[i] = weights[i] > 0 ? logf(weights[i]) : -INFINITY;
}

// out <- p, q, draft, coins; args: the least excess that counts
void op_residual(const Op *op) { parallel(residual_row, op, op->view[0].rows); }
