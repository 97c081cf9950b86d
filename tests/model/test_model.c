// The whole decoder: losses against fp64, gradients against finite differences of that, and any
// split against one rank. Also RoPE's table and the optimizer.
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "model/model.h"
#include "tests/support/reference.h"
#include "tests/support/splits.h"

// The error of one op: a rounding to bf16, or a float sum of about a hundred terms. Two layers make
// 32 ops each way, which add 0.4 of this each, at random, and a sharp softmax doubles the total.
// So a token's loss is usually off by 5 of these, and a gradient by 10 between two runs. The bounds
// leave 60% over that.
#define OP_ERROR (IS_BF16 ? 0x1p-8 : 0x1p-20)
#define GRADIENT_ERROR (16 * OP_ERROR)  // of a whole tensor's norm
#define USUAL_LOSS_ERROR (8 * OP_ERROR) // root mean square over tokens
// One token in thousands is ten times as sensitive as usual, even to rounded weights in fp64.
#define WORST_LOSS_ERROR (64 * OP_ERROR)

typedef struct {
    Config config;
    SplitRequest request;
    int batch;
    Way way;
    bool validate;
    int loss_rows;   // and a third of a tile's; or 0 for as usual
    Params params;   // offsets only
    double *weights; // [total(&params)]
    int *windows;    // [batch][seq_len + 1]
} Step;

typedef struct {
    Totals totals;
    double *losses; // [batch][seq_len]
    double *grads;  // [total(&params)]
} Outcome;

static Config small_config(Heads h) {
    int multiple = width_multiple();
    return (Config){.layers = 2,
                    .dim = round_up(21, multiple),
                    .heads = h.heads,
                    .kv_heads = h.kv_heads,
                    .head_dim = h.head_dim,
                    .ffn = round_up(35, multiple),
                    .vocab = 43,
                    .tied = true,
                    .norm_eps = 1e-3,
                    .rope = {.theta = 100}};
}

static Heads usual_heads(void) { return (Heads){4, 2, head_size(6, 32)}; }

// The tests put the units end to end.
static size_t unit_start(const Params *p, int unit) {
    size_t start = 0;
    for (int i = 0; i < unit; i++) start += p->units[i].count;
    return start;
}
static size_t total(const Params *p) { return unit_start(p, p->unit_count); }
static size_t start_of(const Params *p, const Tensor *t) {
    return unit_start(p, t->unit) + t->offset;
}
static size_t size_of(const Tensor *t) { return (size_t)t->rows * t->cols; }

// Unlike a new model's, these weights make attention sharp, so that every position matters.
static double *random_weights(const Params *params) {
    double *weights = case_alloc(total(params), sizeof *weights);
    for (const Tensor *t = params->tensors; t < params->tensors + params->tensor_count; t++) {
        double deviation = (strstr(t->name, "q_proj") ? 2 : 1) / sqrt(t->cols);
        double *x = random_reals(size_of(t), t->kind == MATRIX ? deviation : 0.2);
        double mean = t->kind == NORM ? 1 : 0;
        for (size_t i = 0; i < size_of(t); i++)
            weights[start_of(params, t) + i] = (float)(mean + x[i]);
    }
    return weights;
}

static void set_weights(Params *p, const double *weights) {
    for (const Tensor *t = p->tensors; t < p->tensors + p->tensor_count; t++) {
        float *values = case_alloc(size_of(t), sizeof *values);
        for (size_t i = 0; i < size_of(t); i++) values[i] = weights[start_of(p, t) + i];
        params_write(p, values, MASTER, t, 0, size_of(t));
    }
}

// Completes a step that has its config and request, and starts its case.
static void step_begin(Step *s, const char *title) {
    const Config *c = &s->config;
    s->config.sliding_window = test_window;
    for (int l = 0; l < c->layers && test_window; l++) s->config.kinds[l].slides = l != 1;
    if (!s->batch) s->batch = s->request.dp;
    case_begin("%s: %s --batch %d%s%s%s%s, %s %s", title,
               request_flags(&s->request, (Heads){c->heads, c->kv_heads, c->head_dim}), s->batch,
               s->way.recompute ? " --recompute" : "", s->way.offload ? " --offload" : "",
               s->way.optimizer_on_host ? ", optimizer on the host" : "",
               s->way.repeats_attention ? ", attention repeated" : "", c->tied ? "tied" : "untied",
               FAMILIES[c->family].type);
    s->params = params_describe(c, (Group){.size = 1});
    // The tensors are addressed as if all were in one unit.
    for (Tensor *t = s->params.tensors; t < s->params.tensors + s->params.tensor_count; t++) {
        t->offset += unit_start(&s->params, t->unit);
        t->unit = VECTORS;
    }
    s->weights = random_weights(&s->params);
    int length = s->request.seq_len;
    // Documents of one token would make all tokens alike. Then no query or key has a gradient, and
    // there is only rounding to compare.
    s->windows = random_tokens(s->batch * (length + 1), c->vocab, length < 3 ? 0 : length / 3 + 1);
}

