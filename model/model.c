// The decoder. Only attention looks beyond a token's own row, so a layer has three parts: what
// comes before attention, attention, and what comes after. The first and last run tile by tile.
#include "model/model.h"

#include <stdlib.h>
#include <string.h>

#include "model/update.h"
#include "runtime/trace.h"

// The tile after `t`, of at most `most` rows. None crosses the end of a slice.
static Tile next_tile(const Model *m, Tile t, int most) {
    int row = t.row + t.rows, slice_left = m->split.slice_rows - row % m->split.slice_rows;
    return (Tile){t.layer, row, row < m->split.rows ? MIN(most, slice_left) : 0};
}

// NOLINTBEGIN(bugprone-macro-parentheses): it declares `t`
#define FOR_EACH_TILE(t, layer, most)                                                              \
    for (Tile t = {layer, 0, 0}; (t = next_tile(m, t, most)).rows;)
// NOLINTEND(bugprone-macro-parentheses)

// ---- Ops with a weight, on one tile ----

static const real *matrix(const Model *m, Weight w) {
    return m->params.working + params_place(&m->params, w);
}
static const float *vector(const Model *m, Weight w) { return m->params.state[MASTER] + w.offset; }
static float *gradient(const Model *m, Weight w) {
    return m->grads.values + params_place(&m->params, w);
}

static bool ends_slice(const Model *m, Tile t) {
    return (t.row + t.rows) % m->split.slice_rows == 0;
}
static void commit(Model *m, Tile t, Weight w) {
    if (ends_slice(m, t)) gradients_commit(&m->grads, w);
}

static void linear(Model *m, Tile t, real *y, const real *x, Weight w) {
    matmul_forward(y, x, matrix(m, w), t.rows, w.in, w.out);
}

static void linear_backward(Model *m, Tile t, real *dx, const real *dy, const real *x, Weight w) {
    matmul_backward(dx, gradient(m, w), dy, x, matrix(m, w), t.rows, w.in, w.out);
    commit(m, t, w);
}

// x += skip, unless that is NULL; then y = RMSNorm(x)
static void add_norm(Model *m, Tile t, real *y, real *x, const real *skip, Weight w) {
    norm_forward(y, x, skip, vector(m, w), t.rows, w.in, m->config.norm_eps);
}

static void add_norm_backward(Model *m, Tile t, real *dx, const real *dy, const real *x, Weight w) {
    norm_backward(dx, gradient(m, w), m->norm_partials, dy, x, vector(m, w), t.rows, w.in,
                  m->config.norm_eps);
    commit(m, t, w);
}

// Q, K and V from x_norm, with what the family adds to Llama's product.
static void project(Model *m, Tile t, real *qkv, Activations a, const LayerWeights *w) {
    real *raw = a.raw_qkv ?: qkv;
    linear(m, t, raw, a.x_norm, w->qkv);
    if (w->qkv_bias.in) bias_forward(raw, vector(m, w->qkv_bias), t.rows, w->qkv_bias.in);
    if (w->head_norm.in)
        head_norm_forward(qkv, raw, vector(m, w->head_norm), t.rows, m->attention.h,
                          m->config.norm_eps);
}

static void project_backward(Model *m, Tile t, real *dx, real *dqkv, Activations a,
                             const LayerWeights *w) {
    if (w->head_norm.in) {
        head_norm_backward(dqkv, gradient(m, w->head_norm), m->norm_partials, a.raw_qkv,
                           vector(m, w->head_norm), t.rows, m->attention.h, m->config.norm_eps);
        commit(m, t, w->head_norm);
    }
    if (w->qkv_bias.in) {
        bias_backward(gradient(m, w->qkv_bias), m->norm_partials, dqkv, t.rows, w->qkv_bias.in);
        commit(m, t, w->qkv_bias);
    }
    linear_backward(m, t, dx, dqkv, a.x_norm, w->qkv);
}

// ---- One layer ----
// Going backward, d.x is the residual stream's gradient, and each norm adds to it.

static void before_attention(Model *m, Tile t) {
    const LayerWeights *w = &m->params.layers[t.layer];
    const float *rotation = m->rotation + (size_t)t.row * m->config.head_dim;
    Activations a = activations_at(m, t.layer, t.row);
    trace_compute("qkv");
    add_norm(m, t, a.x_norm, a.x, NULL, w->attention_norm);            // [dim]
    project(m, t, m->qkv, a, w);                                       // [heads + 2 kv_heads][d]
    rope_forward(a.q, a.kv, m->qkv, rotation, t.rows, m->attention.h); // [heads][d], and K and V
}

