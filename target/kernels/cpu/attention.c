// Attention over a paged KV cache.
//
// A row's keys are cut into parts at fixed positions. Parts are summed alone and merged in order, so the result is the
// same for any batch and thread count. A task reads its part once for the rows of a request and the heads of a group.
// A tree's row takes its ancestors' scores and values at their positions, so its sums are those of plain decoding.
#include "keys.h"

#define SCRATCH_FLOATS (1 << 22)
#define WIDE_KEYS 512  // a latent cache has one such head, so shorter parts give the threads more tasks

// Consecutive rows that read the same keys, as far as each of them reads.
typedef struct {
    i64 row, rows, longest;  // `longest` is the row that reads furthest
    i64 first_part, parts, first_task;
} Sharers;

typedef struct {
    const View *out, *q, *keys, *values, *pages, *ranges, *selection, *sinks;
    i64 page_size, kind, part_keys, group, first_row, parts, stride;
    float scale, *partial;  // [rows, heads, parts, stride]: the weighted sum, then the top score and the total weight
    Sharers sharers[];
} Attention;

// Where each row has one part, its task can finish it, which saves a job.
INLINE int tasks_merge(const Attention *a) { return a->parts == 1; }

INLINE Range range_of(const Attention *a, i64 row) {
    const i64 *ranges = ints(a->ranges, row);
    if (!a->selection->data) return (Range){ranges[START], ranges[STOP]};
    return (Range){0, *ints(a->selection, row) < 0 ? 0 : MIN(ranges[STOP], a->selection->dim)};
}

INLINE Range within(Range range, i64 first, i64 count) {
    return (Range){MAX(range.first - first, 0), MIN(range.stop - first, count)};
}

INLINE i64 parts_in(const Attention *a, Range range) { return CEIL_DIV(range.stop, a->part_keys) - range.first / a->part_keys; }

// Returns a row's partial result for one head. `part` counts from the row's first part.
INLINE float *partial_of(const Attention *a, i64 row, i64 head, i64 part) {
    return a->partial + (((row - a->first_row) * a->out->heads + head) * a->parts + part) * a->stride;
}

INLINE float *tally_of(const Attention *a, float *partial) { return partial + a->stride - 2; }

// 2^x for x <= 0, as 2^n times a polynomial in the rest, to 2e-7. It is 0 from about -127 down.
INLINE vf decay(vf x) {
    static const float terms[] = {9.6755413e-3f, 5.5507133e-2f, 2.4022120e-1f, 6.9314697e-1f, 1.0000001f};
    const float shift = 0x1.8p23f + 127;  // leaves n + 127 in the lowest bits
    x = larger(splat(-127), x);
    vf shifted = x + shift, rest = x - (shifted - shift), series = splat(1.3276472e-3f);
    UNROLL for (int i = 0; i < 5; i++) series = mul_add(series, rest, splat(terms[i]));
    return series * (vf)((vu)shifted << 23);
}

// Turns the scores in the range into weights, and keeps the top score and the total weight.
static __attribute__((noinline)) void softmax(float *scores, Range range, float scale, float *tally) {
    i64 first = range.first / WIDE * WIDE, stop = CEIL_DIV(range.stop, WIDE) * WIDE;
    for (i64 at = first; at < range.first; at++) scores[at] = -INFINITY;
    for (i64 at = range.stop; at < stop; at++) scores[at] = -INFINITY;
    vf tops[4], weights[4], total = {0};
    EACH_OF_FOUR tops[j] = splat(-INFINITY);
    for (i64 at = first; at < stop; at += WIDE) EACH_OF_FOUR tops[j] = larger(load(scores + at + j * LANES), tops[j]);
    float top = lane_max(larger(larger(tops[0], tops[1]), larger(tops[2], tops[3]))), twos = scale * 1.44269504f;
    for (i64 at = first; at < stop; at += WIDE) {
        EACH_OF_FOUR weights[j] = decay((load(scores + at + j * LANES) - top) * twos);
        EACH_OF_FOUR save(scores + at + j * LANES, weights[j]);
        total += (weights[0] + weights[1]) + (weights[2] + weights[3]);
    }
    tally[0] = top, tally[1] = lane_sum(total);
}

