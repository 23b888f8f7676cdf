// Which instruction sets this CPU and its operating system can run, as a mask that build.py reads.
#if defined(__x86_64__)
#include <cpuid.h>

int features(void) {
    unsigned a = 0, b, c, d;
    __get_cpuid_count(7, 1, &a, &b, &c, &d);
    int avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    int avx512 = avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                 __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq");
    return avx2 | (avx2 && a >> 4 & 1) << 1 | avx512 << 2 | (avx512 && __builtin_cpu_supports("avx512vnni")) << 3;
}
#elif defined(__aarch64__) && defined(__APPLE__)
int features(void) { return 16; }
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>

int features(void) { return getauxval(AT_HWCAP) & HWCAP_ASIMDDP ? 16 : 0; }
#else
int features(void) { return 0; }
#endif
