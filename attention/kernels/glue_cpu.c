#include "attention/flash.h"

#include "backend/cpu/vectors.h"

void flash_delta(float *delta, const real *dout, const real *out, size_t count, int head_dim) {
#pragma omp parallel for
    for (size_t row = 0; row < count; row++) {
        const float *a = dout + row * head_dim, *b = out + row * head_dim;
        Vec dot = {0};
        for (int i = 0; i < head_dim; i += LANES)
            dot += load(a + i, head_dim - i, 0) * load(b + i, head_dim - i, 0);
        delta[row] = vec_sum(dot);
    }
}

void flash_fold(float *sum, const float *head_dkv, Span keys, Heads h) {
    size_t width = 2 * h.head_dim, group = h.heads / h.kv_heads;
    sum += keys.lo * width * h.kv_heads;
#pragma omp parallel for
    for (size_t to = 0; to < (size_t)(keys.hi - keys.lo) * h.kv_heads; to++)
        for (size_t from = to * group; from < (to + 1) * group; from++)
            for (size_t i = 0; i < width; i++) sum[to * width + i] += head_dkv[from * width + i];
}

void transpose_cells(void *to, const void *from, int rows, int cols, size_t cell_bytes) {
#pragma omp parallel for collapse(2)
    for (size_t row = 0; row < (size_t)rows; row++)
        for (size_t col = 0; col < (size_t)cols; col++)
            memcpy((char *)to + (col * rows + row) * cell_bytes,
                   (const char *)from + (row * cols + col) * cell_bytes, cell_bytes);
}
