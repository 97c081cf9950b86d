#include "model/ops.h"

#include <omp.h>

#include "backend/cpu/vectors.h"

void embed_forward(real *x, const int *tokens, const real *table, float scale, int rows, int dim) {
#pragma omp parallel for
    for (int row = 0; row < rows; row++)
        for (int i = 0; i < dim; i++)
            x[(size_t)row * dim + i] = scale * table[(size_t)tokens[row] * dim + i];
}

// Each token belongs to one thread, which adds its rows in order.
void embed_backward(float *dtable, const real *dx, const int *tokens, float scale, int rows,
                    int dim) {
#pragma omp parallel
    for (int row = 0, me = omp_get_thread_num(), all = omp_get_num_threads(); row < rows; row++) {
        if (tokens[row] % all != me) continue;
        float *sum = dtable + (size_t)tokens[row] * dim;
        for (int i = 0; i < dim; i++) sum[i] += scale * dx[(size_t)row * dim + i];
    }
}

void add_residual(real *x, const real *skip, size_t count) {
#pragma omp parallel for
    for (size_t i = 0; i < count; i++) x[i] += skip[i];
}

static float inverse_rms(const float *x, int dim, float eps) {
    Vec squares = {0};
    for (int i = 0; i < dim; i += LANES) {
        Vec v = load(x + i, dim - i, 0);
        squares += v * v;
    }
    return 1 / sqrtf(vec_sum(squares) / dim + eps);
}

void norm_forward(real *y, real *x, const real *skip, const float *weight, Norm n) {
#pragma omp parallel for
    for (int row = 0; row < n.rows; row++)
        for (int vector = 0; vector < n.vectors; vector++) {
            size_t at = (size_t)row * n.stride + vector * n.dim;
            if (skip)
                for (int i = 0; i < n.dim; i++) x[at + i] += skip[at + i];
            float r = inverse_rms(x + at, n.dim, n.eps);
            for (int i = 0; i < n.dim; i++) y[at + i] = x[at + i] * r * weight[i];
        }
}

// With r = 1/rms(x) and g = dy weight:  dx = r (g - x r^2 mean(g x)),  dweight = sum of dy x r.
static void norm_backward_vector(float *restrict dx, float *restrict dweight, const float *dy,
                                 const float *x, const float *weight, int dim, float eps) {
    Vec dot = {0};
    for (int i = 0; i < dim; i += LANES)
        dot += load(dy + i, dim - i, 0) * load(weight + i, dim - i, 0) * load(x + i, dim - i, 0);
    float r = inverse_rms(x, dim, eps), along_x = r * r * vec_sum(dot) / dim;
    for (int i = 0; i < dim; i++) {
        dx[i] += r * (dy[i] * weight[i] - x[i] * along_x);
        dweight[i] += dy[i] * x[i] * r;
    }
}

// A weight's gradient is summed over runs of rows, in parallel, and then over the runs, in order.
static int run_of(int rows) { return MAX(32, ceil_div(rows, NORM_PARTIALS)); }

static void add_partials(float *total, const float *partials, int rows, int width) {
    for (int p = 0; p * run_of(rows) < rows; p++)
        for (int i = 0; i < width; i++) total[i] += partials[(size_t)p * width + i];
}

void norm_backward(real *dx, bool add, float *dweight, float *partials, const real *dy,
                   const real *x, const float *weight, Norm n) {
    int run = run_of(n.rows);
#pragma omp parallel for
    for (int first = 0; first < n.rows; first += run) {
        float *partial = memset(partials + (size_t)first / run * n.dim, 0, n.dim * sizeof *partial);
        for (int row = first; row < MIN(n.rows, first + run); row++)
            for (int vector = 0; vector < n.vectors; vector++) {
                size_t at = (size_t)row * n.stride + vector * n.dim;
                if (!add) memset(dx + at, 0, n.dim * sizeof *dx);
                norm_backward_vector(dx + at, partial, dy + at, x + at, weight, n.dim, n.eps);
            }
    }
    if (dweight) add_partials(dweight, partials, n.rows, n.dim);
}

void bias_forward(real *y, const float *bias, int rows, int width) {
#pragma omp parallel for
    for (size_t row = 0; row < (size_t)rows; row++)
        for (int i = 0; i < width; i++) y[row * width + i] += bias[i];
}

void bias_backward(float *dbias, float *partials, const real *dy, int rows, int width) {
    int run = run_of(rows);
#pragma omp parallel for
    for (int first = 0; first < rows; first += run) {
        float *partial = memset(partials + (size_t)first / run * width, 0, width * sizeof *partial);
        for (int row = first; row < MIN(rows, first + run); row++)
            for (int i = 0; i < width; i++) partial[i] += dy[(size_t)row * width + i];
    }
    add_partials(dbias, partials, rows, width);
}

