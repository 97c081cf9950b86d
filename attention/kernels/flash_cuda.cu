// Flash attention on the tensor cores. In each kernel a block owns a tile of one head's rows and
// streams the other side past it, so no two blocks write to one place and there are no atomics.
// A warp owns M of those rows, and the tiles that stream past have N.
#include "attention/kernels/tile.cuh"

extern "C" {
#include "attention/flash.h"
}

bool flash_has_head_dim(int head_dim) {
    return head_dim == 32 || head_dim == 64 || head_dim == 128;
}
size_t flash_workspace_bytes(int) { return 0; }

// A block's head, and that head's view of each array.
template <int D>
struct Task {
    const Block &b;
    int head = blockIdx.x % b.h.heads, kv_head = head / (b.h.heads / b.h.kv_heads);
    int tile = blockIdx.x / b.h.heads, tiles = gridDim.x / b.h.heads;

    template <typename T>
    DEVICE HeadRows<T> of(T *array, int width) const {
        return {array + head * width, b.h.heads * width, b.rows};
    }
    DEVICE HeadRows<const bf16> k() const {
        return {b.kv + kv_head * 2 * D, b.h.kv_heads * 2 * D, b.rows};
    }
    DEVICE HeadRows<const bf16> v() const { return {k().first + D, k().stride, b.rows}; }
};

static DEVICE Span within(Span stretch, Span span) {
    return {min(max(span.lo, stretch.lo), stretch.hi), min(max(span.hi, stretch.lo), stretch.hi)};
}

// For each of a block's rows, the span of the other side's rows that it meets.
template <int M>
struct Mask {
    Span spans[WARPS * M];

    // Returns what any row meets, within the stretch.
    template <typename SpanOfRow>
    DEVICE Span load(Span stretch, SpanOfRow span_of) {
        if (threadIdx.x < WARPS * M) spans[threadIdx.x] = within(stretch, span_of(threadIdx.x));
        __syncthreads(); // every row's span is here
        return {spans[0].lo, spans[WARPS * M - 1].hi};
    }

    // Sets what lies outside the spans to `value`, in this warp's tile of columns from `first` on.
    template <int N>
    DEVICE void apply(WarpTile<M, N> &tile, int first, float value) const {
        const Span *mine = spans + warp_index() * M;
        if (mine[M - 1].lo <= first && first + N <= mine[0].hi) return; // only edges need it
        tile.each([&](float &x, int r, int c) {
            Span span = mine[tile.row(r)];
            int my_first = first + tile.col(0), offset = c / 2 * 8 + c % 2;
            if (offset < span.lo - my_first || offset >= span.hi - my_first) x = value;
        });
    }
};

// ---- Forward ----

template <int D, int M, int N>
struct ForwardTiles {
    SharedTile<WARPS * M, D> q;
    SharedTile<N, D> k, v;
    Mask<M> mask;
};

// The online softmax. So far a row's output is sum / total, with weights 2^(score - top). This
// raises top to cover the new scores, shrinks what is there to match, and turns scores to weights.
template <int D, int M, int N>
static DEVICE void soften(WarpTile<M, N> &s, WarpTile<M, D> &sum, float *top, float *total,
                          float to_base_2) {
    float shrink[M / 8];
    bool raised = false;
    UNROLL for (int r = 0; r < M / 8; r++) {
        float best = -INFINITY;
        UNROLL for (int c = 0; c < N / 4; c++) best = fmaxf(best, s.at(r, c));
        float new_top = fmaxf(top[r], warp_reduce(best, Max(), 4) * to_base_2);
        float base = new_top == -INFINITY ? 0 : new_top; // the row may have seen no key yet
        shrink[r] = fast_exp2(top[r] - base);
        raised |= new_top > top[r];
        top[r] = new_top;
        total[r] *= shrink[r];
        UNROLL for (int c = 0; c < N / 4; c++) {
            total[r] += s.at(r, c) = fast_exp2(s.at(r, c) * to_base_2 - base);
        }
    }
    // Far into a long sequence, a tile seldom has a new top.
    if (__any_sync(ALL_LANES, raised)) sum.each([&](float &x, int r, int) { x *= shrink[r]; });
}

