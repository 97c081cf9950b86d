// What the two backward kernels share. A block owns 128 keys of one query head, with their dK and
// dV in its registers, and queries stream past in tiles of M. Keys are the rows and queries the
// columns, so a block's tiles are P^T and dS^T.
//
// dQ sums over keys, and so over blocks. Float sums depend on their order, so each tile of queries
// has a counter, and the blocks take turns to add: from the last of its keys to the first. Under a
// causal mask that is also the order in which they get there.
#pragma once
#include "attention/kernels/flash.cuh"

constexpr int KEYS = KEY_MULTIPLE;

// Calls f with a launch for each stretch of queries, with the tiles of keys that it sees. Keys that
// no query sees need gradients of zero, so a launch also takes the tiles that those before it have
// passed over, and the last launch takes all that are left.
template <typename F>
void for_each_query_stretch(const BackwardArgs &g, Block b, F f) {
    Span keys = g.keys;
    int row_bytes = 8 * b.h.head_dim; // Q and dO in bf16, and dQ in floats
    for (int first = 0, written = keys.lo / KEYS; first < b.rows; first += STRETCH) {
        Launch l = launch_of(b, first, row_bytes);
        int lo = std::clamp(b.host_spans[first].lo, keys.lo, keys.hi);
        int hi = std::clamp(b.host_spans[l.stretch.hi - 1].hi, keys.lo, keys.hi);
        bool last = l.stretch.hi == b.rows;
        if (lo == hi && !last) continue; // these queries see none of the keys
        l.tiles = {MIN(lo / KEYS, written), (int)ceil_div(last ? keys.hi : hi, KEYS)};
        l.written = written;
        written = l.tiles.hi;
        device_zero(g.counters, flash_counters(b.h) * sizeof(int));
        f(l);
        heartbeat();
    }
}

// One thread of each block draws the number of its Task. Blocks may start in any order. With
// tickets, all those that a block waits for have started.
DEVICE int draw_ticket(const BackwardArgs &g) { return atomicAdd(g.counters, 1); }

// The tiles of queries that a block must visit, given the queries that see its keys. A tile waits
// for a turn of every block between its first key and its last. So a block visits it even if it
// lies in a gap between the tile's spans, where no query sees it.
template <int M>
DEVICE Span query_tiles(const Launch &l, Span queries) {
    if (queries.lo == l.stretch.hi) return {0, 0};
    return {queries.lo / M, (queries.hi + M - 1) / M};
}

// Counts the blocks that have added to a tile of this head's dQ.
template <int M>
DEVICE int *turn_counter(const BackwardArgs &g, const Launch &l, const Task &task, int tile) {
    static_assert(STRETCH / M <= TURNS_PER_HEAD);
    return g.counters + 1 + task.head * TURNS_PER_HEAD + tile - l.stretch.lo / M;
}

// One thread of a block waits for its turn at a tile, and one passes it on after the block's adds.
template <int M>
DEVICE void await_turn(const BackwardArgs &g, const Launch &l, const Task &task, int tile) {
    int last_query = min(tile * M + M, l.b.rows) - 1;
    int last_key = min(l.b.spans[last_query].hi, g.keys.hi) - 1;
    int blocks_before = last_key / KEYS - task.tile;
    spin_until([&] { return counter_read(turn_counter<M>(g, l, task, tile)) == blocks_before; });
}

template <int M>
DEVICE void pass_turn(const BackwardArgs &g, const Launch &l, const Task &task, int tile) {
    counter_increment(turn_counter<M>(g, l, task, tile));
}

// Stores a warp's rows of dK or of dV, for the keys from `first` on. A tile's first launch writes
// them, and later ones add to them.
template <int M, int D>
DEVICE void merge_gradient(const BackwardArgs &g, const Launch &l, const Task &task, int first,
                           Part part, WarpTile<M, D> &gradient) {
    float keep = task.tile < l.written ? 1 : 0;
    UNROLL for (int r = 0; r < M / 8; r++) {
        int row = first + gradient.row(r);
        if (row >= l.b.rows) continue;
        float *pair = task.of(g.head_dkv, 2 * D).row(row - g.keys.lo);
        gradient.merge_row(pair + part * D, r, keep, 1);
    }
}
