// Flash attention on the CPU. Queries lie along the vector lanes, a strip of them at a time, so
// scores are [key][query] and the softmax needs no sum across lanes.
#include "attention/flash.h"

#include "attention/kernels/pack_cpu.h"

bool flash_use_hopper(bool asked) { return !asked; }

// ---- Scores ----

// Where a strip of queries meets the packed keys.
typedef struct {
    int query, key; // the first of each, in the packed arrays
    Extent size;    // without keys if they do not meet
} Strip;

static Strip strip_at(Tiles *t, Queries qs, Span keys, int query) {
    int count = MIN(STRIP, qs.padded - query);
    Span seen = overlap(keys, (Span){t->lo[query], t->hi[query + count - 1]});
    if (seen.lo >= seen.hi) return (Strip){0};
    int run = TILE_ROWS * terms_per_float(), key = (seen.lo - keys.lo) / run * run;
    return (Strip){query, key, {round_up(seen.hi - keys.lo, run) - key, count, t->wide}};
}

// p = the strip's dot products, or -inf outside a span.
static void scores(Tiles *t, Span keys, Strip s) {
    dot_rows(t->p, t->k + s.key * PANEL, t->q_t + s.query * t->wide, s.size);
    const int *lo = t->lo + s.query, *hi = t->hi + s.query;
    int first = keys.lo + s.key;
    if (lo[s.size.queries - 1] <= first && first + s.size.keys <= MIN(hi[0], keys.hi)) return;
    for (int j = 0; j < s.size.keys; j++)
        for (int i = 0; i < s.size.queries; i += LANES) {
            int key = first + j < keys.hi ? first + j : -1;
            Choice inside = (*(Choice *)(lo + i) <= key) & (*(Choice *)(hi + i) > key);
            VEC(t->p + j * STRIP + i) = choose(inside, VEC(t->p + j * STRIP + i), splat(-INFINITY));
        }
}

// ---- Forward ----

// The online softmax, for a vector of queries. So far their output is sum / total, with weights
// 2^(score - top). This raises top to cover the new scores, shrinks what is there to match, and
// turns the scores into weights.
NEVER_INLINE void online_softmax(Tiles *t, float *s, int query, int keys) {
    Vec top = VEC(t->top + query), even = splat(-INFINITY), odd = even;
    float factor = t->to_base_2;
    for (int j = 0; j < keys; j += 2) {
        even = vec_max(even, VEC(s + j * STRIP));
        odd = vec_max(odd, VEC(s + (j + 1) * STRIP));
    }
    Vec new_top = vec_max(vec_max(even, odd) * factor, top), added = {0};
    Vec base = choose(new_top > -INFINITY, new_top, splat(0)); // a query may have seen no key yet
    for (int j = 0; j < keys; j++) {
        Vec weight = vec_exp2(VEC(s + j * STRIP) * factor - base);
        VEC(s + j * STRIP) = weight;
        added += weight;
    }
    Vec shrink = vec_exp2(top - base);
    VEC(t->top + query) = new_top;
    VEC(t->total + query) = VEC(t->total + query) * shrink + added;
    for (int i = 0; i < LANES; i++)
        for (int j = 0; shrink[i] != 1 && j < t->wide; j += LANES) // seldom, after the first tiles
            VEC(in_panels(t->sum, QUERIES, query + i, j)) *= shrink[i];
}

static void forward_queries(float *out, float *lse, const Block *b, Queries qs) {
    if (qs.seen.lo >= qs.seen.hi) return;
    Tiles *t = pack_run(b, qs);
    int d = t->d;
    // Earlier blocks count as one key, whose score is lse and whose value is the output so far.
    pack_queries(t, t->sum, out, qs);
    pack_scalars(t->top, lse, qs, 0);
    for (int i = 0; i < qs.padded; i++) t->total[i] = 1;

    for (int key = qs.seen.lo; key < qs.seen.hi; key += KEYS) {
        Span keys = {key, MIN(key + KEYS, qs.seen.hi)};
        pack_keys(t, qs, keys);
        pair_up(t->k, PANEL, KEYS * t->wide);
        pair_up(t->v, KEY_RUN * PANEL, KEYS * t->wide);
        for (int query = 0; query < qs.count; query += STRIP) {
            Strip s = strip_at(t, qs, keys, query);
            if (!s.size.keys) continue;
            scores(t, keys, s);
            for (int i = 0; i < s.size.queries; i += LANES)
                online_softmax(t, t->p + i, query + i, s.size.keys);
            float *p = pair_up(t->p, KEY_RUN * STRIP, s.size.keys * STRIP);
            add_to_queries(t->sum + query * PANEL, p, t->v + s.key * PANEL, s.size); // out += P V
        }
    }
    for (int i = 0; i < qs.count; i++) {
        if (t->lo[i] >= t->hi[i]) continue;
        size_t at = qs.at + i * qs.step;
        float share = 1 / t->total[i];
        for (int j = 0; j < d; j += LANES)
            store(out + at * d + j, VEC(in_panels(t->sum, QUERIES, i, j)) * share, d - j);
        lse[at] = t->top[i] + log2f(t->total[i]);
    }
}

