#include "run/checkpoint/checkpoint.h"

#include <limits.h>

// The fields that transformers reads only for some families: those that have a default for them.
static const char *const SWITCHES[] = {"attention_bias",
                                       "mlp_bias",
                                       "num_local_experts",
                                       "shared_intermediate_size",
                                       "layer_types",
                                       "sliding_window",
                                       "use_sliding_window",
                                       "max_window_layers",
                                       "no_rope_layers",
                                       "no_rope_layer_interval",
                                       "position_embedding_type",
                                       "embedding_multiplier",
                                       "residual_multiplier",
                                       "attention_multiplier",
                                       "logits_scaling"};

#define ORIGINAL "original_max_position_embeddings"

// A field that is null counts as missing.
static json_t *field(const json_t *object, const char *key) {
    json_t *value = json_object_get(object, key);
    return json_is_null(value) ? NULL : value;
}

static const char *text(const json_t *value) { return json_string_value(value) ?: ""; }

// The config as the family's class sees it: with its defaults, and without others' switches.
static json_t *as_seen_by(FamilyName family, const json_t *object) {
    Text defaults = text_of("{%s}", FAMILIES[family].defaults);
    for (char *quote = strchr(defaults.text, '\''); quote; quote = strchr(quote, '\''))
        *quote = '"';
    json_t *seen = json_loads(defaults.text, 0, NULL), *given = json_deep_copy(object);
    for (int i = 0; i < COUNT(SWITCHES); i++)
        if (!json_object_get(seen, SWITCHES[i])) json_object_del(given, SWITCHES[i]);
    json_object_update_new(seen, given);
    return seen;
}

// For a config that as_seen_by has made. The switch may still be null.
static bool family_has(const json_t *seen, const char *key) { return json_object_get(seen, key); }

// Fields that would change the maths, each with the only value that works.
static const char *check_features(const json_t *object) {
    static const struct {
        const char *key, *value;
    } only[] = {
        {"hidden_act", "\"silu\""},      {"attention_bias", "false"},
        {"mlp_bias", "false"},           {"attention_dropout", "0"},
        {"is_causal", "true"},           {"partial_rotary_factor", "1"},
        {"quantization_config", "null"}, {"num_local_experts", "0"},
    };
    for (int i = 0; i < COUNT(only); i++) {
        const json_t *value = field(object, only[i].key);
        Text shown = json_is_real(value) ? text_of("%.9g", json_real_value(value)) : show(value);
        if (value && strcmp(shown.text, only[i].value) != 0 && strcmp(text(value), "swish") != 0)
            return problem("%s is %s, but only %s works", only[i].key, shown.text, only[i].value);
    }
    // The class is chosen by model_type. But a model for another task has another head.
    const char *task = strstr(text(json_array_get(field(object, "architectures"), 0)), "For");
    if (task && !strstr(task, "CausalLM"))
        return problem("architectures is %s, which is no causal language model",
                       show(field(object, "architectures")).text);
    return NULL;
}

