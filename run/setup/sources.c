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

// A set keeps the name that the log has for it, even if a resume finds it by another path. A run of
// before version 0.3.0 records only the path, as it was given.
static const char *name_in_log(const Tokens *t, const json_t *saved) {
    size_t i;
    json_t *set;
    json_array_foreach(json_object_get(saved, "val_sets"), i, set) {
        const char *hash = json_string_value(json_object_get(set, "hash")) ?: "";
        const char *name = json_string_value(json_object_get(set, "name"));
        if (name && strtoull(hash, NULL, 16) == t->hash) return name;
    }
    const char *directory = json_string_value(json_object_get(saved, "directory")) ?: "";
    json_array_foreach(json_object_get(saved, "val_data"), i, set) {
        const char *path = json_string_value(json_array_get(set, 0) ?: set);
        if (path && !strcmp(t->name, path_in(directory, path).text)) return path;
    }
    return t->name;
}

static void take_validation_sets(Sources *s, const json_t *saved) {
    for (int i = 0; i < s->val_count; i++) {
        Tokens *t = &s->streams[s->train_count + i];
        t->name = name_in_log(t, saved);
        for (const Tokens *trained = s->streams; trained < s->streams + s->train_count; trained++)
            if (trained->hash == t->hash && trained->count == t->count)
                say("notice: --val-data %s has the same tokens as --data %s, so it holds nothing "
                    "out",
                    quoted(t->name).text, quoted(trained->name).text);
    }
}

Sources sources_open(const Options *asked, const Resumed *resumed) {
    const DataFlags *flags = &asked->data;
    Sources s = {.train_count = flags->train.count, .val_count = flags->val.count};
    if (resumed->model_folder)
        s.pretrained = pretrained_open(resumed->model_folder, asked->base, resumed->step > 0);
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
    // A run of before version 0.3.0, which records no val_sets, added no tokens when it began.
    bool began_without = resumed->settings && !json_object_get(resumed->settings, "val_sets");
    if (world.rank == 0 && resumed->step == 0 && !began_without) tokenizer_compare_added(&s, asked);
    ranks_broadcast(&s.to_learn, sizeof s.to_learn);
    ranks_broadcast(&s.pretrained.rows, sizeof s.pretrained.rows);
    take_validation_sets(&s, resumed->settings);
    if (!s.vocab) s.vocab = 256;
    sum_up_training_data(&s);
    return s;
}
