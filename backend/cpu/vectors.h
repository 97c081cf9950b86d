// Shared by the CPU back end's files: vectors as wide as the machine's, in GCC's and Clang's
// portable notation.
#pragma once
#include "backend/host/common.h"

#if defined(__AVX512F__)
enum { LANES = 16 };
#elif defined(__AVX__)
enum { LANES = 8 };
#else
enum { LANES = 4 }; // SSE, Arm's NEON, and any other
#endif

enum { LINE = 16 }; // floats in a cache line

typedef float Vec __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int Choice __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef unsigned Bits __attribute__((vector_size(4 * LANES)));

#define VEC(pointer) (*(Vec *)(pointer))

static inline Vec splat(float x) { return x - (Vec){0}; }
static inline Vec choose(Choice m, Vec yes, Vec no) {
    return (Vec)((m & (Choice)yes) | (~m & (Choice)no));
}

// b, if either is NaN. Compilers do not reliably find the instruction in a loop.
static inline Vec vec_max(Vec a, Vec b) {
#if defined(__AVX__)
    __asm__("vmaxps %2, %1, %0" : "=v"(a) : "v"(a), "v"(b));
    return a;
#else
    return choose(a > b, a, b);
#endif
}

static inline float vec_sum(Vec x) {
    float sum = 0;
    for (int i = 0; i < LANES; i++) sum += x[i];
    return sum;
}

// For the last, short vector of a row: lanes from `count` on read as `rest`, and are not written.
static inline Vec load(const float *from, int count, float rest) {
    if (count >= LANES) return VEC(from);
    Vec x = splat(rest);
    memcpy(&x, from, count * sizeof(float));
    return x;
}

static inline void store(float *to, Vec x, int count) {
    if (count >= LANES)
        VEC(to) = x;
    else
        memcpy(to, &x, count * sizeof(float));
}

#define LOG2_E 1.44269504088896341f

// 2^x for x below 128, within 2e-7. It is exactly 0 from -127 down, and NaN stays NaN.
static inline Vec vec_exp2(Vec x) {
    x = vec_max(splat(-127), x);
    // Adding 1.5 * 2^23 rounds x to a whole number, which is left in the low bits, with 127 added.
    const float rounder = 0x1.8p23f + 127;
    Vec shifted = x + rounder, f = x - (shifted - rounder);
    Vec whole = (Vec)((Bits)shifted << 23);
    // A minimax polynomial for 2^f on [-1/2, 1/2].
    Vec p = f * 1.3264736e-3f + 9.6715158e-3f;
    return whole * ((((p * f + 5.5507338e-2f) * f + 2.4022242e-1f) * f + 6.9314698e-1f) * f + 1);
}

// MPI moves data only inside its own calls, so long kernels call this between their tiles.
void comm_poll(void);
