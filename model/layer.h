// The maths of one decoder layer, and of the output head after the last, on some rows. Only
// attention looks beyond a token's own row, so a layer is what comes before it and what comes
// after.
#pragma once
#include "model/ops.h"

// A layer's weights, in the order of their use, and then the head's. QKV is the query, key and
// value matrices stacked, and GATE_UP likewise. Only some families have QKV_BIAS, or Q_NORM and
// K_NORM, the norms of each head of the queries and the keys.
enum {
    ATTENTION_NORM,
    QKV,
    QKV_BIAS,
    Q_NORM,
    K_NORM,
    OUTPUT,
    FFN_NORM,
    GATE_UP,
    DOWN,
    LAYER_WEIGHTS
};
enum { FINAL_NORM, HEAD, HEAD_WEIGHTS };

// The adapters of a matrix: one for each of the parts that it stacks, such as Q, K and V.
enum { MAX_PARTS = 3 };
typedef struct {
    int parts, rank;           // both 0 if it has none
    int starts[MAX_PARTS + 1]; // part i makes the outputs from starts[i] up to starts[i + 1]
    float scale;
    const real *a, *b; // [parts][rank][in] and [out][rank]
    float *da, *db;
} Adapter;

// Where a weight and its gradient are. All is zero for a weight that the model lacks.
typedef struct {
    const real *matrix;  // [out][in]
    const float *vector; // instead, for a norm's weight or a bias
    float *grad;         // or NULL if it is frozen
    int out, in;
    float scale; // of a matrix's product, its adapter's included
    Adapter adapter;
} WeightView;

// Some rows of a layer's activations and of their gradients. The comments give one row's shape.
typedef struct {
    int count;
    Heads h;
    float norm_eps;
    float *rotation; // [2][head_dim / 2] RoPE's cosines and sines

    real *x, *x_norm;      // [dim] the residual stream as it enters, and after its norm
    real *qkv, *normed_qk; // [heads + 2 kv_heads][head_dim] before and after Q_NORM and K_NORM
    real *q, *attended;    // [heads][head_dim] into attention, and out of it
    real *kv;              // [kv_heads][2][head_dim]
    float *lse;            // [heads] log2 of the softmax's denominator
    real *mid, *mid_norm;  // [dim] the residual stream after attention, and after its norm
    real *gate_up;         // [2][ffn]
    real *hidden;          // [ffn]
    real *low;             // [parts][rank] between an adapter's A and its B

    // dx is the gradient of the residual stream, at x or at mid, and dnorm that of either norm.
    real *dx, *dnorm, *dqkv, *dnormed_qk, *dq, *dattended, *dkv, *dgate_up, *dhidden, *dlow;
    float *partials; // scratch for the gradients of vectors
} Rows;

void input_norm(const Rows *r, const WeightView *w);       // x -> x_norm
void before_attention(const Rows *r, const WeightView *w); // x -> x_norm -> q and kv
void after_attention(const Rows *r, const WeightView *w);  // attended -> mid and hidden
void ffn_inputs(const Rows *r, const WeightView *w);       // mid, gate_up -> mid_norm, hidden
void layer_output(real *next_x, const Rows *r, const WeightView *w);
void head_forward(real *logits, const Rows *r, const WeightView *w);

// Each of these adds to dx and to its weights' gradients.
void head_backward(const real *dlogits, const Rows *r, const WeightView *w);
void after_attention_backward(const Rows *r, const WeightView *w); // of layer_output too
// From dq and dkv. It need not make dx if nothing before it is trained.
void before_attention_backward(const Rows *r, const WeightView *w, bool makes_dx);
