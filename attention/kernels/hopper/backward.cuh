// The backward pass on Hopper: one pass of five products. turns.cuh says how blocks share the work.
// Each of a block's two consumers has half of its keys.
#pragma once
#include "attention/kernels/hopper/parts.cuh"
#include "attention/kernels/turns.cuh"

static_assert(KEYS == 2 * GROUP_ROWS);

struct BackwardMaps {
    CUtensorMap q, kv, dout, dq;
};

// The block's shared memory.
template <int D, int M, int STAGES, int DQ_STAGES>
struct Backward {
    static constexpr int QUERIES = M, THREADS = 3 * GROUP, DQ_BUFFERS = DQ_STAGES;
    static_assert(DQ_STAGES < 4 && M * D <= 2 * 64 * 64);
    Panels<bf16, KEYS, D> k, v;
    Panels<bf16, M, D> q[STAGES], dout[STAGES];
    Panels<bf16, KEYS, M> ds_t; // both consumers' dS^T, since dQ needs all the keys
    Panels<float, M, D> dq[DQ_STAGES];
    float lse[STAGES][M], delta[STAGES][M]; // delta comes multiplied by the scale
    Barrier kv_full;
    Pipe<STAGES> q_pipe; // carries dout, lse and delta too
    Pipe<1> ds_pipe;
    Pipe<DQ_STAGES> dq_pipe;
    Mask<KEYS> mask;
    int ticket;

    DEVICE void init() {
        barrier_init(&kv_full, 1);
        q_pipe.init(2, 8);
        ds_pipe.init(8, 8);
        dq_pipe.init(8, 1);
    }

    // One warp. lse and delta lie too far apart for the TMA, so its lanes copy those.
    DEVICE void produce(const BackwardMaps &maps, const BackwardArgs &g, const Task &task,
                        int first, Span tiles, float scale) {
        if (lane_index() == 0) {
            barrier_arrive_and_expect(&kv_full, sizeof k + sizeof v);
            k.fetch(maps.kv, 2 * task.kv_head, first, kv_full);
            v.fetch(maps.kv, 2 * task.kv_head + 1, first, kv_full);
        }
        for (int i = 0, query = tiles.lo * M; query < tiles.hi * M; i++, query += M) {
            unsigned stage = (unsigned)i % STAGES;
            q_pipe.await_room(i);
            if (lane_index() == 0) {
                barrier_arrive_and_expect(&q_pipe.full(i), sizeof *q + sizeof *dout);
                q[stage].fetch(maps.q, task.head, query, q_pipe.full(i));
                dout[stage].fetch(maps.dout, task.head, query, q_pipe.full(i));
            }
            UNROLL for (int j = 0; j < M; j += WARP) {
                int row = min(query + j + lane_index(), task.b.rows - 1);
                lse[stage][j + lane_index()] = __ldg(task.of(g.lse, 1).row(row));
                delta[stage][j + lane_index()] = scale * __ldg(task.of(g.delta, 1).row(row));
            }
            arrive_as_warp(q_pipe.full(i));
        }
    }

    // One thread for each buffer of dQ, so that one add is in flight while the next waits its turn.
    DEVICE void add_dq(const BackwardMaps &maps, const BackwardArgs &g, const Launch &l,
                       const Task &task, int stage, Span tiles) {
        for (int i = stage, tile = tiles.lo + i; tile < tiles.hi;
             i += DQ_STAGES, tile += DQ_STAGES) {
            await_turn<M>(g, l, task, tile);
            global_proxy_fence();
            dq_pipe.await_tile(i);
            dq[stage].add_to(maps.dq, task.head, tile * M);
            tma_add_wait();
            barrier_arrive(&dq_pipe.empty(i));
            pass_turn<M>(g, l, task, tile);
        }
    }

    // A consumer makes half of dQ^T[D][M]: 64 of its rows if it has 128, else half of its columns.
    // Transposed, a warp's stores into dq[M][D] fall in different banks.
    static constexpr int DQ_COLS = D == 128 ? M : M / 2;

