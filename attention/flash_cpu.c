// Flash attention on the CPU. Queries lie along the vector lanes, a panel of them at a time, so
// scores are [key][query]. The softmax then needs no sum across lanes, and any head size works.
#include "attention/flash.h"

#include <math.h>
#include <omp.h>

#include "attention/pack_cpu.h"

size_t flash_workspace_bytes(int head_dim) {
    return omp_get_max_threads() * tiles_at(NULL, head_dim).bytes;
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

typedef struct {
    float *dq, *head_dkv;
    const float *dout, *lse, *delta;
} Backward;

static void backward_queries(const Backward *x, const Block *b, Queries qs, Span band) {
    Span all = overlap(reach(b, qs), band);
    if (all.lo >= all.hi) return;
    const Tiles t = my_tiles(b);
    int d = t.d;
    float scale = 1 / sqrtf(d), *head_dkv = x->head_dkv + qs.head * 2 * d;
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
            prefetch_rows(head_dkv, qs.step * 2 * d, 2 * d, keys, i, STRIP);
            backward_strip(&t, keys, i, MIN(STRIP, qs.padded - i));
        }
        float *dk = head_dkv + key * qs.step * 2 * d;
        flush_keys(&t, dk, qs.step * 2 * d, t.dk, keys.hi - key, scale);
        flush_keys(&t, dk + d, qs.step * 2 * d, t.dv, keys.hi - key, 1);
    }
    for (int i = 0; i < qs.count; i++) {
        const float *column = element(t.sum_t, d, i, 0);
        float *dq = x->dq + (qs.at + i * qs.step) * d;
        if (i + 8 < qs.count) prefetch(dq + 8 * qs.step * d, d);
        for (int j = 0; j < d; j++) dq[j] += column[j * PANEL] * scale;
    }
}

// Rows are cut into bands. In round r, band i of the queries meets band i - r of the keys, so no
// two tasks of a round add to the same row, and every sum has one order for any thread count.
void flash_backward(float *dq, float *head_dkv, const real *dout, const float *lse,
                    const float *delta, Block block) {
    Backward x = {dq, head_dkv, dout, lse, delta};
    int band = MIN(MAX(1024, round_up(block.rows / 4, QUERIES)), 2048),
        bands = ceil_div(block.rows, band);
    device_zero(head_dkv, sizeof(float) * block.rows * block.h.heads * 2 * block.h.head_dim);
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
