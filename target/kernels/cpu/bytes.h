// Arithmetic on 32 bytes, the width that GGUF's blocks are laid out for. Every x86 set uses the AVX2 forms.
#pragma once
#include "simd.h"

typedef uint8_t u8;
typedef uint8_t bytes __attribute__((vector_size(32)));
typedef int8_t chars __attribute__((vector_size(32)));
typedef int16_t shorts __attribute__((vector_size(32)));
typedef uint16_t ushorts __attribute__((vector_size(32)));
typedef int32_t words __attribute__((vector_size(32)));
typedef uint32_t uwords __attribute__((vector_size(32)));
typedef uint64_t quads __attribute__((vector_size(32)));
typedef float vf8 __attribute__((vector_size(32)));
typedef uint16_t vh8 __attribute__((vector_size(16)));

#define EACH_BYTE(x) ((uint64_t)0x0101010101010101 * (uint64_t)(x))

INLINE uint16_t u16_at(const void *p) { uint16_t x; memcpy(&x, p, sizeof x); return x; }
INLINE uint32_t u32_at(const void *p) { uint32_t x; memcpy(&x, p, sizeof x); return x; }
INLINE uint64_t u64_at(const void *p) { uint64_t x; memcpy(&x, p, sizeof x); return x; }
INLINE bytes bytes_at(const void *p) { bytes v; memcpy(&v, p, sizeof v); return v; }
INLINE vf8 splat8(float x) { return x - (vf8){0}; }

// The bits of each byte that `mask` keeps, after a shift to the right (or to the left, if negative).
INLINE bytes field(bytes v, int shift, u8 mask) {
    return (bytes)(shift >= 0 ? (ushorts)v >> shift : (ushorts)v << -shift) & mask;
}

#if LANES > 4 && defined(__AVX2__)
// Each half of `index` looks in its own half of `table`. An index is below 16, or has its top bit set and gives zero.
INLINE bytes lookup(bytes table, bytes index) { return (bytes)_mm256_shuffle_epi8((__m256i)table, (__m256i)index); }
INLINE bytes twice(const void *p) { return (bytes)_mm256_broadcastsi128_si256(_mm_loadu_si128(p)); }
INLINE bytes magnitude(bytes v) { return (bytes)_mm256_abs_epi8((__m256i)v); }
// x, negated where `sign` is negative. Where `sign` is zero the result is unspecified.
INLINE bytes with_sign(bytes x, bytes sign) { return (bytes)_mm256_sign_epi8((__m256i)x, (__m256i)sign); }
// Unsigned times signed, with neighbours added.
INLINE shorts byte_pairs(bytes u, bytes s) { return (shorts)_mm256_maddubs_epi16((__m256i)u, (__m256i)s); }
INLINE words short_pairs(shorts a, shorts b) { return (words)_mm256_madd_epi16((__m256i)a, (__m256i)b); }
INLINE vf8 mul_add8(vf8 a, vf8 b, vf8 c) { return (vf8)_mm256_fmadd_ps((__m256)a, (__m256)b, (__m256)c); }
INLINE vf8 from_f16s(vh8 h) { return (vf8)_mm256_cvtph_ps((__m128i)h); }
INLINE float from_f16(uint16_t h) { return _cvtsh_ss(h); }

// Table rows side by side. Broadcasts and blends keep off the shuffle port, and beat a gather on most CPUs.
#define BLEND(a, b, mask) ((bytes)_mm256_blend_epi32((__m256i)(a), (__m256i)(b), mask))
#define ROW(bits, i) ({ __m256i row = _mm256_set1_epi##bits(table[index[i]]); IN_REGISTER(row); row; })
INLINE bytes four_rows(const uint64_t *table, const uint32_t index[4]) {
    return BLEND(BLEND(ROW(64x, 0), ROW(64x, 1), 0x0c), BLEND(ROW(64x, 2), ROW(64x, 3), 0xc0), 0xf0);
}

INLINE bytes eight_rows(const uint32_t *table, const uint32_t index[8]) {
    return BLEND(BLEND(BLEND(ROW(32, 0), ROW(32, 1), 0x02), BLEND(ROW(32, 2), ROW(32, 3), 0x08), 0x0c),
                 BLEND(BLEND(ROW(32, 4), ROW(32, 5), 0x20), BLEND(ROW(32, 6), ROW(32, 7), 0x80), 0xc0), 0xf0);
}

INLINE vf8 join_halves(vf8 first, vf8 second) { return (vf8)BLEND(first, second, 0xf0); }
#else
#ifdef ISA_NEON
typedef union {
    bytes whole;
    uint8x16_t u8[2];
    int8x16_t s8[2];
    int32x4_t s32[2];
    float32x4_t f32[2];
} Halves;

