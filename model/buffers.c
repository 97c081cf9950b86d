// Where the model's tensors live. model.c has the maths.
#include <math.h>
#include <stdlib.h>

#include "model/model.h"

// Takes room for each field, or, given a layer and a row, points at that place. Having both in one
// list keeps them from disagreeing. Layers take turns at a field's copies; with none, all tiles
// share the room of one.
static Activations lay_out(const Model *m, Memory *memory, int layer, size_t row) {
    const Config *c = &m->config;
    size_t rows = m->split.rows;
    int q = c->heads * c->head_dim, kv = c->kv_heads * 2 * c->head_dim;
    bool all = m->keep == KEEP_ALL, on_device = all || m->keep == KEEP_LITTLE;
    int kept = on_device ? c->layers : m->keep == KEEP_ON_HOST ? 2 : 1; // two: one is on the move
    int crossing = all ? c->layers : 1, local = all ? c->layers : 0;
    Activations a = m->all;
#define FIELD(take, name, copies, width)                                                           \
    if (memory)                                                                                    \
        take(memory, a.name, (copies) > 0 ? rows * (copies) : (size_t)m->tile_rows, width);        \
    else if (a.name && (copies) > 0)                                                               \
    a.name += (rows * (layer % (copies)) + row) * (width)
    FIELD(TAKE_REALS, x, on_device ? kept + 1 : 2, c->dim);
    FIELD(TAKE_REALS, x_norm, local + all, c->dim);
    FIELD(TAKE_REALS, raw_qkv, crossing, FAMILIES[c->family].head_norm ? q + kv : 0);
    FIELD(TAKE_REALS, q, crossing, q);
    FIELD(TAKE_REALS, kv, crossing, kv);
    FIELD(TAKE_REALS, attended, kept, q);
    FIELD(TAKE, lse, kept, c->heads);
    FIELD(TAKE_REALS, mid, local, c->dim);
    FIELD(TAKE_REALS, mid_norm, local, c->dim);
    FIELD(TAKE_REALS, gate_up, local, 2 * c->ffn);
    FIELD(TAKE_REALS, hidden, local, c->ffn);
#undef FIELD
    return a;
}

Activations activations_at(const Model *m, int layer, int row) {
    return lay_out(m, NULL, layer, row);
}

// The last layer stays, since the backward pass starts there.
void activations_move(Model *m, int layer, bool to_host) {
    if (m->keep != KEEP_ON_HOST) return;
    device_copy_wait();
    if (layer < 0 || layer == m->config.layers - 1) return;
    Activations a = activations_at(m, layer, 0), host = m->on_host;
    size_t x = (size_t)m->split.rows * m->config.dim, lse = (size_t)m->split.rows * m->config.heads;
    size_t attended = lse * m->config.head_dim;
    device_copy_start(a.x, host.x + layer * x, x * sizeof *a.x, to_host);
    device_copy_start(a.attended, host.attended + layer * attended, attended * sizeof *a.attended,
                      to_host);
    device_copy_start(a.lse, host.lse + layer * lse, lse * sizeof *a.lse, to_host);
}

ActivationGradients activation_gradients_at(const Model *m, int row) {
    const Config *c = &m->config;
    ActivationGradients d = m->d;
    d.x += (size_t)row * c->dim;
    d.q += (size_t)row * c->heads * c->head_dim;
    d.kv += (size_t)row * c->kv_heads * 2 * c->head_dim;
    d.attended += (size_t)row * c->heads * c->head_dim;
    return d;
}

// A row keeps its position in the whole sequence, wherever the layout puts it. The angles are
// worked out in double: at position 2^20 a float is off by a tenth of a radian.
static void fill_rotation(Model *m) {
    size_t rows = m->split.rows, half = m->config.head_dim / 2;
    float *table = host_alloc(rows, 2 * half * sizeof *table);
    double frequency[half], gain = m->config.rope.scaling == ROPE_YARN ? m->config.rope.gain : 1;
    for (size_t i = 0; i < half; i++) frequency[i] = rope_frequency(&m->config, i);
    for (size_t row = 0; row < rows; row++) {
        double position = split_position(&m->split, row);
        for (size_t i = 0; i < half; i++) {
            table[2 * row * half + i] = gain * cos(position * frequency[i]);
            table[(2 * row + 1) * half + i] = gain * sin(position * frequency[i]);
        }
    }
    device_upload(m->rotation, table, rows * 2 * half * sizeof *table);
    free(table);
}

