// The token-local ops. All are bound by memory, so a thread moves eight elements at a time.
#include "backend/cuda/gpu.cuh"

extern "C" {
#include "model/ops.h"
}

// ---- Embedding ----

static __device__ Eight scaled(float scale, Eight v) {
    for (int j = 0; j < 8; j++) v[j] *= scale;
    return v;
}

void embed_forward(real *x, const int *tokens, const real *table, float scale, int rows, int dim) {
    for_each((size_t)rows * dim, 8, [=] __device__(size_t at) {
        store(x + at, scaled(scale, load(table + (size_t)tokens[at / dim] * dim + at % dim)));
    });
}

// Atomic adds would land in any order. Instead each token belongs to one block, whose warps scan
// the rows, 32 at a time, and add that token's in order.
static __global__ void embed_backward_kernel(float *dtable, const bf16 *dx, const int *tokens,
                                             float scale, int rows, int dim) {
    for (int first = 0; first < rows; first += WARP) {
        int row = first + lane_index();
        bool mine = row < rows && tokens[row] % gridDim.x == blockIdx.x;
        for (unsigned left = __ballot_sync(ALL_LANES, mine); left; left &= left - 1) {
            size_t found = first + __ffs(left) - 1;
            float *sum = dtable + (size_t)tokens[found] * dim;
            for (int i = 8 * threadIdx.x; i < dim; i += 8 * blockDim.x)
                store(sum + i, load(sum + i) + scaled(scale, load(dx + found * dim + i)));
        }
    }
}

void embed_backward(float *dtable, const real *dx, const int *tokens, float scale, int rows,
                    int dim) {
    int threads = MIN(round_up(dim / 8, WARP), BLOCK);
    launch(embed_backward_kernel, MIN(ceil_div(rows, 8), 512), threads, 0, dtable, dx, tokens,
           scale, rows, dim);
}

// ---- The residual stream, and RMSNorm ----

void add_residual(real *x, const real *skip, size_t count) {
    for_each(count, 8,
             [=] __device__(size_t at) { store(x + at, load(x + at) + load(skip + at)); });
}

// A warp shares a vector. A short one, such as a head, takes only some of a warp's lanes.
static int lanes_for(Norm n) {
    int lanes = WARP;
    while (8 * lanes >= 2 * n.dim && lanes > 1) lanes /= 2;
    return lanes;
}

// One thread's part of one vector: eight elements from `first` on, and so on every `step`.
struct VectorPart {
    size_t vector, at; // at is the vector's first element
    int first, step, end;

    __device__ VectorPart(size_t thread, int lanes, Norm n) {
        vector = thread / lanes;
        at = vector / n.vectors * n.stride + vector % n.vectors * n.dim;
        first = 8 * (thread % lanes);
        step = 8 * lanes;
        end = vector < (size_t)n.rows * n.vectors ? n.dim : 0; // spare lanes only join the shuffles
    }
};

static size_t threads_for(Norm n) {
    return round_up((size_t)n.rows * n.vectors * lanes_for(n), WARP);
}

void norm_forward(real *y, real *x, const real *skip, const float *weight, Norm n) {
    int lanes = lanes_for(n);
    for_each(threads_for(n), 1, [=] __device__(size_t thread) {
        VectorPart p(thread, lanes, n);
        float squares = 0;
        for (int i = p.first; i < p.end; i += p.step) {
            uint4 bits = *(uint4 *)(x + p.at + i);
            if (skip) { // The norm sees the sum as it is stored, as will a pass that recomputes it.
                bits = pack(unpack(bits) + load(skip + p.at + i));
                *(uint4 *)(x + p.at + i) = bits;
            }
            Eight v = unpack(bits);
            for (int j = 0; j < 8; j++) squares = fmaf(v[j], v[j], squares);
        }
        float r = rsqrtf(warp_reduce<SUM>(squares, lanes) / n.dim + n.eps);
        for (int i = p.first; i < p.end; i += p.step) {
            Eight v = load(x + p.at + i), w = load(weight + i);
            for (int j = 0; j < 8; j++) v[j] = v[j] * r * w[j];
            store(y + p.at + i, v);
        }
    });
}

// ---- The gradients of vectors, which are sums over rows ----
// A thread takes eight columns of every `runs`-th row, and leaves its sum in partials[runs][width].

