#include "model/layer.h"

// ---- Matrices, and their adapters: y = x W^T + scale (x A^T) B^T ----

static Matrix to_low_rank(const Rows *r, Matrix x, Adapter a) {
    Matrix low = matrix(r->low, r->count, a.parts * a.rank);
    device_gemm(low, 0, times(a.scale, x), transposed(matrix(a.a, low.cols, x.cols)));
    return low;
}

static void adapter_forward(const Rows *r, Matrix y, Matrix x, Adapter a) {
    Matrix low = to_low_rank(r, x, a);
    for (int i = 0; i < a.parts; i++) {
        int first = a.starts[i], count = a.starts[i + 1] - first;
        Matrix b = matrix(a.b + (size_t)first * a.rank, count, a.rank);
        device_gemm(columns(y, first, count), 0, columns(low, i * a.rank, a.rank), transposed(b));
    }
}

static void adapter_backward(const Rows *r, Matrix dx, Matrix dy, Matrix x, Adapter a) {
    Matrix low = to_low_rank(r, x, a), dlow = matrix(r->dlow, low.rows, low.cols);
    for (int i = 0; i < a.parts; i++) {
        int first = a.starts[i], count = a.starts[i + 1] - first;
        Matrix b = matrix(a.b + (size_t)first * a.rank, count, a.rank);
        Matrix db = float_matrix(a.db + (size_t)first * a.rank, count, a.rank);
        Matrix dpart = columns(dy, first, count);
        device_gemm(columns(dlow, i * a.rank, a.rank), 0, times(a.scale, dpart), b);
        device_gemm(db, 1, transposed(dpart), columns(low, i * a.rank, a.rank));
    }
    device_gemm(float_matrix(a.da, low.cols, x.cols), 1, transposed(dlow), x);
    if (dx.at) device_gemm(dx, 0, dlow, matrix(a.a, low.cols, x.cols));
}

// An adapter's small term is written first, and the large product adds to it before it rounds. In
// the other order, a bf16 would drop most of that term.
static void linear(const Rows *r, real *output, const real *input, WeightView w) {
    Matrix y = matrix(output, r->count, w.out), x = times(w.scale, matrix(input, r->count, w.in));
    if (w.adapter.rank) adapter_forward(r, y, x, w.adapter);
    device_gemm(y, w.adapter.rank ? 1 : 0, x, transposed(matrix(w.matrix, w.out, w.in)));
}

// dx = dy W unless dinput is NULL, and dW += dy^T x unless W is frozen
static void linear_backward(const Rows *r, real *dinput, const real *doutput, const real *input,
                            WeightView w) {
    Matrix dy = times(w.scale, matrix(doutput, r->count, w.out));
    Matrix dx = matrix(dinput, r->count, w.in), x = matrix(input, r->count, w.in);
    if (w.adapter.rank) adapter_backward(r, dx, dy, x, w.adapter);
    if (dinput) device_gemm(dx, w.adapter.rank ? 1 : 0, dy, matrix(w.matrix, w.out, w.in));
    if (w.grad) device_gemm(float_matrix(w.grad, w.out, w.in), 1, transposed(dy), x);
}

// ---- Norms ----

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

void before_attention_backward(const Rows *r, const WeightView *w, bool makes_dx) {
    real *dqk = w[Q_NORM].in ? r->dnormed_qk : r->dqkv;
    rope(r->dq, r->dkv, dqk, r->dqkv, r->rotation, r->count, r->h, false);
    if (w[Q_NORM].in) qk_norm_backward(r, w);
    if (w[QKV_BIAS].grad)
        bias_backward(w[QKV_BIAS].grad, r->partials, r->dqkv, r->count, w[QKV_BIAS].in);
    linear_backward(r, makes_dx ? r->dnorm : NULL, r->dqkv, r->x_norm, w[QKV]);
    if (makes_dx) add_norm_backward(r, r->x, w[ATTENTION_NORM]);
}
