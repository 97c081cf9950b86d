// Models on disk. Rank 0 touches the files. Functions that return text return NULL or a problem.
#pragma once
#include "model/params.h"
#include "runtime/disk.h"

// ---- config_json.c: the config.json of transformers, versions 4 and 5 ----

const char *config_from_json(Config *config,
                             json_t *object); // names what we would compute differently
// The fields of `source`, which is the config.json of --init or NULL, under those of `config`.
json_t *config_to_json(const Config *config, const json_t *source, int seq_len);
json_t *rope_scaling_json(const Rope *rope);

// ---- companions.c: the files beside a model's weights, which are mostly its tokenizer's ----

typedef struct {
    char *name;
    Bytes bytes;
} Companion;
typedef struct {
    Companion *files;
    int count;
} Companions;

Paths model_files(const char *folder); // all names in it, and in its folder of chat templates
bool holds_tokenizer(const char *folder);
// Adds a folder's companions, with no length limit below seq_len, or refuses them.
void companions_keep(Companions *kept, const char *folder, int seq_len);
const char *companions_write(const Companions *kept, const char *folder);
void raise_limits(json_t *config, int seq_len);

// Of a tokenizer.json: the fingerprint that prepare.py would record, and how many ids it has.
typedef struct {
    uint64_t fingerprint;
    int ordinary, size; // without the special tokens, and with them
} Vocabulary;
const char *vocabulary_read(Vocabulary *vocabulary, const char *folder, int doc_token);

// ---- huggingface.c: the folders that transformers reads and writes ----

// The model that a run starts from. A new model's is {0}.
typedef struct {
    const char *folder;
    Config config;
    bool has_tokenizer;
    // What a checkpoint inherits is held by rank 0, so that a save does not need the folder.
    json_t *json; // config.json
    Companions companions;
    json_t *special_ids; // from source_adopt_tokenizer
    uint64_t hash;       // of a sample of the weights
} Source;

bool holds_model(const char *folder);   // a config and weights
Source source_open(const char *folder); // collective; reads only the config
void source_keep(Source *source, const Params *params, int seq_len); // fills companions and hash
void source_adopt_tokenizer(Source *source, const char *folder, int seq_len);
void source_load_weights(Params *params, const Source *source); // collective
const char *model_export(const char *folder, const Params *params, const Config *config,
                         int seq_len, const Source *source);

// ---- checkpoint.c: such a folder, with what a resume needs ----

// Completes a folder that model_export has filled.
const char *checkpoint_save(const char *folder, const Params *params, int step, json_t *settings);
const char *checkpoint_verify(json_t **settings, const char *folder, int step); // reads every byte
void checkpoint_load(Params *params, const char *folder);                       // collective
bool checkpoint_is_ours(const char *folder, int step); // with no file added since it was saved
