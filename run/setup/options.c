// What the flags mean together: partners, defaults that follow other flags, and the model's sizes.
#include "backend/host/watchdog.h"
#include "run/setup/setup.h"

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
    {{.sizes = {80, 8192, 64, 8, 0, 28672, 128256}, .norm_eps = 1e-5, .rope.theta = 5e5}, 1.5e-4},
};

static double saved_number(const Options *o, const char *key) {
    return json_number_value(json_object_get(o->resumed, key));
}

// ---- What the flags alone decide ----

static void need(const Options *o, const char *flag, bool has_partner, const char *partner) {
    if (flag_given(o, flag) && !has_partner) refuse("--%s needs %s", flag, partner);
}

static void check_partners(const Options *o) {
    const SplitRequest *split = &o->work.split;
    bool plans = o->plan.ranks, trains = o->work.schedule.steps;
    bool has_data = o->data.train.count, has_val = o->data.val.count;
    need(o, "resume", o->out.path, "--out DIR, the run's folder");
    need(o, "save-every", o->out.path, "--out DIR, to save in");
    need(o, "val-every", flag_given(o, "val-data"), "--val-data PATH");
    need(o, "mix", has_data, "--data PATH, once for each share");
    need(o, "epochs", has_data, "--data PATH");
    if (o->epochs && flag_given(o, "steps")) refuse("give either --epochs or --steps, not both");
    need(o, "json", plans, "--plan N");
    need(o, "ulysses-degree", split->method == ATTENTION_HYBRID, "--attention hybrid");
    need(o, "chunk", split->layout == LAYOUT_ZIGZAG, "--layout zigzag");
    need(o, "init", flag_given(o, "lr") || plans || !trains,
         "--lr: no default suits every trained model, and 1e-5 to 1e-4 is usual, or ten times that "
         "for adapters");
    need(o, "lora", o->init || plans, "--init DIR, the model to freeze");
    need(o, "base", o->init, "--init DIR of an adapter");
    need(o, "gpu", plans, "--plan N");
    need(o, "prompt", o->sample.length, "--sample N");
    if (!plans && !trains && !has_val && !o->sample.length)
        refuse("--steps 0 needs --val-data PATH to evaluate, or --sample N");
    if (!plans && trains && !has_data)
        refuse(
            "%sgive --data PATH, such as a text file; see --help",
            text_if(o->out.resume && !o->resumed, "--resume found no run in %s, so ", o->out.path));
}

static const Card *card_named(const char *name) {
    Text names = {""};
    for (const Card *card = CARDS; card->name; card++) {
        if (!strcasecmp(card->name, name)) return card;
        if (card->name[0]) names = text_of("%s %s", names.text, card->name);
    }
    refuse("--gpu takes one of%s, not '%s'; for another card, name the most similar one, and give "
           "--memory with 95%% of its GiB less 2",
           names.text, name);
}

// Slices are there for Ulysses, so with several to a shard, the default uses it as far as it can.
Method options_method(const Options *o) {
    if (flag_given(o, "attention")) return o->work.split.method;
    return o->work.split.bitwise.slices > 1 ? ATTENTION_HYBRID : ATTENTION_RING;
}

// A plan for a GPU counts as that back end does, on any build.
static void choose_backend(Options *o) {
    if (o->plan.gpu) {
        o->plan.card = card_named(o->plan.gpu);
        backend = (Backend){"cuda", true, true};
    }
    if (!backend.is_gpu) o->work.kernels = KERNELS_PORTABLE; // the CPU has only one set
    if (backend.is_gpu && flag_given(o, "precision") && !o->in_bf16)
        refuse("--precision fp32 is for the CPU; a GPU has only --precision bf16");
    if (backend.is_gpu) o->in_bf16 = true;
    backend.in_bf16 = o->in_bf16;
}

static void parse_betas(double betas[2], const char *text) {
    bool sound = numbers_parse(betas, 2, text);
    for (int i = 0; i < 2; i++) sound &= betas[i] >= 0 && (float)betas[i] < 1;
    if (!sound)
        refuse("--betas takes two numbers from 0 to below 1, as in 0.9,0.95; not '%s'", text);
}