template <int D, int M, int N>
static __global__ void __launch_bounds__(THREADS)
    forward_kernel(float *out, float *lse, Block b, Span stretch, float scale) {
    auto &shared = *shared_memory<ForwardTiles<D, M, N>>();
    Task<D> task{b};
    int first = (task.tiles - 1 - task.tile) * WARPS * M; // late queries see the most: start them
    int mine = first + warp_index() * M;
    Span keys =
        shared.mask.load(stretch, [&](int i) { return b.spans[min(first + i, b.rows - 1)]; });
    if (keys.lo >= keys.hi) return;
    shared.q.fetch(task.of(b.q, D), first);
    shared.k.fetch(task.k(), keys.lo);

    WarpTile<M, D> sum = {};
    float top[M / 8], total[M / 8] = {}; // each of a row's four threads has a part of its total
    UNROLL for (int r = 0; r < M / 8; r++) top[r] = -INFINITY;

    // V arrives while K is in use, and the next K while V is.
    for (int key = keys.lo; key < keys.hi; key += N) {
        cp_async_wait();
        __syncthreads(); // K is here, and the last V has been read
        shared.v.fetch(task.v(), key);
        auto s = dot_rows<M>(shared.q, warp_index() * M, shared.k); // S = Q K^T
        cp_async_wait();
        __syncthreads(); // V is here, and K has been read
        if (key + N < keys.hi) shared.k.fetch(task.k(), key + N);
        shared.mask.apply(s, key, -INFINITY);
        soften(s, sum, top, total, scale * LOG2_E);
        add_weighted_rows(sum, s, shared.v); // out += P V
    }

    // Earlier blocks join as one more key, whose score is lse and whose value is the output so far.
    UNROLL for (int r = 0; r < M / 8; r++) {
        int row = mine + sum.row(r);
        float *row_lse = task.of(lse, 1).row(row), before = row < b.rows ? *row_lse : 0;
        float added = warp_reduce(total[r], Sum(), 4);
        __syncwarp(); // all four threads have read lse
        if (row >= b.rows || added == 0) continue;
        float new_top = fmaxf(top[r], before);
        float old_weight = fast_exp2(before - new_top), new_weight = fast_exp2(top[r] - new_top);
        float whole = old_weight + added * new_weight;
        if (lane_index() % 4 == 0) *row_lse = new_top + log2f(whole);
        sum.merge_row(task.of(out, D).row(row), r, old_weight / whole, new_weight / whole);
    }
}

// ---- Backward ----
// Both kernels rebuild P = 2^(S - lse), and from it dS = P (dP - delta), where dP = dO V^T.

struct Upstream {
    const bf16 *dout;
    const float *lse, *delta;
};

template <int D, int M, int N>
struct DqTiles {
    SharedTile<WARPS * M, D> q, dout;
    SharedTile<N, D> k, v;
    Mask<M> mask;
};

template <int D, int M, int N>
static __global__ void __launch_bounds__(THREADS)
    dq_kernel(float *dq, Upstream up, Block b, Span stretch, float scale) {
    auto &shared = *shared_memory<DqTiles<D, M, N>>();
    Task<D> task{b};
    int first = (task.tiles - 1 - task.tile) * WARPS * M, mine = first + warp_index() * M;
    Span keys =
        shared.mask.load(stretch, [&](int i) { return b.spans[min(first + i, b.rows - 1)]; });
    if (keys.lo >= keys.hi) return;
    shared.q.fetch(task.of(b.q, D), first);
    shared.dout.fetch(task.of(up.dout, D), first);
    shared.v.fetch(task.v(), keys.lo);

    WarpTile<M, D> sum = {};
    float lse[M / 8], delta[M / 8];
    UNROLL for (int r = 0; r < M / 8; r++) {
        int query = min(mine + sum.row(r), b.rows - 1);
        lse[r] = *task.of(up.lse, 1).row(query);
        delta[r] = *task.of(up.delta, 1).row(query);
    }

    // K arrives while V is in use, and the next V while K is.
    for (int key = keys.lo; key < keys.hi; key += N) {
        cp_async_wait();
        __syncthreads(); // V is here, and the last K has been read
        shared.k.fetch(task.k(), key);
        auto ds = dot_rows<M>(shared.dout, warp_index() * M, shared.v);
        cp_async_wait();
        __syncthreads(); // K is here, and V has been read
        if (key + N < keys.hi) shared.v.fetch(task.v(), key + N);
        auto p = dot_rows<M>(shared.q, warp_index() * M, shared.k);
        p.each([&](float &x, int r, int) { x = fast_exp2(x * (scale * LOG2_E) - lse[r]); });
        shared.mask.apply(p, key, 0);
        ds.each([&](float &x, int r, int c) { x = p.at(r, c) * (x - delta[r]); });
        add_weighted_rows(sum, ds, shared.k); // dQ += dS K
    }
    UNROLL for (int r = 0; r < M / 8; r++) {
        int row = mine + sum.row(r);
        if (row < b.rows) sum.merge_row(task.of(dq, D).row(row), r, 1, scale);
    }
}

template <int D, int M, int N>
struct DkvTiles {
    SharedTile<WARPS * M, D> k, v;
    SharedTile<N, D> q[2], dout; // one Q in use, and one arriving
    float lse[2][N], delta[2][N];
    Mask<M> mask;
};

// The queries that see a key. Spans never fall, so those are a span too: from the first query whose
// span ends after the key, to the first whose span starts after it.
static DEVICE Span queries_of(const Block &b, int key) {
    Span found = {0, 0};
    for (int jump = 1 << 29; jump > 0; jump /= 2) {
        if (found.lo + jump <= b.rows && b.spans[found.lo + jump - 1].hi <= key) found.lo += jump;
        if (found.hi + jump <= b.rows && b.spans[found.hi + jump - 1].lo <= key) found.hi += jump;
    }
    return found;
}

