// Opens the model and the data that a run is given, and checks that they belong together.
#include "run/setup/setup.h"

// The lead supplies the tokenizer. It is a stream of conversations, for their chat template, or
// else the first stream with a fingerprint.
static bool is_better_lead(const Tokens *t, const Tokens *lead) {
    return !lead || t->chat_file || (t->origin.fingerprint && !lead->origin.fingerprint);
}

static void sum_up_training_data(Sources *s) {
    bool has_tokenizer = s->lead && s->lead->origin.fingerprint > BYTES_FINGERPRINT;
    for (const Tokens *t = s->streams; t < s->streams + s->train_count; t++) {
        if (has_tokenizer && !t->origin.fingerprint)
            say("notice: nothing shows that --data %s is of the tokenizer of %s",
                quoted(t->name).text, quoted(s->lead->name).text);
        s->tokens += t->count;
        s->hash = t == s->streams ? t->hash : random_bits(s->hash, t->hash);
    }
}

// A set keeps the name that the log has for it, even if a resume finds it by another path.
// One that is a copy of a source gets a notice.
static void take_validation_sets(Sources *s, const json_t *saved) {
    for (int i = 0; i < s->val_count; i++) {
        Tokens *t = &s->streams[s->train_count + i];
        const json_t *before = json_array_get(json_object_get(saved, "val_sets"), i);
        json_t *hash = hash_json(t->hash);
        if (json_equal(json_object_get(before, "hash"), hash))
            t->name = json_string_value(json_object_get(before, "name")) ?: t->name;
        json_decref(hash);
        for (const Tokens *trained = s->streams; trained < s->streams + s->train_count; trained++)
            if (trained->hash == t->hash && trained->count == t->count)
                say("notice: --val-data %s has the same tokens as --data %s, so it holds nothing "
                    "out",
                    quoted(t->name).text, quoted(trained->name).text);
    }
}

Sources sources_open(const DataFlags *flags, const Resumed *resumed, bool trains) {
    Sources s = {.train_count = flags->train.count, .val_count = flags->val.count};
    if (resumed->model_folder)
        s.pretrained = pretrained_open(resumed->model_folder, resumed->step > 0);
    s.streams = host_alloc(s.train_count + s.val_count, sizeof *s.streams);
    for (int i = 0; i < s.train_count + s.val_count; i++) {
        Tokens *t = &s.streams[i];
        if (i < s.train_count)
            *t = tokens_open("--data", flags->train.list[i], flags->token_type);
        else
            *t = tokens_open("--val-data", flags->val.list[i - s.train_count], flags->token_type);
        for (int other = 0; other < i; other++) tokens_check_pair(&s.streams[other], t);
        // Validation data decides the vocabulary and the tokenizer only if there is no --data.
        if (s.train_count && i >= s.train_count) continue;
        s.vocab = MAX(s.vocab, tokens_vocab(t));
        if (is_better_lead(t, s.lead)) s.lead = t;
    }
    if (world.rank == 0) tokenizer_check(&s);
    if (s.lead && s.train_count && (!resumed->model_folder || s.lead->chat_file))
        s.carried = s.lead->chat_file ?: s.lead->files;
    if (world.rank == 0 && resumed->step == 0) tokenizer_compare_added(&s, trains);
    ranks_broadcast(&s.pretrained.rows, sizeof s.pretrained.rows);
    take_validation_sets(&s, resumed->settings);
    if (!s.vocab) s.vocab = 256;
    sum_up_training_data(&s);
    return s;
}
