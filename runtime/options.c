#include "runtime/options.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "runtime/flags.h"
#include "runtime/ranks.h"

enum { MAX_SEQ_LEN = 16 << 20, MAX_STEPS = 1 << 30 };

// In the order of their enums.
static const char METHODS[] = "ring|ulysses|hybrid", LAYOUTS[] = "zigzag|contiguous|striped";
static const char PRESET_NAMES[] = "tiny|135m|1b";

static const struct {
    Config config; // a vocabulary of 0 follows the data
    double lr;
} PRESETS[] = {
    // layers, dim, heads, kv_heads, head_dim, ffn, vocab, tied, norm_eps, rope
    {{4, 128, 4, 4, 0, 384, 0, true, 1e-5, {.theta = 1e4}}, 3e-3},
    {{30, 576, 9, 3, 0, 1536, 49152, true, 1e-5, {.theta = 1e5}}, 1e-3},
    {{16, 2048, 32, 8, 0, 8192, 128256, true, 1e-5, {.theta = 5e5}}, 3e-4},
};

#define AT(field) offsetof(Options, field)
// A default in parentheses only describes one that is worked out later.
// clang-format off
static const Flag FLAGS[] = {
    {.help = "Data"},
    {"data", "PATH", F_PATHS, AT(data), 0, 0, "(required)", "text or token files: a file, a folder or a glob"},
    {"seq-len", "T", F_TOKENS, AT(split.seq_len), 1, MAX_SEQ_LEN, "1k", "tokens in a sequence, over all its ranks"},
    {"doc-token", "ID", F_INT, AT(split.doc_token), 0, MAX_VOCAB - 1, "(none)", "starts a document, which attention stays inside"},
    {"val-data", "PATH", F_PATHS, AT(val_data), 0, 0, "(none)", "files to measure the validation loss on"},
    {"val-every", "N", F_INT, AT(val_every), 1, MAX_STEPS, "(at the end)", "steps between validations"},
    {"val-windows", "N", F_INT, AT(val_windows), 1, 1 << 20, "8", "windows in a validation"},
    {"no-shuffle", "", F_SWITCH, AT(no_shuffle), 0, 0, "(off)", "take the windows in order"},
    {"seed", "N", F_INT64, AT(seed), 0, 0x1p53, "0", "decides initial weights and data order"},
    {.help = "Splitting"},
    {"attention", METHODS, F_CHOICE, AT(split.method), 0, 0, "ring", "how attention crosses ranks"},
    {"ulysses-degree", "U", F_INT, AT(split.ulysses_degree), 1, MAX_RANKS, "(gcd of CP degree and KV heads)", "ranks in a hybrid's Ulysses group"},
    {"layout", LAYOUTS, F_CHOICE, AT(split.layout), 0, 0, "zigzag", "who owns which position"},
    {"chunk", "N", F_TOKENS, AT(split.chunk), 1, MAX_SEQ_LEN, "(half a shard; 128 at most with documents)", "tokens in a zigzag chunk"},
    {"dp", "N", F_INT, AT(split.dp), 1, MAX_RANKS, "1", "data-parallel groups; the CP degree is ranks / N"},
    {"bitwise", "S", F_INT, AT(split.bitwise), 1, MAX_RANKS, "(off)", "the same bits at every CP degree that divides S"},
    {"recompute", "", F_SWITCH, AT(recompute), 0, 0, "(off)", "trade time for activation memory"},
    {"threads", "N", F_INT, AT(threads), 1, 1024, "(a fair share of the cores)", "CPU threads per rank"},
    {"plan", "N", F_INT, AT(plan), 1, MAX_RANKS, "(off)", "describe this run on N ranks, and exit"},
    {"json", "", F_SWITCH, AT(json), 0, 0, "(off)", "print the plan as JSON"},
    {"timeout", "SECONDS", F_INT, AT(timeout), 0, 1 << 30, "1800", "the longest wait for a transfer on a GPU; 0 for none"},
    {.help = "Model"},
    {"init", "DIR", F_TEXT, AT(init), 0, 0, "(random weights)", "start from a Hugging Face Llama folder; needs --lr"},
    {"model", PRESET_NAMES, F_CHOICE, AT(preset), 0, 0, "tiny", "a size preset"},
    {"layers", "N", F_INT, AT(config.layers), 1, MAX_LAYERS, "(the preset's)", "decoder layers"},
    {"dim", "N", F_INT, AT(config.dim), 1, MAX_WIDTH, "(the preset's)", "width of the residual stream"},
    {"heads", "N", F_INT, AT(config.heads), 1, MAX_HEADS, "(the preset's)", "query heads"},
    {"kv-heads", "N", F_INT, AT(config.kv_heads), 1, MAX_HEADS, "(gcd of the preset's and heads)", "key and value heads"},
    {"head-dim", "N", F_INT, AT(config.head_dim), 2, 1024, "(dim / heads)", "size of a head"},
    {"ffn", "N", F_INT, AT(config.ffn), 1, MAX_WIDTH, "(the preset's)", "width of the feed-forward layer"},
    {"vocab", "N", F_TOKENS, AT(config.vocab), 1, MAX_VOCAB, "(the preset's; tiny follows the data)", "vocabulary size"},
    {"rope-theta", "X", F_NUMBER, AT(config.rope.theta), 1, 1e30, "(the model's)", "RoPE's base; raise it to extend a context"},
    {.help = "Training"},
    {"steps", "N", F_INT, AT(schedule.steps), 1, MAX_STEPS, "200", "optimizer steps"},
    {"batch", "B", F_INT, AT(batch), 1, 1 << 20, "1", "sequences per step, over all ranks"},
    {"lr", "X", F_NUMBER, AT(schedule.lr), 0, 1e30, "(3e-3, 1e-3 or 3e-4, by preset)", "peak learning rate"},
    {"min-lr", "X", F_NUMBER, AT(schedule.min_lr), 0, 1e30, "(lr / 10)", "learning rate at the last step"},
    {"warmup", "N", F_INT, AT(schedule.warmup), 0, MAX_STEPS, "(steps / 10, 100 at most)", "steps of linear warm-up"},
    {"weight-decay", "X", F_NUMBER, AT(schedule.weight_decay), 0, 1e30, "0.1", "AdamW's, on matrices and embeddings"},
    {"grad-clip", "X", F_NUMBER, AT(schedule.grad_clip), 0, 1e30, "1", "largest gradient norm; 0 for no clipping"},
    {.help = "Output"},
    {"out", "DIR", F_TEXT, AT(out), 0, 0, "(nothing is written)", "folder for the log and checkpoints"},
    {"save-every", "N", F_INT, AT(save_every), 1, MAX_STEPS, "(every 30 minutes)", "steps between checkpoints"},
    {"keep", "N", F_INT, AT(keep), 1, MAX_STEPS, "2", "checkpoints to keep"},
    {"resume", "", F_SWITCH, AT(resume), 0, 0, "(off)", "go on from the newest checkpoint, if there is one"},
    {"stop-after", "N", F_INT, AT(stop_after), 1, MAX_STEPS, "(the last step)", "save and exit after this step"},
    {"trace", "FILE", F_TEXT, AT(trace), 0, 0, "(none)", "write a Chrome trace of the last step"},
    {"help", "", F_SWITCH, NOWHERE, 0, 0, "(off)", "show this list"},
    {"version", "", F_SWITCH, NOWHERE, 0, 0, "(off)", "show the version and back end"},
    {0},
};
// clang-format on