// A 32-byte result whose half h is `expression`, as the member `as`.
#define BY_HALVES(as, expression) ({ Halves out; UNROLL for (int h = 0; h < 2; h++) out.as[h] = expression; out.whole; })
#define HALF_OF(v, as) ((Halves){(bytes)(v)}.as[h])

INLINE bytes lookup(bytes table, bytes index) { return BY_HALVES(u8, vqtbl1q_u8(HALF_OF(table, u8), HALF_OF(index, u8))); }
INLINE bytes twice(const void *p) { return BY_HALVES(u8, vld1q_u8(p)); }

// Signed times signed, with each four added.
INLINE words byte_quads(bytes a, bytes b) {
    return (words)BY_HALVES(s32, vdotq_s32(vdupq_n_s32(0), HALF_OF(a, s8), HALF_OF(b, s8)));
}

INLINE vf8 mul_add8(vf8 a, vf8 b, vf8 c) {
    return (vf8)BY_HALVES(f32, vfmaq_f32(HALF_OF(c, f32), HALF_OF(a, f32), HALF_OF(b, f32)));
}

INLINE vf8 from_f16s(vh8 v) { return (vf8)BY_HALVES(f32, (float32x4_t)load_f16((const u8 *)&v + 8 * h)); }
INLINE float from_f16(uint16_t h) { __fp16 x; memcpy(&x, &h, 2); return x; }
#else
static __attribute__((noinline)) void look_up(u8 *restrict out, const u8 *table, const u8 *index) {
    for (int i = 0; i < 32; i++) out[i] = index[i] & 0x80 ? 0 : table[(i & 16) + (index[i] & 15)];
}

INLINE bytes lookup(bytes table, bytes index) { bytes v; look_up((u8 *)&v, (u8 *)&table, (u8 *)&index); return v; }
INLINE bytes twice(const void *p) { uint64_t a = u64_at(p), b = u64_at((u8 *)p + 8); return (bytes)(quads){a, b, a, b}; }

INLINE shorts byte_pairs(bytes u, bytes s) {
    return (shorts)((ushorts)u & 0xff) * ((shorts)((ushorts)s << 8) >> 8) + (shorts)((ushorts)u >> 8) * ((shorts)s >> 8);
}

INLINE vf8 mul_add8(vf8 a, vf8 b, vf8 c) { return a * b + c; }

INLINE vf8 from_f16s(vh8 h) {
    uwords bits = __builtin_convertvector(h, uwords), size = bits & 0x7fff;
    return (vf8)((bits & 0x8000) << 16 | size << 13 | (uwords)((0x7bff - (words)size) >> 31)) * 0x1p112f;
}

INLINE float from_f16(uint16_t h) { return from_f16s((vh8){h})[0]; }
#endif

INLINE bytes with_sign(bytes x, bytes sign) { bytes minus = (bytes)((chars)sign >> 7); return (x ^ minus) - minus; }
INLINE bytes magnitude(bytes v) { return with_sign(v, v); }

INLINE words short_pairs(shorts a, shorts b) {
    return ((words)((uwords)a << 16) >> 16) * ((words)((uwords)b << 16) >> 16) + ((words)a >> 16) * ((words)b >> 16);
}

INLINE bytes four_rows(const uint64_t *t, const uint32_t i[4]) { return (bytes)(quads){t[i[0]], t[i[1]], t[i[2]], t[i[3]]}; }

INLINE bytes eight_rows(const uint32_t *t, const uint32_t i[8]) {
    return (bytes)(uwords){t[i[0]], t[i[1]], t[i[2]], t[i[3]], t[i[4]], t[i[5]], t[i[6]], t[i[7]]};
}

INLINE vf8 join_halves(vf8 a, vf8 b) { return (vf8){a[0], a[1], a[2], a[3], b[4], b[5], b[6], b[7]}; }
#endif

// The low nibbles of 16 bytes, then the high ones.
INLINE bytes nibbles(const void *p) { return (bytes)((uwords)twice(p) >> (uwords){0, 0, 0, 0, 4, 4, 4, 4}) & 15; }

// Byte i is negative where bit i of a word is set, and positive elsewhere: the addend carries each bit to the top.
// Both halves of v hold the word, as their n-th.
INLINE bytes signs_in(bytes v, int n) {
    bytes which = (bytes)((quads){EACH_BYTE(0), EACH_BYTE(1), EACH_BYTE(2), EACH_BYTE(3)} + EACH_BYTE(4 * n));
    return (lookup(v, which) & (bytes)(0x8040201008040201ULL + (quads){0})) + (bytes)(0x01406070787c7e7fULL + (quads){0});
}

INLINE bytes signs_of(uint32_t bits) { return signs_in((bytes)(bits + (uwords){0}), 0); }

INLINE float sum8(vf8 v) { return ((v[0] + v[4]) + (v[2] + v[6])) + ((v[1] + v[5]) + (v[3] + v[7])); }
