// Products of many queries with the keys or values of a paged KV cache, which attention and the indexer share.
//
// Keys are transposed a span at a time, so that one vector lane is one key. Then scores and weighted values are the
// same product, no sum crosses lanes, and a query's result is batch-invariant.
#pragma once
#include "blocks.h"

#define SPAN 64     // keys that are read together
#define PART 256    // the most keys in a task, counted from position 0
#define COLUMNS 64  // values of each key that are read together
#define QUERIES 64  // the most queries that one product takes
#define SCRATCH_ROWS 65  // as in batch.py
#define WIDE (4 * LANES)
#define EACH_OF_FOUR UNROLL for (int j = 0; j < 4; j++)
#define WIDEN_FROM (LANES == 16 ? 48 : 16)  // from this many queries on, they share one conversion to floats
#if LANES == 16 || defined(ISA_NEON)
#define PASS_QUERIES 6  // queries whose sums fit in registers together
#else
#define PASS_QUERIES 3
#endif

enum { REQUEST, START, STOP, FORK, PATH };  // the columns of `ranges`

typedef const u8 *const *Rows;

// An attention range: positions, or indices into the selection if there is one.
typedef struct {
    i64 first, stop;
} Range;

// The positions that a tree's row finds elsewhere: those from `fork` on lie at `places`.
typedef struct {
    i64 fork, count, places[SPAN];
} Branch;

INLINE uint64_t path_of(const View *ranges, i64 row) { return ranges->dim > PATH ? ints(ranges, row)[PATH] : 0; }

INLINE void read_branch(Branch *branch, const View *ranges, i64 row) {
    uint64_t path = path_of(ranges, row);
    branch->fork = ints(ranges, row)[path ? FORK : STOP];
    for (branch->count = 0; path; path &= path - 1) branch->places[branch->count++] = branch->fork + 1 + __builtin_ctzll(path);
}

INLINE i64 place_of(const Branch *branch, i64 position) {
    return position < branch->fork ? position : branch->places[position - branch->fork];
}

// Returns the place after the row's own.
INLINE i64 reach_of(const View *ranges, i64 row) {
    uint64_t path = path_of(ranges, row);
    return path ? ints(ranges, row)[FORK] + 65 - __builtin_clzll(path) : ints(ranges, row)[STOP];
}

// The page size is a power of two. With no pages, a position is its own slot.
INLINE i64 slot_of(const i64 *pages, i64 page_size, uint32_t position) {
    if (!pages) return position;
    return pages[position >> __builtin_ctzll(page_size)] * page_size + (position & (page_size - 1));
}

// Finds where one head of a pool keeps the `wanted` positions, or those selected there. Places outside `held`
// repeat the nearest one within, so that whole spans can be read.
static void find_rows(const u8 **rows, const View *pool, i64 head, const i64 *pages, i64 page_size, const i64 *selected,
                      Range wanted, Range held) {
    const u8 *base = (const u8 *)floats(pool, 0, head);
    i64 stride = pool->row_stride, at = MAX(wanted.first, held.first), stop = MIN(wanted.stop, held.stop);
    const u8 **out = rows + (at - wanted.first), **first = out;
    while (at < stop) {
        const u8 *row = base + slot_of(pages, page_size, selected ? selected[at] : at) * stride;
        for (i64 end = selected ? at + 1 : MIN((at | (page_size - 1)) + 1, stop); at < end; at++, row += stride) *out++ = row;
    }
    for (const u8 **before = rows; before < first; before++) *before = *first;
    for (const u8 *last = out[-1]; at < wanted.stop; at++) *out++ = last;
}

INLINE i64 size_of(int kind) { return kind == F32 ? 4 : 2; }

INLINE vf load_as(int kind, const u8 *p, i64 at) {
    return kind == F32 ? load(p + 4 * at) : kind == F16 ? load_f16(p + 2 * at) : load_bf16(p + 2 * at);
}

// The rows of a later span. They are prefetched a few at a time during the arithmetic, so that memory stays busy.
typedef struct {
    Rows next, stop;
    i64 bytes, each;  // bytes in a row; rows to prefetch in each of a call's TURNS
} Coming;

#define TURNS 8
#define LEAD 2  // spans from a prefetch to its use. With one, each span would wait for the last lines that it asked for.
#define WIDE_BYTES 512  // of a row, past which one span is lead enough

INLINE void prefetch_turn(Coming *coming) {
    for (i64 n = 0; n < coming->each && coming->next != coming->stop; n++, coming->next++)
        for (i64 i = 0; i < coming->bytes; i += 64) __builtin_prefetch(*coming->next + i);
}

