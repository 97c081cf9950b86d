// The model and the data that a run is given.
#include "run/run.h"

// A checkpoint has all that a resume needs of --init. So --init may be gone by then, or be the
// `latest` of a run that has moved on. Any other model must be the one that the run started from.
static const char *pretrained_folder(const Options *o, const char *checkpoint) {
    if (!checkpoint) return o->init;
    const char *before = json_string_value(json_object_get(o->resumed, "init")) ?: "";
    bool in_a_run = !strcmp(before, o->init) && path_exists(path_in(o->init, "state.json").text);
    return o->init_taken_over || in_a_run || !holds_model(o->init) ? checkpoint : o->init;
}

static int targets_in(const int *window, int seq_len) {
    int targets = 0;
    for (int position = 1; position <= seq_len; position++) targets += window[position] >= 0;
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

// Opens all of --data and then all of --val-data. Returns the vocabulary that a new model needs.
static int open_streams(Tokens *streams, Inputs *in, const Options *o) {
    int sources = o->data.count, vocab = 0;
    for (int i = 0; i < sources + o->val_data.count; i++) {
        Tokens *t = &streams[i];
        *t = i < sources ? tokens_open("--data", o->data.list[i], o->token_type)
                         : tokens_open("--val-data", o->val_data.list[i - sources], o->token_type);
        for (int other = 0; other < i; other++) tokens_check_pair(&streams[other], t);
        tokenizer_check(&in->pretrained, t);
        if (sources && i >= sources) continue;
        vocab = MAX(vocab, tokens_vocab(t));
        if (!in->lead || t->chat_file || (t->origin.fingerprint && !in->lead->origin.fingerprint))
            in->lead = t;
    }
    ranks_agree();
    return vocab ?: 256;
}

static void take_shares(Mix data, const char *text) {
    double shares[MAX(data.count, 1)];
    bool sound = numbers_parse(shares, data.count, text);
    for (int i = 0; i < data.count && sound; i++)
        sound = (data.sources[i].share = shares[i]) >= 1e-15 && shares[i] <= 1e15;
    if (!sound)
        refuse("--mix takes a positive number for each source, as in --data A --data B --mix 3,2; "
               "not '%s' for %d source%s",
               text, data.count, plural(data.count));
}

// The model's size may depend on the data, and what the data may hold depends on the model.
void inputs_open(Inputs *in, Options *o, const char *checkpoint) {
    if (o->init) in->pretrained = pretrained_open(pretrained_folder(o, checkpoint));
    int sources = o->data.count, count = sources + o->val_data.count, seq_len = o->split.seq_len;
    Tokens *streams = host_alloc(count, sizeof *streams);
    int vocab = open_streams(streams, in, o), given = o->split.doc_token;
    Origin origin = in->lead ? in->lead->origin : (Origin){0};
    if (origin.fingerprint && !flag_given(o, "doc-token") && !o->resumed)
        o->split.doc_token = origin.doc_token;
    if (origin.fingerprint && given != NO_DOCUMENTS && given != origin.doc_token)
        say("notice: --doc-token is %d, but the documents of %s start with %d", given,
            in->lead->flag, origin.doc_token);
    options_settle_model(o, o->init ? &in->pretrained.config : NULL, vocab);

    Windows *all = host_alloc(count, sizeof *all);
    in->data = (Mix){all, sources}, in->val = (Mix){all + sources, count - sources};
    in->results = host_alloc(in->val.count, sizeof *in->results);
    in->window = host_alloc(seq_len + 1, sizeof *in->window);
    for (int i = 0; i < count; i++) {
        bool shuffle = i < sources && !o->no_shuffle && !o->plan;
        all[i] = windows_open(&streams[i], seq_len, o->config.vocab, shuffle, o->seed);
        if (i >= sources && !o->plan) pick_validation_windows(&all[i], in->window, o->val_windows);
        if (i >= sources) continue;
        if (origin.fingerprint > BYTES_FINGERPRINT && !streams[i].origin.fingerprint)
            say("notice: nothing shows that --data %s is of the tokenizer of %s",
                quoted(streams[i].name).text, quoted(in->lead->name).text);
        in->tokens += streams[i].count;
        in->hash = i ? random_bits(in->hash, streams[i].hash) : streams[i].hash;
        in->has_masks |= streams[i].has_masks;
    }
    options_settle_schedule(o, mix_shares(in->data)); // which are their sizes so far
    if (o->mix) take_shares(in->data, o->mix);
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
