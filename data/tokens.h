// A stream of tokens: the files behind --data or --val-data, end to end.
#pragma once
#include "runtime/disk.h"

// Files, folders or globs, as given. The shell may have expanded one glob into many.
typedef struct {
    char **paths;
    int count;
} Paths;

// Expands globs, and folders with their subfolders but without hidden names. Returns each name
// once, in bytewise order; the caller frees the names and the array. Refuses a path with no file.
Paths files_find(const char *flag, Paths given);

typedef struct TokenFile TokenFile;

typedef struct {
    const char *flag; // "--data" or "--val-data", for messages
    const char *kind; // for the start-up summary, such as "text, one token per byte"
    bool is_text;
    int64_t count;    // of tokens; 0 for a stream of no paths
    uint64_t hash;    // of a sample of the tokens, whatever the files are called
    int sample_vocab; // one more than the largest token of that sample
    TokenFile *files;
    int file_count;
} Tokens;

// Collective. Refuses files that it cannot read as tokens, and ranks whose tokens differ.
Tokens tokens_open(const char *flag, Paths paths);

void tokens_refuse_overlap(const Tokens *a, const Tokens *b); // a file that is in both
int tokens_vocab(const Tokens *tokens);      // a vocabulary that fits them: 256 for text
bool tokens_are_bytes(const Tokens *tokens); // text, or files that prepare.py made of bytes

// Copies `count` tokens from `start` on, across file boundaries. Returns NULL, or a problem:
// a token outside [0, vocab), or a file that has gone or changed its size.
const char *tokens_read(const Tokens *tokens, int *out, int64_t start, int count, int vocab);
