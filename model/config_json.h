// Config to and from the config.json of transformers, versions 4 and 5.
#pragma once
#include "model/config.h"
#include "runtime/disk.h"

// Returns NULL, or a problem that names what this trainer would compute differently.
const char *config_from_json(Config *config, json_t *object);

// The fields of `source`, which is the config.json of --init or NULL, under those of `config`.
json_t *config_to_json(const Config *config, const json_t *source, int seq_len);
json_t *rope_scaling_json(const Rope *rope);