Options options_asked(const Resumed *resumed) {
    Options o = flags_read(resumed->flags);
    Workload *w = &o.work;
    o.resumed = resumed->settings;
    o.resumed_step = resumed->step;
    world.quiet = o.plan.json;
    watchdog_set(o.timeout, NULL);
    w->split.method = options_method(&o);
    check_partners(&o);
    choose_backend(&o);
    w->ranks = o.plan.ranks ?: world.size;
    if (!flag_given(&o, "lr")) w->schedule.lr = PRESETS[o.preset].lr;
    if (o.init && !flag_given(&o, "model")) o.preset = -1;
    parse_betas(w->schedule.betas, o.betas);
    if (w->batch % w->split.dp && !o.plan.ranks && w->schedule.steps)
        refuse("--dp %d does not divide --batch %d; use --batch %d", w->split.dp, w->batch,
               (int)round_up(w->batch, w->split.dp));
    o.plan.whole_run = o.epochs || (flag_given(&o, "steps") && w->schedule.steps);
    return o;
}

// ---- RoPE ----

// A new model has no original context, so it is taken to be extended to just --seq-len.
static Rope parse_scaling(const Options *o, const char *text, Rope old) {
    if (!strcasecmp(text, "none"))
        return rope_scaled(old.theta, ROPE_PLAIN, 1, old.original_context);
    size_t length = strcspn(text, ":");
    char *end;
    double factor = strtod(text[length] ? text + length + 1 : "", &end);
    for (RopeScaling kind = ROPE_LINEAR; kind < ROPE_COUNT && !*end && factor >= 1 && factor <= 1e6;
         kind++)
        if (!strncasecmp(text, ROPE_NAMES[kind], length) && !ROPE_NAMES[kind][length])
            return rope_scaled(old.theta, kind, factor,
                               old.original_context ?: ceil(o->work.split.seq_len / factor));
    refuse("--rope-scaling takes none, or linear, yarn or llama3 with a factor from 1 to 1e6, as "
           "in yarn:4; not '%s'",
           text);
}

// The factor counts from the original context, and not from what an earlier scaling reached.
static void check_reach(const Options *o, const Rope *r) {
    bool stretches = r->scaling == ROPE_YARN || r->scaling == ROPE_LINEAR;
    if (stretches && r->factor * r->original_context + 0.5 < o->work.split.seq_len &&
        !flag_given(o, "rope-theta"))
        refuse("--rope-scaling %s reaches only %.0f tokens from the model's original %d; for "
               "--seq-len %d use %s:%d, or give --rope-theta too",
               o->rope_scaling, r->factor * r->original_context, r->original_context,
               o->work.split.seq_len, ROPE_NAMES[r->scaling],
               (int)ceil_div(o->work.split.seq_len, r->original_context));
}

// A run whose scaling is not its model's own got it from --rope-scaling.
static Rope resumed_scaling(const Options *o, Rope own) {
    json_t *saved = json_object_get(o->resumed, "rope_scaling");
    if (!strcmp(show(saved).text, show(rope_scaling_json(&own)).text)) return own;
    const char *kind = json_string_value(json_object_get(saved, "rope_type"));
    double factor = json_number_value(json_object_get(saved, "factor"));
    return parse_scaling(o, kind ? text_of("%s:%.17g", kind, factor).text : "none", own);
}

// Past the model's context, RoPE must reach further than the model's own does.
static void check_extension(const Options *o, const Rope *r, const Pretrained *model) {
    const Rope *own = &model->config.rope;
    int seq_len = o->work.split.seq_len;
    if (seq_len <= model->context) return;
    if (r->scaling == ROPE_LLAMA3 && r->factor < own->factor)
        refuse("--rope-scaling %s replaces the model's factor of %g, and so shrinks its context of "
               "%d; for --seq-len %d use llama3:%.0f",
               o->rope_scaling, own->factor, model->context, seq_len,
               ceil(own->factor * seq_len / model->context));
    if (r->theta <= own->theta && r->factor <= own->factor)
        say("notice: --seq-len %d is past the model's context of %d, and RoPE reaches no further "
            "than it did; to extend it, give --rope-scaling or a larger --rope-theta",
            seq_len, model->context);
}

