// Runs the maths of layer.c over a rank's rows, with all the machinery around it: tiles,
// recomputing, transfers of weights and activations, and the exact sums of --bitwise.
#include "backend/trace.h"
#include "model/model.h"

// ---- Tiles: the rows that go through a part of a layer together ----

typedef struct {
    int layer, row;
    Rows rows;
    WeightView w[LAYER_WEIGHTS];
} Tile;

static WeightView view_of(const Params *p, Weight w) {
    WeightView view = {.out = w.out, .in = w.in, .scale = w.scale, .adapter = w.adapter};
    if (!w.in) return view;
    const Arrays *whole = params_whole(p, w.unit), *adapters = params_whole(p, ADAPTERS);
    if (holds_vectors(w.unit))
        view.vector = whole->state[MASTER] + w.offset;
    else
        view.matrix = whole->working + w.offset;
    if (unit_of(p, w.unit)->trained) view.grad = whole->grad + w.offset;

    Adapter *a = &view.adapter;
    size_t b_at = w.adapter_at + (size_t)a->parts * a->rank * w.in;
    if (a->rank) {
        a->a = adapters->working + w.adapter_at;
        a->b = adapters->working + b_at;
    }
    if (a->rank && adapters->grad) {
        a->da = adapters->grad + w.adapter_at;
        a->db = adapters->grad + b_at;
    }
    return view;
}

// Moves on to the next tile, of at most `most` rows. None crosses the end of a slice (see Split).
static bool next_tile(const Model *m, Tile *t, int most) {
    t->row += t->rows.count;
    if (t->row == m->split.rows) return false;
    int left_in_slice = m->split.slice_rows - t->row % m->split.slice_rows;
    t->rows = rows_at(m, t->layer, t->row, MIN(most, left_in_slice));
    for (int i = 0; i < LAYER_WEIGHTS; i++)
        t->w[i] = view_of(&m->params, m->params.layers[t->layer][i]);
    return true;
}

// Only with --bitwise: after a slice's last tile, moves what that slice has added to the gradients
// of the weights [first, end) into their exact sums.
static void commit(Model *m, const Tile *t, int first, int end) {
    if ((t->row + t->rows.count) % m->split.slice_rows) return;
    for (int i = first; i < end; i++) gradients_commit(&m->grads, m->params.layers[t->layer][i]);
}

// ---- One layer ----

static void make_attention_inputs(Model *m, int l, const Rows *all) {
    trace_compute("qkv");
    for (Tile t = {.layer = l}; next_tile(m, &t, m->tile_rows);) before_attention(&t.rows, t.w);
    attention_scatter(&m->attention, all->q, all->kv);
}

// Attention waits for every transfer in flight. So transfers of weights and activations start
// just after it, and run beside the FFN.
static void layer_forward(Model *m, int l, bool differentiate) {
    Rows all = rows_at(m, l, 0, m->split.rows);
    make_attention_inputs(m, l, &all);
    attention_forward(&m->attention, mask_of(m, l), all.attended, all.lse, all.q, all.kv);
    if (m->way.offload) device_copy_wait();
    params_fetch(&m->params, FIRST_LAYER + l + 1);
    if (differentiate && l + 1 == m->config.layers) gradients_fetch(&m->grads, m->params.head);
    if (differentiate) activations_move(m, l, true);
    trace_compute("ffn");
    for (Tile t = {.layer = l}; next_tile(m, &t, m->tile_rows);) {
        after_attention(&t.rows, t.w);
        layer_output(rows_at(m, l + 1, t.row, t.rows.count).x, &t.rows, t.w);
    }
}

