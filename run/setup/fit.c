// How a run fits in memory. The run, --plan and the advice all choose from one table.
#include "run/setup/setup.h"

// From the fastest to the most frugal. Those that hold less on the host than the one before them
// are taken only where the host is short too.
static const Way WAYS[] = {
    {.recompute = false},
    {.recompute = true},
    {.recompute = true, .offload = true},
    {.recompute = true, .offload = true, .optimizer_on_host = true},
    {.recompute = true, .optimizer_on_host = true},
    {.recompute = true, .offload = true, .optimizer_on_host = true, .weights_on_host = true},
    {.recompute = true, .optimizer_on_host = true, .weights_on_host = true},
    {.recompute = true, .repeats_attention = true},
    {.recompute = true, .repeats_attention = true, .offload = true},
    {.recompute = true, .repeats_attention = true, .offload = true, .optimizer_on_host = true},
    {.recompute = true,
     .repeats_attention = true,
     .offload = true,
     .optimizer_on_host = true,
     .weights_on_host = true},
};

// The flags set the least that is given up. A CPU gains nothing by moving data to the host.
// Replicas would have to sum their gradients through their hosts, so there must be none.
static bool is_allowed(const Workload *w, Way way) {
    if ((w->recompute && !way.recompute) || (w->offload && !way.offload)) return false;
    if (way.weights_on_host && w->split.fsdp < w->ranks) return false;
    return backend.is_gpu || (way.offload == w->offload && !way.optimizer_on_host);
}

static Fit try_way(const Workload *w, Way way) {
    if (!w->schedule.steps)
        way = (Way){.forward_only = true, .weights_on_host = way.weights_on_host};
    Split split = split_make(&w->split, w->config.kv_heads, w->ranks, 0);
    return (Fit){way, .need = footprint_of(&w->config, split, way)};
}

// The smallest group that leaves each rank's share within a quarter of its card.
int fit_fsdp(Workload w) {
    if (w.leeway.fsdp) return w.leeway.fsdp == MAX_RANKS ? w.ranks : w.leeway.fsdp;
    if (!w.leeway.card_bytes) return 1;
    const int groups[] = {1, w.leeway.ranks_per_host};
    for (int i = 0; i < COUNT(groups); i++) {
        if (w.ranks % groups[i]) continue;
        w.split.fsdp = groups[i];
        if (try_way(&w, WAYS[0]).need.share <= w.leeway.card_bytes / 4) return groups[i];
    }
    return w.ranks;
}

Fit fit_choose(Workload w, Room room) {
    Fit f = {0};
    for (int i = 0; i < COUNT(WAYS) && !f.fits; i++) {
        if (!is_allowed(&w, WAYS[i])) continue;
        f = try_way(&w, WAYS[i]);
        f.fits = f.need.total <= room.device && f.need.host * room.ranks_per_host <= room.host &&
                 f.need.total + f.need.host <= room.both;
    }
    return f;
}

int fit_longest(Workload w, Room room) {
    int longest = 0;
    for (int jump = MAX_SEQ_LEN; jump > 0; jump /= 2) {
        w.split.seq_len = longest + jump;
        if (w.split.seq_len <= MAX_SEQ_LEN && fit_choose(w, room).fits) longest += jump;
    }
    return longest;
}
