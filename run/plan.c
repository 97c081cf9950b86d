// Who would own what, what each way to split would cost, and whether it fits.
#include <stdlib.h>

#include "run/run.h"

enum { LARGEST_DRAWING = 64, RANKS_LISTED = 16 };

// ---- Work ----

static int span_size(const Layout *layout, const int *starts, int64_t position, int key_shard) {
    Span span = layout_span(layout, starts, position, key_shard);
    return span.hi - span.lo;
}

// Adds a shard's query-key pairs at each ring step to pairs[steps]. While a position stays in its
// chunk, and its start stands still or moves with it inside one chunk, each end of a span does
// likewise. So the first and last of such a run give its sum.
static void count_pairs(int64_t *pairs, const Layout *layout, const int *starts, int shard) {
    int rows = layout_rows_before(layout, shard, layout->seq_len);
    for (int row = 0, run; row < rows; row += run) {
        int64_t first = layout_position(layout, shard, row);
        int most = MIN(rows - row, layout->chunk - row % layout->chunk);
        bool slides = most > 1 && starts[first + 1] != starts[first];
        if (slides) most = MIN(most, layout->chunk - starts[first] % layout->chunk);
        for (run = 1; run < most && starts[first + run] == starts[first] + slides * run;) run++;
        for (int step = 0; step < layout->steps; step++) {
            int keys = ring_key_shard(layout, shard, step);
            int64_t a = span_size(layout, starts, first, keys);
            int64_t b = run > 1 ? span_size(layout, starts, first + run - 1, keys) : a;
            pairs[step] += (a + b) * run / 2;
        }
    }
}

typedef struct {
    SplitRequest request;
    Split split; // rank 0's
    Footprint footprint;
    int64_t *pairs; // [ring ranks], for one head
    double imbalance;
} Plan;

// Ranks wait for each other at every ring step, so a step lasts as long as its slowest rank.
static Plan make_plan(const Options *o, SplitRequest request, const int *starts) {
    Plan p = {.request = request, .split = split_make(&request, o->config.kv_heads, o->plan, 0)};
    const Split *s = &p.split;
    int steps = s->layout.steps;
    p.footprint = footprint_of(&o->config, *s, o->recompute);
    p.pairs = host_alloc(s->ring.size, sizeof *p.pairs);
    int64_t *slowest = host_alloc(steps, sizeof *slowest);
    double total = 0, elapsed = 0;
    for (int r = 0; r < s->ring.size; r++) {
        int64_t *mine = host_alloc(steps, sizeof *mine);
        for (int j = 0; j < s->held_shards; j++)
            count_pairs(mine, &s->layout, starts, r * s->held_shards + j);
        for (int step = 0; step < steps; step++) {
            p.pairs[r] += mine[step];
            slowest[step] = MAX(slowest[step], mine[step]);
        }
        total += p.pairs[r];
        free(mine);
    }
    for (int step = 0; step < steps; step++) elapsed += slowest[step];
    p.imbalance = elapsed / (total / s->ring.size);
    free(slowest);
    return p;
}

// ---- Output ----

static Split split_of(const Options *o, const Plan *p, int rank) {
    return split_make(&p->request, o->config.kv_heads, o->plan, rank);
}

// A rank's next run of neighbouring positions, from *row on. Returns false when there is none.
static bool next_run(const Split *s, int *row, int64_t *first, int64_t *last) {
    while (*row < s->rows && split_position(s, *row) >= s->layout.seq_len) ++*row;
    if (*row == s->rows) return false;
    *first = *last = split_position(s, *row);
    while (++*row < s->rows && *last + 1 < s->layout.seq_len &&
           split_position(s, *row) == *last + 1)
        ++*last;
    return true;
}

static void print_json(const Options *o, const Plan *p) {
    json_t *pairs = json_array(), *memory = json_array(), *sent = json_array();
    for (int rank = 0; rank < o->plan; rank++) {
        json_array_append_new(pairs, json_integer(p->pairs[split_of(o, p, rank).ring.index]));
        json_array_append_new(memory, json_integer(MIN(p->footprint.total, 0x1p62)));
        json_array_append_new(sent, json_integer(p->footprint.sent));
    }
    const Split *s = &p->split;
    json_t *plan =
        json_pack("{ss si s{sisisi} si si so so so sf}", "backend", backend.name, "ranks", o->plan,
                  "grid", "dp", s->dp.size, "ring", s->ring.size, "ulysses", s->ulysses.size,
                  "shards", s->layout.shards, "chunk", s->layout.chunk, "pairs", pairs,
                  "memory_bytes", memory, "bytes_sent", sent, "imbalance", p->imbalance);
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
        Split s = split_of(o, p, rank);
        printf("%4d  %18lld ", rank, (long long)p->pairs[s.ring.index]);
        int64_t first, last;
        for (int row = 0, runs = 0; next_run(&s, &row, &first, &last); runs++) {
            if (runs == 4) {
                printf(" ...");
                break;
            }
            printf(first == last ? " %lld" : " %lld-%lld", (long long)first, (long long)last);
        }
        puts("");
    }
}

