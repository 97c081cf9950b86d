// The table of flags, and how the words of a command line become values.
#include "run/setup/flags.h"

#include <ctype.h>

// In the order of their enums.
static const char METHODS[] = "ring|ulysses|hybrid", LAYOUTS[] = "zigzag|contiguous|striped";
static const char TOKEN_TYPES[] = "uint16|uint32|int32|int64";
static const char PRESET_NAMES[] = "tiny|135m|1b|8b|70b";

#define AT(field) offsetof(Options, field)
// A default in parentheses only describes one that is worked out later.
// clang-format off
const Flag FLAGS[] = {
    {.help = "Data"},
    {"data", "PATH", F_PATHS, AT(data.train), 0, 0, FREE, "(required)", "text or token files, a folder or a glob; repeat it for each source"},
    {"mix", "A,B,...", F_TEXT, AT(data.mix), 0, 0, FIXED, "(their sizes)", "the sources' shares of the windows"},
    {"seq-len", "T", F_TOKENS, AT(work.split.seq_len), 1, MAX_SEQ_LEN, FIXED, "(1k, or the next multiple of the packed runs)", "tokens in a sequence, over all its ranks"},
    {"doc-token", "ID|none", F_INT, AT(work.split.doc_token), 0, MAX_VOCAB - 1, FIXED, "(what prepare.py recorded)", "starts a document, which attention stays inside"},
    {"token-type", TOKEN_TYPES, F_CHOICE, AT(data.token_type), 0, 0, FREE, "(a .idx file's, else uint16)", "what files with no header hold"},
    {"val-data", "PATH|none", F_PATHS, AT(data.val), 0, 0, FREE, "(none)", "files to measure a validation loss on; repeat it for each set"},
    {"val-every", "N", F_INT, AT(val_every), 1, MAX_STEPS, FREE, "(at the end)", "steps between validations"},
    {"val-windows", "N|all", F_INT, AT(data.val_windows), 1, 1 << 30, FREE, "8", "windows of each set in a validation"},
    {"no-shuffle", "", F_SWITCH, AT(data.no_shuffle), 0, 0, FIXED, "(off)", "take the windows in order"},
    {"seed", "N", F_INT64, AT(data.seed), 0, 0x1p53, FIXED, "(0; after a checkpoint, its seed + 1)", "decides initial weights and data order"},
    {.help = "Splitting"},
    {"attention", METHODS, F_CHOICE, AT(work.split.method), 0, 0, FREE, "(ring; hybrid with --bitwise RxU)", "how attention crosses ranks"},
    {"ulysses-degree", "U", F_INT, AT(work.split.ulysses_degree), 1, MAX_RANKS, FREE, "(gcd of CP degree and KV heads)", "ranks in a hybrid's Ulysses group"},
    {"layout", LAYOUTS, F_CHOICE, AT(work.split.layout), 0, 0, NOTED, "(zigzag; contiguous if all layers have a short window)", "who owns which position"},
    {"chunk", "N", F_TOKENS, AT(work.split.chunk), 1, MAX_SEQ_LEN, NOTED, "(half a shard; 128 at most with documents)", "tokens in a zigzag chunk"},
    {"dp", "N", F_INT, AT(work.split.dp), 1, MAX_RANKS, FREE, "1", "data-parallel groups; the CP degree is ranks / N"},
    {"bitwise", "R[xU]|none", F_BITWISE, AT(work.split.bitwise), 1, MAX_RANKS, NOTED, "(off)", "R shards of U slices: the same bits where the ring divides R and the CP degree divides R * U"},
    {"recompute", "", F_SWITCH, AT(work.recompute), 0, 0, ONE_START, "(if needed)", "repeat each layer's matrix products, to keep less"},
    {"offload", "", F_SWITCH, AT(work.offload), 0, 0, ONE_START, "(if needed)", "--recompute, with what it keeps in host memory"},
    {"memory", "GIB", F_NUMBER, AT(memory.device), 0, 1e9, ONE_START, "(what is free, less a margin)", "the most that a rank's tensors take of its device"},
    {"host-memory", "GIB", F_NUMBER, AT(memory.host), 0, 1e9, ONE_START, "(9/10 of what is available)", "the most that a host's ranks pin together"},
    {"fsdp", "N|all", F_INT, AT(work.split.fsdp), 1, MAX_RANKS, NOTED, "(1; on GPUs, enough for a quarter of a card)", "ranks that share out weights, gradients and optimizer"},
    {"kernels", "auto|portable|hopper", F_CHOICE, AT(work.kernels), 0, 0, NOTED, "auto", "a GPU's attention kernels; auto takes the fastest that pass a check"},
    {"precision", "fp32|bf16", F_CHOICE, AT(in_bf16), 0, 0, NOTED, "(fp32; a GPU has only bf16)", "what matrix products round their operands to"},
    {"threads", "N", F_INT, AT(threads), 1, 1024, ONE_START, "(a fair share of the cores)", "CPU threads per rank"},
    {"plan", "N", F_INT, AT(plan.ranks), 1, MAX_RANKS, UNRECORDED, "(off)", "describe this run on N ranks, and exit"},
    {"gpu", "NAME", F_TEXT, AT(plan.gpu), 0, 0, UNRECORDED, "(this back end)", "plan for that card, such as h100, and say if it fits"},
    {"json", "", F_SWITCH, AT(plan.json), 0, 0, UNRECORDED, "(off)", "print the plan as JSON"},
    {"timeout", "SECONDS", F_INT, AT(timeout), 0, 1 << 30, FREE, "1800", "the longest wait for ranks or a GPU that do not advance; 0 for none"},
    {.help = "Model"},
    {"init", "DIR", F_TEXT, AT(init), 0, 0, FREE, "(random weights)", "start from a Hugging Face model or a PEFT adapter; needs --lr"},
    {"model", PRESET_NAMES, F_CHOICE, AT(preset), 0, 0, FIXED, "tiny", "a size preset"},
    {"layers", "N", F_INT, AT(work.config.layers), 1, MAX_LAYERS, FIXED, "(the preset's)", "decoder layers"},
    {"dim", "N", F_INT, AT(work.config.dim), 1, MAX_WIDTH, FIXED, "(the preset's)", "width of the residual stream"},
    {"heads", "N", F_INT, AT(work.config.heads), 1, MAX_HEADS, FIXED, "(the preset's)", "query heads"},
    {"kv-heads", "N", F_INT, AT(work.config.kv_heads), 1, MAX_HEADS, FIXED, "(gcd of the preset's and heads)", "key and value heads"},
    {"head-dim", "N", F_INT, AT(work.config.head_dim), 2, MAX_HEAD_DIM, FIXED, "(dim / heads)", "size of a head"},
    {"ffn", "N", F_INT, AT(work.config.ffn), 1, MAX_WIDTH, FIXED, "(the preset's)", "width of the feed-forward layer"},
    {"vocab", "N", F_TOKENS, AT(work.config.vocab), 1, MAX_VOCAB, FIXED, "(the preset's; tiny follows the data)", "vocabulary size"},
    {"rope-theta", "X", F_NUMBER, AT(work.config.rope.theta), 1, 1e30, FIXED, "(the model's)", "RoPE's base; raise it to extend a context"},
    {"rope-scaling", "KIND:FACTOR", F_TEXT, AT(rope_scaling), 0, 0, UNRECORDED, "(the model's)", "linear, yarn or llama3, as in yarn:4; or none"},
    {.help = "Adapters"},
    {"lora", "RANK", F_INT, AT(work.config.lora.rank), 1, MAX_LORA, FIXED, "(off, or the adapter's)", "freeze the model of --init, and train adapters on its layers' matrices"},
    {"lora-alpha", "X", F_NUMBER, AT(work.config.lora.alpha), 1e-9, 1e9, FIXED, "(32, or the adapter's)", "an adapter's output is scaled by X / RANK"},
    {"lora-embeddings", "yes|no", F_CHOICE, AT(lora_embeddings), 0, 0, FIXED, "(yes where adapters alone would fail)", "also train the embedding, the head and the norms"},
    {"base", "DIR", F_TEXT, AT(base), 0, 0, FREE, "(the one that the adapter names)", "the model that an adapter is for"},
    {.help = "Training"},
    {"steps", "N", F_INT, AT(work.schedule.steps), 0, MAX_STEPS, NOTED, "200", "optimizer steps; 0 to evaluate or sample only"},
    {"epochs", "X", F_NUMBER, AT(epochs), 1e-9, 1e9, NOTED, "(--steps decides)", "instead of --steps: passes over all windows of --data"},
    {"batch", "B", F_INT, AT(work.batch), 1, 1 << 20, FIXED, "1", "sequences whose gradients a step adds up, over all ranks"},
    {"lr", "X", F_NUMBER, AT(work.schedule.lr), 0, 1e30, NOTED, "(3e-3 to 1.5e-4, by preset)", "peak learning rate"},
    {"min-lr", "X", F_NUMBER, AT(work.schedule.min_lr), 0, 1e30, NOTED, "(lr / 10; lr for one step)", "learning rate at the last step"},
    {"warmup", "N", F_INT, AT(work.schedule.warmup), 0, MAX_STEPS, NOTED, "(steps / 10, 100 at most)", "steps of linear warm-up"},
    {"decay-steps", "N|none", F_INT, AT(work.schedule.decay_steps), 0, MAX_STEPS, NOTED, "(a cosine)", "a level rate, which falls linearly over the last N steps"},
    {"betas", "B1,B2", F_TEXT, AT(betas), 0, 0, NOTED, "0.9,0.95", "how slowly AdamW's mean and variance forget"},
    {"weight-decay", "X", F_NUMBER, AT(work.schedule.weight_decay), 0, 1e30, FIXED, "0.1", "AdamW's, on matrices and embeddings"},
    {"grad-clip", "X", F_NUMBER, AT(work.schedule.grad_clip), 0, 1e30, NOTED, "1", "largest gradient norm; 0 for no clipping"},
    {.help = "Output"},
    {"out", "DIR", F_TEXT, AT(out.path), 0, 0, ONE_START, "(nothing is written)", "folder for the log and checkpoints"},
    {"save-every", "N", F_INT, AT(save_every), 1, MAX_STEPS, FREE, "(every 30 minutes)", "steps between checkpoints"},
    {"keep", "N", F_INT, AT(out.keep), 1, MAX_STEPS, FREE, "2", "checkpoints to keep"},
    {"resume", "", F_SWITCH, AT(out.resume), 0, 0, ONE_START, "(off)", "go on from the newest checkpoint, if there is one"},
    {"stop-after", "N", F_INT, AT(stop_after), 1, MAX_STEPS, ONE_START, "(the last step)", "save and exit after this step"},
    {"trace", "FILE", F_TEXT, AT(trace), 0, 0, ONE_START, "(none)", "write a Chrome trace of the last step"},
    {"sample", "N", F_INT, AT(sample.length), 1, 1 << 16, ONE_START, "(none)", "bytes for a model of bytes to write at the end"},
    {"prompt", "TEXT", F_TEXT, AT(sample.prompt), 0, 0, ONE_START, "(a new line)", "what the sample follows"},
    {"help", "", F_EXIT, 0, 0, 0, UNRECORDED, "(off)", "show this list"},
    {"version", "", F_EXIT, 0, 0, 0, UNRECORDED, "(off)", "show the version and back end"},
    {0},
};
// clang-format on

