#include "tests/support/reference.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

static Sum dot(const double *a, const double *b, int count) {
    Sum sum = {0};
    for (int i = 0; i < count; i++) sum_add(&sum, a[i] * b[i]);
    return sum;
}

// ---- Attention ----

// The key that a query head uses. Its value follows it.
static const double *key_of(const AttentionProblem *a, int key, int head) {
    int kv_head = head / (a->h.heads / a->h.kv_heads);
    return a->kv + ((size_t)key * a->h.kv_heads + kv_head) * 2 * a->h.head_dim;
}

// Also leaves the softmax in p[keys].
static void attend(AttentionSolution *s, double *p, const AttentionProblem *a, int query,
                   int head) {
    int d = a->h.head_dim;
    size_t row = (size_t)query * a->h.heads + head;
    const bool *visible = a->visible + (size_t)query * a->keys;
    double top = -INFINITY, total = 0;
    for (int j = 0; j < a->keys; j++) {
        if (!visible[j]) continue;
        p[j] = dot(a->q + row * d, key_of(a, j, head), d).value / sqrt(d);
        top = fmax(top, p[j]);
        s->largest_score = fmax(s->largest_score, fabs(p[j]));
    }
    for (int j = 0; j < a->keys; j++) {
        p[j] = visible[j] ? exp(p[j] - top) : 0;
        total += p[j];
    }
    s->lse[row] = (top + log(total)) / log(2);
    for (int j = 0; j < a->keys; j++) {
        if (!visible[j]) continue;
        p[j] /= total;
        const double *v = key_of(a, j, head) + d;
        for (int i = 0; i < d; i++) sum_add(&s->out[row * d + i], p[j] * v[i]);
    }
}

static void add_multiple(Sum *to, Sum factor, const double *x, int count) {
    for (int i = 0; i < count; i++) {
        to[i].value += factor.value * x[i];
        to[i].squares += factor.squares * x[i] * x[i];
    }
}

static void attend_backward(AttentionSolution *s, const double *p, const AttentionProblem *a,
                            int query, int head) {
    int d = a->h.head_dim;
    size_t row = (size_t)query * a->h.heads + head;
    const double *q = a->q + row * d, *dout = a->dout + row * d;
    double delta_squares = 0;
    for (int i = 0; i < d; i++) {
        Sum out = s->out[row * d + i];
        s->delta[row] += dout[i] * out.value;
        delta_squares += dout[i] * dout[i] * (out.value * out.value + out.squares);
    }
    for (int j = 0; j < a->keys; j++) {
        if (p[j] == 0) continue;
        const double *k = key_of(a, j, head), *v = k + d;
        Sum dp = dot(dout, v, d), *dk = s->dkv + ((size_t)j * a->h.heads + head) * 2 * d;
        Sum dscore = {0, p[j] * p[j] / d * (dp.squares + delta_squares)};
        sum_add(&dscore, p[j] * (dp.value - s->delta[row]) / sqrt(d));
        add_multiple(s->dq + row * d, dscore, k, d);
        add_multiple(dk, dscore, q, d);
        add_multiple(dk + d, (Sum){p[j], p[j] * p[j]}, dout, d);
    }
}

AttentionSolution reference_attention(AttentionProblem a) {
    size_t rows = (size_t)a.queries * a.h.heads, d = a.h.head_dim;
    AttentionSolution s = {.out = case_alloc(rows * d, sizeof(Sum)),
                           .lse = case_alloc(rows, sizeof(double))};
    if (a.dout) {
        s.dq = case_alloc(rows * d, sizeof(Sum));
        s.dkv = case_alloc(d * 2 * a.h.heads * a.keys, sizeof(Sum));
        s.delta = case_alloc(rows, sizeof(double));
    }
    double *p = case_alloc(a.keys, sizeof *p);
    for (int query = 0; query < a.queries; query++)
        for (int head = 0; head < a.h.heads; head++) {
            attend(&s, p, &a, query, head);
            if (a.dout) attend_backward(&s, p, &a, query, head);
        }
    return s;
}

