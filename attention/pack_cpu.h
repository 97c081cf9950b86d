// How flash_cpu.c copies queries and keys into a thread's cache, laid out for product().
#pragma once
#include <omp.h>

#include "attention/flash.h"
#include "attention/product_cpu.h"

enum {
    QUERIES = 512, // packed at once, and kept in the second-level cache
    KEYS = 96,     // packed at once, for all those queries
    STRIP = 64,    // queries whose dK and dV are summed in registers
};

// One thread's copies. d is the head size; `wide` is d in whole panels.
typedef struct {
    int d, wide;
    int key_step;                     // from one key to the next
    float *q_t, *dout_t, *sum_t;      // [QUERIES / PANEL][d][PANEL]; the sum is the output or dQ
    float *q, *dout;                  // [wide / PANEL][QUERIES][PANEL]
    float *k, *v;                     // [KEYS][key_step]
    float *dk, *dv;                   // [wide / PANEL][KEYS][PANEL]
    float *p, *ds;                    // [KEYS][STRIP]
    float *top, *total, *lse, *delta; // [QUERIES]
    int *lo, *hi;                     // [QUERIES]
    size_t bytes;
} Tiles;

static void *carve(Tiles *t, char *base, int count) {
    t->bytes += round_up(count * sizeof(float), 64);
    return base ? base + t->bytes - round_up(count * sizeof(float), 64) : NULL;
}

static Tiles tiles_at(char *base, int d) {
    // One more cache line per key keeps a column of keys from falling into a few cache sets.
    Tiles t = {.d = d, .wide = round_up(d, PANEL), .key_step = round_up(d, 32) + 16};
    float **per_query[] = {&t.q_t, &t.dout_t, &t.sum_t, &t.q, &t.dout};
    float **per_key[] = {&t.k, &t.v, &t.dk, &t.dv};
    float **scalars[] = {&t.top, &t.total, &t.lse, &t.delta};
    for (int i = 0; i < COUNT(per_query); i++) *per_query[i] = carve(&t, base, QUERIES * t.wide);
    for (int i = 0; i < COUNT(per_key); i++) *per_key[i] = carve(&t, base, KEYS * t.key_step);
    for (int i = 0; i < COUNT(scalars); i++) *scalars[i] = carve(&t, base, QUERIES);
    t.p = carve(&t, base, KEYS * STRIP);
    t.ds = carve(&t, base, KEYS * STRIP);
    t.lo = carve(&t, base, QUERIES);
    t.hi = carve(&t, base, QUERIES);
    return t;
}

static Tiles my_tiles(const Block *b) {
    size_t bytes = tiles_at(NULL, b->h.head_dim).bytes;
    return tiles_at((char *)b->workspace + omp_get_thread_num() * bytes, b->h.head_dim);
}

// One head's run of at most QUERIES queries.
typedef struct {
    int head, first, count;
    int padded;      // count, in whole panels
    size_t at, step; // of the first query in a [rows][heads] array, and from one to the next
    const float *kv; // the head's first key
    size_t kv_step;
} Queries;

static Queries queries_at(const Block *b, int head, int first) {
    int count = MIN(QUERIES, b->rows - first);
    size_t kv_head = head / (b->h.heads / b->h.kv_heads), kv_width = 2 * b->h.head_dim;
    return (Queries){.head = head,
                     .first = first,
                     .count = count,
                     .padded = round_up(count, PANEL),
                     .at = (size_t)first * b->h.heads + head,
                     .step = b->h.heads,
                     .kv = b->kv + kv_head * kv_width,
                     .kv_step = b->h.kv_heads * kv_width};
}

static Span overlap(Span a, Span b) { return (Span){MAX(a.lo, b.lo), MIN(a.hi, b.hi)}; }

// The keys that any of these queries sees.
static Span reach(const Block *b, Queries qs) {
    return (Span){b->spans[qs.first].lo, b->spans[qs.first + qs.count - 1].hi};
}

// Padding repeats the last span, so the spans still never fall.
static void pack_spans(const Tiles *t, const Block *b, Queries qs) {
    for (int i = 0; i < QUERIES; i++) {
        Span span = b->spans[qs.first + MIN(i, qs.count - 1)];
        t->lo[i] = span.lo;
        t->hi[i] = span.hi;
    }
}

static void pack_scalars(float *to, const float *from, Queries qs, float padding) {
    for (int i = 0; i < qs.padded; i++) to[i] = i < qs.count ? from[qs.at + i * qs.step] : padding;
}

// Query i's element j, in a transposed array.
static float *element(float *transposed, int d, int i, int j) {
    return transposed + (i / PANEL * d + j) * PANEL + i % PANEL;
}

// A head's rows lie too far apart for the processor to fetch ahead by itself.
ALWAYS_INLINE void prefetch(const float *row, int width) {
    for (int j = 0; j < width; j += 16) __builtin_prefetch(row + j, 0, 2);
}

static void pack_transposed(float *to, const float *from, Queries qs, int d, float scale) {
    memset(to + (qs.padded - PANEL) * d, 0, PANEL * d * sizeof *to);
    for (int i = 0; i < qs.count; i++) {
        const float *row = from + (qs.at + i * qs.step) * d;
        if (i + 8 < qs.count) prefetch(row + 8 * qs.step * d, d);
        float *column = element(to, d, i, 0);
        for (int j = 0; j < d; j++) column[j * PANEL] = row[j] * scale;
    }
}

static void pack_rows(const Tiles *t, float *to, const float *from, Queries qs) {
    for (int i = 0; i < qs.padded; i++)
        for (int j = 0; j < t->wide; j += LANES)
            VEC(to + (j / PANEL * QUERIES + i) * PANEL + j % PANEL) =
                i < qs.count && j < t->d
                    ? load(from + (qs.at + i * qs.step) * t->d + j, t->d - j, 0)
                    : splat(0);
}

// Products take an even number of keys, so an odd tile ends with a key of zeros.
static void pack_keys(const Tiles *t, Queries qs, Span keys) {
    int d = t->d, count = keys.hi - keys.lo;
    for (int i = 0; i < round_up(count, 2); i++) {
        const float *from = qs.kv + (keys.lo + i) * qs.kv_step;
        for (int j = 0; j < d; j += LANES) {
            VEC(t->k + i * t->key_step + j) = i < count ? load(from + j, d - j, 0) : splat(0);
            VEC(t->v + i * t->key_step + j) = i < count ? load(from + d + j, d - j, 0) : splat(0);
        }
    }
    comm_poll();
}

// The work on `count` queries from i on also fetches their share of the rows needed next.
ALWAYS_INLINE void prefetch_rows(const float *array, size_t step, int width, Span next, int i,
                                 int count) {
    int end = MIN(next.hi, next.lo + (i + count) * KEYS / QUERIES);
    for (int row = next.lo + i * KEYS / QUERIES; row < end; row++)
        prefetch(array + row * step, width);
}

// Adds a finished tile of dK or dV to its rows of dkv, and clears it for the next.
static void flush_keys(const Tiles *t, float *to, size_t step, float *tile, int keys, float scale) {
    for (int i = 0; i < keys; i++, to += step)
        for (int j = 0; j < t->d; j += LANES) {
            Vec x = VEC(tile + (j / PANEL * KEYS + i) * PANEL + j % PANEL);
            store(to + j, load(to + j, t->d - j, 0) + x * scale, t->d - j);
        }
    memset(tile, 0, KEYS * t->wide * sizeof *tile);
}
