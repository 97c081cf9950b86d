#include "backend/cuda/gpu.cuh"

extern "C" {
#include "attention/flash.h"
}

// head_dim / 8 neighbouring lanes share a row. Lanes past the end still join the shuffles.
void flash_delta(float *delta, const real *dout, const real *out, size_t count, int head_dim) {
    for_each(round_up(count * head_dim, 8 * WARP), 8, [=] __device__(size_t at) {
        bool live = at < count * head_dim;
        Eight a = live ? load(dout + at) : Eight{}, b = live ? load(out + at) : Eight{};
        float sum = warp_reduce<SUM>(dot(a, b), head_dim / 8);
        if (live && at % head_dim == 0) delta[at / head_dim] = sum;
    });
}

void flash_fold(float *sum, const float *head_dkv, Span keys, Heads h) {
    int width = 2 * h.head_dim, group = h.heads / h.kv_heads;
    sum += (size_t)keys.lo * h.kv_heads * width;
    for_each((size_t)(keys.hi - keys.lo) * h.kv_heads * width, 8, [=] __device__(size_t at) {
        const float *from = head_dkv + at / width * group * width + at % width;
        Eight total = load(sum + at);
        for (int head = 0; head < group; head++) total = total + load(from + head * width);
        store(sum + at, total);
    });
}

template <typename Word>
static void transpose_words(void *to, const void *from, int rows, int cols, size_t cell_bytes) {
    int words = cell_bytes / sizeof(Word);
    for_each((size_t)rows * cols * words, 1, [=] __device__(size_t i) {
        size_t cell = i / words, place = cell % cols * rows + cell / cols;
        ((Word *)to)[place * words + i % words] = ((const Word *)from)[i];
    });
}

void transpose_cells(void *to, const void *from, int rows, int cols, size_t cell_bytes) {
    auto transpose = cell_bytes % 16 ? transpose_words<uint32_t> : transpose_words<uint4>;
    transpose(to, from, rows, cols, cell_bytes);
}
