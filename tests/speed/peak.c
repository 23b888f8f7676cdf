// The most multiply-adds that a core can do, in registers alone. Each function returns how many it did.
// The compiler's -march=native chooses the instructions, so the limit is the CPU's, whichever kernels run.
#include <stdint.h>

#define SUMS 12  // independent, and enough to hide each instruction's latency

#if defined(__AVX512BW__)
#define BYTES 64
#define X86(name) _mm512_##name
#elif defined(__AVX2__)
#define BYTES 32
#define X86(name) _mm256_##name
#else
#define BYTES 16
#endif
typedef float floats __attribute__((vector_size(BYTES)));
typedef long long integers __attribute__((vector_size(BYTES)));

#if defined(__x86_64__)
#include <immintrin.h>
#define OPAQUE(x) __asm__ volatile("" : "+v"(x))
#else
#include <arm_neon.h>
#define OPAQUE(x) __asm__ volatile("" : "+w"(x))
#endif

#define PROBE(name, type, each, step)                               \
    double name(int64_t rounds) {                                   \
        type sums[SUMS] = {0}, a = {0}, b = {0};                    \
        OPAQUE(b);                                                  \
        for (int64_t round = 0; round < rounds; round++)            \
            _Pragma("GCC unroll 12") for (int i = 0; i < SUMS; i++) { \
                OPAQUE(a);                                          \
                type sum = sums[i];                                 \
                sum = (type)(step);                                 \
                OPAQUE(sum);                                        \
                sums[i] = sum;                                      \
            }                                                       \
        return (double)rounds * SUMS * (each);                      \
    }

PROBE(float32, floats, BYTES / 4, sum + a * b)

#if defined(__AVX512BF16__)
PROBE(bfloat16, floats, BYTES / 2, _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b))
#endif

#if defined(__AVX512VNNI__)
PROBE(int8, integers, BYTES, X86(dpbusd_epi32)(sum, a, b))
#elif defined(__AVXVNNI__)
PROBE(int8, integers, BYTES, _mm256_dpbusd_avx_epi32(sum, a, b))
#elif defined(X86)
PROBE(int8, integers, BYTES, X86(add_epi16)(sum, X86(maddubs_epi16)(a, b)))
#elif defined(__ARM_FEATURE_DOTPROD)
PROBE(int8, integers, BYTES, vdotq_s32((int32x4_t)sum, (int8x16_t)a, (int8x16_t)b))
#endif
