// Attention over a paged cache, and the indexer that chooses which positions it sees.
//
// A row's keys are cut into spans of a fixed length, counted from its first key. Spans are summed alone and merged
// in order, so the result is the same for any batch and thread count.
#include "simd.h"

#define SPAN 32
#define HEADS 3  // query heads that share one read of a key
#define SCRATCH_FLOATS (1 << 18)

enum { REQUEST, START, STOP };  // the columns of `reach`

typedef struct {
    const View *out, *q, *keys, *values, *pages, *reach, *selection;
    i64 page_size, first, rows, spans, stride;
    float scale, *partial;  // [rows, spans, heads, stride]: the weighted sum, top score, total weight
} Attention;

// The page size is a power of two.
INLINE i64 slot_of(const View *pages, i64 page_size, const i64 *reach, uint32_t position) {
    return ints(pages, reach[REQUEST])[position >> __builtin_ctzll(page_size)] * page_size + (position & (page_size - 1));
}

INLINE i64 keys_seen(const Attention *a, i64 row) {
    const i64 *reach = ints(a->reach, row);
    return a->selection->data ? MIN(reach[STOP], a->selection->dim) : reach[STOP] - reach[START];
}

INLINE float *partial_of(const Attention *a, i64 row, i64 span, i64 head) {
    return a->partial + (((row - a->first) * a->spans + span) * a->out->heads + head) * a->stride;
}

// A span is scored in SPAN / 4 turns for each key-value head. Each turn fetches its part of the next, in memory's order.
INLINE void prefetch_slots(const Attention *a, const i64 *slots, i64 turn) {
    for (i64 heads = a->keys->heads, n = 4 * turn; n < 4 * turn + 4; n++) {
        i64 slot = slots[(uint32_t)n / (uint32_t)heads], kv = (uint32_t)n % (uint32_t)heads;
        const float *key = floats(a->keys, slot, kv), *value = floats(a->values, slot, kv);
        for (i64 i = 0; i < a->q->dim; i += 16) __builtin_prefetch(key + i, 0, 2);
        for (i64 i = 0; value != key && i < a->out->dim; i += 16) __builtin_prefetch(value + i, 0, 2);
    }
}

// Four keys against n heads.
INLINE void score(int n, float *scores, const float *const *q, const float *const *keys, i64 dim) {
    vf sum[HEADS][4] = {0};
    i64 i = 0;
    for (; i + LANES <= dim; i += LANES) {
        vf query[HEADS];
        UNROLL for (int h = 0; h < n; h++) { query[h] = load(q[h] + i); IN_REGISTER(query[h]); }
        UNROLL for (int k = 0; k < 4; k++) {
            vf key = load(keys[k] + i);
            IN_REGISTER(key);
            UNROLL for (int h = 0; h < n; h++) sum[h][k] = mul_add(query[h], key, sum[h][k]);
        }
    }
    UNROLL for (int h = 0; h < n; h++) {
        vf4 sums = lane_sums(sum[h]);
        memcpy(scores + h * SPAN, &sums, sizeof sums);
    }
    for (; i < dim; i++)
        for (int k = 0; k < 4; k++)
            for (int h = 0; h < n; h++) scores[h * SPAN + k] += q[h][i] * keys[k][i];
}

// Four vectors of n heads' outputs, from `at` on.
INLINE void weigh(int n, float *out, i64 stride, const float *weights, const float *const *values, i64 count, i64 at) {
    vf sum[HEADS][4] = {0};
    for (i64 j = 0; j < count; j++) {
        vf weight[HEADS];
        UNROLL for (int h = 0; h < n; h++) weight[h] = splat(weights[h * SPAN + j]);
        UNROLL for (int k = 0; k < 4; k++) {
            vf value = load(values[j] + at + k * LANES);
            IN_REGISTER(value);
            UNROLL for (int h = 0; h < n; h++) sum[h][k] = mul_add(weight[h], value, sum[h][k]);
        }
    }
    UNROLL for (int h = 0; h < n; h++)
        UNROLL for (int k = 0; k < 4; k++) save(out + h * stride + at + k * LANES, sum[h][k]);
}

#define VECTORS_IN_SPAN (SPAN / LANES)
#define EACH_VECTOR UNROLL for (int j = 0; j < VECTORS_IN_SPAN; j++)

