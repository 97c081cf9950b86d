#include "model/params.h"

#include "backend/host/ranks.h"

enum { VOCAB_MULTIPLE = 64 };

static void begin_unit(Params *p, bool trained) {
    APPEND(p->units, p->unit_count) = (Unit){.trained = trained};
}

static void add_tensor(Params *p, Tensor t, const char *name) {
    snprintf(t.name, sizeof t.name, "%.95s", name);
    APPEND(p->tensors, p->tensor_count) = t;
    p->unpadded_count += (size_t)t.rows * t.cols;
    if (p->units[t.unit].trained) p->trained_count += (size_t)t.rows * t.cols;
}

// Adds a tensor: a matrix to the newest unit, and any other to the vectors. layer is -1 for none.
static Weight append(Params *p, int layer, const char *name, TensorKind kind, int rows, int cols) {
    bool trained = !p->lora.rank || (kind == NORM && p->lora.embeddings);
    int unit = trained ? VECTORS : FROZEN_VECTORS;
    if (kind == MATRIX) unit = p->unit_count - 1;
    size_t offset = p->units[unit].count;
    p->units[unit].count += (size_t)rows * cols;
    Text whole = text_of("%s%s.%s", text_if(layer >= 0, "model.layers.%d.", layer), name,
                         kind == BIAS ? "bias" : "weight");
    add_tensor(p, (Tensor){"", offset, rows, cols, unit, kind}, whole.text);
    return (Weight){offset, rows, cols, .unit = unit, .scale = 1};
}

static Weight append_vocab(Params *p, const char *name, const Config *c) {
    begin_unit(p, !c->lora.rank || c->lora.embeddings);
    Weight w = append(p, -1, name, MATRIX, c->vocab, c->dim);
    w.out = round_up(c->vocab, VOCAB_MULTIPLE);
    p->units[w.unit].count = (size_t)w.out * w.in;
    return w;
}

// ---- Adapters ----

Text module_of(const Tensor *t) {
    Text name = text_of(".%s", t->name);
    *(strstr(name.text, ".lora_") ?: strrchr(name.text, '.')) = 0;
    return text_of("%s", strrchr(name.text, '.') + 1);
}

// Gives adapters to the matrices that `w` stacks, which are among the tensors from `first` on. One
// that is no target gets no tensors, so its A and B stay zero.
static void adapt(Params *p, Weight *w, int first) {
    int rank = p->lora.rank, parts = 0;
    Adapter a = {.rank = rank, .scale = p->lora.alpha / rank};
    Tensor stacked[MAX_PARTS];
    for (const Tensor *t = p->tensors + first; a.starts[parts] < w->out; t++) {
        if (t->unit != w->unit || t->offset < w->offset) continue;
        stacked[parts] = *t;
        a.starts[parts + 1] = a.starts[parts] + t->rows;
        parts++;
    }
    size_t at = p->units[ADAPTERS].count, b_at = at + (size_t)parts * rank * w->in;
    for (int i = 0; i < parts; i++) {
        const Tensor *t = &stacked[i];
        if (p->lora.targets[0] && !strstr(p->lora.targets, text_of(" %s ", module_of(t).text).text))
            continue;
        int stem = strlen(t->name) - strlen("weight");
        add_tensor(p, (Tensor){"", at + (size_t)i * rank * w->in, rank, w->in, ADAPTERS, LORA_A},
                   text_of("%.*slora_A.weight", stem, t->name).text);
        add_tensor(p,
                   (Tensor){"", b_at + (size_t)a.starts[i] * rank, t->rows, rank, ADAPTERS, LORA_B},
                   text_of("%.*slora_B.weight", stem, t->name).text);
        a.parts = parts;
    }
    if (!a.parts) return;
    w->adapter = a;
    w->adapter_at = at;
    p->units[ADAPTERS].count = b_at + (size_t)w->out * rank;
}

// ---- The model ----

