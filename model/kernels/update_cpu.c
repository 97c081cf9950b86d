#include "model/update.h"

#include "backend/cpu/vectors.h"

enum { FEW = 1 << 14 }; // elements that are not worth waking threads for

void block_squares(double *squares, const float *x, size_t count, int block) {
#pragma omp parallel for if (count > FEW)
    for (size_t first = 0; first < count; first += block) {
        double sums[LANES] = {0}, *total = squares + first / block;
        for (size_t i = first, end = MIN(count, first + block); i < end; i += LANES) {
            Vec v = load(x + i, MIN(end - i, LANES), 0);
            for (int j = 0; j < LANES; j++) sums[j] += (double)v[j] * v[j];
        }
        *total = 0;
        for (int j = 0; j < LANES; j++) *total += sums[j];
    }
}

void add_sums(void *to, const void *from, size_t count, SumType type) {
    for (size_t i = 0; type == SUM_FLOAT && i < count; i++)
        ((float *)to)[i] += ((const float *)from)[i];
    for (size_t i = 0; type == SUM_INT64 && i < count; i++)
        ((int64_t *)to)[i] += ((const int64_t *)from)[i];
}

void fixed_add(int64_t *sums, int64_t *out_of_range, float *terms, size_t count, float limit) {
    bool refused = false;
#pragma omp parallel for reduction(|| : refused) if (count > FEW)
    for (size_t i = 0; i < count; i++) {
        if (fabsf(terms[i]) < limit)
            sums[i] += llrintf(terms[i] * FIXED_ONE);
        else
            refused = true;
        terms[i] = 0;
    }
    if (refused) *out_of_range = 1;
}

void fixed_to_float(float *x, const int64_t *sums, size_t count) {
#pragma omp parallel for if (count > FEW)
    for (size_t i = 0; i < count; i++) x[i] = sums[i] / FIXED_ONE;
}

// Whole vectors only: a compiler's scalar tail could round otherwise, at a thread's boundary.
void adamw(float *master, real *working, float *mean, float *variance, const float *grads,
           size_t count, AdamStep step) {
#pragma omp parallel for if (count > FEW)
    for (size_t i = 0; i < count; i += LANES) {
        int n = MIN(count - i, LANES);
        Vec g = load(grads + i, n, 0) * step.grad_scale, root;
        Vec m = (1 - step.rate1) * load(mean + i, n, 0) + step.rate1 * g;
        Vec v = (1 - step.rate2) * load(variance + i, n, 0) + step.rate2 * g * g;
        for (int j = 0; j < LANES; j++) root[j] = sqrtf(v[j]);
        Vec change = step.step_size * m / (root * step.correction + step.eps);
        Vec w = load(master + i, n, 0) * step.keep - change;
        store(mean + i, m, n);
        store(variance + i, v, n);
        store(master + i, w, n);
        store(working + i, w, n);
    }
}
