// What a run prints: a summary at the start, and a line for each step.
#include "run/console/console.h"

void report_shape(const Workload *work, const Split *s) {
    const Config *c = &work->config;
    Params params = params_describe(c, s->fsdp);
    say("model    %zu parameters: %d layers, dim %d, %d heads and %d KV heads of %d, FFN %d, "
        "vocabulary %d",
        params.unpadded_count, c->layers, c->dim, c->heads, c->kv_heads, c->head_dim, c->ffn,
        c->vocab);
    if (c->lora.rank)
        say("adapters rank %d and alpha %g%s, with %zu parameters to train; the embedding, head "
            "and norms are %s, since %s",
            c->lora.rank, c->lora.alpha,
            text_if(c->lora.targets[0], " on%.*s", (int)strlen(c->lora.targets) - 1,
                    c->lora.targets),
            params.trained_count, c->lora.embeddings ? "among them" : "frozen",
            work->why_embeddings);
    params_free(&params);
    if (c->family != LLAMA || c->rope.scaling)
        say("family   %s, with RoPE's theta at %g%s%s%s", FAMILIES[c->family].type, c->rope.theta,
            text_if(c->rope.scaling, " and %s:%g from %d tokens", ROPE_NAMES[c->rope.scaling],
                    c->rope.factor, c->rope.original_context),
            text_if(layers_without_rope(c), "; no RoPE in %d of %d layers", layers_without_rope(c),
                    c->layers),
            text_if(c->sliding_window, "; a sliding window of %d in %d of %d layers",
                    c->sliding_window, sliding_layers(c), c->layers));
    say("ranks    %d = %d data-parallel x %d ring x %d Ulysses",
        s->dp.size * s->ring.size * s->ulysses.size, s->dp.size, s->ring.size, s->ulysses.size);
    if (s->fsdp.size > 1) say("fsdp     groups of %d ranks share out the weights", s->fsdp.size);
    int slices = work->split.bitwise.slices;
    say("sequence %d tokens in %d %sshard%s%s, %s with chunks of %d; %d rows per rank",
        s->layout.seq_len, s->layout.shards, s->fixed_slices ? "fixed (--bitwise) " : "",
        plural(s->layout.shards), text_if(slices > 1, " of %d slices", slices),
        flag_choice("layout", work->split.layout).text, s->layout.chunk, s->rows);
}

// How many tokens a target sees before its input, on average over the first million tokens.
static double mean_context(const Windows *w, int doc_token) {
    int *window = host_alloc(2 * w->seq_len + 1, sizeof *window), *starts = window + w->seq_len + 1;
    double sum = 0, targets = 0;
    int64_t windows = MIN(w->picked ?: w->count, ceil_div(1 << 20, w->seq_len));
    for (int64_t n = 0; n < windows && !windows_read(w, window, n); n++) {
        find_starts(starts, window, w->seq_len, doc_token, 0);
        for (int i = 0; i < w->seq_len; i++) {
            if (window[i + 1] < 0) continue;
            sum += i - starts[i];
            targets++;
        }
    }
    free(window);
    return sum / fmax(targets, 1);
}

static void report_data(const Workload *work, const char *label, Mix mix, const Windows *w) {
    const Tokens *t = w->tokens;
    double share = w->share / mix_shares(mix),
           epochs = share * work->schedule.steps * work->batch / w->count;
    say("%-8s %s%lld tokens in %d file%s (%s): %lld windows, %s%s%s%s%s", label,
        text_if(mix.count > 1, "%s: ", quoted(t->name).text), (long long)t->count, t->file_count,
        plural(t->file_count), format_describe(&t->files->format).text, (long long)w->count,
        w->shuffle ? "shuffled" : "in order",
        text_if(!w->picks, "; a share of %.3g%%, for %.3g epochs", 100 * share, epochs),
        text_if(w->picks, "; %d %s scored", w->picked, w->picked == 1 ? "is" : "are"),
        text_if(t->target_share < 1, "; %.1f%% are targets", 100 * t->target_share),
        text_if(work->split.doc_token != NO_DOCUMENTS, "; mean context %.0f in documents",
                mean_context(w, work->split.doc_token)));
    int run = t->chat_file ? t->chat_file->format.pack : 0;
    if (run && !w->picks && (t->count - 1) / run * run > w->count * w->seq_len)
        say("notice: the last conversations of %s fill no whole window, and are left out; "
            "--seq-len %d takes all",
            quoted(t->name).text, run);
    if (t->chat_file && !run)
        say("notice: in %s, an answer whose conversation began before its window is no target; "
            "prepare it again, which packs it",
            t->flag);
}

