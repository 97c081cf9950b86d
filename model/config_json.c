#include "model/config_json.h"

#include <limits.h>
#include <string.h>

static const char *const SCALINGS[] = {"default", "linear", "llama3"}; // in RopeScaling's order

// A field that is null counts as missing.
static json_t *field(const json_t *object, const char *key) {
    json_t *value = json_object_get(object, key);
    return json_is_null(value) ? NULL : value;
}

static json_t *either(json_t *first, json_t *second) { return first ? first : second; }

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
        Shown shown = show(value);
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
    json_t *group = either(field(object, "rope_scaling"), field(object, "rope_parameters"));
    if (group && !json_is_object(group))
        return problem("rope_scaling or rope_parameters is %s, not an object", show(group).text);
    const json_t *type = either(field(group, "rope_type"), field(group, "type"));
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
    c->layers = WHOLE(object, "num_hidden_layers", 0, MAX_LAYERS);
    c->dim = WHOLE(object, "hidden_size", 0, MAX_WIDTH);
    c->heads = WHOLE(object, "num_attention_heads", 0, MAX_HEADS);
    c->kv_heads = WHOLE(object, "num_key_value_heads", c->heads, c->heads);
    c->head_dim = WHOLE(object, "head_dim", c->dim / c->heads, MAX_WIDTH / c->heads);
    c->ffn = WHOLE(object, "intermediate_size", 0, MAX_WIDTH);
    c->vocab = WHOLE(object, "vocab_size", 0, MAX_VOCAB);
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
    json_object_set_new(object, "architectures", json_pack("[s]", "LlamaForCausalLM"));
    json_object_set_new(object, "model_type", json_string("llama"));
    json_object_set_new(object, "hidden_act", json_string("silu"));
    json_object_set_new(object, "num_hidden_layers", json_integer(c->layers));
    json_object_set_new(object, "hidden_size", json_integer(c->dim));
    json_object_set_new(object, "num_attention_heads", json_integer(c->heads));
    json_object_set_new(object, "num_key_value_heads", json_integer(c->kv_heads));
    json_object_set_new(object, "head_dim", json_integer(c->head_dim));
    json_object_set_new(object, "intermediate_size", json_integer(c->ffn));
    json_object_set_new(object, "vocab_size", json_integer(c->vocab));
    json_object_set_new(object, "rms_norm_eps", json_real(c->norm_eps));
    json_object_set_new(object, "tie_word_embeddings", json_boolean(c->tied));
    json_object_set_new(object, "max_position_embeddings", json_integer(MAX(context, seq_len)));
    json_object_set_new(object, "dtype", json_string("float32"));
    json_object_set_new(object, "torch_dtype", json_string("float32"));
    // Both versions read the old form of RoPE, while version 4 silently ignores the new one.
    json_object_del(object, "rope_parameters");
    json_object_set_new(object, "rope_theta", json_real(c->rope.theta));
    json_object_set_new(object, "rope_scaling", rope_scaling_json(&c->rope));
    return object;
}
