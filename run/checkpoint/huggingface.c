#include <fnmatch.h>

#include "run/checkpoint/checkpoint.h"

#define WEIGHTS "model.safetensors"
#define INDEX "model.safetensors.index.json"

static bool holds(const char *folder, const char *name) {
    return path_exists(path_in(folder, name).text);
}

bool holds_model(const char *folder) {
    return holds(folder, "config.json") && (holds(folder, WEIGHTS) || holds(folder, INDEX));
}

static void check(const char *error, const char *folder, const char *name) {
    if (error) refuse("--init: cannot use %s/%s: %s", folder, name, error);
}

static json_t *read_object(const char *folder, const char *name) {
    json_t *object;
    check(object_read(&object, path_in(folder, name).text), folder, name);
    return object;
}

// Python may write Infinity, which is no JSON, in a limit that only Mamba layers have. Nothing
// reads that, so it becomes 99999999.
static json_t *read_config(const char *folder) {
    Bytes file;
    check(file_map(&file, path_in(folder, "config.json").text), folder, "config.json");
    Bytes body = without_bom(file);
    char *text = host_alloc(body.size + 1, 1);
    if (body.size) memcpy(text, body.data, body.size);
    char *limit = strstr(text, "\"time_step_limit\"");
    char *infinity = limit ? strstr(limit, "Infinity") : NULL;
    if (infinity && infinity < limit + strcspn(limit, "]"))
        memset(infinity, '9', strlen("Infinity"));
    json_t *object;
    check(object_parse(&object, (Bytes){(uint8_t *)text, body.size}), folder, "config.json");
    free(text);
    file_unmap(file);
    return object;
}

// transformers loads the file that this field names, whatever else the folder holds.
static void refuse_other_weights(const char *folder, const json_t *config) {
    const json_t *named = json_object_get(config, "transformers_weights");
    const char *ours = holds(folder, WEIGHTS) || !holds(folder, INDEX) ? WEIGHTS : INDEX;
    if (named && !json_is_null(named) && strcmp(json_string_value(named) ?: "", ours) != 0)
        check(problem("transformers_weights names %s, but this program reads %s; in a copy of the "
                      "folder, keep only the weights that you mean, as " WEIGHTS " or " INDEX
                      ", and remove that field",
                      show(named).text, ours),
              folder, "config.json");
}

static const char *find_base(const char *adapter, const char *given, bool resumes) {
    const char *name = holds_model(adapter) && !resumes ? adapter : adapter_base_name(adapter);
    if (given) name = given;
    if (*name && holds_model(name)) return name;
    if (given && holds(given, "latest"))
        refuse("--base %s is a run, not a model; give the one of its checkpoints that the adapter "
               "is for, such as %s",
               given, quoted(path_in(given, "latest").text).text);
    if (!*name) refuse("the adapter in %s names no model; give --base with its folder", adapter);
    if (given)
        refuse("--base %s has no config.json and weights; give the folder of the adapter's model",
               given);
    if (!fnmatch("[!./]*([!/])?(/+([!/]))", name, FNM_EXTMATCH) && !path_exists(name))
        refuse("the adapter in %s is for %s, which is no folder here; for a model of the hub, run: "
               "hf download %s --local-dir FOLDER, and then give --base FOLDER",
               adapter, name, quoted(name).text);
    refuse(
        "the adapter in %s is for the model in %s, which is not there; give --base with its folder",
        adapter, quoted(name).text);
}

// An adapter of ours knows its base, and the config that it was trained with.
static void read_adapter(Pretrained *s) {
    adapter_check_sums(s->folder);
    if (holds(s->folder, TRAINED)) {
        json_t *record = read_object(s->folder, TRAINED);
        s->json = json_object_get(record, "config");
        check(config_from_json(&s->config, s->json), s->folder, TRAINED);
        s->hash = pretrained_hash(s, SIZE_MAX);
        if (!json_equal(json_object_get(record, "base_hash"), hash_json(s->hash)))
            refuse("the adapter in %s was trained on another model than the one in %s; give --base "
                   "with the folder of its own",
                   s->folder, s->weights);
    }
    adapter_describe(&s->config, s->folder);
    if (!holds_tokenizer(s->folder)) s->tokenizer = s->weights;
}

