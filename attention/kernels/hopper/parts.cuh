// What the Hopper kernels are made of. A block is warpgroups of four warps. The first is the
// producer, which has the TMA move tiles; the others are consumers, each of which has 64 of the
// block's rows and runs its products with wgmma. Pipes carry tiles between them.
#pragma once
#include <ptx_hopper.cuh>

#include "attention/kernels/flash.cuh"

constexpr int GROUP = 4 * WARP, GROUP_ROWS = 64;

// Returns the consumer's number, or -1 for the producer. The shuffle shows the compiler that a warp
// agrees on it, so that descriptors stay in the uniform registers that wgmma reads.
DEVICE int role() { return __shfl_sync(ALL_LANES, (int)threadIdx.x / GROUP, 0) - 1; }

// The producer needs few registers, and two or three consumers share out the rest of an SM's 64k.
template <int CONSUMERS>
constexpr int PRODUCER_REGISTERS = CONSUMERS == 2 ? 24 : 32;
template <int CONSUMERS>
constexpr int CONSUMER_REGISTERS = CONSUMERS == 2 ? 240 : 160;

// ---- Pipes ----

DEVICE void wait_for_phase(Barrier &b, unsigned phase) {
    spin_until([&] { return barrier_passed(&b, phase % 2); });
}

DEVICE void arrive_as_warp(Barrier &b) {
    __syncwarp(); // every lane is done
    if (lane_index() == 0) barrier_arrive(&b);
}

// The i-th tile goes through buffer i % STAGES, which is full and empty by turns.
template <int STAGES>
struct Pipe {
    Barrier full_at[STAGES], empty_at[STAGES];

    DEVICE void init(int writers, int readers) {
        for (int s = 0; s < STAGES; s++) {
            barrier_init(full_at + s, writers);
            barrier_init(empty_at + s, readers);
        }
    }
    DEVICE Barrier &full(unsigned i) { return full_at[i % STAGES]; }
    DEVICE Barrier &empty(unsigned i) { return empty_at[i % STAGES]; }
    // A writer waits until the buffer's last tile has been read; on the first lap, not at all.
    DEVICE void await_room(unsigned i) { wait_for_phase(empty(i), i / STAGES - 1); }
    DEVICE void await_tile(unsigned i) { wait_for_phase(full(i), i / STAGES); }
};

// ---- Tiles in shared memory ----

// [ROWS][COLS], stored as the TMA and wgmma want it: in panels that are 128 bytes wide, with each
// row's 16-byte pieces shuffled by its number, so that a column of pieces covers all the banks.
template <typename T, int ROWS, int COLS>
struct alignas(1024) Panels {
    static constexpr int WIDTH = 128 / sizeof(T), PANELS = COLS / WIDTH;
    T data[PANELS][ROWS][WIDTH];

    DEVICE T *at(unsigned row, unsigned col) {
        return &data[col / WIDTH][row][col % WIDTH ^ row % 8 * (WIDTH / 8)];
    }

    // One thread starts to copy a head's rows from `first` on. Those past the end become zeros.
    DEVICE void fetch(const CUtensorMap &from, int head, int first, Barrier &full) {
        UNROLL for (int p = 0; p < PANELS; p++)
            tma_load(data[p], from, p * WIDTH, first, head, &full);
    }

    DEVICE void add_to(const CUtensorMap &to, int head, int first) const {
        UNROLL for (int p = 0; p < PANELS; p++) tma_add(to, p * WIDTH, first, head, data[p]);
    }

    // Tells wgmma of the operand from (row, col) on, in units of 16 bytes: where it starts, how far
    // apart the panels are (which only a transposed one needs), and how far the groups of 8 rows.
    template <bool TRANSPOSED>
    DEVICE uint64_t describe(unsigned row, unsigned col) const {
        constexpr uint32_t PANEL = sizeof data[0] / 16, EIGHT_ROWS = 8 * 128 / 16, SWIZZLE_128 = 1;
        uint32_t start = shared_address(data) % (1 << 18) / 16;
        start += col / WIDTH * PANEL + row * (128 / 16) + col % WIDTH / (WIDTH / 8);
        return (uint64_t)(SWIZZLE_128 << 30 | EIGHT_ROWS) << 32 |
               (start + ((TRANSPOSED ? PANEL : 1) << 16));
    }
};

// ---- Products. Each starts one batch of wgmma, which runs until a `finish` covers it. ----

template <int N>
using Result = WarpTile<16, N>; // a warp's quarter of [64][N]

template <int N>
struct Weights { // a Result in bf16, as a left operand
    uint32_t left[N / 16][4];
    DEVICE void take(const Result<N> &x) {
        UNROLL for (int k = 0; k < N; k += 16) x.round(left[k / 16], 0, k);
    }
};

template <int N>
DEVICE void pin(Result<N> &c) {
    c.each([](float &x, int, int) { pin(x); });
}

template <int N>
DEVICE void pin(Weights<N> &w) {
    UNROLL for (int i = 0; i < N / 4; i++) pin(w.left[i / 4][i % 4]);
}

// Waits for all batches but the newest PENDING. Pass the tiles that those batches were using.
template <int PENDING, typename... Tiles>
DEVICE void finish(Tiles &...tiles) {
    wgmma_wait<PENDING>();
    (pin(tiles), ...);
}

// c[64][N] = a[first_row ..][D] b[N][D]^T
template <int A_ROWS, int N, int D>
DEVICE void start_dot_rows(Result<N> &c, const Panels<bf16, A_ROWS, D> &a, int first_row,
                           const Panels<bf16, N, D> &b) {
    wgmma_fence();
    UNROLL for (int k = 0; k < D; k += 16) {
        wgmma<false>(c.piece[0], a.template describe<false>(first_row, k),
                     b.template describe<false>(0, k), k > 0);
    }
    wgmma_commit();
}

// c[64][N] = a[K][a_col ..]^T b[K][b_col ..]
template <int N, int K, int A_COLS, int B_COLS>
DEVICE void start_dot_columns(Result<N> &c, const Panels<bf16, K, A_COLS> &a, int a_col,
                              const Panels<bf16, K, B_COLS> &b, int b_col) {
    wgmma_fence();
    UNROLL for (int k = 0; k < K; k += 16) {
        wgmma<true>(c.piece[0], a.template describe<true>(k, a_col),
                    b.template describe<true>(k, b_col), k > 0);
    }
    wgmma_commit();
}

// sum[64][D] += weights[64][N] b[N][D]
template <int N, int D>
DEVICE void start_weighted_rows(Result<D> &sum, Weights<N> &weights, const Panels<bf16, N, D> &b) {
    pin(sum);
    pin(weights);
    wgmma_fence();
    UNROLL for (int k = 0; k < N; k += 16) {
        wgmma(sum.piece[0], weights.left[k / 16], b.template describe<true>(k, 0));
    }
    wgmma_commit();
}
