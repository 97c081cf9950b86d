// The decoder. Only attention looks beyond a token's own row, so a layer has three parts: what
// comes before attention, attention, and what comes after. The first and last run slice by slice.
#include "model/model.h"

#include <stdlib.h>

#include "model/update.h"
#include "runtime/trace.h"

// NOLINTBEGIN(bugprone-macro-parentheses): it declares `row`
#define FOR_EACH_SLICE(m, row)                                                                     \
    for (int row = 0; row < (m)->split.rows; row += (m)->split.slice_rows)
// NOLINTEND(bugprone-macro-parentheses)

// ---- Ops with a weight, on one slice ----

static void commit(Model *m, Weight w) {
    gradients_commit(&m->grads, w.offset, (size_t)w.out * w.in);
}

static void linear(Model *m, real *y, const real *x, Weight w) {
    matmul_forward(y, x, m->params.working + w.offset, m->split.slice_rows, w.in, w.out);
}

static void linear_backward(Model *m, real *dx, const real *dy, const real *x, Weight w) {
    matmul_backward(dx, m->grads.values + w.offset, dy, x, m->params.working + w.offset,
                    m->split.slice_rows, w.in, w.out);
    commit(m, w);
}

// x += skip, then y = RMSNorm(x)
static void add_norm(Model *m, real *y, real *x, const real *skip, Weight w) {
    norm_forward(y, x, skip, m->params.master + w.offset, m->split.slice_rows, w.in,
                 m->config.norm_eps);
}

static void add_norm_backward(Model *m, real *dx, const real *dy, const real *x, Weight w) {
    norm_backward(dx, m->grads.values + w.offset, m->norm_partials, dy, x,
                  m->params.master + w.offset, m->split.slice_rows, w.in, m->config.norm_eps);
    commit(m, w);
}

// Q, K and V from x_norm, with what the family adds to Llama's product.
static void project(Model *m, real *qkv, Activations a, const LayerWeights *w) {
    const float *master = m->params.master;
    int rows = m->split.slice_rows;
    real *raw = a.raw_qkv ?: qkv;
    linear(m, raw, a.x_norm, w->qkv);
    if (w->qkv_bias.in) bias_forward(raw, master + w->qkv_bias.offset, rows, w->qkv_bias.in);
    if (w->head_norm.in)
        head_norm_forward(qkv, raw, master + w->head_norm.offset, rows, m->attention.h,
                          m->config.norm_eps);
}

static void project_backward(Model *m, real *dx, real *dqkv, Activations a, const LayerWeights *w) {
    int rows = m->split.slice_rows;
    if (w->head_norm.in) {
        head_norm_backward(dqkv, m->grads.values + w->head_norm.offset, m->norm_partials, a.raw_qkv,
                           m->params.master + w->head_norm.offset, rows, m->attention.h,
                           m->config.norm_eps);
        commit(m, w->head_norm);
    }
    if (w->qkv_bias.in) {
        bias_backward(m->grads.values + w->qkv_bias.offset, m->norm_partials, dqkv, rows,
                      w->qkv_bias.in);
        commit(m, w->qkv_bias);
    }
    linear_backward(m, dx, dqkv, a.x_norm, w->qkv);
}

// ---- One layer ----
// A branch writes its result into the next residual buffer, and the norm that follows adds the
// old residual to it. Going backward, d.x is the residual's gradient, and each norm adds to it.

// The residual that is still to be added to a layer's x.
static const real *residual_before(const Model *m, int layer, int row) {
    return layer > 0 ? activations_at(m, layer - 1, row).mid : NULL;
}