static int runs_of(int rows) { return MIN(ceil_div(rows, 16), (int)NORM_PARTIALS); }

static void add_partials(float *total, const float *partials, int count, size_t width) {
    for_each(width, 1, [=] __device__(size_t i) {
        float sum = 0;
#pragma unroll 16
        for (int p = 0; p < count; p++) sum += partials[p * width + i];
        total[i] += sum;
    });
}

// total[dim] += the sum over all vectors of dy, or if there is an x, of dy x r[vector]
static void add_vectors(float *total, float *partials, const bf16 *dy, const bf16 *x,
                        const float *r, Norm n) {
    size_t runs = runs_of(n.rows), width = n.vectors * n.dim;
    for_each(runs * width, 8, [=] __device__(size_t offset) {
        Eight sum = {};
        int column = offset % width, vector = column / n.dim;
        for (size_t row = offset / width; row < (size_t)n.rows; row += runs) {
            size_t at = row * n.stride + column;
            Eight g = load(dy + at), v = x ? load(x + at) : Eight{};
            for (int j = 0; j < 8; j++)
                sum[j] += x ? g[j] * v[j] * r[row * n.vectors + vector] : g[j];
        }
        store(partials + offset, sum);
    });
    if (n.vectors == 1) return add_partials(total, partials, runs, width);
    add_partials(partials, partials + width, runs - 1, width); // first over the runs, which is wide
    add_partials(total, partials, n.vectors, n.dim);
}

// With r = 1/rms(x) and g = dy weight:  dx = r (g - x r^2 mean(g x)),  dweight += sum of dy x r.
void norm_backward(real *dx, bool add, float *dweight, float *partials, const real *dy,
                   const real *x, const float *weight, Norm n) {
    float *each_r = partials + (size_t)NORM_PARTIALS * n.vectors * n.dim;
    int lanes = lanes_for(n);
    for_each(threads_for(n), 1, [=] __device__(size_t thread) {
        VectorPart p(thread, lanes, n);
        float squares = 0, dot = 0;
        for (int i = p.first; i < p.end; i += p.step) {
            Eight v = load(x + p.at + i), g = load(dy + p.at + i), w = load(weight + i);
            for (int j = 0; j < 8; j++) {
                squares += v[j] * v[j];
                dot += g[j] * w[j] * v[j];
            }
        }
        float r = rsqrtf(warp_reduce<SUM>(squares, lanes) / n.dim + n.eps);
        float along_x = r * r * warp_reduce<SUM>(dot, lanes) / n.dim;
        for (int i = p.first; i < p.end; i += p.step) {
            Eight v = load(x + p.at + i), g = load(dy + p.at + i), w = load(weight + i);
            Eight before = add ? load(dx + p.at + i) : Eight{};
            for (int j = 0; j < 8; j++) g[j] = r * (g[j] * w[j] - v[j] * along_x);
            store(dx + p.at + i, before + g);
        }
        if (p.first == 0 && p.end > 0) each_r[p.vector] = r;
    });
    if (dweight) add_vectors(dweight, partials, dy, x, each_r, n);
}

// ---- Biases ----

void bias_forward(real *y, const float *bias, int rows, int width) {
    for_each((size_t)rows * width, 8,
             [=] __device__(size_t at) { store(y + at, load(y + at) + load(bias + at % width)); });
}

void bias_backward(float *dbias, float *partials, const real *dy, int rows, int width) {
    add_vectors(dbias, partials, dy, nullptr, nullptr, {rows, 1, width, width, 0});
}

// ---- RoPE: a thread for eight pairs of one head ----

void rope(real *q, real *kv, real *qk, real *v, const float *rotation, int rows, Heads h,
          bool forward) {
    int d = h.head_dim, half = d / 2, all_heads = h.heads + 2 * h.kv_heads;
    for_each((size_t)rows * all_heads * half, 8, [=] __device__(size_t pair) {
        size_t vector = pair / half, row = vector / all_heads;
        int i = pair % half, head = vector % all_heads, key = head - h.heads;
        bool is_value = key >= h.kv_heads;
        bf16 *joined = (is_value ? v : qk) + vector * d + i;
        bf16 *apart = key < 0 ? q + (row * h.heads + head) * d + i
                              : kv + (row * h.kv_heads + key % h.kv_heads) * 2 * d + i;
        if (is_value) apart += d;
        bf16 *from = forward ? joined : apart, *to = forward ? apart : joined;
        Eight a = load(from), b = load(from + half);
        if (!is_value) {
            Eight cosine = load(rotation + row * d + i), sine = load(rotation + row * d + half + i);
            for (int j = 0; j < 8; j++) {
                float first = a[j], s = forward ? sine[j] : -sine[j];
                a[j] = first * cosine[j] - b[j] * s;
                b[j] = b[j] * cosine[j] + first * s;
            }
        }
        store(to, a);
        store(to + half, b);
    });
}