void flash_forward(float *out, float *lse, Block block) {
    int runs = ceil_div(block.rows, QUERIES);
#pragma omp parallel for collapse(2) schedule(dynamic)
    for (int run = runs - 1; run >= 0; run--) // late queries see the most keys, so they go first
        for (int head = 0; head < block.h.heads; head++)
            forward_queries(out, lse, &block,
                            queries_at(&block, head, run * QUERIES, (Span){0, block.rows}));
}

// ---- Backward ----

static void backward_strip(Tiles *t, const float *k, Span keys, Strip s) {
    size_t key = s.key * PANEL, query = s.query * PANEL;
    scores(t, keys, s);                                                 // S = Q K^T
    dot_rows(t->ds, t->v + key, t->dout_t + s.query * t->wide, s.size); // dP = dO V^T
    float *p = t->p, *ds = t->ds, factor = t->to_base_2;
    int count = s.size.keys * STRIP;
    for (int i = 0; i < s.size.queries; i += LANES) {
        Vec lse = VEC(t->lse + s.query + i), delta = VEC(t->delta + s.query + i);
        for (int at = i; at < count; at += STRIP) {
            Vec weight = vec_exp2(VEC(p + at) * factor - lse);
            VEC(p + at) = weight;                           // P
            VEC(ds + at) = weight * (VEC(ds + at) - delta); // dS
        }
    }
    add_to_keys(t->dv + key, pair_up(p, PANEL, count), t->dout + query, s.size); // dV += P^T dO
    float *ds_by_key = pair_into(p, ds, KEY_RUN * STRIP, count); // P's room is free by now
    add_to_queries(t->sum + query, ds_by_key, k + key, s.size);  // dQ += dS K
    add_to_keys(t->dk + key, pair_up(ds, PANEL, count), t->q + query, s.size); // dK += dS^T Q
}

static void backward_queries(const BackwardArgs *x, const Block *b, Queries qs) {
    if (qs.seen.lo >= qs.seen.hi) return;
    Tiles *t = pack_run(b, qs);
    int d = t->d;
    float scale = 1 / sqrtf(d), *head_dkv = x->head_dkv + qs.head * 2 * d;
    pack_queries(t, t->dout, x->dout, qs);
    transpose(t, t->dout_t, t->dout, qs);
    pack_scalars(t->lse, x->lse, qs, INFINITY);
    pack_scalars(t->delta, x->delta, qs, 0);
    for (int i = 0; i < qs.count; i++)
        if (t->lo[i] >= t->hi[i]) t->lse[i] = INFINITY; // no weights, even if its lse is -inf
    zero_panels(t, t->sum, QUERIES, qs.padded);

    for (int key = qs.seen.lo; key < qs.seen.hi; key += KEYS) {
        Span keys = {key, MIN(key + KEYS, qs.seen.hi)};
        pack_keys(t, qs, keys);
        const float *k = pair_into(t->k_pairs, t->k, KEY_RUN * PANEL, KEYS * t->wide);
        pair_up(t->k, PANEL, KEYS * t->wide);
        pair_up(t->v, PANEL, KEYS * t->wide);
        zero_panels(t, t->dk, KEYS, KEYS);
        zero_panels(t, t->dv, KEYS, KEYS);
        for (int query = 0; query < qs.count; query += STRIP) {
            Strip s = strip_at(t, qs, keys, query);
            if (s.size.keys) backward_strip(t, k, keys, s);
        }
        float *dk = head_dkv + (key - x->keys.lo) * qs.step * 2 * d;
        add_rows(t, dk, qs.step * 2 * d, t->dk, KEYS, keys.hi - key, scale);
        add_rows(t, dk + d, qs.step * 2 * d, t->dv, KEYS, keys.hi - key, 1);
    }
    add_rows(t, x->dq + qs.at * d, qs.step * d, t->sum, QUERIES, qs.count, scale);
}

// Rows are cut into bands. In round r, band i of the queries meets band i - r of the keys, so no
// two tasks of a round add to the same row, and every sum has one order for any thread count.
void flash_backward(BackwardArgs args, Block block) {
    int band = block.rows > 4 * QUERIES ? 2 * QUERIES : QUERIES; // a wider one packs less often
    int bands = ceil_div(block.rows, band), piece = args.keys.hi - args.keys.lo;
    device_zero(args.head_dkv, sizeof(float) * piece * block.h.heads * 2 * block.h.head_dim);
#pragma omp parallel
    for (int round = 0; round < bands; round++) {
#pragma omp for collapse(2) schedule(dynamic)
        for (int i = 0; i < bands; i++)
            for (int head = 0; head < block.h.heads; head++) {
                int key = (i - round + bands) % bands * band;
                Span keys = overlap(args.keys, (Span){key, key + band});
                for (int row = i * band; row < MIN(block.rows, (i + 1) * band); row += QUERIES)
                    backward_queries(&args, &block, queries_at(&block, head, row, keys));
            }
    }
}
