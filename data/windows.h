// Cuts a stream into windows of seq_len inputs and their successors, and orders them.
#pragma once
#include "data/tokens.h"

typedef struct {
    Tokens *tokens;
    int seq_len, vocab;
    int64_t count; // floor((tokens - 1) / seq_len)
    bool shuffle;
    uint64_t seed;
} Windows;

// No tokens give no windows.
// Refuses a stream that is shorter than one window, or whose start has a token past the vocabulary.
Windows windows_open(Tokens *tokens, int seq_len, int vocab, bool shuffle, uint64_t seed);

// The window that comes n-th, from 0, over all epochs. It is a pure function, so a run's place in
// its data is just its step.
int64_t windows_pick(const Windows *windows, int64_t n);

// Reads the seq_len + 1 tokens of the n-th window. Returns NULL, or the problem of tokens_read.
const char *windows_read(const Windows *windows, int *out, int64_t n);
