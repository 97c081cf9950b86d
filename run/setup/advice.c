// What to say of a workload that does not fit. Each remedy is tried before it is named.
#include "run/setup/setup.h"

enum { USUAL_RANK = 32 };

Text advice_need(Fit f, Room room) {
    int ranks = room.ranks_per_host;
    double host = fmin(room.host, ranks * fmax(room.both - f.need.total, 0));
    Text pinned = text_of("; it also needs %s of host memory", bytes_text(f.need.host).text);
    if (ranks > 1)
        pinned = text_of("; a host's %d ranks need %s of its memory together", ranks,
                         bytes_text(ranks * f.need.host).text);
    const char *limit = room.host_by_flag ? "--host-memory allows" : "the host has";
    return text_of(
        "a rank needs %s (%.0f bytes) and has room for %s (%.0f bytes)%s%s%s",
        bytes_text(f.need.total).text, f.need.total, bytes_text(room.device).text, room.device,
        text_if(room.set_by, " by %s", room.set_by), f.need.host ? pinned.text : "",
        text_if(f.need.host && isfinite(host), ", and %s %s", limit, bytes_text(host).text));
}

// The default of --fsdp follows the other flags.
static bool would_fit(Workload w, Room room) {
    w.split.fsdp = fit_fsdp(w);
    return fit_choose(w, room).fits;
}

// The least whole number of GiB that would do for the device, or for a host; or infinity.
static double least_gib(Workload w, Room room, bool of_host) {
    double least = INFINITY;
    for (;;) {
        if (of_host)
            room.host = nextafter(least, -1);
        else
            room.device = nextafter(least, -1);
        Fit f = fit_choose(w, room);
        if (!f.fits) return ceil(least / GIB);
        least = of_host ? f.need.host * room.ranks_per_host : f.need.total;
    }
}

static void add_remedy(Text *list, bool works, const char *change) {
    if (works) *list = text_of("%s It would fit %s.", list->text, change);
}

static void try_splits(Text *list, const Workload *w, Room room) {
    Workload spread = *w, plain = *w, traded = *w, longer = *w, kept = *w;
    spread.leeway.fsdp = MAX_RANKS;
    add_remedy(list, would_fit(spread, room), "with --fsdp all");

    plain.split.bitwise = (Bitwise){0};
    plain.split.method = w->leeway.method_without_bitwise;
    // Without --bitwise, --ulysses-degree needs the method to be named.
    bool name_method = w->split.ulysses_degree && plain.split.method == ATTENTION_RING;
    if (name_method) plain.split.method = ATTENTION_HYBRID;
    add_remedy(list, w->split.bitwise.shards && would_fit(plain, room),
               name_method ? "with --bitwise none --attention hybrid" : "with --bitwise none");

    traded.split.method = ATTENTION_HYBRID;
    add_remedy(list, would_fit(traded, room), "with --attention hybrid");

    longer.split.dp = 1;
    add_remedy(list,
               split_works(&longer.split, w->config.kv_heads, w->ranks) && would_fit(longer, room),
               "with --dp 1");

    kept.offload = false;
    add_remedy(list, would_fit(kept, room), "without --offload");
}

static void try_adapters(Text *list, const Workload *w, Room room) {
    Workload adapted = *w, frozen = *w;
    adapted.config.lora = (Lora){USUAL_RANK, 1, .embeddings = w->leeway.needs_embeddings};
    add_remedy(list, w->leeway.may_adapt && would_fit(adapted, room),
               text_of("with --lora %d", USUAL_RANK).text);
    frozen.config.lora.embeddings = false;
    add_remedy(list, w->leeway.may_freeze_embeddings && would_fit(frozen, room),
               "with --lora-embeddings no");
}

Text advice_remedies(Workload w, Room room) {
    Text list = {""};
    try_splits(&list, &w, room);
    try_adapters(&list, &w, room);

    double device = least_gib(w, room, false), host = least_gib(w, room, true);
    add_remedy(&list, isfinite(device) && device * GIB <= room.most_device,
               text_of("with --memory %.0f", device).text);
    bool by_flag = host * GIB <= room.most_host;
    add_remedy(&list, isfinite(host) && by_flag, text_of("with --host-memory %.0f", host).text);
    // The flag is named too, since a smaller --host-memory would still hold on a larger host.
    add_remedy(
        &list, isfinite(host) && !by_flag,
        text_of("with --host-memory %.0f on a host with %.0f GiB free", host, ceil(host / 0.9))
            .text);

    int multiple = w.leeway.length_multiple;
    w.split.seq_len = multiple ? fit_longest(w, room) / multiple * multiple : 0;
    add_remedy(&list, w.split.seq_len && would_fit(w, room),
               text_of("with --seq-len %d", w.split.seq_len).text);
    return list;
}
