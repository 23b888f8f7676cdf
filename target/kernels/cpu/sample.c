// Filters and keyed sampling. target/step/sampling.py describes the noise.
#include "simd.h"

enum { TEMPERATURE, TOP_K, TOP_P };  // the columns of `filters`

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

// Keeps the fewest largest weights whose measure reaches `goal`, and their ties. It bisects on the cutoff's bits.
INLINE void keep_top(float *w, i64 n, float goal, int by_weight) {
    union { uint32_t bits; float value; } cutoff = {0}, trial;
    for (uint32_t bit = 1u << 29; bit; bit >>= 1) {
        trial.bits = cutoff.bits | bit;
        if (trial.value <= 1 && measure(w, n, trial.value, by_weight) >= goal) cutoff = trial;
    }
    for (i64 i = 0; i < n; i++) w[i] = w[i] >= cutoff.value ? w[i] : 0;
}

// Probabilities after the filters, scaled so that the largest is 1.
static void filter(float *w, const float *logits, i64 n, const float *filters) {
    float top = largest(logits, n);
    for (i64 i = 0; i < n; i += LANES)
        save_some(w + i, exponential((load_some(logits + i, n - i, 0) - top) / filters[TEMPERATURE]), n - i);
    if (filters[TOP_K] > 0 && filters[TOP_K] < n) keep_top(w, n, filters[TOP_K], 0);
    if (filters[TOP_P] < 1) keep_top(w, n, filters[TOP_P] * measure(w, n, 0, 1), 1);
}

INLINE double uniform(uint64_t key, uint64_t token) {
    uint64_t z = key + (token + 1) * 0x9e3779b97f4a7c15;
    z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9;
    z = (z ^ z >> 27) * 0x94d049bb133111eb;
    return ((i64)((z ^ z >> 31) >> 12) + 0.5) * 0x1p-52;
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
    i64 n = v[1].dim, best = argmax(logits, n);
    if (filters[TEMPERATURE] > 0) {
        // The Gumbel maximum is the largest w / -log(u). As -log(u) >= 1 - u, few tokens need the logarithm.
        float *w = s->weights + row * n;
        filter(w, logits, n, filters);
        double record = 0;
        for (i64 i = 0; i < n; i++) {
            if (w[i] == 0) continue;
            double u = uniform(*ints(v + 3, row), ids ? ids[i] : i);
            if (w[i] > record * (1 - u) && w[i] / -log(u) > record) record = w[i] / -log(u), best = i;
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
        filter(out, logits, v->dim, filters);
        float total = measure(out, v->dim, 0, 1);
        for (i64 i = 0; i < v->dim; i++) out[i] /= total;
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
