// What the portable and the Hopper kernels share. In each, a block owns a tile of one head's rows
// and streams the other side past it. D is the head size.
#pragma once
#include <algorithm>

#include "backend/cuda/gpu.cuh"

extern "C" {
#include "attention/flash.h"
}

#define UNROLL _Pragma("unroll")
#define DEVICE __device__ __forceinline__

void hopper_forward(float *out, float *lse, Block b);
void hopper_backward(BackwardArgs g, Block b);

// ---- Who does what ----

// Tensor cores truncate as they add, so a sum over 1M keys would come out almost 1% low. Hence a
// launch covers one stretch of the side that streams past, and adds its result in plain fp32.
constexpr int STRETCH = 16 << 10;

struct Launch {
    Block b;
    Span stretch;
    Span tiles;   // each of these tiles gets a block for each head
    int written;  // earlier launches have written dK and dV for the tiles below this index
    float scale;  // of scores
    int together; // heads that run at once: as many as can keep their stretch in the L2 cache
    size_t blocks() const { return (size_t)(tiles.hi - tiles.lo) * b.h.heads; }
};

// row_bytes is what streams past for each row of a query head.
inline Launch launch_of(Block b, int first, int row_bytes) {
    int together = MAX(1, (32 << 20) / row_bytes / MIN(b.rows, STRETCH));
    Span stretch = {first, MIN(first + STRETCH, b.rows)};
    return {b, stretch, {0, 0}, 0, 1 / sqrtf(b.h.head_dim), MIN(together, b.h.heads)};
}

// Calls f with a launch for each stretch of the keys, of only the tiles of queries that see it.
// With documents or a sliding window, most tiles do not.
template <typename F>
void for_each_key_stretch(Block b, int tile_rows, F f) {
    const Span *spans = b.host_spans, *end = spans + b.rows;
    int row_bytes = MAX(1, 4 * b.h.head_dim * b.h.kv_heads / b.h.heads); // K and V are shared
    for (int first = 0; first < b.rows; first += STRETCH) {
        Launch l = launch_of(b, first, row_bytes);
        auto lo = std::partition_point(spans, end, [&](Span s) { return s.hi <= l.stretch.lo; });
        auto hi = std::partition_point(spans, end, [&](Span s) { return s.lo < l.stretch.hi; });
        l.tiles = {int(lo - spans) / tile_rows, (int)ceil_div(hi - spans, tile_rows)};
        if (lo >= hi) continue;
        f(l);
        heartbeat();
    }
}

// One head's rows in global memory.
template <typename T>
struct HeadRows {
    T *first;
    int stride, count; // elements from row to row, and how many rows there are
    DEVICE T *row(unsigned i) const { return first + (size_t)i * (unsigned)stride; }
};

enum Part { KEY, VALUE }; // of a row of K/V, or of its gradient

// The n-th piece of a launch's work: one tile of one head. A head's tiles go from last to first.
struct Task {
    const Block &b;
    int head, kv_head, tile;

    DEVICE Task(const Launch &l, int n) : b(l.b) {
        int tiles = l.tiles.hi - l.tiles.lo;
        int first = n / tiles / l.together * l.together, heads = min(l.together, b.h.heads - first);
        n -= first * tiles;
        head = first + n % heads;
        tile = l.tiles.hi - 1 - n / heads;
        kv_head = head / (b.h.heads / b.h.kv_heads);
    }

    // This head's part of array[rows][heads][width].
    template <typename T>
    DEVICE HeadRows<T> of(T *array, int width) const {
        return {array + head * width, b.h.heads * width, b.rows};
    }
};

// ---- Tiles in registers ----

// [ROWS][COLS] in a warp's registers, as mma and wgmma leave it: pieces of 16 x 8, in each of which
// a thread has two neighbouring columns of two rows. So four neighbouring lanes share a row.
template <int ROWS, int COLS>
struct WarpTile {
    static constexpr int MY_ROWS = ROWS / 8, MY_COLS = COLS / 4;
    float piece[ROWS / 16][COLS / 8][4];

