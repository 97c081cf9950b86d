#include "model/gradients.h"

#include "model/update.h"
#include "runtime/comm.h"
#include "runtime/trace.h"

void gradients_reserve(Gradients *g, size_t count, int bitwise_shards, Memory *memory) {
    *g = (Gradients){.count = count, .shards = bitwise_shards};
    TAKE(memory, g->values, count + TAIL_COUNT, 1);
    if (g->shards) TAKE(memory, g->fixed, count + TAIL_COUNT, 1);
    TAKE(memory, g->partials, L2_PARTIALS, 1);
}

void gradients_clear(Gradients *g, int sequences) {
    device_zero(g->values, (g->count + TAIL_COUNT) * sizeof *g->values);
    if (!g->shards) return;
    device_zero(g->fixed, (g->count + TAIL_COUNT) * sizeof *g->fixed);
    // A sum has at most two terms (in a tied matrix) per shard and sequence, and must stay in 2^63.
    g->limit = 0x1p62 / FIXED_ONE / ((double)g->shards * sequences);
}

void gradients_commit(Gradients *g, size_t offset, size_t count) {
    if (!g->shards) return;
    int64_t *out_of_range = g->fixed + g->count + TAIL_OUT_OF_RANGE;
    fixed_add(g->fixed + offset, out_of_range, g->values + offset, count, g->limit);
}

// Every rank holds a share of each sum, already scaled, so ranks add up and nothing is averaged.
static void all_reduce_from(Gradients *g, size_t offset) {
    size_t count = g->count + TAIL_COUNT - offset;
    trace_compute("gradients");
    if (g->shards) {
        comm_all_reduce(g->fixed + offset, count, SUM_INT64);
        fixed_to_float(g->values + offset, g->fixed + offset, count);
    } else {
        comm_all_reduce(g->values + offset, count, SUM_FLOAT);
    }
}

// The host has run ahead of the device until here.
static Totals read_totals(const Gradients *g) {
    float tail[TAIL_COUNT];
    device_download(tail, g->values + g->count, sizeof tail);
    return (Totals){tail[TAIL_LOSS], tail[TAIL_NORM], tail[TAIL_OUT_OF_RANGE] != 0};
}

Totals gradients_reduce(Gradients *g) {
    all_reduce_from(g, 0);
    l2_norm(g->values + g->count + TAIL_NORM, g->partials, g->values, g->count);
    return read_totals(g);
}

Totals gradients_reduce_loss(Gradients *g) {
    all_reduce_from(g, g->count);
    return read_totals(g);
}
