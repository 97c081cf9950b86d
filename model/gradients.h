// The sums of a step, over slices, sequences and ranks: each parameter's gradient, and the loss.
#pragma once
#include "model/params.h"

// These follow the gradients in the same array, so that one all-reduce carries everything.
enum { TAIL_LOSS, TAIL_OUT_OF_RANGE, TAIL_NORM, TAIL_COUNT };

typedef struct {
    size_t count;  // of parameters
    int shards;    // of --bitwise, or 0 for plain float sums
    float *values; // [count + TAIL_COUNT] the ops add to this
    // With --bitwise, `values` holds one slice's term at a time, which is then moved in here.
    int64_t *fixed;   // [count + TAIL_COUNT]
    float limit;      // on one term, so that no sum can wrap
    double *partials; // [L2_PARTIALS]
} Gradients;

typedef struct {
    float loss, grad_norm;
    bool out_of_range; // a term did not fit in fixed point, so the sums are wrong
} Totals;

void gradients_reserve(Gradients *g, size_t count, int bitwise_shards, Memory *memory);
void gradients_clear(Gradients *g, int sequences); // how many will be summed, over all ranks

// Call when values[offset .. offset + count) holds all that one slice adds to it.
void gradients_commit(Gradients *g, size_t offset, size_t count);

// Sum over all ranks and wait for the result: everything, or the loss alone.
Totals gradients_reduce(Gradients *g);
Totals gradients_reduce_loss(Gradients *g);
