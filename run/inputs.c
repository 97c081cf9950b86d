// The model and the data that a run is given, and whether they belong together.
#include "run/run.h"

// Bytes are valid token ids, so a model with a tokenizer would take them and learn nonsense.
static void refuse_bytes(const Tokens *tokens, const Source *source) {
    if (source->has_tokenizer &&
        (tokens->is_text || (source->config.vocab > 256 && tokens_are_bytes(tokens))))
        refuse("%s is read as bytes, but the model has a tokenizer; run `data/prepare.py TEXT "
               "--tokenizer %s --out DIR` and give --data DIR/train",
               tokens->flag, source->folder);
}

// The model's size may depend on the data, and what the data may hold depends on the model.
void inputs_open(Run *r) {
    Options *o = &r->o;
    if (o->init) r->source = source_open(o->init);
    r->tokens = tokens_open("--data", o->data);
    r->val_tokens = tokens_open("--val-data", o->val_data);
    tokens_refuse_overlap(&r->tokens, &r->val_tokens);
    refuse_bytes(&r->tokens, &r->source);
    refuse_bytes(&r->val_tokens, &r->source);
    options_settle_model(o, o->init ? &r->source.config : NULL, tokens_vocab(&r->tokens));

    int seq_len = o->split.seq_len, vocab = o->config.vocab;
    r->data = windows_open(&r->tokens, seq_len, vocab, !o->no_shuffle && !o->plan, o->seed);
    r->val = windows_open(&r->val_tokens, seq_len, vocab, false, 0);
    r->val_windows = MIN(o->val_windows, r->val.count);
    r->window = host_alloc(seq_len + 1, sizeof *r->window);
}

// Ranks can stop together only while no transfer is under way, so they look before a step starts.
void inputs_check(Run *r, const Windows *windows, int64_t first, int count) {
    Group dp = r->model.split.dp;
    const char *error = NULL;
    for (int i = dp.index; i < count && !error; i += dp.size)
        error = windows_read(windows, r->window, first + i);
    if (!ranks_any(error)) return;
    Text kept = text_of("%s", error ?: ""); // a save may meet problems of its own
    folder_save(r);
    if (error) refuse("%s", kept.text);
    ranks_agree();
}

const int *inputs_window(Run *r, const Windows *windows, int64_t n) {
    const char *error = windows_read(windows, r->window, n);
    if (error) crash("%s", error);
    return r->window;
}