// `model` is that of --init, or NULL.
static Rope settle_rope(const Options *o, Rope own, const Pretrained *model) {
    if (o->work.config.rope.theta) own.theta = o->work.config.rope.theta;
    // The maths of llama3 and yarn depend on the original context, so a run keeps the one it had.
    const json_t *saved = json_object_get(o->resumed, "rope_scaling");
    int original = json_integer_value(json_object_get(saved, "original_max_position_embeddings"));
    if (model && original && o->resumed_step) own.original_context = original;

    Rope rope = own;
    if (o->rope_scaling)
        rope = parse_scaling(o, o->rope_scaling, own);
    else if (o->resumed)
        rope = resumed_scaling(o, own);
    if (!o->work.schedule.steps || o->resumed) return rope;
    if (o->rope_scaling) check_reach(o, &rope);
    if (model) check_extension(o, &rope, model);
    return rope;
}

// ---- What the model and the data decide ----

// Windows must not cut the runs of any packed file.
static int length_multiple(const Sources *s) {
    int64_t multiple = 1;
    for (const Tokens *t = s->streams; t < s->streams + s->train_count + s->val_count; t++)
        for (const TokenFile *file = t->files; file < t->files + t->file_count; file++) {
            int run = file->format.pack ?: 1;
            multiple *= run / gcd(multiple, run);
            if (multiple > MAX_SEQ_LEN)
                refuse("no --seq-len is a multiple of the runs of %s and of the files before it; "
                       "prepare all with one --pack",
                       file->path);
        }
    return multiple;
}

static void settle_doc_token(Options *o, const Tokens *lead) {
    if (!lead || !lead->origin.fingerprint) return;
    int given = o->work.split.doc_token, recorded = lead->origin.doc_token;
    if (!flag_given(o, "doc-token") && !o->resumed) o->work.split.doc_token = recorded;
    if (given != NO_DOCUMENTS && given != recorded)
        say("notice: --doc-token is %d, but the documents of %s start with %d", given, lead->flag,
            recorded);
}

// The sizes are those of --init, with room for any new tokens. Flags may only repeat them.
static void take_sizes(Options *o, const Pretrained *model) {
    Config *c = &o->work.config, grown = model->config;
    grown.vocab = MAX(model->rows, o->resumed_step ? saved_number(o, "vocab") : 0);
    for (int i = 0; i < SIZE_COUNT; i++) {
        int stored = model->config.sizes[i], size = grown.sizes[i];
        int of_preset = o->preset < 0 ? 0 : PRESETS[o->preset].config.sizes[i];
        int asked = c->sizes[i] ?: of_preset;
        if (asked && asked != (c->sizes[i] ? size : stored))
            refuse("%s %d%s contradicts the model in %s, which has %d%s; leave the flag out",
                   SIZES[i].flag, asked, text_if(o->preset >= 0, " (or its value in --model)"),
                   o->init, stored, text_if(size != stored, " and grows to %d", size));
        c->sizes[i] = size;
    }
}

// Without --init, a size comes from its flag, or else the preset.
static void settle_model(Options *o, const Sources *sources) {
    const Pretrained *model = o->init ? &sources->pretrained : NULL;
    const Config *base = model ? &model->config : &PRESETS[o->preset].config;
    Config *c = &o->work.config;
    if (model) take_sizes(o, model);
    if (!c->kv_heads && c->heads) c->kv_heads = gcd(base->kv_heads, c->heads);
    for (int i = 0; i < SIZE_COUNT; i++)
        if (!c->sizes[i]) c->sizes[i] = base->sizes[i];
    if (!c->vocab) c->vocab = MAX(sources->vocab, o->work.split.doc_token + 1);
    if (!c->head_dim && c->dim % c->heads)
        refuse("--heads %d does not divide --dim %d; change one, or give --head-dim", c->heads,
               c->dim);
    if (!c->head_dim) c->head_dim = c->dim / c->heads;
    bool has_rope = !model || layers_without_rope(base) < base->layers;
    c->rope = has_rope ? settle_rope(o, base->rope, model) : base->rope;
    c->family = base->family;
    c->sliding_window = base->sliding_window;
    memcpy(c->kinds, base->kinds, sizeof c->kinds);
    c->multipliers = base->multipliers;
    c->tied = base->tied;
    c->norm_eps = base->norm_eps;
    config_check(c);
    lora_settle(o, base, sources);
}

