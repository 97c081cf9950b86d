// Where the model's tensors live. model.c has the maths.
#include <math.h>
#include <stdlib.h>

#include "model/model.h"
#include "model/optimizer.h"

enum { MOST_LOGITS = sizeof(real) == 2 ? 1 << 29 : 1 << 25 }; // at once: 1 GiB on a GPU

// Takes room for a field in every layer that has its own copy of it, or, given a layer and a row,
// points at that place. Having both in one list keeps them from disagreeing.
static Activations lay_out(const Model *m, Memory *memory, int layer, size_t row) {
    const Config *c = &m->config;
    size_t rows = m->split.rows;
    int q = c->heads * c->head_dim, kv = c->kv_heads * 2 * c->head_dim;
    // With --recompute, all layers share one copy of whatever is cheap to compute again.
    int kept = c->layers, cheap = m->recompute ? 1 : c->layers;
    Activations a = m->all;
#define FIELD(name, copies, width)                                                                 \
    (memory ? TAKE(memory, a.name, rows * (copies), width)                                         \
            : (a.name = a.name ? a.name + (rows * (layer % (copies)) + row) * (width) : NULL))
    FIELD(x, kept + 1, c->dim);
    FIELD(x_norm, m->recompute ? 1 : kept + 1, c->dim);
    FIELD(raw_qkv, cheap, FAMILIES[c->family].head_norm ? q + kv : 0);
    FIELD(q, cheap, q);
    FIELD(kv, cheap, kv);
    FIELD(attended, kept, q);
    FIELD(lse, kept, c->heads);
    FIELD(mid, cheap, c->dim);
    FIELD(mid_norm, cheap, c->dim);
    FIELD(gate_up, cheap, 2 * c->ffn);
    FIELD(hidden, cheap, c->ffn);
#undef FIELD
    return a;
}

Activations activations_at(const Model *m, int layer, int row) {
    return lay_out(m, NULL, layer, row);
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

Model model_describe(const Config *c, Split split, bool recompute) {
    return (Model){
        .config = *c, .split = split, .params = params_describe(c), .recompute = recompute};
}

void model_reserve(Model *m, Memory *memory) {
    const Config *c = &m->config;
    int rows = m->split.rows, slice_rows = m->split.slice_rows, padded_vocab = m->params.head.out;
    int q = c->heads * c->head_dim, kv = c->kv_heads * 2 * c->head_dim;
    params_reserve(&m->params, memory);
    gradients_reserve(&m->grads, m->params.count, m->split.bitwise, memory);
    attention_reserve(&m->attention, &m->split, (Heads){c->heads, c->kv_heads, c->head_dim},
                      memory);

    TAKE(memory, m->tokens, rows, 1);
    TAKE(memory, m->targets, rows, 1);
    TAKE(memory, m->rotation, rows, c->head_dim);
    m->all = lay_out(m, memory, 0, 0);
    TAKE(memory, m->qkv, slice_rows, q + kv);
    m->loss_rows = MIN(slice_rows, round_up(MOST_LOGITS / padded_vocab, 8));
    TAKE(memory, m->logits, m->loss_rows, padded_vocab);
    TAKE(memory, m->losses, rows, 1);

    TAKE(memory, m->d.x, rows, c->dim);
    TAKE(memory, m->d.q, rows, q);
    TAKE(memory, m->d.kv, rows, kv);
    TAKE(memory, m->d.attended, rows, q);
    TAKE(memory, m->d.norm, slice_rows, c->dim);
    TAKE(memory, m->d.qkv, slice_rows, q + kv);
    TAKE(memory, m->d.gate_up, slice_rows, 2 * c->ffn);
    TAKE(memory, m->d.hidden, slice_rows, c->ffn);
    bool plain = !FAMILIES[c->family].qkv_bias && !FAMILIES[c->family].head_norm;
    TAKE(memory, m->norm_partials, NORM_PARTIALS, MAX(c->dim, plain ? 0 : q + kv));
    if (memory->allocate) fill_rotation(m);
}

Footprint footprint_of(const Config *config, Split split, bool recompute) {
    Model m = model_describe(config, split, recompute);
    Memory state = {0}, model = {0};
    optimizer_reserve(&(Optimizer){0}, &m.params, &state);
    model_reserve(&m, &model);
    double total = state.bytes + model.bytes;
    params_reserve(&m.params, &state);
    gradients_reserve(&m.grads, m.params.count, split.bitwise, &state);
    params_free(&m.params);
    return (Footprint){total, state.bytes, attention_bytes_sent(&m.attention)};
}
