// --plan: who would own what, and what each way to split would cost.
#include "run/console/console.h"

enum { RANKS_LISTED = 16 };
static const double HOPPER_SHARE = 0.5; // of a card's peak, assumed with the Hopper kernels

// ---- Work ----

// Adds `times` each shard's rows before a position to a sum that is kept as its changes from one
// shard to the next. The shards on either side of the position's owner all have equally many.
static void add_rows_before(int64_t *changes, const Layout *l, int64_t position, int64_t times) {
    int owner = layout_owner(l, position);
    int below = layout_rows_before(l, 0, position);
    int at = layout_rows_before(l, owner, position);
    int above = layout_rows_before(l, l->shards - 1, position);
    changes[0] += times * below;
    changes[owner] += times * (at - below);
    changes[owner + 1] += times * (above - at);
}

// Adds a shard's query-key pairs at each ring step to pairs[steps]. Neighbouring queries with the
// same start see the same keys of any other shard, so they are counted together.
static void count_pairs(int64_t *pairs, const Layout *l, const int *starts, int shard, int steps) {
    int rows = layout_rows_before(l, shard, l->seq_len);
    int64_t *keys = host_alloc(l->shards + 1, sizeof *keys);
    for (int64_t row = 0, n; row < rows; row += n) {
        int64_t first = layout_position(l, shard, row);
        n = 1;
        while (row + n < rows && (row + n) % l->chunk && starts[first + n] == starts[first]) n++;
        add_rows_before(keys, l, first + 1, n);
        if (starts[first]) add_rows_before(keys, l, starts[first], -n);
        pairs[0] += n * (n - 1) / 2; // in its own shard, each sees one key more than the last
    }
    for (int other = 1; other < l->shards; other++) keys[other] += keys[other - 1];
    for (int step = 0; step < steps; step++) pairs[step] += keys[ring_key_shard(l, shard, step)];
    free(keys);
}

// Where each query's keys start in a source's first window, or without one in one long document.
static int *first_starts(const SplitRequest *split, const Windows *source, int sliding_window) {
    int *window = host_alloc(split->seq_len + 1, sizeof *window);
    int *starts = host_alloc(split->seq_len, sizeof *starts);
    const char *error = source ? windows_read(source, window, 0) : NULL;
    if (error) refuse("%s", error);
    find_starts(starts, window, split->seq_len, source ? split->doc_token : NO_DOCUMENTS,
                sliding_window);
    free(window);
    return starts;
}

typedef struct {
    Workload work;
    Room room;
    const Card *card; // or NULL
    Split split;      // rank 0's
    Fit fit;
    // These are for one head, and are means over the layers, and over the sources by their shares.
    double *pairs;             // [ring ranks]
    double all_pairs, elapsed; // the latter is the sum over ring steps of the slowest rank's
    double imbalance;
} Plan;

static Split split_of(const Workload *w, int rank) {
    return split_make(&w->split, w->config.kv_heads, w->ranks, rank);
}

// CUDA and cuBLAS are allowed a twentieth of a card and 1 GiB, and NCCL 1 GiB more.
static Room room_of(const Card *card, MemoryFlags memory, int ranks) {
    double whole = card ? (0.95 * card->gib - (ranks > 1 ? 2 : 1)) * GIB : INFINITY;
    bool by_flag = isfinite(memory.device);
    return (Room){.device = by_flag ? memory.device * GIB : whole,
                  .most_device = whole,
                  .host = memory.host * GIB,
                  .most_host = INFINITY,
                  .both = INFINITY,
                  .ranks_per_host = MIN(ranks, PLANNED_HOST),
                  .set_by = by_flag ? "--memory" : NULL,
                  .host_by_flag = true};
}