// ---- SwiGLU ----

static __device__ float sigmoid(float x) { return __fdividef(1, 1 + fast_exp2(-LOG2_E * x)); }

void swiglu_forward(real *hidden, const real *gate_up, int rows, int ffn) {
    for_each((size_t)rows * ffn, 8, [=] __device__(size_t at) {
        size_t gate_at = at + at / ffn * ffn;
        Eight gate = load(gate_up + gate_at), up = load(gate_up + gate_at + ffn);
        for (int j = 0; j < 8; j++) up[j] *= gate[j] * sigmoid(gate[j]);
        store(hidden + at, up);
    });
}

void swiglu_backward(real *dgate_up, const real *dhidden, const real *gate_up, int rows, int ffn) {
    for_each((size_t)rows * ffn, 8, [=] __device__(size_t at) {
        size_t gate_at = at + at / ffn * ffn;
        Eight gate = load(gate_up + gate_at), up = load(gate_up + gate_at + ffn);
        Eight dy = load(dhidden + at), dgate, dup;
        for (int j = 0; j < 8; j++) {
            float s = sigmoid(gate[j]);
            dgate[j] = dy[j] * up[j] * s * (1 + gate[j] * (1 - s));
            dup[j] = dy[j] * gate[j] * s;
        }
        store(dgate_up + gate_at, dgate);
        store(dgate_up + gate_at + ffn, dup);
    });
}

// ---- Cross-entropy: a block for each row, which is read twice and written once ----

static __device__ float exp_of(float x) { return fast_exp2(x * LOG2_E); }

static __global__ void cross_entropy_kernel(float *losses, bf16 *logits, const int *targets,
                                            int vocab, int padded_vocab, float scale) {
    bf16 *x = logits + (size_t)blockIdx.x * padded_vocab;
    int target = targets[blockIdx.x], live = target == NO_TARGET ? 0 : vocab;
    float chosen = live ? widen(x[target]) : 0; // before the barriers, after which x is overwritten

    float my_top = -1e38f, my_sum = 0; // an online softmax over this thread's columns
    for (int i = 8 * threadIdx.x; i < live; i += 8 * BLOCK) {
        Eight v = load(x + i);
        float old_top = my_top;
        for (int j = 0; j < 8; j++) {
            if (i + j >= live) v[j] = -INFINITY;
            my_top = fmaxf(my_top, v[j]);
        }
        my_sum *= exp_of(old_top - my_top);
        for (int j = 0; j < 8; j++) my_sum += exp_of(v[j] - my_top);
    }
    float *per_warp = shared_memory<float>();
    float top = block_reduce<LARGEST>(my_top, per_warp);
    float sum = block_reduce<SUM>(my_sum * exp_of(my_top - top), per_warp + BLOCK / WARP);
    if (threadIdx.x == 0) losses[blockIdx.x] = live ? scale * (logf(sum) + (top - chosen)) : 0;

    float share = 1 / sum;
    for (int i = 8 * threadIdx.x; i < padded_vocab; i += 8 * BLOCK) {
        Eight v = load(x + i);
        for (int j = 0; j < 8; j++) {
            float one_hot = i + j == target ? 1 : 0;
            v[j] = i + j < live ? scale * (exp_of(v[j] - top) * share - one_hot) : 0;
        }
        store(x + i, v);
    }
}

void cross_entropy(float *losses, real *logits, const int *targets, int rows, int vocab,
                   int padded_vocab, float scale) {
    launch(cross_entropy_kernel, rows, BLOCK, 2 * sizeof(float) * (BLOCK / WARP), losses, logits,
           targets, vocab, padded_vocab, scale);
    heartbeat();
}