// e^x for x <= 0, as 2^n times a polynomial in the rest, to 2e-7. It is 0 from about -88 down. The vectors go in
// step, so that none waits for its own last result.
INLINE void decay(vf x[VECTORS_IN_SPAN]) {
    static const float terms[] = {9.6755413e-3f, 5.5507133e-2f, 2.4022120e-1f, 6.9314697e-1f, 1.0000001f};
    const float shift = 0x1.8p23f + 127;  // leaves n + 127 in the lowest bits
    vf series[VECTORS_IN_SPAN], power[VECTORS_IN_SPAN];
    EACH_VECTOR {
        vf twos = larger(x[j] * 1.44269504f, splat(-127)), shifted = twos + shift;
        x[j] = twos - (shifted - shift), power[j] = (vf)((vu)shifted << 23), series[j] = splat(1.3276472e-3f);
    }
    UNROLL for (int i = 0; i < 5; i++) EACH_VECTOR series[j] = mul_add(series[j], x[j], splat(terms[i]));
    EACH_VECTOR x[j] = series[j] * power[j];
}

// The query heads from `head` on that share these keys. The heads are the inner loop, so that each part of a key or
// value comes into the first-level cache once.
static void attend_group(const Attention *a, i64 row, i64 span, i64 head, const float *const *keys,
                         const float *const *values, i64 count, const i64 *coming) {
    i64 group = a->q->heads / a->keys->heads, dim = a->out->dim, stride = a->stride, at = 0;
    float *out = partial_of(a, row, span, head), scores[group * SPAN];
    const float *q[group];
    for (i64 h = 0; h < group; h++) q[h] = floats(a->q, row, head + h);
    for (i64 j = 0; j < count; j += 4) {
        if (coming) prefetch_slots(a, coming, head / group * (SPAN / 4) + j / 4);
        for (i64 h = 0; h < group; h += HEADS) UP_TO_THREE(group - h, score, scores + h * SPAN + j, q + h, keys + j, a->q->dim);
    }
    for (i64 h = 0; h < group; h++) {
        for (i64 j = count; j < SPAN; j++) scores[h * SPAN + j] = -INFINITY;
        out[h * stride + dim] = largest(scores + h * SPAN, SPAN);
    }
    for (i64 h = 0; h < group; h++) {
        vf weights[VECTORS_IN_SPAN], total = {0}, top = splat(out[h * stride + dim]);
        EACH_VECTOR weights[j] = (load(scores + h * SPAN + j * LANES) - top) * a->scale;
        decay(weights);
        EACH_VECTOR save(scores + h * SPAN + j * LANES, weights[j]), total += weights[j];
        out[h * stride + dim + 1] = lane_sum(total);
    }
    for (; at + 4 * LANES <= dim; at += 4 * LANES)
        for (i64 h = 0; h < group; h += HEADS)
            UP_TO_THREE(group - h, weigh, out + h * stride, stride, scores + h * SPAN, values, count, at);
    for (i64 h = 0; h < group && at < dim; h++) {
        memset(out + h * stride + at, 0, (dim - at) * sizeof(float));
        for (i64 j = 0; j < count; j++) accumulate(out + h * stride + at, scores[h * SPAN + j], values[j] + at, dim - at);
    }
}

// Returns how many keys the span has. A short one repeats its last slot.
INLINE i64 find_slots(i64 *restrict slots, const Attention *a, i64 row, i64 span) {
    i64 count = MIN(SPAN, keys_seen(a, row) - span * SPAN);
    const i64 *reach = ints(a->reach, row);
    for (i64 j = 0; j < SPAN && count > 0; j++) {
        i64 n = span * SPAN + MIN(j, count - 1);
        i64 position = a->selection->data ? ints(a->selection, row)[n] : reach[START] + n;
        slots[j] = slot_of(a->pages, a->page_size, reach, position);
    }
    return count;
}

static void attend_span(const void *context, i64 index) {
    const Attention *a = context;
    i64 row = a->first + index % a->rows, span = index / a->rows, slots[SPAN], coming[SPAN];
    i64 count = find_slots(slots, a, row, span), group = a->q->heads / a->keys->heads;
    if (count <= 0) return;
    // Rows of one request mostly share their keys, so the last of them fetches for all.
    int last = row + 1 == a->first + a->rows || ints(a->reach, row + 1)[REQUEST] != ints(a->reach, row)[REQUEST];
    int fetches = last && find_slots(coming, a, row, span + 1) > 0;
    const float *keys[SPAN], *values[SPAN];
    i64 key_step = a->keys->head_stride / sizeof(float), value_step = a->values->head_stride / sizeof(float);
    for (i64 j = 0; j < SPAN; j++) keys[j] = floats(a->keys, slots[j], 0), values[j] = floats(a->values, slots[j], 0);
    for (i64 kv = 0; kv < a->keys->heads; kv++) {
        attend_group(a, row, span, kv * group, keys, values, count, fetches ? coming : NULL);
        for (i64 j = 0; j < SPAN; j++) keys[j] += key_step, values[j] += value_step;
    }
}

