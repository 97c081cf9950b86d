// The windows that a run trains and validates on.
#include "run/setup/setup.h"

static int targets_in(const int *window, int seq_len) {
    int targets = 0;
    for (int position = 1; position <= seq_len; position++)
        if (window[position] >= 0) targets++;
    return targets;
}

// The first windows that have targets. Reading them now also finds a bad token before any training.
static void pick_validation_windows(Windows *set, int *window, int wanted) {
    int64_t *picks = host_alloc(MIN(wanted, set->count), sizeof *picks);
    for (int64_t n = 0; n < set->count && set->picked < wanted; n++) {
        const char *error = windows_read(set, window, n);
        if (error) refuse("%s", error);
        if (targets_in(window, set->seq_len)) picks[set->picked++] = n;
    }
    set->picks = picks;
    if (!set->picked)
        refuse(
            "--val-data %s has no target in any of its windows, since all its tokens are masked; "
            "give other data",
            set->tokens->name);
}

static void take_shares(Mix data, const char *text) {
    double shares[MAX(data.count, 1)];
    bool sound = numbers_parse(shares, data.count, text);
    for (int i = 0; i < data.count && sound; i++) {
        data.sources[i].share = shares[i];
        sound = shares[i] >= 1e-15 && shares[i] <= 1e15;
    }
    if (!sound)
        refuse("--mix takes a positive number for each source, as in --data A --data B --mix 3,2; "
               "not '%s' for %d source%s",
               text, data.count, plural(data.count));
}

Inputs inputs_open(const Sources *sources, const DataFlags *flags, const Workload *work,
                   bool plan) {
    int train_count = sources->train_count, count = train_count + sources->val_count;
    int seq_len = work->split.seq_len;
    Windows *all = host_alloc(count, sizeof *all);
    Inputs in = {.data = {all, train_count},
                 .val = {all + train_count, sources->val_count},
                 .window = host_alloc(seq_len + 1, sizeof *in.window)};
    for (int i = 0; i < count; i++) {
        bool trains = i < train_count, shuffle = trains && !flags->no_shuffle && !plan;
        all[i] =
            windows_open(&sources->streams[i], seq_len, work->config.vocab, shuffle, flags->seed);
        if (trains) in.has_masks |= sources->streams[i].has_masks;
        if (!trains && !plan) pick_validation_windows(&all[i], in.window, flags->val_windows);
    }
    if (flags->mix) take_shares(in.data, flags->mix);
    return in;
}

const int *inputs_window(Inputs *in, Mix mix, int64_t n) {
    const Windows *windows = mix_pick(mix, &n);
    const char *error = windows_read(windows, in->window, n);
    in->lost |= windows->tokens->lost;
    if (error && !in->unread.text[0]) in->unread = text_of("%s", error);
    if (error) memset(in->window, 0, (windows->seq_len + 1) * sizeof *in->window);
    return in->window;
}

// Each token's loss is divided by this count, so it is needed before the forward pass. Windows that
// may have masks are therefore read twice.
int64_t inputs_targets(Inputs *in, int64_t first, int count) {
    int64_t targets = 0, seq_len = in->data.sources->seq_len;
    if (!in->has_masks) return count * seq_len;
    for (int i = world.rank; i < count; i += world.size)
        targets += targets_in(inputs_window(in, in->data, first + i), seq_len);
    ranks_sum(&targets, 1);
    return targets;
}
