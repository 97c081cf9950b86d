// Models on disk. Rank 0 touches the files. Functions that return text return NULL or a problem.
#pragma once
#include "model/optimizer.h"
#include "runtime/disk.h"

// ---- config_json.c: the config.json of transformers, versions 4 and 5 ----

const char *config_from_json(Config *config,
                             json_t *object); // names what we would compute differently
// The fields of `source`, which is the config.json of --init or NULL, under those of `config`.
json_t *config_to_json(const Config *config, const json_t *source, int seq_len);
json_t *rope_scaling_json(const Rope *rope);

// ---- huggingface.c: the folders that transformers reads and writes ----

// The model that a run starts from. A new model's is {0}.
enum { COMPANION_FILES = 10 };
typedef struct {
    const char *folder;
    Config config;
    bool has_tokenizer;
    // What a checkpoint inherits is held by rank 0, so that a save does not need the folder.
    json_t *json;                 // config.json
    Bytes files[COMPANION_FILES]; // the tokenizer's, mostly; data is NULL where one is missing
    uint64_t hash;                // of a sample of the weights
} Source;

Source source_open(const char *folder);                         // collective; reads only the config
void source_keep(Source *source, const Params *params);         // fills files and hash
void source_load_weights(Params *params, const Source *source); // collective
const char *model_export(const char *folder, const Params *params, const Config *config,
                         int seq_len, const Source *source);

// ---- checkpoint.c: such a folder, with what a resume needs. docs/checkpoints.md has the format.
// ----

// Completes a folder that model_export has filled.
const char *checkpoint_save(const char *folder, const Params *params, const Optimizer *optimizer,
                            int step, json_t *settings);
const char *checkpoint_verify(json_t **settings, const char *folder, int step); // reads every byte
void checkpoint_load(Params *params, Optimizer *optimizer, const char *folder); // collective
bool checkpoint_is_ours(const char *folder, int step); // with no file added since it was saved