// A query never multiplies a value outside its own range, not even by zero: a rejected draft's may not be finite.
static void weigh_values(Scoring *s, Rows values, i64 dim, float *const *out, const Range *ranges, Range all, Queue *queue) {
    for (i64 span = all.first / SPAN * SPAN; span < all.stop; span += SPAN) {
        Coming coming = next_coming(queue, calls_for(s->count, dim));
        for (i64 at = 0; at < dim; at += COLUMNS) {
            i64 width = MIN(COLUMNS, dim - at);
            int widens = width % WIDE || (s->kind != F32 && s->count >= WIDEN_FROM);
            if (widens) widen_rows(&s->widened, s->kind, values + span, MIN(SPAN, all.stop - span), at, width);
            for (i64 q = 0, stop; q < s->count; q = stop) {
                Range range = within(ranges[q], span, SPAN);
                int adds = ranges[q].first < span;
                for (stop = q + 1; stop < s->count; stop++) {
                    Range other = within(ranges[stop], span, SPAN);
                    if (other.first != range.first || other.stop != range.stop || (ranges[stop].first < span) != adds) break;
                }
                if (range.first >= range.stop) continue;
                Sums sums = {out, (const float *const *)s->score_rows, widens ? s->widened.rows : values + span,
                             at, span, widens ? 0 : at, range.first, range.stop, adds};
                add_products(widens ? F32 : s->kind, sums, q, stop, width, &coming);
            }
        }
    }
}

// The end of a query's range within a part, where its keys lie at other places than their positions.
typedef struct {
    i64 row, count, places[SPAN];
} Tail;

INLINE void find_tail(Tail *tail, const Attention *a, i64 row, i64 start, Range range) {
    Branch branch;
    read_branch(&branch, a->ranges, row);
    const i64 *selected = a->selection->data ? ints(a->selection, row) : NULL;
    i64 first = start + range.stop;
    while (first > start + range.first && (selected ? selected[first - 1] : first - 1) >= branch.fork) first--;
    tail->row = row, tail->count = 0;
    for (i64 i = first; i < start + range.stop; i++)
        tail->places[tail->count++] = branch.places[(selected ? selected[i] : i) - branch.fork];
}

// Scores all the nodes that the tails hold as one more span, and copies each score to its position.
static void score_tails(const Attention *a, Scoring *s, Tail *const *tails, const Range *ranges, i64 kv, const i64 *pages) {
    Range nodes = {INT64_MAX, 0};
    for (i64 q = 0; q < s->count; q++)
        if (tails[q]) nodes = (Range){MIN(nodes.first, *tails[q]->places), MAX(nodes.stop, tails[q]->places[tails[q]->count - 1] + 1)};
    find_rows(s->keys + PART, a->keys, kv, pages, a->page_size, NULL, (Range){nodes.first, nodes.first + SPAN}, nodes);
    score_keys(s, PART, PART + nodes.stop - nodes.first, &(Queue){0});
    for (i64 q = 0; q < s->count; q++)
        for (i64 i = 0; tails[q] && i < tails[q]->count; i++)
            s->scores[q][ranges[q].stop - tails[q]->count + i] = s->scores[q][PART + tails[q]->places[i] - nodes.first];
}

