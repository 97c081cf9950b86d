// Hugging Face Llama folders. Rank 0 touches the files, and every rank gets the result.
#pragma once
#include "model/params.h"
#include "runtime/disk.h"

// Collective. Refuses by name anything that this trainer would compute differently.
Config huggingface_read_config(const char *folder);
bool huggingface_has_tokenizer(const char *folder);
void huggingface_load_weights(Params *params, const char *folder); // refreshes params too

// What a run inherits from the model that it starts from. It is held in memory, so that a save
// cannot fail because that folder has gone. A new model's is {0}.
enum { COMPANION_FILES = 10 };
typedef struct {
    json_t *config;
    Bytes files[COMPANION_FILES]; // the tokenizer's, mostly; data is NULL where one is missing
    uint64_t hash;                // of a sample of the weights
} Origin;

// The rest is for rank 0 alone.
Origin huggingface_read_origin(const char *folder, const Config *config);
void huggingface_free_origin(Origin *origin);

// Fills a folder that transformers can load. Returns false and leaves the cause in errno.
bool huggingface_save(const char *folder, const Params *params, const json_t *config,
                      const Origin *origin);