static void before_attention(Model *m, int layer, int row, const real *residual) {
    const LayerWeights *w = &m->params.layers[layer];
    const float *rotation = m->rotation + (size_t)row * m->config.head_dim;
    Activations a = activations_at(m, layer, row);
    int rows = m->split.slice_rows;
    trace_compute("qkv");
    add_norm(m, a.x_norm, a.x, residual, w->attention_norm);         // [dim]
    project(m, m->qkv, a, w);                                        // [heads + 2 kv_heads][d]
    rope_forward(a.q, a.kv, m->qkv, rotation, rows, m->attention.h); // [heads][d], [kv_heads][2][d]
}

static void before_attention_backward(Model *m, int layer, int row) {
    const LayerWeights *w = &m->params.layers[layer];
    const float *rotation = m->rotation + (size_t)row * m->config.head_dim;
    Activations a = activations_at(m, layer, row);
    ActivationGradients d = activation_gradients_at(m, row);
    int rows = m->split.slice_rows;
    trace_compute("qkv backward");
    rope_backward(d.qkv, d.q, d.kv, rotation, rows, m->attention.h); // [heads + 2 kv_heads][d]
    project_backward(m, d.norm, d.qkv, a, w);                        // [dim]
    add_norm_backward(m, d.x, d.norm, a.x, w->attention_norm);       // [dim]
}

// next_x is NULL where only the activations are wanted.
static void after_attention(Model *m, int layer, int row, real *next_x) {
    const LayerWeights *w = &m->params.layers[layer];
    Activations a = activations_at(m, layer, row);
    int rows = m->split.slice_rows;
    trace_compute("ffn");
    linear(m, a.mid, a.attended, w->output);                  // [dim]
    add_norm(m, a.mid_norm, a.mid, a.x, w->ffn_norm);         // [dim]
    linear(m, a.gate_up, a.mid_norm, w->gate_up);             // [2][ffn]
    swiglu_forward(a.hidden, a.gate_up, rows, m->config.ffn); // [ffn]
    if (next_x) linear(m, next_x, a.hidden, w->down);         // [dim]
}

static void after_attention_backward(Model *m, int layer, int row) {
    const LayerWeights *w = &m->params.layers[layer];
    Activations a = activations_at(m, layer, row);
    ActivationGradients d = activation_gradients_at(m, row);
    int rows = m->split.slice_rows;
    trace_compute("ffn backward");
    linear_backward(m, d.hidden, d.x, a.hidden, w->down);                 // [ffn]
    swiglu_backward(d.gate_up, d.hidden, a.gate_up, rows, m->config.ffn); // [2][ffn]
    linear_backward(m, d.norm, d.gate_up, a.mid_norm, w->gate_up);        // [dim]
    add_norm_backward(m, d.x, d.norm, a.mid, w->ffn_norm);                // [dim]
    linear_backward(m, d.attended, d.x, a.attended, w->output);           // [heads][d]
}

static void layer_forward(Model *m, int l) {
    Activations a = activations_at(m, l, 0);
    FOR_EACH_SLICE(m, row) before_attention(m, l, row, residual_before(m, l, row));
    attention_scatter(&m->attention, a.q, a.kv);
    attention_forward(&m->attention, a.attended, a.lse, a.q, a.kv);
    FOR_EACH_SLICE(m, row) after_attention(m, l, row, activations_at(m, l + 1, row).x);
}

// The forward pass again from x and `attended`, which were kept: no quadratic work, and no ring.
static void layer_recompute(Model *m, int l) {
    Activations a = activations_at(m, l, 0);
    FOR_EACH_SLICE(m, row) before_attention(m, l, row, NULL);
    attention_scatter(&m->attention, a.q, a.kv);
    FOR_EACH_SLICE(m, row) after_attention(m, l, row, NULL);
}

static void layer_backward(Model *m, int l) {
    Activations a = activations_at(m, l, 0);
    FOR_EACH_SLICE(m, row) after_attention_backward(m, l, row);
    attention_backward(&m->attention, m->d.q, m->d.kv, m->d.attended, a.attended, a.lse, a.q, a.kv);
    FOR_EACH_SLICE(m, row) before_attention_backward(m, l, row);
}

