// The bytes that a run will hold and send, from the code that the run itself uses.
#pragma once
#include "model/model.h"
#include "runtime/options.h"

// Per rank. Every rank's is the same.
typedef struct {
    double total;
    double state; // weights, gradients and optimizer, which no split makes smaller
    double sent;  // in one layer's forward pass
} Footprint;

Footprint footprint_of(const Config *config, const Split *split, bool recompute);

// Collective. Refuses a run that cannot fit in memory, with what would help.
void footprint_check(const Options *o, const Split *split, const Device *device);
