// Any id below the vocabulary's size is a valid input, so a model would train on the ids of another
// tokenizer without complaint, and learn nonsense.
#include "run/setup/setup.h"

#define GENERATION "generation_config.json"

// ---- The ordinary tokens ----

static void refuse_shards(const Pretrained *model, const Tokens *data, const char *why) {
    refuse("%s %s %s; run `%s TEXT --tokenizer %s --out DIR` and use the shards in DIR", data->flag,
           data->files->path, why, prepare_command(), quoted(model->tokenizer).text);
}

static void check_stream(const Pretrained *model, Vocabulary own, const Tokens *data) {
    if (tokens_are_bytes(data)) {
        if (!data->is_text && model->config.vocab <= 256) return;
        if (model->has_tokenizer)
            refuse_shards(model, data, "is read as bytes, but the model has a tokenizer");
        if (model->trained_on_ids)
            refuse("%s %s is read as bytes, but %s was trained on token ids; give token files made "
                   "as its own were",
                   data->flag, data->files->path, model->folder);
        return;
    }
    if (!model->has_tokenizer) return;
    Origin origin = data->origin;
    if (!origin.fingerprint || !own.all)
        say("notice: nothing shows that %s is of the model's tokenizer, since %s", data->flag,
            origin.fingerprint ? "--init has no readable tokenizer.json"
                               : "its files have no fingerprint");
    else if (vocabulary_fingerprint(own, origin.doc_token) != origin.fingerprint)
        refuse_shards(model, data, "is of another tokenizer than the model");
}

static Vocabulary vocabulary_of(const Pretrained *model) {
    Vocabulary v = {0};
    if (model->has_tokenizer) vocabulary_read(&v, model->tokenizer);
    return v;
}

void tokenizer_check(const Sources *s) {
    Vocabulary own = vocabulary_of(&s->pretrained);
    for (int i = 0; i < s->train_count + s->val_count; i++)
        check_stream(&s->pretrained, own, &s->streams[i]);
    vocabulary_free(own);
}

// Where prepare.py has left a copy of a shard's tokenizer.
static Text copy_beside(const TokenFile *shard) {
    return text_of("%.*s../.tokenizer", (int)(basename(shard->path) - shard->path), shard->path);
}

// The folder's tokens, or NULLs unless they have the fingerprint of these shards.
static Vocabulary vocabulary_like(Origin shards, const char *folder) {
    Vocabulary v = {0};
    if (shards.fingerprint > BYTES_FINGERPRINT) vocabulary_read(&v, folder);
    if (!v.all || vocabulary_fingerprint(v, shards.doc_token) == shards.fingerprint) return v;
    vocabulary_free(v);
    return (Vocabulary){0};
}

// ---- Added tokens and chat templates, which the fingerprint leaves out ----

// What the shards' tokenizers have shown so far.
typedef struct {
    Vocabulary own;        // the model's, or NULLs
    json_t *new_tokens;    // for each tokenizer of --data, those that the model lacks; the longest
                           // list first
    json_t *added;         // the added tokens of all shards
    const TokenFile *chat; // the latest shard of conversations
    uint64_t template;     // its hash
} Seen;

// The first few tokens of an object from names to ids, as in: "<a>" (7), "<b>" (8) and 2 more.
static Text some_tokens(json_t *tokens) {
    Text list = {""};
    size_t shown = 0;
    const char *name;
    json_t *id;
    json_object_foreach(tokens, name, id) {
        if (shown == 4)
            return text_of("%s and %zu more", list.text, json_object_size(tokens) - shown);
        json_t *text = json_string(name);
        list = text_of("%s%s%s (%s)", list.text, shown ? ", " : "", show(text).text, show(id).text);
        json_decref(text);
        shown++;
    }
    return list;
}

static void compare_template(Seen *seen, const TokenFile *shard) {
    uint64_t template = chat_template_hash(copy_beside(shard).text);
    if (seen->chat && template != seen->template)
        refuse("%s and %s hold conversations in different chat templates, but a model is served "
               "with one; prepare both with one --tokenizer",
               seen->chat->path, shard->path);
    seen->chat = shard;
    seen->template = template;
}