// Ranks wait for each other at every ring step, so a step lasts as long as its slowest rank.
static void add_window(Plan *p, const int *starts, int sliding_window, double share) {
    const Split *s = &p->split;
    int steps = layout_steps(&s->layout, sliding_window);
    int64_t *slowest = host_alloc(steps, sizeof *slowest);
    for (int r = 0; r < s->ring.size; r++) {
        int64_t *mine = host_alloc(steps, sizeof *mine), sum = 0;
        for (int j = 0; j < s->held_shards; j++)
            count_pairs(mine, &s->layout, starts, r * s->held_shards + j, steps);
        for (int step = 0; step < steps; step++) {
            sum += mine[step];
            slowest[step] = MAX(slowest[step], mine[step]);
        }
        p->pairs[r] += share * sum;
        p->all_pairs += share * sum;
        free(mine);
    }
    for (int step = 0; step < steps; step++) p->elapsed += share * slowest[step];
    free(slowest);
}

// For the layers that have that window, or none.
static void add_layers(Plan *p, Mix data, int sliding_window, int layers) {
    for (int i = 0; layers && i < MAX(data.count, 1); i++) {
        const Windows *source = data.count ? &data.sources[i] : NULL;
        double share = source ? source->share / mix_shares(data) : 1;
        int *starts = first_starts(&p->work.split, source, sliding_window);
        add_window(p, starts, sliding_window, share * layers / p->work.config.layers);
        free(starts);
    }
}

static Plan make_plan(Workload work, Room room, const Card *card, Mix data) {
    Plan p = {work, room, card, split_of(&work, 0), .fit = fit_choose(work, room)};
    p.pairs = host_alloc(p.split.ring.size, sizeof *p.pairs);
    const Config *c = &work.config;
    add_layers(&p, data, 0, c->layers - sliding_layers(c));
    add_layers(&p, data, c->sliding_window, sliding_layers(c));
    p.imbalance = p.elapsed / (p.all_pairs / p.split.ring.size);
    return p;
}

// Of the weights that are trained, and their two moments. An adapter stores a tied head twice.
static double checkpoint_bytes(const Workload *w) {
    const Config *c = &w->config;
    Params params = params_describe(c, (Group){.size = 1});
    double copy = c->lora.embeddings && c->tied ? (double)c->vocab * c->dim : 0;
    params_free(&params);
    return w->schedule.steps ? sizeof(float) * (STATE_COUNT * (double)params.trained_count + copy)
                             : 0;
}

// The FLOP of a step, or with --steps 0 of one forward pass.
static double plan_flops(const Plan *p, bool with_repeated) {
    Model m = model_describe(&p->work.config, p->split, p->fit.way);
    Flops f = model_flops(&m, p->all_pairs);
    params_free(&m.params);
    if (!p->work.schedule.steps) return f.forward;
    return p->work.batch * (f.forward + f.backward + (with_repeated ? f.repeated : 0));
}

static double share_of_peak(const Plan *p) {
    return p->work.kernels == KERNELS_HOPPER ? HOPPER_SHARE : p->card->portable_share;
}

// Data-parallel groups beyond the batch would stand idle.
static double plan_seconds(const Plan *p) {
    const Workload *w = &p->work;
    int sequences = w->schedule.steps ? w->batch : 1;
    double busy_ranks = (double)w->ranks / w->split.dp * MIN(w->split.dp, sequences);
    return plan_flops(p, true) * p->imbalance /
           (share_of_peak(p) * p->card->teraflops * 1e12 * busy_ranks);
}

// ---- Output ----

static json_t *bytes_json(double bytes) { return json_integer(MIN(bytes, 0x1p62)); }

static json_t *for_each_rank(const Plan *p, double bytes) {
    json_t *list = json_array();
    for (int rank = 0; rank < p->work.ranks; rank++) json_array_append_new(list, bytes_json(bytes));
    return list;
}

