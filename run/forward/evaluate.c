// Validation: the loss over some windows, and by position in them.
#include "backend/trace.h"
#include "run/forward/forward.h"

// Sums count in this unit. A loss past the limit, or NaN, is counted as BROKEN instead.
static const double UNIT = 0x1p-24, LIMIT = 1e4;

// A token's loss goes to a bin by how far into its document, or else its window, the token is.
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
        if (losses[row] < LIMIT)
            bins[LOSS_SUMS][bin] += llround(losses[row] / UNIT);
        else
            bins[BROKEN][bin]++;
    }
    free(starts);
    free(losses);
}

Losses evaluate(Model *m, Inputs *in, Mix mix, int64_t first, int count) {
    Group dp = m->split.dp;
    int seq_len = m->split.layout.seq_len;
    Losses v = {.bins = MIN(MAX_BINS, seq_len), .windows = count};
    // With --fsdp, data-parallel groups gather weights from each other. So a group that has no
    // window left must still take part, and runs one in which no token is a target.
    for (int i = dp.index; i < round_up(count, dp.size); i += dp.size) {
        if (ranks_any(ranks_stop_signal())) return (Losses){0};
        const int *window = in->window;
        if (i < count)
            window = inputs_window(in, mix, first + i);
        else
            memset(in->window, 0xff, (seq_len + 1) * sizeof *in->window);
        model_forward(m, window, false);
        model_loss(m, 1, false);
        add_to_bins(v.sums, m, window);
    }
    // A window that could not be read spoils every bin.
    for (int bin = 0; bin < v.bins && in->unread.text[0]; bin++) v.sums[BROKEN][bin]++;
    ranks_sum(v.sums[0], COLUMNS * MAX_BINS);
    return v;
}

static void add_losses(Losses *sum, const Losses *part) {
    sum->bins = part->bins;
    sum->windows += part->windows;
    for (int column = 0; column < COLUMNS; column++)
        for (int bin = 0; bin < part->bins; bin++)
            sum->sums[column][bin] += part->sums[column][bin];
}

Validation validate(Model *m, Inputs *in) {
    Validation v = {.sets = host_alloc(in->val.count, sizeof *v.sets),
                    .set_count = in->val.count,
                    .seq_len = m->split.layout.seq_len};
    double passes = 0;
    for (int i = 0; i < v.set_count; i++)
        passes += ceil_div(in->val.sources[i].picked, m->split.dp.size);
    progress_begin("validation", passes * m->config.layers);
    for (int i = 0; i < v.set_count; i++) {
        Windows *set = &in->val.sources[i];
        v.sets[i] = evaluate(m, in, (Mix){set, 1}, 0, set->picked);
        if (!v.sets[i].bins) return (Validation){.sets = v.sets, .stopped = true};
        v.sets[i].name = set->tokens->name;
        add_losses(&v.all, &v.sets[i]);
    }
    return v;
}

double mean_loss(const Losses *v, int first_bin, int end_bin) {
    double sum = 0, targets = 0;
    for (int bin = first_bin; bin < end_bin; bin++) {
        sum += v->sums[BROKEN][bin] ? INFINITY : v->sums[LOSS_SUMS][bin] * UNIT;
        targets += v->sums[TARGETS][bin];
    }
    return sum / targets;
}
