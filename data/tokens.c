#include "data/tokens.h"

#include <inttypes.h>

enum { TEXT_LIMIT_BYTES = 1 << 30 }; // per stream; every rank holds a copy
enum { SAMPLE_RUNS = 256, RUN_TOKENS = 1 << 14 };
enum { GPT2_VOCAB = 50257, LLAMA3_VOCAB = 128256, LIKELY_VOCAB_LIMIT = 1 << 20 };

// ---- Reading ----

const TokenFile *tokens_file_at(const Tokens *tokens, int64_t position) {
    int low = 0, high = tokens->file_count - 1;
    while (low < high) {
        int middle = (low + high + 1) / 2;
        if (tokens->files[middle].start <= position)
            low = middle;
        else
            high = middle - 1;
    }
    return &tokens->files[low];
}

// A token file is open only while it is read, so there may be any number of them, of any size.
static const char *read_unchanged(Bytes part, const TokenFile *file, int64_t offset) {
    const struct stat *then = &file->status;
    struct stat now;
    const char *error = file_read(&part, &now, file->path, offset);
    if (error) return error;
    if (now.st_size != then->st_size) return "its size has changed";
    bool same = now.st_ino == then->st_ino && now.st_mtim.tv_sec == then->st_mtim.tv_sec &&
                now.st_mtim.tv_nsec == then->st_mtim.tv_nsec;
    return same ? NULL : "it has been replaced or written to";
}

// Reads up to RUN_TOKENS values of any size.
static const char *read_run(Tokens *tokens, int64_t *out, int64_t start, int count) {
    uint8_t buffer[8 * RUN_TOKENS];
    for (int done = 0; done < count;) {
        const TokenFile *file = tokens_file_at(tokens, start + done);
        const TokenFormat *format = &file->format;
        int64_t at = start + done - file->start, some = MIN(count - done, format->count - at);
        Bytes part = {file->text ? file->text + at : buffer, some * format->width};
        const char *error =
            file->text ? NULL : read_unchanged(part, file, format->offset + at * format->width);
        tokens->lost |= error != NULL;
        if (error)
            return problem("%s %s can no longer be read on host %s: %s; put it back as it was",
                           tokens->flag, file->path, world.host, error);
        for (int64_t i = 0; i < some; i++)
            out[done++] = format_token(format, part.data + i * format->width);
    }
    return NULL;
}

static const char *stray_token(const Tokens *tokens, int64_t position, int64_t token, int vocab) {
    const TokenFile *file = tokens_file_at(tokens, position);
    Text shown = text_of(file->format.is_signed ? "%" PRId64 : "%" PRIu64, token), advice = {""};
    if (token < 0 && format_has_masks(&file->format)) {
        token = ~token;
        shown = text_of("%" PRId64 " (stored as %s)", token, shown.text);
    }
    if (token >= 0 && token < TOKEN_VOCAB_LIMIT)
        advice = text_of(", or give a new model --vocab %d or more",
                         MAX((int)token + 1, tokens_vocab(tokens)));
    return problem(
        "%s %s has token %s at offset %" PRId64 ", outside the vocabulary of %d; tokenize "
        "with the model's own tokenizer%s",
        tokens->flag, file->path, shown.text, position - file->start, vocab, advice.text);
}

const char *tokens_read(Tokens *tokens, int *out, int64_t start, int count, int vocab) {
    if (start < 0 || count > tokens->count - start) crash("read past the end of %s", tokens->flag);
    int64_t run[RUN_TOKENS];
    for (int done = 0; done < count; done += RUN_TOKENS) {
        int some = MIN(count - done, RUN_TOKENS);
        const char *error = read_run(tokens, run, start + done, some);
        if (error) return error;
        for (int i = 0; i < some; i++) {
            bool masked =
                run[i] < 0 && format_has_masks(&tokens_file_at(tokens, start + done + i)->format);
            if (run[i] < (masked ? -vocab : 0) || run[i] >= vocab)
                return stray_token(tokens, start + done + i, run[i], vocab);
            out[done + i] = run[i];
        }
    }
    return NULL;
}

// ---- Opening ----

// A base model and its chat model share a fingerprint, though their sizes may differ.
static const char *origins_differ(Origin a, Origin b) {
    if (!a.fingerprint || !b.fingerprint)
        return a.vocab == b.vocab
                   ? NULL
                   : problem("vocabularies of %d and %d (0 for unknown)", a.vocab, b.vocab);
    if (a.doc_token != b.doc_token)
        return problem("the document tokens %d and %d", a.doc_token, b.doc_token);
    return a.fingerprint == b.fingerprint ? NULL : "different vocabularies";
}

