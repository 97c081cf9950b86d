// How a run fits in memory. The run, --plan and the advice all choose from one table.
#include "run/setup/setup.h"

// From the fastest to the most frugal. The fourth takes the least of a device, so a GPU comes to
// those after it only where the host is short too.
static const Way WAYS[] = {
    {.recompute = false},
    {.recompute = true},
    {.recompute = true, .offload = true},
    {.recompute = true, .offload = true, .optimizer_on_host = true},
    {.recompute = true, .optimizer_on_host = true},
    {.recompute = true, .repeats_attention = true},
    {.recompute = true, .repeats_attention = true, .offload = true},
    {.recompute = true, .repeats_attention = true, .offload = true, .optimizer_on_host = true},
};

// The flags set the least that is given up. A CPU gains nothing by moving data to the host.
static bool is_allowed(const Workload *w, Way way) {
    if ((w->recompute && !way.recompute) || (w->offload && !way.offload)) return false;
    return backend.is_gpu || (way.offload == w->offload && !way.optimizer_on_host);
}

Fit fit_choose(Workload w, Room room) {
    Split split = split_make(&w.split, w.config.kv_heads, w.ranks, 0);
    Fit f = {0};
    for (int i = 0; i < COUNT(WAYS) && !f.fits; i++) {
        if (!is_allowed(&w, WAYS[i])) continue;
        f.way = w.schedule.steps ? WAYS[i] : (Way){.forward_only = true};
        f.need = footprint_of(&w.config, split, f.way);
        f.fits = f.need.total <= room.device && f.need.host <= room.host &&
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

// The least host memory for each rank with which the workload fits, or infinity if none will do.
static double least_host(Workload w, Room room) {
    double least = INFINITY;
    for (;;) {
        room.host = nextafter(least, -1);
        Fit f = fit_choose(w, room);
        if (!f.fits) return least;
        least = f.need.host;
    }
}

// Each flag is tried before it is named.
Text fit_advice(Workload w, Room room) {
    Workload spread = w;
    spread.split.fsdp = w.ranks;
    double host_gib = ceil(least_host(w, room) * room.ranks_per_host / GIB);
    int longest = fit_longest(w, room);
    return text_of("use %s%s%sa smaller model; more ranks%s may do too",
                   text_if(fit_choose(spread, room).fits, "--fsdp all, "),
                   text_if(isfinite(host_gib), "--host-memory %.0f, ", host_gib),
                   text_if(longest, "--seq-len %d, or ", longest),
                   text_if(w.split.fsdp < w.ranks || w.ranks == 1, " with --fsdp all"));
}

Text fit_text(Fit f, Room room) {
    double host = fmin(room.host, fmax(room.both - f.need.total, 0));
    return text_of("a rank needs %s (%.0f bytes) and has room for %s (%.0f bytes)%s%s",
                   bytes_text(f.need.total).text, f.need.total, bytes_text(room.device).text,
                   room.device, text_if(room.set_by, " by %s", room.set_by),
                   text_if(f.need.host && isfinite(host),
                           ", and needs %s of host memory and has %s", bytes_text(f.need.host).text,
                           bytes_text(host).text));
}