// Goes on with the sums that `weigh_values` has taken as far as the `shared` ranges.
static void weigh_tails(const Attention *a, Scoring *s, Tail *const *tails, const Range *shared, i64 kv, const i64 *pages,
                        float *const *out) {
    for (i64 q = 0, stop, dim = a->out->dim; q < s->count; q = stop) {
        const Tail *tail = tails[q];
        for (stop = q + 1; stop < s->count && tails[stop] == tail;) stop++;
        if (!tail) continue;
        const u8 *values[SPAN];
        Range all = {0, tail->count};
        find_rows(values, a->values, kv, pages, a->page_size, tail->places, all, all);
        for (i64 at = 0; at < dim; at += COLUMNS) {
            i64 width = MIN(COLUMNS, dim - at), widens = width % WIDE;
            if (widens) widen_rows(&s->widened, s->kind, values, tail->count, at, width);
            Sums sums = {out, (const float *const *)s->score_rows, widens ? s->widened.rows : values,
                         at, shared[q].stop, widens ? 0 : at, 0, tail->count, shared[q].first < shared[q].stop};
            add_products(widens ? F32 : s->kind, sums, q, stop, width, &(Coming){0});
        }
    }
}

// Sums one part for some of the queries that share a key-value head. They count by row, and then by head.
static void attend_part(const Attention *a, const Sharers *sharers, i64 kv, i64 part, Range queries) {
    Scoring s;
    s.count = 0, s.dim = a->q->dim, s.kind = a->kind;
    i64 size = a->part_keys, start = part * size;
    Range ranges[QUERIES], shared[QUERIES], all = {size, 0};
    Tail found[QUERIES], *tails[QUERIES];
    i64 branches = 0;
    float *out[QUERIES];
    for (i64 n = queries.first; n < queries.stop; n++) {
        i64 row = sharers->row + n / a->group, head = kv * a->group + n % a->group;
        Range whole = range_of(a, row), range = within(whole, start, size);
        if (range.first >= range.stop) continue;
        all = (Range){MIN(all.first, range.first), MAX(all.stop, range.stop)};
        ranges[s.count] = range, out[s.count] = partial_of(a, row, head, part - whole.first / size);
        Tail *tail = branches && found[branches - 1].row == row ? found + branches - 1 : NULL;
        if (!tail && path_of(a->ranges, row)) {
            find_tail(found + branches, a, row, start, range);
            if (found[branches].count) tail = found + branches++;
        }
        tails[s.count] = tail, shared[s.count] = (Range){range.first, range.stop - (tail ? tail->count : 0)};
        prefetch_bytes((const u8 *)floats(a->q, row, head), s.dim * sizeof(float));
        s.queries[s.count++] = floats(a->q, row, head);
    }
    if (!s.count) return;

    const u8 *values[PART], *following[LEAD * SPAN];
    const i64 *pages = a->pages->data ? ints(a->pages, ints(a->ranges, sharers->row)[REQUEST]) : NULL;
    const i64 *selected = a->selection->data ? ints(a->selection, sharers->longest) : NULL;
    i64 first = all.first / SPAN * SPAN;
    Range held = {start + all.first, range_of(a, sharers->longest).stop};
    Range wanted = {start + first, start + CEIL_DIV(all.stop, SPAN) * SPAN};
    find_rows(values + first, a->values, kv, pages, a->page_size, selected, wanted, held);
    find_rows(s.keys + first, a->keys, kv, pages, a->page_size, selected, wanted, held);

    Queue queue = {.bytes = s.dim * size_of(s.kind)};
    enqueue(&queue, s.keys, all);
    if (a->values->data != a->keys->data) enqueue(&queue, values, all);
    prefetch_lead(&queue);
    int last = start + size >= held.stop;  // after which the next head begins
    Range next = {last ? range_of(a, sharers->longest).first : start + size, held.stop};
    if (kv + last < a->keys->heads) {
        find_rows(following, a->keys, kv + last, pages, a->page_size, selected, (Range){next.first, next.first + LEAD * SPAN}, next);
        enqueue(&queue, following, (Range){0, MIN(LEAD * SPAN, next.stop - next.first)});
    }

    score_keys(&s, all.first, all.stop, &queue);
    if (branches) score_tails(a, &s, tails, ranges, kv, pages);
    for (i64 q = 0; q < s.count; q++) softmax(s.scores[q], ranges[q], a->scale, tally_of(a, out[q]));
    weigh_values(&s, values, a->out->dim, out, shared, all, &queue);
    if (branches) weigh_tails(a, &s, tails, shared, kv, pages, out);
}