bool *reference_mask(const int *tokens, int length, int doc_token, int sliding_window) {
    bool *visible = case_alloc((size_t)length * length, sizeof *visible);
    for (int query = 0; query < length; query++)
        for (int key = query; key >= 0; key--) {
            visible[(size_t)query * length + key] = true;
            if (tokens[key] == doc_token || query - key + 1 == sliding_window) break;
        }
    return visible;
}

// ---- The decoder ----

typedef struct {
    const Config *config;
    const Params *params;
    const double *weights;
    int length;
    const bool *visible;
    char prefix[32]; // of the names of the tensors in use
} Decoder;

static const double *tensor(const Decoder *m, const char *name, const char *kind, int rows,
                            int cols) {
    char full[96];
    snprintf(full, sizeof full, "%s%s.%s", m->prefix, name, kind);
    for (int i = 0; i < m->params->tensor_count; i++) {
        const Tensor *t = &m->params->tensors[i];
        if (strcmp(t->name, full) == 0 && t->rows == rows && t->cols == cols)
            return m->weights + t->offset;
    }
    crash("the model has no tensor %s of shape [%d, %d]", full, rows, cols);
}

static double *linear(const Decoder *m, const char *name, const double *x, int in, int out) {
    const double *w = tensor(m, name, "weight", out, in);
    double *y = case_alloc((size_t)m->length * out, sizeof *y);
    for (size_t t = 0; t < (size_t)m->length; t++)
        for (size_t o = 0; o < (size_t)out; o++)
            y[t * out + o] = dot(x + t * in, w + o * in, in).value;
    return y;
}

// Each token has `count` vectors of `dim`.
static double *each_normalized(const Decoder *m, const char *name, const double *x, int count,
                               int dim) {
    const double *w = tensor(m, name, "weight", 1, dim);
    double *y = case_alloc((size_t)m->length * count * dim, sizeof *y);
    for (int t = 0; t < m->length * count; t++, x += dim) {
        double rms = sqrt(dot(x, x, dim).value / dim + m->config->norm_eps);
        for (int i = 0; i < dim; i++) y[t * dim + i] = x[i] / rms * w[i];
    }
    return y;
}

static double *normalized(const Decoder *m, const char *name, const double *x) {
    return each_normalized(m, name, x, 1, m->config->dim);
}

// Qwen2 adds a bias, and Qwen3 normalizes queries and keys.
static double *projected(const Decoder *m, const char *name, const char *norm, const double *x,
                         int heads) {
    const Config *c = m->config;
    int width = heads * c->head_dim;
    double *y = linear(m, name, x, c->dim, width);
    const double *bias = c->family == QWEN2 ? tensor(m, name, "bias", 1, width) : NULL;
    for (int i = 0; bias && i < m->length * width; i++) y[i] += bias[i % width];
    return c->family == QWEN3 && norm ? each_normalized(m, norm, y, heads, c->head_dim) : y;
}

double reference_rope_angle(const Config *config, int64_t position, int pair) {
    const Rope *r = &config->rope;
    double angle = position / pow(r->theta, 2.0 * pair / config->head_dim);
    if (r->scaling == ROPE_PLAIN) return angle;
    if (r->scaling == ROPE_LINEAR) return angle / r->factor;
    // Llama 3 leaves short waves alone, slows long ones down, and blends those between.
    double wavelength = 2 * M_PI * pow(r->theta, 2.0 * pair / config->head_dim);
    double turns = r->original_context / wavelength;
    if (turns > r->fast) return angle;
    if (turns < r->slow) return angle / r->factor;
    double blend = (turns - r->slow) / (r->fast - r->slow);
    return blend * angle + (1 - blend) * angle / r->factor;
}