static void step_end(Step *s) {
    params_free(&s->params);
    case_end();
}

// Every (token, successor) pair has exactly one owner, and padding has no target.
static void check_pairs(const Model *m, const int *windows) {
    int rows = m->split.rows, length = m->split.layout.seq_len;
    const int *tokens = host_copy(m->tokens, rows * sizeof *tokens);
    const int *targets = host_copy(m->targets, rows * sizeof *targets);
    double *pairs = case_alloc(rows, 2 * sizeof *pairs);
    for (int row = 0; row < rows; row++) {
        pairs[2 * row] = tokens[row];
        pairs[2 * row + 1] = targets[row];
        check_that((targets[row] == NO_TARGET) == (split_position(&m->split, row) >= length),
                   "row %d has the target %d", row, targets[row]);
    }
    pairs = gather_sequences(&m->split, pairs, 2);
    for (int i = 0; i < m->split.dp.size * length; i++) {
        const int *want = windows + i + i / length;
        check_that(pairs[2 * i] == want[0] && pairs[2 * i + 1] == want[1],
                   "position %d has the wrong token or target", i % length);
    }
}

// The forward pass alone gives the very losses that training does.
static void check_validation(Model *m, const Step *s, const double *losses) {
    int length = s->request.seq_len, dp = m->split.dp.size;
    for (int first = 0; first < s->batch; first += dp) {
        model_forward(m, s->windows + (first + m->split.dp.index) * (length + 1), false);
        model_loss(m, 1, false);
        check_equal("a loss without gradients",
                    gather_sequences(&m->split, download_floats(m->losses, m->split.rows), 1),
                    losses + first * length, dp * length);
    }
}

// On all ranks together, or `alone` on this one, with the plainest settings and no reduction.
static Outcome run_step(const Step *s, bool alone) {
    int length = s->request.seq_len;
    SplitRequest request = alone ? plain_request(length) : s->request;
    request.doc_token = s->request.doc_token;
    Split split =
        split_make(&request, s->config.kv_heads, alone ? 1 : world.size, alone ? 0 : world.rank);
    Model m = model_describe(&s->config, split, alone ? (Way){0} : s->way);
    Memory memory = {.allocate = true}, pinned = {.allocate = true, .pinned = true};
    model_reserve_state(&m, &memory, &pinned);
    model_reserve_work(&m, &memory, &pinned);
    if (s->loss_rows && !alone) {
        m.loss_rows = MIN(m.loss_rows, s->loss_rows);
        m.tile_rows = MIN(m.tile_rows, 3 * s->loss_rows);
    }
    set_weights(&m.params, s->weights);

    Outcome o = {.losses = case_alloc((size_t)s->batch * length, sizeof(double))};
    gradients_clear(&m.grads, s->batch);
    for (int first = 0; first < s->batch; first += request.dp) {
        const int *windows = s->windows + first * (length + 1);
        m.grads.last = !alone && first + request.dp >= s->batch;
        model_forward(&m, windows + m.split.dp.index * (length + 1), true);
        check_pairs(&m, windows);
        model_loss(&m, 1, false);
        memcpy(o.losses + first * length,
               gather_sequences(&m.split, download_floats(m.losses, m.split.rows), 1),
               sizeof(double) * request.dp * length);
        model_loss(&m, 1.0 / s->batch / length, true);
        model_backward(&m);
    }
    if (!alone) o.totals = gradients_reduce(&m.grads);
    o.grads = case_alloc(total(&m.params), sizeof *o.grads);
    for (int i = 0; i < m.params.unit_count; i++) {
        const Unit *u = &m.params.units[i];
        if (u->own.grad)
            memcpy(o.grads + unit_start(&m.params, i), download_floats(u->own.grad, u->count),
                   u->count * sizeof *o.grads);
    }
    if (s->validate && !alone) check_validation(&m, s, o.losses);
    memory_release(&memory);
    memory_release(&pinned);
    params_free(&m.params);
    return o;
}