static void refuse_mix(const Tokens *tokens, const TokenFile *b) {
    const TokenFile *a = tokens->files;
    if (a->format.kind != b->format.kind)
        refuse("%s mixes kinds of file: %s (%s) and %s (%s); give one kind, with a glob",
               tokens->flag, a->path, format_describe(&a->format).text, b->path,
               format_describe(&b->format).text);
    const char *difference = origins_differ(tokens->origin, b->format.origin);
    if (difference && a != b)
        refuse("%s mixes tokenizers: the files from %s on, and %s, record %s; prepare all shards "
               "with one --tokenizer and --doc-token",
               tokens->flag, a->path, b->path, difference);
}

static void identify(const char *flag, TokenFile *file, TokenType type) {
    static uint8_t buffer[SNIFF_BYTES];
    Bytes start = {buffer, sizeof buffer}, index = {0};
    Text index_path = path_beside(file->path, ".bin", ".idx");
    const char *error = file_read(&start, &file->status, file->path, 0);
    if (error) refuse("%s %s cannot be read: %s", flag, file->path, error);
    if (type == TYPE_UNSTATED && path_exists(index_path.text))
        error = file_map(&index, index_path.text);
    if (error)
        refuse("%s %s cannot be read: %s; or give --token-type", flag, index_path.text, error);
    error = starts_with(index, MEGATRON_MAGIC)
                ? format_parse_megatron(&file->format, index, file->status.st_size)
                : format_parse(&file->format, start, file->status.st_size, file->path, type);
    file_unmap(index);
    if (error) refuse("%s %s %s", flag, file->path, error);
}

static void load_text(const Tokens *tokens, TokenFile *file) {
    if (tokens->count + file->format.count > TEXT_LIMIT_BYTES)
        refuse("%s %s takes the text past 1 GiB, the most that is read into memory; make shards "
               "of it with %s FILE --tokenizer bytes --out DIR",
               tokens->flag, file->path, prepare_command());
    file->text = host_alloc(file->format.count, 1);
    Bytes text = {file->text, file->format.count};
    const char *error = read_unchanged(text, file, 0);
    if (error) refuse("%s %s cannot be read: %s", tokens->flag, file->path, error);
    file->format.count = format_clean_text(file->text, text);
}

static void refuse_under_both_flags(const char *flag, const TokenFile *file) {
    static json_t *trained; // for each file's identity, its path under --data, which opens first
    Text identity = file_identity(&file->status);
    if (!trained) trained = json_object();
    const char *path = json_string_value(json_object_get(trained, identity.text));
    if (!strcmp(flag, "--data"))
        json_object_set_new(trained, identity.text, json_string_nocheck(file->path));
    else if (path)
        refuse(
            "--data %s and %s %s are the same file; keep the two apart, as %s --val-fraction does",
            path, flag, file->path, prepare_command());
}

// An empty text file is left out, so it may lie among files of any kind.
static void append_file(Tokens *tokens, char *path, TokenType type) {
    TokenFile *file = &tokens->files[tokens->file_count];
    *file = (TokenFile){.path = path, .start = tokens->count};
    identify(tokens->flag, file, type);
    if (file->format.count == 0) return;
    refuse_mix(tokens, file);
    refuse_under_both_flags(tokens->flag, file);
    if (file->format.kind == KIND_TEXT) load_text(tokens, file);
    int vocab = MAX(tokens->origin.vocab, file->format.origin.vocab);
    if (!tokens->origin.fingerprint) tokens->origin = file->format.origin;
    tokens->origin.vocab = vocab;
    tokens->has_masks |= format_has_masks(&file->format);
    if (file->format.longest_conversation) tokens->chat_file = file;
    tokens->count += file->format.count;
    tokens->file_count++;
}

// A masked token is stored as ~id, so a file with masks has many different negative values. One
// whose only negative value is -1 or -100 holds another trainer's labels or padding instead.
static void refuse_labels(Tokens *tokens, const TokenFile *file, int64_t value) {
    int64_t run[RUN_TOKENS];
    for (int64_t at = 0; at < file->format.count; at += RUN_TOKENS) {
        int some = MIN(file->format.count - at, RUN_TOKENS);
        const char *error = read_run(tokens, run, file->start + at, some);
        if (error) refuse("%s", error);
        for (int i = 0; i < some; i++)
            if (run[i] < 0 && run[i] != value) return;
    }
    refuse("%s %s has no negative value but %d, so it holds labels or padding; store every input, "
           "and one that is no target as -1 - id",
           tokens->flag, file->path, (int)value);
}