_Static_assert(COUNT(FLAGS) <= 64, "Options.given has a bit for each row");

static bool given(const Options *o, const char *name) { return o->given & flags_bit(FLAGS, name); }

static void need(const Options *o, const char *flag, bool has_partner, const char *partner) {
    if (given(o, flag) && !has_partner) refuse("--%s needs %s", flag, partner);
}

static void check_partners(const Options *o) {
    need(o, "resume", o->out, "--out DIR, the run's folder");
    need(o, "save-every", o->out, "--out DIR, to save in");
    need(o, "val-every", o->val_data.count, "--val-data PATH");
    need(o, "json", o->plan, "--plan N");
    need(o, "ulysses-degree", o->split.method == ATTENTION_HYBRID, "--attention hybrid");
    need(o, "chunk", o->split.layout == LAYOUT_ZIGZAG, "--layout zigzag");
    need(o, "init", given(o, "lr") || o->plan,
         "--lr: no default suits every trained model, and 1e-5 to 1e-4 is usual");
    if (!o->plan && !o->data.count) refuse("give --data PATH, such as a text file; see --help");
}

Options options_parse(int argc, char **argv) {
    Options o = {.split = {.doc_token = NO_DOCUMENTS}};
    flags_set_defaults(&o, FLAGS);
    o.given = flags_parse(&o, FLAGS, argc, argv);
    if (given(&o, "version")) say("context.c %s (%s)", VERSION, backend.name);
    if (given(&o, "help")) {
        say("usage: [mpirun -np RANKS] %s --data PATH [FLAGS]\n\nFlags take `--flag value` or "
            "`--flag=value`, and defaults are in brackets. Token counts take k and M: 32k.",
            argv[0]);
        flags_print_help(FLAGS);
    }
    if (given(&o, "help") || given(&o, "version")) ranks_exit(0);
    check_partners(&o);

    Schedule *s = &o.schedule;
    if (!given(&o, "lr")) s->lr = PRESETS[o.preset].lr;
    if (!given(&o, "min-lr")) s->min_lr = s->lr / 10;
    if (!given(&o, "warmup")) s->warmup = MIN(s->steps / 10, 100);
    if (s->min_lr > s->lr) refuse("--min-lr %g is above --lr %g; lower it", s->min_lr, s->lr);
    if (o.batch % o.split.dp && !o.plan)
        refuse("--dp %d does not divide --batch %d; use --batch %d", o.split.dp, o.batch,
               (int)round_up(o.batch, o.split.dp));
    return o;
}