static double mean_of(const double *x, int count) {
    double sum = 0;
    for (int i = 0; i < count; i++) sum += x[i];
    return sum / count;
}

// |a - b|, where NULL stands for zeros.
static double distance(const double *a, const double *b, size_t count) {
    double squares = 0;
    for (size_t i = 0; i < count; i++) squares += pow(a[i] - (b ? b[i] : 0), 2);
    return sqrt(squares);
}

static double *exact_losses(const Step *s, const double *weights) {
    int length = s->request.seq_len;
    double *losses = case_alloc((size_t)s->batch * length, sizeof *losses);
    for (int b = 0; b < s->batch; b++)
        memcpy(losses + b * length,
               reference_losses(&s->config, &s->params, weights, s->windows + b * (length + 1),
                                length, s->request.doc_token),
               length * sizeof *losses);
    return losses;
}

// A tensor whose gradient all but cancels still has the errors of its terms, hence the floor.
static double gradient_error(const Step *s, const double *grads, const Tensor *t) {
    return GRADIENT_ERROR * (distance(grads + t->offset, NULL, size_of(t)) +
                             0.01 * distance(grads, NULL, total(&s->params)));
}

static void check_gradients(const Step *s, const double *got, const double *want) {
    double *unclaimed =
        memcpy(case_alloc(total(&s->params), sizeof *got), got, total(&s->params) * sizeof *got);
    for (int i = 0; i < s->params.tensor_count; i++) {
        const Tensor *t = &s->params.tensors[i];
        check_near(t->name, distance(got + t->offset, want + t->offset, size_of(t)), 0,
                   gradient_error(s, want, t));
        memset(unclaimed + t->offset, 0, size_of(t) * sizeof *got);
    }
    check_near("the padding's gradient", distance(unclaimed, NULL, total(&s->params)), 0, 0);
}

static void check_totals(const Step *s, const Outcome *o) {
    double loss = mean_of(o->losses, s->batch * s->request.seq_len);
    double norm = distance(o->grads, NULL, total(&s->params));
    check_near("the total loss", o->totals.loss, loss, 16 * FLOAT_ROUNDING * loss);
    check_near("the gradient's norm", o->totals.grad_norm, norm, 2 * FLOAT_ROUNDING * norm);
    double *first_ranks = case_alloc(total(&s->params), sizeof *first_ranks);
    memcpy(first_ranks, o->grads, total(&s->params) * sizeof *first_ranks);
    ranks_broadcast(first_ranks, total(&s->params) * sizeof *first_ranks);
    check_equal("this rank's copy of the gradient", o->grads, first_ranks, total(&s->params));
}

static void check_losses(const char *name, const Step *s, const double *got, const double *want) {
    int count = s->batch * s->request.seq_len;
    for (int i = 0; i < count; i++) check_near(name, got[i], want[i], WORST_LOSS_ERROR);
    check_near("the distance over all tokens' losses", distance(got, want, count), 0,
               hypot(USUAL_LOSS_ERROR * sqrt(count), WORST_LOSS_ERROR));
}

static void split_case(Step s) {
    step_begin(&s, "against fp64 and one rank");
    Outcome got = run_step(&s, false);
    check_totals(&s, &got);
    if (world.rank == 0)
        check_losses("a token's loss, beside fp64,", &s, got.losses, exact_losses(&s, s.weights));
    if (world.rank == world.size - 1) {
        Outcome alone = run_step(&s, true);
        check_losses("a token's loss, beside one rank,", &s, got.losses, alone.losses);
        check_gradients(&s, got.grads, alone.grads);
    }
    step_end(&s);
}

// ---- Finite differences ----

// The fp64 model's slope as one tensor moves along `direction`.
static double exact_slope(const Step *s, const Tensor *t, const double *direction) {
    double step = 1e-5 / distance(direction, NULL, size_of(t)), loss[2];
    double *moved = case_alloc(total(&s->params), sizeof *moved);
    for (int side = 0; side < 2; side++) {
        memcpy(moved, s->weights, total(&s->params) * sizeof *moved);
        for (size_t i = 0; i < size_of(t); i++)
            moved[t->offset + i] += (side ? step : -step) * direction[i];
        loss[side] = mean_of(exact_losses(s, moved), s->batch * s->request.seq_len);
    }
    return (loss[1] - loss[0]) / (2 * step);
}

