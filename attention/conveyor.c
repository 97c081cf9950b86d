#include "attention/conveyor.h"

// A shard that is on this rank already is not copied: only its index moves. Shards that arrive fill
// the slots from the last one down, so `own` may lie in the first slots.
void *conveyor_shard(const Conveyor *c, int j, int step) {
    int n = c->split->held_shards, i = j - step;
    if (i >= 0 || c->split->ring.size == 1) return (char *)c->own + (i + n) % n * c->bytes;
    return (char *)c->slots + (i % (n + 1) + n + 1) % (n + 1) * c->bytes;
}

Exchange conveyor_hop(const Conveyor *c, int step) {
    Group g = c->split->ring;
    return (Exchange){.send = conveyor_shard(c, c->split->held_shards - 1, step),
                      .to = group_rank(g, g.index + 1),
                      .receive = conveyor_shard(c, 0, step + 1),
                      .from = group_rank(g, g.index - 1),
                      .bytes = c->bytes};
}

// Under a sliding window the ring stops early, so the owner is not always the next rank.
void conveyor_send_home(const Conveyor *sums, int steps, real *dkv, real *scratch) {
    const Split *split = sums->split;
    Group g = split->ring;
    int n = split->held_shards, last = steps - 1;
    size_t size = sums->bytes / sizeof(float);
    Exchange hops[MAX(n, 1)];
    for (int j = 0; j < n; j++) {
        int shard = split->first_shard + j, keys = ring_key_shard(&split->layout, shard, last);
        real *done = g.size > 1 ? scratch + j * size : dkv + keys * size;
        device_narrow(done, conveyor_shard(sums, j, last), size);
        hops[j] = (Exchange){done, group_rank(g, keys / n), dkv + j * size,
                             group_rank(g, (shard + last) / n), size * sizeof *dkv};
    }
    if (g.size > 1) comm_start(hops, n);
}
