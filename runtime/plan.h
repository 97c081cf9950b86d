// --plan: who would own what, and what each way to split would cost.
#pragma once
#include "runtime/options.h"

// window is the first one's tokens, or NULL for one long document.
void plan_print(const Options *o, const int *window);
