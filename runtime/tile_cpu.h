// The inner loop of every matrix product on the CPU: a tile of sums that stay in registers.
//
// A matrix that is "in panels" is cut into runs of PANEL columns: [columns / PANEL][rows][PANEL].
// Every stride is then a constant at any size, and the loops spend nothing on addresses.
#pragma once
#include "runtime/cpu.h"

// A register tile is TILE_ROWS rows of one panel. Twelve vectors and their operands fill 16
// registers. Arm and AVX-512 have 32, and a larger tile loads less for each multiplication.
#if defined(__aarch64__)
enum { TILE_ROWS = 6, PANEL_VECS = 4 };
#elif defined(__AVX512F__)
enum { TILE_ROWS = 8, PANEL_VECS = 2 };
#else
enum { TILE_ROWS = 6, PANEL_VECS = 2 };
#endif
enum { PANEL = PANEL_VECS * LANES };

#define ALWAYS_INLINE static inline __attribute__((always_inline))
#define NEVER_INLINE static __attribute__((noinline)) // so that it has every register
#ifdef __clang__
#define UNROLL _Pragma("clang loop unroll(full)")
#else
#define UNROLL _Pragma("GCC unroll 32")
#endif
// NOLINTNEXTLINE(bugprone-macro-parentheses): it declares `i`
#define EACH(i, from, to) UNROLL for (int i = (from); i < (to); i++)

// Columns come in runs, each of which is unrolled.
// Element (i, k) of the r-th run is at[i * row + k * col + r * run].
typedef struct {
    const float *at;
    int row, col, run, run_length;
} Strided;

// sum[rows] += a[rows][cols] b[cols][PANEL], for `rows` rows from `row`, and likewise columns.
ALWAYS_INLINE void multiply(Vec sum[TILE_ROWS][PANEL_VECS], Strided a, const float *b, int row,
                            int rows, int col, int cols) {
    EACH(k, col, col + cols) {
        Vec y[PANEL_VECS];
        EACH(v, 0, PANEL_VECS) y[v] = VEC(b + k * PANEL + v * LANES);
        EACH(i, row, row + rows) {
            float x = a.at[i * a.row + k * a.col];
            EACH(v, 0, PANEL_VECS) sum[i][v] = vec_fma(x, y[v], sum[i][v]);
        }
    }
}