// What was not kept is computed again. The norms' outputs and `hidden` never are kept, since it
// takes no product to make them.
static void layer_backward(Model *m, int l) {
    Rows all = rows_at(m, l, 0, m->split.rows);
    if (m->way.offload) device_copy_wait();
    activations_move(m, l - 1, false);
    if (m->way.recompute) make_attention_inputs(m, l, &all);
    if (m->way.repeats_attention)
        attention_forward(&m->attention, mask_of(m, l), all.attended, all.lse, all.q, all.kv);
    gradients_open(&m->grads, FIRST_LAYER + l);
    if (l > 0) params_fetch(&m->params, FIRST_LAYER + l - 1);
    for (Tile t = {.layer = l}; next_tile(m, &t, m->tile_rows);) {
        trace_compute("ffn");
        if (m->way.recompute)
            after_attention(&t.rows, t.w);
        else
            ffn_inputs(&t.rows, t.w);
        trace_compute("ffn backward");
        after_attention_backward(&t.rows, t.w);
        commit(m, &t, OUTPUT, LAYER_WEIGHTS);
    }
    attention_backward(&m->attention, mask_of(m, l), all.dq, all.dkv, all.dattended, all.attended,
                       all.lse, all.q, all.kv);
    trace_compute("qkv backward");
    for (Tile t = {.layer = l}; next_tile(m, &t, m->tile_rows);) {
        input_norm(&t.rows, t.w);
        before_attention_backward(&t.rows, t.w, l > 0 || m->params.units[EMBEDDING].trained);
        commit(m, &t, ATTENTION_NORM, OUTPUT);
    }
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
    for (int i = 0; i < COUNT(m->masks); i++)
        if (m->masks[i].spans) mask_set(&m->masks[i], window);
    comm_wait();
    params_fetch(&m->params, FIRST_LAYER);
    WeightView table = view_of(&m->params, m->params.embedding);
    embed_forward(rows_at(m, 0, 0, m->split.rows).x, m->tokens, table.matrix, table.scale,
                  m->split.rows, m->config.dim);
    comm_wait();
    for (int l = 0; l < m->config.layers; l++) {
        layer_forward(m, l, differentiate);
        comm_wait(); // for the next weights
        progress_add(1);
    }
}

// Logits are the largest tensor by far, so each tile of them is made, scored and differentiated
// before the next.
void model_loss(Model *m, double scale, bool differentiate) {
    const Split *s = &m->split;
    trace_compute("loss");
    if (differentiate) {
        gradients_open(&m->grads, m->params.head);
        device_zero(rows_at(m, 0, 0, s->rows).dx, sizeof(real) * s->rows * m->config.dim);
    }
    for (Tile t = {.layer = m->config.layers}; next_tile(m, &t, m->loss_rows);) {
        head_forward(m->logits, &t.rows, t.w);
        cross_entropy(m->losses + t.row, m->logits, m->targets + t.row, t.rows.count,
                      m->config.vocab, t.w[HEAD].out, scale);
        if (!differentiate) continue;
        head_backward(m->logits, &t.rows, t.w);
        commit(m, &t, FINAL_NORM, HEAD_WEIGHTS);
    }
    struct Report *sums = m->grads.report; // a mean of losses below 2^18 fits in fixed point
    if (differentiate)
        fixed_add(sums->losses, &sums->out_of_range, m->losses, s->rows, 0x1p18 * scale);
}

void model_backward(Model *m) {
    for (int l = m->config.layers - 1; l >= 0; l--) {
        layer_backward(m, l);
        progress_add(2);
    }
    trace_compute("embed backward");
    gradients_open(&m->grads, EMBEDDING);
    WeightView table = view_of(&m->params, m->params.embedding);
    for (Tile t = {.layer = 0}; table.grad && next_tile(m, &t, m->split.slice_rows);) {
        embed_backward(table.grad, t.rows.dx, m->tokens + t.row, table.scale, t.rows.count,
                       m->config.dim);
        gradients_commit(&m->grads, m->params.embedding);
    }
    gradients_flush(&m->grads);
}

void model_logits(Model *m, float *host, int row) {
    real logits[m->config.vocab];
    Tile t = {.layer = m->config.layers, .row = row};
    next_tile(m, &t, 1);
    head_forward(m->logits, &t.rows, t.w);
    device_download(logits, m->logits, sizeof logits);
    for (int i = 0; i < m->config.vocab; i++) { // a bf16 is the upper half of a float
        host[i] = 0;
        memcpy((char *)(host + i + 1) - sizeof(real), logits + i, sizeof(real));
    }
}

double model_pairs(const Model *m) {
    double sum = 0;
    for (int l = 0; l < m->config.layers; l++) sum += mask_of(m, l)->pairs;
    return sum / m->config.layers;
}

Flops model_flops(const Model *m, double pairs) {
    const Config *c = &m->config;
    const Params *p = &m->params;
    // An embedding of its own is only looked up.
    double table = c->tied ? 0 : (double)c->vocab * c->dim, tokens = m->split.layout.seq_len;
    double weights = p->unpadded_count - table;
    double trained = p->trained_count - (p->units[EMBEDDING].trained ? table : 0);
    double attention = 4.0 * c->layers * c->heads * c->head_dim * pairs;
    // The backward pass does not read what the head or a layer's last matrix has made.
    double recomputed = weights - (double)c->dim * (c->vocab + (double)c->layers * c->ffn);
    return (Flops){.forward = 2 * weights * tokens + attention,
                   .backward = 2 * (weights + trained) * tokens + 2.5 * attention,
                   .repeated = (m->way.recompute ? 2 * recomputed * tokens : 0) +
                               (m->way.repeats_attention ? attention : 0)};
}
