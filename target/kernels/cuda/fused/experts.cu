// Routed experts in IQ2_XXS, IQ3_XXS or Q2_K, times inputs in 8 bits, on integer tensor cores.
//
// A warp multiplies two bands of eight rows (../upload.py) by one tile of the (row, choice) pairs that chose an expert.
// Lane 4g + t decodes two neighbouring rows: of every 32 weights, the eight from 8t on. A run of 256 is summed exactly,
// in integers, and the runs are added in order, so the bits depend on no other pair.
//
// It is also C. With EMULATED set, warp.h runs it on a CPU. The other settings are the type's name, SIZE (a block's
// bytes), PAIRS (in a tile), GATED, LIMIT (of the SwiGLU, or 0), WARPS and AHEAD (runs that are prefetched).

typedef unsigned char u8;
typedef unsigned int u32;

#ifdef EMULATED
#include "warp.h"
#else
#define BLOCKS (PAIRS == 8 ? 24 / WARPS : PAIRS == 16 ? 16 / WARPS : 1)  // that a multiprocessor's registers must hold
#define KERNEL extern "C" __global__ void __launch_bounds__(32 * WARPS, BLOCKS)
#define INLINE __device__ __forceinline__
extern __shared__ uint4 table[];

INLINE u32 prmt(u32 a, u32 b, u32 picks) {
    u32 out;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(out) : "r"(a), "r"(b), "r"(picks));
    return out;
}

INLINE void mma(int *c, const u32 *a, u32 b0, u32 b1) {
    asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

INLINE float from_half(u32 bits) {
    float out;
    asm("cvt.f32.f16 %0, %1;" : "=f"(out) : "h"((unsigned short)bits));
    return out;
}

INLINE void prefetch(const u8 *p) { asm volatile("prefetch.global.L2 [%0];" ::"l"(p)); }

// As in ../overlap.py.
INLINE void take_turn() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory");
#endif
}
#endif

#define UNROLLED(i, n) _Pragma("unroll") for (int i = 0; i < n; i++)
#define BAND_BYTES (8 * SIZE)  // of one run
#define COLUMNS (PAIRS / 8)

// The table has 256 lines of 256 bytes: copies of a codebook entry, then copies of the signs of seven bits. Each lane
// reads a copy of its own, in a bank of its own.
#define LOOK_UP(type, offset, half) (*(const type *)((const u8 *)(table + 8 * half) + (offset)))

// Word n of the blocks of a lane's two rows.
INLINE uint2 word(const u8 *rows, int n) { return __ldg((const uint2 *)(rows + 32 * n)); }

INLINE u32 of_row(uint2 both, int r) { return r ? both.y : both.x; }

// Reads the two words that a lane needs for the j-th 32 weights. Q2_K's 32s share theirs, so they are read as needed.
INLINE void fetch(uint2 *words, const u8 *rows, int j, int t) {
#if defined IQ2_XXS
    words[0] = word(rows, 2 * j), words[1] = word(rows, 2 * j + 1);
#elif defined IQ3_XXS
    words[0] = word(rows + 32 * (t >> 1), 2 * j), words[1] = word(rows, 16 + j);
#endif
}

INLINE u32 line_of_byte(u32 bits, int byte, u32 copy) { return prmt(bits, copy, 0x5504 | byte << 4); }

INLINE u32 line_of_signs(u32 bits, int t, u32 copy) {
    return (__funnelshift_r(bits, bits, 7 * t + 24) & 0x7f00) | copy;
}

// Negates the bytes whose mask is 255. None is zero, so nothing carries, and the factor divides the mask by 255.
INLINE u32 negated(u32 levels, u32 mask) { return (levels ^ mask) + mask * 0xfefefeffu; }

// Gives a lane its eight weights of the j-th 32 of a row, and returns the scale of those 32.
INLINE int decode(const uint2 *words, const u8 *rows, int j, int r, int lane, uint2 levels, u32 *low, u32 *high) {
    const int t = lane & 3;
#if defined IQ2_XXS  // there are three levels, so a nibble picks a level with its sign
    const u32 picks = LOOK_UP(u32, line_of_byte(of_row(words[0], r), t, 4 * lane), 0) |
                      LOOK_UP(u32, line_of_signs(of_row(words[1], r), t, 4 * lane), 1);
    *low = prmt(levels.x, levels.y, picks), *high = prmt(levels.x, levels.y, picks >> 16);
    return of_row(words[1], r) >> 27 | 1;
#elif defined IQ3_XXS
    const uint2 signs = LOOK_UP(uint2, line_of_signs(of_row(words[1], r), t, 8 * (lane & 15)), 1);
    *low = negated(LOOK_UP(u32, line_of_byte(of_row(words[0], r), 2 * t & 2, 4 * lane), 0), signs.x);
    *high = negated(LOOK_UP(u32, line_of_byte(of_row(words[0], r), (2 * t & 2) + 1, 4 * lane), 0), signs.y);
    return of_row(words[1], r) >> 27 | 1;
#else  // a level times its scale fits a byte. What this returns is the minimum, in each byte.
    const u32 scales = of_row(word(rows, j / 2), r), byte = (2 * j & 2) + (t >> 1);
    const u32 scale = prmt(scales & 0x0f0f0f0f, 0, 0x4440 | byte);
    *low = (of_row(word(rows + 64 * t, 4 + j / 4 * 8), r) >> 2 * (j & 3) & 0x03030303) * scale;
    *high = (of_row(word(rows + 64 * t, 5 + j / 4 * 8), r) >> 2 * (j & 3) & 0x03030303) * scale;
    return prmt(scales >> 4 & 0x0f0f0f0f, 0, 0x1111 * byte);
#endif
}

