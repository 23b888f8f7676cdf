// What every kernel shares: tensor views, recorded operations, the thread pool and scratch memory.
#pragma once
#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define CEIL_DIV(a, b) (((a) + (b) - 1) / (b))
#ifdef __clang__  // which would otherwise unroll before it has inlined, and so before it knows the count
#define UNROLL _Pragma("clang loop unroll(full)")
#define NO_UNROLL _Pragma("clang loop unroll(disable)")
#else
#define UNROLL _Pragma("GCC unroll 16")
#define NO_UNROLL _Pragma("GCC unroll 1")
#endif

typedef int64_t i64;

// A tensor as [rows, heads, dim]. Strides are in bytes; `dim` is contiguous; `data` is null when absent.
typedef struct {
    char *data;
    i64 rows, heads, dim, row_stride, head_stride;
} View;

// One recorded call. program.py writes this layout. `view[0]` is the result.
typedef struct Op {
    void (*run)(const struct Op *);
    View view[8];
    double arg[5];
} Op;

INLINE float *floats(const View *v, i64 row, i64 head) {
    return (float *)(v->data + row * v->row_stride + head * v->head_stride);
}

INLINE i64 *ints(const View *v, i64 row) { return (i64 *)(v->data + row * v->row_stride); }

// Fetches floats that are about to be written. If another core has read them last, every later store would wait.
INLINE void prefetch_outputs(float *p, i64 count) {
    for (i64 i = 0; i < count; i += 16) __builtin_prefetch(p + i, 1);
}

// Runs task(context, 0..count-1) on the pool. Tasks own disjoint outputs, so no result depends on who ran what.
// A line that one core has written moves to the next core that reads it, so the caller may keep its `own` copy of the
// context. The workers prefetch `bytes` of theirs, as following its pointers would fetch one line after another.
typedef void Task(const void *context, i64 index);
static void parallel_on(Task *task, const void *own, const void *shared, i64 bytes, i64 count);
INLINE void parallel(Task *task, const void *context, i64 count) { parallel_on(task, context, context, sizeof(Op), count); }
static int thread_count(void);

// Names the weights that will be read next. After each later job, a worker fetches the start of its share of them.
static void prefetch_when_idle(const void *weights, i64 bytes);

// Returns the next operation after this one that calls the same function, or null.
static const Op *next_alike(const Op *op);

// Memory that lasts until the running operation returns. Tasks must not call it.
static void *scratch(size_t bytes);

// As `parallel`, but stays on this thread when `work` (in elements) would not repay waking the others.
INLINE void spread(Task *task, const void *context, i64 count, i64 work) {
    if (work >= 4096) parallel(task, context, count);
    else for (i64 i = 0; i < count; i++) task(context, i);
}
