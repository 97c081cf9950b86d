// What the flags mean together: partners, defaults that follow other flags, and the model's sizes.
#include "run/setup/options.h"

#include "run/checkpoint/checkpoint.h"

static const struct {
    Config config; // a vocabulary of 0 follows the data
    double lr;
} PRESETS[] = {
    // layers, dim, heads, kv_heads, head_dim, ffn, vocab
    {{.sizes = {4, 128, 4, 4, 0, 384, 0}, .tied = true, .norm_eps = 1e-5, .rope.theta = 1e4}, 3e-3},
    {{.sizes = {30, 576, 9, 3, 0, 1536, 49152}, .tied = true, .norm_eps = 1e-5, .rope.theta = 1e5},
     1e-3},
    {{.sizes = {16, 2048, 32, 8, 0, 8192, 128256},
      .tied = true,
      .norm_eps = 1e-5,
      .rope.theta = 5e5},
     3e-4},
    {{.sizes = {32, 4096, 32, 8, 0, 14336, 128256}, .norm_eps = 1e-5, .rope.theta = 5e5}, 3e-4},
};

static void need(const Options *o, const char *flag, bool has_partner, const char *partner) {
    if (flag_given(o, flag) && !has_partner) refuse("--%s needs %s", flag, partner);
}

static void check_partners(const Options *o) {
    need(o, "resume", o->out, "--out DIR, the run's folder");
    need(o, "save-every", o->out, "--out DIR, to save in");
    need(o, "val-every", o->val_data.count, "--val-data PATH");
    need(o, "mix", o->data.count, "--data PATH, once for each share");
    need(o, "epochs", o->data.count, "--data PATH");
    if (o->epochs && flag_given(o, "steps")) refuse("give either --epochs or --steps, not both");
    need(o, "json", o->plan, "--plan N");
    need(o, "ulysses-degree", o->split.method == ATTENTION_HYBRID, "--attention hybrid");
    need(o, "chunk", o->split.layout == LAYOUT_ZIGZAG, "--layout zigzag");
    need(o, "init", flag_given(o, "lr") || o->plan || !o->schedule.steps,
         "--lr: no default suits every trained model, and 1e-5 to 1e-4 is usual");
    need(o, "gpu", o->plan, "--plan N");
    need(o, "prompt", o->sample, "--sample N");
    if (!o->plan && !o->schedule.steps && !o->val_data.count && !o->sample)
        refuse("--steps 0 needs --val-data PATH to evaluate, or --sample N");
    if (!o->plan && o->schedule.steps && !o->data.count)
        refuse("%sgive --data PATH, such as a text file; see --help",
               text_if(o->resume && !o->resumed, "--resume found no run in %s, so ", o->out));
}

const Card *options_card(const Options *o) {
    Text names = {""};
    for (const Card *card = CARDS; o->gpu && card->name; card++) {
        if (!strcasecmp(card->name, o->gpu)) return card;
        if (card->name[0]) names = text_of("%s %s", names.text, card->name);
    }
    if (o->gpu) refuse("--gpu takes one of%s, not '%s'", names.text, o->gpu);
    return NULL;
}

double default_min_lr(int steps, double lr) { return steps > 1 ? lr / 10 : lr; }
int default_warmup(int steps) { return MIN(steps / 10, 100); }

// Slices are there for Ulysses, so with several to a shard, the default uses it as far as it can.
Method options_method(const Options *o) {
    if (flag_given(o, "attention")) return o->split.method;
    return o->split.bitwise.slices > 1 ? ATTENTION_HYBRID : ATTENTION_RING;
}

void options_settle(Options *o) {
    o->split.method = options_method(o);
    check_partners(o);
    if (o->split.fsdp == MAX_RANKS) o->split.fsdp = o->plan ?: world.size; // --fsdp all
    if (options_card(o)) backend = (Backend){"cuda", true, true};

    if (!backend.is_gpu) o->kernels = KERNELS_PORTABLE; // the CPU has only one set
    if (backend.is_gpu && flag_given(o, "precision") && !o->in_bf16)
        refuse("--precision fp32 is for the CPU; a GPU has only --precision bf16");
    backend.in_bf16 = o->in_bf16 |= backend.is_gpu;
    Schedule *s = &o->schedule;
    if (!flag_given(o, "lr")) s->lr = PRESETS[o->preset].lr;
    if (o->init && !flag_given(o, "model")) o->preset = -1;
    bool sound = numbers_parse(s->betas, 2, o->betas);
    for (int i = 0; i < 2; i++) sound &= s->betas[i] >= 0 && (float)s->betas[i] < 1;
    if (!sound)
        refuse("--betas takes two numbers from 0 to below 1, as in 0.9,0.95; not '%s'", o->betas);
    if (o->batch % o->split.dp && !o->plan && s->steps)
        refuse("--dp %d does not divide --batch %d; use --batch %d", o->split.dp, o->batch,
               (int)round_up(o->batch, o->split.dp));
}

