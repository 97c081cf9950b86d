#include "model/update.h"

#include <math.h>

#include "runtime/cpu.h"

enum { FEW = 1 << 14 }; // elements that are not worth waking threads for

void sum_into(float *total, const float *x, size_t count, double scale) {
    double sum = 0;
    for (size_t i = 0; i < count; i++) sum += x[i];
    *total += scale * sum;
}

void l2_norm(float *norm, double *partials, const float *x, size_t count) {
    size_t run = round_up(ceil_div(count, L2_PARTIALS), LANES);
#pragma omp parallel for
    for (size_t p = 0; p < L2_PARTIALS; p++) {
        double squares[LANES] = {0};
        for (size_t i = p * run; i < MIN(count, (p + 1) * run); i += LANES) {
            Vec v = load(x + i, MIN(count - i, LANES), 0);
            for (int j = 0; j < LANES; j++) squares[j] += (double)v[j] * v[j];
        }
        partials[p] = 0;
        for (int j = 0; j < LANES; j++) partials[p] += squares[j];
    }
    double sum = 0;
    for (int p = 0; p < L2_PARTIALS; p++) sum += partials[p];
    *norm = sqrt(sum);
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
    if (refused) *out_of_range = FIXED_ONE;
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
        Vec m = step.beta1 * load(mean + i, n, 0) + (1 - step.beta1) * g;
        Vec v = step.beta2 * load(variance + i, n, 0) + (1 - step.beta2) * g * g;
        for (int j = 0; j < LANES; j++) root[j] = sqrtf(v[j]);
        Vec change = step.step_size * m / (root * step.correction + step.eps);
        Vec w = load(master + i, n, 0) * step.keep - change;
        store(mean + i, m, n);
        store(variance + i, v, n);
        store(master + i, w, n);
        store(working + i, w, n);
    }
}