Params params_describe(const Config *c, Group group) {
    Params p = {.layers = host_alloc(c->layers + 1, sizeof *p.layers), .lora = c->lora};
    for (int unit = 0; unit < EMBEDDING; unit++) begin_unit(&p, unit != FROZEN_VECTORS);
    int q_width = c->heads * c->head_dim, kv_width = c->kv_heads * c->head_dim;
    p.embedding = append_vocab(&p, "model.embed_tokens", c);
    for (int l = 0; l < c->layers; l++) {
        Weight *w = p.layers[l];
        int first = p.tensor_count;
        begin_unit(&p, !c->lora.rank);
        w[ATTENTION_NORM] = append(&p, l, "input_layernorm", NORM, 1, c->dim);
        w[QKV] = append(&p, l, "self_attn.q_proj", MATRIX, q_width, c->dim);
        w[QKV].out += append(&p, l, "self_attn.k_proj", MATRIX, kv_width, c->dim).out;
        w[QKV].out += append(&p, l, "self_attn.v_proj", MATRIX, kv_width, c->dim).out;
        if (FAMILIES[c->family].qkv_bias) {
            w[QKV_BIAS] = append(&p, l, "self_attn.q_proj", BIAS, 1, q_width);
            w[QKV_BIAS].in += append(&p, l, "self_attn.k_proj", BIAS, 1, kv_width).in;
            w[QKV_BIAS].in += append(&p, l, "self_attn.v_proj", BIAS, 1, kv_width).in;
        }
        if (FAMILIES[c->family].head_norm) {
            w[Q_NORM] = append(&p, l, "self_attn.q_norm", NORM, 1, c->head_dim);
            w[K_NORM] = append(&p, l, "self_attn.k_norm", NORM, 1, c->head_dim);
        }
        w[OUTPUT] = append(&p, l, "self_attn.o_proj", MATRIX, c->dim, q_width);
        w[FFN_NORM] = append(&p, l, "post_attention_layernorm", NORM, 1, c->dim);
        if (FAMILIES[c->family].fused_ffn) {
            w[GATE_UP] = append(&p, l, "shared_mlp.input_linear", MATRIX, 2 * c->ffn, c->dim);
            w[DOWN] = append(&p, l, "shared_mlp.output_linear", MATRIX, c->dim, c->ffn);
        } else {
            w[GATE_UP] = append(&p, l, "mlp.gate_proj", MATRIX, c->ffn, c->dim);
            w[GATE_UP].out += append(&p, l, "mlp.up_proj", MATRIX, c->ffn, c->dim).out;
            w[DOWN] = append(&p, l, "mlp.down_proj", MATRIX, c->dim, c->ffn);
        }
        w[OUTPUT].scale = c->multipliers.residual ?: 1;
        w[DOWN].scale = w[OUTPUT].scale;
        for (int i = 0; i < LAYER_WEIGHTS && c->lora.rank; i++)
            if (!holds_vectors(w[i].unit)) adapt(&p, &w[i], first);
    }
    Weight *end = p.layers[c->layers];
    end[FINAL_NORM] = append(&p, -1, "model.norm", NORM, 1, c->dim);
    p.head = p.unit_count;
    end[HEAD] = c->tied ? p.embedding : append_vocab(&p, "lm_head", c);
    end[HEAD].unit = p.head;
    end[HEAD].scale = 1 / (c->multipliers.logits ?: 1);
    p.embedding.scale = c->multipliers.embedding ?: 1;
    params_share_out(&p, group);
    return p;
}

void params_free(Params *params) {
    free(params->layers);
    free(params->tensors);
    free(params->units);
}

// Close to a standard normal number: the sum of four uniform integers. Unlike log and cos, that
// gives the same bits with every C library, so each rank can draw its own copy of the weights.
static float bell_curve(uint64_t bits) {
    int sum = 0;
    for (int i = 0; i < 4; i++) sum += bits >> 16 * i & 0xffff;
    return (sum - 2 * 0xffff) * (sqrtf(3) / 0x10000);
}

// As in transformers and PEFT. An adapter's B starts at zero, so at first it changes nothing.
static float initial_value(const Tensor *t, uint64_t bits) {
    switch (t->kind) {
    case MATRIX: return 0.02f * bell_curve(bits);
    case LORA_A: return (int32_t)bits * 0x1p-31f / sqrtf(t->cols);
    case NORM: return 1;
    default: return 0;
    }
}

void params_randomize(Params *p, const Tensor *t, uint64_t seed) {
    static float piece[PIECE];
    uint64_t key = random_bits(seed, t - p->tensors);
    Share mine = params_share(p, t, 0, (size_t)t->rows * t->cols, p->group.index);
    for (size_t at = mine.skip, end = at + mine.count; at < end; at += PIECE) {
        size_t n = MIN(end - at, PIECE);
        for (size_t j = 0; j < n; j++) piece[j] = initial_value(t, random_bits(key, at + j));
        params_write(p, piece, MASTER, t, at, n);
    }
}
