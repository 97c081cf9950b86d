// The portable forward pass. A block of four warps owns 128 queries of one head, and keys stream
// past in tiles of N. No two blocks write to one place.
#pragma once
#include "attention/kernels/portable/tile.cuh"

// The block's shared memory. With 32 queries to a warp, each load from there feeds four mma.
template <int D, int N>
struct ForwardTiles {
    static constexpr int QUERIES = 128, WARP_QUERIES = 32, THREADS = 4 * WARP;
    SharedTile<QUERIES, D> q;
    SharedTile<N, D> k, v;
    Mask<QUERIES> mask;
};

template <int D, int N, typename Tiles = ForwardTiles<D, N>>
__global__ void __launch_bounds__(Tiles::THREADS) forward_kernel(float *out, float *lse, Launch l) {
    constexpr int M = Tiles::WARP_QUERIES, THREADS = Tiles::THREADS;
    Tiles &shared = *shared_memory<Tiles>();
    Task task(l, blockIdx.x); // late queries see the most, so it is well that they start first
    int first = task.tile * Tiles::QUERIES, my_row = warp_index() * M;
    Span keys = shared.mask.load([&](int i) { return keys_of(l, first + i); });
    if (keys.lo >= keys.hi) return;
    fetch<THREADS>(shared.q, task.of(l.b.q, D), first);
    fetch<THREADS>(shared.k, kv_rows<D>(task, KEY), keys.lo);

    WarpTile<M, D> sum = {};
    OnlineSoftmax<M> softmax;

    // V arrives while K is in use, and the next K while V is.
    for (int key = keys.lo; key < keys.hi; key += N) {
        cp_async_wait();
        __syncthreads(); // K is here, and the last V has been read
        fetch<THREADS>(shared.v, kv_rows<D>(task, VALUE), key);
        auto s = dot_rows<M>(shared.q, my_row, shared.k); // S = Q K^T
        cp_async_wait();
        __syncthreads(); // V is here, and K has been read
        if (key + N < keys.hi) fetch<THREADS>(shared.k, kv_rows<D>(task, KEY), key + N);
        shared.mask.apply(s, my_row, key, -INFINITY);
        softmax.add_scores(s, l.scale);
        softmax.rescale(sum);
        add_weighted_rows(sum, s, shared.v); // out += P V
    }
    softmax.merge(out, lse, task, first + my_row, sum);
}
