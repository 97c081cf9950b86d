// Models on disk. Rank 0 touches the files. Functions that return text return NULL or a problem.
#pragma once
#include "backend/host/disk.h"
#include "model/params.h"

// ---- config_json.c: the config.json of transformers, versions 4 and 5 ----

// Any field that transformers would compute differently from this program is a problem.
const char *config_from_json(Config *config, json_t *object);
// The fields of `source`, which is the config.json of --init or NULL, under those of `config`.
json_t *config_to_json(const Config *config, const json_t *source, int seq_len);
json_t *rope_scaling_json(const Rope *rope);
json_t *rope_unknown_keys(const json_t *object); // of its scaling, with their values; or NULL

// ---- tokenizer_files.c: a model's tokenizer, chat templates and generation_config.json ----

typedef struct {
    char *name;
    Bytes bytes;
} TokenizerFile; // a list of them ends with one that has no name

Paths model_files(const char *folder); // all names in it, and in its folder of chat templates
bool holds_tokenizer(const char *folder);
// Reads a folder's files into memory, with any length limit raised to seq_len, or refuses them.
TokenizerFile *tokenizer_files_read(const char *folder, int seq_len);
const char *tokenizer_files_write(const TokenizerFile *files, const char *folder);
void raise_limits(json_t *config, int seq_len);

// The fingerprint that prepare.py would record for the folder's tokenizer.json.
const char *vocabulary_fingerprint(uint64_t *sum, const char *folder, int doc_token);

// ---- huggingface.c: the folders that transformers reads and writes ----

// The model that a run starts from. A new model's is {0}.
typedef struct {
    const char *folder;
    Config config;
    bool has_tokenizer;
    bool trained_on_ids; // on rank 0: it is a checkpoint of a run on token ids, and not on bytes
    // Rank 0 holds what each checkpoint copies from this model, so a save does not need the folder.
    json_t *json; // config.json
    TokenizerFile *tokenizer_files;
    json_t *generation; // the generation_config.json of a tokenizer that came with the data
    uint64_t hash;      // of a sample of the weights
} Pretrained;

bool holds_model(const char *folder);           // a config and weights
Pretrained pretrained_open(const char *folder); // collective; reads only the config
void pretrained_keep(Pretrained *source, const Params *params, int seq_len); // on rank 0
void pretrained_load_weights(Params *params, const Pretrained *source);      // collective

// All that goes into a checkpoint.
typedef struct {
    int step;
    const Params *params;
    const Config *config;
    int seq_len;
    const Pretrained *source;
    json_t *settings;
} Snapshot;
const char *model_export(const char *folder, const Snapshot *s); // all but the weights

// ---- checkpoint.c: such a folder, with what a resume needs ----

// Collective. A rank that comes with an `error`, or meets one, writes no more, and returns it. But
// it still takes part in the transfers, so that no other rank is left waiting.
const char *checkpoint_save(const char *folder, const Snapshot *s, const char *error);
const char *checkpoint_verify(json_t **settings, const char *folder, int step); // reads every byte
void checkpoint_load(Params *params, const char *folder);                       // collective
const char *checkpoint_settings(json_t **settings, const char *folder, int step); // only those
bool checkpoint_is_ours(const char *folder, int step); // this program's, with no link or added file