// ---- Names ----

static const Flag *flag_named(const char *name) {
    for (const Flag *f = FLAGS; f->help; f++)
        if (f->name && !strcmp(f->name, name)) return f;
    return NULL;
}

bool flag_given(const Options *o, const char *name) { return json_object_get(o->given, name); }

// ---- Values ----

static double parse_number(const Flag *f, const char *text) {
    // The word "none" lies below every number, and "all" is the most.
    const char *word = strchr(f->value, '|');
    if (word && !strcasecmp(text, word + 1)) return strcmp(word, "|all") ? NO_DOCUMENTS : f->max;
    char *end;
    double x = strtod(text, &end);
    bool has_digits = end != text, whole = f->kind != F_NUMBER;
    if (f->kind == F_TOKENS && *end && strchr("kKmM", *end)) {
        x *= tolower(*end) == 'k' ? 1 << 10 : 1 << 20;
        end++;
    }
    if (has_digits && !*end && x >= f->min && x <= f->max && (!whole || x == floor(x))) return x;
    if (!whole)
        refuse("--%s takes a number from %g to %g, not '%s'", f->name, f->min, f->max, text);
    refuse("--%s takes a whole number from %.0f to %.0f%s, not '%s'", f->name, f->min, f->max,
           f->kind == F_TOKENS ? ", with k or M if you like" : text_if(word, ", or %s", word + 1),
           text);
}