// The spans that a task will read, in order, and the first few of the task that is likely to follow.
typedef struct {
    Rows spans[2 * PART / SPAN + LEAD];
    i64 count, taken, bytes;
} Queue;

INLINE void enqueue(Queue *queue, Rows rows, Range range) {
    for (i64 span = range.first / SPAN * SPAN; span < range.stop; span += SPAN) queue->spans[queue->count++] = rows + span;
}

// Plans the prefetch of the next span, if there is one, over so many `calls` of `add_rows` or `transpose`.
INLINE Coming next_coming(Queue *queue, i64 calls) {
    if (queue->taken == queue->count) return (Coming){0};
    Rows rows = queue->spans[queue->taken++];
    return (Coming){rows, rows + SPAN, queue->bytes, CEIL_DIV(SPAN, TURNS * calls)};
}

INLINE void prefetch_lead(Queue *queue) {
    for (int n = 0; n < (queue->bytes > WIDE_BYTES ? 1 : LEAD); n++)
        for (Coming coming = next_coming(queue, 1); coming.next != coming.stop;) prefetch_turn(&coming);
}

INLINE i64 calls_for(i64 queries, i64 width) { return CEIL_DIV(queries, PASS_QUERIES) * CEIL_DIV(width, WIDE); }

// out[q][0..WIDE) = the sum over j of factors[q][j] * rows[j][at..], for j from `first` to `stop`, in that order.
typedef struct {
    float *const *out;
    const float *const *factors;
    Rows rows;
    i64 out_at, factor_at, row_at, first, stop;
    int adds;  // whether to add to what `out` holds
} Sums;

INLINE void add_multiples(int n, int kind, vf sum[][4], const float *const *factors, i64 j, const u8 *row) {
    vf factor[PASS_QUERIES];
    __asm__("" : "+r"(row));  // or each load would take an index, which costs an operation
    UNROLL for (int q = 0; q < n; q++) factor[q] = splat(factors[q][j]);
    UNROLL for (int v = 0; v < 4; v++) {
        vf value = load_as(kind, row, v * LANES);
        IN_REGISTER(value);
        UNROLL for (int q = 0; q < n; q++) sum[q][v] = mul_add(factor[q], value, sum[q][v]);
    }
}

INLINE void add_rows(int n, int kind, const Sums *s, i64 query, Coming *coming) {
    vf sum[PASS_QUERIES][4];
    const float *factors[PASS_QUERIES];
    float *out[PASS_QUERIES];
    Rows rows = s->rows;
    UNROLL for (int q = 0; q < n; q++) {
        factors[q] = s->factors[query + q] + s->factor_at, out[q] = s->out[query + q] + s->out_at;
        UNROLL for (int v = 0; v < 4; v++) sum[q][v] = (vf){0};
    }
    if (s->adds) UNROLL for (int q = 0; q < n; q++) UNROLL for (int v = 0; v < 4; v++) sum[q][v] = load(out[q] + v * LANES);
    i64 j = s->first, at = s->row_at * size_of(kind);
    if (s->stop - j == SPAN && coming->next != coming->stop) {
        i64 turn = SPAN / TURNS;
        __asm__("" : "+r"(turn));  // or GCC unrolls a turn whatever it is told, and spills a sum
        while (j < SPAN) {
            prefetch_turn(coming);
            for (i64 stop = j + turn; j < stop; j++) add_multiples(n, kind, sum, factors, j, rows[j] + at);
        }
    }
    for (i64 stop = s->stop; j < stop; j++) add_multiples(n, kind, sum, factors, j, rows[j] + at);
    UNROLL for (int q = 0; q < n; q++)
        UNROLL for (int v = 0; v < 4; v++) save(out[q] + v * LANES, sum[q][v]);
}

// Computes `width` outputs of the queries from `query` to `stop`. Rows and outputs are padded to a multiple of WIDE.
static void add_products(int kind, Sums s, i64 query, i64 stop, i64 width, Coming *coming) {
    i64 even = CEIL_DIV(stop - query, CEIL_DIV(stop - query, PASS_QUERIES));
#define ADD_ROWS(n, kind) case n: if (n <= PASS_QUERIES) add_rows(MIN(n, PASS_QUERIES), kind, &s, q, coming); break;
#define ADD_KIND(kind)                                                                                                 \
    case kind:                                                                                                         \
        switch (MIN(even, stop - q)) {                                                                                 \
            ADD_ROWS(1, kind) ADD_ROWS(2, kind) ADD_ROWS(3, kind) ADD_ROWS(4, kind) ADD_ROWS(5, kind) ADD_ROWS(6, kind) \
        }                                                                                                              \
        break;
    for (; width > 0; width -= WIDE, s.out_at += WIDE, s.row_at += WIDE)
        for (i64 q = query; q < stop; q += even) switch (kind) { ADD_KIND(F32) ADD_KIND(F16) ADD_KIND(BF16) }
}