static void merge_parts(const Attention *a, i64 row, i64 head) {
    i64 dim = a->out->dim;
    float *out = floats(a->out, row, head), *first = partial_of(a, row, head, 0), top = -INFINITY, total = 0;
    float *stop = first + parts_in(a, range_of(a, row)) * a->stride;
    for (float *part = first; part < stop; part += a->stride) top = MAX(tally_of(a, part)[0], top);
    for (float *part = first; part < stop; part += a->stride) {  // its top score becomes its weight
        float *tally = tally_of(a, part);
        tally[0] = expf((tally[0] - top) * a->scale);
        total += tally[0] * tally[1];
    }
    if (a->sinks->data) total = first == stop ? NAN : total + expf(floats(a->sinks, head, 0)[0] - top * a->scale);
    for (i64 i = 0; i < dim; i += WIDE) {
        vf sums[4] = {0};
        for (float *part = first; part < stop; part += a->stride)
            EACH_OF_FOUR sums[j] = mul_add(splat(tally_of(a, part)[0]), load(part + i + j * LANES), sums[j]);
        EACH_OF_FOUR save_some(out + i + j * LANES, sums[j] * (1 / total), dim - i - j * LANES);
    }
}

static void merge(const void *context, i64 index) {
    const Attention *a = context;
    merge_parts(a, a->first_row + index / a->out->heads, index % a->out->heads);
}

static void attend_whole(const Attention *a, const Sharers *sharers, i64 kv, Range queries) {
    for (i64 n = queries.first; n < queries.stop; n++)
        prefetch_outputs(floats(a->out, sharers->row + n / a->group, kv * a->group + n % a->group), a->out->dim);
    for (i64 part = 0; part < sharers->parts; part++) attend_part(a, sharers, kv, sharers->first_part + part, queries);
    for (i64 n = queries.first; n < queries.stop; n++)
        merge_parts(a, sharers->row + n / a->group, kv * a->group + n % a->group);
}

// The work goes by key-value head, then by part, then by query, so that neighbours read the same memory. Tasks cut it evenly.
static void attend(const void *context, i64 index) {
    const Attention *a = context;
    const Sharers *s = a->sharers;
    while (index >= s[1].first_task) s++;
    i64 task = index - s->first_task, tasks = s[1].first_task - s->first_task, parts = tasks_merge(a) ? 1 : s->parts;
    i64 queries = s->rows * a->group, all = a->keys->heads * parts * queries;
    for (i64 n = all * task / tasks, stop = all * (task + 1) / tasks, count; n < stop; n += count) {
        i64 kv = n / queries / parts, first = n % queries;
        count = MIN(MIN(stop - n, queries - first), QUERIES);
        if (tasks_merge(a)) attend_whole(a, s, kv, (Range){first, first + count});
        else attend_part(a, s, kv, s->first_part + n / queries % parts, (Range){first, first + count});
    }
}

// Past the indexer's top-k, each row has its own selection.
INLINE int share_keys(const Attention *a, i64 row, i64 other) {
    if (ints(a->ranges, row)[REQUEST] != ints(a->ranges, other)[REQUEST]) return 0;
    i64 common = MIN(range_of(a, row).stop, range_of(a, other).stop);
    return !a->selection->data || !memcmp(ints(a->selection, row), ints(a->selection, other), common * sizeof(i64));
}

