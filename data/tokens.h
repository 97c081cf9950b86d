// A stream of tokens: the files behind --data or --val-data, end to end.
#pragma once
#include "data/formats.h"

// ---- files.c ----

// Expands globs, and folders with their subfolders but without hidden names, indexes or what a run
// wrote. Returns the names in bytewise order, for the caller to free. Refuses an empty folder.
Paths files_find(const char *flag, Paths given);
bool belongs_to_run(const char *path); // did a run, or a tool for runs, write it there?
Text path_beside(const char *path, const char *suffix, const char *other); // "" without the suffix

// ---- tokens.c ----

typedef struct {
    char *path;
    struct stat status; // at the start
    TokenFormat format;
    int64_t start; // of its first token in the stream
    uint8_t *text; // the cleaned text, or NULL for a token file
} TokenFile;

typedef struct {
    const char *flag; // "--data" or "--val-data", for messages
    const char *name; // as the user gave it
    bool is_text;
    Origin origin;       // the most complete one that its files record
    int64_t count;       // of tokens
    uint64_t hash;       // of a sample of the tokens, whatever the files are called
    int sample_vocab;    // one more than the largest token of that sample
    bool has_masks;      // its files are of a kind that can mask tokens
    double target_share; // of the sample
    TokenFile *files;
    int file_count;
    const TokenFile *chat_file; // one that holds conversations, or NULL
    bool lost;                  // has a read met a file that is gone or changed?
} Tokens;

// Collective. Refuses files that it cannot read as tokens, validation files that --data has too,
// and ranks whose tokens differ.
Tokens tokens_open(const char *flag, Paths paths, TokenType type);

// Refuses streams that are known to be of different tokenizers.
void tokens_check_pair(const Tokens *a, const Tokens *b);
int tokens_vocab(const Tokens *tokens);      // a vocabulary that fits them: 256 for text
bool tokens_are_bytes(const Tokens *tokens); // text, or files that prepare.py made of bytes

const TokenFile *tokens_file_at(const Tokens *tokens, int64_t position);

// Copies `count` tokens from `start` on, across file boundaries, masks and all. Returns NULL, or a
// problem: an id outside [0, vocab), or a file that is gone or changed.
const char *tokens_read(Tokens *tokens, int *out, int64_t start, int count, int vocab);
