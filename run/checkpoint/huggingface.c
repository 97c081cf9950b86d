#include "run/checkpoint/checkpoint.h"
#include "run/checkpoint/safetensors.h"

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

Pretrained pretrained_open(const char *folder) {
    Pretrained s = {.folder = folder};
    if (world.rank == 0) {
        if (!holds(folder, "."))
            refuse("--init %s is no folder; for a model of the hub, first run: "
                   "hf download NAME --local-dir FOLDER",
                   folder);
        if (!holds(folder, "config.json") && holds(folder, "latest"))
            refuse("--init %s is a run, not a model; use --init %s", folder,
                   quoted(path_in(folder, "latest").text).text);
        s.json = read_object(folder, "config.json");
        check(config_from_json(&s.config, s.json), folder, "config.json");
        json_t *unknown = rope_unknown_keys(s.json);
        if (json_object_size(unknown))
            say("notice: as in transformers, %s in the model's RoPE scaling has no effect",
                show(unknown).text);
        s.has_tokenizer = holds_tokenizer(folder);
        json_t *state;
        object_read(&state, path_in(folder, "state.json").text);
        s.trained_on_ids =
            json_is_true(json_object_get(json_object_get(state, "settings"), "token_ids"));
        json_decref(state);
        json_decref(unknown);
    }
    ranks_broadcast(&s.config, sizeof s.config);
    s.has_tokenizer = ranks_any(s.has_tokenizer);
    return s;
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

// Some files repeat the embedding as the head, or give it only under that name.
static bool is_tied_copy(const Safetensors *s, const StoredTensor *t) {
    const StoredTensor *embedding = safetensors_find(s, "model.embed_tokens.weight");
    bool same = !strcmp(t->name, "lm_head.weight") && t->bytes.size == embedding->bytes.size;
    for (size_t at = 0; same && at < t->bytes.size; at += 1 << 22) {
        same = !memcmp(t->bytes.data + at, embedding->bytes.data + at,
                       MIN(t->bytes.size - at, 1 << 22));
        safetensors_forget(s);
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
        if (!strcmp(t->name, "lm_head.weight"))
            why = "differs from the embedding; set tie_word_embeddings to false";
        if (safetensors_find(s, t->name) != t) why = "is there twice";
        refuse("--init %s: the tensor %s %s", folder, t->name, why);
    }
    free(used);
}

// Refuses a folder whose tensors are not exactly those of params.
static Safetensors open_weights(const char *folder, const Params *params) {
    Safetensors s = {0};
    if (holds(folder, WEIGHTS))
        check(safetensors_open(&s, path_in(folder, WEIGHTS).text), folder, WEIGHTS);
    else if (holds(folder, INDEX))
        open_parts(&s, folder, INDEX);
    else
        refuse("--init %s has neither %s nor %s; save_pretrained of transformers writes them, "
               "also from a pytorch_model.bin",
               folder, WEIGHTS, INDEX);
    StoredTensor *head = safetensors_find(&s, "lm_head.weight");
    const char *embedding = "model.embed_tokens.weight";
    if (params->tied && head && !safetensors_find(&s, embedding))
        snprintf(head->name, sizeof head->name, "%s", embedding);
    refuse_strays(&s, params, folder);
    return s;
}

void pretrained_load_weights(Params *params, const Pretrained *source) {
    const json_t *pad = json_object_get(source->json, "pad_token_id");
    if (json_is_integer(pad))
        say("notice: token %s is pad_token_id, whose input embedding transformers would freeze; "
            "here nothing is padded, so it trains like any other",
            show(pad).text);
    Safetensors s = world.rank == 0 ? open_weights(source->folder, params) : (Safetensors){0};
    safetensors_load(params, MASTER, &s, source->folder, true);
    safetensors_close(&s);
}

// ---- What a checkpoint inherits ----

// The hash is of the first values of each tensor, whatever its dtype and its file.
void pretrained_keep(Pretrained *source, const Params *params, int seq_len) {
    const char *folder = source->folder;
    Safetensors s = open_weights(folder, params);
    for (int i = 0; i < params->tensor_count; i++) {
        const StoredTensor *t = safetensors_require(&s, &params->tensors[i], folder);
        float sample[1024];
        size_t count = MIN(t->rows * t->cols, COUNT(sample));
        safetensors_read(sample, t, 0, count);
        safetensors_forget(&s);
        Bytes bytes = {(uint8_t *)sample, count * sizeof(float)};
        source->hash += checksum(bytes, checksum((Bytes){(uint8_t *)t->name, strlen(t->name)}, 0));
    }
    safetensors_close(&s);
    source->tokenizer_files = tokenizer_files_read(folder, seq_len);
}

const char *model_export(const char *folder, const Snapshot *s) {
    const Pretrained *source = s->source;
    json_t *json = config_to_json(s->config, source->json, s->seq_len);
    json_object_del(json, "transformers_weights"); // it names a file that is not written here
    raise_limits(json, s->seq_len);
    for (const char **key = (const char *[]){"bos_token_id", "eos_token_id", NULL}; *key; key++)
        json_object_set(json, *key, json_object_get(source->generation, *key)); // unless it is NULL
    const char *error = object_write(path_in(folder, "config.json").text, json);
    json_decref(json);
    return error ?: tokenizer_files_write(source->tokenizer_files, folder);
}
