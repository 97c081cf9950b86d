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

Sources sources_open(const DataFlags *flags, const char *model_folder) {
    Sources s = {.train_count = flags->train.count, .val_count = flags->val.count};
    if (model_folder) s.pretrained = pretrained_open(model_folder);
    s.streams = host_alloc(s.train_count + s.val_count, sizeof *s.streams);
    for (int i = 0; i < s.train_count + s.val_count; i++) {
        Tokens *t = &s.streams[i];
        if (i < s.train_count)
            *t = tokens_open("--data", flags->train.list[i], flags->token_type);
        else
            *t = tokens_open("--val-data", flags->val.list[i - s.train_count], flags->token_type);
        for (int other = 0; other < i; other++) tokens_check_pair(&s.streams[other], t);
        tokenizer_check(&s.pretrained, t);
        // Validation data decides the vocabulary and the tokenizer only if there is no --data.
        if (s.train_count && i >= s.train_count) continue;
        s.vocab = MAX(s.vocab, tokens_vocab(t));
        if (is_better_lead(t, s.lead)) s.lead = t;
    }
    ranks_agree();
    if (!s.vocab) s.vocab = 256;
    sum_up_training_data(&s);
    return s;
}
