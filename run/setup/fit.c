// How a run fits in memory. The run, --plan and the advice all choose from one table.
#include "run/run.h"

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
static bool is_allowed(const Options *o, Way way) {
    if ((o->recompute && !way.recompute) || (o->offload && !way.offload)) return false;
    return backend.is_gpu || (way.offload == o->offload && !way.optimizer_on_host);
}

Fit fit_choose(const Options *o, int ranks, Room room) {
    Split split = split_make(&o->split, o->config.kv_heads, ranks, 0);
    Fit f = {0};
    for (int i = 0; i < COUNT(WAYS) && !f.fits; i++) {
        if (!is_allowed(o, WAYS[i])) continue;
        f.way = o->schedule.steps ? WAYS[i] : (Way){.forward_only = true};
        f.need = footprint_of(&o->config, split, f.way);
        f.fits = f.need.total <= room.device && f.need.host <= room.host &&
                 f.need.total + f.need.host <= room.both;
    }
    return f;
}

int fit_longest(Options o, int ranks, Room room) {
    int longest = 0;
    for (int jump = MAX_SEQ_LEN; jump > 0; jump /= 2) {
        o.split.seq_len = longest + jump;
        if (o.split.seq_len <= MAX_SEQ_LEN && fit_choose(&o, ranks, room).fits) longest += jump;
    }
    return longest;
}

// Each flag is tried before it is named.
Text fit_advice(const Options *o, int ranks, Room room) {
    Options spread = *o;
    spread.split.fsdp = ranks;
    double host = INFINITY; // the least that would do
    for (Fit f;
         (f = fit_choose(o, ranks, (Room){room.device, nextafter(host, -1), room.both})).fits;)
        host = f.need.host;
    int longest = fit_longest(*o, ranks, room),
        per_host = o->plan ? MIN(ranks, 8) : world.host_size;
    return text_of("use %s%s%s%sa smaller model; more ranks%s may do too",
                   text_if(fit_choose(&spread, ranks, room).fits, "--fsdp all, "),
                   text_if(isfinite(host), "--host-memory %.0f, ", ceil(host * per_host / GIB)),
                   text_if(longest, "--seq-len %d, ", longest), text_if(longest, "or "),
                   text_if(o->split.fsdp < ranks || ranks == 1, " with --fsdp all"));
}

Way fit_run(const Options *o, const Device *d) {
    // The margin is for MPI, and for the code that CUDA loads at a kernel's first use.
    double device = (double)device_free_bytes() / d->sharers, margin = fmin(device / 16, 2 * GIB);
    double host = host_free_bytes();
    Room room = {o->memory * GIB <= device ? o->memory * GIB : device - margin,
                 (o->host_memory * GIB <= host ? o->host_memory * GIB : 0.9 * host) /
                     world.host_size,
                 backend.is_gpu ? INFINITY : device};
    Room *all = ranks_gather(&room, sizeof room, ALL_HOSTS); // all take the least room of any
    for (const Room *r = all; r < all + world.size; r++)
        room = (Room){fmin(room.device, r->device), fmin(room.host, r->host),
                      fmin(room.both, r->both)};
    free(all);
    Fit f = fit_choose(o, world.size, room);
    if (!f.fits)
        refuse("this run does not fit in memory: %s; %s (see --plan)", fit_text(o, f, room).text,
               fit_advice(o, world.size, room).text);
    return f.way;
}

Text fit_text(const Options *o, Fit f, Room room) {
    double host = fmin(room.host, fmax(room.both - f.need.total, 0));
    return text_of("a rank needs %s (%.0f bytes) and has room for %s (%.0f bytes)%s%s",
                   bytes_text(f.need.total).text, f.need.total, bytes_text(room.device).text,
                   room.device, text_if(room.device == o->memory * GIB, " by --memory"),
                   text_if(f.need.host && isfinite(host),
                           ", and needs %s of host memory and has %s", bytes_text(f.need.host).text,
                           bytes_text(host).text));
}
