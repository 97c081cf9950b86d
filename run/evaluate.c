// The forward pass alone: validation, with its loss by position, and sampling.
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "run/run.h"

// ---- Validation ----

// Losses are summed as whole numbers of this unit, so that no split changes their sum.
static const double UNIT = 0x1p-24, LARGEST_LOSS = 1e4;
enum { SUMS, TARGETS, BROKEN, COLUMNS };

// A target's context is the number of inputs of its document that come before its own.
static void add_to_bins(int64_t bins[COLUMNS][MAX_BINS], const Model *m, const int *window) {
    const Split *split = &m->split;
    int seq_len = split->layout.seq_len, *starts = host_alloc(seq_len, sizeof *starts);
    float *losses = host_alloc(split->rows, sizeof *losses);
    find_starts(starts, window, seq_len, split->doc_token, 0);
    device_download(losses, m->losses, split->rows * sizeof *losses);
    for (int row = 0; row < split->rows; row++) {
        int64_t position = split_position(split, row);
        if (position >= seq_len || window[position + 1] < 0) continue;
        int bin = (position - starts[position]) * MIN(MAX_BINS, seq_len) / seq_len;
        bins[TARGETS][bin]++;
        if (losses[row] < LARGEST_LOSS)
            bins[SUMS][bin] += llround(losses[row] / UNIT);
        else
            bins[BROKEN][bin]++;
    }
    free(starts), free(losses);
}

Validation evaluate(Run *r) {
    Model *m = &r->model;
    Group dp = m->split.dp;
    int count = r->val_windows;
    if (count == 0) return (Validation){0};
    int64_t bins[COLUMNS][MAX_BINS] = {{0}};
    gradients_clear_loss(&m->grads, count);
    // Groups may share their weights, so one that has no window left takes one with no target.
    for (int i = dp.index; i < round_up(count, dp.size); i += dp.size) {
        const int *window = i < count ? inputs_window(r, &r->val, i) : inputs_blank(r);
        model_forward(m, window, false);
        model_loss(m, 1.0 / MAX(r->val_targets, 1), false);
        add_to_bins(bins, m, window);
    }
    Totals totals = gradients_reduce_loss(&m->grads);
    bool missed = inputs_missed(r);
    ranks_sum(&bins[0][0], COLUMNS * MAX_BINS);

    Validation v = {.bins = MIN(MAX_BINS, r->val.seq_len),
                    .loss = missed || totals.out_of_range ? NAN : totals.loss};
    for (int bin = 0; bin < v.bins; bin++) {
        v.targets[bin] = bins[TARGETS][bin];
        v.losses[bin] = missed || bins[BROKEN][bin] ? NAN : bins[SUMS][bin] * UNIT / v.targets[bin];
    }
    return v;
}

// ---- Sampling ----

void sample_check(const Run *r) {
    const Options *o = &r->o;
    if (r->source.has_tokenizer || o->config.vocab > 256 ||
        (r->tokens.count && !tokens_are_bytes(&r->tokens)))
        refuse("--sample needs a model of bytes; for others, docs/fine-tuning.md has the lines for "
               "transformers");
    for (const char *c = o->prompt ?: ""; *c; c++)
        if ((uint8_t)*c >= o->config.vocab)
            refuse("--prompt has the byte %d, outside the model's vocabulary of %d", (uint8_t)*c,
                   o->config.vocab);
}

static int draw(const float *logits, int vocab, uint64_t key) {
    int best = 0; // the largest of the logits plus Gumbel noise is a draw from their softmax
    double top = -INFINITY;
    for (int token = 0; token < vocab; token++) {
        double noisy = logits[token] - log(-log(((random_bits(key, token) >> 12) + 0.5) * 0x1p-52));
        if (noisy > top) top = noisy, best = token;
    }
    return best;
}

// The rank that has the last position draws, and the others add nothing to its choice.
static int next_token(Model *m, const int *window, int last, uint64_t key) {
    int row = m->split.rows - 1;
    while (row > 0 && split_position(&m->split, row) != last) row--;
    float logits[256];
    model_forward(m, window, false);
    model_logits(m, logits, row);
    bool mine = m->split.dp.index == 0 && split_position(&m->split, row) == last;
    int64_t token = mine ? draw(logits, m->config.vocab, key) : 0;
    ranks_sum(&token, 1);
    return token;
}

// What a terminal could take for a command: a control of ASCII, or one of UTF-8's U+0080 to U+009F.
static bool is_control(int before, int byte) {
    if (before == 0xc2 && byte >= 0x80 && byte < 0xa0) return true;
    return (byte < ' ' && byte != '\n' && byte != '\t') || byte == 127;
}

// A demonstration: each byte takes a whole forward pass, over a sequence just long enough for all.
void sample(Run *r) {
    const Options *o = &r->o;
    Model *m = &r->model;
    int start = o->prompt ? strlen(o->prompt) : 1, length = start + o->sample;
    int *tokens = host_alloc(length + 1, sizeof *tokens);
    tokens[0] = o->split.doc_token != NO_DOCUMENTS ? o->split.doc_token : '\n' % o->config.vocab;
    for (int i = 0; o->prompt && i < start; i++) tokens[i] = (uint8_t)o->prompt[i];

    SplitRequest request = o->split;
    request.seq_len = MIN(request.seq_len, length);
    m->split = split_make(&request, o->config.kv_heads, world.size, world.rank);
    m->keep = KEEP_NOTHING;
    memory_release(&r->work);
    model_reserve_work(m, &r->work);

    char *text = host_alloc(length + 1, 1);
    for (int i = 0; i < length; i++) {
        int first = MAX(0, i - request.seq_len);
        if (i >= start)
            tokens[i] = next_token(m, tokens + first, i - 1 - first,
                                   random_bits(o->seed + 1, ~(uint64_t)i));
        text[i] = is_control(i ? tokens[i - 1] : 0, tokens[i]) ? '?' : tokens[i];
    }
    say("sample   %d bytes%s:", o->sample, o->prompt ? " after the prompt" : "");
    say_line(text + !o->prompt);
    free(tokens), free(text);
}
