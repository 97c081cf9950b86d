// A run's settings, as run.json and every checkpoint record them, and which of them may change.
#pragma once
#include "data/tokens.h"
#include "model/huggingface.h"

json_t *settings_json(const Options *options, const Split *split, const Tokens *data,
                      const Origin *origin);

// Refuses a resume from `checkpoint` that would change the maths. Notes the changes it allows.
void settings_compare(const json_t *saved, const json_t *now, const char *checkpoint);