// A square of SPAN x COLUMNS values, and where its rows begin.
typedef struct {
    _Alignas(64) float values[SPAN * COLUMNS];
    const u8 *rows[SPAN];
} Square;

INLINE void lay_rows(Square *square, int kind) {
    for (int j = 0; j < SPAN; j++) square->rows[j] = (const u8 *)square->values + j * COLUMNS * size_of(kind);
}

// Converts `width` values of each row from `at` on to floats, and pads them with zeros.
static void widen_rows(Square *out, int kind, Rows rows, i64 count, i64 at, i64 width) {
    for (i64 j = 0; j < count; j++) {
        u8 padded[4 * COLUMNS];
        const u8 *row = rows[j] + at * size_of(kind);
        if (width < COLUMNS) row = memcpy(memset(padded, 0, sizeof padded), row, width * size_of(kind));
        UNROLL for (int i = 0; i < COLUMNS; i += LANES) save(out->values + j * COLUMNS + i, load_as(kind, row, i));
    }
}

// out[i][j] = keys[j][at + i], in values of `size` bytes. Each 16 bytes of a vector transpose a small square.
INLINE void transpose(int size, u8 *out, Rows keys, i64 at, i64 width, Coming *coming) {
    const int side = 16 / size, rounds = size == 2 ? 3 : 2, squares = SPAN * COLUMNS * size / (side * 4 * LANES);
    for (i64 j = 0, done = 0; j < SPAN; j += side * LANES / 4)
        for (i64 i = 0; i + side <= width; i += side) {
            vi v[8], mixed[8];
            if (done++ % (squares / TURNS) == 0) prefetch_turn(coming);
            UNROLL for (int k = 0; k < side; k++) v[k] = load_sixteens(keys + j + k, side, (at + i) * size);
            UNROLL for (int round = 0; round < rounds; round++) {
                UNROLL for (int k = 0; k < side; k++) mixed[k] = interleave(v[k / 2], v[k / 2 + side / 2], size, k % 2);
                UNROLL for (int k = 0; k < side; k++) v[k] = mixed[k];
            }
            UNROLL for (int k = 0; k < side; k++) save((float *)(out + ((i + k) * SPAN + j) * size), (vf)v[k]);
        }
    for (i64 i = width / side * side; i < width; i++)
        for (i64 j = 0; j < SPAN; j++) memcpy(out + (i * SPAN + j) * size, keys[j] + (at + i) * size, size);
}

// The working memory of one task.
typedef struct {
    _Alignas(64) float scores[QUERIES][PART + SPAN];  // the last span is for the nodes of a tree
    Square stored, widened;
    const float *queries[QUERIES];
    float *score_rows[QUERIES];
    const u8 *keys[PART + SPAN];  // the last span is for the nodes of a tree
    i64 count, dim;               // the number of queries, and their width
    int kind;
} Scoring;

// Scores the keys from `first` to `stop`. Whole spans must be readable.
static void score_keys(Scoring *s, i64 first, i64 stop, Queue *queue) {
    int widens = s->kind != F32 && s->count >= WIDEN_FROM;
    lay_rows(&s->stored, s->kind), lay_rows(&s->widened, F32);
    for (i64 q = 0; q < s->count; q++) s->score_rows[q] = s->scores[q];
    for (i64 span = first / SPAN * SPAN; span < stop; span += SPAN) {
        Coming coming = next_coming(queue, (1 + calls_for(s->count, SPAN)) * CEIL_DIV(s->dim, COLUMNS));
        for (i64 at = 0; at < s->dim; at += COLUMNS) {
            i64 width = MIN(COLUMNS, s->dim - at);
            if (s->kind == F32) transpose(4, (u8 *)s->stored.values, s->keys + span, at, width, &coming);
            else transpose(2, (u8 *)s->stored.values, s->keys + span, at, width, &coming);
            if (widens) widen_rows(&s->widened, s->kind, s->stored.rows, width, 0, SPAN);
            Sums sums = {s->score_rows, s->queries, (widens ? &s->widened : &s->stored)->rows, span, at, 0, 0, width, at > 0};
            add_products(widens ? F32 : s->kind, sums, 0, s->count, MIN(SPAN, stop - span), &coming);
        }
    }
}