// These two keep the first problem in *error. A fallback of 0 means that the field is required.
static int whole(const char **error, const char *key, const json_t *value, int fallback, int max) {
    json_int_t n = value ? whole_value(value) : fallback;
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

static int context_of(const json_t *object, FamilyName family) {
    json_t *usual = as_seen_by(family, NULL);
    json_int_t stated = whole_value(field(object, "max_position_embeddings"));
    if (stated < 1) stated = whole_value(field(usual, "max_position_embeddings")) ?: 2048;
    json_decref(usual);
    return MIN(stated, INT_MAX);
}

// Some configs with a scaling leave max_position_embeddings at the original context.
int config_context(const Config *c, const json_t *object) {
    const Rope *r = &c->rope;
    bool stretches = r->scaling == ROPE_YARN || r->scaling == ROPE_LINEAR;
    double reach = stretches ? MIN(r->factor * r->original_context, INT_MAX) : 0;
    return MAX(context_of(object, c->family), reach);
}

// ---- RoPE ----

// Here 0 counts as missing too.
static double yarn_number(const json_t *group, const char *key, double fallback) {
    double x = json_number_value(field(group, key));
    return x > 0 ? x : fallback;
}

// Version 4 has rope_theta and rope_scaling, and version 5 both in rope_parameters. Where a file
// has a value twice, the winner is the one that version 5 takes.
static json_t *rope_group(const json_t *object) {
    json_t *old = field(object, "rope_scaling");
    bool empty = !old || (json_is_object(old) && !json_object_size(old));
    return empty ? field(object, "rope_parameters") : old;
}

json_t *rope_unknown_keys(const json_t *object) {
    char known[] = "rope_type type rope_theta factor low_freq_factor high_freq_factor beta_slow "
                   "beta_fast attention_factor mscale mscale_all_dim truncate "
                   "partial_rotary_factor " ORIGINAL;
    json_t *rest = json_copy(rope_group(object));
    for (char *key = strtok(known, " "); key; key = strtok(NULL, " ")) json_object_del(rest, key);
    return rest;
}

static const char *parse_rope(Rope *rope, const json_t *object, int context) {
    json_t *group = rope_group(object), *value;
    if (group && !json_is_object(group))
        return problem("rope_scaling or rope_parameters is %s, not an object", show(group).text);
    const char *key, *error = NULL;
    json_object_foreach(group, key, value) {
        if (json_is_object(value) ||
            (!strcmp(key, "partial_rotary_factor") && json_number_value(value) != 1))
            return problem("the RoPE setting %s is not supported", key);
    }
    const json_t *type = field(group, "rope_type") ?: field(group, "type");
    RopeScaling scaling = ROPE_PLAIN;
    while (type && scaling < ROPE_COUNT && strcmp(text(type), ROPE_NAMES[scaling]) != 0) scaling++;
    if (scaling == ROPE_COUNT)
        return problem("rope_type is %s, but only default, linear, llama3 and yarn work",
                       show(type).text);

    double theta = POSITIVE(field(group, "rope_theta") ? group : object, "rope_theta", 10000);
    int original = WHOLE(field(object, ORIGINAL) ? object : group, ORIGINAL, context, INT_MAX);
    double implied = scaling == ROPE_YARN ? (double)context / original : 0;
    *rope = rope_scaled(theta, scaling, scaling ? POSITIVE(group, "factor", implied) : 1, original);
    if (scaling == ROPE_LINEAR && !error && !field(object, ORIGINAL) && !field(group, ORIGINAL)) {
        rope->original_context = MAX(1, MIN(round(context / rope->factor), INT_MAX));
    } else if (scaling == ROPE_LLAMA3) {
        rope->slow = POSITIVE(group, "low_freq_factor", 0);
        rope->fast = POSITIVE(group, "high_freq_factor", 0);
        if (!error && rope->fast <= rope->slow)
            return "high_freq_factor must be above low_freq_factor";
    } else if (scaling == ROPE_YARN) {
        double up = yarn_number(group, "mscale", 0), down = yarn_number(group, "mscale_all_dim", 0);
        if (up && down) rope->gain = yarn_gain(rope->factor, up) / yarn_gain(rope->factor, down);
        rope->gain = POSITIVE(group, "attention_factor", rope->gain);
        rope->slow = yarn_number(group, "beta_slow", rope->slow);
        rope->fast = yarn_number(group, "beta_fast", rope->fast);
        rope->truncate =
            !json_object_get(group, "truncate") || json_is_true(field(group, "truncate"));
    }
    return error;
}

// ---- Kinds of layer ----

static const char *check_length(const json_t *object, const char *key, int layers) {
    const json_t *list = field(object, key);
    if (!list || json_array_size(list) == (size_t)layers) return NULL;
    return problem("%s is no list with one entry for each of the %d layers", key, layers);
}

static const char *parse_rope_layers(Config *c, const json_t *object) {
    const json_t *has_rope = field(object, "no_rope_layers"); // whatever its name suggests
    const char *error = check_length(object, "no_rope_layers", c->layers);
    int interval = WHOLE(object, "no_rope_layer_interval", INT_MAX, INT_MAX);
    for (int l = 0; l < c->layers && !error; l++) {
        Text listed = show(json_array_get(has_rope, l));
        bool lacks = !strcmp(listed.text, "0") || !strcmp(listed.text, "false");
        if (has_rope && !lacks && strcmp(listed.text, "1") != 0 && strcmp(listed.text, "true") != 0)
            error = problem("no_rope_layers has %s, but only 0 and 1 work", listed.text);
        c->kinds[l].lacks_rope = has_rope ? lacks : (l + 1) % interval == 0;
        if (family_has(object, "position_embedding_type"))
            c->kinds[l].lacks_rope =
                strcmp(text(field(object, "position_embedding_type")), "rope") != 0;
    }
    return error;
}

// Without layer_types, Qwen's layers slide from some layer on, and SmolLM3's where they lack RoPE.
// Granite 4's are then all Mamba.
static const char *usual_type(const Config *c, const json_t *object, int layer) {
    if (c->family == GRANITE4) return "mamba";
    const json_t *first = field(object, "max_window_layers");
    bool slides = field(object, "sliding_window");
    if (family_has(object, "max_window_layers"))
        slides &= layer >= (first ? whole_value(first) : 28);
    if (c->family == SMOLLM3)
        slides &= c->kinds[layer].lacks_rope && json_is_true(field(object, "use_sliding_window"));
    return slides ? "sliding_attention" : "full_attention";
}

static const char *parse_windows(Config *c, const json_t *object) {
    const json_t *types = field(object, "layer_types");
    bool may_slide = family_has(object, "sliding_window") && c->family != SMOLLM3;
    bool has_window = field(object, "sliding_window");
    if (family_has(object, "use_sliding_window"))
        has_window &= json_is_true(field(object, "use_sliding_window"));
    const char *error = check_length(object, "layer_types", c->layers);
    for (int l = 0; l < c->layers && !error; l++) {
        const char *type = types ? text(json_array_get(types, l)) : usual_type(c, object, l);
        bool slides = !strcmp(type, "sliding_attention");
        bool is_full = !strcmp(type, "full_attention") ||
                       (c->family == GRANITE4 && !strcmp(type, "attention"));
        if (!is_full && !(slides && may_slide))
            error = problem("by layer_types or its default, layer %d is of the type %s, but only "
                            "full_attention%s works in this family",
                            l, types ? show(json_array_get(types, l)).text : type,
                            text_if(may_slide, " or sliding_attention"));
        c->kinds[l].slides = slides && has_window;
    }
    int sliding = sliding_layers(c);
    if (sliding) c->sliding_window = WHOLE(object, "sliding_window", 0, INT_MAX);
    // transformers reads a Mistral whose layers differ as a Ministral, and runs no Ministral that
    // has no window.
    if (c->family == MINISTRAL && !has_window) c->family = MISTRAL;
    if (c->family == MISTRAL && sliding > 0 && sliding < c->layers) c->family = MINISTRAL;
    return error;
}

// ---- The whole config ----

static const char *size_key(FamilyName family, int i) {
    bool is_shared = FAMILIES[family].fused_ffn && !strcmp(SIZES[i].key, "intermediate_size");
    return is_shared ? "shared_intermediate_size" : SIZES[i].key;
}

static const char *parse_config(Config *c, const json_t *object) {
    const char *error = check_features(object);
    for (int i = 0; i < SIZE_COUNT; i++) {
        int *size = &c->sizes[i], worked_out = 0;
        if (size == &c->kv_heads) worked_out = c->heads;
        if (size == &c->head_dim && c->family != MINISTRAL) worked_out = c->dim / c->heads;
        *size = WHOLE(object, size_key(c->family, i), worked_out, SIZES[i].most);
    }
    c->norm_eps = POSITIVE(object, "rms_norm_eps", 1e-6);
    if (family_has(object, "logits_scaling"))
        c->multipliers = (Multipliers){
            POSITIVE(object, "embedding_multiplier", 0), POSITIVE(object, "residual_multiplier", 0),
            POSITIVE(object, "attention_multiplier", 0), POSITIVE(object, "logits_scaling", 0)};
    if (error) return error;
    const json_t *tied = field(object, "tie_word_embeddings");
    if (tied && !json_is_boolean(tied))
        return problem("tie_word_embeddings is %s, but must be true or false", show(tied).text);
    c->tied = json_is_true(tied);
    error = parse_rope_layers(c, object) ?: parse_windows(c, object);
    return error ?: parse_rope(&c->rope, object, context_of(object, c->family));
}

const char *config_from_json(Config *c, json_t *object) {
    *c = (Config){0};
    const json_t *type = field(object, "model_type");
    Text known = {""};
    for (; c->family < FAMILY_COUNT && strcmp(text(type), FAMILIES[c->family].type) != 0;
         c->family++)
        known = text_of("%s %s", known.text, FAMILIES[c->family].type);
    if (c->family == FAMILY_COUNT)
        return problem("model_type is %s, but only these work:%s", show(type).text, known.text);
    json_t *seen = as_seen_by(c->family, object);
    const char *error = parse_config(c, seen);
    json_decref(seen);
    return error;
}

json_t *rope_scaling_json(const Rope *r) {
    if (r->scaling == ROPE_PLAIN) return json_null();
    const char *type = ROPE_NAMES[r->scaling];
    if (r->scaling == ROPE_LINEAR)
        return json_pack("{ss sf}", "rope_type", type, "factor", r->factor);
    if (r->scaling == ROPE_LLAMA3)
        return json_pack("{ss sf sf sf si}", "rope_type", type, "factor", r->factor,
                         "low_freq_factor", r->slow, "high_freq_factor", r->fast, ORIGINAL,
                         r->original_context);
    return json_pack("{ss sf sf sf sf si so*}", "rope_type", type, "factor", r->factor,
                     "attention_factor", r->gain, "beta_slow", r->slow, "beta_fast", r->fast,
                     ORIGINAL, r->original_context, "truncate", r->truncate ? NULL : json_false());
}

bool rope_differs(const Rope *a, const Rope *b) {
    json_t *first = rope_scaling_json(a), *second = rope_scaling_json(b);
    bool differs = a->theta != b->theta || !json_equal(first, second);
    json_decref(first);
    json_decref(second);
    return differs;
}

json_t *config_to_json(const Config *c, const json_t *source, int seq_len) {
    // A new model has no special tokens, whatever transformers would assume.
    json_t *object =
        source ? json_deep_copy(source) : json_pack("{sn sn}", "bos_token_id", "eos_token_id");
    const Rope *r = &c->rope;
    int context = source ? context_of(source, c->family) : 0;
    // Some releases of version 4 take YaRN's factor to be the ratio of the two lengths.
    if (r->scaling == ROPE_YARN) context = MIN(r->factor * r->original_context + 0.5, INT_MAX);
    for (int i = 0; i < SIZE_COUNT; i++)
        json_object_set_new(object, size_key(c->family, i), json_integer(c->sizes[i]));
    json_t *scaling = rope_scaling_json(r), *unknown = rope_unknown_keys(source);
    if (json_object_size(unknown) && !r->scaling)
        scaling = json_pack("{ss}", "rope_type", "default");
    json_object_update_new(scaling, unknown);
    json_t *ours = json_pack(
        "{s[s] ss ss sf sb si ss ss sf so}", "architectures", FAMILIES[c->family].architecture,
        "model_type", FAMILIES[c->family].type, "hidden_act", "silu", "rms_norm_eps", c->norm_eps,
        "tie_word_embeddings", c->tied, "max_position_embeddings", MAX(context, seq_len), "dtype",
        "float32", "torch_dtype", "float32", "rope_theta", r->theta, "rope_scaling", scaling);
    json_object_update_new(object, ours);
    // A linear scaling has no place for the length that a later stage must scale from.
    if (r->scaling == ROPE_LINEAR)
        json_object_set_new(object, ORIGINAL, json_integer(r->original_context));
    // With layer_types, transformers takes a Mistral for a Ministral, which must have a window.
    if (c->family == MISTRAL && !c->sliding_window) {
        json_object_set_new(object, "sliding_window", json_null());
        json_object_del(object, "layer_types");
    }
    // Version 4 knows Granite 4's layers only by their old name.
    for (int l = 0; c->family == GRANITE4 && l < c->layers; l++)
        json_array_set_new(json_object_get(object, "layer_types"), l, json_string("attention"));
    // Only Mamba layers use this limit, and each version spells its infinity differently.
    json_object_del(object, "time_step_limit");
    // Both versions read the old form of RoPE, while version 4 silently ignores the new one.
    json_object_del(object, "rope_parameters");
    json_object_del(object, "auto_map"); // the code that it names does not come along
    return object;
}
