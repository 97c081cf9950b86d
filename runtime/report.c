#include "runtime/report.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "runtime/ranks.h"

static Text scaled(double x, double base, const char *const units[6]) {
    int unit = 0;
    for (; x >= 999.5 && unit < 5; unit++) x /= base;
    Text t;
    snprintf(t.text, sizeof t.text, "%.*f%s",
             !unit || x >= 99.95 ? 0
             : x >= 9.995        ? 1
                                 : 2,
             x, units[unit]);
    return t;
}

Text bytes_text(double bytes) {
    return scaled(bytes, 1024, (const char *[]){" B", " KiB", " MiB", " GiB", " TiB", " PiB"});
}

Text count_text(double count) {
    return scaled(count, 1000, (const char *[]){"", "k", "M", "G", "T", "P"});
}

static Text duration_text(double seconds) {
    Text t;
    long long s = llround(seconds);
    snprintf(t.text, sizeof t.text, "%lld:%02d:%02d", s / 3600, (int)(s / 60 % 60), (int)(s % 60));
    return t;
}

void report_model(const Config *c) {
    Params params = params_describe(c);
    say("model    %zu parameters: %d layers, dim %d, %d heads and %d KV heads of %d, FFN %d, "
        "vocabulary %d",
        params_unpadded_count(&params), c->layers, c->dim, c->heads, c->kv_heads, c->head_dim,
        c->ffn, c->vocab);
    params_free(&params);
}

void report_split(const Options *o, const Split *s) {
    static const char *const layouts[] = {"zigzag", "contiguous", "striped"};
    say("ranks    %d = %d data-parallel x %d ring x %d Ulysses",
        s->dp.size * s->ring.size * s->ulysses.size, s->dp.size, s->ring.size, s->ulysses.size);
    say("sequence %d tokens in %d %sshard%s, %s with chunks of %d; %d rows per rank",
        s->layout.seq_len, s->layout.shards, s->bitwise ? "fixed (--bitwise) " : "",
        s->layout.shards == 1 ? "" : "s", layouts[o->split.layout], s->layout.chunk, s->rows);
}

static void report_data(const char *label, const Windows *w) {
    const Tokens *t = w->tokens;
    say("%-8s %lld tokens in %d file%s (%s): %lld windows, %s", label, (long long)t->count,
        t->file_count, t->file_count == 1 ? "" : "s", t->kind, (long long)w->count,
        w->shuffle ? "shuffled" : "in order");
}

void report_start(const Options *o, const Model *m, const Windows *data, const Windows *val,
                  const Device *device) {
    say("context.c %s, %s back end in %s, on %s", VERSION, backend.name, backend.precision,
        device->name);
    report_model(&m->config);
    report_split(o, &m->split);
    report_data("data", data);
    if (val->count) report_data("val", val);
    Footprint f = footprint_of(&m->config, &m->split, m->recompute);
    say("memory   %s per rank: %s of weights, gradients and optimizer, and %s of activations",
        bytes_text(f.total).text, bytes_text(f.state).text, bytes_text(f.total - f.state).text);
    say("training %d steps of %d sequence%s, at a rate of %g; %s%s", o->schedule.steps, o->batch,
        o->batch == 1 ? "" : "s", o->schedule.lr,
        o->out ? "writing to " : "nothing is saved without --out", o->out ? o->out : "");
}

double sequence_flops(const Model *m, const int *window) {
    const Config *c = &m->config;
    int seq_len = m->split.layout.seq_len, *starts = host_alloc(seq_len, sizeof *starts);
    find_documents(starts, window, seq_len, m->split.doc_token);
    int64_t pairs = 0;
    for (int position = 0; position < seq_len; position++) pairs += position - starts[position] + 1;
    free(starts);
    double weights = params_unpadded_count(&m->params) - (c->tied ? 0 : (double)c->vocab * c->dim);
    return 6 * weights * seq_len + 3.5 * 4 * c->layers * c->heads * c->head_dim * pairs;
}

void report_step(const StepRecord *r, const Options *o, double seconds, double flops,
                 const Device *device) {
    static double usual_seconds; // a running mean, so that the time left does not jump about
    static int seen;
    usual_seconds += (seconds - usual_seconds) / MIN(MAX(seen, 1), 20); // the first step is slow
    seen++;

    double rate = flops * o->split.dp / seconds;
    char utilisation[32] = "", val[32] = "";
    if (device->peak_flops)
        snprintf(utilisation, sizeof utilisation, " (%.1f%% of peak)",
                 100 * rate / (device->peak_flops * world.size));
    if (r->has_val_loss) snprintf(val, sizeof val, " | val loss %.4f", r->val_loss);
    int steps = o->schedule.steps;
    say("step %*d/%d | loss %.4f | grad norm %.3f | lr %.2e | %.0f tokens/s | %s FLOP/s%s | "
        "%s left%s",
        snprintf(NULL, 0, "%d", steps), r->step, steps, r->loss, r->grad_norm, r->lr,
        r->tokens_per_s, count_text(rate).text, utilisation,
        duration_text(usual_seconds * (steps - r->step)).text, val);
}
