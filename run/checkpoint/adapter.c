#include <fnmatch.h>

#include "run/checkpoint/checkpoint.h"

#define PREFIX "base_model.model."
// Settings that would change the maths, or the base.
#define OTHER_MATHS                                                                                \
    "@(rank_pattern|alpha_pattern|bias|lora_bias|trainable_token_indices|layer_replication|"       \
    "target_parameters|alora_invocation_tokens|fan_in_fan_out|use_!(rslora)|*_config)"

bool holds_adapter(const char *folder) { return path_exists(path_in(folder, ADAPTER_CONFIG).text); }

static void check(const char *error, const char *folder, const char *name) {
    if (error) refuse("cannot use the adapter's %s/%s: %s", folder, name, error);
}

Tensor adapter_named(Tensor t, const char *name) {
    snprintf(t.name, sizeof t.name, PREFIX "%.64s", name);
    return t;
}

// ---- The config ----

// `list` has each value as JSON, between spaces.
static bool is_one_of(const json_t *value, const char *list) {
    return strstr(list, text_of(" %s ", show(value).text).text);
}

static const char *check_settings(json_t *object) {
    const char *key;
    json_t *value;
    if (!is_one_of(json_object_get(object, "peft_type"), " \"LORA\" "))
        return problem("peft_type is %s, but only LORA works",
                       show(json_object_get(object, "peft_type")).text);
    json_object_foreach(object, key, value) {
        const char *allowed = NULL;
        if (!fnmatch(OTHER_MATHS, key, FNM_EXTMATCH)) allowed = " null false {} [] \"none\" ";
        if (!strcmp(key, "task_type")) allowed = " null \"CAUSAL_LM\" ";
        if (!strcmp(key, "init_lora_weights")) allowed = " true false \"gaussian\" ";
        if (allowed && !is_one_of(value, allowed))
            return problem("%s is %s, but only plain LoRA works; merge_and_unload of PEFT makes a "
                           "model of it",
                           key, show(value).text);
    }
    return NULL;
}

static json_t *read_config(const char *folder) {
    json_t *object;
    const char *error = object_read(&object, path_in(folder, ADAPTER_CONFIG).text);
    check(error ?: check_settings(object), folder, ADAPTER_CONFIG);
    return object;
}

const char *adapter_base_name(const char *folder) {
    return json_string_value(json_object_get(read_config(folder), "base_model_name_or_path")) ?: "";
}

static Lora read_sizes(const json_t *object, const char *folder) {
    const json_t *r = json_object_get(object, "r"), *alpha = json_object_get(object, "lora_alpha");
    json_int_t rank = r ? whole_value(r) : 8;
    Lora lora = {.rank = rank, .alpha = alpha ? json_number_value(alpha) : 8};
    if (json_is_true(json_object_get(object, "use_rslora"))) lora.alpha *= sqrt(rank);
    if (rank < 1 || rank > MAX_LORA || !(lora.alpha >= 1e-9 && lora.alpha <= 1e9))
        check(problem(
                  "r is %s and lora_alpha %s, but they must be from 1 to %d, and from 1e-9 to 1e9",
                  show(r).text, show(alpha).text, MAX_LORA),
              folder, ADAPTER_CONFIG);
    if (json_number_value(json_object_get(object, "lora_dropout")) > 0)
        say("notice: the adapter's lora_dropout is not applied here; it matters only in training");
    return lora;
}

// ---- The tensors ----

// Adds them to `s`, by the names that they have in the model.
static void open_tensors(Safetensors *s, const char *folder) {
    Text path = path_in(folder, ADAPTER_WEIGHTS);
    if (!path_exists(path.text))
        check("it is missing; save_pretrained of PEFT writes it, also from an adapter_model.bin",
              folder, ADAPTER_WEIGHTS);
    int first = s->count;
    check(safetensors_open(s, path.text), folder, ADAPTER_WEIGHTS);
    for (StoredTensor *t = s->tensors + first; t < s->tensors + s->count; t++) {
        if (strncmp(t->name, PREFIX, strlen(PREFIX)) != 0)
            check(problem("the tensor %s does not start with " PREFIX, t->name), folder,
                  ADAPTER_WEIGHTS);
        memmove(t->name, t->name + strlen(PREFIX), sizeof t->name - strlen(PREFIX));
    }
}

// Not of its config, in which people change the base's name by hand.
void adapter_check_sums(const char *folder) {
    json_t *sums;
    object_read(&sums, path_in(folder, CHECKSUMS).text);
    for (const char **name = (const char *[]){ADAPTER_WEIGHTS, TRAINED, NULL}; *name; name++) {
        const char *expected = json_string_value(json_object_get(sums, *name));
        uint64_t sum;
        if (expected && (file_checksum(&sum, path_in(folder, *name).text) ||
                         sum != strtoull(expected, NULL, 16)))
            check("it is missing or does not match " CHECKSUMS
                  ", so it is damaged; use an intact copy",
                  folder, *name);
    }
    json_decref(sums);
}

