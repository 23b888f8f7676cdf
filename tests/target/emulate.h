// Stands SIMDe's portable versions in for the x86 intrinsics, so that any CPU can run every instruction set's logic.
#define EMULATED
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>
#include <simde/x86/f16c.h>
#include <simde/x86/fma.h>

// Debian 12's SIMDe lacks these, or misnames them.
#define HALVES(type, convert, x)                                                              \
    ({                                                                                        \
        union { simde__m256i whole; simde__m128i half[2]; } in = {x};                         \
        union { __typeof__(convert(in.half[0])) half[2]; type whole; } out = {                \
            {convert(in.half[0]), convert(in.half[1])}};                                      \
        out.whole;                                                                            \
    })
#undef _mm512_madd_epi16
#undef _mm512_cvtph_ps
#undef _mm512_cvtepu16_epi32
#undef _mm512_cvtepi8_epi32
#undef _mm512_dpbusd_epi32
#undef _mm256_dpbusd_avx_epi32
#define _mm512_madd_epi16 simde_mm512_madd_epi16
#define _mm512_cvtph_ps(x) HALVES(simde__m512, simde_mm256_cvtph_ps, x)
#define _mm512_cvtepu16_epi32(x) HALVES(simde__m512i, simde_mm256_cvtepu16_epi32, x)
#define _mm512_cvtepi8_epi32(x) HALVES(simde__m512i, simde_mm256_cvtepi16_epi32, simde_mm256_cvtepi8_epi16(x))

// Inlined at each of their thousands of uses, these would take minutes to compile.
#define OUT_OF_LINE(name, type, simde) \
    static __attribute__((noinline)) type name(type sum, type w, type x) { return simde(sum, w, x); }
OUT_OF_LINE(_mm512_dpbusd_epi32, simde__m512i, simde_mm512_dpbusd_epi32)
OUT_OF_LINE(_mm256_dpbusd_avx_epi32, simde__m256i, simde_mm256_dpbusd_epi32)
