// The sums of a step, over slices, sequences and ranks: each parameter's gradient, and the loss.
#pragma once
#include "model/params.h"
#include "model/update.h"

// The ops add to a unit's `grad`. With --bitwise, that holds only what one slice has added, and a
// commit moves it into `fixed`, whose integer sums do not depend on their order.
typedef struct {
    const Params *params;
    int slices;  // of a sequence under --bitwise, or 0 for plain float sums
    float limit; // on one term, so that no sum can wrap
    int rows;    // of this rank
    struct Report {
        int64_t out_of_range;
        int64_t losses[]; // [rows] in fixed point, and then the gradient's squares[params.blocks]
    } * report;           // all that the host needs to know of a step

    bool last;           // is this sequence the step's last? Set it before its backward pass.
    int open, scattered; // the unit that the ops add to, and one being reduce-scattered; or NO_UNIT
} Gradients;

typedef struct {
    float loss, grad_norm; // the loss is infinite if any term did not fit in fixed point
} Totals;

void gradients_reserve(Gradients *g, const Params *params, const Split *split, Memory *memory);

// `sequences` is how many will be summed, over all ranks.
void gradients_clear(Gradients *g, int sequences);

// Starts to bring a unit's sums from the host, if they are there. Only the head needs this call.
void gradients_fetch(Gradients *g, int unit);
// Call before the ops add to another unit, from the head down. It waits for all transfers, and
// starts to sum the last unit over the ranks, which then runs beside the ops.
void gradients_open(Gradients *g, int unit);
void gradients_flush(Gradients *g); // call after the last unit

// Call when the weight's gradient and its adapter's hold all that one slice adds to them.
void gradients_commit(Gradients *g, Weight w);

Totals gradients_reduce(Gradients *g); // finishes the sums over all ranks, and waits for them
