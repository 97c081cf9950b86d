// Where the model's tensors live. layer.c has the maths.
#include "model/model.h"

static void describe_buffers(Model *m) {
    const Config *c = &m->config;
    Way way = m->way;
    size_t b = real_bytes(), db = way.forward_only ? 0 : b; // of a gradient
    size_t q = c->heads * c->head_dim, kv = c->kv_heads * 2 * c->head_dim;
    // How many layers' worth of each array there is. Offloading needs two, so that one can move
    // while the other is in use. It keeps two outputs even if attention is repeated, so that
    // repeating saves only host memory, and is chosen only where the host is short.
    int stream = way.offload || way.forward_only ? 2 : c->layers + 1;
    int output = way.repeats_attention || way.forward_only ? 1 : c->layers;
    if (way.offload) output = 2;
    // What is not kept is needed for one tile only, but attention needs its inputs for all rows.
    int local = way.recompute || way.forward_only ? 0 : c->layers, input = MAX(local, 1);
    bool head_norm = FAMILIES[c->family].head_norm;
    bool move_output = way.offload && !way.repeats_attention;
#define AT(name) .offset = offsetof(Rows, name)
    Buffer table[] = {
        {AT(x), b * c->dim, stream, .offloaded = way.offload},
        {AT(x_norm), b * c->dim, 0},
        {AT(qkv), b * (q + kv), head_norm ? input : 0},
        {AT(normed_qk), head_norm ? b * (q + kv) : 0, 0},
        {AT(q), b * q, input},
        {AT(kv), b * kv, input},
        {AT(attended), b * q, output, .offloaded = move_output},
        {AT(lse), sizeof(float) * c->heads, output, .offloaded = move_output},
        {AT(mid), b * c->dim, local},
        {AT(mid_norm), b * c->dim, 0},
        {AT(gate_up), b * 2 * c->ffn, local},
        {AT(hidden), b * c->ffn, 0},
        {AT(low), b * MAX_PARTS * c->lora.rank, 0},
        {AT(dx), db * c->dim, 1},
        {AT(dattended), db * q, 1},
        {AT(dnorm), db * c->dim, 0},
        {AT(dqkv), db * (q + kv), 0},
        {AT(dgate_up), db * 2 * c->ffn, 0},
        {AT(dhidden), db * c->ffn, 0},
        {AT(dlow), db * MAX_PARTS * c->lora.rank, 0},
    };
    _Static_assert(sizeof table <= sizeof m->buffers, "Model.buffers is too short");
    memcpy(m->buffers, table, sizeof table);
    m->buffer_count = COUNT(table);
}

// The last layer is not offloaded, since the backward pass starts there.
static void take_buffers(Model *m, Memory *memory, Memory *pinned) {
    double rows = m->split.rows;
    for (Buffer *b = m->buffers; b < m->buffers + m->buffer_count; b++) {
        TAKE(memory, b->device, b->copies ? b->copies * rows : m->tile_rows, b->row_bytes);
        if (b->offloaded) TAKE(pinned, b->host, (m->config.layers - 1) * rows, b->row_bytes);
    }
}

static char *place_in(const Buffer *b, const Model *m, int layer, int row) {
    if (!b->device || !b->copies) return b->device;
    return b->device + ((size_t)(layer % b->copies) * m->split.rows + row) * b->row_bytes;
}

Rows rows_at(const Model *m, int layer, int row, int count) {
    Rows r = {count, m->attention.h, m->config.norm_eps, .partials = m->partials};
    for (const Buffer *b = m->buffers; b < m->buffers + m->buffer_count; b++)
        *(void **)((char *)&r + b->offset) = place_in(b, m, layer, row);
    float *rotations = m->rotations[m->config.kinds[layer].lacks_rope];
    if (rotations) r.rotation = rotations + (size_t)row * m->config.head_dim;
    // These gradients take the place of their tensors, which nothing reads any more.
    r.dq = r.q;
    r.dkv = r.kv;
    r.dnormed_qk = r.normed_qk;
    return r;
}

void activations_move(Model *m, int layer, bool to_host) {
    if (!m->way.offload || layer < 0 || layer == m->config.layers - 1) return;
    for (const Buffer *b = m->buffers; b < m->buffers + m->buffer_count; b++) {
        size_t bytes = m->split.rows * b->row_bytes;
        if (b->host)
            device_copy_start(place_in(b, m, layer, 0), b->host + layer * bytes, bytes, to_host);
    }
}

