// What a run prints: a summary at the start, and a line for each step.
#include "run/run.h"

static Text scaled(double x, double base, const char *const units[6]) {
    int unit = 0;
    for (; x >= 999.5 && unit < 5; unit++) x /= base;
    return text_of("%.*f%s", unit ? (x < 99.95) + (x < 9.995) : 0, x, units[unit]);
}

Text bytes_text(double bytes) {
    return scaled(bytes, 1024, (const char *[]){" B", " KiB", " MiB", " GiB", " TiB", " PiB"});
}

void report_shape(const Options *o, const Split *s) {
    const Config *c = &o->config;
    Params params = params_describe(c, s->fsdp);
    say("model    %zu parameters: %d layers, dim %d, %d heads and %d KV heads of %d, FFN %d, "
        "vocabulary %d",
        params.unpadded_count, c->layers, c->dim, c->heads, c->kv_heads, c->head_dim, c->ffn,
        c->vocab);
    params_free(&params);
    if (c->family != LLAMA || c->rope.scaling)
        say("family   %s, with RoPE's theta at %g%s%s", FAMILIES[c->family].type, c->rope.theta,
            text_if(c->rope.scaling, " and %s:%g from %d tokens", ROPE_NAMES[c->rope.scaling],
                    c->rope.factor, c->rope.original_context),
            text_if(c->sliding_window, "; a sliding window of %d", c->sliding_window));
    say("ranks    %d = %d data-parallel x %d ring x %d Ulysses",
        s->dp.size * s->ring.size * s->ulysses.size, s->dp.size, s->ring.size, s->ulysses.size);
    if (s->fsdp.size > 1) say("fsdp     groups of %d ranks share out the weights", s->fsdp.size);
    int slices = o->split.bitwise.slices;
    say("sequence %d tokens in %d %sshard%s%s, %s with chunks of %d; %d rows per rank",
        s->layout.seq_len, s->layout.shards, s->fixed_slices ? "fixed (--bitwise) " : "",
        plural(s->layout.shards), text_if(slices > 1, " of %d slices", slices),
        flag_choice(flag_named("layout"), o->split.layout).text, s->layout.chunk, s->rows);
}

// How many tokens a target sees before its input, on average over the first million tokens.
static double mean_context(const Windows *w, int doc_token) {
    int *window = host_alloc(2 * w->seq_len + 1, sizeof *window), *starts = window + w->seq_len + 1;
    double sum = 0, targets = 0;
    for (int64_t n = 0;
         n < (w->picked ?: w->count) && n * w->seq_len < 1 << 20 && !windows_read(w, window, n);
         n++) {
        find_starts(starts, window, w->seq_len, doc_token, 0);
        for (int i = 0; i < w->seq_len; i++)
            if (window[i + 1] >= 0) sum += i - starts[i], targets++;
    }
    free(window);
    return sum / fmax(targets, 1);
}

static void report_data(const Options *o, const char *label, Mix mix, const Windows *w) {
    const Tokens *t = w->tokens;
    double share = w->share / mix_shares(mix),
           epochs = share * o->schedule.steps * o->batch / w->count;
    say("%-8s %s%lld tokens in %d file%s (%s): %lld windows, %s%s%s%s", label,
        text_if(mix.count > 1, "%s: ", quoted(t->name).text), (long long)t->count, t->file_count,
        plural(t->file_count), format_describe(&t->files->format).text, (long long)w->count,
        w->shuffle ? "shuffled" : "in order",
        text_if(!w->picks, "; a share of %.3g%%, for %.3g epochs", 100 * share, epochs),
        text_if(t->target_share < 1, "; %.1f%% are targets", 100 * t->target_share),
        text_if(o->split.doc_token != NO_DOCUMENTS, "; mean context %.0f in documents",
                mean_context(w, o->split.doc_token)));
    if (t->chat_file && !t->chat_file->format.pack)
        say("notice: in %s, an answer whose conversation began before its window is no target; "
            "prepare it with --pack",
            t->flag);
}