// Groups the rows up to `stop`, and returns how many tasks they make. One more entry ends the list.
static i64 plan_tasks(Attention *a, i64 stop) {
    Sharers *s = a->sharers;
    i64 tasks = 0;
    for (i64 row = a->first_row; row < stop; s++) {
        *s = (Sharers){.row = row, .longest = row, .first_task = tasks};
        Range all = range_of(a, row);
        for (; row < stop && (row == s->row || share_keys(a, s->longest, row)); row++, s->rows++) {
            Range range = range_of(a, row);
            if (range.stop > all.stop) all.stop = range.stop, s->longest = row;
            all.first = MIN(all.first, range.first);
        }
        s->first_part = all.first / a->part_keys, s->parts = parts_in(a, all);
        i64 each = a->keys->heads * (tasks_merge(a) ? 1 : s->parts), queries = s->rows * a->group, threads = thread_count();
        // Cutting a head's queries repeats the transposing, so it is only for threads that would have nothing to do.
        i64 cuts = CEIL_DIV(queries, 2 * PASS_QUERIES), count = each * MAX(CEIL_DIV(queries, QUERIES), MIN(threads / MAX(each, 1), cuts));
        // A few tasks become a multiple of the threads, so that none waits for another's last.
        int few = s->rows == stop - a->first_row && count > threads && count < 4 * threads;
        tasks += few && cuts > 1 ? count - count % threads : count;
    }
    return s->first_task = tasks;
}

// out <- q, keys, values, pages, ranges, selection, sinks; args: page size, scale, the cache's type
void op_attention(const Op *op) {
    const View *v = op->view;
    Attention *a = scratch(sizeof *a + (v->rows + 1) * sizeof(Sharers));
    *a = (Attention){v, v + 1, v + 2, v + 3, v + 4, v + 5, v + 6, v + 7, .page_size = op->arg[0], .scale = op->arg[1], .kind = op->arg[2]};
    a->group = a->q->heads / a->keys->heads, a->stride = CEIL_DIV(v->dim, WIDE) * WIDE + 16, a->parts = 1;
    a->part_keys = a->q->dim >= WIDE_KEYS ? PART / 2 : PART;
    for (i64 row = 0; row < v->rows; row++) a->parts = MAX(a->parts, parts_in(a, range_of(a, row)));
    i64 per_row = a->parts * v->heads * a->stride, together = MIN(v->rows, MAX(1, SCRATCH_FLOATS / per_row));
    a->partial = scratch(together * per_row * sizeof(float));
    for (; a->first_row < v->rows; a->first_row += together) {
        i64 rows = MIN(together, v->rows - a->first_row);
        parallel(attend, a, plan_tasks(a, a->first_row + rows));
        if (!tasks_merge(a)) spread(merge, a, rows * v->heads, rows * per_row / 4);
    }
}

// a window's pages, its ranges <- pages, ranges, recent; args: its size
void op_slide(const Op *op) {
    const View *v = op->view;
    for (i64 line = 0; line < v->rows; line++)
        for (i64 i = 0; i < v->dim; i++) ints(v, line)[i] = *ints(v + 4, ints(v + 2, line)[i]);
    for (i64 row = 0; row < v[1].rows; row++) {
        i64 *ranges = memcpy(ints(v + 1, row), ints(v + 3, row), v[1].dim * sizeof(i64));
        ranges[START] = MAX(ranges[STOP] - (i64)op->arg[0], 0);
    }
}

// x -> pool, slots; args: the cache's type. A value that the type cannot hold becomes NaN.
static void store_row(const void *context, i64 row) {
    const Op *op = context;
    const View *v = op->view;
    int kind = op->arg[0];
    for (i64 h = 0; h < v->heads; h++) {
        const float *x = floats(v, row, h);
        u8 *out = (u8 *)floats(v + 1, *ints(v + 2, row), h);
        for (i64 i = 0; i < v->dim; i += LANES) {
            vf values = finite_or_nan(load_some(x + i, v->dim - i, 0));
            if (kind == F32) {
                save_some((float *)out + i, values, v->dim - i);
                continue;
            }
            vh halves = __builtin_convertvector(kind == F16 ? to_f16s(values) : to_bf16s(values), vh);
            if (i + LANES <= v->dim) memcpy(out + 2 * i, &halves, sizeof halves);
            else memcpy(out + 2 * i, &halves, 2 * (v->dim - i));
        }
    }
}

void op_store(const Op *op) { spread(store_row, op, op->view->rows, op->view->rows * op->view->heads * op->view->dim); }