// A row keeps its position in the whole sequence, wherever the layout puts it. The angles are
// worked out in double: at position 2^20 a float is off by a tenth of a radian.
// A layer without RoPE turns by angles of zero. A factor on the scores goes half to the queries,
// and half to the keys.
static void fill_rotation(Model *m, bool lacks_rope) {
    const Config *c = &m->config;
    size_t rows = m->split.rows, half = c->head_dim / 2;
    float *table = host_alloc(rows, 2 * half * sizeof *table);
    double frequency[half], gain = c->rope.scaling == ROPE_YARN && !lacks_rope ? c->rope.gain : 1;
    if (c->multipliers.scores) gain *= sqrt(c->multipliers.scores * sqrt(c->head_dim));
    for (size_t i = 0; i < half; i++) frequency[i] = lacks_rope ? 0 : rope_frequency(c, i);
    for (size_t row = 0; row < rows; row++) {
        double position = split_position(&m->split, row);
        for (size_t i = 0; i < half; i++) {
            table[2 * row * half + i] = gain * cos(position * frequency[i]);
            table[(2 * row + 1) * half + i] = gain * sin(position * frequency[i]);
        }
    }
    device_upload(m->rotations[lacks_rope], table, rows * 2 * half * sizeof *table);
    free(table);
}

static void take_kinds(Model *m, Memory *memory) {
    const Config *c = &m->config;
    memset(m->masks, 0, sizeof m->masks);
    memset(m->rotations, 0, sizeof m->rotations);
    if (sliding_layers(c) < c->layers) m->masks[false] = mask_reserve(&m->split, 0, memory);
    if (sliding_layers(c) > 0) m->masks[true] = mask_reserve(&m->split, c->sliding_window, memory);
    if (layers_without_rope(c) < c->layers)
        TAKE(memory, m->rotations[false], m->split.rows, c->head_dim);
    if (layers_without_rope(c) > 0) TAKE(memory, m->rotations[true], m->split.rows, c->head_dim);
    for (int i = 0; i < COUNT(m->rotations); i++)
        if (m->rotations[i]) fill_rotation(m, i);
}

Model model_describe(const Config *c, Split split, Way way) {
    return (Model){*c, split, way, .params = params_describe(c, split.fsdp)};
}

void model_reserve_state(Model *m, Memory *memory, Memory *pinned) {
    Memory *for_optimizer = m->way.optimizer_on_host ? pinned : memory;
    Memory *for_weights = m->way.weights_on_host ? pinned : memory;
    params_reserve(&m->params, memory, for_weights, m->way.forward_only ? NULL : for_optimizer,
                   m->split.fixed_slices);
    if (!m->way.forward_only) gradients_reserve(&m->grads, &m->params, &m->split, memory);
}

// The floats of scratch that the gradient of any norm or bias needs.
static double partials_needed(const Model *m) {
    const Weight *layer = m->params.layers[0];
    int heads = layer[Q_NORM].in ? m->config.heads : 1; // the most vectors that a norm has in a row
    int widest = MAX(m->config.dim, heads * layer[Q_NORM].in);
    for (const Weight *w = layer; w < layer + LAYER_WEIGHTS; w++)
        if (holds_vectors(w->unit)) widest = MAX(widest, w->in);
    return (double)NORM_PARTIALS * widest + (double)m->tile_rows * heads;
}

void model_reserve_work(Model *m, Memory *memory, Memory *pinned) {
    const Config *c = &m->config;
    bool backward = !m->way.forward_only;
    int rows = m->split.rows, padded_vocab = m->params.embedding.out;
    // A matrix product's bits depend on its shape, so no flag may change the size of a tile.
    m->tile_rows = MIN(m->split.slice_rows, backend.is_gpu ? 8192 : 2048);
    int most_logits = backend.is_gpu ? 1 << 29 : 1 << 25;
    m->loss_rows = MIN(m->tile_rows, round_up(most_logits / padded_vocab, 8));
    attention_reserve(&m->attention, &m->split, (Heads){c->heads, c->kv_heads, c->head_dim},
                      backward, memory);

    describe_buffers(m);
    take_buffers(m, memory, pinned);
    TAKE(memory, m->tokens, rows, 1);
    TAKE(memory, m->targets, rows, 1);
    TAKE_REALS(memory, m->logits, m->loss_rows, padded_vocab);
    TAKE(memory, m->losses, rows, 1);
    if (backward) TAKE(memory, m->partials, 1, partials_needed(m));
    take_kinds(m, memory);
}

Footprint footprint_of(const Config *config, Split split, Way way) {
    Model m = model_describe(config, split, way);
    Memory state = {0}, pinned = {.pinned = true}, work = {0};
    model_reserve_state(&m, &state, &pinned);
    model_reserve_work(&m, &work, &pinned);
    params_free(&m.params);
    double sent = 0;
    for (int l = 0; l < config->layers; l++)
        sent += attention_bytes_sent(&m.attention, mask_of(&m, l));
    return (Footprint){state.bytes + work.bytes, pinned.bytes, state.bytes, m.params.own_bytes,
                       sent / config->layers};
}
