#include "checkpoint/checkpoint.h"

#include <limits.h>
#include <string.h>

static const char *const SCALINGS[] = {"default", "linear", "llama3"}; // in RopeScaling's order

// A field that is null counts as missing.
static json_t *field(const json_t *object, const char *key) {
    json_t *value = json_object_get(object, key);
    return json_is_null(value) ? NULL : value;
}

// Fields that change the maths, each with the only value that works. All but the first may be
// missing.
static const char *check_features(const json_t *object) {
    static const char *const required[][2] = {
        {"model_type", "\"llama\""},   {"architectures", "[\"LlamaForCausalLM\"]"},
        {"hidden_act", "\"silu\""},    {"attention_bias", "false"},
        {"mlp_bias", "false"},         {"attention_dropout", "0"},
        {"sliding_window", "null"},    {"attention_chunk_size", "null"},
        {"is_causal", "true"},         {"partial_rotary_factor", "1"},
        {"rope_interleaved", "false"}, {"quantization_config", "null"},
        {"auto_map", "null"},
    };
    for (int i = 0; i < COUNT(required); i++) {
        const json_t *value = field(object, required[i][0]);
        Text shown = show(value);
        if (json_is_real(value)) snprintf(shown.text, 32, "%.9g", json_real_value(value));
        if ((value || i == 0) && strcmp(shown.text, required[i][1]) != 0)
            return problem("%s is %s, but only a plain Llama works, with %s", required[i][0],
                           shown.text, required[i][1]);
    }
    return NULL;
}

// These two keep the first problem in *error. A fallback of 0 means that the field is required.
static int whole(const char **error, const char *key, const json_t *value, int fallback, int max) {
    json_int_t n = value ? json_integer_value(value) : fallback;
    if (n >= 1 && n <= max) return n;
    if (!*error)
        *error = problem("%s is %s, but must be a whole number from 1 to %d", key,
                         value ? show(value).text : "missing", max);
    return 1;
}

static double positive(const char **error, const char *key, const json_t *value, double fallback) {
    double x = value ? json_number_value(value) : fallback;
    if (!(x >= 1e-30 && x <= 1e30) && !*error)
        *error = problem("%s is %s, but must be a number from 1e-30 to 1e30", key,
                         value ? show(value).text : "missing");
    return x;
}

#define WHOLE(object, key, fallback, max) whole(&error, key, field(object, key), fallback, max)
#define POSITIVE(object, key, fallback) positive(&error, key, field(object, key), fallback)

static const char *check_rope_keys(json_t *group) {
    static const char *const known[] = {"rope_type",
                                        "type",
                                        "rope_theta",
                                        "factor",
                                        "low_freq_factor",
                                        "high_freq_factor",
                                        "original_max_position_embeddings"};
    const char *key;
    json_t *value;
    json_object_foreach(group, key, value) {
        bool harmless = !strcmp(key, "partial_rotary_factor") && json_number_value(value) == 1;
        for (int i = 0; i < COUNT(known); i++) harmless |= !strcmp(key, known[i]);
        if (!harmless) return problem("the RoPE setting %s is not supported", key);
    }
    return NULL;
}

// Version 4 has rope_theta and rope_scaling, and version 5 both in rope_parameters. Where a file
// has a value twice, the winner is the one that version 5 takes.
static const char *parse_rope(Rope *rope, const json_t *object) {
    json_t *group = field(object, "rope_scaling") ?: field(object, "rope_parameters");
    if (group && !json_is_object(group))
        return problem("rope_scaling or rope_parameters is %s, not an object", show(group).text);
    const json_t *type = field(group, "rope_type") ?: field(group, "type");
    const char *name = !type ? "default" : json_is_string(type) ? json_string_value(type) : "";
    int scaling = 0;
    while (scaling < COUNT(SCALINGS) && strcmp(name, SCALINGS[scaling]) != 0) scaling++;
    if (scaling == COUNT(SCALINGS))
        return problem("rope_type is %s, but only default, linear and llama3 work",
                       show(type).text);

    const char *error = check_rope_keys(group);
    *rope = (Rope){.scaling = scaling};
    rope->theta = POSITIVE(field(group, "rope_theta") ? group : object, "rope_theta", 10000);
    if (scaling != ROPE_PLAIN) rope->factor = POSITIVE(group, "factor", 0);
    if (scaling != ROPE_LLAMA3) return error;
    rope->low_freq_factor = POSITIVE(group, "low_freq_factor", 0);
    rope->high_freq_factor = POSITIVE(group, "high_freq_factor", 0);
    const char *key = "original_max_position_embeddings";
    int context = WHOLE(object, "max_position_embeddings", 2048, INT_MAX);
    rope->original_context = WHOLE(field(object, key) ? object : group, key, context, INT_MAX);
    if (!error && rope->high_freq_factor <= rope->low_freq_factor)
        return "high_freq_factor must be above low_freq_factor";
    return error;
}

const char *config_from_json(Config *c, json_t *object) {
    const char *error = check_features(object);
    *c = (Config){0};
    for (int i = 0; i < SIZE_COUNT; i++) {
        int *size = &c->sizes[i];
        int fallback = size == &c->kv_heads   ? c->heads
                       : size == &c->head_dim ? c->dim / c->heads
                                              : 0;
        *size = WHOLE(object, SIZES[i].key, fallback, SIZES[i].most);
    }
    c->norm_eps = POSITIVE(object, "rms_norm_eps", 1e-6);
    if (error) return error;
    const json_t *tied = field(object, "tie_word_embeddings");
    if (tied && !json_is_boolean(tied))
        return problem("tie_word_embeddings is %s, but must be true or false", show(tied).text);
    c->tied = json_is_true(tied);
    return parse_rope(&c->rope, object);
}

json_t *rope_scaling_json(const Rope *rope) {
    if (rope->scaling == ROPE_PLAIN) return json_null();
    const char *type = SCALINGS[rope->scaling];
    if (rope->scaling == ROPE_LINEAR)
        return json_pack("{s:s, s:f}", "rope_type", type, "factor", rope->factor);
    return json_pack("{s:s, s:f, s:f, s:f, s:i}", "rope_type", type, "factor", rope->factor,
                     "low_freq_factor", rope->low_freq_factor, "high_freq_factor",
                     rope->high_freq_factor, "original_max_position_embeddings",
                     rope->original_context);
}

json_t *config_to_json(const Config *c, const json_t *source, int seq_len) {
    // A new model has no special tokens, whatever transformers would assume.
    json_t *object =
        source ? json_deep_copy(source) : json_pack("{s:n, s:n}", "bos_token_id", "eos_token_id");
    const json_t *stated = field(source, "max_position_embeddings");
    json_int_t context = stated ? json_integer_value(stated) : source ? 2048 : 0;
    for (int i = 0; i < SIZE_COUNT; i++)
        json_object_set_new(object, SIZES[i].key, json_integer(c->sizes[i]));
    json_t *ours = json_pack(
        "{s[s] ss ss sf sb sI ss ss sf so}", "architectures", "LlamaForCausalLM", "model_type",
        "llama", "hidden_act", "silu", "rms_norm_eps", c->norm_eps, "tie_word_embeddings", c->tied,
        "max_position_embeddings", MAX(context, seq_len), "dtype", "float32", "torch_dtype",
        "float32", "rope_theta", c->rope.theta, "rope_scaling", rope_scaling_json(&c->rope));
    json_object_update(object, ours);
    json_decref(ours);
    // Both versions read the old form of RoPE, while version 4 silently ignores the new one.
    json_object_del(object, "rope_parameters");
    return object;
}
