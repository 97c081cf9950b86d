#include "attention/ring.h"

#include "attention/conveyor.h"
#include "backend/trace.h"

// Elements in one shard of: Q or the output; K and V together; the log-sum-exp or delta.
typedef struct {
    size_t q, kv, lse;
} Sizes;

static Sizes shard_sizes(const Ring *ring) {
    size_t rows = ring->split->layout.shard_rows, d = ring->h.head_dim;
    return (Sizes){rows * ring->h.heads * d, rows * ring->h.kv_heads * 2 * d, rows * ring->h.heads};
}

void ring_reserve(Ring *ring, const Split *split, Heads h, bool backward, Memory *memory) {
    *ring = (Ring){.split = split, .h = h, .piece = MIN(split->layout.shard_rows, 64 << 10)};
    Sizes size = shard_sizes(ring);
    int held = split->held_shards;
    TAKE_REALS(memory, ring->kv_slots, split->ring.size > 1 ? held + 1 : 0, size.kv);
    if (!backward) return;
    int sum_slots = split->ring.size > 1 ? held + 1 : held;
    TAKE(memory, ring->head_dkv, ring->piece, h.heads * 2 * h.head_dim);
    TAKE(memory, ring->dkv_sums, sum_slots, size.kv);
    if (backend.is_gpu) TAKE(memory, ring->counters, flash_counters(h), 1);
}

// What this rank's j-th shard of queries meets at a step.
static Block block_at(const Ring *ring, const Mask *mask, const real *q, const Conveyor *keys,
                      int j, int step) {
    return (Block){.rows = ring->split->layout.shard_rows,
                   .h = ring->h,
                   .q = q + j * shard_sizes(ring).q,
                   .kv = conveyor_shard(keys, j, step),
                   .spans = mask->spans + mask_at(mask, j, step),
                   .host_spans = mask->host_spans + mask_at(mask, j, step)};
}

// The first piece of some keys for the backward kernel, which takes whole tiles; or an empty one.
static Span piece_of(const Ring *ring, Span keys) {
    if (keys.lo >= keys.hi) return (Span){0, 0};
    int end = MIN(round_up(keys.hi, KEY_MULTIPLE), round_up(keys.lo + 1, ring->piece));
    return (Span){keys.lo / KEY_MULTIPLE * KEY_MULTIPLE, MIN(end, ring->split->layout.shard_rows)};
}

// ---- The schedules ----
// The loops over j run once, unless --bitwise gives a rank several shards.

void ring_forward(Ring *ring, const Mask *mask, real *out, float *lse, const real *q,
                  const real *kv) {
    int held = ring->split->held_shards, steps = mask->steps;
    bool travels = ring->split->ring.size > 1;
    Sizes size = shard_sizes(ring);
    Conveyor keys = {ring->split, kv, ring->kv_slots, size.kv * sizeof(real)};

    device_zero(ring->by_query, held * size.q * sizeof(float)); // out = 0
    device_fill(lse, -INFINITY, held * size.lse);
    for (int step = 0; step < steps; step++) {
        Exchange next_kv = conveyor_hop(&keys, step);
        if (travels && step + 1 < steps) comm_start(&next_kv, 1);
        trace_compute("attention");
        for (int j = 0; j < held; j++) { // while the next keys travel
            Span seen = mask_keys_seen(mask, j, step);
            if (seen.lo < seen.hi)
                flash_forward(ring->by_query + j * size.q, lse + j * size.lse,
                              block_at(ring, mask, q, &keys, j, step));
        }
        comm_wait();
    }
    device_narrow(out, ring->by_query, held * size.q);
}

// dQ adds up in place. Every rank has a share of each shard's dK/dV, so that sum follows its keys
// round the ring, one step behind, and one last hop brings it home.
void ring_backward(Ring *ring, const Mask *mask, real *dq, real *dkv, const real *dout,
                   const float *lse, const float *delta, const real *q, const real *kv) {
    int held = ring->split->held_shards, steps = mask->steps;
    bool travels = ring->split->ring.size > 1;
    Sizes size = shard_sizes(ring);
    Conveyor keys = {ring->split, kv, ring->kv_slots, size.kv * sizeof(real)};
    Conveyor sums = {ring->split, ring->dkv_sums, ring->dkv_sums, size.kv * sizeof(float)};

    device_zero(ring->by_query, held * size.q * sizeof(float)); // dq = 0
    device_zero(ring->dkv_sums, held * sums.bytes);
    for (int step = 0; step < steps; step++) {
        // Both start as one transfer. A second one could find the GPU filled by the kernel already.
        Exchange hops[2];
        int count = 0;
        if (travels && step + 1 < steps) hops[count++] = conveyor_hop(&keys, step);
        if (travels && step > 0) hops[count++] = conveyor_hop(&sums, step - 1);
        if (count) comm_start(hops, count);
        trace_compute("attention backward");
        for (int j = held - 1; j >= 0; j--) {
            Span seen = mask_keys_seen(mask, j, step);
            for (Span piece = piece_of(ring, seen); piece.lo < piece.hi;
                 piece = piece_of(ring, (Span){piece.hi, seen.hi})) {
                flash_backward((BackwardArgs){piece, ring->by_query + j * size.q, ring->head_dkv,
                                              dout + j * size.q, lse + j * size.lse,
                                              delta + j * size.lse, ring->counters},
                               block_at(ring, mask, q, &keys, j, step));
                if (j == 0) comm_wait(); // only the first shard's sum comes from another rank
                flash_fold(conveyor_shard(&sums, j, step), ring->head_dkv, piece, ring->h);
            }
            if (j == 0 && seen.lo == seen.hi) comm_wait(); // the hops must end, even with no kernel
        }
    }
    conveyor_send_home(&sums, steps, dkv, ring->kv_slots);
    device_narrow(dq, ring->by_query, held * size.q);
    comm_wait();
}
