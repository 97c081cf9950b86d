// The one inner loop of CPU attention: a small matrix product whose sums stay in registers.
#pragma once
#include "runtime/cpu.h"

// A register tile is TILE_ROWS rows of one panel: twelve vectors where there are 16 registers to
// hold them and their operands, and twenty-four on Arm, which has 32.
#ifdef __aarch64__
enum { TILE_ROWS = 6, PANEL_VECS = 4 };
#else
enum { TILE_ROWS = 6, PANEL_VECS = 2 };
#endif
enum { PANEL = PANEL_VECS * LANES }; // floats

// Element (i, k) is at[i * row_step + k * col_step], so a transpose costs nothing.
typedef struct {
    const float *at;
    size_t row_step, col_step;
} Strided;

#define ALWAYS_INLINE static inline __attribute__((always_inline))

ALWAYS_INLINE void product_tile(float *c, size_t c_step, Strided a, const float *b, size_t b_step,
                                int rows, int depth, bool add) {
    Vec sum[TILE_ROWS][PANEL_VECS];
#pragma GCC unroll 8
    for (int i = 0; i < rows; i++)
        for (int v = 0; v < PANEL_VECS; v++)
            sum[i][v] = add ? VEC(c + i * c_step + v * LANES) : splat(0);
#pragma GCC unroll 1 // unrolled, GCC moves loads up and spills the sums
    for (int k = 0; k < depth; k++, a.at += a.col_step, b += b_step)
#pragma GCC unroll 8
        for (int i = 0; i < rows; i++)
            for (int v = 0; v < PANEL_VECS; v++)
                sum[i][v] += a.at[i * a.row_step] * VEC(b + v * LANES);
#pragma GCC unroll 8
    for (int i = 0; i < rows; i++)
        for (int v = 0; v < PANEL_VECS; v++) VEC(c + i * c_step + v * LANES) = sum[i][v];
}

// Out of line, so that the compiler has every register for it.
// c[rows][PANEL] = a[rows][depth] b[depth][PANEL], added to c if `add`. rows is even.
static __attribute__((noinline)) void product(float *c, size_t c_step, Strided a, const float *b,
                                              size_t b_step, int rows, int depth, bool add) {
    for (; rows >= TILE_ROWS; rows -= TILE_ROWS) {
        product_tile(c, c_step, a, b, b_step, TILE_ROWS, depth, add);
        c += TILE_ROWS * c_step;
        a.at += TILE_ROWS * a.row_step;
    }
    if (rows == 4) product_tile(c, c_step, a, b, b_step, 4, depth, add);
    if (rows == 2) product_tile(c, c_step, a, b, b_step, 2, depth, add);
}