// Here keys are the rows and queries the columns, so the tiles are P^T and dS^T.
template <int D, int M, int N>
static __global__ void __launch_bounds__(THREADS)
    dkv_kernel(float *head_dkv, Upstream up, Block b, Span stretch, float scale) {
    auto &shared = *shared_memory<DkvTiles<D, M, N>>();
    Task<D> task{b};
    int first = task.tile * WARPS * M; // early keys are seen the most: start them
    int mine = first + warp_index() * M;
    Span queries = shared.mask.load(stretch, [&](int i) { return queries_of(b, first + i); });
    auto fetch = [&](int slot, int query) {
        shared.q[slot].fetch(task.of(b.q, D), query);
        int i = threadIdx.x, row = min(query + i, b.rows - 1);
        if (i >= N) return;
        cp_async_4(&shared.lse[slot][i], task.of(up.lse, 1).row(row), query + i < b.rows);
        cp_async_4(&shared.delta[slot][i], task.of(up.delta, 1).row(row), query + i < b.rows);
    };
    if (queries.lo >= queries.hi) return;
    shared.k.fetch(task.k(), first);
    shared.v.fetch(task.v(), first);
    fetch(0, queries.lo);

    WarpTile<M, D> dk = {}, dv = {};
    for (int query = queries.lo, slot = 0; query < queries.hi; query += N, slot ^= 1) {
        cp_async_wait();
        __syncthreads(); // Q is here, and the last dO has been read
        shared.dout.fetch(task.of(up.dout, D), query);
        auto p = dot_rows<M>(shared.k, warp_index() * M, shared.q[slot]);
        p.each([&](float &x, int, int c) {
            x = fast_exp2(x * (scale * LOG2_E) - shared.lse[slot][p.col(c)]);
        });
        shared.mask.apply(p, query, 0);
        cp_async_wait();
        __syncthreads(); // dO is here
        if (query + N < queries.hi) fetch(slot ^ 1, query + N);
        add_weighted_rows(dv, p, shared.dout); // dV += P^T dO
        auto ds = dot_rows<M>(shared.v, warp_index() * M, shared.dout);
        ds.each(
            [&](float &x, int r, int c) { x = p.at(r, c) * (x - shared.delta[slot][p.col(c)]); });
        add_weighted_rows(dk, ds, shared.q[slot]); // dK += dS^T Q
    }
    UNROLL for (int r = 0; r < M / 8; r++) {
        int row = mine + dk.row(r);
        if (row >= b.rows) continue;
        dk.merge_row(task.of(head_dkv, 2 * D).row(row), r, 1, scale);
        dv.merge_row(task.of(head_dkv, 2 * D).row(row) + D, r, 1, 1);
    }
}

// ---- Launches ----
// M = 32 lets each load from shared memory feed four mma, not two. Tiles are as large as fits in
// 255 registers without a spill. At that an SM has the registers for two blocks, and every GPU
// since sm_80 has the shared memory for two of 49 KiB. Only dkv at head size 128 takes more, so a
// GPU with 100 KiB runs one block of it: half the queries a tile would cost a fifth more loads on
// all.
//
// Tensor cores truncate as they add, so a sum over 1M keys would come out almost 1% low. Hence a
// launch covers one stretch of the side that streams past, and adds its result in plain fp32.
constexpr int STRETCH = 16 << 10;

template <typename Tiles, int M, int KIB = 49, typename Kernel, typename... Args>
static void launch_tiles(Kernel kernel, Block b, Args... args) {
    static_assert(sizeof(Tiles) <= KIB << 10);
    for (int first = 0; first < b.rows; first += STRETCH)
        launch(kernel, ceil_div(b.rows, WARPS * M) * b.h.heads, THREADS, sizeof(Tiles), args..., b,
               Span{first, first + STRETCH}, 1 / sqrtf(b.h.head_dim));
}

template <int D>
static void forward(float *out, float *lse, Block b) {
    constexpr int M = 32, N = D == 128 ? 32 : 64;
    launch_tiles<ForwardTiles<D, M, N>, M>(forward_kernel<D, M, N>, b, out, lse);
}

template <int D>
static void backward(float *dq, float *head_dkv, Upstream up, Block b) {
    constexpr int M = D == 128 ? 16 : 32, N = D == 32 ? 64 : 32, DKV_KIB = D == 128 ? 57 : 49;
    device_zero(head_dkv, sizeof(float) * b.rows * b.h.heads * 2 * D);
    launch_tiles<DqTiles<D, M, N>, M>(dq_kernel<D, M, N>, b, dq, up);
    launch_tiles<DkvTiles<D, M, N>, M, DKV_KIB>(dkv_kernel<D, M, N>, b, head_dkv, up);
}

void flash_forward(float *out, float *lse, Block block) {
    int d = block.h.head_dim;
    (d == 32 ? forward<32> : d == 64 ? forward<64> : forward<128>)(out, lse, block);
}

void flash_backward(float *dq, float *head_dkv, const real *dout, const float *lse,
                    const float *delta, Block block) {
    int d = block.h.head_dim;
    (d == 32   ? backward<32>
     : d == 64 ? backward<64>
               : backward<128>)(dq, head_dkv, {dout, lse, delta}, block);
}