    // This thread's r-th row and c-th column, and where they are in the tile.
    DEVICE float &at(int r, int c) { return piece[r / 2][c / 2][r % 2 * 2 + c % 2]; }
    static DEVICE int row(int r) { return 8 * r + lane_index() / 4; }
    static DEVICE int col(int c) { return c / 2 * 8 + lane_index() % 4 * 2 + c % 2; }

    // Calls f(element, r, c) for each of this thread's elements.
    template <typename F>
    DEVICE void each(F f) {
        UNROLL for (int r = 0; r < MY_ROWS; r++) {
            UNROLL for (int c = 0; c < MY_COLS; c++) f(at(r, c), r, c);
        }
    }

    // Calls f(element, its right neighbour, r, c) for every second column.
    template <typename F>
    DEVICE void each_pair(F f) {
        UNROLL for (int r = 0; r < MY_ROWS; r++) {
            UNROLL for (int c = 0; c < MY_COLS; c += 2) f(at(r, c), at(r, c + 1), r, c);
        }
    }

    // The 16 x 16 from (row, col) on, in bf16. Two neighbouring pieces of a result are laid out
    // just as a product wants its left operand, so weights never have to leave the registers.
    DEVICE void round(uint32_t (&left)[4], int row, int col) const {
        UNROLL for (int i = 0; i < 4; i++) {
            const float *pair = &piece[row / 16][col / 8 + i / 2][i % 2 * 2];
            left[i] = pack_bf16(pair[0], pair[1]);
        }
    }

    // to = keep * to + scale * (this thread's r-th row). If keep is 0, `to` is not read.
    DEVICE void merge_row(float *to, int r, float keep, float scale) {
        UNROLL for (int c = 0; c < MY_COLS; c += 2) {
            float2 &x = *(float2 *)(to + col(c)), old = keep ? x : make_float2(0, 0);
            x = make_float2(scale * at(r, c) + keep * old.x, scale * at(r, c + 1) + keep * old.y);
        }
    }
};

// ---- The mask ----

// The keys of a stretch that a query sees. Rows past the end repeat the last.
DEVICE Span keys_of(const Launch &l, int query) {
    Span span = l.b.spans[min(query, l.b.rows - 1)], s = l.stretch;
    return {min(max(span.lo, s.lo), s.hi), min(max(span.hi, s.lo), s.hi)};
}

// The queries of a stretch that see a key. Spans never move back, so those are a span too: from the
// first query whose span ends after the key, to the first whose span starts after it.
DEVICE Span queries_of(const Launch &l, int key) {
    const Span *spans = l.b.spans;
    Span first = spans[l.stretch.lo], last = spans[l.stretch.hi - 1];
    if (last.hi <= key) return {l.stretch.hi, l.stretch.hi}; // away from the diagonal, none do
    if (last.lo <= key && key < first.hi) return l.stretch;  // or all
    Span found = {l.stretch.lo, l.stretch.lo};
    for (int jump = STRETCH, end = l.stretch.hi; jump > 0; jump /= 2) {
        if (found.lo + jump <= end && spans[found.lo + jump - 1].hi <= key) found.lo += jump;
        if (found.hi + jump <= end && spans[found.hi + jump - 1].lo <= key) found.hi += jump;
    }
    return found;
}

// For each of a block's rows, the span of the other side's rows that it meets.
template <int ROWS>
struct Mask {
    Span spans[ROWS];

    // Returns what any row meets.
    template <typename SpanOfRow>
    DEVICE Span load(SpanOfRow span_of) {
        if (threadIdx.x < ROWS) spans[threadIdx.x] = span_of(threadIdx.x);
        __syncthreads(); // every row's span is here
        return {spans[0].lo, spans[ROWS - 1].hi};
    }