// The sample is the whole of a short stream, or else evenly spaced runs from its first token to its
// last. Checkpoints hold the hash, so a change here is a change of their format.
static void take_sample(Tokens *tokens) {
    int64_t run[RUN_TOKENS] = {0}, count = tokens->count;
    int64_t skipped = MAX(count - SAMPLE_RUNS * RUN_TOKENS, 0);
    const TokenFile *checked = NULL;
    int64_t targets = 0;
    tokens->hash = count;
    for (int r = 0; r < MIN(SAMPLE_RUNS, ceil_div(count, RUN_TOKENS)); r++) {
        int64_t start = r * RUN_TOKENS + skipped * r / (SAMPLE_RUNS - 1);
        int some = MIN(count - start, RUN_TOKENS);
        const char *error = read_run(tokens, run, start, some);
        if (error) refuse("%s", error);
        for (int i = 0; i < some; i++) {
            tokens->hash = random_bits(tokens->hash, run[i]);
            // A huge id means a damaged file, which tokens_read will report. It must not size the
            // model.
            int64_t id = run[i] < 0 && tokens->has_masks ? ~run[i] : run[i];
            if (id >= tokens->sample_vocab && id < LIKELY_VOCAB_LIMIT)
                tokens->sample_vocab = id + 1;
            if (run[i] >= 0) targets++;
            if (run[i] != -1 && run[i] != -100) continue;
            const TokenFile *file = tokens_file_at(tokens, start + i);
            if (file == checked || !format_has_masks(&file->format) || file->format.origin.vocab)
                continue;
            refuse_labels(tokens, file, run[i]);
            checked = file;
        }
    }
    tokens->target_share = (double)targets / (count - skipped);
}

static void refuse_ranks_that_differ(const Tokens *tokens) {
    Text mine = text_of("%" PRId64 " tokens with hash %016" PRIx64 " and a vocabulary of %d",
                        tokens->count, tokens->hash, tokens_vocab(tokens));
    Text first = mine;
    ranks_broadcast(&first, sizeof first);
    if (strcmp(mine.text, first.text) != 0)
        refuse(
            "%s %s differs between hosts: it has %s, but rank 0's has %s; copy the same files to "
            "every host",
            tokens->flag, tokens->name, mine.text, first.text);
}

Tokens tokens_open(const char *flag, Paths paths, TokenType type) {
    Text name = text_of(paths.count > 1 ? "%s and %d more" : "%s", paths.paths[0], paths.count - 1);
    Tokens tokens = {.flag = flag, .name = strdup(name.text)};
    Paths found = files_find(flag, paths);
    tokens.files = host_alloc(found.count, sizeof *tokens.files);
    for (int i = 0; i < found.count; i++) append_file(&tokens, found.paths[i], type);
    free(found.paths);
    if (tokens.count == 0) refuse("%s %s is empty; give text or tokens", flag, paths.paths[0]);
    tokens.is_text = tokens.files[0].format.kind == KIND_TEXT;
    take_sample(&tokens);
    refuse_ranks_that_differ(&tokens);
    return tokens;
}

static bool past_bytes(const Tokens *t) { return MAX(t->origin.vocab, t->sample_vocab) > 256; }

static bool goes_past(const Tokens *bare, const Tokens *known) {
    return !bare->origin.vocab && known->origin.vocab && bare->sample_vocab > known->origin.vocab;
}

void tokens_check_pair(const Tokens *a, const Tokens *b) {
    const char *difference =
        a->origin.vocab && b->origin.vocab ? origins_differ(a->origin, b->origin) : NULL;
    TokenKind x = a->files->format.kind, y = b->files->format.kind;
    if (!strcmp(a->flag, b->flag) && MIN(x, y) == KIND_LLMC_16 && MAX(x, y) == KIND_LLMC_32)
        difference = "llm.c shards of 16 bits in one and of 32 in the other";
    if (!strcmp(a->flag, b->flag) && (goes_past(a, b) || goes_past(b, a)))
        difference = "ids in one that are past the vocabulary of the other";
    if ((tokens_are_bytes(a) && past_bytes(b)) || (tokens_are_bytes(b) && past_bytes(a)))
        difference = "bytes in one and a tokenizer's ids in the other";
    if (difference)
        refuse("%s %s and %s %s have %s; prepare both with one --tokenizer and --doc-token",
               a->flag, a->files->path, b->flag, b->files->path, difference);
}

bool tokens_are_bytes(const Tokens *tokens) {
    return tokens->is_text ||
           (tokens->origin.vocab == 256 && tokens->origin.fingerprint <= BYTES_FINGERPRINT);
}

int tokens_vocab(const Tokens *tokens) {
    if (tokens->is_text) return 256;
    const TokenFormat *format = &tokens->files[0].format;
    int seen = tokens->sample_vocab;
    if (tokens->origin.vocab) return tokens->origin.vocab;
    if (format->kind == KIND_LLMC_16) return seen <= GPT2_VOCAB ? GPT2_VOCAB : 1 << 16;
    if (format->kind == KIND_LLMC_32 && seen <= LLAMA3_VOCAB) return LLAMA3_VOCAB;
    return round_up(MAX(seen, 1), 256); // with room for tokens that the sample missed
}
