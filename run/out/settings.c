// A run's settings, as run.json and every checkpoint record them.
#include "run/out/settings.h"

#include <unistd.h>

// JSON must be UTF-8, and a file's name need not be.
json_t *path_json(const char *path) { return json_string(path) ?: json_string(NOT_UTF8); }

static json_t *bitwise_json(Bitwise b) {
    if (b.slices > 1) return json_string(bitwise_text(b).text);
    return b.shards ? json_integer(b.shards) : json_null();
}

// One source is a list of paths, and several are a list of such lists.
static json_t *path_lists_json(const PathLists *lists) {
    if (lists->count == 0) return json_null();
    json_t *all = json_array();
    for (const Paths *p = lists->list; p < lists->list + lists->count; p++) {
        json_t *paths = lists->count == 1 ? all : json_array();
        for (int i = 0; i < p->count; i++) json_array_append_new(paths, path_json(p->paths[i]));
        if (paths != all) json_array_append_new(all, paths);
    }
    return all;
}

// A flag that is off becomes null, so that it equals one that an older checkpoint lacks.
static json_t *value_json(const Options *o, const Flag *f) {
    const void *field = (const char *)o + f->offset;
    const int *n = field;
    const double *x = field;
    switch (f->kind) {
    case F_SWITCH: return json_boolean(*(const bool *)field);
    case F_INT:
    case F_TOKENS: return *n < f->min ? json_null() : json_integer(*n);
    case F_INT64: return json_integer(*(const int64_t *)field);
    case F_NUMBER: return *x < f->min || isinf(*x) ? json_null() : json_real(*x);
    case F_TEXT: return *(char *const *)field ? path_json(*(char *const *)field) : json_null();
    case F_CHOICE: return *n < 0 ? json_null() : json_string(flag_choice(f->name, *n).text);
    case F_BITWISE: return bitwise_json(*(const Bitwise *)field);
    case F_PATHS: return path_lists_json(field);
    default: return json_null();
    }
}

Text setting_key(const Flag *f) {
    Text key = text_of("%s", f->name);
    for (char *c = key.text; *c; c++)
        if (*c == '-') *c = '_';
    return key;
}

// As they were given, so that `--fsdp all` or `--kernels auto` means the same on other hardware.
static json_t *given_json(const Options *o) {
    const Options unsettled = flags_read(o->given);
    json_t *given = json_object();
    for (const Flag *f = FLAGS; f->help; f++)
        if (f->name && flag_given(o, f->name) && f->policy < FIXED)
            json_object_set_new(given, setting_key(f).text, value_json(&unsettled, f));
    return given;
}

bool settings_are_ours(const json_t *values) { return json_object_get(values, "data_hash"); }

static void record(Settings *s, const char *key, Policy policy, const char *label, json_t *value) {
    json_object_set_new(s->values, key, value);
    json_object_set_new(s->labels[policy], key, json_string(label));
}

static json_t *validation_sets(const Sources *sources) {
    json_t *sets = json_array();
    for (int i = 0; i < sources->val_count; i++) {
        const Tokens *t = &sources->streams[sources->train_count + i];
        json_array_append_new(
            sets, json_pack("{so so}", "name", path_json(t->name), "hash", hash_json(t->hash)));
    }
    return sets;
}

// Each is null for a model that earlier versions could train, as it is in their checkpoints.
static void record_kinds(Settings *s, const Config *c) {
    json_t *sliding = json_array(), *without_rope = json_array();
    bool all_slide = sliding_layers(c) == c->layers;
    for (int l = 0; l < c->layers; l++) {
        if (c->kinds[l].slides && !all_slide) json_array_append_new(sliding, json_integer(l));
        if (c->kinds[l].lacks_rope) json_array_append_new(without_rope, json_integer(l));
    }
    record(s, "sliding_layers", FIXED,
           "the list of --init's sliding layers, if not all or none slide,",
           json_array_size(sliding) ? sliding : json_null());
    record(s, "layers_without_rope", FIXED, "the list of --init's layers without RoPE",
           json_array_size(without_rope) ? without_rope : json_null());
    Multipliers m = c->multipliers;
    json_t *multipliers = json_pack("{sf sf sf sf}", "embedding", m.embedding, "residual",
                                    m.residual, "scores", m.scores, "logits", m.logits);
    record(s, "multipliers", FIXED, "the set of --init's multipliers",
           m.logits ? multipliers : json_null());
}

