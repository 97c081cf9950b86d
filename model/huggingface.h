// Hugging Face Llama folders. Rank 0 touches the files, and every rank gets the result.
#pragma once
#include "model/params.h"

// Collective. Refuses by name anything that this trainer would compute differently.
Config huggingface_read_config(const char *folder);
bool huggingface_has_tokenizer(const char *folder);
void huggingface_load_weights(Params *params, const char *folder); // refreshes params too
