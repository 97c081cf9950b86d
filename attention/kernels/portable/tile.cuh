// What the portable kernels are made of: tiles of bf16 in shared memory, and three products on the
// tensor cores.
#pragma once
#include "attention/kernels/flash.cuh"

template <int D>
DEVICE HeadRows<const bf16> kv_rows(const Task &task, Part part) {
    return {task.b.kv + (2 * task.kv_head + part) * D, task.b.h.kv_heads * 2 * D, task.b.rows};
}

// [ROWS][D] in shared memory.
template <int ROWS, int D>
struct SharedTile {
    bf16 data[ROWS * D];

    // Element (row + my_row, col + my_col), where 8 divides row and the columns share no bits.
    // Only the second pair differs between threads, so the first costs no register.
    // ldmatrix reads the same 16 bytes of eight rows at once. Shuffling each row's 16-byte pieces
    // by its number puts those in eight different groups of banks.
    DEVICE const bf16 *at(int row, int col, unsigned my_row, unsigned my_col) const {
        unsigned shuffle = 8 * (D == 32 ? my_row / 2 % 4 : my_row % 8);
        return data + (my_row * D + (my_col ^ shuffle ^ col % 64)) + (row * D + col / 64 * 64);
    }
};

// [ROWS][COLS], where padding does what the shuffle does above. That takes more memory, but fewer
// registers, since each of a thread's addresses is a constant away from its first.
template <int ROWS, int COLS>
struct PaddedTile {
    bf16 data[ROWS][COLS + 8];

    // This thread's elements (r, c) and (r, c + 1) of a WarpTile that starts at `first_row`.
    DEVICE uint32_t &pair(int first_row, int r, int c) {
        using Registers = WarpTile<ROWS, COLS>;
        return (uint32_t &)data[first_row + Registers::row(r)][Registers::col(c)];
    }
};

// A whole block of THREADS starts to copy rows from `first` on. Those past the end become zeros.
template <int THREADS, int ROWS, int D>
DEVICE void fetch(SharedTile<ROWS, D> &to, HeadRows<const bf16> from, int first) {
    constexpr int PER_ROW = D / 8, AT_ONCE = THREADS / PER_ROW;
    static_assert(ROWS % AT_ONCE == 0);
    int my_row = threadIdx.x / PER_ROW, my_col = threadIdx.x % PER_ROW * 8;
    UNROLL for (int row = 0; row < ROWS; row += AT_ONCE) {
        int i = first + my_row + row;
        cp_async_16((void *)to.at(row, 0, my_row, my_col),
                    from.row(min(i, from.count - 1)) + my_col, i < from.count);
    }
}

// c[M][col .. col + 16] += left[M][16] right[16][16]
template <int M, int N>
DEVICE void multiply_16_columns(WarpTile<M, N> &c, int col, const uint32_t (&left)[M / 16][4],
                                const uint32_t (&right)[4]) {
    UNROLL for (int m = 0; m < M / 16; m++) {
        mma(c.piece[m][col / 8], left[m], right[0], right[1]);
        mma(c.piece[m][col / 8 + 1], left[m], right[2], right[3]);
    }
}

// Returns a[first_row ..][D] b[N][D]^T, for M rows: scores, or their gradients.
template <int M, int A_ROWS, int N, int D>
DEVICE WarpTile<M, N> dot_rows(const SharedTile<A_ROWS, D> &a, int first_row,
                               const SharedTile<N, D> &b) {
    WarpTile<M, N> c = {};
    unsigned l = lane_index();
    UNROLL for (int k = 0; k < D; k += 16) {
        uint32_t left[M / 16][4], right[4];
        UNROLL for (int m = 0; m < M / 16; m++) {
            ldmatrix(left[m], a.at(16 * m, k, first_row + l % 16, l / 16 * 8));
        }
        UNROLL for (int n = 0; n < N; n += 16) {
            ldmatrix(right, b.at(n, k, l % 8 + l / 16 * 8, l / 8 % 2 * 8));
            multiply_16_columns(c, n, left, right);
        }
    }
    return c;
}

// sum[M][D] += weights[M][N] b[N][D]
template <int M, int N, int D>
DEVICE void add_weighted_rows(WarpTile<M, D> &sum, const WarpTile<M, N> &weights,
                              const SharedTile<N, D> &b) {
    unsigned l = lane_index();
    UNROLL for (int k = 0; k < N; k += 16) {
        uint32_t left[M / 16][4], right[4];
        UNROLL for (int m = 0; m < M / 16; m++) weights.round(left[m], 16 * m, k);
        UNROLL for (int n = 0; n < D; n += 16) {
            ldmatrix_trans(right, b.at(k, n, l % 16, l / 16 * 8));
            multiply_16_columns(sum, n, left, right);
        }
    }
}

// Returns a[K][a_col ..]^T b[K][b_col ..], for M columns of a and N of b. M divides a_col.
template <int M, int N, int K, int A_COLS, int B_COLS>
DEVICE WarpTile<M, N> dot_columns(const SharedTile<K, A_COLS> &a, int a_col,
                                  const PaddedTile<K, B_COLS> &b, int b_col) {
    WarpTile<M, N> c = {};
    unsigned l = lane_index();
    UNROLL for (int k = 0; k < K; k += 16) {
        uint32_t left[M / 16][4], right[4];
        UNROLL for (int m = 0; m < M / 16; m++) {
            ldmatrix_trans(left[m], a.at(k, 16 * m, l % 8 + l / 16 * 8, a_col + l / 8 % 2 * 8));
        }
        UNROLL for (int n = 0; n < N; n += 16) {
            ldmatrix_trans(right, &b.data[k + l % 16][b_col + n + l / 16 * 8]);
            multiply_16_columns(c, n, left, right);
        }
    }
    return c;
}