static void print_json(const Plan *p, int checkpoints) {
    json_t *pairs = json_array();
    for (int rank = 0; rank < p->work.ranks; rank++)
        json_array_append_new(pairs,
                              json_integer(llround(p->pairs[split_of(&p->work, rank).ring.index])));
    const Split *s = &p->split;
    Footprint need = p->fit.need;
    Way way = p->fit.way;
    json_t *plan = json_pack(
        "{ss si s{sisisi} si si so so so sf so sf sb sb sb sb}", "backend", backend.name, "ranks",
        p->work.ranks, "grid", "dp", s->dp.size, "ring", s->ring.size, "ulysses", s->ulysses.size,
        "shards", s->layout.shards, "chunk", s->layout.chunk, "pairs", pairs, "memory_bytes",
        for_each_rank(p, need.total), "bytes_sent", for_each_rank(p, need.sent), "imbalance",
        p->imbalance, "host_bytes", for_each_rank(p, need.host), "flops", plan_flops(p, false),
        "recompute", way.recompute, "offload", way.offload, "optimizer_on_host",
        way.optimizer_on_host, "repeats_attention", way.repeats_attention);
    double disk = checkpoint_bytes(&p->work);
    json_object_update_new(
        plan, json_pack("{sb si so so so}", "weights_on_host", way.weights_on_host, "fsdp",
                        s->fsdp.size, "host_total_bytes",
                        bytes_json(need.host * p->room.ranks_per_host), "checkpoint_bytes",
                        bytes_json(disk), "folder_bytes", bytes_json(disk * checkpoints)));
    if (isfinite(p->room.device))
        json_object_update_new(plan, json_pack("{sb si}", "fits", p->fit.fits, "longest_seq_len",
                                               fit_longest(p->work, p->room)));
    if (p->card) json_object_set_new(plan, "seconds_per_step", json_real(plan_seconds(p)));
    json_dumpf(plan, stdout, 0);
    puts("");
    json_decref(plan);
}

// A rank's first four runs of neighbouring positions, as in " 0-1 6-7".
static Text positions_text(const Split *s) {
    Text list = {""};
    long long end = s->layout.seq_len - 1;
    for (int row = 0, runs = 0; row < s->rows; row++) {
        long long first = split_position(s, row), last = first;
        if (first > end) continue; // padding
        if (runs == 4) return text_of("%s ...", list.text);
        runs++;
        for (; row + 1 < s->rows && last < end && split_position(s, row + 1) == last + 1; row++)
            last++;
        list = text_of("%s %lld%s", list.text, first, text_if(last > first, "-%lld", last));
    }
    return list;
}

static void print_ranks(const Plan *p) {
    int ranks = p->work.ranks;
    say("\nrank  %18s  positions", "pairs per head");
    for (int rank = 0; rank < ranks; rank++) {
        if (rank == RANKS_LISTED - 1 && ranks > RANKS_LISTED) {
            say(" ...");
            rank = ranks - 1;
        }
        Split s = split_of(&p->work, rank);
        say("%4d  %18.0f %s", rank, p->pairs[s.ring.index], positions_text(&s).text);
    }
}

static Text method_text(const Split *s) {
    if (s->ulysses.size == 1) return text_of("ring");
    if (s->ring.size == 1) return text_of("ulysses");
    return text_of("hybrid --ulysses-degree %d", s->ulysses.size);
}

static void print_table(const Plan *chosen, Mix data) {
    say("\n  %-38s %14s %12s %15s %10s", "split (* is the one above)", "ring x Ulysses",
        "memory/rank", "sent/layer/rank", "imbalance");
    Workload work = chosen->work;
    work.split.method = ATTENTION_HYBRID;
    int degree = work.ranks / work.split.dp, most = gcd(degree, work.config.kv_heads);
    for (int ulysses = 1; ulysses <= most; ulysses++) {
        if (most % ulysses || !split_suits(work.split.bitwise, degree, ulysses)) continue;
        work.split.ulysses_degree = ulysses;
        Plan other = make_plan(work, chosen->room, chosen->card, data);
        Footprint f = footprint_of(&work.config, other.split, chosen->fit.way);
        say("%c --attention %-26s %4d x %-7d %12s %15s %10.3f",
            ulysses == chosen->split.ulysses.size ? '*' : ' ', method_text(&other.split).text,
            other.split.ring.size, ulysses, bytes_text(f.total).text, bytes_text(f.sent).text,
            other.imbalance);
        free(other.pairs);
    }
}

