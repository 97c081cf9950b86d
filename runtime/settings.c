#include "runtime/settings.h"

#include <string.h>

#include "model/config_json.h"
#include "runtime/ranks.h"

json_t *settings_json(const Options *options, const Split *split, const Tokens *data,
                      const Origin *origin) {
    const Config *config = &options->config;
    json_t *s = options_json(options);
    json_object_set_new(s, "tied", json_boolean(config->tied));
    json_object_set_new(s, "norm_eps", json_real(config->norm_eps));
    json_object_set_new(s, "rope_scaling", rope_scaling_json(&config->rope));
    json_object_set_new(s, "init_hash", options->init ? hash_json(origin->hash) : json_null());
    json_object_set_new(s, "data_tokens", json_integer(data->count));
    json_object_set_new(s, "data_hash", hash_json(data->hash));
    json_object_set_new(s, "version", json_string(VERSION));
    json_object_set_new(s, "backend", json_string(backend.name));
    json_object_set_new(s, "ranks", json_integer(world.size));
    json_object_set_new(s, "grid",
                        json_pack("{s:i, s:i, s:i}", "dp", split->dp.size, "ring", split->ring.size,
                                  "ulysses", split->ulysses.size));
    return s;
}

typedef struct {
    const char *key, *label;
} Setting;

// Any setting that is in neither list, such as a path or --keep, may change without a word.
static const Setting FIXED[] = {
    {"data_tokens", "the token count of --data"},
    {"data_hash", "the hash of --data"},
    {"init_hash", "the hash of the weights of --init"},
    {"seq_len", "--seq-len"},
    {"batch", "--batch"},
    {"seed", "--seed"},
    {"no_shuffle", "--no-shuffle"},
    {"doc_token", "--doc-token"},
    {"weight_decay", "--weight-decay"},
    {"layers", "--layers"},
    {"dim", "--dim"},
    {"heads", "--heads"},
    {"kv_heads", "--kv-heads"},
    {"head_dim", "--head-dim"},
    {"ffn", "--ffn"},
    {"vocab", "--vocab"},
    {"rope_theta", "--rope-theta"},
    {"rope_scaling", "the RoPE scaling of --init"},
    {"tied", "tie_word_embeddings of --init"},
    {"norm_eps", "rms_norm_eps of --init"},
};
static const Setting NOTED[] = {
    {"steps", "--steps"},         {"lr", "--lr"},
    {"min_lr", "--min-lr"},       {"warmup", "--warmup"},
    {"grad_clip", "--grad-clip"}, {"backend", "the back end"},
    {"grid", "the rank grid"},    {"layout", "--layout"},
    {"chunk", "--chunk"},         {"bitwise", "--bitwise"},
};

// NULL where the setting is the same.
static const char *change(const Setting *setting, const json_t *saved, const json_t *now) {
    Shown from = show(json_object_get(saved, setting->key));
    Shown to = show(json_object_get(now, setting->key));
    if (!strcmp(from.text, to.text)) return NULL;
    return problem("%s changes from %s to %s", setting->label, from.text, to.text);
}

void settings_compare(const json_t *saved, const json_t *now, const char *checkpoint) {
    const char *line;
    for (int i = 0; i < COUNT(FIXED); i++)
        if ((line = change(&FIXED[i], saved, now)))
            refuse("cannot resume %s: %s, and with it the maths; keep it as it was, or start "
                   "from these weights with --init %s and another --out",
                   checkpoint, line, checkpoint);
    for (int i = 0; i < COUNT(NOTED); i++)
        if ((line = change(&NOTED[i], saved, now))) say("notice: %s", line);
}