Settings settings_of(const Options *o, const Sources *sources, const Split *split) {
    const Config *c = &o->work.config;
    Settings s = {json_object(), {json_object(), json_object(), json_object()}, NULL};
    record(&s, "data_tokens", FIXED, "the token count of --data", json_integer(sources->tokens));
    record(&s, "data_hash", FIXED, "the hash of --data", hash_json(sources->hash));
    const Pretrained *model = &sources->pretrained;
    if (!o->init || model->folder == o->init) // not if a checkpoint stands in for --init
        record(&s, "init_hash", FIXED, "the hash of the weights of --init",
               o->init ? hash_json(pretrained_hash(model, 1024)) : json_null());
    for (const Flag *f = FLAGS; f->help; f++)
        if (f->name && f->policy != UNRECORDED)
            record(&s, setting_key(f).text, f->policy == ONE_START ? FREE : f->policy,
                   text_of("--%s", f->name).text, value_json(o, f));
    record(&s, "given", FREE, "", given_json(o));
    record(&s, "val_sets", FREE, "", validation_sets(sources));
    record(&s, "directory", FREE, "", path_json(getcwd((char[PATH_MAX]){""}, PATH_MAX) ?: ""));
    record(&s, "token_ids", FREE, "",
           json_boolean(sources->tokens && !tokens_are_bytes(sources->lead)));
    record(&s, "model_type", FIXED, "model_type of --init",
           c->family == LLAMA ? json_null() : json_string(FAMILIES[c->family].type));
    record(&s, "sliding_window", FIXED, "sliding_window of --init",
           c->sliding_window ? json_integer(c->sliding_window) : json_null());
    record_kinds(&s, c);
    record(&s, "tied", FIXED, "tie_word_embeddings of --init", json_boolean(c->tied));
    record(&s, "norm_eps", FIXED, "rms_norm_eps of --init", json_real(c->norm_eps));
    record(&s, "rope_scaling", FIXED, "the RoPE scaling (of --init, or --rope-scaling)",
           rope_scaling_json(&c->rope));
    record(&s, "version", FREE, "", json_string(VERSION));
    record(&s, "backend", NOTED, "the back end", json_string(backend.name));
    record(&s, "ranks", FREE, "", json_integer(world.size));
    record(&s, "grid", NOTED, "the rank grid",
           json_pack("{si si si}", "dp", split->dp.size, "ring", split->ring.size, "ulysses",
                     split->ulysses.size));
    return s;
}

static void refuse_change(const char *checkpoint, const char *change) {
    Text start = text_of("afresh with");
    if (holds_model(checkpoint) || holds_adapter(checkpoint))
        start = text_of("from these weights with --init %s and", quoted(checkpoint).text);
    refuse("cannot resume %s: %s, and with it the maths; keep it as it was, or start %s another "
           "--out",
           checkpoint, change, start.text);
}

bool settings_compare(const Settings *s, Policy policy, const char *checkpoint) {
    const char *key;
    json_t *label;
    json_object_foreach(s->labels[policy], key, label) {
        Text from = show(json_object_get(s->saved, key)),
             to = show(json_object_get(s->values, key));
        if (!strcmp(from.text, to.text)) continue;
        if (policy == FIXED && !checkpoint) return false;
        Text change =
            text_of("%s changes from %s to %s", json_string_value(label), from.text, to.text);
        if (policy == FIXED) refuse_change(checkpoint, change.text);
        // The run of an earlier version may lack the setting.
        bool given = json_object_get(json_object_get(s->values, "given"), key);
        if (json_object_get(s->saved, key) || (s->saved && given)) say("notice: %s", change.text);
    }
    return true;
}
