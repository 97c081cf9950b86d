// The model and the data that a run is given, and whether they belong together.
#include <regex.h>
#include <string.h>

#include "run/run.h"

// ---- Do they belong together? ----

// Where prepare.py leaves its tokenizer, seen from a shard's folder.
static Text tokenizer_of(const Tokens *tokens) {
    const char *shard = tokens->files->path;
    return text_of("%.*s../.tokenizer", (int)(basename(shard) - shard), shard);
}

// Shards with no fingerprint show at least whether their size could be the tokenizer's.
static bool shares_vocabulary(Run *r, Origin origin) {
    Vocabulary v;
    r->unchecked = vocabulary_read(&v, r->source.folder, origin.doc_token) != NULL;
    if (r->unchecked) return true;
    if (origin.fingerprint) return origin.fingerprint == v.fingerprint;
    return origin.vocab >= v.ordinary && origin.vocab <= MAX(v.size, r->source.config.vocab);
}

// Any id in range is valid, so a model would take another tokenizer's and learn nonsense.
static void refuse_other_tokenizer(Run *r, const Tokens *tokens) {
    const Source *source = &r->source;
    if (!source->has_tokenizer || world.rank != 0) return;
    bool bytes = tokens_are_bytes(tokens);
    if (bytes ? tokens->is_text || source->config.vocab > 256
              : tokens->origin.vocab && !shares_vocabulary(r, tokens->origin))
        refuse("%s %s %s; run `%s TEXT --tokenizer %s --out DIR` and use the shards "
               "in DIR",
               tokens->flag, tokens->files->path,
               bytes ? "is read as bytes, but the model has a tokenizer"
                     : "is of another tokenizer than the model",
               prepare_command(), quoted(source->folder).text);
}

void inputs_notices(const Run *r) {
    const Tokens *data = &r->tokens;
    int given = r->o.split.doc_token, recorded = data->origin.doc_token;
    if (data->origin.fingerprint && given != NO_DOCUMENTS && given != recorded)
        say("notice: --doc-token is %d, but the documents of --data start with %d", given,
            recorded);
    if (r->unchecked)
        say("notice: --init has no readable tokenizer.json, so nothing shows that the shards are "
            "of its tokenizer");

    regex_t held_out; // a word of the file's name, or the whole name of its folder
    if (regcomp(&held_out,
                "(^|/)val(id|idation)?/[^/]*$|(^|[^a-z])val(id|idation)?([^a-z/][^/]*)?$",
                REG_EXTENDED | REG_ICASE | REG_NOSUB))
        crash("out of host memory");
    int i = 0;
    while (i < data->file_count && regexec(&held_out, data->files[i].path, 0, NULL, 0)) i++;
    regfree(&held_out);
    if (i < data->file_count)
        say("notice: --data trains on %s, which is named like validation data; a glob leaves it "
            "out",
            quoted(data->files[i].path).text);
}

// ---- Opening ----

// A checkpoint has all that a resume needs of --init. So that may be gone, or be the `latest` of a
// run that has moved on. Any other model must be the one that the run started from.
static const char *source_folder(const Run *r) {
    const Options *o = &r->o;
    int step = world.rank == 0 && o->resume ? folder_newest(r) : 0;
    if (!step) return o->init;
    json_t *saved;
    object_read(&saved, path_in(o->out, "run.json").text);
    bool as_before = !strcmp(json_string_value(json_object_get(saved, "init")) ?: "", o->init);
    json_decref(saved);
    bool in_a_run = as_before && path_exists(path_in(o->init, "state.json").text);
    static Text newest;
    newest = folder_checkpoint(r, step);
    return in_a_run || !holds_model(o->init) ? newest.text : o->init;
}

// The model's size may depend on the data, and what the data may hold depends on the model.
void inputs_open(Run *r) {
    Options *o = &r->o;
    if (o->init) r->source = source_open(source_folder(r));
    r->tokens = tokens_open("--data", o->data, o->token_type);
    r->val_tokens = tokens_open("--val-data", o->val_data, o->token_type);
    tokens_check_pair(&r->tokens, &r->val_tokens);
    refuse_other_tokenizer(r, &r->tokens);
    if (!r->tokens.origin.fingerprint || !r->val_tokens.origin.fingerprint)
        refuse_other_tokenizer(r, &r->val_tokens);
    ranks_agree();
    options_settle_model(o, o->init ? &r->source.config : NULL,
                         tokens_vocab(r->tokens.count ? &r->tokens : &r->val_tokens));
    if (o->sample) sample_check(r);

    int seq_len = o->split.seq_len, vocab = o->config.vocab;
    r->data = windows_open(&r->tokens, seq_len, vocab, !o->no_shuffle && !o->plan, o->seed);
    r->val = windows_open(&r->val_tokens, seq_len, vocab, false, 0);
    r->val_windows = MIN(o->val_windows, r->val.count);
    r->window = host_alloc(seq_len + 1, sizeof *r->window);
}

// A new model takes the tokenizer of its shards, or else that of its last checkpoint.
void inputs_keep(Run *r) {
    Origin origin = r->tokens.origin;
    int seq_len = r->o.split.seq_len;
    if (r->o.init) source_keep(&r->source, &r->model.params, seq_len);
    if (r->o.init || origin.fingerprint <= BYTES_FINGERPRINT) return;
    Text places[] = {tokenizer_of(&r->tokens), folder_checkpoint(r, folder_newest(r))};
    for (int i = 0; i < COUNT(places); i++) {
        Vocabulary v;
        if (vocabulary_read(&v, places[i].text, origin.doc_token)) continue;
        if (v.fingerprint != origin.fingerprint) continue;
        source_adopt_tokenizer(&r->source, places[i].text, seq_len);
        return;
    }
    say("notice: checkpoints get no tokenizer, since that of --data is no longer in %s",
        quoted(places[0].text).text);
}

// ---- Reading ----

const int *inputs_window(Run *r, const Windows *windows, int64_t n) {
    const char *error = windows_read(windows, r->window, n);
    if (error && !r->unread.text[0]) r->unread = text_of("%s", error);
    if (error) memset(r->window, 0, (windows->seq_len + 1) * sizeof *r->window);
    return r->window;
}

const int *inputs_blank(Run *r) {
    return memset(r->window, 0xff, (r->o.split.seq_len + 1) * sizeof *r->window);
}

// The loss is divided by this before any is known, so windows that may have masks are read twice.
int64_t inputs_targets(Run *r, const Windows *windows, int64_t first, int count) {
    if (count == 0 || !windows->tokens->has_masks) return (int64_t)count * windows->seq_len;
    int64_t targets = 0;
    for (int i = world.rank; i < count; i += world.size) {
        const int *window = inputs_window(r, windows, first + i);
        for (int position = 1; position <= windows->seq_len; position++)
            targets += window[position] >= 0;
    }
    ranks_sum(&targets, 1);
    return targets;
}

bool inputs_missed(const Run *r) { return ranks_any(r->unread.text[0]); }

void inputs_check(Run *r) {
    if (!inputs_missed(r)) return;
    folder_save(r);
    Text saved = text_of(". Step %d is saved for --resume", r->saved_step);
    if (r->unread.text[0])
        ranks_stop(r->tokens.lost || r->val_tokens.lost ? 1 : 2,
                   problem("%s%s", r->unread.text, r->saved_step ? saved.text : ""));
    ranks_agree();
}
