// The inner loops of CPU attention: three small matrix products whose sums stay in registers.
//
// A matrix that is "in panels" is cut into runs of PANEL columns: [columns / PANEL][rows][PANEL].
// Every stride is then a constant at any head size, and the loops spend nothing on addresses.
#pragma once
#include "runtime/cpu.h"

// A register tile is TILE_ROWS rows of one panel: twelve vectors where there are 16 registers to
// hold them and their operands, and twenty-four on Arm, which has 32.
#ifdef __aarch64__
enum { TILE_ROWS = 6, PANEL_VECS = 4 };
#else
enum { TILE_ROWS = 6, PANEL_VECS = 2 };
#endif

enum {
    PANEL = PANEL_VECS * LANES,
    STRIP = 3 * PANEL, // queries whose scores, [KEYS][STRIP], stay in the first-level cache
    KEYS = 96,         // packed at once, for all those queries
    QUERIES = 1056,    // packed at once
};
_Static_assert(STRIP % TILE_ROWS == 0 && KEYS % TILE_ROWS == 0 && QUERIES % STRIP == 0, "");

#define ALWAYS_INLINE static inline __attribute__((always_inline))
#define NEVER_INLINE static __attribute__((noinline)) // so that it has every register
#ifdef __clang__
#define UNROLL _Pragma("clang loop unroll(full)")
#else
#define UNROLL _Pragma("GCC unroll 32")
#endif
#define EACH_IN_TILE(i, v)                                                                         \
    UNROLL for (int i = 0; i < TILE_ROWS; i++) UNROLL for (int v = 0; v < PANEL_VECS; v++)

// Columns come in runs, each of which is unrolled.
// Element (i, k) of the r-th run is at[i * row + k * col + r * run].
typedef struct {
    const float *at;
    int row, col, run, run_length;
} Strided;

// c[rows][PANEL] = a[rows][depth] b[depth][PANEL], added to c if `add`. rows is rounded up to whole
// tiles, and depth is whole runs. Meanwhile what the caller needs `next` is drawn into the cache.
ALWAYS_INLINE void product(float *c, int c_step, Strided a, const float *b, int rows, int depth,
                           bool add, const float *next) {
    for (; rows > 0; rows -= TILE_ROWS, c += TILE_ROWS * c_step, a.at += TILE_ROWS * a.row) {
        Vec sum[TILE_ROWS][PANEL_VECS];
        EACH_IN_TILE(i, v) sum[i][v] = add ? VEC(c + i * c_step + v * LANES) : splat(0);
        const float *left = a.at, *right = b;
        do {
            UNROLL for (int k = 0; k < a.run_length; k++, right += PANEL) {
                Vec y[PANEL_VECS];
                UNROLL for (int v = 0; v < PANEL_VECS; v++) y[v] = VEC(right + v * LANES);
                UNROLL for (int i = 0; i < TILE_ROWS; i++) {
                    float x = left[i * a.row + k * a.col];
                    UNROLL for (int v = 0; v < PANEL_VECS; v++) {
                        sum[i][v] = vec_fma(x, y[v], sum[i][v]);
                    }
                }
            }
            __builtin_prefetch(next);
            next += PANEL;
            left += a.run;
        } while (right < b + depth * PANEL);
        EACH_IN_TILE(i, v) VEC(c + i * c_step + v * LANES) = sum[i][v];
    }
}

// The part of a [KEYS][STRIP] tile in use, and the head size. keys is whole tiles, and the others
// are whole panels.
typedef struct {
    int keys, queries, wide;
} Extent;

// s[key][query] = k[key] . q[query], from k in panels and q_t[query / PANEL][wide][PANEL].
NEVER_INLINE void dot_rows(float *s, const float *k, const float *q_t, Extent e) {
    Strided a = {k, .row = PANEL, .col = 1, .run = KEYS * PANEL, .run_length = PANEL};
    for (int i = 0; i < e.queries; i += PANEL)
        product(s + i, STRIP, a, q_t + i * e.wide, e.keys, e.wide, false,
                q_t + (i + PANEL) * e.wide);
}

// sum[query] += p[key][query] v[key], over the keys. sum and v are in panels. A short strip leaves
// rubbish in up to four more rows of sum.
NEVER_INLINE void add_to_queries(float *sum, const float *p, const float *v, Extent e) {
    Strided a = {p, .row = 1, .col = STRIP, .run = TILE_ROWS * STRIP, .run_length = TILE_ROWS};
    for (int j = 0; j < e.wide; j += PANEL)
        product(sum + j * QUERIES, PANEL, a, v + j * KEYS, e.queries, e.keys, true,
                sum + j * QUERIES + STRIP * PANEL);
}

// sum[key] += p[key][query] q[query], over the queries. sum and q are in panels.
NEVER_INLINE void add_to_keys(float *sum, const float *p, const float *q, Extent e) {
    Strided a = {p, .row = STRIP, .col = 1, .run = PANEL, .run_length = PANEL};
    for (int j = 0; j < e.wide; j += PANEL)
        product(sum + j * KEYS, PANEL, a, q + j * QUERIES, e.keys, e.queries, true,
                q + j * QUERIES + STRIP * PANEL);
}