static double *rotated(const Decoder *m, double *x, int heads) {
    int d = m->config->head_dim;
    for (int t = 0; t < m->length; t++)
        for (int i = 0; i < d / 2; i++) {
            double angle = reference_rope_angle(m->config, t, i), c = cos(angle), s = sin(angle);
            for (int head = 0; head < heads; head++) {
                double *pair = x + (t * heads + head) * d + i, a = pair[0], b = pair[d / 2];
                pair[0] = a * c - b * s;
                pair[d / 2] = a * s + b * c;
            }
        }
    return x;
}

static double *self_attention(const Decoder *m, const double *x) {
    const Config *c = m->config;
    int d = c->head_dim, q_width = c->heads * d, k_width = c->kv_heads * d, length = m->length;
    double *q =
        rotated(m, projected(m, "self_attn.q_proj", "self_attn.q_norm", x, c->heads), c->heads);
    double *k = rotated(m, projected(m, "self_attn.k_proj", "self_attn.k_norm", x, c->kv_heads),
                        c->kv_heads);
    double *v = projected(m, "self_attn.v_proj", NULL, x, c->kv_heads);
    double *kv = case_alloc((size_t)length * 2 * k_width, sizeof *kv);
    for (int i = 0; i < length * k_width; i++) {
        kv[i / d * 2 * d + i % d] = k[i];
        kv[i / d * 2 * d + i % d + d] = v[i];
    }
    AttentionSolution s = reference_attention(
        (AttentionProblem){length, length, {c->heads, c->kv_heads, d}, q, kv, NULL, m->visible});
    double *out = case_alloc((size_t)length * q_width, sizeof *out);
    for (int i = 0; i < length * q_width; i++) out[i] = s.out[i].value;
    return linear(m, "self_attn.o_proj", out, q_width, c->dim);
}

static double *feed_forward(const Decoder *m, const double *x) {
    int dim = m->config->dim, ffn = m->config->ffn;
    double *gate = linear(m, "mlp.gate_proj", x, dim, ffn);
    double *up = linear(m, "mlp.up_proj", x, dim, ffn);
    for (int i = 0; i < m->length * ffn; i++) up[i] *= gate[i] / (1 + exp(-gate[i]));
    return linear(m, "mlp.down_proj", up, ffn, dim);
}

double *reference_losses(const Config *config, const Params *params, const double *weights,
                         const int *window, int length, int doc_token) {
    Decoder m = {config, params, weights, length, NULL, ""};
    int dim = config->dim, vocab = config->vocab;
    const double *table = tensor(&m, "model.embed_tokens", "weight", vocab, dim);
    double *x = case_alloc((size_t)length * dim, sizeof *x);
    for (int i = 0; i < length * dim; i++) x[i] = table[(size_t)window[i / dim] * dim + i % dim];

    for (int layer = 0; layer < config->layers; layer++) {
        snprintf(m.prefix, sizeof m.prefix, "model.layers.%d.", layer);
        int sliding_window = config->kinds[layer].slides ? config->sliding_window : 0;
        m.visible = reference_mask(window, length, doc_token, sliding_window);
        const double *update = self_attention(&m, normalized(&m, "input_layernorm", x));
        for (int i = 0; i < length * dim; i++) x[i] += update[i];
        update = feed_forward(&m, normalized(&m, "post_attention_layernorm", x));
        for (int i = 0; i < length * dim; i++) x[i] += update[i];
    }
    m.prefix[0] = 0;
    const double *logits = linear(&m, config->tied ? "model.embed_tokens" : "lm_head",
                                  normalized(&m, "model.norm", x), dim, vocab);
    double *losses = case_alloc(length, sizeof *losses);
    for (int t = 0; t < length; t++, logits += vocab) {
        double total = 0;
        for (int i = 0; i < vocab; i++) total += exp(logits[i]);
        losses[t] = log(total) - logits[window[t + 1]];
    }
    return losses;
}