// ---- The whole model ----

// Picks this rank's inputs and targets. A target is the next token of the whole sequence, whichever
// rank has that as an input.
static void take_tokens(Model *m, const int *window) {
    int rows = m->split.rows, seq_len = m->split.layout.seq_len;
    int *tokens = host_alloc(2 * (size_t)rows, sizeof *tokens), *targets = tokens + rows;
    for (int row = 0; row < rows; row++) {
        int64_t position = split_position(&m->split, row);
        tokens[row] = position < seq_len ? window[position] : 0;
        targets[row] = position < seq_len ? window[position + 1] : NO_TARGET;
    }
    device_upload(m->tokens, tokens, rows * sizeof *tokens);
    device_upload(m->targets, targets, rows * sizeof *targets);
    free(tokens);
}

void model_forward(Model *m, const int *window) {
    const Params *p = &m->params;
    int layers = m->config.layers;
    trace_compute("embed");
    take_tokens(m, window);
    attention_set_mask(&m->attention, window);
    embed_forward(m->all.x, m->tokens, p->working + p->embedding.offset, m->split.rows,
                  m->config.dim);
    for (int l = 0; l < layers; l++) layer_forward(m, l);
    FOR_EACH_SLICE(m, row) {
        Activations a = activations_at(m, layers, row);
        add_norm(m, a.x_norm, a.x, residual_before(m, layers, row), p->final_norm);
    }
}

// Logits are the largest tensor by far, so each chunk of rows is made, scored and differentiated
// before the next.
static void classify(Model *m, int first, double scale, bool differentiate) {
    Weight w = m->params.head;
    const real *head = m->params.working + w.offset;
    for (int done = 0; done < m->split.slice_rows; done += m->loss_rows) {
        int row = first + done, rows = MIN(m->loss_rows, m->split.slice_rows - done);
        const real *x_norm = activations_at(m, m->config.layers, row).x_norm;
        matmul_forward(m->logits, x_norm, head, rows, w.in, w.out);
        cross_entropy(m->losses + row, m->logits, m->targets + row, rows, m->config.vocab, w.out,
                      scale);
        if (differentiate)
            matmul_backward(m->d.norm + (size_t)done * w.in, m->grads.values + w.offset, m->logits,
                            x_norm, head, rows, w.in, w.out);
    }
}

void model_loss(Model *m, double scale, bool differentiate) {
    size_t loss_at = m->grads.count + TAIL_LOSS;
    trace_compute("loss");
    device_zero(m->d.x, sizeof(real) * m->split.rows * m->config.dim);
    FOR_EACH_SLICE(m, row) {
        classify(m, row, scale, differentiate);
        sum_into(m->grads.values + loss_at, m->losses + row, m->split.slice_rows, scale);
        gradients_commit(&m->grads, loss_at, 1);
        if (!differentiate) continue;
        commit(m, m->params.head);
        add_norm_backward(m, activation_gradients_at(m, row).x, m->d.norm,
                          activations_at(m, m->config.layers, row).x, m->params.final_norm);
    }
}

void model_backward(Model *m) {
    Weight embedding = m->params.embedding;
    for (int l = m->config.layers - 1; l >= 0; l--) {
        if (m->recompute) layer_recompute(m, l);
        layer_backward(m, l);
    }
    trace_compute("embed backward");
    FOR_EACH_SLICE(m, row) {
        embed_backward(m->grads.values + embedding.offset, activation_gradients_at(m, row).x,
                       m->tokens + row, m->split.slice_rows, m->config.dim);
        commit(m, embedding);
    }
}

double model_flops(const Model *m) {
    const Config *c = &m->config;
    double weights = m->params.unpadded_count - (c->tied ? 0 : (double)c->vocab * c->dim);
    return 6 * weights * m->split.layout.seq_len +
           3.5 * 4 * c->layers * c->heads * c->head_dim * m->attention.pairs;
}