void options_settle_schedule(Options *o, int64_t windows) {
    Schedule *s = &o->schedule;
    double steps = ceil(o->epochs * windows / o->batch * (1 - 1e-15)); // 1.1 * 10 is not above 11
    if (steps > MAX_STEPS)
        refuse("--epochs %g makes over %d steps; give fewer", o->epochs, MAX_STEPS);
    if (o->epochs) s->steps = steps;
    if (!flag_given(o, "min-lr")) s->min_lr = default_min_lr(s->steps, s->lr);
    if (!flag_given(o, "warmup")) s->warmup = default_warmup(s->steps);
    if (s->min_lr > s->lr) refuse("--min-lr %g is above --lr %g; lower it", s->min_lr, s->lr);
}

// A new model has no original context, so it is taken to be extended to just --seq-len.
static Rope parse_scaling(const Options *o, const char *text, Rope old) {
    if (!strcasecmp(text, "none"))
        return rope_scaled(old.theta, ROPE_PLAIN, 1, old.original_context);
    size_t length = strcspn(text, ":");
    char *end;
    double factor = strtod(text + length + !!text[length], &end);
    for (RopeScaling kind = ROPE_LINEAR; kind < ROPE_COUNT && !*end && factor >= 1 && factor <= 1e6;
         kind++)
        if (!strncasecmp(text, ROPE_NAMES[kind], length) && !ROPE_NAMES[kind][length])
            return rope_scaled(old.theta, kind, factor,
                               old.original_context ?: ceil(o->split.seq_len / factor));
    refuse("--rope-scaling takes none, or linear, yarn or llama3 with a factor from 1 to 1e6, as "
           "in yarn:4; not '%s'",
           text);
}

// The factor counts from the original context, and not from what an earlier scaling reached.
static void check_reach(const Options *o, const Rope *r) {
    bool stretches = r->scaling == ROPE_YARN || r->scaling == ROPE_LINEAR;
    if (stretches && r->factor * r->original_context + 0.5 < o->split.seq_len &&
        !flag_given(o, "rope-theta"))
        refuse("--rope-scaling %s reaches only %.0f tokens from the model's original %d; for "
               "--seq-len %d use %s:%d, or give --rope-theta too",
               o->rope_scaling, r->factor * r->original_context, r->original_context,
               o->split.seq_len, ROPE_NAMES[r->scaling],
               (int)ceil_div(o->split.seq_len, r->original_context));
}

// A run whose scaling is not its model's own got it from --rope-scaling.
static Rope resumed_scaling(const Options *o, Rope own) {
    json_t *saved = json_object_get(o->resumed, "rope_scaling");
    if (!strcmp(show(saved).text, show(rope_scaling_json(&own)).text)) return own;
    const char *kind = json_string_value(json_object_get(saved, "rope_type"));
    double factor = json_number_value(json_object_get(saved, "factor"));
    return parse_scaling(o, kind ? text_of("%s:%.17g", kind, factor).text : "none", own);
}

void options_settle_model(Options *o, const Config *loaded, int data_vocab) {
    const Config *preset = loaded && o->preset < 0 ? loaded : &PRESETS[o->preset].config,
                 *base = loaded ?: preset;
    Config *c = &o->config;
    if (!loaded && !c->kv_heads && c->heads) c->kv_heads = gcd(preset->kv_heads, c->heads);
    for (int i = 0; i < SIZE_COUNT; i++) {
        c->sizes[i] = c->sizes[i] ?: preset->sizes[i] ?: base->sizes[i];
        if (loaded && c->sizes[i] != loaded->sizes[i])
            refuse("%s %d%s contradicts the model in %s, which has %d; leave the flag out",
                   SIZES[i].flag, c->sizes[i], o->preset < 0 ? "" : " (or its value in --model)",
                   o->init, loaded->sizes[i]);
    }
    if (!c->vocab) c->vocab = MAX(data_vocab, o->split.doc_token + 1);
    if (!c->head_dim && c->dim % c->heads)
        refuse("--heads %d does not divide --dim %d; change one, or give --head-dim", c->heads,
               c->dim);
    if (!c->head_dim) c->head_dim = c->dim / c->heads;

    double theta = c->rope.theta ?: base->rope.theta;
    c->rope = base->rope;
    c->rope.theta = theta;
    if (o->rope_scaling) c->rope = parse_scaling(o, o->rope_scaling, c->rope);
    if (o->rope_scaling && o->schedule.steps && !o->resumed) check_reach(o, &c->rope);
    if (o->resumed && !o->rope_scaling) c->rope = resumed_scaling(o, c->rope);
    c->family = base->family;
    c->sliding_window = o->split.sliding_window = base->sliding_window;
    // Under a short sliding window, contiguous shards let the ring stop early, and are balanced to
    // within 7%.
    if (c->sliding_window && c->sliding_window <= o->split.seq_len / 8 &&
        !flag_given(o, "layout") && !flag_given(o, "chunk"))
        o->split.layout = LAYOUT_CONTIGUOUS;
    c->tied = base->tied;
    c->norm_eps = base->norm_eps;
    config_check(c);
    if (o->split.doc_token >= c->vocab)
        refuse("--doc-token %d is past the model's vocabulary of %d; use the id that "
               "%s printed",
               o->split.doc_token, c->vocab, prepare_command());
}
