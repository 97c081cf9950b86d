// Each token's loss is already divided by the step's number of targets. So ranks only add up their
// gradients, and never average them.
#include "model/gradients.h"

#include "backend/trace.h"

static size_t report_bytes(const Gradients *g) {
    return sizeof(int64_t) * (1 + g->rows) + sizeof(double) * g->params->blocks;
}

void gradients_reserve(Gradients *g, const Params *p, const Split *split, Memory *memory) {
    *g = (Gradients){p, split->fixed_slices, .rows = split->rows, .open = NO_UNIT,
                     .scattered = NO_UNIT};
    size_t count = p->held + 2 * p->slot;
    TAKE(memory, g->values, count, 1);
    TAKE(memory, g->fixed, g->slices ? count : 0, 1);
    g->report = memory_take(memory, report_bytes(g));
    if (g->fixed) device_zero(g->values, count * sizeof *g->values);
}

// The sums that cross ranks, from an offset on.
static SumType type_of(const Gradients *g) { return g->slices ? SUM_INT64 : SUM_FLOAT; }
static void *sums_at(const Gradients *g, size_t at) {
    return g->slices ? (void *)(g->fixed + at) : g->values + at;
}

void gradients_clear(Gradients *g, int sequences) {
    device_zero(g->report, report_bytes(g));
    device_zero(sums_at(g, 0), g->params->held * sum_bytes(type_of(g)));
    if (g->slices) device_zero(g->values, g->params->held * sizeof *g->values);
    // A sum has at most two terms (in a tied matrix) per slice and sequence, and must stay in 2^63.
    g->limit = 0x1p62 / FIXED_ONE / ((double)MAX(g->slices, 1) * sequences);
}

void gradients_commit(Gradients *g, Weight w) {
    size_t at = params_place(g->params, w), count = (size_t)w.out * w.in;
    if (g->slices)
        fixed_add(g->fixed + at, &g->report->out_of_range, g->values + at, count, g->limit);
}

// ---- Across ranks ----

// Starts to add this rank's part of a unit to that of its replicas, at the step's last sequence. A
// tied head waits for the embedding, which adds to the same gradient.
static void sum_over_replicas(Gradients *g, int unit) {
    const Params *p = g->params;
    if (g->last && !(p->tied && unit == head_unit(p)))
        comm_all_reduce(sums_at(g, p->units[unit].at), p->units[unit].mine, type_of(g),
                        AMONG_REPLICAS);
}

static bool is_shared(const Params *p, int unit) {
    return unit != NO_UNIT && p->units[unit].shared;
}

// With --fsdp a unit takes two calls: one starts its reduce-scatter within the group, and the next
// adds the result to this rank's part.
void gradients_open(Gradients *g, int unit) {
    const Params *p = g->params;
    comm_wait();
    if (g->scattered != NO_UNIT) {
        const Unit *u = &p->units[g->scattered];
        add_sums(sums_at(g, u->at),
                 sums_at(g, params_slot(p, g->scattered) + p->group.index * u->part), u->mine,
                 type_of(g));
        sum_over_replicas(g, g->scattered);
    }
    g->scattered = is_shared(p, g->open) ? g->open : NO_UNIT;
    if (g->scattered != NO_UNIT)
        comm_scatter_sum(sums_at(g, params_slot(p, g->open)), p->units[g->open].part, type_of(g));
    else if (g->open != NO_UNIT)
        sum_over_replicas(g, g->open);
    g->open = unit;
    if (is_shared(p, unit))
        device_zero(sums_at(g, params_slot(p, unit)),
                    p->group.size * p->units[unit].part * sum_bytes(type_of(g)));
}

void gradients_flush(Gradients *g) {
    while (g->open != NO_UNIT || g->scattered != NO_UNIT) gradients_open(g, NO_UNIT);
}

// One rank of the group fills each block's square, and the others leave it zero. So a sum of their
// bits gathers them exactly, and the norm does not depend on the group.
static void take_squares(Gradients *g) {
    const Params *p = g->params;
    double *squares = (double *)(g->report->losses + g->rows);
    for (const Unit *u = p->units; u < p->units + own_units(p); u++)
        if (u->shared || p->group.index == 0)
            block_squares(squares + u->first_block, g->values + u->at, u->mine, NORM_BLOCK);
    comm_all_reduce(squares, p->blocks, SUM_INT64, AMONG_GROUP);
    comm_wait();
}

Totals gradients_reduce(Gradients *g) {
    trace_compute("gradients");
    comm_all_reduce(sums_at(g, 0), g->params->units[VECTORS].count, type_of(g), AMONG_ALL);
    comm_wait();
    if (g->slices) fixed_to_float(g->values, g->fixed, g->params->held);
    take_squares(g);

    struct Report *host = host_resize(NULL, 1, report_bytes(g));
    device_download(host, g->report, report_bytes(g)); // the only wait for the device in a step
    int64_t sums[] = {0, host->out_of_range};
    double squares = 0;
    for (int row = 0; row < g->rows; row++) sums[0] += host->losses[row];
    for (size_t i = 0; i < g->params->blocks; i++)
        squares += ((double *)(host->losses + g->rows))[i];
    free(host);
    ranks_sum(sums, 2);
    return (Totals){sums[1] ? INFINITY : (double)sums[0] / FIXED_ONE, sqrt(squares)};
}
