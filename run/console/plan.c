// --plan: who would own what, and what each way to split would cost.
#include "run/run.h"

enum { RANKS_LISTED = 16 };
static const double HOPPER_SHARE = 0.5; // of a card's peak, assumed with the Hopper kernels

// ---- Work ----

// Adds a shard's query-key pairs at each ring step to pairs[steps]. Neighbouring queries with the
// same start see the same keys of any other shard, so they are counted together.
static void count_pairs(int64_t *pairs, const Layout *l, const int *starts, int shard) {
    int rows = layout_rows_before(l, shard, l->seq_len);
    for (int64_t row = 0, n; row < rows; row += n) {
        int64_t first = layout_position(l, shard, row);
        for (n = 1; row + n < rows && (row + n) % l->chunk && starts[first + n] == starts[first];)
            n++;
        for (int step = 0; step < l->steps; step++) {
            Span span = layout_span(l, starts, first, ring_key_shard(l, shard, step));
            pairs[step] += n * (span.hi - span.lo);
        }
        pairs[0] += n * (n - 1) / 2; // in its own shard, each sees one key more than the last
    }
}

typedef struct {
    Split split; // rank 0's
    Fit fit;
    int64_t *pairs; // [ring ranks], for one head
    int64_t all_pairs;
    double imbalance;
} Plan;

static Split split_of(const Options *o, int rank) {
    return split_make(&o->split, o->config.kv_heads, o->plan, rank);
}

// CUDA and cuBLAS are allowed a twentieth of a card and 1 GiB, and NCCL 1 GiB more. A host has up
// to 8 ranks.
static Room room_of(const Options *o) {
    const Card *card = options_card(o);
    double gib = o->memory;
    if (card && !isfinite(gib)) gib = 0.95 * card->gib - (o->plan > 1 ? 2 : 1);
    return (Room){gib * GIB, o->host_memory * GIB / MIN(o->plan, 8), INFINITY};
}

// Ranks wait for each other at every ring step, so a step lasts as long as its slowest rank.
static Plan make_plan(const Options *o, const int *starts) {
    Plan p = {.split = split_of(o, 0), .fit = fit_choose(o, o->plan, room_of(o))};
    const Split *s = &p.split;
    int steps = s->layout.steps;
    p.pairs = host_alloc(s->ring.size, sizeof *p.pairs);
    int64_t *slowest = host_alloc(steps, sizeof *slowest);
    double elapsed = 0;
    for (int r = 0; r < s->ring.size; r++) {
        int64_t *mine = host_alloc(steps, sizeof *mine);
        for (int j = 0; j < s->held_shards; j++)
            count_pairs(mine, &s->layout, starts, r * s->held_shards + j);
        for (int step = 0; step < steps; step++) {
            p.pairs[r] += mine[step];
            slowest[step] = MAX(slowest[step], mine[step]);
        }
        p.all_pairs += p.pairs[r];
        free(mine);
    }
    for (int step = 0; step < steps; step++) elapsed += slowest[step];
    p.imbalance = elapsed / ((double)p.all_pairs / s->ring.size);
    free(slowest);
    return p;
}

// The FLOP of a step; with --steps 0, of one forward pass. Forward and backward together are 3
// times the forward pass for the weights' products, and 3.5 times for attention, or 4.5 if
// repeated.
static double plan_flops(const Options *o, const Plan *p, bool repeated) {
    Model m = model_describe(&o->config, p->split, p->fit.way);
    double linear = model_flops(&m, 0), attention = model_flops(&m, p->all_pairs) - linear;
    params_free(&m.params);
    if (repeated) attention *= 4.5 / 3.5;
    return o->schedule.steps ? o->batch * (linear + attention) : linear / 3 + attention / 3.5;
}

static double share_of_peak(const Options *o, const Card *card) {
    return o->kernels == KERNELS_HOPPER ? HOPPER_SHARE : card->portable_share;
}

// Data-parallel groups beyond the batch would stand idle.
static double plan_seconds(const Options *o, const Plan *p) {
    const Card *card = options_card(o);
    double busy =
        (double)o->plan / o->split.dp * MIN(o->split.dp, o->schedule.steps ? o->batch : 1);
    return plan_flops(o, p, p->fit.way.repeats_attention) * p->imbalance /
           (share_of_peak(o, card) * card->teraflops * 1e12 * busy);
}

// ---- Output ----

static void print_json(const Options *o, const Plan *p) {
    json_t *pairs = json_array(), *memory = json_array(), *sent = json_array(),
           *host = json_array();
    for (int rank = 0; rank < o->plan; rank++) {
        json_array_append_new(pairs, json_integer(p->pairs[split_of(o, rank).ring.index]));
        json_array_append_new(memory, json_integer(MIN(p->fit.need.total, 0x1p62)));
        json_array_append_new(host, json_integer(MIN(p->fit.need.host, 0x1p62)));
        json_array_append_new(sent, json_integer(p->fit.need.sent));
    }
    const Split *s = &p->split;
    Way way = p->fit.way;
    json_t *plan = json_pack(
        "{ss si s{sisisi} si si so so so sf so sf sb sb sb sb}", "backend", backend.name, "ranks",
        o->plan, "grid", "dp", s->dp.size, "ring", s->ring.size, "ulysses", s->ulysses.size,
        "shards", s->layout.shards, "chunk", s->layout.chunk, "pairs", pairs, "memory_bytes",
        memory, "bytes_sent", sent, "imbalance", p->imbalance, "host_bytes", host, "flops",
        plan_flops(o, p, false), "recompute", way.recompute, "offload", way.offload,
        "optimizer_on_host", way.optimizer_on_host, "repeats_attention", way.repeats_attention);
    if (isfinite(room_of(o).device))
        json_object_update_new(plan, json_pack("{sb si}", "fits", p->fit.fits, "longest_seq_len",
                                               fit_longest(*o, o->plan, room_of(o))));
    if (o->gpu) json_object_set_new(plan, "seconds_per_step", json_real(plan_seconds(o, p)));
    json_dumpf(plan, stdout, 0);
    puts("");
    json_decref(plan);
}