static void before_attention_backward(Model *m, Tile t) {
    const LayerWeights *w = &m->params.layers[t.layer];
    const float *rotation = m->rotation + (size_t)t.row * m->config.head_dim;
    Activations a = activations_at(m, t.layer, t.row);
    ActivationGradients d = activation_gradients_at(m, t.row);
    trace_compute("qkv backward");
    if (m->keep != KEEP_ALL) add_norm(m, t, a.x_norm, a.x, NULL, w->attention_norm);
    rope_backward(d.qkv, d.q, d.kv, rotation, t.rows, m->attention.h); // [heads + 2 kv_heads][d]
    project_backward(m, t, d.norm, d.qkv, a, w);                       // [dim]
    add_norm_backward(m, t, d.x, d.norm, a.x, w->attention_norm);      // [dim]
}

// next_x is NULL where only the activations are wanted.
static void after_attention(Model *m, Tile t, real *next_x) {
    const LayerWeights *w = &m->params.layers[t.layer];
    Activations a = activations_at(m, t.layer, t.row);
    trace_compute("ffn");
    linear(m, t, a.mid, a.attended, w->output);                 // [dim]
    add_norm(m, t, a.mid_norm, a.mid, a.x, w->ffn_norm);        // [dim]
    linear(m, t, a.gate_up, a.mid_norm, w->gate_up);            // [2][ffn]
    swiglu_forward(a.hidden, a.gate_up, t.rows, m->config.ffn); // [ffn]
    if (!next_x) return;
    linear(m, t, next_x, a.hidden, w->down); // [dim]
    add_residual(next_x, a.mid, (size_t)t.rows * m->config.dim);
}

static void after_attention_backward(Model *m, Tile t) {
    const LayerWeights *w = &m->params.layers[t.layer];
    Activations a = activations_at(m, t.layer, t.row);
    ActivationGradients d = activation_gradients_at(m, t.row);
    if (m->keep != KEEP_ALL) after_attention(m, t, NULL);
    trace_compute("ffn backward");
    linear_backward(m, t, d.hidden, d.x, a.hidden, w->down);                // [ffn]
    swiglu_backward(d.gate_up, d.hidden, a.gate_up, t.rows, m->config.ffn); // [2][ffn]
    linear_backward(m, t, d.norm, d.gate_up, a.mid_norm, w->gate_up);       // [dim]
    add_norm_backward(m, t, d.x, d.norm, a.mid, w->ffn_norm);               // [dim]
    linear_backward(m, t, d.attended, d.x, a.attended, w->output);          // [heads][d]
}

// Attention waits for every transfer, so those of weights and gradients start beside the FFN.
static void layer_forward(Model *m, int l, bool differentiate) {
    Activations a = activations_at(m, l, 0);
    FOR_EACH_TILE(t, l, m->tile_rows) before_attention(m, t);
    attention_scatter(&m->attention, a.q, a.kv);
    attention_forward(&m->attention, a.attended, a.lse, a.q, a.kv);
    params_fetch(&m->params, FIRST_LAYER + l + 1);
    if (differentiate) activations_move(m, l, true);
    FOR_EACH_TILE(t, l, m->tile_rows) after_attention(m, t, activations_at(m, l + 1, t.row).x);
}

// What was not kept is made again from x and `attended`: no quadratic work, and no ring.
static void layer_backward(Model *m, int l) {
    Activations a = activations_at(m, l, 0);
    gradients_open(&m->grads, FIRST_LAYER + l);
    if (l > 0) params_fetch(&m->params, FIRST_LAYER + l - 1);
    activations_move(m, l - 1, false);
    FOR_EACH_TILE(t, l, m->tile_rows) after_attention_backward(m, t);
    if (m->keep != KEEP_ALL) {
        FOR_EACH_TILE(t, l, m->tile_rows) before_attention(m, t);
        attention_scatter(&m->attention, a.q, a.kv);
    }
    attention_backward(&m->attention, m->d.q, m->d.kv, m->d.attended, a.attended, a.lse, a.q, a.kv);
    FOR_EACH_TILE(t, l, m->tile_rows) before_attention_backward(m, t);
}

