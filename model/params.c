#include "model/params.h"

#include "backend/host/ranks.h"

enum { VOCAB_MULTIPLE = 64 };

static void begin_unit(Params *p) { APPEND(p->units, p->unit_count) = (Unit){0}; }

// Adds a tensor: a matrix to the newest unit, and any other to the vectors. layer is -1 for none.
static Weight append(Params *p, int layer, const char *name, TensorKind kind, int rows, int cols) {
    int unit = kind == MATRIX ? p->unit_count - 1 : VECTORS;
    Unit *u = &p->units[unit];
    Tensor *t = &APPEND(p->tensors, p->tensor_count);
    *t = (Tensor){.offset = u->count, .rows = rows, .cols = cols, .unit = unit, .kind = kind};
    if (layer < 0)
        snprintf(t->name, sizeof t->name, "%s.weight", name);
    else
        snprintf(t->name, sizeof t->name, "model.layers.%d.%s.%s", layer, name,
                 kind == BIAS ? "bias" : "weight");
    u->count += (size_t)rows * cols;
    p->unpadded_count += (size_t)t->rows * cols;
    return (Weight){t->offset, rows, cols, unit};
}

static Weight append_vocab(Params *p, const char *name, const Config *c) {
    begin_unit(p);
    Weight w = append(p, -1, name, MATRIX, c->vocab, c->dim);
    w.out = round_up(c->vocab, VOCAB_MULTIPLE);
    p->units[w.unit].count = (size_t)w.out * w.in;
    return w;
}

Params params_describe(const Config *c, Group group) {
    Params p = {.layers = host_alloc(c->layers + 1, sizeof *p.layers), .tied = c->tied};
    begin_unit(&p);
    int q_width = c->heads * c->head_dim, kv_width = c->kv_heads * c->head_dim;
    p.embedding = append_vocab(&p, "model.embed_tokens", c);
    for (int l = 0; l < c->layers; l++) {
        Weight *w = p.layers[l];
        begin_unit(&p);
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
        w[GATE_UP] = append(&p, l, "mlp.gate_proj", MATRIX, c->ffn, c->dim);
        w[GATE_UP].out += append(&p, l, "mlp.up_proj", MATRIX, c->ffn, c->dim).out;
        w[DOWN] = append(&p, l, "mlp.down_proj", MATRIX, c->dim, c->ffn);
    }
    Weight *end = p.layers[c->layers];
    end[FINAL_NORM] = append(&p, -1, "model.norm", NORM, 1, c->dim);
    end[HEAD] = c->tied ? p.embedding : append_vocab(&p, "lm_head", c);
    if (c->tied) {
        end[HEAD].unit = p.unit_count;
        begin_unit(&p);
    }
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

// As in transformers: matrices start with a deviation of 0.02, norms at one, and biases at zero.
static float initial_value(TensorKind kind, uint64_t bits) {
    if (kind == MATRIX) return 0.02f * bell_curve(bits);
    return kind == NORM ? 1 : 0;
}

void params_randomize(Params *p, uint64_t seed) {
    static float piece[PIECE];
    for (int i = 0; i < p->tensor_count; i++) {
        const Tensor *t = &p->tensors[i];
        uint64_t key = random_bits(seed, i);
        Share mine = params_share(p, t, 0, (size_t)t->rows * t->cols, p->group.index);
        for (size_t at = mine.skip, end = at + mine.count; at < end; at += PIECE) {
            size_t n = MIN(end - at, PIECE);
            for (size_t j = 0; j < n; j++)
                piece[j] = initial_value(t->kind, random_bits(key, at + j));
            params_write(p, piece, MASTER, t, at, n);
        }
    }
}
