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
    g->report = memory_take(memory, report_bytes(g));
}

// The sums that cross ranks, from an offset on.
static SumType type_of(const Gradients *g) { return g->slices ? SUM_INT64 : SUM_FLOAT; }
static void *sums_in(const Gradients *g, const Arrays *a, size_t at) {
    return g->slices ? (void *)(a->fixed + at) : a->grad + at;
}

static bool has_gradients(const Unit *u) { return u->trained && u->mine; }

void gradients_clear(Gradients *g, int sequences) {
    const Params *p = g->params;
    device_zero(g->report, report_bytes(g));
    for (const Unit *u = p->units; u < p->units + p->unit_count; u++) {
        if (!has_gradients(u)) continue;
        device_zero(u->own.grad, u->mine * sizeof(float));
        if (g->slices) device_zero(u->own.fixed, u->mine * sizeof(int64_t));
    }
    // A sum has at most two terms (in a tied matrix) per slice and sequence, and must stay in 2^63.
    g->limit = 0x1p62 / FIXED_ONE / ((double)MAX(g->slices, 1) * sequences);
}

static void commit_range(Gradients *g, int unit, size_t at, size_t count) {
    const Arrays *a = params_whole(g->params, unit);
    if (g->slices && count && unit_of(g->params, unit)->trained)
        fixed_add(a->fixed + at, &g->report->out_of_range, a->grad + at, count, g->limit);
}

void gradients_commit(Gradients *g, Weight w) {
    size_t parts = w.adapter.parts;
    commit_range(g, w.unit, w.offset, (size_t)w.out * w.in);
    commit_range(g, ADAPTERS, w.adapter_at, (parts * w.in + w.out) * w.adapter.rank);
}

// ---- Across ranks ----

// Starts to add this rank's part of a unit to that of its replicas, at the step's last sequence. A
// tied head waits for the embedding, which adds to the same gradient.
static void sum_over_replicas(Gradients *g, int unit) {
    const Params *p = g->params;
    if (g->last && unit < p->unit_count)
        comm_all_reduce(sums_in(g, &p->units[unit].own, 0), p->units[unit].mine, type_of(g),
                        AMONG_REPLICAS);
}

// A rank that keeps whole units on its host brings a unit's sums to the slot, and takes them back
// afterwards. The ops then add in the same order as if the sums had stayed on the device.
static void move_sums(Gradients *g, int unit, bool to_host) {
    const Unit *u = unit_of(g->params, unit);
    if (!u->trained || !u->on_host || u->sharded) return;
    device_copy_start(sums_in(g, params_whole(g->params, unit), 0), sums_in(g, &u->own, 0),
                      u->count * sum_bytes(type_of(g)), to_host);
    comm_follow_copies();
}

void gradients_fetch(Gradients *g, int unit) { move_sums(g, unit, false); }

// With --fsdp a unit takes two calls: one starts its reduce-scatter within the group, and the next
// adds the result to this rank's part.
void gradients_open(Gradients *g, int unit) {
    const Params *p = g->params;
    comm_wait();
    if (g->scattered != NO_UNIT) {
        const Unit *u = unit_of(p, g->scattered);
        add_sums(sums_in(g, &u->own, 0),
                 sums_in(g, params_whole(p, g->scattered), p->group.index * u->part), u->mine,
                 type_of(g));
        sum_over_replicas(g, g->scattered);
        g->scattered = NO_UNIT;
    }
    if (g->open != NO_UNIT && unit_of(p, g->open)->sharded) {
        comm_scatter_sum(sums_in(g, params_whole(p, g->open), 0), unit_of(p, g->open)->part,
                         type_of(g));
        g->scattered = g->open;
    } else if (g->open != NO_UNIT) {
        move_sums(g, g->open, true);
        sum_over_replicas(g, g->open);
    }
    if (unit > EMBEDDING) gradients_fetch(g, unit - 1);
    g->open = unit != NO_UNIT && unit_of(p, unit)->trained ? unit : NO_UNIT;
    if (g->open != NO_UNIT && unit_of(p, unit)->sharded)
        device_zero(sums_in(g, params_whole(p, unit), 0),
                    p->group.size * unit_of(p, unit)->part * sum_bytes(type_of(g)));
}

void gradients_flush(Gradients *g) {
    while (g->open != NO_UNIT || g->scattered != NO_UNIT) gradients_open(g, NO_UNIT);
}

// One rank of the group fills each block's square, and the others leave it zero. So a sum of their
// bits gathers them exactly, and the norm does not depend on the group.
static void finish_and_square(Gradients *g) {
    const Params *p = g->params;
    double *squares = (double *)(g->report->losses + g->rows);
    for (const Unit *u = p->units; u < p->units + p->unit_count; u++) {
        if (!has_gradients(u)) continue;
        if (g->slices) fixed_to_float(u->own.grad, u->own.fixed, u->mine);
        if (u->sharded || p->group.index == 0)
            block_squares(squares + u->first_block, u->own.grad, u->mine, NORM_BLOCK);
    }
    comm_all_reduce(squares, p->blocks, SUM_INT64, AMONG_GROUP);
    comm_wait();
}

Totals gradients_reduce(Gradients *g) {
    trace_compute("gradients");
    for (const Unit *u = g->params->units; u < g->params->units + EMBEDDING; u++)
        if (has_gradients(u))
            comm_all_reduce(sums_in(g, &u->own, 0), u->count, type_of(g), AMONG_ALL);
    comm_wait();
    finish_and_square(g);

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