static void print_ranks(const Options *o, const Plan *p) {
    say("\nrank  %18s  positions", "pairs per head");
    for (int rank = 0; rank < o->plan; rank++) {
        if (rank == RANKS_LISTED - 1 && o->plan > RANKS_LISTED) {
            say(" ...");
            rank = o->plan - 1;
        }
        Split s = split_of(o, rank);
        printf("%4d  %18lld ", rank, (long long)p->pairs[s.ring.index]);
        for (int row = 0, runs = 0; row < s.rows && runs <= 4; row++) { // of neighbouring positions
            long long first = split_position(&s, row), last = first, end = s.layout.seq_len - 1;
            while (row + 1 < s.rows && last < end && split_position(&s, row + 1) == last + 1)
                row++, last++;
            if (first > end) continue; // padding
            printf(runs++ == 4 ? " ..." : first == last ? " %lld" : " %lld-%lld", first, last);
        }
        puts("");
    }
}

static void print_table(const Options *o, const Plan *chosen, const int *starts) {
    say("\n  %-38s %14s %12s %15s %10s", "split (* is the one above)", "ring x Ulysses",
        "memory/rank", "sent/layer/rank", "imbalance");
    int most = gcd(o->plan / o->split.dp, o->config.kv_heads);
    for (int degree = 1; degree <= most; degree++) {
        if (most % degree || !split_suits(o->split.bitwise, o->plan / o->split.dp, degree))
            continue;
        Options hybrid = *o;
        hybrid.split.method = ATTENTION_HYBRID;
        hybrid.split.ulysses_degree = degree;
        Plan other = make_plan(&hybrid, starts);
        Footprint f = footprint_of(&o->config, other.split, chosen->fit.way);
        int ring = other.split.ring.size;
        say("%c --attention %-26s %4d x %-7d %12s %15s %10.3f",
            ring == chosen->split.ring.size ? '*' : ' ',
            degree == 1 ? "ring"
            : ring == 1 ? "ulysses"
                        : text_of("hybrid --ulysses-degree %d", degree).text,
            ring, degree, bytes_text(f.total).text, bytes_text(f.sent).text, other.imbalance);
        free(other.pairs);
    }
}

static void print_verdict(const Options *o, const Plan *p) {
    Room room = room_of(o);
    say("\nIt %s%s: %s.", p->fit.fits ? "fits" : "does not fit", text_if(o->gpu, " on %s", o->gpu),
        fit_text(o, p->fit, room).text);
    if (p->fit.fits)
        say("The longest --seq-len that fits is %d.", fit_longest(*o, o->plan, room));
    else
        say("To make it fit, %s.", fit_advice(o, o->plan, room).text);
}

static void print_time(const Options *o, Mix data, const Plan *p, const Card *card) {
    double seconds = plan_seconds(o, p);
    say("A step is %.3g FLOP. Assuming %.0f%% of the peak of %.0f TFLOP/s with the %s kernels, it "
        "takes %.4g seconds%s.",
        plan_flops(o, p, false), 100 * share_of_peak(o, card), card->teraflops,
        o->kernels == KERNELS_HOPPER ? "Hopper" : "portable", seconds,
        text_if(p->fit.need.host, ", and more where it waits for the host"));
    if (o->epochs || (flag_given(o, "steps") && o->schedule.steps))
        say("The whole run of %d steps takes %.3g hours%s.", o->schedule.steps,
            o->schedule.steps * seconds / 3600,
            text_if(data.count && o->split.doc_token != NO_DOCUMENTS,
                    ", if all windows are like the first of %s",
                    quoted(data.sources->tokens->name).text));
}

// The plan is of the first window of the data, or without data of one long document.
void plan_print(Options *o, Inputs *in) {
    const Card *card = options_card(o);
    if (card)
        o->kernels = kernels_for(o->kernels, card->name, card->capability, o->config.head_dim);
    int *starts = host_alloc(o->split.seq_len, sizeof *starts);
    const char *error = in->data.count ? windows_read(in->data.sources, in->window, 0) : NULL;
    if (error) refuse("%s", error);
    find_starts(starts, in->window, o->split.seq_len,
                in->data.count ? o->split.doc_token : NO_DOCUMENTS, o->split.sliding_window);
    Plan plan = make_plan(o, starts);
    if (world.rank == 0 && o->json) {
        print_json(o, &plan);
    } else if (world.rank == 0) {
        say("context.c %s: a plan for the %s back end, in %s", VERSION, backend.name,
            backend.in_bf16 ? "bf16" : "fp32");
        report_shape(o, &plan.split);
        report_memory(plan.fit.need, plan.fit.way);
        print_ranks(o, &plan);
        print_table(o, &plan, starts);
        if (isfinite(room_of(o).device) || !plan.fit.fits) print_verdict(o, &plan);
        if (card) print_time(o, in->data, &plan, card);
    }
    ranks_exit(0);
}