// Along the gradient itself, a slope checks its size. Along standard normal numbers, a slope is off
// by a normal number whose deviation is the norm of all that is wrong or missing.
static void differences_case(Step s) {
    step_begin(&s, "finite differences");
    Outcome got = run_step(&s, false);
    for (int i = 0; i < s.params.tensor_count; i++) {
        const Tensor *t = &s.params.tensors[i];
        const double *grad = got.grads + t->offset, *noise = random_floats(size_of(t), 1);
        if (i % world.size != world.rank) continue;
        double norm = distance(grad, NULL, size_of(t)), along_noise = 0;
        for (size_t j = 0; j < size_of(t); j++) along_noise += grad[j] * noise[j];
        double error = gradient_error(&s, got.grads, t);
        check_near(t->name, norm, exact_slope(&s, t, grad) / norm, error);
        check_near(t->name, along_noise, exact_slope(&s, t, noise), 2 * error);
    }
    step_end(&s);
}

static void test_differences(void) {
    Step s = {.config = small_config(usual_heads()), .request = plain_request(19)};
    differences_case(s);
    s.config.tied = false;
    s.request.doc_token = DOC_TOKEN;
    s.request.bitwise = (Bitwise){2 * world.size, 1};
    s.batch = 2;
    s.way.recompute = true;
    differences_case(s);
}

static void test_families(void) {
    for (FamilyName family = MISTRAL; family <= QWEN3; family++) {
        Step s = {.config = small_config(usual_heads()), .request = plain_request(37)};
        s.config.layers = 1;
        s.config.family = family;
        test_window = family == MISTRAL ? 5 : 0;
        differences_case(s);
    }
}

// ---- Splits ----

static void test_layouts(void) {
    const int lengths[] = {16 * world.size, 7, MAX(1, world.size - 1), test_small ? 45 : 698};
    for (LayoutKind layout = LAYOUT_ZIGZAG; layout <= LAYOUT_STRIPED; layout++)
        for (int i = 0; i < COUNT(lengths); i++) {
            if (test_small && i % 3 != (int)layout) continue;
            Step s = {.config = small_config(usual_heads()), .request = plain_request(lengths[i])};
            s.request.layout = layout;
            s.config.tied = i % 2;
            s.loss_rows = i == 3 ? 8 : 0;
            split_case(s);
        }
}

// Every grid of data-parallel groups, ring and Ulysses, on one batch.
static void test_grids(void) {
    for (int dp = 1; dp <= world.size; dp++)
        for (int u = 1; u * dp <= world.size; u++) {
            if (world.size % (u * dp)) continue;
            Step s = {.config = small_config((Heads){2 * u, u, head_size(4, 32)}),
                      .request = plain_request(26),
                      .batch = test_small ? dp : world.size};
            s.request.dp = dp;
            s.request.method = u * dp == world.size ? ATTENTION_ULYSSES : ATTENTION_HYBRID;
            split_case(s);
        }
}

static void test_random(void) {
    for (int i = 0; i < (test_small ? 3 : 30); i++) {
        Heads h;
        Step s = {.request = random_request(&h, world.size, test_small ? 40 : 120)};
        s.config = small_config(h);
        s.config.layers = random_int(1, test_small ? 2 : 3);
        s.config.dim = round_up(random_int(16, 50), width_multiple());
        s.config.ffn = round_up(random_int(8, 70), width_multiple());
        s.config.vocab = random_int(DOC_TOKEN + 2, 150);
        s.config.tied = random_int(0, 1);
        s.config.family = random_int(LLAMA, QWEN3);
        s.batch = s.request.dp * random_int(1, 2);
        int frugal = random_int(0, 2);
        s.way = (Way){frugal > 0, frugal > 1, frugal > 1 && i % 3,
                      .repeats_attention = frugal > 0 && i % 2};
        s.validate = true;
        s.loss_rows = 8 * random_int(0, 2);
        split_case(s);
    }
}

static void test_zero_head(void) {
    Step s = {.config = small_config(usual_heads()), .request = plain_request(world.size + 5)};
    s.config.tied = false;
    step_begin(&s, "zero output weights give ln(vocab)");
    memset(s.weights + unit_start(&s.params, s.params.head), 0,
           sizeof(double) * s.config.vocab * s.config.dim);
    check_near("the loss", run_step(&s, false).totals.loss, log(s.config.vocab),
               16 * FLOAT_ROUNDING * log(s.config.vocab));
    step_end(&s);
}

