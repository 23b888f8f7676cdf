// Replays recorded operations on one thread pool. This is the only file compiled: it includes the kernels.
#include <pthread.h>
#include <sched.h>
#include <setjmp.h>
#include <stdatomic.h>
#include <time.h>

#include "attention.c"
#include "indexer.c"
#include "linear.c"
#include "rows.c"
#include "sample.c"
#include "trees.c"

#define MAX_THREADS 256
#define IDLE_NS 2000000  // workers spin across the Python between two steps, then sleep

// Each thread has a contiguous share of a job, so that it streams through memory, and then takes what is left of
// the others' shares. A thread that loses its core therefore delays one task at most.
static struct {
    struct { _Alignas(128) _Atomic uint64_t range; } share[MAX_THREADS];  // next task << 32 | end
    _Alignas(128) _Atomic i64 pending;
    _Alignas(128) Task *task;
    const void *context;
    _Alignas(128) _Atomic uint64_t jobs;
    _Atomic int threads, sleepers;
    int started;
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

static void work(int self) {
    i64 done = 0;
    for (int threads = pool.threads, i = 0; i < threads; i++) {
        _Atomic uint64_t *range = &pool.share[(self + i) % threads].range;
        for (uint64_t seen = *range; seen >> 32 < (uint32_t)seen;) {
            // The owner takes from the front, others from the back. A claim keeps the job alive: read it after.
            if (!atomic_compare_exchange_weak(range, &seen, i ? seen - 1 : seen + (1ULL << 32))) continue;
            pool.task(pool.context, i ? (uint32_t)seen - 1 : seen >> 32);
            done++;
            seen = *range;
        }
    }
    if (done) pool.pending -= done;
}

static void *worker(void *argument) {
    int self = (int)(intptr_t)argument;
    for (uint64_t seen = 0;;) {
        i64 since = 0;
        for (i64 spins = 0; pool.jobs == seen || self >= pool.threads; spins++) {
            relax(spins);
            if (spins % 256 != 255) continue;
            if (!since) since = now_ns();
            if (now_ns() - since < IDLE_NS) continue;
            pthread_mutex_lock(&sleeping);
            pool.sleepers += self < pool.threads;
            if (pool.jobs == seen || self >= pool.threads) pthread_cond_wait(&wake, &sleeping);
            pthread_mutex_unlock(&sleeping);
            since = 0;
        }
        seen = pool.jobs;
        work(self);
    }
    return NULL;
}

static void wake_workers(void) {
    pthread_mutex_lock(&sleeping);
    pool.sleepers = 0;
    pthread_cond_broadcast(&wake);
    pthread_mutex_unlock(&sleeping);
}

static void announce(void) {
    pool.jobs++;
    if (pool.sleepers) wake_workers();
}

static int thread_count(void) { return pool.threads; }

static void parallel(Task *task, const void *context, i64 count) {
    int threads = pool.threads;
    if (threads == 1 || count == 1) {
        for (i64 i = 0; i < count; i++) task(context, i);
        return;
    }
    pool.task = task;
    pool.context = context;
    pool.pending = count;
    for (int t = 0; t < threads; t++) {
        uint64_t range = (uint64_t)(count * t / threads) << 32 | count * (t + 1) / threads;
        atomic_store_explicit(&pool.share[t].range, range, memory_order_release);
    }
    announce();
    work(0);
    for (i64 spins = 0; pool.pending; spins++) relax(spins);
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

// An operation's n-th request for scratch memory reuses the n-th buffer, which only grows.
static struct { void *data; size_t bytes; } buffers[8];
static int buffers_taken;
static jmp_buf out_of_memory;

static void *scratch(size_t bytes) {
    __typeof__(buffers[0]) *buffer = &buffers[buffers_taken++];
#ifdef __SANITIZE_ADDRESS__  // the sanitizer guards only the end of an allocation
    size_t room = bytes;
    buffer->bytes = 0;
#else
    size_t room = 2 * bytes;
#endif
    if (bytes > buffer->bytes) {
        free(buffer->data);
        buffer->data = NULL;
        buffer->bytes = 0;
        if (posix_memalign(&buffer->data, 128, room)) longjmp(out_of_memory, 1);
        buffer->bytes = room;
    }
    return buffer->data;
}

// Returns 0, or 1 when memory ran out.
int run(const Op *ops, i64 count, int threads) {
    pthread_mutex_lock(&running);
    if (setjmp(out_of_memory)) {
        pthread_mutex_unlock(&running);
        return 1;
    }
    set_threads(threads);
    announce();  // so that the workers are up by the first job; an empty program just keeps them up
    for (i64 i = 0; i < count; i++) {
        buffers_taken = 0;
        ops[i].run(&ops[i]);
    }
    pthread_mutex_unlock(&running);
    return 0;
}