bool options_need_data_vocab(const Options *o) {
    return !o->init && !o->config.vocab && !PRESETS[o->preset].config.vocab;
}

// Fills the sizes that no flag gave. With `fixed`, the folder of --init, the others must agree.
static void take_sizes(Config *c, const Config *from, const char *fixed, const char *preset_note) {
#define TAKE_SIZE(field, flag)                                                                     \
    if (!c->field) c->field = from->field;                                                         \
    if (fixed && c->field != from->field)                                                          \
    refuse("%s %d%s contradicts the model in %s, which has %d; leave the flag out", flag,          \
           c->field, preset_note, fixed, from->field)
    TAKE_SIZE(layers, "--layers");
    TAKE_SIZE(dim, "--dim");
    TAKE_SIZE(heads, "--heads");
    TAKE_SIZE(kv_heads, "--kv-heads");
    TAKE_SIZE(head_dim, "--head-dim");
    TAKE_SIZE(ffn, "--ffn");
    TAKE_SIZE(vocab, "--vocab");
#undef TAKE_SIZE
}

void options_settle_model(Options *o, const Config *loaded, int data_vocab) {
    const Config *preset = &PRESETS[o->preset].config, *base = loaded ? loaded : preset;
    Config *c = &o->config;
    if (!loaded && !c->kv_heads && c->heads) c->kv_heads = gcd(preset->kv_heads, c->heads);
    if (!loaded || given(o, "model")) take_sizes(c, preset, NULL, "");
    if (loaded)
        take_sizes(c, loaded, o->init, given(o, "model") ? " (or its value in --model)" : "");
    if (!c->vocab) c->vocab = MAX(data_vocab, o->split.doc_token + 1);
    if (!c->head_dim && c->dim % c->heads)
        refuse("--heads %d does not divide --dim %d; change one, or give --head-dim", c->heads,
               c->dim);
    if (!c->head_dim) c->head_dim = c->dim / c->heads;

    double theta = c->rope.theta;
    c->rope = base->rope;
    if (theta) c->rope.theta = theta;
    c->tied = base->tied;
    c->norm_eps = base->norm_eps;
    config_check(c);
    if (o->split.doc_token >= c->vocab)
        refuse("--doc-token %d is past the model's vocabulary of %d; use the id that "
               "data/prepare.py printed",
               o->split.doc_token, c->vocab);
}

json_t *options_json(const Options *o) {
    json_t *settings = flags_to_json(o, FLAGS);
    if (o->init && !given(o, "model")) json_object_set_new(settings, "model", json_null());
    json_object_del(settings, "plan");
    json_object_del(settings, "json");
    return settings;
}
