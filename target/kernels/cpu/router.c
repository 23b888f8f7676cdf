// Chooses each row's experts, as reference/router.py defines.
#include "rows.c"

enum { SOFTMAX, SIGMOID, SQRT_SOFTPLUS };

// A softmax's scores are left as its logits, which rank alike.
INLINE vf scores_of(vf logits, int score) {
    for (int i = 0; score == SQRT_SOFTPLUS && i < LANES; i++)
        logits[i] = sqrtf(logits[i] > 20 ? logits[i] : log1pf(expf(logits[i])));
    return score == SIGMOID ? sigmoid(logits) : logits;
}

// Returns the first of the largest that is not `other`.
static i64 best_of(const float *x, i64 n, i64 other) {
    i64 best = other == 0;
    for (i64 i = best + 1; i < n; i++)
        if (i != other && x[i] > x[best]) best = i;
    return best;
}

static void drop_groups(float *ranks, i64 groups, i64 size, i64 kept) {
    float sums[groups];
    for (i64 g = 0; g < groups; g++) {
        const float *group = ranks + g * size;
        i64 best = best_of(group, size, -1);
        sums[g] = group[best] + group[best_of(group, size, best)];
    }
    for (i64 g = 0; g < groups; g++) {
        i64 ahead = 0;
        for (i64 other = 0; other < groups; other++) ahead += sums[other] > sums[g] || (sums[other] == sums[g] && other < g);
        for (i64 e = 0; ahead >= kept && e < size; e++) ranks[g * size + e] = -INFINITY;
    }
}

// ranks (work space), ids, weights <- logits, bias, table, tokens; args: `Routing` from its scale to its kept groups
EACH_ROW(route) {
    float *ranks = floats(v, row, 0), *weights = floats(v + 2, row, 0), *logits = floats(v + 3, row, 0), total = 0;
    i64 *ids = ints(v + 1, row), n = v->dim, score = arg[2], groups = arg[3];
    const float *bias = (const float *)v[4].data, top = largest(logits, n);
    vf all = {0};
    for (i64 e = 0; e < n; e += LANES) {
        vf some = scores_of(load_some(logits + e, n - e, -INFINITY), score);
        if (score == SOFTMAX) all += exponential(some - top);
        save_some(ranks + e, bias ? some + load_some(bias + e, n - e, 0) : some, n - e);
    }
    if (arg[4] < groups) drop_groups(ranks, groups, n / groups, arg[4]);
    for (i64 k = 0; k < v[1].dim; k++) {
        ids[k] = v[5].data ? ints(v + 5, *ints(v + 6, row))[k] : best_of(ranks, n, -1);
        ranks[ids[k]] = -INFINITY;
        vf own = scores_of(splat(logits[ids[k]]), score);
        total += weights[k] = score == SOFTMAX ? exponential(own - top)[0] / lane_sum(all) : own[0];
    }
    float scale = all_finite(logits, n) && (!bias || all_finite(bias, n)) ? arg[0] : NAN;
    for (i64 k = 0; k < v[1].dim; k++) weights[k] = weights[k] / (arg[1] ? total + 1e-20f : 1) * scale;
}