static void merge_spans(const void *context, i64 index) {
    const Attention *a = context;
    i64 row = a->first + index / a->out->heads, head = index % a->out->heads, dim = a->out->dim;
    i64 spans = CEIL_DIV(keys_seen(a, row), SPAN);
    float *out = floats(a->out, row, head), *parts = partial_of(a, row, 0, head), top = -INFINITY, total = 0;
    i64 step = a->out->heads * a->stride;
    for (i64 s = 0; s < spans; s++) top = MAX(parts[s * step + dim], top);
    for (float *part = parts; part < parts + spans * step; part += step) {  // its top score becomes its weight
        part[dim] = expf((part[dim] - top) * a->scale);
        total += part[dim] * part[dim + 1];
    }
    for (i64 i = 0; i < dim; i += 2 * LANES) {  // the stride is padded, so the last vectors may reach past `dim`
        vf low = {0}, high = {0};
        for (const float *part = parts; part < parts + spans * step; part += step) {
            low = mul_add(splat(part[dim]), load(part + i), low);
            high = mul_add(splat(part[dim]), load(part + i + LANES), high);
        }
        save_some(out + i, low * (1 / total), dim - i);
        save_some(out + i + LANES, high * (1 / total), dim - i - LANES);
    }
}

// out <- q, keys, values, pages, reach, selection; args: page size, scale
void op_attention(const Op *op) {
    const View *v = op->view;
    Attention a = {v, v + 1, v + 2, v + 3, v + 4, v + 5, v + 6, .page_size = op->arg[0], .scale = op->arg[1], .spans = 1};
    for (i64 row = 0; row < a.q->rows; row++) a.spans = MAX(a.spans, CEIL_DIV(keys_seen(&a, row), SPAN));
    a.stride = CEIL_DIV(a.out->dim, 2 * LANES) * 2 * LANES + 16;
    i64 per_row = a.spans * a.out->heads * a.stride, together = MAX(1, SCRATCH_FLOATS / per_row);
    a.partial = scratch(together * per_row * sizeof(float));
    for (; a.first < a.q->rows; a.first += together) {
        a.rows = MIN(together, a.q->rows - a.first);
        parallel(attend_span, &a, a.rows * a.spans);
        spread(merge_spans, &a, a.rows * a.out->heads, a.rows * per_row);
    }
}

typedef struct {
    const Op *op;
    i64 row;
    uint32_t *ranks;  // scores, as integers that sort the same way
} Indexer;

static void index_span(const void *context, i64 span) {
    const Indexer *x = context;
    const View *v = x->op->view, *q = v + 1;
    const i64 *reach = ints(v + 5, x->row);
    for (i64 position = span * SPAN; position < MIN((span + 1) * SPAN, reach[STOP]); position++) {
        const float *key = floats(v + 3, slot_of(v + 4, x->op->arg[0], reach, position), 0);
        float sum = 0;
        for (i64 h = 0; h < q->heads; h++) {
            float match = dot(floats(q, x->row, h), key, q->dim);
            sum += floats(v + 2, x->row, 0)[h] * MAX(match, 0);
        }
        uint32_t bits;
        memcpy(&bits, &sum, 4);
        x->ranks[position] = bits >> 31 ? ~bits : bits | 1u << 31;
    }
}

INLINE i64 count_at_least(const uint32_t *ranks, i64 n, uint32_t floor) {
    i64 count = 0;
    for (i64 i = 0; i < n; i++) count += ranks[i] >= floor;
    return count;
}

// selection <- q, head weights, keys, pages, reach; args: page size. Positions rise; ties take the lowest.
void op_index(const Op *op) {
    const View *selection = &op->view[0];
    i64 top_k = selection->dim;
    Indexer x = {op, 0, scratch(op->view[4].dim * (i64)op->arg[0] * sizeof(uint32_t))};
    for (; x.row < selection->rows; x.row++) {
        i64 n = ints(&op->view[5], x.row)[STOP], *out = ints(selection, x.row);
        if (n <= top_k) {
            for (i64 i = 0; i < top_k; i++) out[i] = i < n ? i : -1;
            continue;
        }
        parallel(index_span, &x, CEIL_DIV(n, SPAN));
        uint32_t cutoff = 0;
        for (uint32_t bit = 1u << 31; bit; bit >>= 1)
            if (count_at_least(x.ranks, n, cutoff | bit) >= top_k) cutoff |= bit;
        i64 ties = top_k;
        for (i64 i = 0; i < n; i++) ties -= x.ranks[i] > cutoff;
        for (i64 i = 0; i < n; i++)
            if (x.ranks[i] > cutoff || (x.ranks[i] == cutoff && ties-- > 0)) *out++ = i;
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