    // What each of `count` rows meets, from `row` on. A tile inside that needs no mask.
    DEVICE Span common(int row, int count) const {
        return {spans[row + count - 1].lo, spans[row].hi};
    }

    // Sets what lies outside the spans to `value`, in a tile that starts at (row, col). A kernel
    // with two registers to spare keeps the rows' common span in them, and passes that.
    template <int M, int N>
    DEVICE void apply(WarpTile<M, N> &tile, int row, int col, float value,
                      const Span *kept = nullptr) const {
        Span unmasked = kept ? *kept : common(row, M);
        if (unmasked.lo <= col && col + N <= unmasked.hi) return;
        const Span *mine = spans + row;
        tile.each([&](float &x, int r, int c) {
            Span span = mine[tile.row(r)];
            int my_first = col + tile.col(0), offset = c / 2 * 8 + c % 2;
            if (offset < span.lo - my_first || offset >= span.hi - my_first) x = value;
        });
    }
};

// ---- The online softmax ----

// For a warp's M queries. `top` is a row's highest score so far, a key's weight is 2^(score - top),
// and the row's output is the weighted sum of values over `total`.
template <int M>
struct OnlineSoftmax {
    float top[M / 8], total[M / 8] = {}; // each of a row's four threads has a part of its total
    float shrink[M / 8]; // the factor by which a new top shrinks the earlier weights
    bool raised;

    DEVICE OnlineSoftmax() { UNROLL for (int r = 0; r < M / 8; r++) top[r] = -INFINITY; }

    // Raises top to cover the new scores, and turns them into weights.
    template <int N>
    DEVICE void add_scores(WarpTile<M, N> &s, float scale) {
        float to_base_2 = scale * LOG2_E;
        raised = false;
        UNROLL for (int r = 0; r < M / 8; r++) {
            float best = -INFINITY;
            UNROLL for (int c = 0; c < N / 4; c++) best = fmaxf(best, s.at(r, c));
            float new_top = fmaxf(top[r], warp_reduce<LARGEST>(best, 4) * to_base_2);
            float base = new_top == -INFINITY ? 0 : new_top; // the row may have seen no key yet
            shrink[r] = fast_exp2(top[r] - base);
            raised |= new_top > top[r];
            top[r] = new_top;
            total[r] *= shrink[r];
            UNROLL for (int c = 0; c < N / 4; c++) {
                s.at(r, c) = fast_exp2(s.at(r, c) * to_base_2 - base);
                total[r] += s.at(r, c);
            }
        }
    }

    // Shrinks the sum to match. Far into a long sequence, a tile seldom has a new top.
    template <int D>
    DEVICE void rescale(WarpTile<M, D> &sum) const {
        if (__any_sync(ALL_LANES, raised)) sum.each([&](float &x, int r, int) { x *= shrink[r]; });
    }

    // Earlier keys join as one more, whose score is lse and whose value is the output so far.
    template <int D>
    DEVICE void merge(float *out, float *lse, const Task &task, int first,
                      WarpTile<M, D> &sum) const {
        HeadRows<float> row_lse = task.of(lse, 1);
        float before[M / 8];
        UNROLL for (int r = 0; r < M / 8; r++) {
            before[r] = first + sum.row(r) < task.b.rows ? *row_lse.row(first + sum.row(r)) : 0;
        }
        __syncwarp(); // all four threads of a row have read its lse
        UNROLL for (int r = 0; r < M / 8; r++) {
            int row = first + sum.row(r);
            float added = warp_reduce<SUM>(total[r], 4), new_top = fmaxf(top[r], before[r]);
            if (row >= task.b.rows || added == 0) continue;
            float old_weight = fast_exp2(before[r] - new_top),
                  new_weight = fast_exp2(top[r] - new_top);
            float whole = old_weight + added * new_weight, *to = task.of(out, D).row(row);
            if (lane_index() % 4 == 0) *row_lse.row(row) = new_top + log2f(whole);
            sum.merge_row(to, r, old_weight / whole, new_weight / whole);
        }
    }
};