static void read_description(Pretrained *s, const char *base, bool resumes) {
    const char *folder = s->folder;
    if (!holds(folder, "."))
        refuse("--init %s is no folder; for a model of the hub, first run: "
               "hf download NAME --local-dir FOLDER",
               folder);
    if (!holds(folder, "config.json") && holds(folder, "latest"))
        refuse("--init %s is a run, not a model; use --init %s", folder,
               quoted(path_in(folder, "latest").text).text);
    // A run that trains a whole model goes on with it, whatever has come to lie beside its source.
    bool is_adapter = holds_adapter(folder) && (!resumes || holds(folder, TRAINED));
    if (base && !is_adapter)
        refuse("--base is for an adapter, but %s is a whole model; leave it out", folder);
    s->weights = is_adapter ? find_base(folder, base, resumes) : folder;
    s->tokenizer = folder;
    s->json = read_config(s->weights);
    // Version 0.2.0 took a list that is too long, and its runs must go on.
    json_t *types = json_object_get(s->json, "layer_types");
    size_t layers = whole_value(json_object_get(s->json, "num_hidden_layers"));
    while (resumes && json_array_size(types) > layers) json_array_remove(types, layers);
    check(config_from_json(&s->stored, s->json), s->weights, "config.json");
    if (!resumes) refuse_other_weights(s->weights, s->json);
    s->config = s->stored;
    if (is_adapter) read_adapter(s);
    json_t *unknown = rope_unknown_keys(s->json), *state;
    if (json_object_size(unknown))
        say("notice: as in transformers, %s in the model's RoPE scaling has no effect",
            show(unknown).text);
    s->context = config_context(&s->config, s->json);
    s->has_tokenizer = holds_tokenizer(s->tokenizer);
    object_read(&state,
                path_in(holds(folder, "state.json") ? folder : s->weights, "state.json").text);
    const json_t *settings = json_object_get(state, "settings"),
                 *seed = json_object_get(settings, "seed");
    s->trained_on_ids = json_is_true(json_object_get(settings, "token_ids"));
    if (json_is_integer(seed))
        s->next_seed = ((uint64_t)json_integer_value(seed) + 1) % (1ull << 53);
    json_decref(state);
    json_decref(unknown);
}

Pretrained pretrained_open(const char *folder, const char *base, bool resumes) {
    Pretrained s = {.folder = folder};
    if (world.rank == 0) read_description(&s, base, resumes);
    ranks_broadcast(&s.stored, sizeof s.stored);
    ranks_broadcast(&s.config, sizeof s.config);
    ranks_broadcast(&s.context, sizeof s.context);
    ranks_broadcast(&s.next_seed, sizeof s.next_seed);
    s.has_tokenizer = ranks_any(s.has_tokenizer);
    s.rows = s.config.vocab;
    return s;
}

void pretrained_become_base(Pretrained *s) {
    s->base = realpath(s->weights, NULL);
    if (!json_string(s->base))
        refuse("an adapter must name its base, but the path of %s is not UTF-8; rename it",
               s->weights);
    s->weights = s->base; // a link such as RUN/latest may move on
    if (!s->hash) s->hash = pretrained_hash(s, SIZE_MAX);
}

bool pretrained_is_changed(const Pretrained *source, const Config *c) {
    return c->vocab != source->stored.vocab || rope_differs(&c->rope, &source->stored.rope);
}

// ---- Weights ----