// ---- The whole model ----

// Picks this rank's inputs and targets. A target is the next token of the whole sequence, whichever
// rank has that as an input.
static void take_tokens(Model *m, const int *window) {
    int rows = m->split.rows, seq_len = m->split.layout.seq_len;
    int *tokens = host_alloc(2 * (size_t)rows, sizeof *tokens), *targets = tokens + rows;
    for (int row = 0; row < rows; row++) {
        int64_t position = split_position(&m->split, row);
        tokens[row] = position < seq_len ? token_id(window[position]) : 0;
        targets[row] = position < seq_len ? MAX(window[position + 1], NO_TARGET) : NO_TARGET;
    }
    device_upload(m->tokens, tokens, rows * sizeof *tokens);
    device_upload(m->targets, targets, rows * sizeof *targets);
    free(tokens);
}

void model_forward(Model *m, const int *window, bool differentiate) {
    trace_compute("embed");
    params_fetch(&m->params, EMBEDDING);
    take_tokens(m, window);
    attention_set_mask(&m->attention, window);
    comm_wait();
    params_fetch(&m->params, FIRST_LAYER);
    embed_forward(m->all.x, m->tokens, matrix(m, m->params.embedding), m->split.rows,
                  m->config.dim);
    comm_wait();
    for (int l = 0; l < m->config.layers; l++) {
        layer_forward(m, l, differentiate);
        comm_wait(); // for the next weights
    }
}

static Activations classify(Model *m, Tile t) {
    Activations a = activations_at(m, t.layer, t.row);
    add_norm(m, t, a.x_norm, a.x, NULL, m->params.final_norm);
    linear(m, t, m->logits, a.x_norm, m->params.head);
    return a;
}

// Logits are the largest tensor by far, so each tile is made, scored and differentiated before the
// next.
void model_loss(Model *m, double scale, bool differentiate) {
    const Params *p = &m->params;
    trace_compute("loss");
    if (differentiate) {
        gradients_open(&m->grads, p->head.unit);
        device_zero(m->d.x, sizeof(real) * m->split.rows * m->config.dim);
    }
    FOR_EACH_TILE(t, m->config.layers, m->loss_rows) {
        Activations a = classify(m, t);
        cross_entropy(m->losses + t.row, m->logits, m->targets + t.row, t.rows, m->config.vocab,
                      p->head.out, scale);
        if (!differentiate) continue;
        linear_backward(m, t, m->d.norm, m->logits, a.x_norm, p->head);
        add_norm_backward(m, t, activation_gradients_at(m, t.row).x, m->d.norm, a.x, p->final_norm);
    }
    FOR_EACH_TILE(slice, 0, m->split.slice_rows) {
        sum_into(m->grads.totals + TOTAL_LOSS, m->losses + slice.row, slice.rows, scale);
        gradients_commit_loss(&m->grads);
    }
}

void model_backward(Model *m) {
    Weight w = m->params.embedding;
    for (int l = m->config.layers - 1; l >= 0; l--) layer_backward(m, l);
    trace_compute("embed backward");
    gradients_open(&m->grads, EMBEDDING);
    FOR_EACH_TILE(slice, 0, m->split.slice_rows) {
        embed_backward(gradient(m, w), activation_gradients_at(m, slice.row).x,
                       m->tokens + slice.row, slice.rows, w.in);
        commit(m, slice, w);
    }
    while (m->grads.open || m->grads.scattered) gradients_open(&m->grads, VECTORS);
}

void model_logits(Model *m, float *host, int row) {
    real logits[m->config.vocab];
    classify(m, (Tile){m->config.layers, row, 1});
    device_download(logits, m->logits, sizeof logits);
    for (int i = 0; i < m->config.vocab; i++) { // a bf16 is the upper half of a float
        host[i] = 0;
        memcpy((char *)(host + i + 1) - sizeof(real), logits + i, sizeof(real));
    }
}

double model_flops(const Model *m) {
    const Config *c = &m->config;
    double weights = m->params.unpadded_count - (c->tied ? 0 : (double)c->vocab * c->dim);
    return 6 * weights * m->split.layout.seq_len +
           3.5 * 4 * c->layers * c->heads * c->head_dim * m->attention.pairs;
}
