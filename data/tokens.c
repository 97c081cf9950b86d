#include "data/tokens.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "data/formats.h"

enum { TEXT_LIMIT_BYTES = 1 << 30 }; // per stream; every rank holds a copy
enum { SAMPLE_RUNS = 256, RUN_TOKENS = 1 << 14 };
enum { GPT2_VOCAB = 50257, LLAMA3_VOCAB = 128256, LIKELY_VOCAB_LIMIT = 1 << 20 };

// A token file is mapped only while it is read. So any number of them stays within the limits on
// descriptors and mappings, and one that was cut short since the start gives an error, not SIGBUS.
struct TokenFile {
    char *path;
    struct stat status;
    TokenFormat format;
    int64_t start; // of its first token in the stream
    uint8_t *text; // the cleaned text, or NULL for a token file
};

// ---- Reading ----

static const TokenFile *file_at(const Tokens *tokens, int64_t position) {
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

// Reads values of any size.
static const char *read_run(const Tokens *tokens, int64_t *out, int64_t start, int count) {
    for (int done = 0; done < count;) {
        const TokenFile *file = file_at(tokens, start + done);
        Bytes mapped = {0};
        const char *error = file->text ? NULL : file_map(&mapped, file->path);
        if (!error && !file->text && mapped.size != (size_t)file->status.st_size)
            error = "its size has changed";
        for (int64_t at = start + done - file->start;
             !error && done < count && at < file->format.count;)
            out[done++] = format_token(&file->format, file->text ?: mapped.data, at++);
        file_unmap(mapped);
        if (error)
            return problem("%s %s can no longer be read on host %s: %s; put it back as it was",
                           tokens->flag, file->path, world.host, error);
    }
    return NULL;
}

static const char *stray_token(const Tokens *tokens, int64_t position, int64_t token, int vocab) {
    const TokenFile *file = file_at(tokens, position);
    Text advice = {""};
    if (token >= 0 && token < TOKEN_VOCAB_LIMIT)
        advice = text_of(", or give a new model --vocab %d or more",
                         MAX((int)token + 1, tokens_vocab(tokens)));
    return problem("%s %s has token %s at offset %" PRId64
                   ", outside the vocabulary of %d; tokenize "
                   "with the model's own tokenizer%s",
                   tokens->flag, file->path,
                   text_of(file->format.is_signed ? "%" PRId64 : "%" PRIu64, token).text,
                   position - file->start, vocab, advice.text);
}

const char *tokens_read(const Tokens *tokens, int *out, int64_t start, int count, int vocab) {
    if (start < 0 || count > tokens->count - start) crash("read past the end of %s", tokens->flag);
    int64_t run[RUN_TOKENS];
    for (int done = 0; done < count; done += RUN_TOKENS) {
        int some = MIN(count - done, RUN_TOKENS);
        const char *error = read_run(tokens, run, start + done, some);
        if (error) return error;
        for (int i = 0; i < some; i++) {
            if (run[i] < 0 || run[i] >= vocab)
                return stray_token(tokens, start + done + i, run[i], vocab);
            out[done + i] = run[i];
        }
    }
    return NULL;
}

// ---- Opening ----

static void refuse_mix(const char *flag, const TokenFile *a, const TokenFile *b) {
    if (a->format.kind != b->format.kind)
        refuse("%s mixes kinds of file: %s (%s) and %s (%s); give one kind, with a glob", flag,
               a->path, format_describe(a->format.kind), b->path, format_describe(b->format.kind));
    if (a->format.vocab != b->format.vocab)
        refuse("%s mixes tokenizers: %s records a vocabulary of %d and %s one of %d (0 for none); "
               "prepare all shards with one tokenizer",
               flag, a->path, a->format.vocab, b->path, b->format.vocab);
}

// Text files without a byte are left out, so they mix with any kind.
static void append_file(Tokens *tokens, char *path) {
    TokenFile *file = &tokens->files[tokens->file_count];
    *file = (TokenFile){.path = path, .start = tokens->count};
    Bytes bytes;
    const char *error = file_map(&bytes, path) ?: os_problem(stat(path, &file->status));
    if (error) refuse("%s %s cannot be read: %s", tokens->flag, path, error);
    error = format_parse(&file->format, bytes, path);
    if (error) refuse("%s %s %s", tokens->flag, path, error);
    if (bytes.size == 0) return;
    refuse_mix(tokens->flag, tokens->files, file);
    if (file->format.kind == KIND_TEXT) {
        if (tokens->count + bytes.size > TEXT_LIMIT_BYTES)
            refuse(
                "%s %s takes the text past 1 GiB, the most that is read into memory; make shards "
                "of it with data/prepare.py FILE --tokenizer bytes --out DIR",
                tokens->flag, path);
        file->text = host_alloc(bytes.size, 1);
        file->format.count = format_clean_text(file->text, bytes);
    }
    file_unmap(bytes);
    tokens->count += file->format.count;
    tokens->file_count++;
}

// The sample is the whole of a short stream, or else evenly spaced runs from its first token to its
// last. Checkpoints hold the hash, so a change here is a change of their format.
static void take_sample(Tokens *tokens) {
    int64_t run[RUN_TOKENS], count = tokens->count;
    int64_t skipped = MAX(count - SAMPLE_RUNS * RUN_TOKENS, 0);
    tokens->hash = count;
    for (int r = 0; r < MIN(SAMPLE_RUNS, ceil_div(count, RUN_TOKENS)); r++) {
        int64_t start = r * RUN_TOKENS + skipped * r / (SAMPLE_RUNS - 1);
        int some = MIN(count - start, RUN_TOKENS);
        const char *error = read_run(tokens, run, start, some);
        if (error) refuse("%s", error);
        for (int i = 0; i < some; i++) {
            tokens->hash = random_bits(tokens->hash, run[i]);
            // A wild value is damage, for tokens_read to name, and no reason for a huge model.
            if (run[i] >= tokens->sample_vocab && run[i] < LIKELY_VOCAB_LIMIT)
                tokens->sample_vocab = run[i] + 1;
        }
    }
}

static void refuse_ranks_that_differ(const Tokens *tokens) {
    Text mine = text_of("%" PRId64 " tokens with hash %016" PRIx64 " and a vocabulary of %d",
                        tokens->count, tokens->hash, tokens_vocab(tokens));
    Text first = mine;
    ranks_broadcast(&first, sizeof first);
    if (strcmp(mine.text, first.text) != 0)
        refuse("%s differs between hosts: it has %s, but rank 0's has %s; copy the same files to "
               "every host",
               tokens->flag, mine.text, first.text);
    ranks_agree();
}

Tokens tokens_open(const char *flag, Paths paths) {
    Tokens tokens = {.flag = flag, .kind = "no data"};
    if (paths.count == 0) return tokens;
    Paths found = files_find(flag, paths);
    tokens.files = host_alloc(found.count, sizeof *tokens.files);
    for (int i = 0; i < found.count; i++) append_file(&tokens, found.paths[i]);
    free(found.paths);
    if (tokens.count == 0) refuse("%s %s is empty; give text or tokens", flag, paths.paths[0]);
    tokens.kind = format_describe(tokens.files[0].format.kind);
    tokens.is_text = tokens.files[0].format.kind == KIND_TEXT;
    take_sample(&tokens);
    refuse_ranks_that_differ(&tokens);
    return tokens;
}

void tokens_refuse_overlap(const Tokens *a, const Tokens *b) {
    for (int i = 0; i < a->file_count; i++)
        for (int j = 0; j < b->file_count; j++) {
            const TokenFile *x = &a->files[i], *y = &b->files[j];
            if (x->status.st_ino == y->status.st_ino && x->status.st_dev == y->status.st_dev)
                refuse("%s %s and %s %s are the same file; keep the two apart, as "
                       "data/prepare.py --val-fraction does",
                       a->flag, x->path, b->flag, y->path);
        }
}

bool tokens_are_bytes(const Tokens *tokens) {
    return tokens->is_text || (tokens->file_count && tokens->files[0].format.vocab == 256);
}

int tokens_vocab(const Tokens *tokens) {
    if (tokens->file_count == 0 || tokens->is_text) return 256;
    const TokenFormat *format = &tokens->files[0].format;
    int seen = tokens->sample_vocab;
    if (format->vocab) return format->vocab;
    if (format->kind == KIND_LLMC_16) return seen <= GPT2_VOCAB ? GPT2_VOCAB : 1 << 16;
    if (format->kind == KIND_LLMC_32 && seen <= LLAMA3_VOCAB) return LLAMA3_VOCAB;
    return round_up(MAX(seen, 1), 256); // with room for tokens that the sample missed
}
