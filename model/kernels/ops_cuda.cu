// The token-local ops. All are bound by memory, so a thread moves eight elements at a time.
#include "backend/cuda/gpu.cuh"

extern "C" {
#include "model/ops.h"
}

// ---- Embedding ----

void embed_forward(real *x, const int *tokens, const real *table, int rows, int dim) {
    for_each((size_t)rows * dim, 8, [=] __device__(size_t at) {
        *(uint4 *)(x + at) = *(const uint4 *)(table + (size_t)tokens[at / dim] * dim + at % dim);
    });
}

// Atomic adds would land in any order. Instead each token belongs to one block, whose warps scan
// the rows, 32 at a time, and add that token's in order.
static __global__ void embed_backward_kernel(float *dtable, const bf16 *dx, const int *tokens,
                                             int rows, int dim) {
    for (int first = 0; first < rows; first += WARP) {
        int row = first + lane_index();
        bool mine = row < rows && tokens[row] % gridDim.x == blockIdx.x;
        for (unsigned left = __ballot_sync(ALL_LANES, mine); left; left &= left - 1) {
            size_t found = first + __ffs(left) - 1;
            float *sum = dtable + (size_t)tokens[found] * dim;
            for (int i = 8 * threadIdx.x; i < dim; i += 8 * blockDim.x)
                store(sum + i, load(sum + i) + load(dx + found * dim + i));
        }
    }
}

void embed_backward(float *dtable, const real *dx, const int *tokens, int rows, int dim) {
    int threads = MIN(round_up(dim / 8, WARP), BLOCK);
    launch(embed_backward_kernel, MIN(ceil_div(rows, 8), 512), threads, 0, dtable, dx, tokens, rows,
           dim);
}

// ---- The residual stream, and RMSNorm with a warp for each row ----

void add_residual(real *x, const real *skip, size_t count) {
    for_each(count, 8,
             [=] __device__(size_t at) { store(x + at, load(x + at) + load(skip + at)); });
}

