// Flash attention on the CPU. Queries lie along the vector lanes, a panel of them at a time, so
// scores are [key][query]. The softmax then needs no sum across lanes, and any head size works.
#include "attention/flash.h"

#include <math.h>
#include <omp.h>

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

size_t flash_workspace_bytes(int head_dim) {
    return omp_get_max_threads() * tiles_at(NULL, head_dim).bytes;
}

static Tiles my_tiles(const Block *b) {
    size_t bytes = tiles_at(NULL, b->h.head_dim).bytes;
    return tiles_at((char *)b->workspace + omp_get_thread_num() * bytes, b->h.head_dim);
}

// ---- Packing ----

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

static void pack_transposed(float *to, const float *from, Queries qs, int d, float scale) {
    for (int i = 0; i < qs.padded; i++) {
        float *column = element(to, d, i, 0);
        for (int j = 0; j < d; j++)
            column[j * PANEL] = i < qs.count ? from[(qs.at + i * qs.step) * d + j] * scale : 0;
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

// A head's rows lie too far apart for the processor to fetch ahead by itself. So the work on
// `count` queries from i on also fetches their share of the next tile's rows of `width` floats.
static void prefetch_rows(const float *array, size_t step, int width, Span next, int i, int count) {
    int end = MIN(next.hi, next.lo + (i + count) * KEYS / QUERIES);
    for (int row = next.lo + i * KEYS / QUERIES; row < end; row++)
        for (int j = 0; j < width; j += 16) __builtin_prefetch(array + row * step + j, 0, 2);
}

// ---- Scores ----

// The rows of the packed tile `keys` that `count` queries from i on may see, widened to even ends.
static Span visible(const Tiles *t, Span keys, int i, int count) {
    Span seen = overlap(keys, (Span){t->lo[i], t->hi[i + count - 1]});
    if (seen.lo >= seen.hi) return (Span){0, 0};
    return (Span){(seen.lo - keys.lo) & ~1, (seen.hi - keys.lo + 1) & ~1};
}

// s[seen][PANEL] = the scores of the panel of queries from i on, in base 2, or -inf outside a span.
ALWAYS_INLINE void scores(float *s, size_t step, const Tiles *t, Span keys, Span seen, int i) {
    Strided k = {t->k + seen.lo * t->key_step, t->key_step, 1};
    int count = seen.hi - seen.lo, first = keys.lo + seen.lo;
    product(s, step, k, t->q_t + i * t->d, PANEL, count, t->d, false);
    if (t->lo[i + PANEL - 1] <= first && first + count <= MIN(t->hi[i], keys.hi)) return;
    for (int j = 0; j < count; j++)
        for (int v = 0; v < PANEL; v += LANES) {
            int key = first + j < keys.hi ? first + j : -1;
            Mask inside = (*(Mask *)(t->lo + i + v) <= key) & (*(Mask *)(t->hi + i + v) > key);
            VEC(s + j * step + v) = choose(inside, VEC(s + j * step + v), splat(-INFINITY));
        }
}

// ---- Forward ----

// The online softmax, for a vector of queries. So far their output is sum / total, with weights
// 2^(score - top). This raises top to cover the new scores, shrinks what is there to match, and
// turns the scores into weights.
static void soften(float *s, int keys, float *top, float *total, float *sum, int d) {
    Vec even = VEC(top), odd = even;
    for (int j = 0; j < keys; j += 2) {
        even = vec_max(even, VEC(s + j * PANEL));
        odd = vec_max(odd, VEC(s + (j + 1) * PANEL));
    }
    Vec new_top = vec_max(even, odd), added = {0};
    Vec base = choose(new_top > -INFINITY, new_top, splat(0)); // a query may have seen no key yet
    for (int j = 0; j < keys; j++)
        added += VEC(s + j * PANEL) = vec_exp2(VEC(s + j * PANEL) - base);
    Vec shrink = vec_exp2(VEC(top) - base);
    VEC(top) = new_top;
    VEC(total) = VEC(total) * shrink + added;
    if (vec_sum(1 - shrink) == 0) return; // the usual case, after the first few tiles
    for (int j = 0; j < d; j++) VEC(sum + j * PANEL) *= shrink;
}

static void forward_queries(float *out, float *lse, const Block *b, Queries qs) {
    Span all = reach(b, qs);
    if (all.lo >= all.hi) return;
    const Tiles t = my_tiles(b);
    int d = t.d;
    pack_spans(&t, b, qs);
    pack_transposed(t.q_t, b->q, qs, d, LOG2_E / sqrtf(d));
    // Earlier blocks count as one key, whose score is lse and whose value is the output so far.
    pack_transposed(t.sum_t, out, qs, d, 1);
    pack_scalars(t.top, lse, qs, 0);
    for (int i = 0; i < qs.padded; i++) t.total[i] = 1;

    for (int key = all.lo; key < all.hi; key += KEYS) {
        Span keys = {key, MIN(key + KEYS, all.hi)};
        pack_keys(&t, qs, keys);
        for (int i = 0; i < qs.count; i += PANEL) {
            Span seen = visible(&t, keys, i, PANEL);
            int count = seen.hi - seen.lo;
            if (!count) continue;
            prefetch_rows(qs.kv, qs.kv_step, 2 * d, (Span){keys.hi, all.hi}, i, PANEL);
            scores(t.p, PANEL, &t, keys, seen, i);
            for (int v = 0; v < PANEL; v += LANES)
                soften(t.p + v, count, t.top + i + v, t.total + i + v, t.sum_t + i * d + v, d);
            Strided v_t = {t.v + seen.lo * t.key_step, 1, t.key_step};
            product(t.sum_t + i * d, PANEL, v_t, t.p, PANEL, d, count, true); // out += P V
        }
    }
    for (int i = 0; i < qs.count; i++) {
        if (t.lo[i] >= t.hi[i]) continue;
        size_t at = qs.at + i * qs.step;
        const float *column = element(t.sum_t, d, i, 0), share = 1 / t.total[i];
        for (int j = 0; j < d; j++) out[at * d + j] = column[j * PANEL] * share;
        lse[at] = t.top[i] + log2f(t.total[i]);
    }
}

void flash_forward(float *out, float *lse, Block block) {
    int runs = ceil_div(block.rows, QUERIES);
#pragma omp parallel for collapse(2) schedule(dynamic)
    for (int run = runs - 1; run >= 0; run--) // late queries see the most keys, so they go first
        for (int head = 0; head < block.h.heads; head++)
            forward_queries(out, lse, &block, queries_at(&block, head, run * QUERIES));
}

// ---- Backward ----

// All five products, for `count` queries from `first` on against one packed tile of keys.
static void backward_strip(const Tiles *t, Span keys, int first, int count) {
    Span seen = visible(t, keys, first, count);
    int d = t->d, n = seen.hi - seen.lo;
    if (!n) return;
    Strided v = {t->v + seen.lo * t->key_step, t->key_step, 1};
    Strided k_t = {t->k + seen.lo * t->key_step, 1, t->key_step};
    for (int i = first; i < first + count; i += PANEL) {
        float *p = t->p + (i - first), *ds = t->ds + (i - first);
        scores(p, STRIP, t, keys, seen, i);                           // S = Q K^T
        product(ds, STRIP, v, t->dout_t + i * d, PANEL, n, d, false); // dP = dO V^T
        for (int lane = 0; lane < PANEL; lane += LANES) {
            Vec lse = VEC(t->lse + i + lane), delta = VEC(t->delta + i + lane);
            for (int at = lane; at < n * STRIP; at += STRIP) {
                Vec weight = VEC(p + at) = vec_exp2(VEC(p + at) - lse); // P
                VEC(ds + at) = weight * (VEC(ds + at) - delta);         // dS
            }
        }
        product(t->sum_t + i * d, PANEL, k_t, ds, STRIP, d, n, true); // dQ += dS K
    }
    Strided p = {t->p, STRIP, 1}, ds = {t->ds, STRIP, 1};
    for (int j = 0; j < t->wide; j += PANEL) { // dV += P^T dO
        float *dv = t->dv + j * KEYS + seen.lo * PANEL;
        product(dv, PANEL, p, t->dout + j * QUERIES + first * PANEL, PANEL, n, count, true);
    }
    for (int j = 0; j < t->wide; j += PANEL) { // dK += dS^T Q
        float *dk = t->dk + j * KEYS + seen.lo * PANEL;
        product(dk, PANEL, ds, t->q + j * QUERIES + first * PANEL, PANEL, n, count, true);
    }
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

typedef struct {
    float *dq, *dkv;
    const float *dout, *lse, *delta;
} Backward;

static void backward_queries(const Backward *x, const Block *b, Queries qs, Span band) {
    Span all = overlap(reach(b, qs), band);
    if (all.lo >= all.hi) return;
    const Tiles t = my_tiles(b);
    int d = t.d;
    float scale = 1 / sqrtf(d), *dkv = x->dkv + qs.head * 2 * d;
    pack_spans(&t, b, qs);
    pack_transposed(t.q_t, b->q, qs, d, LOG2_E / sqrtf(d));
    pack_transposed(t.dout_t, x->dout, qs, d, 1);
    pack_rows(&t, t.q, b->q, qs);
    pack_rows(&t, t.dout, x->dout, qs);
    pack_scalars(t.lse, x->lse, qs, INFINITY);
    pack_scalars(t.delta, x->delta, qs, 0);
    for (int i = 0; i < qs.count; i++)
        if (t.lo[i] >= t.hi[i]) t.lse[i] = INFINITY; // no weights, even if its lse is -inf
    memset(t.sum_t, 0, qs.padded * d * sizeof(float));
    memset(t.dk, 0, KEYS * t.wide * sizeof(float));
    memset(t.dv, 0, KEYS * t.wide * sizeof(float));

    for (int key = all.lo; key < all.hi; key += KEYS) {
        Span keys = {key, MIN(key + KEYS, all.hi)};
        pack_keys(&t, qs, keys);
        for (int i = 0; i < qs.padded; i += STRIP) {
            prefetch_rows(qs.kv, qs.kv_step, 2 * d, (Span){keys.hi, all.hi}, i, STRIP);
            prefetch_rows(dkv, qs.step * 2 * d, 2 * d, keys, i, STRIP);
            backward_strip(&t, keys, i, MIN(STRIP, qs.padded - i));
        }
        float *dk = dkv + key * qs.step * 2 * d;
        flush_keys(&t, dk, qs.step * 2 * d, t.dk, keys.hi - key, scale);
        flush_keys(&t, dk + d, qs.step * 2 * d, t.dv, keys.hi - key, 1);
    }
    for (int i = 0; i < qs.count; i++) {
        const float *column = element(t.sum_t, d, i, 0);
        float *dq = x->dq + (qs.at + i * qs.step) * d;
        for (int j = 0; j < d; j++) dq[j] += column[j * PANEL] * scale;
    }
}

// Rows are cut into bands. In round r, band i of the queries meets band i - r of the keys, so no
// two tasks of a round add to the same row, and every sum has one order for any thread count.
void flash_backward(float *dq, float *dkv, const real *dout, const float *lse, const float *delta,
                    Block block) {
    Backward x = {dq, dkv, dout, lse, delta};
    int band = MIN(MAX(512, round_up(block.rows / 4, QUERIES)), 2048),
        bands = ceil_div(block.rows, band);
    device_zero(dkv, sizeof(float) * block.rows * block.h.heads * 2 * block.h.head_dim);
#pragma omp parallel
    for (int round = 0; round < bands; round++) {
#pragma omp for collapse(2) schedule(dynamic)
        for (int i = 0; i < bands; i++)
            for (int head = 0; head < block.h.heads; head++) {
                int key = (i - round + bands) % bands * band;
                for (int row = i * band; row < MIN(block.rows, (i + 1) * band); row += QUERIES)
                    backward_queries(&x, &block, queries_at(&block, head, row),
                                     (Span){key, key + band});
            }
    }
}
