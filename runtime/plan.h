// What a run will cost, from the code that the run itself uses.
#pragma once
#include "model/model.h"
#include "runtime/options.h"

// Per rank, in bytes. Every rank's is the same.
typedef struct {
    double total;
    double state; // weights, gradients and optimizer, which no split makes smaller
    double sent;  // in one layer's forward pass
} Footprint;

Footprint plan_footprint(const Config *config, const Split *split, bool recompute);

// Collective. Refuses a run that cannot fit in memory, with what would help.
void plan_check_fit(const Options *o, const Split *split, const Device *device);

// --plan. window is the first one's tokens, or NULL for one long document.
void plan_print(const Options *o, const int *window);

// Forward and backward over one sequence, counted as is usual: 6 for each weight and token, and
// 3.5 times the forward pass for the unmasked pairs of attention. Recomputation does not count.
double plan_flops(const Model *m, const int *window);
