// How flash_cpu.c copies queries and keys into a thread's cache, laid out for product_cpu.h.
#pragma once
#include "attention/flash.h"
#include "attention/kernels/product_cpu.h"
#include "backend/host/ranks.h"

// One thread's copies. d is the head size; `wide` is d in whole panels. The arrays have room for
// any head size, but only the pages in use take memory.
typedef float PerQuery[QUERIES * MAX_HEAD_DIM], PerKey[KEYS * MAX_HEAD_DIM];
typedef struct {
    PerQuery q, dout, sum; // [QUERIES][wide] in panels; the sum is the output or dQ
    PerQuery q_t, dout_t;  // [QUERIES / PANEL][wide][PANEL]
    PerKey k, v, dk, dv;   // [KEYS][wide] in panels
    PerKey k_pairs;        // k paired along the keys for dS K; k itself is paired for Q K^T
    float p[KEYS * STRIP], ds[KEYS * STRIP];
    float top[QUERIES], total[QUERIES], lse[QUERIES], delta[QUERIES];
    int lo[QUERIES], hi[QUERIES];
    int d, wide;
    float to_base_2; // turns a dot product into a score in base 2
} Tiles;

// One head's run of at most QUERIES queries.
typedef struct {
    int head, first, count;
    int padded;      // count, in whole panels
    size_t at, step; // of the first query in a [rows][heads] array, and from one to the next
    Span seen;       // the keys that any of them sees
    const float *kv; // the head's first key
    size_t kv_step;
} Queries;

static Span overlap(Span a, Span b) { return (Span){MAX(a.lo, b.lo), MIN(a.hi, b.hi)}; }

// Leaves out queries that come before all these keys, as half of a zigzag shard may.
static Queries queries_at(const Block *b, int head, int first, Span keys) {
    int end = MIN(first + QUERIES, b->rows);
    Span seen = overlap(keys, (Span){b->spans[first].lo, b->spans[end - 1].hi});
    while (seen.lo < seen.hi && b->spans[first].hi <= seen.lo) first++;
    size_t kv_head = head / (b->h.heads / b->h.kv_heads), kv_width = 2 * b->h.head_dim;
    return (Queries){.head = head,
                     .first = first,
                     .count = end - first,
                     .padded = round_up(end - first, PANEL),
                     .at = (size_t)first * b->h.heads + head,
                     .step = b->h.heads,
                     .seen = seen,
                     .kv = b->kv + kv_head * kv_width,
                     .kv_step = b->h.kv_heads * kv_width};
}

static void pack_scalars(float *to, const float *from, Queries qs, float padding) {
    for (int i = 0; i < qs.padded; i++) to[i] = i < qs.count ? from[qs.at + i * qs.step] : padding;
}

// Element (i, j) of a matrix of `rows` rows in panels.
static float *in_panels(float *matrix, int rows, int i, int j) {
    return matrix + ((unsigned)j / PANEL * rows + i) * PANEL + (unsigned)j % PANEL;
}

static void zero_panels(Tiles *t, float *matrix, int rows, int count) {
    for (int j = 0; j < t->wide; j += PANEL)
        memset(matrix + j * rows, 0, count * PANEL * sizeof *matrix);
}

// A head's rows lie too far apart for the processor to fetch ahead by itself.
enum { AHEAD = 8 }; // rows
ALWAYS_INLINE void prefetch(const float *row, int width) {
    for (int j = 0; j < width; j += LINE) __builtin_prefetch(row + j);
}

// Copies `count` rows that lie `step` apart into panels, with zeros up to `padded` rows.
static void pack_rows(Tiles *t, float *to, int rows, const float *from, size_t step, int count,
                      int padded) {
    int d = t->d, wide = t->wide;
    for (int i = 0; i < padded; i++) {
        if (i + AHEAD < count) prefetch(from + (i + AHEAD) * step, d);
        int j = 0;
        for (; i < count && j + PANEL <= d; j += PANEL) { // whole panels, which need no checks
            float *panel = to + j * rows + i * PANEL;
            EACH(v, 0, PANEL_VECS) VEC(panel + v * LANES) = VEC(from + i * step + j + v * LANES);
        }
        for (; j < wide; j += LANES)
            VEC(in_panels(to, rows, i, j)) =
                i < count && j < d ? load(from + i * step + j, d - j, 0) : splat(0);
    }
}

// The way back: to += scale * from.
static void add_rows(Tiles *t, float *to, size_t step, float *from, int rows, int count,
                     float scale) {
    int d = t->d;
    for (int i = 0; i < count; i++, to += step) {
        if (i + AHEAD < count) prefetch(to + AHEAD * step, d);
        for (int j = 0; j < d; j += LANES)
            store(to + j, load(to + j, d - j, 0) + scale * VEC(in_panels(from, rows, i, j)), d - j);
    }
}

static void pack_queries(Tiles *t, float *to, const float *from, Queries qs) {
    pack_rows(t, to, QUERIES, from + qs.at * t->d, qs.step * t->d, qs.count, qs.padded);
}

// to[QUERIES / PANEL][wide][PANEL] = from, which is in panels. In bf16 this also pairs the rows of
// both, and so overwrites `from`.
static void transpose(Tiles *t, float *to, float *from, Queries qs) {
    for (int i = 0; i < qs.padded; i += PANEL)
        for (int j = 0; j < t->wide; j += PANEL, to += PANEL * PANEL) {
            float *square = in_panels(from, QUERIES, i, j);
            for (int a = 0; a < PANEL; a += 4)
                for (int b = 0; b < PANEL; b += 4)
                    transpose4(to + a * PANEL + b, PANEL, square + b * PANEL + a, PANEL);
            pair_up(to, PANEL * PANEL, PANEL * PANEL);
            pair_up(square, PANEL * PANEL, PANEL * PANEL);
        }
}

static void pack_keys(Tiles *t, Queries qs, Span keys) {
    int count = keys.hi - keys.lo, padded = round_up(count, TILE_ROWS * terms_per_float());
    const float *from = qs.kv + keys.lo * qs.kv_step;
    pack_rows(t, t->k, KEYS, from, qs.kv_step, count, padded);
    pack_rows(t, t->v, KEYS, from + t->d, qs.kv_step, count, padded);
    comm_poll();
}

// Returns this thread's copies, with the queries and their spans in them. Padding repeats the last
// span, so that spans still never move back.
static Tiles *pack_run(const Block *b, Queries qs) {
    static _Thread_local Tiles *t;
    if (!t && posix_memalign((void **)&t, 64, sizeof *t)) crash("out of memory for attention");
    t->d = b->h.head_dim;
    t->wide = round_up(t->d, PANEL);
    t->to_base_2 = LOG2_E / sqrtf(t->d);
    for (int i = 0; i < QUERIES; i++) {
        Span span = b->spans[qs.first + MIN(i, qs.count - 1)];
        t->lo[i] = span.lo;
        t->hi[i] = span.hi;
    }
    pack_queries(t, t->q, b->q, qs);
    transpose(t, t->q_t, t->q, qs);
    return t;
}
