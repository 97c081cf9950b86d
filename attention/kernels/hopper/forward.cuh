// The forward pass on Hopper. A block owns 64 queries for each consumer, and keys stream past it in
// tiles of N. The softmax takes about as long as the products, on other units, so two things
// overlap them: a consumer takes the softmax of one tile while its product with the last one runs,
// and the consumers take turns at the tensor cores.
#pragma once
#include "attention/kernels/hopper/parts.cuh"

struct ForwardMaps {
    CUtensorMap q, kv;
};

// The block's shared memory.
template <int D, int CONSUMERS, int N, int STAGES>
struct Forward {
    static constexpr int QUERIES = CONSUMERS * GROUP_ROWS, THREADS = (1 + CONSUMERS) * GROUP;
    Panels<bf16, QUERIES, D> q;
    Panels<bf16, N, D> k[STAGES], v[STAGES];
    Barrier q_full, turn[CONSUMERS];
    Pipe<STAGES> k_pipe, v_pipe;
    Mask<QUERIES> mask;

    DEVICE void init() {
        barrier_init(&q_full, 1);
        for (Barrier &b : turn) barrier_init(&b, 4);
        k_pipe.init(1, 4 * CONSUMERS);
        v_pipe.init(1, 4 * CONSUMERS);
    }

    // One thread. K runs a tile ahead of V, as it does in the consumers.
    DEVICE void produce(const ForwardMaps &maps, const Task &task, int first, Span keys) {
        auto send = [&](Pipe<STAGES> &pipe, Panels<bf16, N, D> *to, int part, unsigned i) {
            pipe.await_room(i);
            barrier_arrive_and_expect(&pipe.full(i), sizeof *to);
            to[i % STAGES].fetch(maps.kv, 2 * task.kv_head + part, keys.lo + i * N, pipe.full(i));
        };
        barrier_arrive_and_expect(&q_full, sizeof q);
        q.fetch(maps.q, task.head, first, q_full);
        int tiles = (keys.hi - keys.lo + N - 1) / N;
        for (int i = 0; i <= tiles; i++) {
            if (i < tiles) send(k_pipe, k, 0, i);
            if (i > 0) send(v_pipe, v, 1, i - 1);
        }
    }

    DEVICE void consume(float *out, float *lse, const Task &task, int me, int first, Span keys,
                        float scale) {
        unsigned tiles = (keys.hi - keys.lo + N - 1) / N;
        int my_row = me * GROUP_ROWS + warp_index() % 4 * 16;
        Result<D> sum = {};
        Result<N> s;
        Weights<N> p;
        OnlineSoftmax<16> softmax;
        auto scores_to_weights = [&](unsigned i) {
            arrive_as_warp(k_pipe.empty(i));
            mask.apply(s, my_row, keys.lo + i * N, -INFINITY);
            softmax.add_scores(s, scale);
            // The next K is awaited here because ptxas cannot lift the wait for P V over a loop.
            // It would otherwise put that wait before the softmax, and nothing would overlap.
            if (i + 1 < tiles) k_pipe.await_tile(i + 1);
        };

        wait_for_phase(q_full, 0);
        k_pipe.await_tile(0);
        start_dot_rows(s, q, me * GROUP_ROWS, k[0]);
        finish<0>(s);
        scores_to_weights(0);
        p.take(s);
        for (unsigned i = 1; i < tiles; i++) {
            wait_for_phase(turn[me], me == 0 ? i - 2 : i - 1);    // the first starts at once
            start_dot_rows(s, q, me * GROUP_ROWS, k[i % STAGES]); // S = Q K^T
            v_pipe.await_tile(i - 1);
            start_weighted_rows(sum, p, v[(i - 1) % STAGES]); // out += P V, of the tile before
            arrive_as_warp(turn[(me + 1) % CONSUMERS]);
            finish<1>(s);
            scores_to_weights(i);
            finish<0>(sum, p, s);
            arrive_as_warp(v_pipe.empty(i - 1));
            softmax.rescale(sum);
            p.take(s);
        }
        v_pipe.await_tile(tiles - 1);
        start_weighted_rows(sum, p, v[(tiles - 1) % STAGES]);
        finish<0>(sum, p);
        softmax.merge(out, lse, task, first + my_row, sum);
    }
};

// A block does one tile and ends. Blocks that stayed for more would leave NCCL no SM to start on.
template <typename Shared>
__global__ void __launch_bounds__(Shared::THREADS, 1)
    hopper_forward_kernel(float *out, float *lse, const __grid_constant__ ForwardMaps maps,
                          const __grid_constant__ Launch l) {
    Shared &shared = *shared_memory<Shared>();
    Task task(l, blockIdx.x); // late queries see the most, so they start first
    int first = task.tile * Shared::QUERIES;
    if (threadIdx.x == 0) shared.init();
    Span keys = shared.mask.load([&](int i) { return keys_of(l, first + i); });
    if (keys.lo >= keys.hi) return;
    if (int me = role(); me < 0) {
        shrink_registers<PRODUCER_REGISTERS<Shared::QUERIES / GROUP_ROWS>>();
        if (threadIdx.x == 0) shared.produce(maps, task, first, keys);
    } else {
        grow_registers<CONSUMER_REGISTERS<Shared::QUERIES / GROUP_ROWS>>();
        shared.consume(out, lse, task, me, first, keys, l.scale);
    }
}
