// The thread pool.
//
// A cache line can take 300 ns to pass between two cores, and a step has hundreds of jobs. So all that a thread needs to
// begin a job and to report on it lies in one line of its own.
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <time.h>

#include "core.h"

#define MAX_THREADS 256
#define IDLE_NS 2000000  // workers spin across the Python between two steps, then sleep
#define MOST_AHEAD 16384  // bytes of a context that a worker asks for at once
#define IDLE_BYTES (512 << 10)  // of the next product's weights, which an idle worker fetches into its own cache

#define PEEK(x) atomic_load_explicit(&(x), memory_order_relaxed)
#define POST(x, value) atomic_store_explicit(&(x), value, memory_order_release)

// Each thread has a contiguous share of a job, so that it streams through memory, and then takes what is left of
// the others' shares. A thread that loses its core therefore delays one task at most.
typedef struct {
    _Alignas(128) _Atomic uint64_t range;  // next task << 32 | end
    _Atomic i64 unfinished, job, bytes, coming_bytes;
    const char *_Atomic context, *_Atomic coming;
    Task *task;
} Share;

static struct {
    Share shares[MAX_THREADS];
    _Alignas(128) _Atomic int threads, sleepers;
    int started;
    _Alignas(128) i64 jobs, coming_bytes;
    const char *coming;
} pool;

static pthread_mutex_t running = PTHREAD_MUTEX_INITIALIZER, sleeping = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t wake = PTHREAD_COND_INITIALIZER;

INLINE void relax(i64 spins) {
    if (spins % 1024 == 1023) sched_yield();
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

static i64 now_ns(void) {
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return t.tv_sec * 1000000000LL + t.tv_nsec;
}

// The caller of a job has its `own` context, and a worker has none.
static void work(int self, const void *own) {
    for (int threads = pool.threads, i = 0; i < threads; i++) {
        Share *share = &pool.shares[(self + i) % threads];
        i64 done = 0;
        for (uint64_t seen = share->range; seen >> 32 < (uint32_t)seen;) {
            // The owner takes from the front, others from the back. A claim keeps the job alive: read it after.
            if (!atomic_compare_exchange_weak(&share->range, &seen, i ? seen - 1 : seen + (1ULL << 32))) continue;
            share->task(own ? own : PEEK(share->context), i ? (uint32_t)seen - 1 : seen >> 32);
            done++;
            seen = share->range;
        }
        if (done) share->unfinished -= done;
    }
}

static void *worker(void *argument) {
    int self = (int)(intptr_t)argument;
    Share *share = &pool.shares[self];
    const char *coming = NULL;
    for (i64 seen = 0, fetched = 0;;) {
        i64 since = 0;
        if (coming != PEEK(share->coming)) coming = PEEK(share->coming), fetched = 0;
        for (i64 bytes = PEEK(share->coming_bytes); fetched < bytes && share->job == seen; fetched += 64)
            __builtin_prefetch(coming + fetched, 0, 2);
        for (i64 spins = 0; share->job == seen; spins++) {
            relax(spins);
            if (spins % 256 != 255) continue;
            if (!since) since = now_ns();
            if (now_ns() - since < IDLE_NS) continue;
            pthread_mutex_lock(&sleeping);
            pool.sleepers += self < pool.threads;
            if (share->job == seen) pthread_cond_wait(&wake, &sleeping);
            pthread_mutex_unlock(&sleeping);
            since = 0;
        }
        seen = share->job;
        const char *context = PEEK(share->context);
        for (i64 at = 0, bytes = MIN(PEEK(share->bytes), MOST_AHEAD); at < bytes; at += 64) __builtin_prefetch(context + at);
        work(self, NULL);
    }
    return NULL;
}

static void wake_workers(void) {
    pthread_mutex_lock(&sleeping);
    pool.sleepers = 0;
    pthread_cond_broadcast(&wake);
    pthread_mutex_unlock(&sleeping);
}

// A worker that falls asleep just now misses this job, which the others then finish, and is woken for the next.
static void announce(void) {
    pool.jobs++;
    for (int t = 1; t < pool.threads; t++) POST(pool.shares[t].job, pool.jobs);
    if (pool.sleepers) wake_workers();
}

static int thread_count(void) { return pool.threads; }

static void prefetch_when_idle(const void *weights, i64 bytes) { pool.coming = weights, pool.coming_bytes = bytes; }

static void parallel_on(Task *task, const void *own, const void *shared, i64 bytes, i64 count) {
    int threads = pool.threads;
    if (threads == 1 || count == 1) {
        for (i64 i = 0; i < count; i++) task(own, i);
        return;
    }
    for (int t = 0; t < threads; t++) {
        Share *share = &pool.shares[t];
        i64 first = count * t / threads, stop = count * (t + 1) / threads;
        i64 coming = pool.coming_bytes / threads;
        share->task = task;
        POST(share->coming, (const char *)((intptr_t)pool.coming + t * coming)), POST(share->coming_bytes, MIN(coming, IDLE_BYTES));
        POST(share->context, shared), POST(share->bytes, bytes), POST(share->unfinished, stop - first);
        POST(share->range, (uint64_t)first << 32 | stop);
        POST(share->job, pool.jobs + 1);
    }
    pool.jobs++;
    if (pool.sleepers) wake_workers();
    work(0, own);
    for (int t = 0; t < threads; t++)
        for (i64 spins = 0; pool.shares[t].unfinished; spins++) relax(spins);
}

static void set_threads(int threads) {
    threads = MAX(1, MIN(threads, MAX_THREADS));
    if (threads == pool.threads) return;
    for (pthread_t id; pool.started + 1 < threads; pool.started++) {
        if (pthread_create(&id, NULL, worker, (void *)(intptr_t)(pool.started + 1))) break;
        pthread_detach(id);
    }
    pool.threads = MIN(threads, pool.started + 1);
    wake_workers();
}

// A forked child has none of the workers.
static void forget_workers(void) {
    memset(&pool, 0, sizeof pool);
    pthread_mutex_init(&running, NULL);
    pthread_mutex_init(&sleeping, NULL);
    pthread_cond_init(&wake, NULL);
}

__attribute__((constructor)) static void on_load(void) { pthread_atfork(NULL, NULL, forget_workers); }
