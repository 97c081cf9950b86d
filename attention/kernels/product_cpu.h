// The inner loops of CPU attention: three small matrix products whose sums stay in registers.
//
// A matrix that is "in panels" is cut into runs of PANEL columns: [columns / PANEL][rows][PANEL].
// Every stride is then a constant at any head size, and the loops spend nothing on addresses.
#pragma once
#include "attention/layout.h"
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
// NOLINTNEXTLINE(bugprone-macro-parentheses): it declares `i`
#define EACH(i, from, to) UNROLL for (int i = (from); i < (to); i++)

// Columns come in runs, each of which is unrolled.
// Element (i, k) of the r-th run is at[i * row + k * col + r * run].
typedef struct {
    const float *at;
    int row, col, run, run_length;
} Strided;

// sum[rows] += a[rows][cols] b[cols][PANEL]
ALWAYS_INLINE void multiply(Vec sum[TILE_ROWS][PANEL_VECS], Strided a, const float *b, Span rows,
                            Span cols) {
    EACH(k, cols.lo, cols.hi) {
        Vec y[PANEL_VECS];
        EACH(v, 0, PANEL_VECS) y[v] = VEC(b + k * PANEL + v * LANES);
        EACH(i, rows.lo, rows.hi) {
            float x = a.at[i * a.row + k * a.col];
            EACH(v, 0, PANEL_VECS) sum[i][v] = vec_fma(x, y[v], sum[i][v]);
        }
    }
}

// c[rows][PANEL] = a[rows][depth] b[depth][PANEL], added to c if `add`. rows is rounded up to whole
// tiles, and depth is whole runs. Meanwhile what the caller needs `next` is drawn into the cache.
ALWAYS_INLINE void product(float *c, int c_step, Strided a, const float *b, int rows, int depth,
                           bool add, const float *next) {
    const int n = a.run_length;
    const Span all = {0, TILE_ROWS};
    for (; rows > 0; rows -= TILE_ROWS, c += TILE_ROWS * c_step, a.at += TILE_ROWS * a.row) {
        Vec sum[TILE_ROWS][PANEL_VECS];
        EACH(i, 0, TILE_ROWS) {
            EACH(v, 0, PANEL_VECS) sum[i][v] = add ? VEC(c + i * c_step + v * LANES) : splat(0);
        }
        Strided left = a;
        const float *right = b;
        for (; right < b + (depth - n) * PANEL; left.at += a.run, right += n * PANEL) {
            __builtin_prefetch(next += PANEL);
            multiply(sum, left, right, all, (Span){0, n});
        }
        __builtin_prefetch(next += PANEL);
        multiply(sum, left, right, all, (Span){0, n - 4});
        // A whole tile's stores at once would stall Zen 3 for 28 cycles, so halves finish in turn.
        EACH(half, 0, 2) {
            Span some = {half * TILE_ROWS / 2, (half + 1) * TILE_ROWS / 2};
            multiply(sum, left, right, some, (Span){n - 4, n});
            EACH(i, some.lo, some.hi) {
                EACH(v, 0, PANEL_VECS) VEC(c + i * c_step + v * LANES) = sum[i][v];
            }
        }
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
