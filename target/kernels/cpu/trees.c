// Growing a draft tree, and moving its kept rows. reference/trees.py defines what each operation computes.
#include "simd.h"

#define NO_CHANCE -60.0f
#define PLAIN_SHARE 0.25f
#define SURE 1e-7f

typedef struct {
    float score, chance, token, parent, depth;
} Node;

// pool <- moves; args: the bytes of one head
void op_move(const Op *op) {
    const View *pool = op->view, *moves = op->view + 1;
    for (i64 n = 1; n <= *ints(moves, 0); n++)
        for (i64 h = 0; h < pool->heads; h++)
            memmove(floats(pool, ints(moves, n)[1], h), floats(pool, ints(moves, n)[0], h), op->arg[0]);
}

// Keeps the `count` largest values in order. Few vectors hold one, so most are passed over whole.
INLINE void keep_best(float *best, i64 *columns, i64 count, const float *x, i64 n) {
    for (i64 c = 0; c < count; c++) best[c] = -INFINITY, columns[c] = c;
    for (i64 first = 0; first < n; first += 4 * LANES) {
        i64 stop = MIN(first + 4 * LANES, n);
        if (!(largest(x + first, stop - first) > best[count - 1])) continue;
        for (i64 i = first; i < stop; i++) {
            i64 c = count - 1;
            if (!(x[i] > best[c])) continue;
            for (; c && x[i] > best[c - 1]; c--) best[c] = best[c - 1], columns[c] = columns[c - 1];
            best[c] = x[i], columns[c] = i;
        }
    }
}

INLINE void favour(float *logs, const i64 *tokens, i64 count, float temperature, uint64_t key) {
    float noisy[count], top = -INFINITY, total, mass = 0;
    for (i64 c = 0; c < count; c++) {
        noisy[c] = logs[c] - temperature * log(-log(uniform(key, tokens[c])));
        top = MAX(noisy[c], top), mass += expf(logs[c]);
    }
    float others = logf(MAX(1 - mass, SURE));
    top = MAX(others, top), total = expf(others - top);
    for (i64 c = 0; c < count; c++) total += noisy[c] = expf(noisy[c] - top);
    for (i64 c = 0; c < count; c++) logs[c] = logf(PLAIN_SHARE * expf(logs[c]) + (1 - PLAIN_SHARE) * noisy[c] / total);
}

static void children_row(const void *context, i64 row) {
    const View *v = context;
    const float *logits = floats(v + 2, row, 0);
    float *logs = floats(v, row, 0);
    i64 *tokens = ints(v + 1, row), count = v->dim, n = v[2].dim;
    keep_best(logs, tokens, count, logits, n);
    vf sum = {0};
    for (i64 i = 0; i < n; i += LANES) sum += exponential(load_some(logits + i, n - i, -INFINITY) - logs[0]);
    float top = logs[0], total = logf(lane_sum(sum));
    int absent = v[6].data != NULL;
    for (i64 c = 0; c < count; c++) {
        logs[c] = logs[c] - top - total, tokens[c] = v[5].data ? *ints(v + 5, tokens[c]) : tokens[c];
        absent = absent && tokens[c] != *ints(v + 6, row);
    }
    if (absent) {
        i64 token = *ints(v + 6, row), column = v[5].data ? 0 : token;
        while (v[5].data && *ints(v + 5, column) != token) column++;
        logs[count - 1] = logits[column] - top - total, tokens[count - 1] = token;
    }
    if (v[3].data && floats(v + 3, row, 0)[TEMPERATURE] > 0)
        favour(logs, tokens, count, floats(v + 3, row, 0)[TEMPERATURE], *ints(v + 4, row));
    for (i64 c = 0; c < count; c++) logs[c] = logs[c] > NO_CHANCE ? logs[c] : NO_CHANCE;
}

// chances, tokens <- logits, filters, keys, ids, sampled
void op_children(const Op *op) { spread(children_row, op->view, op->view->rows, (op->view->rows - 1) * op->view[2].dim); }

// frontier, links <- the last frontier, chances, tokens, keys, calibration
void op_pick(const Op *op) {
    const View *v = op->view;
    i64 held = v[2].heads, width = v[3].dim, k = v[5].dim, number = (held - 1) / width;
    for (i64 line = 0; line < v->rows; line++) {
        Node *nodes = memcpy(floats(v, line, 0), floats(v + 2, line, 0), held * sizeof(Node)), newest = *nodes;
        const float *calibration = floats(v + 6, line, 0);
        for (i64 c = 0; c < width; c++) {
            float chance = floats(v + 3, line, 0)[c];
            float z = calibration[0] * (chance - logf(MAX(1 - expf(chance), SURE))) + calibration[1];
            float score = newest.score + (MIN(z, 0) - log1pf(expf(-fabsf(z))));
            nodes[held + c] = (Node){score, chance, ints(v + 4, line)[c], number, newest.depth < k ? newest.depth + 1 : 0};
        }
        Node *best = nodes + 1;
        for (Node *node = best; node < nodes + v->heads; node++)
            if (node->depth && (!best->depth || node->score > best->score)) best = node;
        *nodes = *best, best->depth = 0;
        i64 *link = ints(v + 1, line), depth = MIN((i64)nodes->depth, k - 1);
        link[0] = nodes->token, link[1] = line * k + depth, link[2] = ints(v + 5, line)[depth];
        link[3] = line * (number + 1) + (i64)nodes->parent;
    }
}
