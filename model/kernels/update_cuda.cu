#include "runtime/gpu.cuh"

extern "C" {
#include "model/update.h"
}

// Elements `at` to `at` + 3 of an array of any length, moved 16 bytes at a time. Those past the end
// read as zeros and are not written.
template <typename T>
struct alignas(16) Four {
    T x[4];
};

template <typename T>
static __device__ Four<T> load_four(const T *array, size_t at, size_t count) {
    if (at + 4 <= count) return *(const Four<T> *)(array + at);
    Four<T> four = {};
    for (int j = 0; j < 3; j++)
        if (at + j < count) four.x[j] = array[at + j];
    return four;
}

template <typename T>
static __device__ void store_four(T *array, size_t at, size_t count, Four<T> four) {
    if (at + 4 <= count)
        *(Four<T> *)(array + at) = four;
    else
        for (int j = 0; j < 3; j++)
            if (at + j < count) array[at + j] = four.x[j];
}

constexpr int REDUCE_BYTES = sizeof(double) * (BLOCK / WARP);

// The sum of term(i) over i < count, by one block.
template <typename Term>
static __device__ double block_sum(size_t count, Term term) {
    double sum = 0;
#pragma unroll 8
    for (size_t i = threadIdx.x; i < count; i += BLOCK) sum += term(i);
    return block_reduce(sum, Sum(), shared_memory<double>());
}

static __global__ void sum_into_kernel(float *total, const float *x, size_t count, double scale) {
    double sum = block_sum(count, [=](size_t i) { return x[i]; });
    if (threadIdx.x == 0) *total += scale * sum;
}

void sum_into(float *total, const float *x, size_t count, double scale) {
    launch(sum_into_kernel, 1, BLOCK, REDUCE_BYTES, total, x, count, scale);
}

static __global__ void squares_kernel(double *squares, const float *x, size_t count, int block) {
    double sum = block_sum(block / 4, [=](size_t i) {
        double four = 0;
        for (double term : load_four(x, (size_t)blockIdx.x * block + 4 * i, count).x)
            four += term * term;
        return four;
    });
    if (threadIdx.x == 0) squares[blockIdx.x] = sum;
}

void block_squares(double *squares, const float *x, size_t count, int block) {
    launch(squares_kernel, ceil_div(count, block), BLOCK, REDUCE_BYTES, squares, x, count, block);
}

static __global__ void root_kernel(float *root, const double *x, size_t count) {
    double sum = block_sum(count, [=](size_t i) { return x[i]; });
    if (threadIdx.x == 0) *root = sqrt(sum);
}

void root_of_sum(float *root, const double *x, size_t count) {
    launch(root_kernel, 1, BLOCK, REDUCE_BYTES, root, x, count);
}

template <typename T>
static __global__ void add_kernel(T *to, const T *from, size_t count) {
    size_t at = 4 * thread_index();
    Four<T> sum = load_four(to, at, count), term = load_four(from, at, count);
    for (int j = 0; j < 4; j++) sum.x[j] += term.x[j];
    store_four(to, at, count, sum);
}

void add_sums(void *to, const void *from, size_t count, SumType type) {
    size_t blocks = ceil_div(count, 4 * BLOCK);
    if (type == SUM_FLOAT)
        launch(add_kernel<float>, blocks, BLOCK, 0, (float *)to, (const float *)from, count);
    if (type == SUM_INT64)
        launch(add_kernel<int64_t>, blocks, BLOCK, 0, (int64_t *)to, (const int64_t *)from, count);
}

static __global__ void fixed_add_kernel(int64_t *sums, int64_t *out_of_range, float *terms,
                                        size_t count, float limit) {
    size_t at = 4 * thread_index();
    Four<float> term = load_four(terms, at, count);
    Four<int64_t> sum = load_four(sums, at, count);
    for (int j = 0; j < 4; j++) {
        if (fabsf(term.x[j]) < limit)
            sum.x[j] += __float2ll_rn(term.x[j] * FIXED_ONE);
        else
            *out_of_range = FIXED_ONE; // threads may race here, but all write the same
    }
    store_four(sums, at, count, sum);
    store_four(terms, at, count, {});
}

void fixed_add(int64_t *sums, int64_t *out_of_range, float *terms, size_t count, float limit) {
    launch(fixed_add_kernel, ceil_div(count, 4 * BLOCK), BLOCK, 0, sums, out_of_range, terms, count,
           limit);
}

static __global__ void fixed_to_float_kernel(float *x, const int64_t *sums, size_t count) {
    size_t at = 4 * thread_index();
    Four<int64_t> sum = load_four(sums, at, count);
    Four<float> value;
    for (int j = 0; j < 4; j++) value.x[j] = sum.x[j] * (1 / FIXED_ONE);
    store_four(x, at, count, value);
}

void fixed_to_float(float *x, const int64_t *sums, size_t count) {
    launch(fixed_to_float_kernel, ceil_div(count, 4 * BLOCK), BLOCK, 0, x, sums, count);
}

static __global__ void adamw_kernel(size_t eights, float *master, bf16 *working, float *mean,
                                    float *variance, const float *grads, AdamStep step) {
    size_t at = 8 * thread_index();
    if (at >= 8 * eights) return;
    Eight w = load(master + at), m = load(mean + at), v = load(variance + at), g = load(grads + at);
    for (int j = 0; j < 8; j++) {
        g[j] *= step.grad_scale;
        m[j] = step.beta1 * m[j] + (1 - step.beta1) * g[j];
        v[j] = step.beta2 * v[j] + (1 - step.beta2) * g[j] * g[j];
        w[j] =
            w[j] * step.keep - step.step_size * m[j] / (sqrtf(v[j]) * step.correction + step.eps);
    }
    store(mean + at, m);
    store(variance + at, v);
    store(master + at, w);
    store(working + at, w);
}

void adamw(float *master, real *working, float *mean, float *variance, const float *grads,
           size_t count, AdamStep step) {
    launch_each(adamw_kernel, count / 8, master, working, mean, variance, grads, step);
}