// Doubles the ranks until it fits. Returns 0 if it never does, or the split stops working first.
static int ranks_needed(Workload w, const Card *card, MemoryFlags memory) {
    for (w.ranks *= 2; w.ranks <= MAX_RANKS; w.ranks *= 2) {
        if (!split_works(&w.split, w.config.kv_heads, w.ranks)) return 0;
        w.leeway.ranks_per_host = MIN(w.ranks, PLANNED_HOST);
        w.split.fsdp = fit_fsdp(w);
        if (fit_choose(w, room_of(card, memory, w.ranks)).fits) return w.ranks;
    }
    return 0;
}

static void print_verdict(const Plan *p, const char *gpu, MemoryFlags memory) {
    say("\nIt %s%s: %s.", p->fit.fits ? "fits" : "does not fit", text_if(gpu, " on %s", gpu),
        advice_need(p->fit, p->room).text);
    if (p->fit.fits) {
        say("The longest --seq-len that fits is %d.", fit_longest(p->work, p->room));
        return;
    }
    int ranks = ranks_needed(p->work, p->card, memory);
    Text remedies = text_of("%s%s", advice_remedies(p->work, p->room).text,
                            text_if(ranks, " It would fit with --plan %d.", ranks));
    say("%s", remedies.text[0] ? remedies.text + 1 : "No change of one flag would make it fit.");
}

static void print_time(const Plan *p, Mix data, bool whole_run) {
    double seconds = plan_seconds(p);
    int steps = p->work.schedule.steps;
    say("A step is %.3g FLOP. Assuming %.0f%% of the peak of %.0f TFLOP/s with the %s kernels, it "
        "takes %.4g seconds%s.",
        plan_flops(p, false), 100 * share_of_peak(p), p->card->teraflops,
        p->work.kernels == KERNELS_HOPPER ? "Hopper" : "portable", seconds,
        text_if(p->fit.need.host, ", and more where it waits for the host"));
    if (whole_run)
        say("The whole run of %d steps takes %.3g hours%s.", steps, steps * seconds / 3600,
            text_if(data.count && p->work.split.doc_token != NO_DOCUMENTS,
                    ", if each source's windows are like its first"));
}

void plan_print(Workload work, PlanFlags flags, MemoryFlags memory, Mix data) {
    const Card *card = flags.card;
    if (card)
        work.kernels =
            kernels_for(work.kernels, card->name, card->capability, work.config.head_dim);
    Plan plan = make_plan(work, room_of(card, memory, work.ranks), card, data);
    if (world.rank == 0 && flags.json) {
        print_json(&plan, flags.checkpoints);
    } else if (world.rank == 0) {
        say("context.c %s: a plan for the %s back end, in %s", VERSION, backend.name,
            backend.in_bf16 ? "bf16" : "fp32");
        report_shape(&work, &plan.split);
        report_memory(plan.fit.need, plan.fit.way, plan.room.ranks_per_host);
        double disk = checkpoint_bytes(&work);
        if (disk)
            say("disk     %s for a checkpoint, and up to %s for the run's folder",
                bytes_text(disk).text, bytes_text(disk * flags.checkpoints).text);
        print_ranks(&plan);
        print_table(&plan, data);
        if (isfinite(plan.room.device) || !plan.fit.fits) print_verdict(&plan, flags.gpu, memory);
        if (card) print_time(&plan, data, flags.whole_run);
    }
    ranks_exit(0);
}