    DEVICE void consume(Result<D> &dk, Result<D> &dv, int me, Span tiles, float scale) {
        int my_row = me * GROUP_ROWS + warp_index() % 4 * 16, lane = lane_index();
        int dq_row = D == 128 ? me * 64 : 0, dq_col = D == 128 ? 0 : me * DQ_COLS;
        Span unmasked = mask.common(my_row, 16);
        wait_for_phase(kv_full, 0);
        for (unsigned i = 0, count = tiles.hi - tiles.lo; i < count; i++) {
            unsigned stage = i % STAGES;
            Result<M> s, dp;
            Weights<M> p, ds;
            q_pipe.await_tile(i);
            start_dot_rows(s, k, me * GROUP_ROWS, q[stage]);     // S^T = K Q^T
            start_dot_rows(dp, v, me * GROUP_ROWS, dout[stage]); // dP^T = V dO^T
            finish<1>(s);
            s.each([&](float &x, int, int c) {
                x = fast_exp2(x * (scale * LOG2_E) - lse[stage][s.col(c)]);
            });
            mask.apply(s, my_row, (tiles.lo + i) * M, 0, &unmasked);
            finish<0>(dp);
            dp.each([&](float &x, int r, int c) { // scaling dS here is free, and covers dQ and dK
                x = s.at(r, c) * (x * scale - delta[stage][dp.col(c)]);
            });
            p.take(s);
            ds.take(dp);
            start_weighted_rows(dv, p, dout[stage]); // dV += P^T dO

            ds_pipe.await_room(i);
            UNROLL for (int c = 0; c < M; c += 16) {
                stmatrix(ds_t.at(my_row + lane % 16, c + lane / 16 * 8), ds.left[c / 16]);
            }
            proxy_fence();
            arrive_as_warp(ds_pipe.full(i));
            ds_pipe.await_tile(i);
            Result<DQ_COLS> dq_t;
            start_dot_columns(dq_t, k, dq_row, ds_t, dq_col); // dQ^T = K^T dS^T
            start_weighted_rows(dk, ds, q[stage]);            // dK += dS^T Q
            finish<1>(dv, p, dq_t);
            arrive_as_warp(ds_pipe.empty(i));

            dq_pipe.await_room(i);
            dq_t.each([&](float &x, int r, int c) { // every eighth row is shuffled alike
                int query = dq_col + dq_t.col(c % 2), col = dq_row + my_row % 64 + dq_t.row(r);
                dq[i % DQ_STAGES].at(query, col)[c / 2 * 8 * dq->WIDTH] = x;
            });
            proxy_fence();
            arrive_as_warp(dq_pipe.full(i));
            finish<0>(dk, ds);
            arrive_as_warp(q_pipe.empty(i));
        }
    }
};

template <int D, typename Shared>
__global__ void __launch_bounds__(Shared::THREADS, 1)
    hopper_backward_kernel(const __grid_constant__ BackwardArgs g,
                           const __grid_constant__ BackwardMaps maps,
                           const __grid_constant__ Launch l) {
    constexpr int M = Shared::QUERIES;
    Shared &shared = *shared_memory<Shared>();
    if (threadIdx.x == 0) {
        shared.ticket = draw_ticket(g);
        shared.init();
    }
    __syncthreads(); // the ticket is here
    Task task(l, shared.ticket);
    int first = task.tile * KEYS;
    Span queries = shared.mask.load([&](int i) { return queries_of(l, first + i); });
    Span tiles = query_tiles<M>(l, queries);
    bool idle = tiles.lo == tiles.hi;
    if (idle && task.tile < l.written) return;

    if (int me = role(); me < 0) {
        shrink_registers<PRODUCER_REGISTERS<2>>();
        int stage = warp_index() - 1;
        if (idle) return;
        if (stage < 0)
            shared.produce(maps, g, task, first, tiles, l.scale);
        else if (stage < Shared::DQ_BUFFERS && lane_index() == 0)
            shared.add_dq(maps, g, l, task, stage, tiles);
    } else {
        grow_registers<CONSUMER_REGISTERS<2>>();
        Result<D> dk = {}, dv = {};
        if (!idle) shared.consume(dk, dv, me, tiles, l.scale);
        int my_first = first + (warp_index() - 4) * 16;
        merge_gradient(g, l, task, my_first, KEY, dk);
        merge_gradient(g, l, task, my_first, VALUE, dv);
    }
}