Model model_describe(const Config *c, Split split, Keep keep) {
    Model m = {.config = *c, .split = split, .keep = keep, .params = params_describe(c)};
    params_share_out(&m.params, split.fsdp);
    return m;
}

void model_reserve_state(Model *m, Memory *memory, Memory *pinned) {
    const Config *c = &m->config;
    params_reserve(&m->params, m->keep != KEEP_NOTHING, memory);
    gradients_reserve(&m->grads, &m->params, m->split.bitwise, m->keep != KEEP_NOTHING, memory);
    size_t rows = m->keep == KEEP_ON_HOST ? (size_t)m->split.rows * (c->layers - 1) : 0;
    pinned->pinned = true;
    TAKE_REALS(pinned, m->on_host.x, rows, c->dim);
    TAKE_REALS(pinned, m->on_host.attended, rows, c->heads * c->head_dim);
    TAKE(pinned, m->on_host.lse, rows, c->heads);
}

void model_reserve_work(Model *m, Memory *memory) {
    const Config *c = &m->config;
    bool backward = m->keep != KEEP_NOTHING;
    int rows = m->split.rows, padded_vocab = m->params.head.out;
    int q = c->heads * c->head_dim, kv = c->kv_heads * 2 * c->head_dim;
    // These are part of the maths, so they depend on no flag: a product's bits follow its shape.
    m->tile_rows = MIN(m->split.slice_rows, on_gpu() ? 8192 : 2048);
    m->loss_rows = MIN(m->tile_rows, round_up((on_gpu() ? 1 << 29 : 1 << 25) / padded_vocab, 8));
    attention_reserve(&m->attention, &m->split, (Heads){c->heads, c->kv_heads, c->head_dim},
                      backward, memory);

    TAKE(memory, m->tokens, rows, 1);
    TAKE(memory, m->targets, rows, 1);
    TAKE(memory, m->rotation, rows, c->head_dim);
    m->all = lay_out(m, memory, 0, 0);
    TAKE_REALS(memory, m->qkv, m->tile_rows, q + kv);
    TAKE_REALS(memory, m->logits, m->loss_rows, padded_vocab);
    TAKE(memory, m->losses, rows, 1);
    if (memory->allocate) fill_rotation(m);
    if (!backward) return;

    TAKE_REALS(memory, m->d.x, rows, c->dim);
    TAKE_REALS(memory, m->d.q, rows, q);
    TAKE_REALS(memory, m->d.kv, rows, kv);
    TAKE_REALS(memory, m->d.attended, rows, q);
    TAKE_REALS(memory, m->d.norm, m->tile_rows, c->dim);
    TAKE_REALS(memory, m->d.qkv, m->tile_rows, q + kv);
    TAKE_REALS(memory, m->d.gate_up, m->tile_rows, 2 * c->ffn);
    TAKE_REALS(memory, m->d.hidden, m->tile_rows, c->ffn);
    bool plain = !FAMILIES[c->family].qkv_bias && !FAMILIES[c->family].head_norm;
    TAKE(memory, m->norm_partials, NORM_PARTIALS, MAX(c->dim, plain ? 0 : q + kv));
}

Footprint footprint_of(const Config *config, Split split, Keep keep) {
    Model m = model_describe(config, split, keep);
    Memory state = {0}, pinned = {0}, work = {0};
    model_reserve_state(&m, &state, &pinned);
    model_reserve_work(&m, &work);
    params_free(&m.params);
    return (Footprint){state.bytes + work.bytes, pinned.bytes, state.bytes,
                       attention_bytes_sent(&m.attention)};
}