static void settle_split(Options *o) {
    SplitRequest *split = &o->work.split;
    const Config *c = &o->work.config;
    // If every layer has a short sliding window, contiguous shards let the ring stop early, and are
    // balanced to within 7%.
    bool short_window = sliding_layers(c) == c->layers && c->sliding_window <= split->seq_len / 8;
    if (short_window && !flag_given(o, "layout") && !flag_given(o, "chunk"))
        split->layout = LAYOUT_CONTIGUOUS;
    if (split->doc_token >= o->work.config.vocab)
        refuse("--doc-token %d is past the model's vocabulary of %d; use the id that %s printed",
               split->doc_token, o->work.config.vocab, prepare_command());
}

// The default of --fsdp depends on the cards, and never on what is free, so a command keeps its
// bits.
static void settle_sharing(Options *o) {
    Workload *w = &o->work;
    Leeway *l = &w->leeway;
    l->method_without_bitwise = flag_given(o, "attention") ? w->split.method : ATTENTION_RING;
    l->fsdp = w->split.fsdp;
    if (!l->fsdp && o->resumed && saved_number(o, "ranks") == w->ranks)
        l->fsdp = MAX(saved_number(o, "fsdp"), 1);
    l->ranks_per_host = world.host_size;
    ranks_broadcast(&l->ranks_per_host, sizeof l->ranks_per_host);
    if (o->plan.ranks) l->ranks_per_host = MIN(w->ranks, PLANNED_HOST);
    if (o->plan.card)
        l->card_bytes = o->plan.card->gib * GIB;
    else if (backend.is_gpu && (w->ranks > 1 || o->plan.ranks))
        l->card_bytes = devices_least_memory(o->timeout);
    w->split.fsdp = fit_fsdp(*w);
}

double default_min_lr(int steps, double lr) { return steps > 1 ? lr / 10 : lr; }
int default_warmup(int steps) { return MIN(steps / 10, 100); }

static void settle_schedule(Options *o, const Sources *sources) {
    Schedule *s = &o->work.schedule;
    int64_t windows = 0;
    for (int i = 0; i < sources->train_count; i++)
        windows += windows_in(&sources->streams[i], o->work.split.seq_len);
    // In floats, 1.1 epochs of 10 windows come to just over 11, which must not become 12.
    double steps = ceil(o->epochs * windows / o->work.batch * (1 - 1e-15));
    if (steps > MAX_STEPS)
        refuse("--epochs %g makes over %d steps; give fewer", o->epochs, MAX_STEPS);
    if (o->epochs) s->steps = steps;
    if (!flag_given(o, "min-lr")) s->min_lr = default_min_lr(s->steps, s->lr);
    // More --steps must not bring back a warm-up that has ended.
    bool warm = o->resumed_step && o->resumed_step >= saved_number(o, "warmup");
    if (!flag_given(o, "warmup"))
        s->warmup = warm ? saved_number(o, "warmup") : default_warmup(s->steps);
    // A descent that began before the warm-up's end would drop the rate at once. A resume cuts it
    // only if the run's own was cut.
    int longest = MAX(s->steps - s->warmup, 0);
    double was_longest = fmax(saved_number(o, "steps") - saved_number(o, "warmup"), 0);
    bool cuts = !o->resumed_step || saved_number(o, "decay_steps") == was_longest;
    if (cuts && s->decay_steps > longest) {
        if (s->steps && !o->resumed_step)
            say("notice: --decay-steps %d is cut to the %d steps after the warm-up", s->decay_steps,
                longest);
        s->decay_steps = longest;
    }
    if (s->min_lr > s->lr) refuse("--min-lr %g is above --lr %g; lower it", s->min_lr, s->lr);
}

const Options *options_settle(const Options *asked, const Sources *sources) {
    Options *o = host_alloc(1, sizeof *o);
    *o = *asked;
    int multiple = length_multiple(sources);
    if (!flag_given(o, "seq-len")) o->work.split.seq_len = round_up(1024, multiple);
    if (!o->resumed) o->work.leeway.length_multiple = multiple;
    settle_doc_token(o, sources->lead);
    settle_model(o, sources);
    // A second stage takes its windows in another order than the first did.
    if (!flag_given(o, "seed")) o->data.seed = sources->pretrained.next_seed;
    settle_split(o);
    settle_schedule(o, sources);
    settle_sharing(o);
    // Up to two may stay beyond --keep, and one more is being written.
    int steps = o->work.schedule.steps;
    o->plan.checkpoints = MIN(o->out.keep + 3, ceil_div(steps, o->save_every ?: 1));
    return o;
}