bool numbers_parse(double *numbers, int count, const char *text) {
    for (int i = 0; i < count; i++) {
        char *end;
        numbers[i] = strtod(text, &end);
        if (end == text || *end != (i + 1 < count ? ',' : 0)) return false;
        text = end + 1;
    }
    return true;
}

Text flag_choice(const char *name, int index) {
    const char *word = flag_named(name)->value;
    for (; index > 0 && *word; word++)
        if (*word == '|') index--;
    return text_of("%.*s", (int)strcspn(word, "|"), word);
}

static int parse_choice(const Flag *f, const char *text) {
    for (int i = 0; flag_choice(f->name, i).text[0]; i++)
        if (!strcasecmp(flag_choice(f->name, i).text, text)) return i;
    refuse("--%s takes one of %s, not '%s'", f->name, f->value, text);
}

static Bitwise parse_bitwise(const Flag *f, const char *text) {
    if (!strcasecmp(text, "none")) return (Bitwise){0};
    char *end;
    long shards = strtol(text, &end, 10), slices = 1;
    if (tolower(*end) == 'x') slices = strtol(end + 1, &end, 10);
    if (*end || shards < 1 || slices < 1 || (double)shards * slices > f->max)
        refuse("--%s takes a number of shards such as 4, or shards and slices such as 2x8, with "
               "%.0f slices in all at most; not '%s'",
               f->name, f->max, text);
    return (Bitwise){shards, slices};
}