void report_memory(Footprint f, Way w, int ranks_per_host) {
    const char *state = w.optimizer_on_host ? " and gradients" : ", gradients and optimizer";
    Text host = text_of("; and %s on the host", bytes_text(f.host).text);
    if (ranks_per_host > 1)
        host = text_of("; and %s on each host of %d ranks",
                       bytes_text(ranks_per_host * f.host).text, ranks_per_host);
    say("memory   %s per rank: %s of weights%s, and %s of activations%s", bytes_text(f.total).text,
        bytes_text(f.state).text, w.forward_only ? "" : state, bytes_text(f.total - f.state).text,
        f.host ? host.text : "");
    if (w.recompute)
        say("savings  it recomputes the matrix products%s%s%s%s",
            text_if(w.repeats_attention, ", repeats attention"),
            text_if(w.offload, ", offloads what layers keep"),
            text_if(w.optimizer_on_host, ", holds the optimizer and master weights on the host"),
            text_if(w.weights_on_host,
                    ", and fetches each unit's weights and gradients from there"));
    else if (w.weights_on_host)
        say("savings  it fetches each unit's weights from the host");
}

void report_start(const Workload *work, const Inputs *in, const Split *split,
                  const Placement *placement, const char *out) {
    say("context.c %s, %s back end in %s, on %s", VERSION, backend.name,
        backend.in_bf16 ? "bf16" : "fp32", placement->device.name);
    if (backend.is_gpu)
        say("kernels  %s, which passed the start-up check",
            flag_choice("kernels", placement->kernels).text);
    report_shape(work, split);
    for (int i = 0; i < in->data.count; i++)
        report_data(work, "data", in->data, &in->data.sources[i]);
    for (int i = 0; i < in->val.count; i++) report_data(work, "val", in->val, &in->val.sources[i]);
    report_memory(footprint_of(&work->config, *split, placement->way), placement->way,
                  world.host_size);
    const Schedule *s = &work->schedule;
    if (s->steps == 0) return;
    say("training %d steps of %d sequence%s, at a rate of up to %g; %s", s->steps, work->batch,
        plural(work->batch), schedule_lr(s, MIN(MAX(s->warmup, 1), s->steps)),
        out ? text_of("writing to %s", quoted(out).text).text : "nothing is saved without --out");
}

// A running mean, so that the time left does not jump about. The first step is slow, so the second
// replaces it.
static double usual_seconds(double latest) {
    static double mean;
    static int seen;
    mean += (latest - mean) / MIN(MAX(seen, 1), 20);
    seen++;
    return mean;
}

void report_step(const Step *step, const Losses *val, int all_steps, double peak_flops) {
    long long left = llround(usual_seconds(step->seconds) * (all_steps - step->number));
    double rate = step->flops / step->seconds;
    say("step %*d/%d | %s | grad norm %.3f | lr %.2e | %.0f tokens/s | %s FLOP/s%s | "
        "%lld:%02lld:%02lld left%s",
        snprintf(NULL, 0, "%d", all_steps), step->number, all_steps,
        isnan(step->totals.loss) ? "no targets" : text_of("loss %.4f", step->totals.loss).text,
        step->totals.grad_norm, step->lr, step->tokens / step->seconds, count_text(rate).text,
        text_if(peak_flops, " (%.1f%% of peak)", 100 * rate / peak_flops), left / 3600,
        left / 60 % 60, left % 60,
        text_if(val->bins, " | val loss %.4f", mean_loss(val, 0, val->bins)));
}

// The bins, joined into quarters. One with no target is left out.
static Text quarters(const Losses *v, int64_t seq_len) {
    Text line = {""};
    for (int quarter = 0; quarter < 4; quarter++) {
        int first = v->bins * quarter / 4, end = v->bins * (quarter + 1) / 4;
        if (!isnan(mean_loss(v, first, end)))
            line = text_of("%s | %d-%d: %.4f", line.text, (int)ceil_div(first * seq_len, v->bins),
                           (int)ceil_div(end * seq_len, v->bins) - 1, mean_loss(v, first, end));
    }
    return line;
}

void report_validation(const Validation *v) {
    if (!v->all.bins) return;
    say("  by position%s", quarters(&v->all, v->seq_len).text);
    for (const Losses *set = v->sets; v->set_count > 1 && set < v->sets + v->set_count; set++)
        say("  %s: loss %.4f%s", quoted(set->name).text, mean_loss(set, 0, set->bins),
            quarters(set, v->seq_len).text);
}
