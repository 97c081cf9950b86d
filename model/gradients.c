// Every rank holds a share of each sum, already scaled, so ranks add up and nothing is averaged.
#include "model/gradients.h"

#include "model/update.h"
#include "runtime/trace.h"

void gradients_reserve(Gradients *g, const Params *p, int bitwise_shards, bool differentiate,
                       Memory *memory) {
    *g = (Gradients){.params = p, .shards = bitwise_shards};
    size_t count = differentiate ? p->held + 2 * p->slot : 0;
    TAKE(memory, g->values, count, 1);
    TAKE(memory, g->totals, TOTAL_COUNT, 1);
    TAKE(memory, g->squares, differentiate ? p->blocks : 0, 1);
    if (!g->shards) return;
    TAKE(memory, g->fixed, count, 1);
    TAKE(memory, g->fixed_totals, TOTAL_COUNT, 1);
    if (memory->allocate && count) device_zero(g->values, count * sizeof *g->values);
}

// The sums that cross ranks, from an offset on.
static SumType type_of(const Gradients *g) { return g->shards ? SUM_INT64 : SUM_FLOAT; }
static void *sums_at(const Gradients *g, size_t at) {
    return g->shards ? (void *)(g->fixed + at) : g->values + at;
}

void gradients_clear_loss(Gradients *g, int sequences) {
    device_zero(g->totals, TOTAL_COUNT * sizeof *g->totals);
    if (!g->shards) return;
    device_zero(g->fixed_totals, TOTAL_COUNT * sizeof *g->fixed_totals);
    // A sum has at most two terms (in a tied matrix) per shard and sequence, and must stay in 2^63.
    g->limit = 0x1p62 / FIXED_ONE / ((double)g->shards * sequences);
}

void gradients_clear(Gradients *g, int sequences) {
    gradients_clear_loss(g, sequences);
    device_zero(g->values, g->params->held * sizeof *g->values);
    if (g->shards) device_zero(g->fixed, g->params->held * sizeof *g->fixed);
}

void gradients_commit(Gradients *g, Weight w) {
    size_t at = params_place(g->params, w);
    if (g->shards)
        fixed_add(g->fixed + at, g->fixed_totals + TOTAL_OUT_OF_RANGE, g->values + at,
                  (size_t)w.out * w.in, g->limit);
}

void gradients_commit_loss(Gradients *g) {
    if (g->shards)
        fixed_add(g->fixed_totals, g->fixed_totals + TOTAL_OUT_OF_RANGE, g->totals, 1, g->limit);
}

// ---- Across ranks ----

// This rank's part now holds its group's sum. A tied head is not complete before the embedding is.
static void sum_over_groups(Gradients *g, int unit) {
    const Params *p = g->params;
    if (g->last && !(p->tied && unit == p->head.unit))
        comm_all_reduce(sums_at(g, p->units[unit].at), p->units[unit].mine, type_of(g),
                        AMONG_TWINS);
}

void gradients_open(Gradients *g, int unit) {
    const Params *p = g->params;
    comm_wait();
    if (g->scattered) {
        const Unit *u = &p->units[g->scattered];
        add_sums(sums_at(g, u->at),
                 sums_at(g, params_slot(p, g->scattered) + p->group.index * u->part), u->mine,
                 type_of(g));
        sum_over_groups(g, g->scattered);
    }
    g->scattered = p->units[g->open].shared ? g->open : VECTORS;
    if (g->scattered)
        comm_scatter_sum(sums_at(g, params_slot(p, g->open)), p->units[g->open].part, type_of(g));
    else if (g->open)
        sum_over_groups(g, g->open);
    g->open = unit;
    if (p->units[unit].shared)
        device_zero(sums_at(g, params_slot(p, unit)),
                    p->group.size * p->units[unit].part * sum_bytes(type_of(g)));
}

static void reduce_totals(Gradients *g) {
    trace_compute("gradients");
    comm_all_reduce(g->shards ? (void *)g->fixed_totals : g->totals, TOTAL_COUNT, type_of(g),
                    AMONG_ALL);
    comm_wait();
    if (g->shards) fixed_to_float(g->totals, g->fixed_totals, TOTAL_COUNT);
}

// The host has run ahead of the device until here.
static Totals read_totals(const Gradients *g) {
    float totals[TOTAL_COUNT];
    device_download(totals, g->totals, sizeof totals);
    return (Totals){totals[TOTAL_LOSS], totals[TOTAL_NORM], totals[TOTAL_OUT_OF_RANGE] != 0};
}

// One rank of the group fills each block's square, and the others leave it zero. So a sum of their
// bits gathers them exactly, and the norm does not depend on the group.
static void take_norm(Gradients *g) {
    const Params *p = g->params;
    device_zero(g->squares, p->blocks * sizeof *g->squares);
    for (const Unit *u = p->units; u < p->units + p->unit_count - p->tied; u++)
        if (u->shared || p->group.index == 0)
            block_squares(g->squares + u->first_block, g->values + u->at, u->mine, NORM_BLOCK);
    comm_all_reduce(g->squares, p->blocks, SUM_INT64, AMONG_GROUP);
    comm_wait();
    root_of_sum(g->totals + TOTAL_NORM, g->squares, p->blocks);
}

Totals gradients_reduce(Gradients *g) {
    comm_all_reduce(sums_at(g, 0), g->params->units[VECTORS].count, type_of(g), AMONG_ALL);
    reduce_totals(g);
    if (g->shards) fixed_to_float(g->values, g->fixed, g->params->held);
    take_norm(g);
    return read_totals(g);
}

Totals gradients_reduce_loss(Gradients *g) {
    reduce_totals(g);
    return read_totals(g);
}