// Returns the tokens that the model's tokenizer lacks.
static json_t *compare_ids(const Sources *s, Vocabulary own, Vocabulary theirs,
                           const Tokens *data) {
    json_t *lacking = json_object(), *id;
    const char *name;
    json_object_foreach(theirs.all, name, id) {
        const json_t *known = json_object_get(own.all, name);
        if (!known) json_object_set(lacking, name, id);
        if (known && !json_equal(known, id))
            refuse_shards(&s->pretrained, data,
                          text_of("has the token %s as %s, but the model has it as %s",
                                  show(json_string(name)).text, show(id).text, show(known).text)
                              .text);
    }
    return lacking;
}

static void compare_added(Seen *seen, Vocabulary theirs, const TokenFile *shard) {
    const char *name;
    json_t *id;
    json_object_foreach(theirs.added, name, id) {
        const json_t *known = json_object_get(seen->added, name);
        if (known && !json_equal(known, id))
            refuse("%s has the token %s as %s, but other shards have it as %s; prepare all with "
                   "one --tokenizer",
                   shard->path, show(json_string(name)).text, show(id).text, show(known).text);
        json_object_set(seen->added, name, id);
    }
}

// Of the tokenizers of --data, checkpoints carry the one for conversations, or else the one that
// adds the most tokens.
static void compare_shard(Sources *s, Seen *seen, const Tokens *data, const TokenFile *shard) {
    Vocabulary theirs = vocabulary_like(shard->format.origin, copy_beside(shard).text);
    if (theirs.all && shard->format.longest_conversation) compare_template(seen, shard);
    if (theirs.all && seen->own.all) {
        json_t *lacking = compare_ids(s, seen->own, theirs, data);
        if (data < s->streams + s->train_count && json_object_size(lacking)) {
            size_t most = json_object_size(json_array_get(seen->new_tokens, 0));
            bool adds_more = json_object_size(lacking) > most;
            json_array_insert(seen->new_tokens, adds_more ? 0 : 1, lacking);
            if (adds_more && !s->lead->chat_file) s->carried = shard;
        }
        json_decref(lacking);
    }
    compare_added(seen, theirs, shard);
    vocabulary_free(theirs);
}

// Makes room for the new tokens, all of which the carried tokenizer must have.
static void add_tokens(Pretrained *model, json_t *lists, Vocabulary carried, const TokenFile *shard,
                       bool frozen) {
    size_t i;
    const char *name;
    json_t *tokens, *id;
    json_array_foreach(lists, i, tokens) {
        json_object_foreach(tokens, name, id) {
            json_int_t row = json_integer_value(id);
            if (!json_equal(json_object_get(carried.all, name), id) || row >= MAX_VOCAB)
                refuse("--data has the new token %s as %s, but the tokenizer of %s does not, and a "
                       "checkpoint carries only that one; prepare all sources with one --tokenizer",
                       show(json_string(name)).text, show(id).text, shard->path);
            model->rows = MAX(model->rows, row + 1);
        }
    }
    if (frozen && model->rows > model->config.vocab)
        refuse("--data adds %s, for which the embedding must grow; give --lora-embeddings yes",
               some_tokens(json_array_get(lists, 0)).text);
    say("notice: checkpoints get the tokenizer of --data, which adds %s%s",
        some_tokens(json_array_get(lists, 0)).text,
        text_if(model->rows > model->config.vocab,
                "; the embedding grows from %d rows to %d, and the new ones start at the mean row",
                model->config.vocab, model->rows));
}

// A chat model's tokenizer may rename spare tokens of its base.
static void note_lost_tokens(Vocabulary own, Vocabulary carried) {
    json_t *lost = json_copy(own.added), *id;
    const char *name;
    json_object_foreach(carried.all, name, id) json_object_del(lost, name);
    if (json_object_size(lost))
        say("notice: that tokenizer lacks the model's %s", some_tokens(lost).text);
    json_decref(lost);
}

// With `frozen`, no row can change.
static void prepare_rows(Sources *s, const Seen *seen, bool frozen) {
    Pretrained *model = &s->pretrained;
    Vocabulary carried = vocabulary_like(s->lead->origin, copy_beside(s->carried).text);
    if (json_array_size(seen->new_tokens)) {
        add_tokens(model, seen->new_tokens, carried, s->carried, frozen);
        note_lost_tokens(seen->own, carried);
        s->to_learn = NEW_TOKENS;
    }
    json_t *added = carried.added ?: seen->own.added, *suspects = s->lead->chat_file ? added : NULL;
    if ((suspects || model->rows > model->config.vocab) && !frozen && holds_model(model->weights)) {
        json_t *untrained = fresh_rows_find(model, suspects);
        if (json_object_size(untrained)) {
            say("notice: the embedding's rows for %s are almost zero, as untrained ones are, so "
                "they start at the mean row",
                some_tokens(untrained).text);
            s->to_learn = RESET_ROWS;
        }
        json_decref(untrained);
    }
    vocabulary_free(carried);
}

