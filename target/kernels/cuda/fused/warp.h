// Enough of CUDA to run experts.cu on a CPU. Each thread of a block is a coroutine, and yields wherever it must wait
// for others. `mma` takes its fragments as CUTLASS describes them for this instruction.

#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#define KERNEL static void
#define INLINE static inline
#define THREADS (32 * WARPS)
#define STACK_BYTES (64 << 10)
#define __ldg(p) (*(p))

typedef struct { u32 x, y; } uint2;
typedef struct { u32 x, y, z, w; } uint4;
typedef struct { float *out; const int *tiles; const uint4 *levels; const float *scales; const u8 *data;
                 const uint4 *book; int outputs, runs, share; } Arguments;

KERNEL experts(float *, const int *, const uint4 *, const float *, const u8 *, const uint4 *, int, int, int);

static __thread uint2 threadIdx, blockIdx;
static __thread uint4 *table;
static __thread struct {
    Arguments arguments;
    ucontext_t scheduler, threads[THREADS];
    int finished[THREADS], turns[THREADS];
    u32 offered[2][THREADS][6];  // by the parity of the turn, as a lane may offer again before the last has read
    char stacks[THREADS][STACK_BYTES];
} *block;

INLINE int min(int a, int b) { return a < b ? a : b; }
INLINE int max(int a, int b) { return a > b ? a : b; }
INLINE u32 __funnelshift_r(u32 low, u32 high, u32 by) { return ((unsigned long long)high << 32 | low) >> by % 32; }
INLINE void prefetch(const u8 *p) { (void)*(volatile const u8 *)p; }
INLINE void take_turn(void) {}
INLINE void __syncthreads(void) { swapcontext(&block->threads[threadIdx.x], &block->scheduler); }

INLINE float from_half(u32 bits) {
    const int exponent = bits >> 10 & 31, fraction = bits & 1023;
    const float size = exponent == 31 ? (fraction ? NAN : INFINITY)
                                      : ldexpf(fraction + (exponent ? 1024 : 0), max(exponent, 1) - 25);
    return bits & 0x8000 ? -size : size;
}

INLINE u32 prmt(u32 a, u32 b, u32 picks) {
    u32 out = 0;
    for (int i = 0; i < 4; i++, picks >>= 4) {
        const u8 byte = ((unsigned long long)b << 32 | a) >> 8 * (picks & 7);
        out |= (u32)(picks & 8 ? (byte & 128 ? 255 : 0) : byte) << 8 * i;
    }
    return out;
}

// Offers up to six words to the warp, and returns those of all its lanes.
static u32 (*exchange(const void *words, size_t bytes))[6] {
    u32(*offered)[6] = block->offered[block->turns[threadIdx.x]++ & 1];
    memcpy(offered[threadIdx.x], words, bytes);
    __syncthreads();
    return offered + threadIdx.x / 32 * 32;
}

INLINE float __shfl_xor_sync(u32 lanes, float value, int mask) {
    memcpy(&value, exchange(&value, 4)[threadIdx.x % 32 ^ mask], 4);
    return value;
}

// m16n8k32: c[16, 8] += a[16, 32] . b[32, 8], in signed bytes.
INLINE void mma(int *c, const u32 *a, u32 b0, u32 b1) {
    const u32 mine[6] = {a[0], a[1], a[2], a[3], b0, b1};
    u32(*lanes)[6] = exchange(mine, sizeof mine);
    for (int i = 0; i < 4; i++) {
        const int row = threadIdx.x % 32 / 4 + i / 2 * 8, column = threadIdx.x % 4 * 2 + i % 2;
        for (int k = 0; k < 32; k++) {
            const u32 left = lanes[row % 8 * 4 + k % 16 / 4][row / 8 + k / 16 * 2];
            const u32 right = lanes[column * 4 + k % 16 / 4][4 + k / 16];
            c[i] += (signed char)(left >> k % 4 * 8) * (signed char)(right >> k % 4 * 8);
        }
    }
}

static void thread(void) {
    const Arguments a = block->arguments;
    experts(a.out, a.tiles, a.levels, a.scales, a.data, a.book, a.outputs, a.runs, a.share);
    block->finished[threadIdx.x] = 1;
}

// Runs a grid of blocks, with the arguments as the driver takes them: the address of each.
void launch(u32 across, u32 down, u32 shared_bytes, void **each) {
    block = malloc(sizeof *block), table = malloc(shared_bytes);
    block->arguments = (Arguments){*(void **)each[0], *(void **)each[1], *(void **)each[2], *(void **)each[3],
                                   *(void **)each[4], *(void **)each[5], *(int *)each[6], *(int *)each[7],
                                   *(int *)each[8]};
    for (u32 n = 0; n < across * down; n++) {
        blockIdx = (uint2){n % across, n / across};
        memset(table, 0xff, shared_bytes);
        for (int i = 0; i < THREADS; i++) {
            ucontext_t *context = &block->threads[i];
            getcontext(context);
            context->uc_stack = (stack_t){.ss_sp = block->stacks[i], .ss_size = STACK_BYTES};
            context->uc_link = &block->scheduler;
            makecontext(context, thread, 0);
            block->finished[i] = block->turns[i] = 0;
        }
        for (int running = 1; running;)
            for (running = 0, threadIdx.x = 0; threadIdx.x < THREADS; threadIdx.x++)
                if (!block->finished[threadIdx.x])
                    running = 1, swapcontext(&block->scheduler, &block->threads[threadIdx.x]);
    }
    free(block), free(table);
}