// out[pair] is the expert's matrix times inputs[pair / share], or if GATED the SwiGLU of that product's two halves.
KERNEL experts(float *out, const int *tiles, const uint4 *levels, const float *scales, const u8 *data,
               const uint4 *book, int outputs, int runs, int share) {
    const int lane = threadIdx.x & 31, g = lane >> 2, t = lane & 3, warp = blockIdx.x * WARPS + (threadIdx.x >> 5);
#ifndef Q2_K
    for (int i = threadIdx.x; i < 4096; i += 32 * WARPS) table[i] = __ldg(book + i / 8);
    __syncthreads();
#endif
    take_turn();
    const int first = warp * (GATED ? 8 : 16), second = GATED ? outputs + first : first + 8;
    if ((int)blockIdx.y >= tiles[0] || first >= outputs) return;
    const int *tile = tiles + 1 + blockIdx.y * (1 + PAIRS);
    const long long row = (long long)tile[0] * (GATED ? 2 : 1) * outputs + (g < 4 ? first : second);
    const u8 *rows = data + row * runs * SIZE + 8 * (g & 3);
    const int line = min(128 * (lane & 15), BAND_BYTES - 1) - 8 * (g & 3);  // the one that this lane prefetches
    uint2 words[8][2];
    UNROLLED(j, 8) fetch(words[j], rows, j, t);
    for (int run = 1; run < min(1 + AHEAD, runs); run++) prefetch(rows + run * BAND_BYTES + line);
    // IQ2_XXS's signed levels follow the table. If all lanes had one copy, the compiler would move it for each use.
    const uint2 signed_levels = __ldg((const uint2 *)(book + 512) + t);

    // A lane reads the inputs of pair g, and sums for pairs 2t and 2t + 1. An empty place reads the first row's.
    int inputs[COLUMNS], scaled[COLUMNS][2];
    float sums[COLUMNS][4] = {{0}};
    UNROLLED(n, COLUMNS) {
        inputs[n] = max(tile[1 + 8 * n + g] - 1, 0) / share * runs * 16 + t;
        UNROLLED(i, 2) scaled[n][i] = max(tile[1 + 8 * n + 2 * t + i] - 1, 0) / share * runs;
    }
    _Pragma("unroll 1") for (int run = 0; run < runs; run++) {
        const u8 *next = rows + (run + 1 < runs ? BAND_BYTES : 0);
        prefetch(rows + min(1 + AHEAD, runs - 1 - run) * BAND_BYTES + line);
        int totals[COLUMNS][4] = {{0}};
#ifdef Q2_K
        int minimums[COLUMNS][4] = {{0}};
#endif
        UNROLLED(j, 8) {
            u32 a[4];
            int scale[2];
            UNROLLED(r, 2) scale[r] = decode(words[j], rows, j, r, lane, signed_levels, a + r, a + 2 + r);
            fetch(words[j], next, j, t);
            UNROLLED(n, COLUMNS) {
                const uint4 x = (levels + inputs[n])[j / 2 * 4];
                const u32 b0 = j & 1 ? x.z : x.x, b1 = j & 1 ? x.w : x.y;
#ifdef Q2_K
                const u32 least[4] = {(u32)scale[0], (u32)scale[1], (u32)scale[0], (u32)scale[1]};
                mma(totals[n], a, b0, b1);
                mma(minimums[n], least, b0, b1);
#else
                int c[4] = {0};
                mma(c, a, b0, b1);
                UNROLLED(i, 4) totals[n][i] += c[i] * scale[i / 2];
#endif
            }
        }
        UNROLLED(n, COLUMNS) UNROLLED(i, 4) {
#ifdef Q2_K
            const u32 both = of_row(word(rows, 20), i / 2);
            const float total = fmaf(totals[n][i], from_half(both), minimums[n][i] * -from_half(both >> 16));
#else
            const u32 both = __ldg((const u32 *)(rows + 8 * (SIZE - 2) - 4 * (g & 3)));
            const float total = totals[n][i] * from_half(both >> 16 * (i / 2));
#endif
            sums[n][i] = fmaf(total, scales[scaled[n][i & 1]], sums[n][i]);
        }
        rows = next, levels += 16, scales++;
    }
    UNROLLED(n, COLUMNS) UNROLLED(i, 4) {
#ifdef Q2_K
        float sum = sums[n][i];
#else
        float sum = sums[n][i] * (SIZE == 66 ? 0.125f : 0.25f);
#endif
        const float limit = LIMIT;  // sum - sum turns an infinity into a NaN, which the bounds would hide
        if (limit) sum = fminf(g < 4 ? sum : fmaxf(sum, -limit), limit) + (sum - sum);
        if (GATED) sum = sum / (1 + expf(-sum)) * __shfl_xor_sync(0xffffffff, sum, 16);
        const int pair = tile[1 + 8 * n + 2 * t + (i & 1)] - 1;
        if (pair >= 0 && (!GATED || g < 4)) out[(long long)pair * outputs + first + 2 * g + i / 2] = sum;
    }
}