static void open_parts(Safetensors *s, const char *folder, const char *index_name) {
    json_t *index = read_object(folder, index_name), *opened = json_object(), *file;
    json_t *map = json_object_get(index, "weight_map");
    if (!json_object_size(map)) check("it has no weight_map", folder, index_name);
    const char *tensor;
    json_object_foreach(map, tensor, file) {
        const char *name = json_string_value(file);
        if (!name || strpbrk(name, "/\n"))
            check(problem("it puts %s in %s, which is no file of this folder", tensor,
                          show(file).text),
                  folder, index_name);
        if (json_object_get(opened, name)) continue;
        json_object_set_new(opened, name, json_true());
        check(safetensors_open(s, path_in(folder, name).text), folder, name);
    }
    json_decref(opened);
    json_decref(index);
}

// Some files repeat the embedding as the head. In another dtype, the copy may be off by a rounding.
static bool is_tied_copy(const Safetensors *s, const StoredTensor *t) {
    static float ours[PIECE], theirs[PIECE];
    const StoredTensor *embedding = safetensors_find(s, EMBEDDING_TENSOR);
    bool same =
        !strcmp(t->name, HEAD_TENSOR) && t->rows == embedding->rows && t->cols == embedding->cols;
    bool has_bf16 = t->dtype == DTYPE_BF16 || embedding->dtype == DTYPE_BF16;
    float rounding = has_bf16 ? 0x1p-7f : 0x1p-10f, least = 0x1p-14f; // of a normal F16
    if (t->dtype == embedding->dtype) rounding = 0;
    for (size_t at = 0, size = t->rows * t->cols; same && at < size; at += PIECE) {
        size_t count = MIN(size - at, PIECE);
        safetensors_read(ours, embedding, at, count);
        safetensors_read(theirs, t, at, count);
        safetensors_forget(s);
        for (size_t i = 0; i < count; i++)
            if (fabsf(ours[i] - theirs[i]) > rounding * fmaxf(fabsf(ours[i]), least) ||
                isnan(theirs[i]))
                same = false;
    }
    return same;
}

// A tensor that the config has no place for means that the model is not what the config says.
static void refuse_strays(const Safetensors *s, const Params *params, const char *folder) {
    bool *used = host_alloc(s->count, sizeof *used);
    for (int i = 0; i < params->tensor_count; i++)
        used[safetensors_require(s, &params->tensors[i], folder) - s->tensors] = true;
    for (int i = 0; i < s->count; i++) {
        const StoredTensor *t = &s->tensors[i];
        // Old files store RoPE's frequencies, which transformers derives from the config too.
        if (used[i] || strstr(t->name, "rotary_emb.inv_freq") || is_tied_copy(s, t)) continue;
        const char *why = "has no place in the model that config.json describes";
        if (!strcmp(t->name, HEAD_TENSOR))
            why = "differs from the embedding; set tie_word_embeddings to false";
        if (safetensors_find(s, t->name) != t) why = "is there twice";
        refuse("--init %s: the tensor %s %s", folder, t->name, why);
    }
    free(used);
}

// The tensors that the model's files must hold, before any rows are added.
static Params stored_shapes(const Pretrained *source) {
    return params_describe(&source->stored, (Group){.size = 1});
}

static Safetensors open_stored(const Pretrained *source) {
    const char *folder = source->weights;
    Safetensors s = {0};
    if (holds(folder, WEIGHTS))
        check(safetensors_open(&s, path_in(folder, WEIGHTS).text), folder, WEIGHTS);
    else if (holds(folder, INDEX))
        open_parts(&s, folder, INDEX);
    else
        refuse("--init %s has neither %s nor %s; save_pretrained of transformers writes them, "
               "also from a pytorch_model.bin",
               folder, WEIGHTS, INDEX);
    StoredTensor *head = safetensors_find(&s, HEAD_TENSOR);
    if (source->stored.tied && head &&
        !safetensors_find(&s, EMBEDDING_TENSOR)) // some give it only so
        snprintf(head->name, sizeof head->name, EMBEDDING_TENSOR);
    Params shapes = stored_shapes(source);
    refuse_strays(&s, &shapes, folder);
    params_free(&shapes);
    return s;
}

