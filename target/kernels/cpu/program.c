// Replays recorded operations on one thread pool. This is the only file compiled: it includes the kernels.
#include <setjmp.h>

#include "attention.c"
#include "deepseek.c"
#include "indexer.c"
#include "linear.c"
#include "pool.c"
#include "recurrent.c"
#include "router.c"
#include "rows.c"
#include "sample.c"
#include "trees.c"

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

static const Op *end_of_program;

static const Op *next_alike(const Op *op) {
    for (const Op *next = op + 1; next < end_of_program; next++)
        if (next->run == op->run) return next;
    return NULL;
}

// Returns 0, or 1 when memory ran out.
int run(const Op *ops, i64 count, int threads) {
    pthread_mutex_lock(&running);
    if (setjmp(out_of_memory)) {
        pthread_mutex_unlock(&running);
        return 1;
    }
    end_of_program = ops + count;
    set_threads(threads);
    announce();  // so that the workers are up by the first job; an empty program just keeps them up
    for (i64 i = 0; i < count; i++) {
        buffers_taken = 0;
        ops[i].run(&ops[i]);
    }
    pthread_mutex_unlock(&running);
    return 0;
}

// Whether products of bfloat16 pairs are faster here than those of floats. Intel's CPUs have them at half the speed.
int multiplies_bf16(void) {
#ifdef BF16_DOT
    return __builtin_cpu_is("amd") && __builtin_cpu_supports("avx512bf16");
#else
    return 0;
#endif
}
