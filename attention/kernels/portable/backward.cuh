// The portable backward pass: one pass of five products. turns.cuh says how blocks share the work.
//
// A warp has the registers for dK or dV of 32 keys, but not for both. So a block has two teams of
// four warps, which run the same two products on different operands:
//
//     the value team    P^T  = 2^(K Q^T - lse)          dV += P^T dO
//     the key team      dS^T = P^T (V dO^T - delta)     dK += dS^T Q
//
// P^T, and then dS^T, pass through one tile of shared memory, and all warps make dQ^T = K^T dS^T.
#pragma once
#include "attention/kernels/portable/tile.cuh"
#include "attention/kernels/turns.cuh"

constexpr int TEAM_WARPS = 4, WARP_KEYS = KEYS / TEAM_WARPS, BOTH_TEAMS = 2 * TEAM_WARPS * WARP;

// One tile of queries in shared memory.
template <int D, int M>
struct QueryTile {
    SharedTile<M, D> q, dout;
    float lse[M], delta[M];

    DEVICE void start_fetch(const BackwardArgs &g, const Task &task, int first) {
        fetch<BOTH_TEAMS>(q, task.of(task.b.q, D), first);
        fetch<BOTH_TEAMS>(dout, task.of(g.dout, D), first);
        int i = threadIdx.x, row = min(first + i, task.b.rows - 1);
        if (i >= M) return;
        cp_async_4(&lse[i], task.of(g.lse, 1).row(row), first + i < task.b.rows);
        cp_async_4(&delta[i], task.of(g.delta, 1).row(row), first + i < task.b.rows);
    }
};

// The block's shared memory. With two stages, a tile of queries arrives while another is in use.
template <int D, int M, int STAGES>
struct BackwardTiles {
    SharedTile<KEYS, D> k, v;
    PaddedTile<KEYS, M> weights; // P^T, and then dS^T
    QueryTile<D, M> stages[STAGES];
    Mask<KEYS> mask;
    int ticket;
};

// A warp writes its rows of the weights.
template <int M>
DEVICE void store_rows(PaddedTile<KEYS, M> &to, int my_row, WarpTile<WARP_KEYS, M> &x) {
    x.each_pair([&](float &a, float &b, int r, int c) { to.pair(my_row, r, c) = pack_bf16(a, b); });
}

// A warp multiplies x by its rows of the weights, element by element.
template <int M>
DEVICE void multiply_by_rows(WarpTile<WARP_KEYS, M> &x, PaddedTile<KEYS, M> &by, int my_row) {
    x.each_pair([&](float &a, float &b, int r, int c) {
        uint32_t pair = by.pair(my_row, r, c);
        a *= low_half(pair);
        b *= high_half(pair);
    });
}

// Each warp makes an eighth of dQ^T[D][M], and adds it to the queries from `first` on. Transposed,
// each add of a warp covers whole sectors of 32 bytes.
template <int D, int M>
DEVICE void add_to_dq(HeadRows<float> dq, int first, const SharedTile<KEYS, D> &k,
                      const PaddedTile<KEYS, M> &ds) {
    constexpr int ROWS = MAX(16, D / 4), WARPS_DOWN = D / ROWS, COLS = M * WARPS_DOWN / 8;
    int row = warp_index() % WARPS_DOWN * ROWS, col = warp_index() / WARPS_DOWN * COLS;
    auto part = dot_columns<ROWS, COLS>(k, row, ds, col);
    UNROLL for (int c = 0; c < part.MY_COLS; c++) {
        int query = min(first + col + part.col(c), dq.count - 1); // queries past the end add zeros
        float *to = dq.row(query) + row + part.row(0);
        UNROLL for (int r = 0; r < part.MY_ROWS; r++) add_to_global(to + 8 * r, part.at(r, c));
    }
}

template <int D, int M, int STAGES>
__global__ void __launch_bounds__(BOTH_TEAMS) backward_kernel(BackwardArgs g, Launch l) {
    auto &shared = *shared_memory<BackwardTiles<D, M, STAGES>>();
    if (threadIdx.x == 0) shared.ticket = draw_ticket(g);
    __syncthreads(); // the ticket is here
    Task task(l, shared.ticket);
    int first = task.tile * KEYS, my_row = warp_index() % TEAM_WARPS * WARP_KEYS;
    Part team = warp_index() < TEAM_WARPS ? KEY : VALUE;
    Span queries = shared.mask.load([&](int i) { return queries_of(l, first + i); });
    Span tiles = query_tiles<M>(l, queries);
    if (tiles.lo < tiles.hi) {
        fetch<BOTH_TEAMS>(shared.k, kv_rows<D>(task, KEY), first);
        fetch<BOTH_TEAMS>(shared.v, kv_rows<D>(task, VALUE), first);
        shared.stages[tiles.lo % STAGES].start_fetch(g, task, tiles.lo * M);
    } else if (task.tile < l.written) {
        return;
    }

    // Waiting for a turn and passing it on both stall a warp. Each falls to a thread of the team
    // that has less to do at that point.
    bool passes_turns = threadIdx.x == 0, awaits_turns = threadIdx.x == TEAM_WARPS * WARP;
    WarpTile<WARP_KEYS, D> gradient = {}; // dK or dV
    for (int tile = tiles.lo; tile < tiles.hi; tile++) {
        auto &now = shared.stages[tile % STAGES], &next = shared.stages[(tile + 1) % STAGES];
        bool more = tile + 1 < tiles.hi;
        cp_async_wait();
        __syncthreads(); // Q and dO are here, and the last tile's dQ has been added
        if (STAGES == 2 && more) next.start_fetch(g, task, (tile + 1) * M);

        auto w = dot_rows<WARP_KEYS>(team == VALUE ? shared.k : shared.v, my_row,
                                     team == VALUE ? now.q : now.dout); // S^T or dP^T
        if (team == VALUE) {
            w.each([&](float &x, int, int c) {
                x = fast_exp2(x * (l.scale * LOG2_E) - now.lse[w.col(c)]);
            });
            shared.mask.apply(w, my_row, tile * M, 0);
            store_rows(shared.weights, my_row, w);
        } else { // scaling dS here covers both dQ and dK
            w.each([&](float &x, int, int c) { x = x * l.scale - now.delta[w.col(c)] * l.scale; });
            if (passes_turns && tile > tiles.lo) pass_turn<M>(g, l, task, tile - 1);
        }
        __syncthreads(); // P is here

        if (team == KEY) {
            multiply_by_rows(w, shared.weights, my_row);
            store_rows(shared.weights, my_row, w);
        }
        add_weighted_rows(gradient, w, team == VALUE ? now.dout : now.q);
        if (awaits_turns) await_turn<M>(g, l, task, tile);
        __syncthreads(); // dS is here, Q and dO have been read, and it is this block's turn

        if (STAGES == 1 && more) next.start_fetch(g, task, (tile + 1) * M);
        add_to_dq(task.of(g.dq, D), tile * M, shared.k, shared.weights);
    }
    __syncthreads(); // the last tile's dQ has been added
    if (passes_turns && tiles.lo < tiles.hi) pass_turn<M>(g, l, task, tiles.hi - 1);
    merge_gradient(g, l, task, first + my_row, team, gradient);
}
