// The three AVX-512 instructions of --precision bf16 in plain C, for tests/slow/bf16-tiles. As on
// the processor, denormal inputs count as zero.
#pragma once
#include <math.h>

// NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp): the compiler's names
typedef float Sixteen __attribute__((vector_size(64)));
typedef unsigned short __m512i __attribute__((vector_size(64)));

static inline float flushed(float x) { return fabsf(x) < 0x1p-126f ? copysignf(0, x) : x; }

// b's lanes go to the lower half of the result, and a's to the upper.
static inline __m512i _mm512_cvtne2ps_pbh(Sixteen a, Sixteen b) {
    Sixteen halves[2];
    for (int i = 0; i < 32; i++) {
        int exponent;
        float fraction = frexpf(flushed(i < 16 ? b[i] : a[i - 16]), &exponent);
        halves[i / 16][i % 16] = ldexpf(nearbyintf(256 * fraction), exponent - 8);
    }
    __m512i result;
    for (int i = 0; i < 32; i++) result[i] = ((__m512i)halves[i / 16])[i % 16 * 2 + 1];
    return result;
}

static inline __m512i _mm512_permutexvar_epi16(__m512i index, __m512i a) {
    __m512i result;
    for (int i = 0; i < 32; i++) result[i] = a[index[i] % 32];
    return result;
}

// Two multiply-adds in each lane, that of the odd elements first.
static inline Sixteen model_of_vdpbf16ps(Sixteen sum, Sixteen a, Sixteen b) {
    for (int part = 1; part >= 0; part--) {
        __m512i x = {0}, y = {0};
        for (int i = 0; i < 32; i += 2) {
            x[i + 1] = ((__m512i)a)[i + part];
            y[i + 1] = ((__m512i)b)[i + part];
        }
        for (int i = 0; i < 16; i++)
            sum[i] = fmaf(flushed(((Sixteen)x)[i]), flushed(((Sixteen)y)[i]), flushed(sum[i]));
    }
    return sum;
}
// NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp)
