// The indexer, which chooses the positions that attention sees. A key is read once for a request's rows and all heads.
#include "keys.h"

#define INDEX_ROWS 32  // rows that are scored together

typedef struct {
    const View *selection, *q, *weights, *keys, *pages, *ranges;
    i64 page_size, kind, ratio, scratch, first, first_row, rows, stop, stride;
    i64 parts;      // of the keys that last. One more part has the scratch rows, if pooled keys lie on branches.
    float *scores;  // [rows, stride]
} Indexer;

static void index_part(const void *context, i64 part) {
    const Indexer *x = context;
    i64 line = ints(x->ranges, x->first_row)[REQUEST], lasts = part < x->parts, start = lasts ? part * PART : 0;
    i64 heads = x->q->heads, stop = lasts ? x->stop : SCRATCH_ROWS, count = MIN(PART, stop - start);
    View keys = *x->keys;
    keys.data += (lasts ? x->first : x->scratch + line * SCRATCH_ROWS) * keys.row_stride;
    Scoring s;
    s.dim = x->q->dim, s.kind = x->kind;
    find_rows(s.keys, &keys, 0, lasts ? ints(x->pages, line) : NULL, x->page_size, NULL, (Range){start, start + PART}, (Range){0, stop});
    Queue queue = {.bytes = s.dim * size_of(s.kind)};
    enqueue(&queue, s.keys, (Range){0, count});
    prefetch_lead(&queue);
    for (i64 first = 0; first < x->rows * heads; first += QUERIES) {
        s.count = MIN(QUERIES, x->rows * heads - first);
        for (i64 q = 0; q < s.count; q++) s.queries[q] = floats(x->q, x->first_row + (first + q) / heads, (first + q) % heads);
        score_keys(&s, 0, count, &queue);
        for (i64 q = 0; q < s.count; q++) {
            i64 row = (first + q) / heads, head = (first + q) % heads;
            float *sums = x->scores + row * x->stride + part * PART, weight = floats(x->weights, x->first_row + row, 0)[head];
            for (i64 i = 0; i < count; i += LANES) {
                vf match = larger((vf){0}, finite_or_nan(load(s.scores[q] + i)));
                save(sums + i, mul_add(splat(weight), match, head ? load(sums + i) : (vf){0}));
            }
        }
    }
}

INLINE i64 count_at_least(const uint32_t *ranks, i64 n, uint32_t floor) {
    uint32_t count = 0;
    for (i64 i = 0; i < n; i++) count += ranks[i] >= floor;
    return count;
}

static void select_row(const void *context, i64 row) {
    const Indexer *x = context;
    i64 n = ints(x->ranges, x->first_row + row)[STOP] / x->ratio, top_k = x->selection->dim;
    i64 *out = ints(x->selection, x->first_row + row);
    Branch branch;  // the scores are by place
    read_branch(&branch, x->ranges, x->first_row + row);
    for (i64 i = branch.fork / x->ratio; n > top_k && i < n; i++) {
        i64 place = place_of(&branch, (i + 1) * x->ratio - 1);
        x->scores[row * x->stride + i] = x->scores[row * x->stride + (x->ratio > 1 ? x->parts * PART + place % SCRATCH_ROWS : place)];
    }
    if (n > top_k && !all_finite(x->scores + row * x->stride, n)) n = 0;
    if (n <= top_k) {
        for (i64 i = 0; i < top_k; i++) out[i] = i < n ? i : -1;
        return;
    }
    uint32_t *ranks = (uint32_t *)(x->scores + row * x->stride), cutoff = 0;  // integers that sort as the scores do
    for (i64 i = 0; i < n; i++) ranks[i] = ranks[i] >> 31 ? ~ranks[i] : ranks[i] | 1u << 31;
    for (uint32_t bit = 1u << 31; bit; bit >>= 1)
        if (count_at_least(ranks, n, cutoff | bit) >= top_k) cutoff |= bit;
    i64 ties = top_k;
    for (i64 i = 0; i < n; i++) ties -= ranks[i] > cutoff;
    for (i64 i = 0; i < n; i++)
        if (ranks[i] > cutoff || (ranks[i] == cutoff && ties-- > 0)) *out++ = i;
}

// selection <- q, head weights, keys, pages, ranges; args: page size, the cache's type, and `Pooling`.
// Positions rise; ties take the lowest.
void op_index(const Op *op) {
    const View *v = op->view;
    Indexer x = {v, v + 1, v + 2, v + 3, v + 4, v + 5, .page_size = op->arg[0] / op->arg[2], .kind = op->arg[1], .ratio = op->arg[2]};
    x.scratch = op->arg[3], x.first = op->arg[4], x.stride = (CEIL_DIV(x.pages->dim * x.page_size, PART) + 1) * PART;
    x.scores = scratch(MIN(v->rows, INDEX_ROWS) * x.stride * sizeof(float));
    for (; x.first_row < v->rows; x.first_row += x.rows) {
        int branches = 0;
        for (x.rows = x.stop = 0; x.rows < MIN(INDEX_ROWS, v->rows - x.first_row); x.rows++) {
            const i64 *ranges = ints(x.ranges, x.first_row + x.rows);
            if (ranges[REQUEST] != ints(x.ranges, x.first_row)[REQUEST]) break;
            x.stop = MAX(x.stop, reach_of(x.ranges, x.first_row + x.rows) / x.ratio);
            branches |= x.ratio > 1 && path_of(x.ranges, x.first_row + x.rows);
        }
        x.parts = CEIL_DIV(x.stop, PART);
        if (x.stop > v->dim) parallel(index_part, &x, x.parts + branches);
        spread(select_row, &x, x.rows, x.rows * x.stop);
    }
}

// out <- selection, positions: the selection with the row's own position after it
void op_extend(const Op *op) {
    const View *v = op->view;
    for (i64 row = 0; row < v->rows; row++) {
        i64 position = *ints(v + 2, row), count = MIN(position, v[1].dim);
        for (i64 i = 0; i < v->dim; i++) ints(v, row)[i] = i < count ? ints(v + 1, row)[i] : i == count ? position : -1;
    }
}

// positions, their ranges <- selection, ranges; args: the tokens in a pool
void op_unpool(const Op *op) {
    const View *v = op->view;
    for (i64 row = 0, ratio = op->arg[0]; row < v->rows; row++) {
        i64 *out = ints(v, row), stop = ints(v + 3, row)[STOP], count = 0;
        for (i64 pool = 0; pool < MIN(stop / ratio, v[2].dim); pool++)
            for (i64 i = 0; i < ratio; i++) out[count++] = MAX(ints(v + 2, row)[pool] * ratio + i, -1);
        for (i64 position = stop - stop % ratio; position < stop; position++) out[count++] = position;
        memcpy(ints(v + 1, row), ints(v + 3, row), v[1].dim * sizeof(i64));
        ints(v + 1, row)[STOP] = count;
        while (count < v->dim) out[count++] = -1;
    }
}