// The edited document straddles the middle, which is an edge between shards on an even rank count.
static void test_isolation(void) {
    for (LayoutKind layout = LAYOUT_ZIGZAG; layout <= LAYOUT_STRIPED; layout++) {
        enum { LENGTH = 48, START = 17, END = 29 };
        Step s = {.config = small_config(usual_heads()), .request = plain_request(LENGTH)};
        s.request.layout = layout;
        s.request.doc_token = DOC_TOKEN;
        step_begin(&s, "editing one document changes no other");
        s.windows = random_tokens(LENGTH + 1, s.config.vocab, 0);
        s.windows[START] = DOC_TOKEN;
        s.windows[END] = DOC_TOKEN;
        s.windows[START + 1] = 0;
        const double *before = run_step(&s, false).losses;
        s.windows[START + 1] = 1;
        const double *after = run_step(&s, false).losses;
        check_equal("losses before it", after, before, START);
        check_equal("losses after it", after + END, before + END, LENGTH - END);
        check_that(distance(after + START + 2, before + START + 2, END - START - 2) > 0,
                   "the edit does not reach the rest of its own document");
        step_end(&s);
    }
}

// Copies of one document, whose rows times the vocabulary pass 2^31. RoPE sees only distances, so
// each copy has the losses of one alone, and their mean has its gradient.
static void test_huge(void) {
    enum { DOCUMENT = 32, LENGTH = 532 * DOCUMENT };
    Step one = {.config = small_config(usual_heads()), .request = plain_request(DOCUMENT)};
    one.config.vocab = 128256;
    one.request.doc_token = DOC_TOKEN;
    step_begin(&one, "532 copies, with a vocabulary of 128,256, of");
    one.windows[0] = DOC_TOKEN;
    one.windows[DOCUMENT] = DOC_TOKEN;
    Step all = one;
    all.request.seq_len = LENGTH;
    all.windows = case_alloc(LENGTH + 1, sizeof *all.windows);
    for (int i = 0; i <= LENGTH; i++) all.windows[i] = one.windows[i % DOCUMENT];
    Outcome got = run_step(&all, false);
    check_totals(&all, &got);
    const double *want = exact_losses(&one, one.weights);
    for (int at = 0; at < LENGTH; at += DOCUMENT)
        check_losses("a token's loss", &one, got.losses + at, want);
    check_gradients(&one, got.grads, run_step(&one, true).grads);
    step_end(&one);
}

// ---- RoPE ----

// The table of a rank that holds `position`, among 4,096 that share 1M tokens.
static void far_rotation_case(Rope rope, int position) {
    enum { RANKS = 4096 };
    case_begin("rotation around position %d: theta %g, scaling %d", position, rope.theta,
               rope.scaling);
    SplitRequest request = plain_request(1 << 20);
    request.layout = LAYOUT_STRIPED;
    Config config = small_config((Heads){1, 1, 64});
    config.rope = rope;
    Model m = model_describe(&config, split_make(&request, 1, RANKS, position % RANKS),
                             (Way){.forward_only = true});
    Memory memory = {.allocate = true};
    model_reserve_work(&m, &memory, &(Memory){0});
    check_near("the position", split_position(&m.split, position / RANKS), position, 0);
    const double *table =
        download_floats(rows_at(&m, 0, 0, m.split.rows).rotation, (size_t)m.split.rows * 64);
    for (int row = 0; row < m.split.rows; row++)
        for (int i = 0; i < 32; i++) {
            double angle = reference_rope_angle(&m.config, split_position(&m.split, row), i);
            check_near("a cosine", table[row * 64 + i], cos(angle), FLOAT_ROUNDING);
            check_near("a sine", table[row * 64 + 32 + i], sin(angle), FLOAT_ROUNDING);
        }
    memory_release(&memory);
    params_free(&m.params);
    case_end();
}

static void test_rope(void) {
    const Rope ropes[] = {{.theta = 10000},
                          {.theta = 10000, .scaling = ROPE_LINEAR, .factor = 4},
                          rope_scaled(500000, ROPE_LLAMA3, 32, 8192)};
    for (int i = 0; i < COUNT(ropes); i++) {
        far_rotation_case(ropes[i], 257);
        far_rotation_case(ropes[i], 1048575);
        Step s = {.config = small_config((Heads){2, 1, 32}), .request = plain_request(40)};
        s.config.rope = ropes[i];
        s.config.rope.original_context = 32; // so that 40 tokens feel the scaling
        split_case(s);
    }
}

// ---- The optimizer ----

