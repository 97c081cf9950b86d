// The token-local ops of the decoder: kernels/ops_cpu.c or kernels/ops_cuda.cu.
// Outputs come first. A weight's gradient is added to; other outputs are overwritten unless
// marked. The bits depend on the arguments alone, never on the thread count or on timing.
#pragma once
#include "attention/flash.h"

// x[rows][dim] = scale * table[tokens[row]]
void embed_forward(real *x, const int *tokens, const real *table, float scale, int rows, int dim);
void embed_backward(float *dtable, const real *dx, const int *tokens, float scale, int rows,
                    int dim);

void add_residual(real *x, const real *skip, size_t count); // x += skip

// What an RMSNorm works on: in each row, some vectors side by side, each normalized by itself.
typedef struct {
    int rows, vectors, dim;
    int stride; // from row to row
    float eps;
} Norm;

// x += skip, unless skip is NULL; then y = x / rms(x) * weight[dim].
void norm_forward(real *y, real *x, const real *skip, const float *weight, Norm n);
// Overwrites dx, or adds to it. dweight may be NULL.
// partials is scratch of (NORM_PARTIALS * dim + rows) * vectors.
enum { NORM_PARTIALS = 512 };
void norm_backward(real *dx, bool add, float *dweight, float *partials, const real *dy,
                   const real *x, const float *weight, Norm n);

// y[rows][width] += bias. partials is [NORM_PARTIALS][width] scratch.
void bias_forward(real *y, const float *bias, int rows, int width);
void bias_backward(float *dbias, float *partials, const real *dy, int rows, int width);

// Splits rows of [heads + 2 kv_heads][head_dim] (all queries, all keys, all values) into
// q[rows][heads][head_dim] and kv[rows][kv_heads][2][head_dim], rotating queries and keys. Those
// come from `qk`, and the values from `v`, which has the same shape and may be the same array.
// rotation is [rows][2][head_dim / 2]: a row's cosines, then its sines.
// The backward pass is the same move the other way, with the opposite turn.
void rope(real *q, real *kv, real *qk, real *v, const float *rotation, int rows, Heads h,
          bool forward);

// hidden[rows][ffn] = silu(gate) * up, from gate_up[rows][2][ffn]
void swiglu_forward(real *hidden, const real *gate_up, int rows, int ffn);
void swiglu_backward(real *dgate_up, const real *dhidden, const real *gate_up, int rows, int ffn);

// Writes scale times each row's cross-entropy over the first `vocab` of logits[rows][padded_vocab],
// and replaces the logits by the gradient of that. Padding columns get zero, and so do the
// loss and gradient of a row whose target is NO_TARGET.
enum { NO_TARGET = -1 };
void cross_entropy(float *losses, real *logits, const int *targets, int rows, int vocab,
                   int padded_vocab, float scale);
