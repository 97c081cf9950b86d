// Cuts a stream into windows of seq_len inputs and their successors, and orders them.
#pragma once
#include "data/tokens.h"

typedef struct {
    Tokens *tokens;
    int seq_len, vocab;
    int64_t count;
    bool shuffle;
    uint64_t seed;
    double share;   // of a mix, in any unit
    int64_t *picks; // [picked] if not NULL, these windows alone, in this order
    int picked;
} Windows;

// Several sources, each with its own windows, order and epochs.
typedef struct {
    Windows *sources;
    int count;
} Mix;

static inline int64_t windows_in(const Tokens *t, int seq_len) { return (t->count - 1) / seq_len; }

// Refuses a stream that is shorter than one window, or whose start has a token past the vocabulary.
Windows windows_open(Tokens *tokens, int seq_len, int vocab, bool shuffle, uint64_t seed);

// The window that comes n-th, from 0, over all epochs. It is a pure function, so a run's place in
// its data is just its step.
int64_t windows_pick(const Windows *windows, int64_t n);

// Reads the seq_len + 1 tokens of the n-th window. Returns NULL, or the problem of tokens_read.
const char *windows_read(const Windows *windows, int *out, int64_t n);

// The source of a mix's *n-th window. Changes *n to that window's turn within its source.
const Windows *mix_pick(Mix mix, int64_t *n);
double mix_shares(Mix mix); // their sum
