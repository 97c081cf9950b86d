#include "model/huggingface.h"

#include <stdlib.h>
#include <string.h>

#include "model/config_json.h"
#include "model/safetensors.h"
#include "runtime/ranks.h"

enum { VOCABULARY_FILES = 3 }; // any of the first three makes a tokenizer
static const char *const COMPANIONS[COMPANION_FILES] = {
    "tokenizer.json",        "tokenizer.model",         "vocab.json",         "merges.txt",
    "added_tokens.json",     "special_tokens_map.json", "chat_template.json", "chat_template.jinja",
    "tokenizer_config.json", "generation_config.json"};

static bool holds(const char *folder, const char *name) {
    return path_exists(path_in(folder, name).text);
}

static void check(const char *error, const char *folder, const char *name) {
    if (error) refuse("--init: cannot use %s/%s: %s", folder, name, error);
}

static json_t *read_object(const char *folder, const char *name) {
    json_t *object;
    check(object_read(&object, path_in(folder, name).text), folder, name);
    return object;
}

Config huggingface_read_config(const char *folder) {
    Config config = {0};
    if (world.rank == 0) {
        if (!holds(folder, "."))
            refuse("--init %s is no folder; for a model of the hub, first run: "
                   "hf download NAME --local-dir FOLDER",
                   folder);
        if (!holds(folder, "config.json") && holds(folder, "latest"))
            refuse("--init %s is a run, not a model; use --init %s/latest", folder, folder);
        json_t *object = read_object(folder, "config.json");
        check(config_from_json(&config, object), folder, "config.json");
        json_decref(object);
    }
    ranks_broadcast(&config, sizeof config);
    return config;
}

bool huggingface_has_tokenizer(const char *folder) {
    bool found = false;
    for (int i = 0; world.rank == 0 && i < VOCABULARY_FILES; i++)
        found |= holds(folder, COMPANIONS[i]);
    return ranks_any(found);
}

// ---- Weights ----

static void open_shards(Safetensors *s, const char *folder, const char *index_name) {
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
    return !strcmp(t->name, "lm_head.weight") && t->bytes.size == embedding->bytes.size &&
           !memcmp(t->bytes.data, embedding->bytes.data, t->bytes.size);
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
        const char *why = safetensors_find(s, t->name) != t ? "is there twice"
                          : strcmp(t->name, "lm_head.weight") != 0
                              ? "has no place in the Llama that config.json describes"
                              : "differs from the embedding; set tie_word_embeddings to false";
        refuse("--init %s: %s", folder, problem("the tensor %s %s", t->name, why));
    }
    free(used);
}

// Refuses a folder whose tensors are not exactly those of params.
static Safetensors open_weights(const char *folder, const Params *params) {
    const char *single = "model.safetensors", *index = "model.safetensors.index.json";
    Safetensors s = {0};
    if (holds(folder, single))
        check(safetensors_open(&s, path_in(folder, single).text), folder, single);
    else if (holds(folder, index))
        open_shards(&s, folder, index);
    else
        refuse("--init %s has neither %s nor %s; save_pretrained of transformers writes them, "
               "also from a pytorch_model.bin",
               folder, single, index);
    StoredTensor *head = safetensors_find(&s, "lm_head.weight");
    const char *embedding = "model.embed_tokens.weight";
    bool tied = params->head.offset == params->embedding.offset;
    if (tied && head && !safetensors_find(&s, embedding))
        snprintf(head->name, sizeof head->name, "%s", embedding);
    refuse_strays(&s, params, folder);
    return s;
}

static void note_padding(const char *folder) {
    json_t *config = read_object(folder, "config.json");
    const json_t *pad = json_object_get(config, "pad_token_id");
    if (json_is_integer(pad))
        say("notice: token %s is pad_token_id, whose input embedding transformers would freeze; "
            "here nothing is padded, so it trains like any other",
            show(pad).text);
    json_decref(config);
}

void huggingface_load_weights(Params *params, const char *folder) {
    if (world.rank == 0) note_padding(folder);
    Safetensors s = world.rank == 0 ? open_weights(folder, params) : (Safetensors){0};
    safetensors_load(params->master, params, &s, folder);
    safetensors_close(&s);
    params_refresh(params);
}

// ---- What a checkpoint inherits ----

// Of the first values of each tensor, whatever its dtype and its shard.
static uint64_t sample_hash(const char *folder, const Config *config) {
    Params params = params_describe(config);
    Safetensors s = open_weights(folder, &params);
    uint64_t hash = 0;
    for (int i = 0; i < params.tensor_count; i++) {
        const StoredTensor *t = safetensors_require(&s, &params.tensors[i], folder);
        float sample[1024];
        size_t count = MIN(t->rows * t->cols, COUNT(sample));
        safetensors_read(sample, t, 0, count);
        Bytes bytes = {(uint8_t *)sample, count * sizeof(float)};
        hash += checksum(bytes, checksum((Bytes){(uint8_t *)t->name, strlen(t->name)}, 0));
    }
    safetensors_close(&s);
    params_free(&params);
    return hash;
}

Origin huggingface_read_origin(const char *folder, const Config *config) {
    Origin origin = {read_object(folder, "config.json"), .hash = sample_hash(folder, config)};
    for (int i = 0; i < COMPANION_FILES; i++) {
        if (!holds(folder, COMPANIONS[i])) continue;
        Bytes file;
        check(file_map(&file, path_in(folder, COMPANIONS[i]).text), folder, COMPANIONS[i]);
        check(file_disguise(file), folder, COMPANIONS[i]);
        origin.files[i] = (Bytes){host_alloc(file.size, 1), file.size};
        if (file.size) memcpy(origin.files[i].data, file.data, file.size);
        file_unmap(file);
    }
    return origin;
}

void huggingface_free_origin(Origin *origin) {
    json_decref(origin->config);
    for (int i = 0; i < COMPANION_FILES; i++) free(origin->files[i].data);
}

bool huggingface_save(const char *folder, const Params *params, const json_t *config,
                      const Origin *origin) {
    for (int i = 0; i < COMPANION_FILES; i++)
        if (origin->files[i].data &&
            !file_write(path_in(folder, COMPANIONS[i]).text, origin->files[i]))
            return false;
    return object_write(path_in(folder, "config.json").text, config) &&
           safetensors_save(path_in(folder, "model.safetensors").text, params->master, params);
}