// The mask, with each pair marked by the ring rank that computes it.
static void draw(const Plan *p, const int *starts) {
    static const char marks[] = "0123456789abcdefghijklmnopqrstuvwxyz";
    const Layout *layout = &p->split.layout;
    if (layout->seq_len > LARGEST_DRAWING || p->split.ring.size >= COUNT(marks)) return;
    char owner[LARGEST_DRAWING] = {0};
    for (int shard = 0; shard < layout->shards; shard++)
        for (int row = 0; row < layout_rows_before(layout, shard, layout->seq_len); row++)
            owner[layout_position(layout, shard, row)] = marks[shard / p->split.held_shards];
    say("\nQueries down, keys across; each pair shows the ring rank that computes it:");
    for (int query = 0; query < layout->seq_len; query++) {
        printf("%4d ", query);
        for (int key = 0; key <= query; key++)
            printf(" %c", key < starts[query] ? '.' : owner[query]);
        puts("");
    }
}

static void print_row(const Plan *p, bool chosen) {
    const Split *s = &p->split;
    Text hybrid = text_of("hybrid --ulysses-degree %d", s->ulysses.size);
    say("%c --attention %-26s %4d x %-7d %12s %15s %10.3f", chosen ? '*' : ' ',
        s->ulysses.size == 1 ? "ring"
        : s->ring.size == 1  ? "ulysses"
                             : hybrid.text,
        s->ring.size, s->ulysses.size, bytes_text(p->footprint.total).text,
        bytes_text(p->footprint.sent).text, p->imbalance);
}

static void print_table(const Options *o, const Plan *chosen, const int *starts) {
    say("\n  %-38s %14s %12s %15s %10s", "split (* is the one above)", "ring x Ulysses",
        "memory/rank", "sent/layer/rank", "imbalance");
    int most = gcd(o->plan / o->split.dp, o->config.kv_heads);
    for (int degree = 1; degree <= most; degree++) {
        if (most % degree) continue;
        if (degree == chosen->split.ulysses.size) {
            print_row(chosen, true);
            continue;
        }
        SplitRequest request = o->split;
        request.method = ATTENTION_HYBRID;
        request.ulysses_degree = degree;
        Plan other = make_plan(o, request, starts);
        print_row(&other, false);
        free(other.pairs);
    }
    say("\nOf the memory, %s is weights, gradients and optimizer, whatever the split.",
        bytes_text(chosen->footprint.state).text);
    if (!o->recompute)
        say("With --recompute, a rank needs %s.",
            bytes_text(footprint_of(&o->config, chosen->split, true).total).text);
}

// The plan is of the first window of the data, or without data of one long document.
void plan_print(Run *r) {
    const Options *o = &r->o;
    device_use_threads(MAX(o->threads, 1));
    int *starts = host_alloc(o->split.seq_len, sizeof *starts);
    const char *error = r->data.count ? windows_read(&r->data, r->window, 0) : NULL;
    if (error) refuse("%s", error);
    find_starts(starts, r->window, o->split.seq_len,
                r->data.count ? o->split.doc_token : NO_DOCUMENTS, o->split.reach);
    Plan plan = make_plan(o, o->split, starts);
    if (world.rank == 0 && o->json) {
        print_json(o, &plan);
    } else if (world.rank == 0) {
        say("context.c %s: a plan for the %s back end, in %s", VERSION, backend.name,
            backend.precision);
        report_shape(o, &plan.split);
        print_ranks(o, &plan);
        draw(&plan, starts);
        print_table(o, &plan, starts);
    }
    ranks_exit(0);
}

// ---- Will it fit? ----

static Text advice_to_fit(const Run *r, Footprint need, double room) {
    const Config *c = &r->o.config;
    const Split *split = &r->model.split;
    if (need.state > room)
        return text_of(
            "every rank holds the whole model and optimizer (%s), so more ranks will not "
            "help: use a smaller model%s%s",
            bytes_text(need.state).text, split->bitwise ? ", or no --bitwise" : "",
            r->device.sharers > 1 ? ", or fewer ranks on one device" : "");
    double least = footprint_of(c, *split, true).total;
    if (least <= room) return text_of("--recompute would need %s per rank", bytes_text(least).text);
    SplitRequest ring = r->o.split;
    ring.method = ATTENTION_RING;
    ring.dp = 1;
    ring.ulysses_degree = ring.chunk = 0;
    for (int degree = 2 * world.size / split->dp.size; degree <= MAX_RANKS; degree *= 2) {
        ring.bitwise = round_up(ring.bitwise, degree);
        if (footprint_of(c, split_make(&ring, c->kv_heads, degree, 0), true).total > room) continue;
        return text_of("use a shorter --seq-len, or --recompute and a CP degree of %d as a ring%s, "
                       "with this much memory for each rank (see --plan)",
                       degree,
                       split->bitwise % degree ? " (which --bitwise must be a multiple of)" : "");
    }
    return text_of("use a shorter --seq-len or a smaller model");
}

void plan_check(const Run *r) {
    const Device *d = &r->device;
    Footprint need = footprint_of(&r->o.config, r->model.split, r->o.recompute);
    double all = need.total * d->sharers;
    if (all > d->free_bytes)
        refuse(
            "this run needs %s (%.0f bytes) for %d rank%s on one device of %s, and %s (%zu bytes) "
            "is free; %s",
            bytes_text(all).text, all, d->sharers, plural(d->sharers), world.host,
            bytes_text(d->free_bytes).text, d->free_bytes,
            advice_to_fit(r, need, (double)d->free_bytes / d->sharers).text);
    ranks_agree();
}
