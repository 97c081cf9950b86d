#include "model/layer.h"

// y = x w^T
static void linear(const Rows *r, real *y, const real *x, WeightView w) {
    device_gemm(matrix(y, r->count, w.out), 0, matrix(x, r->count, w.in),
                transposed(matrix(w.matrix, w.out, w.in)));
}

// dx = dy w, and dw += dy^T x
static void linear_backward(const Rows *r, real *dx, const real *dy, const real *x, WeightView w) {
    Matrix gradient = matrix(dy, r->count, w.out);
    device_gemm(matrix(dx, r->count, w.in), 0, gradient, matrix(w.matrix, w.out, w.in));
    device_gemm(float_matrix(w.grad, w.out, w.in), 1, transposed(gradient),
                matrix(x, r->count, w.in));
}

static Norm of_whole_rows(const Rows *r, int dim) {
    return (Norm){r->count, 1, dim, dim, r->norm_eps};
}

// x += skip, unless that is NULL; then y = RMSNorm(x)
static void add_norm(const Rows *r, real *y, real *x, const real *skip, WeightView w) {
    norm_forward(y, x, skip, w.vector, of_whole_rows(r, w.in));
}

// Takes dnorm back through the norm of x, and adds the result to dx.
static void add_norm_backward(const Rows *r, const real *x, WeightView w) {
    norm_backward(r->dx, true, w.grad, r->partials, r->dnorm, x, w.vector, of_whole_rows(r, w.in));
}

// Some neighbouring heads in each row of qkv.
static Norm of_heads(const Rows *r, int heads) {
    int d = r->h.head_dim;
    return (Norm){r->count, heads, d, (r->h.heads + 2 * r->h.kv_heads) * d, r->norm_eps};
}

// normed_qk = RMSNorm of each head of the queries, and of the keys, which follow them in a row
static void qk_norm(const Rows *r, const WeightView *w) {
    int keys = r->h.heads * r->h.head_dim;
    norm_forward(r->normed_qk, r->qkv, NULL, w[Q_NORM].vector, of_heads(r, r->h.heads));
    norm_forward(r->normed_qk + keys, r->qkv + keys, NULL, w[K_NORM].vector,
                 of_heads(r, r->h.kv_heads));
}

static void qk_norm_backward(const Rows *r, const WeightView *w) {
    int keys = r->h.heads * r->h.head_dim;
    norm_backward(r->dqkv, false, w[Q_NORM].grad, r->partials, r->dnormed_qk, r->qkv,
                  w[Q_NORM].vector, of_heads(r, r->h.heads));
    norm_backward(r->dqkv + keys, false, w[K_NORM].grad, r->partials, r->dnormed_qk + keys,
                  r->qkv + keys, w[K_NORM].vector, of_heads(r, r->h.kv_heads));
}

// ---- Forward ----

void input_norm(const Rows *r, const WeightView *w) {
    add_norm(r, r->x_norm, r->x, NULL, w[ATTENTION_NORM]);
}

void before_attention(const Rows *r, const WeightView *w) {
    input_norm(r, w);
    linear(r, r->qkv, r->x_norm, w[QKV]);
    if (w[QKV_BIAS].in) bias_forward(r->qkv, w[QKV_BIAS].vector, r->count, w[QKV_BIAS].in);
    if (w[Q_NORM].in) qk_norm(r, w);
    real *qk = w[Q_NORM].in ? r->normed_qk : r->qkv;
    rope(r->q, r->kv, qk, r->qkv, r->rotation, r->count, r->h, true);
}

void after_attention(const Rows *r, const WeightView *w) {
    linear(r, r->mid, r->attended, w[OUTPUT]);
    add_norm(r, r->mid_norm, r->mid, r->x, w[FFN_NORM]);
    linear(r, r->gate_up, r->mid_norm, w[GATE_UP]);
    swiglu_forward(r->hidden, r->gate_up, r->count, w[DOWN].in);
}

void ffn_inputs(const Rows *r, const WeightView *w) {
    add_norm(r, r->mid_norm, r->mid, NULL, w[FFN_NORM]);
    swiglu_forward(r->hidden, r->gate_up, r->count, w[DOWN].in);
}

void layer_output(real *next_x, const Rows *r, const WeightView *w) {
    linear(r, next_x, r->hidden, w[DOWN]);
    add_residual(next_x, r->mid, (size_t)r->count * w[DOWN].out);
}

void head_forward(real *logits, const Rows *r, const WeightView *w) {
    add_norm(r, r->x_norm, r->x, NULL, w[FINAL_NORM]);
    linear(r, logits, r->x_norm, w[HEAD]);
}

// ---- Backward: the same steps, from the last to the first ----

void head_backward(const real *dlogits, const Rows *r, const WeightView *w) {
    linear_backward(r, r->dnorm, dlogits, r->x_norm, w[HEAD]);
    add_norm_backward(r, r->x, w[FINAL_NORM]);
}

void after_attention_backward(const Rows *r, const WeightView *w) {
    linear_backward(r, r->dhidden, r->dx, r->hidden, w[DOWN]);
    swiglu_backward(r->dgate_up, r->dhidden, r->gate_up, r->count, w[DOWN].in);
    linear_backward(r, r->dnorm, r->dgate_up, r->mid_norm, w[GATE_UP]);
    add_norm_backward(r, r->mid, w[FFN_NORM]);
    linear_backward(r, r->dattended, r->dx, r->attended, w[OUTPUT]);
}

void before_attention_backward(const Rows *r, const WeightView *w) {
    real *dqk = w[Q_NORM].in ? r->dnormed_qk : r->dqkv;
    rope(r->dq, r->dkv, dqk, r->dqkv, r->rotation, r->count, r->h, false);
    if (w[Q_NORM].in) qk_norm_backward(r, w);
    if (w[QKV_BIAS].in)
        bias_backward(w[QKV_BIAS].grad, r->partials, r->dqkv, r->count, w[QKV_BIAS].in);
    linear_backward(r, r->dnorm, r->dqkv, r->x_norm, w[QKV]);
    add_norm_backward(r, r->x, w[ATTENTION_NORM]);
}