// Turns each pair (i, i + half) of a head by its angle, or back if sign is -1.
static void rotate(float *restrict to, const float *from, const float *rotation, int half,
                   float sign) {
    for (int i = 0; i < half; i++) {
        float cosine = rotation[i], sine = sign * rotation[half + i];
        to[i] = from[i] * cosine - from[half + i] * sine;
        to[half + i] = from[half + i] * cosine + from[i] * sine;
    }
}

void rope(real *q, real *kv, real *qk, real *v, const float *rotation, int rows, Heads h,
          bool forward) {
    size_t d = h.head_dim, all_heads = h.heads + 2 * h.kv_heads;
#pragma omp parallel for
    for (size_t row = 0; row < (size_t)rows; row++)
        for (int head = 0; head < (int)all_heads; head++) {
            int key = head - h.heads;
            bool is_value = key >= h.kv_heads;
            float *joined = (is_value ? v : qk) + (row * all_heads + head) * d;
            float *apart = key < 0 ? q + (row * h.heads + head) * d
                                   : kv + (row * h.kv_heads + key % h.kv_heads) * 2 * d;
            if (is_value) apart += d;
            float *from = forward ? joined : apart, *to = forward ? apart : joined;
            if (is_value)
                memcpy(to, from, d * sizeof *to);
            else
                rotate(to, from, rotation + row * d, d / 2, forward ? 1 : -1);
        }
}

static Vec sigmoid(Vec x) { return 1 / (1 + vec_exp2(vec_max(splat(-80), x) * -LOG2_E)); }

void swiglu_forward(real *hidden, const real *gate_up, int rows, int ffn) {
#pragma omp parallel for
    for (size_t row = 0; row < (size_t)rows; row++)
        for (int i = 0; i < ffn; i += LANES) {
            const float *from = gate_up + 2 * row * ffn + i;
            Vec gate = load(from, ffn - i, 0), up = load(from + ffn, ffn - i, 0);
            store(hidden + row * ffn + i, gate * sigmoid(gate) * up, ffn - i);
        }
}

void swiglu_backward(real *dgate_up, const real *dhidden, const real *gate_up, int rows, int ffn) {
#pragma omp parallel for
    for (size_t row = 0; row < (size_t)rows; row++)
        for (int i = 0; i < ffn; i += LANES) {
            size_t at = 2 * row * ffn + i;
            Vec gate = load(gate_up + at, ffn - i, 0), up = load(gate_up + at + ffn, ffn - i, 0);
            Vec dy = load(dhidden + row * ffn + i, ffn - i, 0), s = sigmoid(gate);
            store(dgate_up + at, dy * up * s * (1 + gate * (1 - s)), ffn - i);
            store(dgate_up + at + ffn, dy * gate * s, ffn - i);
        }
}

// Returns scale * loss, and leaves scale * (softmax - one-hot) in x.
static float cross_entropy_row(float *x, int target, int vocab, float scale) {
    Vec tops = splat(-INFINITY);
    for (int i = 0; i < vocab; i += LANES) tops = vec_max(tops, load(x + i, vocab - i, -INFINITY));
    float top = tops[0], chosen = x[target];
    for (int i = 1; i < LANES; i++) top = MAX(top, tops[i]);
    Vec sums = {0};
    double total = 0; // one float sum over a large vocabulary would drop the small terms
    for (int i = 0; i < vocab; i += LANES) {
        Vec e = vec_exp2((load(x + i, vocab - i, -INFINITY) - top) * LOG2_E);
        store(x + i, e, vocab - i);
        sums += e;
        if (i % 1024 == 0) {
            total += vec_sum(sums);
            sums = splat(0);
        }
    }
    float sum = total + vec_sum(sums), factor = scale / sum;
    for (int i = 0; i < vocab; i++) x[i] *= factor;
    x[target] -= scale;
    return scale * (logf(sum) + (top - chosen));
}

void cross_entropy(float *losses, real *logits, const int *targets, int rows, int vocab,
                   int padded_vocab, float scale) {
#pragma omp parallel for
    for (int row = 0; row < rows; row++) {
        float *x = logits + (size_t)row * padded_vocab;
        int live = targets[row] == NO_TARGET ? 0 : vocab;
        losses[row] = live ? cross_entropy_row(x, targets[row], vocab, scale) : 0;
        memset(x + live, 0, (padded_vocab - live) * sizeof *x);
    }
}
