// Vector arithmetic for each instruction set. The compiler's flags choose one; all else is written once.
// Builds use -ffp-contract=off, so a multiply and an add fuse only where `mul_add` says so.
#pragma once
#include "core.h"

#if defined(ISA_AVX512)
#define LANES 16
#elif defined(ISA_AVX2)
#define LANES 8
#else
#define LANES 4
#endif
#if LANES > 4 && !defined(EMULATED)  // the tests emulate the sets that their CPU lacks
#include <immintrin.h>
#elif defined(ISA_NEON)
#include <arm_neon.h>
#endif

typedef float vf __attribute__((vector_size(4 * LANES)));
typedef int32_t vi __attribute__((vector_size(4 * LANES)));
typedef uint32_t vu __attribute__((vector_size(4 * LANES)));
typedef uint16_t vs __attribute__((vector_size(4 * LANES)));
typedef uint8_t vb __attribute__((vector_size(4 * LANES)));
typedef uint16_t vh __attribute__((vector_size(2 * LANES)));
typedef float vf4 __attribute__((vector_size(16)));

// Pins a value in a register here. Otherwise compilers load it again for each use, or regroup an integer sum into
// a tree that spills.
#if LANES > 4 && !defined(EMULATED)
#define IN_REGISTER(x) __asm__("" : "+v"(x))
#else
#define IN_REGISTER(x)
#endif

// Sends a vector through memory, from where a lane is broadcast without a shuffle.
#define IN_MEMORY(x) __asm__("" : "+m"(x))

// Calls f(n, ...) with n as a constant, so that its loops unroll.
#define UP_TO_THREE(n, f, ...) ((n) >= 3 ? f(3, __VA_ARGS__) : (n) == 2 ? f(2, __VA_ARGS__) : f(1, __VA_ARGS__))

INLINE vf splat(float x) { return x - (vf){0}; }
INLINE vi splat_bits(const void *p) { int32_t x; memcpy(&x, p, 4); return x + (vi){0}; }
INLINE vf load(const void *p) { vf v; memcpy(&v, p, sizeof v); return v; }
INLINE void save(float *p, vf v) { memcpy(p, &v, sizeof v); }
INLINE vf pick(vi mask, vf yes, vf no) { return (vf)((mask & (vi)yes) | (~mask & (vi)no)); }
INLINE vf absolute(vf v) { return (vf)((vi)v & 0x7fffffff); }
INLINE vu load_u16(const void *p) { vh h; memcpy(&h, p, sizeof h); return __builtin_convertvector(h, vu); }

