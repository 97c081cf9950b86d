#include "backend/cuda/gpu.cuh"

extern "C" {
#include "model/update.h"
}

// A warp for each block.
void block_squares(double *squares, const float *x, size_t count, int block) {
    for_each(ceil_div(count, block) * WARP, 1, [=] __device__(size_t thread) {
        double sum = 0;
        size_t first = thread / WARP * block, end = MIN(first + block, count);
#pragma unroll 8
        for (size_t i = first + lane_index(); i < end; i += WARP) sum += (double)x[i] * x[i];
        sum = warp_reduce<SUM>(sum);
        if (lane_index() == 0) squares[thread / WARP] = sum;
    });
}

void add_sums(void *to, const void *from, size_t count, SumType type) {
    for_each(count, 1, [=] __device__(size_t i) {
        if (type == SUM_FLOAT) ((float *)to)[i] += ((const float *)from)[i];
        if (type == SUM_INT64) ((int64_t *)to)[i] += ((const int64_t *)from)[i];
    });
}

void fixed_add(int64_t *sums, int64_t *out_of_range, float *terms, size_t count, float limit) {
    for_each(count, 1, [=] __device__(size_t i) {
        bool fits = fabsf(terms[i]) < limit;
        sums[i] += fits ? __float2ll_rn(terms[i] * FIXED_ONE) : 0;
        terms[i] = 0;
        if (!fits) *out_of_range = 1; // threads may race here, but all write the same
    });
}

void fixed_to_float(float *x, const int64_t *sums, size_t count) {
    for_each(count, 1, [=] __device__(size_t i) { x[i] = sums[i] * (1 / FIXED_ONE); });
}

struct alignas(16) Four {
    float x[4];
};

// The state may lie on the host, where nothing is cached and every partly used line crosses the
// bus again. With four floats to a thread, each access of a warp covers 512 bytes without a gap.
void adamw(float *master, real *working, float *mean, float *variance, const float *grads,
           size_t count, AdamStep step) {
    for_each(count, 4, [=] __device__(size_t i) {
        Four w = *(Four *)(master + i), g = *(const Four *)(grads + i);
        Four m = *(Four *)(mean + i), v = *(Four *)(variance + i);
        for (int j = 0; j < 4; j++) {
            g.x[j] *= step.grad_scale;
            m.x[j] = (1 - step.rate1) * m.x[j] + step.rate1 * g.x[j];
            v.x[j] = (1 - step.rate2) * v.x[j] + step.rate2 * g.x[j] * g.x[j];
            w.x[j] = w.x[j] * step.keep -
                     step.step_size * m.x[j] / (sqrtf(v.x[j]) * step.correction + step.eps);
        }
        *(Four *)(mean + i) = m;
        *(Four *)(variance + i) = v;
        *(Four *)(master + i) = w;
        *(uint2 *)(working + i) = make_uint2(pack_bf16(w.x[0], w.x[1]), pack_bf16(w.x[2], w.x[3]));
    });
    heartbeat();
}