void report_memory(Footprint f, Way w) {
    say("memory   %s per rank: %s of weights%s, and %s of activations%s", bytes_text(f.total).text,
        bytes_text(f.state).text,
        text_if(!w.forward_only,
                w.optimizer_on_host ? " and gradients" : ", gradients and optimizer"),
        bytes_text(f.total - f.state).text,
        text_if(f.host, "; and %s on the host", bytes_text(f.host).text));
    if (w.recompute)
        say("savings  it recomputes the matrix products%s%s%s",
            text_if(w.repeats_attention, ", repeats attention"),
            text_if(w.offload, ", offloads what layers keep"),
            text_if(w.optimizer_on_host, ", holds the optimizer and master weights on the host"));
}

void report_start(const Options *o, const Inputs *in, const Model *m, const Device *device) {
    say("context.c %s, %s back end in %s, on %s", VERSION, backend.name,
        backend.in_bf16 ? "bf16" : "fp32", device->name);
    if (device->capability)
        say("kernels  %s, which passed the start-up check",
            flag_choice(flag_named("kernels"), o->kernels).text);
    report_shape(o, &m->split);
    for (int i = 0; i < in->data.count; i++) report_data(o, "data", in->data, &in->data.sources[i]);
    for (int i = 0; i < in->val.count; i++) report_data(o, "val", in->val, &in->val.sources[i]);
    report_memory(footprint_of(&o->config, m->split, m->way), m->way);
    const Schedule *s = &o->schedule;
    if (!s->steps && !o->init) say("notice: the weights are random; --init DIR loads a model");
    if (s->steps == 0) return;
    say("training %d steps of %d sequence%s, at a rate of up to %g; %s%s", s->steps, o->batch,
        plural(o->batch), schedule_lr(s, MIN(MAX(s->warmup, 1), s->steps)),
        o->out ? "writing to " : "nothing is saved without --out",
        o->out ? quoted(o->out).text : "");
}

void report_step(const Options *o, const Step *step, double peak_flops) {
    static double usual_seconds; // a running mean, so that the time left does not jump about
    static int seen;
    usual_seconds += (step->seconds - usual_seconds) / MIN(MAX(seen, 1), 20); // the first is slow
    seen++;

    int steps = o->schedule.steps;
    long long left = llround(usual_seconds * (steps - step->number));
    double rate = step->flops * o->split.dp / step->seconds, peak = peak_flops * world.size;
    say("step %*d/%d | %s | grad norm %.3f | lr %.2e | %.0f tokens/s | %s FLOP/s%s | "
        "%lld:%02lld:%02lld left%s",
        snprintf(NULL, 0, "%d", steps), step->number, steps,
        isnan(step->totals.loss) ? "no targets" : text_of("loss %.4f", step->totals.loss).text,
        step->totals.grad_norm, schedule_lr(&o->schedule, step->number),
        (double)o->batch * o->split.seq_len / step->seconds,
        scaled(rate, 1000, (const char *[]){"", "k", "M", "G", "T", "P"}).text,
        text_if(peak, " (%.1f%% of peak)", 100 * rate / peak), left / 3600, left / 60 % 60,
        left % 60,
        text_if(step->val.bins, " | val loss %.4f", mean_loss(&step->val, 0, step->val.bins)));
}

// The bins, joined into quarters. One with no target is left out.
static Text quarters(const Validation *v, int64_t seq_len) {
    Text line = {""};
    for (int quarter = 0; quarter < 4; quarter++) {
        int first = v->bins * quarter / 4, end = v->bins * (quarter + 1) / 4;
        if (!isnan(mean_loss(v, first, end)))
            line = text_of("%s | %d-%d: %.4f", line.text, (int)ceil_div(first * seq_len, v->bins),
                           (int)ceil_div(end * seq_len, v->bins) - 1, mean_loss(v, first, end));
    }
    return line;
}

void report_validation(const Inputs *in, const Validation *all) {
    if (all->bins) say("  by position%s", quarters(all, in->val.sources->seq_len).text);
    for (int i = 0; all->bins && in->val.count > 1 && i < in->val.count; i++)
        say("  %s: loss %.4f%s", quoted(in->val.sources[i].tokens->name).text,
            mean_loss(&in->results[i], 0, all->bins),
            quarters(&in->results[i], in->val.sources->seq_len).text);
}