// Lane i takes lane i ^ distance.
INLINE vf across(vf v, int distance) {
#ifdef __clang__
    vf other;
    UNROLL for (int i = 0; i < LANES; i++) other[i] = v[i ^ distance];
    return other;
#else
    static const int32_t lanes[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return __builtin_shuffle(v, (vi)load(lanes) ^ distance);
#endif
}

static __attribute__((noinline)) vf load_few(const float *p, i64 left, float fill) {
    vf v = splat(fill);
    if (left > 0) memcpy(&v, p, left * sizeof(float));
    return v;
}

static __attribute__((noinline)) void save_few(float *p, vf v, i64 left) {
    if (left > 0) memcpy(p, &v, left * sizeof(float));
}

// Loads the first `left` lanes, and sets the rest to `fill`.
INLINE vf load_some(const float *p, i64 left, float fill) {
    if (__builtin_expect(left >= LANES, 1)) return load(p);
    return load_few(p, left, fill);
}

INLINE void save_some(float *p, vf v, i64 left) {
    if (__builtin_expect(left >= LANES, 1)) return save(p, v);
    save_few(p, v, left);
}

// An infinity becomes a NaN, which no later step can turn into a number. Finite values keep their bits.
INLINE vf finite_or_nan(vf x) { return x - (x - x); }

// `larger` passes on a NaN in b, and may drop one in a. `larger_size` takes values with no sign, and passes on both.
#if defined(ISA_AVX512)
INLINE vf mul_add(vf a, vf b, vf c) { return (vf)_mm512_fmadd_ps((__m512)a, (__m512)b, (__m512)c); }
INLINE vf larger(vf a, vf b) { return (vf)_mm512_max_ps((__m512)a, (__m512)b); }
INLINE vf larger_size(vf a, vf b) { return (vf)_mm512_max_epu32((__m512i)a, (__m512i)b); }
INLINE vf load_f16(const void *p) { return (vf)_mm512_cvtph_ps(_mm256_loadu_si256(p)); }
INLINE vf load_bf16(const void *p) { return (vf)((vu)_mm512_cvtepu16_epi32(_mm256_loadu_si256(p)) << 16); }
INLINE vi load_i8(const void *p) { return (vi)_mm512_cvtepi8_epi32(_mm_loadu_si128(p)); }
INLINE vi look_up_bytes(vi table, vi index) { return (vi)_mm512_shuffle_epi8((__m512i)table, (__m512i)index); }
INLINE vi dot2(vi a, vi b) { return (vi)_mm512_madd_epi16((__m512i)a, (__m512i)b); }
INLINE vs dot2_bytes(vi w, vi x) { return (vs)_mm512_maddubs_epi16((__m512i)w, (__m512i)x); }
#ifdef ISA_VNNI
INLINE vi dot4(vi sum, vi w, vi x) { return (vi)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)w, (__m512i)x); }
#endif
#if defined(ISA_VNNI) && !defined(EMULATED)
#define BF16_DOT  // only some of these CPUs have it, so the compiler is not told of it: see `multiplies_bf16`
INLINE vf dot2_bf16(vf sum, vi w, vi x) { __asm__("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(w), "v"(x)); return sum; }
#endif
#elif defined(ISA_AVX2)
INLINE vf mul_add(vf a, vf b, vf c) { return (vf)_mm256_fmadd_ps((__m256)a, (__m256)b, (__m256)c); }
INLINE vf larger(vf a, vf b) { return (vf)_mm256_max_ps((__m256)a, (__m256)b); }
INLINE vf larger_size(vf a, vf b) { return (vf)_mm256_max_epu32((__m256i)a, (__m256i)b); }
INLINE vf load_f16(const void *p) { return (vf)_mm256_cvtph_ps(_mm_loadu_si128(p)); }
INLINE vf load_bf16(const void *p) { return (vf)((vu)_mm256_cvtepu16_epi32(_mm_loadu_si128(p)) << 16); }
INLINE vi load_i8(const void *p) { return (vi)_mm256_cvtepi8_epi32(_mm_loadl_epi64(p)); }
INLINE vi look_up_bytes(vi table, vi index) { return (vi)_mm256_shuffle_epi8((__m256i)table, (__m256i)index); }
INLINE vi dot2(vi a, vi b) { return (vi)_mm256_madd_epi16((__m256i)a, (__m256i)b); }
INLINE vs dot2_bytes(vi w, vi x) { return (vs)_mm256_maddubs_epi16((__m256i)w, (__m256i)x); }
#ifdef ISA_VNNI
INLINE vi dot4(vi sum, vi w, vi x) { return (vi)_mm256_dpbusd_avx_epi32((__m256i)sum, (__m256i)w, (__m256i)x); }
#endif
#elif defined(ISA_NEON)
INLINE vf mul_add(vf a, vf b, vf c) { return (vf)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b); }
INLINE vf larger(vf a, vf b) { return (vf)vmaxq_f32((float32x4_t)a, (float32x4_t)b); }
INLINE vf larger_size(vf a, vf b) { return larger(a, b); }
INLINE vf load_f16(const void *p) { return (vf)vcvt_f32_f16(vreinterpret_f16_u8(vld1_u8(p))); }
INLINE vf load_bf16(const void *p) { return (vf)vshll_n_u16(vreinterpret_u16_u8(vld1_u8(p)), 16); }
INLINE vi load_i8(const void *p) { return (vi)vmovl_s16(vget_low_s16(vmovl_s8(vget_low_s8((int8x16_t)splat_bits(p))))); }
INLINE vi look_up_bytes(vi table, vi index) { return (vi)vqtbl1q_u8((uint8x16_t)table, (uint8x16_t)index); }
INLINE vi dot4(vi sum, vi w, vi x) { return (vi)vdotq_s32((int32x4_t)sum, (int8x16_t)w, (int8x16_t)x); }
#else
INLINE vf mul_add(vf a, vf b, vf c) { return a * b + c; }
INLINE vf larger(vf a, vf b) { return pick(a > b, a, b); }
INLINE vf larger_size(vf a, vf b) { return pick((vi)a > (vi)b, a, b); }
INLINE vf load_f16(const void *p) {  // an infinity becomes a NaN
    vu h = load_u16(p), size = h & 0x7fff;
    return (vf)((h & 0x8000) << 16 | size << 13 | (vu)((vi)size >= 0x7c00)) * 0x1p112f;
}
INLINE vf load_bf16(const void *p) { return (vf)(load_u16(p) << 16); }
INLINE vi load_i8(const void *p) { const int8_t *b = p; return (vi){b[0], b[1], b[2], b[3]}; }
static __attribute__((noinline)) vi look_up_bytes(vi table, vi index) {
    vb found;
    for (int i = 0; i < 16; i++) found[i] = ((vb)table)[((vb)index)[i]];
    return (vi)found;
}
INLINE vi low_half(vi a) { return (vi)((vu)a << 16) >> 16; }
INLINE vi dot2(vi a, vi b) { return low_half(a) * low_half(b) + (a >> 16) * (b >> 16); }
INLINE vs as_signed(vs byte) { return (byte ^ 0x80) - 0x80; }
INLINE vs dot2_bytes(vi w, vi x) { return ((vs)w & 0xff) * as_signed((vs)x & 0xff) + ((vs)w >> 8) * as_signed((vs)x >> 8); }
#endif

// 16 bytes plus a bias, as the table of `look_up_bytes`.
INLINE vi byte_table(const int8_t *entries, uint8_t bias) {
    vb table;
    UNROLL for (int i = 0; i < LANES / 4; i++) memcpy((char *)&table + 16 * i, entries, 16);
    return (vi)(table + bias);
}

// Sums of weight bytes times input bytes, four to a lane. Without a dot product instruction they stay in two 16-bit
// halves until they are totalled. The weights are unsigned, but for Arm's instruction.
#if defined(ISA_VNNI) || defined(ISA_NEON)
#define HALF_SUMS 0
INLINE vi add_small(vi sum, vi w, vi x) { return dot4(sum, w, x); }
INLINE vi total_small(vi sum) { return sum; }
#else
#define HALF_SUMS 1
INLINE vi add_small(vi sum, vi w, vi x) { return (vi)((vs)sum + dot2_bytes(w, x)); }
INLINE vi total_small(vi sum) { return dot2(sum, 0x10001 + (vi){0}); }
#endif

// Within each 16 bytes, the low or high halves of a and b in turn, by values of `size` 2 or 4. `load_sixteens` takes
// those 16 bytes from every `step`-th of the rows.
#if defined(ISA_AVX512) || defined(ISA_AVX2)
#if LANES == 16
#define UNPACKED(half, bits) (vi)_mm512_unpack##half##_epi##bits((__m512i)a, (__m512i)b)
#else
#define UNPACKED(half, bits) (vi)_mm256_unpack##half##_epi##bits((__m256i)a, (__m256i)b)
#endif
INLINE vi interleave(vi a, vi b, int size, int high) {
    return size == 2 ? high ? UNPACKED(hi, 16) : UNPACKED(lo, 16) : high ? UNPACKED(hi, 32) : UNPACKED(lo, 32);
}

INLINE vi load_sixteens(const uint8_t *const *rows, int step, i64 at) {
#define SIXTEEN(n) _mm_loadu_si128((const void *)(rows[(n) * step] + at))
    __m256i low = _mm256_inserti128_si256(_mm256_castsi128_si256(SIXTEEN(0)), SIXTEEN(1), 1);
#if LANES == 16
    __m256i high = _mm256_inserti128_si256(_mm256_castsi128_si256(SIXTEEN(2)), SIXTEEN(3), 1);
    return (vi)_mm512_inserti64x4(_mm512_castsi256_si512(low), high, 1);
#else
    return (vi)low;
#endif
}
#else
#ifdef __clang__
#define SHUFFLE(type, ...) (vi)__builtin_shufflevector((type)a, (type)b, __VA_ARGS__)
#else
#define SHUFFLE(type, ...) (vi)__builtin_shuffle((type)a, (type)b, (type){__VA_ARGS__})
#endif
INLINE vi interleave(vi a, vi b, int size, int high) {
    if (size == 2) return high ? SHUFFLE(vs, 4, 12, 5, 13, 6, 14, 7, 15) : SHUFFLE(vs, 0, 8, 1, 9, 2, 10, 3, 11);
    return high ? SHUFFLE(vi, 2, 6, 3, 7) : SHUFFLE(vi, 0, 4, 1, 5);
}

INLINE vi load_sixteens(const uint8_t *const *rows, int step, i64 at) { return (vi)load(*rows + at); }
#endif

// The bits of the nearest 16-bit floats, with ties to even. What is too large becomes NaN.
INLINE vu to_f16s(vf x) {
    vf size = absolute(x);
    vu bits = (vu)size, normal = (bits + 0xfff + (bits >> 13 & 1) - (112u << 23)) >> 13;
    vu subnormal = (vu)(size + 0.5f) - (vu)splat(0.5f);  // a half's last place is 2^-24
    vf rounded = pick(size < 0x1p-14f, (vf)subnormal, (vf)normal);
    return (vu)pick(size < 65520.f, rounded, (vf)(0x7e00 + (vu){0})) | (vu)x >> 31 << 15;
}

INLINE vu to_bf16s(vf x) {
    vu bits = (vu)absolute(x), rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    return (vu)pick((vf)bits < 0x1.ffp127f, (vf)rounded, (vf)(0x7fc0 + (vu){0})) | (vu)x >> 31 << 15;
}

INLINE vf4 fold(vf v) {
    vf4 part[LANES / 4];
    memcpy(part, &v, sizeof v);
    UNROLL for (int i = 1; i < LANES / 4; i++) part[0] += part[i];
    return part[0];
}

INLINE float lane_sum(vf v) { vf4 s = fold(v); return (s[0] + s[1]) + (s[2] + s[3]); }

// The lane sums of four vectors at once.
INLINE vf4 lane_sums(const vf v[4]) {
#if LANES == 8 && !defined(EMULATED)
    vf low = (vf)_mm256_unpacklo_ps(v[0], v[1]) + (vf)_mm256_unpackhi_ps(v[0], v[1]);
    vf high = (vf)_mm256_unpacklo_ps(v[2], v[3]) + (vf)_mm256_unpackhi_ps(v[2], v[3]);
    return fold((vf)_mm256_shuffle_ps(low, high, 0x44) + (vf)_mm256_shuffle_ps(low, high, 0xee));
#else
    vf4 a = fold(v[0]), b = fold(v[1]), c = fold(v[2]), d = fold(v[3]);
    vf4 ab = (vf4){a[0], a[2], b[0], b[2]} + (vf4){a[1], a[3], b[1], b[3]};
    vf4 cd = (vf4){c[0], c[2], d[0], d[2]} + (vf4){c[1], c[3], d[1], d[3]};
    return (vf4){ab[0], ab[2], cd[0], cd[2]} + (vf4){ab[1], ab[3], cd[1], cd[3]};
#endif
}

INLINE float lane_max(vf v) {
    UNROLL for (int distance = LANES / 2; distance; distance /= 2) v = larger(across(v, distance), v);
    return v[0];
}

INLINE float lane_max_size(vf v) {
    UNROLL for (int distance = LANES / 2; distance; distance /= 2) v = larger_size(across(v, distance), v);
    return v[0];
}

// Rounds to the nearest whole number, ties to even, for |x| < 2^22.
INLINE vf nearest(vf x) { return (x + 0x1.8p23f) - 0x1.8p23f; }

// e^x to about two ulps: 2^n times a Taylor series on the remainder. Below -87 it is exactly 0.
INLINE vf exponential(vf x) {
    vi vanishes = x < -87.0f;
    x = -larger(splat(-88), -larger(splat(-87), x));
    vf n = nearest(x * 1.44269504f);
    vf r = mul_add(n, splat(2.12194440e-4f), mul_add(n, splat(-0.693359375f), x));
    static const float terms[] = {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1, 1};
    vf series = splat(1.f / 5040);
    UNROLL for (int i = 0; i < 7; i++) series = mul_add(series, r, splat(terms[i]));
    return pick(vanishes, splat(0), series * (vf)(((vu)__builtin_convertvector(n, vi) + 127) << 23));
}

INLINE vf sigmoid(vf x) { return 1.0f / (1.0f + exponential(-x)); }

INLINE float dot(const float *a, const float *b, i64 n) {
    vf sum = {0};
    for (i64 i = 0; i < n; i += LANES) sum = mul_add(load_some(a + i, n - i, 0), load_some(b + i, n - i, 0), sum);
    return lane_sum(sum);
}

INLINE float largest(const float *x, i64 n) {
    vf top = splat(-INFINITY);
    for (i64 i = 0; i < n; i += LANES) top = larger(load_some(x + i, n - i, -INFINITY), top);
    return lane_max(top);
}

// x - x is +0, which has no bit set, unless x is a NaN or an infinity.
INLINE int all_finite(const float *x, i64 n) {
    vi seen = {0};
    for (i64 i = 0; i < n; i += LANES) {
        vf some = load_some(x + i, n - i, 0);
        seen |= (vi)(some - some);
    }
    return lane_sum((vf)seen) == 0;
}

// y += weight * x
INLINE void accumulate(float *y, float weight, const float *x, i64 n) {
    for (i64 i = 0; i < n; i += LANES)
        save_some(y + i, mul_add(splat(weight), load_some(x + i, n - i, 0), load_some(y + i, n - i, 0)), n - i);
}
