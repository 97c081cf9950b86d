#include "runtime/footprint.h"

#include <stdio.h>

#include "runtime/ranks.h"
#include "runtime/report.h"

Footprint footprint_of(const Config *config, const Split *split, bool recompute) {
    Model m = {.config = *config,
               .split = *split,
               .params = params_describe(config),
               .recompute = recompute};
    Optimizer optimizer;
    Memory state = {0}, model = {0};
    optimizer_plan(&optimizer, &m.params, &state);
    model_plan(&m, &model);
    double total = state.bytes + model.bytes;
    params_plan(&m.params, &state);
    gradients_plan(&m.grads, m.params.count, split->bitwise, &state);
    params_free(&m.params);
    return (Footprint){total, state.bytes, attention_bytes_sent(&m.attention)};
}

// The least CP degree, among doublings of this one, at which a ring with --recompute fits; or 0.
static int degree_that_fits(const Options *o, int degree, double room) {
    SplitRequest request = o->split;
    request.method = ATTENTION_RING;
    request.dp = 1;
    request.ulysses_degree = request.chunk = 0;
    for (degree *= 2; degree <= MAX_RANKS; degree *= 2) {
        if (request.bitwise) request.bitwise = round_up(request.bitwise, degree);
        Split split = split_make(&request, o->config.kv_heads, degree, 0);
        if (footprint_of(&o->config, &split, true).total <= room) return degree;
    }
    return 0;
}

void footprint_check(const Options *o, const Split *split, const Device *device) {
    Footprint need = footprint_of(&o->config, split, o->recompute);
    double room = (double)device->free_bytes / device->sharers;
    if (need.total > room) {
        double least = footprint_of(&o->config, split, true).total;
        int degree = degree_that_fits(o, split->ring.size * split->ulysses.size, room);
        char advice[256];
        if (need.state > room)
            snprintf(advice, sizeof advice,
                     "every rank holds the whole model and optimizer (%s), so more ranks will not "
                     "help: use a smaller model%s%s",
                     bytes_text(need.state).text, split->bitwise ? ", or no --bitwise" : "",
                     device->sharers > 1 ? ", or fewer ranks on one device" : "");
        else if (least <= room)
            snprintf(advice, sizeof advice, "--recompute would need %s per rank",
                     bytes_text(least).text);
        else if (degree)
            snprintf(advice, sizeof advice,
                     "use a shorter --seq-len, or --recompute and a CP degree of %d as a ring%s, "
                     "with this much memory for each rank (see --plan)",
                     degree,
                     split->bitwise % degree ? " (which --bitwise must be a multiple of)" : "");
        else
            snprintf(advice, sizeof advice, "use a shorter --seq-len or a smaller model");
        refuse("this run needs %s (%.0f bytes) for %d rank%s on one device of %s, and %s (%zu "
               "bytes) is free; %s",
               bytes_text(need.total * device->sharers).text, need.total * device->sharers,
               device->sharers, device->sharers == 1 ? "" : "s", world.host,
               bytes_text(device->free_bytes).text, device->free_bytes, advice);
    }
    ranks_agree();
}
