// The command line.
#pragma once
#include "attention/split.h"
#include "model/config.h"
#include "model/optimizer.h"
#include "runtime/flags.h"

enum { MAX_RANKS = 1 << 14 };

typedef struct {
    SplitRequest split;
    bool recompute;
    int threads, plan, timeout;
    bool json;

    Paths data, val_data;
    int val_every, val_windows;
    bool no_shuffle;
    int64_t seed;

    const char *init; // or NULL
    int preset;
    Config config; // as given, with 0 for the rest, until options_settle_model

    Schedule schedule;
    int batch;
    const char *out, *trace;          // or NULL
    int save_every, keep, stop_after; // 0 where not given, but for keep
    bool resume;

    uint64_t given; // which flags were on the command line
} Options;

// Refuses bad flags. Answers --help and --version, and exits.
Options options_parse(int argc, char **argv);

// Does the model's vocabulary depend on the data? Only the tiny preset's does, without --vocab.
bool options_need_data_vocab(const Options *o);

// Completes o->config from `loaded` (the model of --init), or else from the preset and data_vocab.
void options_settle_model(Options *o, const Config *loaded, int data_vocab);

// Every setting, under its flag's name with underscores: {"seq_len": 1024, "init": null, ...}.
json_t *options_json(const Options *o);