static void flag_set(Options *o, const Flag *f, const char *text) {
    void *field = (char *)o + f->offset;
    switch (f->kind) {
    case F_SWITCH: *(bool *)field = true; break;
    case F_INT:
    case F_TOKENS: *(int *)field = parse_number(f, text); break;
    case F_INT64: *(int64_t *)field = parse_number(f, text); break;
    case F_NUMBER: *(double *)field = parse_number(f, text); break;
    case F_CHOICE: *(int *)field = parse_choice(f, text); break;
    case F_BITWISE: *(Bitwise *)field = parse_bitwise(f, text); break;
    default: *(const char **)field = text;
    }
}

static PathLists path_lists(const json_t *lists) {
    PathLists all = {0};
    for (size_t i = 0; i < json_array_size(lists); i++) {
        const json_t *list = json_array_get(lists, i);
        Paths paths = {0};
        for (size_t j = 0; j < json_array_size(list); j++)
            APPEND(paths.paths, paths.count) = (char *)json_string_value(json_array_get(list, j));
        APPEND(all.list, all.count) = paths;
    }
    return all;
}

Options flags_read(json_t *given) {
    Options o = {.data.token_type = TYPE_UNSTATED,
                 .work = {.split.doc_token = NO_DOCUMENTS, .schedule.decay_steps = COSINE},
                 .memory = {INFINITY, INFINITY},
                 .lora_embeddings = UNSTATED,
                 .given = given};
    for (const Flag *f = FLAGS; f->help; f++) {
        if (!f->name || f->kind == F_EXIT) continue;
        const json_t *value = json_object_get(given, f->name);
        if (f->kind == F_PATHS)
            *(PathLists *)((char *)&o + f->offset) = path_lists(value);
        else if (value)
            flag_set(&o, f, json_string_value(value));
        else if (f->fallback[0] != '(')
            flag_set(&o, f, f->fallback);
    }
    return o;
}

