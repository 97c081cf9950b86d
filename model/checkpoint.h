// One checkpoint: a Hugging Face folder, and beside it
//   adamw.mean, adamw.variance   safetensors files with the tensors' names and shapes
//   state.json                   the format's version, the step, and the run's settings
//   checksums.json               one for each of the other files
// The place in the data follows from the step. All but checkpoint_load are for rank 0 alone.
#pragma once
#include "model/huggingface.h"
#include "model/optimizer.h"

// Completes a folder that huggingface_save has filled. Returns false and leaves the cause in errno.
bool checkpoint_save(const char *folder, const Params *params, const Optimizer *optimizer, int step,
                     json_t *settings);

// Reads every byte. Returns NULL and the settings that were saved, or a problem.
const char *checkpoint_verify(json_t **settings, const char *folder, int step);

void checkpoint_load(Params *params, Optimizer *optimizer, const char *folder); // collective

// Did checkpoint_save write this folder for this step, and every file in it?
bool checkpoint_is_ours(const char *folder, int step);
