// Models on disk. Rank 0 touches the files. Functions that return text return NULL or a problem.
#pragma once
#include "run/checkpoint/safetensors.h"

#define CHECKSUMS "checksums.json"
#define EMBEDDING_TENSOR "model.embed_tokens.weight"
#define HEAD_TENSOR "lm_head.weight"

// ---- config_json.c: the config.json of transformers, versions 4 and 5 ----

// Any field that transformers would compute differently from this program is a problem.
const char *config_from_json(Config *config, json_t *object);
// The fields of `source`, which is the config.json of --init or NULL, under those of `config`.
json_t *config_to_json(const Config *config, const json_t *source, int seq_len);
int config_context(const Config *config, const json_t *object); // the length that it is made for
json_t *rope_scaling_json(const Rope *rope);
bool rope_differs(const Rope *a, const Rope *b);
json_t *rope_unknown_keys(const json_t *object); // of its scaling, with their values; or NULL

// ---- tokenizer_files.c: a model's tokenizer, chat templates and generation_config.json ----

typedef struct {
    char *name;
    Bytes bytes;
} TokenizerFile; // a list of them ends with one that has no name

Paths model_files(const char *folder); // all names in it, and in its folder of chat templates
bool holds_tokenizer(const char *folder);
// Reads a folder's files into memory, with any length limit raised to seq_len, or refuses them.
// tokenizer.json and generation_config.json each come from a folder of their own.
TokenizerFile *tokenizer_files_read(const char *folder, const char *vocabulary_folder,
                                    const char *generation_folder, int seq_len);
const char *tokenizer_files_write(const TokenizerFile *files, const char *folder);
void raise_limits(json_t *config, int seq_len);

// The tokens of a tokenizer.json, each as an object from names to ids.
typedef struct {
    json_t *all, *added;
} Vocabulary;
const char *vocabulary_read(Vocabulary *v, const char *folder); // leaves NULLs after a problem
void vocabulary_free(Vocabulary v);
uint64_t vocabulary_fingerprint(Vocabulary v, int doc_token); // as prepare.py records it
uint64_t chat_template_hash(const char *folder);              // or 0 if it has none

// ---- adapter.c: the folders that PEFT reads and writes. What reads one refuses a bad one. ----

#define ADAPTER_CONFIG "adapter_config.json"
#define ADAPTER_WEIGHTS "adapter_model.safetensors"
#define TRAINED "trained.json" // what PEFT's files cannot hold: the config, and the base's hash

bool holds_adapter(const char *folder);
const char *adapter_base_name(const char *folder);         // as its config has it
void adapter_check_sums(const char *folder);               // if it is a checkpoint of ours
void adapter_describe(Config *config, const char *folder); // adds it to its model's config
// Adds its tensors to its base's, whose place some of them take.
void adapter_overlay(Safetensors *s, const Config *config, const char *folder);
Tensor adapter_named(Tensor t, const char *name); // as PEFT calls the tensor with that name
const char *adapter_write_config(const char *folder, const Params *params, const char *base);

// ---- huggingface.c: the folders that transformers reads and writes ----

// The rows of the embedding, or of the head, that start at its mean row.
typedef struct {
    float *mean; // [dim], or NULL if there are none
    bool *fresh; // [rows]
} FreshRows;

// The model that a run starts from, which may be an adapter on a base. A new model's is {0}.
typedef struct {
    const char *folder;
    Config config;
    Config stored;     // of the model's own files, without what an adapter has changed
    int context;       // the length that it is made for
    int rows;          // of its embedding, once that has room for any new tokens
    int64_t next_seed; // one more than that of the run whose checkpoint it is, or else 0
    bool has_tokenizer;
    bool trained_on_ids; // on rank 0: it is a checkpoint of a run on token ids, and not on bytes
    // Only rank 0 has the rest.
    const char *weights;   // the folder of those files
    const char *tokenizer; // `folder`, unless that is an adapter without one
    const char *base; // for a run that trains adapters: `weights` as an absolute path with no link
    uint64_t hash;    // likewise: of the tensors there
    // It holds what each checkpoint copies from this model, so a save does not need the folder.
    json_t *json; // config.json
    TokenizerFile *tokenizer_files;
    json_t *generation; // the generation_config.json of a tokenizer that came with the data
    FreshRows fresh[2]; // in the embedding, and in a head of its own
} Pretrained;

bool holds_model(const char *folder); // a config and weights
// Collective. A resume needs none of the weights, unless they are a base. `base` may be NULL.
Pretrained pretrained_open(const char *folder, const char *base, bool resumes);
void pretrained_become_base(Pretrained *source);          // on rank 0: fills `base` and `hash`
Safetensors pretrained_weights(const Pretrained *source); // or refuses tensors that do not suit
// Of that many values from the start of each tensor, without any adapter.
uint64_t pretrained_hash(const Pretrained *source, size_t most_values);
// Collective. New adapters start from the seed.
void pretrained_load_weights(Params *params, const Pretrained *source, uint64_t seed);
// Would an adapter that is trained with this config be wrong on its base?
bool pretrained_is_changed(const Pretrained *source, const Config *config);

// All that goes into a checkpoint.
typedef struct {
    int step;
    const Params *params;
    const Config *config;
    int seq_len;
    const Pretrained *source;
    json_t *settings;
    json_t *unvalidated; // the step's line of the log, if its validation is still to come; or NULL
} Snapshot;
const char *model_export(const char *folder, const Snapshot *s); // all but the weights

// ---- fresh_rows.c: rows for tokens that the model has never been trained on ----

// On rank 0: marks the rows past the stored ones, and those of `suspects`, an object from names to
// ids, that are almost zero. Returns the latter as such an object.
json_t *fresh_rows_find(Pretrained *source, json_t *suspects);
void fresh_rows_write(Params *params, const Pretrained *source); // collective, and only once

// ---- checkpoint.c: such a folder, with what a resume needs ----

// Collective. A rank that comes with an `error`, or meets one, writes no more, and returns it. But
// it still takes part in the transfers, so that no other rank is left waiting.
const char *checkpoint_save(const char *folder, const Snapshot *s, const char *error);
// Reads every byte, or without `arrays` only the small files.
const char *checkpoint_verify(json_t **settings, const char *folder, int step, bool arrays);
void checkpoint_load(Params *params, const char *folder);                         // collective
const char *checkpoint_settings(json_t **settings, const char *folder, int step); // only those
json_t *checkpoint_unvalidated(const char *folder); // as in its Snapshot
void checkpoint_protect(const char *folder); // if it is one, from being deleted by its own run
bool checkpoint_is_ours(const char *folder, int step); // this program's, with no link or added file