// `ends` is a config's eos_token_id: one id, or a list of them.
static bool is_among(const json_t *id, const json_t *ends) {
    for (size_t i = 0; i < json_array_size(ends); i++)
        if (json_equal(json_array_get(ends, i), id)) return true;
    return json_equal(ends, id);
}

// The shards' list of EOS tokens starts with one that ends their answers.
static bool has_new_end(const Pretrained *model, const TokenFile *chats) {
    json_t *theirs, *own;
    object_read(&theirs, path_in(copy_beside(chats).text, GENERATION).text);
    if (object_read(&own, path_in(model->tokenizer, GENERATION).text))
        object_read(&own, path_in(model->weights, GENERATION).text);
    const json_t *ends = json_object_get(theirs, "eos_token_id"),
                 *end = json_array_get(ends, 0) ?: ends;
    bool is_new = end && !is_among(end, json_object_get(own, "eos_token_id")) &&
                  !is_among(end, json_object_get(model->json, "eos_token_id"));
    json_decref(theirs);
    json_decref(own);
    return is_new;
}

void tokenizer_compare_added(Sources *s, const Options *asked) {
    Seen seen = {vocabulary_of(&s->pretrained), .new_tokens = json_array(), .added = json_object()};
    for (const Tokens *t = s->streams; t < s->streams + s->train_count + s->val_count; t++)
        for (const TokenFile *shard = t->files; shard < t->files + t->file_count; shard++) {
            bool same_folder =
                shard > t->files && !strcmp(copy_beside(shard).text, copy_beside(shard - 1).text);
            if (!same_folder) compare_shard(s, &seen, t, shard);
        }
    bool tunes = asked->work.schedule.steps && s->pretrained.folder && s->carried;
    if (tunes && s->lead->chat_file && has_new_end(&s->pretrained, s->carried))
        s->to_learn = NEW_END;
    if (tunes && seen.own.all) prepare_rows(s, &seen, asked->lora_embeddings == NO);
    vocabulary_free(seen.own);
    json_decref(seen.new_tokens);
    json_decref(seen.added);
}

// ---- What checkpoints carry ----

static bool has_vocabulary_like(Origin shards, const char *folder) {
    Vocabulary v = folder ? vocabulary_like(shards, folder) : (Vocabulary){0};
    vocabulary_free(v);
    return v.all;
}

// The shards' tokenizer: their copy of it, or once that is gone, the checkpoint's. Or NULL.
static const char *find_carried(const Sources *s, const char *copy, const char *checkpoint) {
    if (!s->carried || s->lead->origin.fingerprint <= BYTES_FINGERPRINT) return NULL;
    if (has_vocabulary_like(s->lead->origin, copy)) return copy;
    if (has_vocabulary_like(s->lead->origin, checkpoint)) return checkpoint;
    say("notice: checkpoints get no tokenizer or chat template from --data, since %s is gone",
        quoted(copy).text);
    return NULL;
}

void tokenizer_keep(Sources *s, const char *checkpoint, int seq_len) {
    Pretrained *model = &s->pretrained;
    Text copy = s->carried ? copy_beside(s->carried) : (Text){""};
    const char *own = model->folder && checkpoint ? checkpoint : model->tokenizer;
    // PEFT saves no generation_config.json.
    bool has_generation = !own || checkpoint || path_exists(path_in(own, GENERATION).text);
    const char *generation = has_generation ? own : model->weights;
    const char *theirs = find_carried(s, copy.text, checkpoint);
    if (theirs && (!own || s->lead->chat_file)) {
        // A new model, or one that learns conversations, also stops where the shards' texts do.
        model->tokenizer_files = tokenizer_files_read(theirs, theirs, theirs, seq_len);
        object_read(&model->generation, path_in(theirs, GENERATION).text);
    } else if (theirs) {
        // Texts bring new tokens, but leave a chat model its template.
        const char *rest = chat_template_hash(own) ? own : theirs;
        model->tokenizer_files = tokenizer_files_read(rest, theirs, generation, seq_len);
    } else if (own) {
        model->tokenizer_files = tokenizer_files_read(own, own, generation, seq_len);
    }
}