void norm_forward(real *y, real *x, const real *skip, const float *weight, int rows, int dim,
                  float eps) {
    for_each((size_t)rows * WARP, 1, [=] __device__(size_t thread) {
        size_t at = thread / WARP * dim;
        float squares = 0;
        for (int i = 8 * lane_index(); i < dim; i += 8 * WARP) {
            uint4 bits = *(uint4 *)(x + at + i);
            // The norm sees the sum as it is stored, and so does a later pass that recomputes it.
            if (skip) *(uint4 *)(x + at + i) = bits = pack(unpack(bits) + load(skip + at + i));
            Eight v = unpack(bits);
            for (int j = 0; j < 8; j++) squares = fmaf(v[j], v[j], squares);
        }
        float r = rsqrtf(warp_reduce<SUM>(squares) / dim + eps);
        for (int i = 8 * lane_index(); i < dim; i += 8 * WARP) {
            Eight v = load(x + at + i), w = load(weight + i);
            for (int j = 0; j < 8; j++) v[j] = v[j] * r * w[j];
            store(y + at + i, v);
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

// total += the sum of dy, or if there is an x, of dy x r[row]
static void add_rows(float *total, float *partials, const bf16 *dy, const bf16 *x, const float *r,
                     int rows, int width) {
    int runs = runs_of(rows);
    for_each((size_t)runs * width, 8, [=] __device__(size_t offset) {
        Eight sum = {};
        for (size_t row = offset / width, at = offset; row < (size_t)rows;
             row += runs, at += (size_t)runs * width) {
            Eight g = load(dy + at), v = x ? load(x + at) : Eight{};
            for (int j = 0; j < 8; j++) sum[j] += x ? g[j] * v[j] * r[row] : g[j];
        }
        store(partials + offset, sum);
    });
    add_partials(total, partials, runs, width);
}

// With r = 1/rms(x) and g = dy weight:  dx += r (g - x r^2 mean(g x)),  dweight += sum of dy x r.
void norm_backward(real *dx, float *dweight, float *partials, const real *dy, const real *x,
                   const float *weight, int rows, int dim, float eps) {
    float *each_r = partials + (size_t)NORM_PARTIALS * dim;
    for_each((size_t)rows * WARP, 1, [=] __device__(size_t thread) {
        size_t at = thread / WARP * dim;
        float squares = 0, dot = 0;
        for (int i = 8 * lane_index(); i < dim; i += 8 * WARP) {
            Eight v = load(x + at + i), g = load(dy + at + i), w = load(weight + i);
            for (int j = 0; j < 8; j++) squares += v[j] * v[j], dot += g[j] * w[j] * v[j];
        }
        float r = rsqrtf(warp_reduce<SUM>(squares) / dim + eps);
        float along_x = r * r * warp_reduce<SUM>(dot) / dim;
        for (int i = 8 * lane_index(); i < dim; i += 8 * WARP) {
            Eight v = load(x + at + i), g = load(dy + at + i), w = load(weight + i);
            for (int j = 0; j < 8; j++) g[j] = r * (g[j] * w[j] - v[j] * along_x);
            store(dx + at + i, load(dx + at + i) + g);
        }
        if (lane_index() == 0) each_r[thread / WARP] = r;
    });
    add_rows(dweight, partials, dy, x, each_r, rows, dim);
}

// ---- Biases, and the norm of each head ----

void bias_forward(real *y, const float *bias, int rows, int width) {
    for_each((size_t)rows * width, 8,
             [=] __device__(size_t at) { store(y + at, load(y + at) + load(bias + at % width)); });
}

void bias_backward(float *dbias, float *partials, const real *dy, int rows, int width) {
    add_rows(dbias, partials, dy, nullptr, nullptr, rows, width);
}

// head_dim / 8 neighbouring lanes share a head. Lanes with nothing to do still join the shuffles.
static __device__ float head_mean(Eight a, Eight b, Heads h) {
    return warp_reduce<SUM>(dot(a, b), h.head_dim / 8) / h.head_dim;
}

// The weights of the eight from `at` on, or NULL in a value.
static __device__ const float *head_weights(const float *weights, size_t at, Heads h) {
    int head = at / h.head_dim % (h.heads + 2 * h.kv_heads);
    return head >= h.heads + h.kv_heads
               ? nullptr
               : weights + (head >= h.heads) * h.head_dim + at % h.head_dim;
}

void head_norm_forward(real *y, const real *x, const float *weights, int rows, Heads h, float eps) {
    size_t count = (size_t)rows * (h.heads + 2 * h.kv_heads) * h.head_dim;
    for_each(round_up(count, 8 * WARP), 8, [=] __device__(size_t at) {
        Eight v = at < count ? load(x + at) : Eight{};
        float r = rsqrtf(head_mean(v, v, h) + eps);
        if (const float *mine = head_weights(weights, at, h)) {
            Eight w = load(mine);
            for (int j = 0; j < 8; j++) v[j] = v[j] * r * w[j];
        }
        if (at < count) store(y + at, v);
    });
}

void head_norm_backward(real *dy, float *dweights, float *partials, const real *x,
                        const float *weights, int rows, Heads h, float eps) {
    size_t runs = runs_of(rows), d = h.head_dim, width = (h.heads + 2 * h.kv_heads) * d;
    for_each(round_up(runs * width, 8 * WARP), 8, [=] __device__(size_t offset) {
        const float *mine = offset < runs * width ? head_weights(weights, offset, h) : nullptr;
        Eight w = mine ? load(mine) : Eight{}, sum = {};
        for (size_t first = 0; first < rows * width; first += runs * width) {
            bool live = mine && first + offset < rows * width;
            Eight v = {}, g = {};
            if (live) v = load(x + first + offset), g = load(dy + first + offset);
            float r = rsqrtf(head_mean(v, v, h) + eps);
            for (int j = 0; j < 8; j++) sum[j] += g[j] * v[j] * r, g[j] *= w[j];
            float along_x = r * r * head_mean(g, v, h);
            for (int j = 0; j < 8; j++) g[j] = r * (g[j] - v[j] * along_x);
            if (live) store(dy + first + offset, g);
        }
        if (offset < runs * width) store(partials + offset, sum);
    });
    add_partials(partials, partials + width, runs - 1, width); // over the runs
    add_partials(dweights, partials, h.heads, d);              // and the heads
    add_partials(dweights + d, partials + h.heads * d, h.kv_heads, d);
}

// ---- RoPE: a thread for eight pairs of one head ----

void rope(real *q, real *kv, real *qkv, const float *rotation, int rows, Heads h, bool forward) {
    int d = h.head_dim, half = d / 2, all_heads = h.heads + 2 * h.kv_heads;
    for_each((size_t)rows * all_heads * half, 8, [=] __device__(size_t pair) {
        size_t vector = pair / half, row = vector / all_heads;
        int i = pair % half, head = vector % all_heads, key = head - h.heads;
        bool is_value = key >= h.kv_heads;
        bf16 *joined = qkv + vector * d + i;
        bf16 *apart = key < 0 ? q + (row * h.heads + head) * d + i
                              : kv + ((row * h.kv_heads + key % h.kv_heads) * 2 + is_value) * d + i;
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
        for (int j = 0; j < 8; j++)
            v[j] = i + j < live ? scale * (exp_of(v[j] - top) * share - (i + j == target)) : 0;
        store(x + i, v);
    }
}

void cross_entropy(float *losses, real *logits, const int *targets, int rows, int vocab,
                   int padded_vocab, float scale) {
    launch(cross_entropy_kernel, rows, BLOCK, 2 * sizeof(float) * (BLOCK / WARP), losses, logits,
           targets, vocab, padded_vocab, scale);
    heartbeat();
}