static double exact_rate(const Schedule *s, int step) {
    if (step <= s->warmup) return s->lr * step / s->warmup;
    double progress = (double)(step - s->warmup) / (s->steps - s->warmup);
    return s->min_lr + (s->lr - s->min_lr) * pow(cos(M_PI / 2 * progress), 2);
}

// PyTorch's AdamW after its clip_grad_norm_, on gradients whose norm starts at 4 and halves.
static void optimizer_case(FamilyName family, Schedule schedule) {
    case_begin("optimizer: %d steps, warmup %d, decay %g, clip %g", schedule.steps, schedule.warmup,
               schedule.weight_decay, schedule.grad_clip);
    Config config = small_config(usual_heads());
    config.tied = false;
    config.family = family;
    Params p = params_describe(&config, (Group){.size = 1});
    Memory memory = {.allocate = true};
    params_reserve(&p, &memory, &memory, &memory, false);
    double *w = random_weights(&p), *keeps_size = case_alloc(total(&p), sizeof *keeps_size);
    double *m = case_alloc(total(&p), sizeof *m), *v = case_alloc(total(&p), sizeof *v);
    set_weights(&p, w);
    for (const Tensor *t = p.tensors; t < p.tensors + p.tensor_count; t++)
        for (size_t i = 0; i < size_of(t); i++)
            keeps_size[start_of(&p, t) + i] = strstr(t->name, "norm") || strstr(t->name, "bias");

    for (int step = 1; step <= schedule.steps; step++) {
        double *g = random_weights(&p), lr = exact_rate(&schedule, step), norm = ldexp(8, -step);
        double to_norm = norm / distance(g, NULL, total(&p));
        for (size_t i = 0; i < total(&p); i++) g[i] = (float)(g[i] * to_norm);
        check_near("the rate", schedule_lr(&schedule, step), lr, 1e-14 * lr);
        for (int i = 0; i < p.unit_count; i++)
            if (p.units[i].count)
                p.units[i].own.grad = upload_floats(g + unit_start(&p, i), p.units[i].count);
        optimizer_step(&p, norm, &schedule, step);
        double clip = schedule.grad_clip ? fmin(1, schedule.grad_clip / (norm + 1e-6)) : 1;
        for (size_t i = 0; i < total(&p); i++) {
            double b1 = schedule.betas[0], b2 = schedule.betas[1];
            m[i] = b1 * m[i] + (1 - b1) * clip * g[i];
            v[i] = b2 * v[i] + (1 - b2) * pow(clip * g[i], 2);
            if (!keeps_size[i]) w[i] *= 1 - lr * schedule.weight_decay;
            w[i] -= lr * m[i] / (1 - pow(b1, step)) / (sqrt(v[i] / (1 - pow(b2, step))) + 1e-8);
        }
    }
    for (const Unit *u = p.units; u < p.units + p.unit_count; u++) {
        if (!u->count) continue;
        const double *got = download_floats(u->own.state[MASTER], u->count);
        const double *working = download_reals(u->own.working, u->count);
        const double *want = w + unit_start(&p, u - p.units);
        for (size_t i = 0; i < u->count; i++) {
            check_near("a weight", got[i], want[i], // a few roundings at each step
                       4 * schedule.steps * FLOAT_ROUNDING * (fabs(want[i]) + 4 * schedule.lr));
            check_near("its working copy", working[i], round_to_real(got[i]), 0);
        }
    }
    memory_release(&memory);
    params_free(&p);
    case_end();
}

static void test_optimizer(void) {
    optimizer_case(QWEN2, (Schedule){6, 2, 0.01, 0.002, 0.1, 1, {0.9, 0.95}, COSINE});
    optimizer_case(QWEN3, (Schedule){4, 0, 0.01, 0.001, 0.5, 0, {0.8, 0.999}, COSINE});
    optimizer_case(LLAMA, (Schedule){3, 3, 0.01, 0.001, 0, 0.1, {0, 0.5}, COSINE});
}

int main(int argc, char **argv) {
    const TestGroup groups[] = {
        {"differences", test_differences, false}, {"families", test_families, false},
        {"layouts", test_layouts, false},         {"grids", test_grids, false},
        {"random", test_random, false},           {"zero", test_zero_head, false},
        {"isolation", test_isolation, false},     {"rope", test_rope, false},
        {"optimizer", test_optimizer, false},     {"huge", test_huge, true},
    };
    test_main(argc, argv, groups, COUNT(groups));
}
