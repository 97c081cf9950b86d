#include "attention/attention.h"

#include "attention/conveyor.h"

// Bytes in one token's row, over all heads.
static size_t q_bytes(const Attention *a) {
    return (size_t)real_bytes() * a->h.heads * a->h.head_dim;
}
static size_t kv_bytes(const Attention *a) {
    return (size_t)real_bytes() * a->h.kv_heads * 2 * a->h.head_dim;
}

void attention_reserve(Attention *a, const Split *split, Heads h, bool backward, Memory *memory) {
    *a = (Attention){.h = h, .split = split};
    int ranks = split->ulysses.size;
    ring_reserve(&a->ring, split, (Heads){h.heads / ranks, h.kv_heads / ranks, h.head_dim},
                 backward, memory);
    // The ring and the all-to-all never run together, so they share their scratch.
    size_t widest = MAX(sizeof(float) * h.heads * h.head_dim, ranks > 1 ? kv_bytes(a) : 0);
    a->scratch = memory_take(memory, (double)a->split->rows * widest);
    a->ring.by_query = a->scratch;
    if (backward) TAKE(memory, a->delta, a->split->rows, h.heads);
}

// Uses the schedules' own transfers, on shards of a few bytes, so that it cannot miss a peer.
void attention_connect(const Split *split, int sliding_window) {
    enum { BYTES = 32 };
    int pieces = MAX(split->ulysses.size, split->held_shards + 1);
    Memory memory = {.allocate = true};
    void *slots = memory_take(&memory, pieces * BYTES),
         *scratch = memory_take(&memory, pieces * BYTES);
    void *home = memory_take(&memory, pieces * BYTES);
    device_zero(slots, pieces * BYTES);

    Split one_row = *split;
    one_row.rows = 1;
    ulysses_to_heads(&one_row, slots, scratch, split->ulysses.size * BYTES);
    Conveyor shards = {split, slots, slots, BYTES};
    Exchange hop = conveyor_hop(&shards, 0);
    if (split->ring.size > 1) comm_start(&hop, 1);
    comm_wait();
    conveyor_send_home(&shards, layout_steps(&split->layout, sliding_window), home, scratch);
    comm_wait();
    char arrived;
    device_download(&arrived, home, 1);
    memory_release(&memory);
}

void attention_scatter(Attention *a, real *q, real *kv) {
    ulysses_to_heads(a->split, q, a->scratch, q_bytes(a));
    ulysses_to_heads(a->split, kv, a->scratch, kv_bytes(a));
}

void attention_forward(Attention *a, const Mask *mask, real *out, float *lse, const real *q,
                       const real *kv) {
    ring_forward(&a->ring, mask, out, lse, q, kv);
    ulysses_to_tokens(a->split, out, a->scratch, q_bytes(a));
}

void attention_backward(Attention *a, const Mask *mask, real *dq, real *dkv, real *dout,
                        const real *out, const float *lse, const real *q, const real *kv) {
    // The output matters only through delta, which is head_dim times smaller to send.
    flash_delta(a->delta, dout, out, (size_t)a->split->rows * a->h.heads, a->h.head_dim);
    ulysses_to_heads(a->split, a->delta, a->scratch, a->h.heads * sizeof(float));
    ulysses_to_heads(a->split, dout, a->scratch, q_bytes(a));
    ring_backward(&a->ring, mask, dq, dkv, dout, lse, a->delta, q, kv);
    ulysses_to_tokens(a->split, dq, a->scratch, q_bytes(a));
    ulysses_to_tokens(a->split, dkv, a->scratch, kv_bytes(a));
}

double attention_bytes_sent(const Attention *a, const Mask *mask) {
    const Split *s = a->split;
    int u = s->ulysses.size, passes = s->ring.size > 1 ? mask->steps - 1 : 0;
    size_t all_to_all_row = (2 * q_bytes(a) + kv_bytes(a)) / u, ring_row = kv_bytes(a) / u;
    return (double)(u - 1) * s->rows * all_to_all_row +
           (double)passes * s->layout.shard_rows * ring_row;
}