// ---- The command line ----

static Text letters_of(const char *name) {
    Text letters = {""};
    for (char *to = letters.text; *name; name++)
        if (*name != '-' && *name != '_') *to++ = tolower(*name);
    return letters;
}

static NORETURN void refuse_unknown(const char *word) {
    for (const Flag *f = FLAGS; f->help; f++)
        if (f->name && !strcmp(letters_of(word).text, letters_of(f->name).text))
            refuse("unknown flag %s; did you mean --%s?", word, f->name);
    refuse("unknown flag %s; --help lists them all", word);
}

// Takes a flag and its values from words[0] on, which end with NULL. Returns what follows them.
// A value may be a file's name, and so need not be UTF-8.
static char **take_flag(json_t *given, char **words) {
    const char *word = strcmp(*words, "-h") ? *words : "--help";
    if (word[0] != '-')
        refuse("unexpected argument '%s'; values follow their flag, as in --data FILE", word);
    int length = strcspn(word, "=");
    const Flag *f = word[1] == '-' ? flag_named(text_of("%.*s", length - 2, word + 2).text) : NULL;
    if (!f) refuse_unknown(text_of("%.*s", length, word).text);
    bool joined = word[length] == '=';
    if (!f->value[0]) {
        if (joined) refuse("--%s takes no value; give the flag alone", f->name);
        json_object_set_new(given, f->name, json_true());
        return words + 1;
    }

    const char *value = joined ? word + length + 1 : words[1];
    if (!value || !*value || (!joined && !strncmp(value, "--", 2)))
        refuse("--%s needs a value: --%s %s", f->name, f->name, f->value);
    words += joined ? 1 : 2;
    if (f->kind != F_PATHS) {
        flag_set(&(Options){0}, f, value); // refuses a bad value, even if a later one replaces it
        json_object_set_new(given, f->name, json_string_nocheck(value));
        return words;
    }

    if (strchr(f->value, '|') && !strcasecmp(value, "none")) { // no sources, whatever came before
        json_object_set_new(given, f->name, json_array());
        return words;
    }
    json_t *paths = json_pack("[o]", json_string_nocheck(value));
    for (; *words && **words != '-'; words++)
        json_array_append_new(paths, json_string_nocheck(*words));
    if (!json_object_get(given, f->name)) json_object_set_new(given, f->name, json_array());
    json_array_append_new(json_object_get(given, f->name), paths);
    return words;
}

static void print_help(const char *program) {
    say("usage: [mpirun -np RANKS] %s --data PATH [FLAGS]\n\nFlags take `--flag value` or "
        "`--flag=value`, and defaults are in brackets. Token counts take k and M: 32k.",
        program);
    for (const Flag *f = FLAGS; f->help; f++) {
        if (!f->name) say("\n%s", f->help);
        if (!f->name) continue;
        Text fallback = text_of("%s", f->fallback);
        if (f->fallback[0] == '(')
            fallback = text_of("%.*s", (int)strlen(f->fallback) - 2, f->fallback + 1);
        say("  %-34s  %s [%s]", text_of("--%s %s", f->name, f->value).text, f->help, fallback.text);
    }
}

int flags_timeout(int argc, char **argv) {
    const char *text = flag_named("timeout")->fallback;
    for (int i = 1; i < argc; i++) {
        if (!strcmp(argv[i - 1], "--timeout")) text = argv[i];
        if (!strncmp(argv[i], "--timeout=", 10)) text = argv[i] + 10;
    }
    return fmin(fmax(strtod(text, NULL), 0), 1 << 30);
}

json_t *flags_parse(int argc, char **argv) {
    json_t *given = json_object();
    for (char **words = argv + 1; argc > 0 && *words;) words = take_flag(given, words);
    bool help = json_object_get(given, "help"), version = json_object_get(given, "version");
    if (version) say("context.c %s (%s)", VERSION, backend.name);
    if (help) print_help(argv[0]);
    if (help || version) ranks_exit(0);
    return given;
}
