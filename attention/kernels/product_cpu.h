// The inner loops of CPU attention: three small matrix products, on matrices in panels.
#pragma once
#include "backend/cpu/tile.h"

enum {
    STRIP = 3 * PANEL,       // queries whose scores, [KEYS][STRIP], stay in the first-level cache
    KEYS = 96,               // packed at once, for all those queries
    QUERIES = 1056,          // packed at once
    KEY_RUN = 2 * TILE_ROWS, // keys that pair_up pairs at once; other sums take PANEL terms
};
_Static_assert(STRIP % TILE_ROWS == 0 && KEYS % KEY_RUN == 0 && QUERIES % STRIP == 0, "");

// c[rows][PANEL] = a[rows][depth] b[depth][PANEL], added to c if `add`. rows is rounded up to whole
// tiles, and depth is whole runs. Meanwhile what the caller needs `next` is drawn into the cache.
ALWAYS_INLINE void product(float *c, int c_step, Strided a, const float *b, int rows, int depth,
                           bool add, const float *next) {
    const int used = a.paired ? a.run_length / 2 : a.run_length; // pairs fill half of a run
    const int n = MIN(used, TERMS);
    if (a.paired) depth /= 2;
    for (; rows > 0; rows -= TILE_ROWS, c += TILE_ROWS * c_step, a.at += TILE_ROWS * a.row) {
        Vec sum[TILE_ROWS][PANEL_VECS];
        EACH(i, 0, TILE_ROWS) {
            EACH(v, 0, PANEL_VECS) sum[i][v] = add ? VEC(c + i * c_step + v * LANES) : splat(0);
        }
        Strided left = a;
        const float *right = b;
        ROLLED for (int k = n; k < depth; k += n, right += n * PANEL) {
            next += LINE;
            __builtin_prefetch(next);
            multiply(sum, left, right, 0, TILE_ROWS, 0, n);
            left.at += n * a.col;
            if (k % used == 0) {
                left.at += a.run - used * a.col;
                right += (a.run_length - used) * PANEL;
            }
        }
        multiply(sum, left, right, 0, TILE_ROWS, 0, n - 4);
        // A whole tile's stores at once would stall Zen 3 for 28 cycles, so halves finish in turn.
        EACH(half, 0, 2) {
            const int some = TILE_ROWS / 2, first = half * some;
            multiply(sum, left, right, first, some, n - 4, 4);
            EACH(i, first, first + some) {
                EACH(v, 0, PANEL_VECS) VEC(c + i * c_step + v * LANES) = sum[i][v];
            }
        }
    }
}

// The part of a [KEYS][STRIP] tile in use, and the head size. keys is whole tiles, or pairs of
// them, and the others are whole panels.
typedef struct {
    int keys, queries, wide;
} Extent;

// s[key][query] = k[key] . q[query], from k in panels and q_t[query / PANEL][wide][PANEL].
NEVER_INLINE void dot_rows(float *s, const float *k, const float *q_t, Extent e) {
    IN_PRECISION(paired)
    for (int i = 0; i < e.queries; i += PANEL)
        product(s + i, STRIP, (Strided){k, .row = PANEL, .col = 1, KEYS * PANEL, PANEL, paired},
                q_t + i * e.wide, e.keys, e.wide, false, q_t + (i + PANEL) * e.wide);
}

// sum[query] += p[key][query] v[key], over the keys. sum and v are in panels. A short strip leaves
// rubbish in the rest of its last tile's rows.
NEVER_INLINE void add_to_queries(float *sum, const float *p, const float *v, Extent e) {
    IN_PRECISION(paired)
    for (int j = 0, run = paired ? KEY_RUN : TILE_ROWS; j < e.wide; j += PANEL)
        product(sum + j * QUERIES, PANEL,
                (Strided){p, .row = 1, .col = STRIP, run * STRIP, run, paired}, v + j * KEYS,
                e.queries, e.keys, true, sum + j * QUERIES + STRIP * PANEL);
}

// sum[key] += p[key][query] q[query], over the queries. sum and q are in panels.
NEVER_INLINE void add_to_keys(float *sum, const float *p, const float *q, Extent e) {
    IN_PRECISION(paired)
    for (int j = 0; j < e.wide; j += PANEL)
        product(sum + j * KEYS, PANEL, (Strided){p, .row = STRIP, .col = 1, PANEL, PANEL, paired},
                q + j * QUERIES, e.keys, e.queries, true, q + j * QUERIES + STRIP * PANEL);
}
