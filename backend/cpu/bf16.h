// --precision bf16 on the CPU. Once a product has packed its operands, it rounds them, and puts two
// terms of each sum into the place of one float. The product is then half as deep.
#pragma once
#include "backend/cpu/vectors.h"
#include "backend/device.h"

static inline int terms_per_float(void) { return backend.in_bf16 ? 2 : 1; }

// vdpbf16ps multiplies and adds both halves at once. The Xeons with AMX are slower with it than
// without.
#if defined(__AVX512BF16__) && !defined(__AMX_BF16__)
#include <immintrin.h>
enum { DOT_OF_PAIRS = true };

static inline Vec vec_pair(Vec upper, Vec lower) {
    Bits lanes = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    __m512i both = (__m512i)_mm512_cvtne2ps_pbh(upper, lower);
    return (Vec)_mm512_permutexvar_epi16((__m512i)((lanes + 16) << 16 | lanes), both);
}
#else
enum { DOT_OF_PAIRS = false };

static inline Bits rounded(Vec x) { // to the nearest even, in the upper half; NaN stays NaN
    // NOLINTNEXTLINE(misc-redundant-expression): only NaN differs from itself
    return ((Bits)x + 0x7fff + ((Bits)x >> 16 & 1)) | (Bits)(x != x);
}

static inline Vec vec_pair(Vec upper, Vec lower) {
    return (Vec)((rounded(upper) & 0xffff0000) | rounded(lower) >> 16);
}
#endif

// With 2 `parts`, each lane of x holds two bf16: returns the upper one (part 0) or the lower as a
// float. With 1, returns x.
static inline Vec part_of(Vec x, int part, int parts) {
    if (parts == 1) return x;
    return (Vec)(part ? (Bits)x << 16 : (Bits)x & 0xffff0000);
}

// Pairs the halves of each `run` floats of x[count]: a b c d becomes (a,c) (b,d), and two unused
// places. Both operands pair alike, so a sum keeps its terms. Returns `to`, or in fp32 x unchanged.
static inline float *pair_into(float *to, float *x, int run, int count) {
    for (int first = 0; backend.in_bf16 && first < count; first += run)
        for (int i = first; i < first + run / 2; i += LANES)
            VEC(to + i) = vec_pair(VEC(x + i), VEC(x + i + run / 2));
    return backend.in_bf16 ? to : x;
}
static inline float *pair_up(float *x, int run, int count) { return pair_into(x, x, run, count); }