static NORETURN void refuse_uneven(const char *folder, const char *lacking) {
    refuse("the adapter in %s lacks %s, but each layer must have the same pairs of A and B; if its "
           "layers are meant to differ, merge it with %s",
           folder, lacking, export_command());
}

// The tensors say which matrices have adapters, and whether other weights come with them.
void adapter_describe(Config *c, const char *folder) {
    json_t *object = read_config(folder);
    Lora lora = read_sizes(object, folder);
    Safetensors s = {0};
    open_tensors(&s, folder);
    Params shapes = params_describe(c, (Group){.size = 1});
    Text targets = {" "};
    for (const Tensor *t = shapes.tensors; t < shapes.tensors + shapes.tensor_count; t++) {
        int stem = strlen(t->name) - strlen("weight");
        if (t->unit == FIRST_LAYER &&
            safetensors_find(&s, text_of("%.*slora_A.weight", stem, t->name).text))
            targets = text_of("%s%s ", targets.text, module_of(t).text);
    }
    if (!targets.text[1]) refuse_uneven(folder, "any adapter in the first layer");
    snprintf(lora.targets, sizeof lora.targets, "%.127s", targets.text);
    for (int i = 0; i < s.count; i++) lora.embeddings |= !strstr(s.tensors[i].name, ".lora_");

    // PEFT unties a head that is stored beside the embedding, unless it is told not to.
    bool has_head = safetensors_find(&s, HEAD_TENSOR),
         has_embedding = safetensors_find(&s, EMBEDDING_TENSOR);
    if (c->tied && has_head != has_embedding)
        check("it replaces only one of the embedding and the head, which this model ties; "
              "merge_and_unload of PEFT makes a model of it",
              folder, ADAPTER_WEIGHTS);
    if (has_head && !json_is_true(json_object_get(object, "ensure_weight_tying"))) c->tied = false;
    c->lora = lora;
    params_free(&shapes);
    safetensors_close(&s);
    json_decref(object);
}

static bool is_trained(const Params *p, const char *name) {
    for (const Tensor *t = p->tensors; t < p->tensors + p->tensor_count; t++)
        if (!strcmp(t->name, name)) return p->units[t->unit].trained;
    return !strcmp(name, HEAD_TENSOR); // a tied one
}

void adapter_overlay(Safetensors *s, const Config *config, const char *folder) {
    int first = s->count;
    open_tensors(s, folder);
    Params shapes = params_describe(config, (Group){.size = 1});
    for (const StoredTensor *t = s->tensors + first; t < s->tensors + s->count; t++) {
        if (!is_trained(&shapes, t->name))
            check(problem("the tensor %s is no adapter of a matrix that every layer adapts, and no "
                          "embedding, head or norm",
                          t->name),
                  folder, ADAPTER_WEIGHTS);
        StoredTensor *replaced = safetensors_find(s, t->name);
        if (replaced != t) replaced->name[0] = 0; // so that the base's is no longer found
    }
    for (const Tensor *t = shapes.tensors; t < shapes.tensors + shapes.tensor_count; t++) {
        if (!safetensors_find(s, t->name)) refuse_uneven(folder, t->name);
        safetensors_require(s, t, folder);
    }
    params_free(&shapes);
}

// ---- Writing ----

static void add_once(json_t *list, const char *name) {
    for (size_t i = 0; i < json_array_size(list); i++)
        if (!strcmp(json_string_value(json_array_get(list, i)), name)) return;
    json_array_append_new(list, json_string(name));
}

const char *adapter_write_config(const char *folder, const Params *p, const char *base) {
    json_t *targets = json_array(),
           *whole = p->lora.embeddings ? json_pack("[s]", "lm_head") : NULL;
    for (const Tensor *t = p->tensors; t < p->tensors + p->tensor_count; t++)
        if (p->units[t->unit].trained)
            add_once(t->unit == ADAPTERS ? targets : whole, module_of(t).text);
    double alpha = p->lora.alpha;
    json_t *object =
        json_pack("{ss ss ss si so sf ss so so?}", "peft_type", "LORA", "task_type", "CAUSAL_LM",
                  "base_model_name_or_path", base, "r", p->lora.rank, "lora_alpha",
                  alpha == floor(alpha) ? json_integer(alpha) : json_real(alpha), "lora_dropout",
                  0.0, "bias", "none", "target_modules", targets, "modules_to_save", whole);
    if (whole && p->head == p->unit_count)
        json_object_set_new(object, "ensure_weight_tying", json_true());
    const char *error = object_write(path_in(folder, ADAPTER_CONFIG).text, object);
    json_decref(object);
    return error;
}