Safetensors pretrained_weights(const Pretrained *source) {
    Safetensors s = open_stored(source);
    if (!source->config.lora.rank) return s;
    adapter_overlay(&s, &source->config, source->folder);
    if (source->config.tied && source->config.lora.embeddings) {
        const StoredTensor *head = safetensors_find(&s, HEAD_TENSOR);
        if (head && !is_tied_copy(&s, head))
            refuse("the adapter in %s ties its head to its embedding, but the two differ",
                   source->folder);
    }
    return s;
}

void pretrained_load_weights(Params *params, const Pretrained *source, uint64_t seed) {
    const json_t *pad = json_object_get(source->json, "pad_token_id");
    if (json_is_integer(pad) && (!params->lora.rank || params->lora.embeddings))
        say("notice: token %s is pad_token_id, whose input embedding transformers would freeze; "
            "here nothing is padded, so it trains like any other",
            show(pad).text);
    Safetensors s = world.rank == 0 ? pretrained_weights(source) : (Safetensors){0};
    for (const Tensor *t = params->tensors; t < params->tensors + params->tensor_count; t++) {
        Tensor stored = *t;
        if (t->unit == EMBEDDING || t->unit == params->head) stored.rows = source->config.vocab;
        if (t->unit == ADAPTERS && !source->config.lora.rank)
            params_randomize(params, t, seed);
        else
            safetensors_load(params, MASTER, &stored, &s, source->folder, true);
    }
    safetensors_close(&s);
}

// The hash is of each tensor's values, whatever its dtype and its file.
// scripts/context_tools/weights.py computes the same.
uint64_t pretrained_hash(const Pretrained *source, size_t most_values) {
    static float piece[PIECE];
    Safetensors s = open_stored(source);
    Params shapes = stored_shapes(source);
    uint64_t hash = 0;
    for (int i = 0; i < shapes.tensor_count; i++) {
        const StoredTensor *t = safetensors_find(&s, shapes.tensors[i].name);
        uint64_t first_index = checksum((Bytes){(uint8_t *)t->name, strlen(t->name)}, 0);
        size_t size = MIN((size_t)(t->rows * t->cols), most_values);
        for (size_t at = 0; at < size; at += PIECE) {
            size_t count = MIN(size - at, PIECE);
            safetensors_read(piece, t, at, count);
            safetensors_forget(&s);
            hash +=
                checksum((Bytes){(uint8_t *)piece, count * sizeof(float)}, first_index + at / 2);
        }
    }
    params_free(&shapes);
    safetensors_close(&s);
    return hash;
}

// ---- What a checkpoint inherits ----

const char *model_export(const char *folder, const Snapshot *s) {
    const Pretrained *source = s->source;
    json_t *json = config_to_json(s->config, source->json, s->seq_len);
    json_object_del(json, "transformers_weights"); // it names a file that is not written here
    raise_limits(json, s->seq_len);
    for (const char **key = (const char *[]){"bos_token_id", "eos_token_id", NULL}; *key; key++)
        json_object_set(json, *key, json_object_get(source->generation, *key)); // unless it is NULL
    const char *error = NULL;
    if (s->config->lora.rank) { // a config.json would make transformers look for weights beside it
        json = json_pack("{so sb so}", "base_hash", hash_json(source->hash), "changes_base",
                         pretrained_is_changed(source, s->config), "config", json);
        error = adapter_write_config(folder, s->params, source->base);
    }
    error = error
                ?: object_write(
                       path_in(folder, s->config->lora.rank ? TRAINED : "config.json").text, json);
    json_decref(json);
    return error ?: tokenizer_files_write(source->tokenizer_files, folder);
}
