// The command line. One table drives parsing, --help, run.json and what a resume may change.
#pragma once
#include "data/windows.h"
#include "model/model.h"

enum { MAX_RANKS = 1 << 14, MAX_SEQ_LEN = 16 << 20, MAX_STEPS = 1 << 30 };

typedef struct {
    Paths *list; // one for each time that the flag is given
    int count;
} Sources;

typedef struct {
    SplitRequest split;
    int kernels, in_bf16, threads, plan, timeout;
    const char *gpu;            // or NULL
    double memory, host_memory; // in GiB, and infinite where not given
    bool recompute, offload, json, help, version;

    Sources data, val_data;
    const char *mix; // or NULL
    int val_every, val_windows, token_type;
    bool no_shuffle;
    int64_t seed;

    const char *init, *rope_scaling; // or NULL
    int preset;                      // -1 with --init alone
    Config config;                   // as given, with 0 for the rest, until options_settle_model

    Schedule schedule;
    int batch;
    double epochs;                    // or 0
    const char *betas;                // as given
    const char *out, *trace;          // or NULL
    int save_every, keep, stop_after; // 0 where not given, but for keep
    bool resume;
    int sample;
    const char *prompt; // or NULL

    bool given[80]; // for each row of FLAGS: on the command line, or taken over by --resume?
    bool init_taken_over;
    json_t *resumed; // the settings of the run that --resume found, or NULL
} Options;

// What a flag sets: a bool; an int; an int that takes k and M; an int64_t; a double; an int that
// counts the words of `value`, "a|b|c"; a const char *; Sources; Bitwise.
typedef enum {
    F_SWITCH,
    F_INT,
    F_TOKENS,
    F_INT64,
    F_NUMBER,
    F_CHOICE,
    F_TEXT,
    F_PATHS,
    F_BITWISE
} FlagKind;

// On --resume, a setting may change freely, with a notice, or not at all. If it is not given, it
// keeps the run's value, unless it is for ONE_START only.
typedef enum { FREE, NOTED, FIXED, ONE_START, UNRECORDED } Policy;

// A row with only `help` is a heading, and an empty row ends the table.
typedef struct {
    const char *name, *value;
    FlagKind kind;
    size_t offset; // in Options
    double min, max;
    Policy policy;
    const char *fallback; // parsed as the default, unless it is in parentheses
    const char *help;
} Flag;
extern const Flag FLAGS[];

// ---- flags.c: words to values ----

const Flag *flag_named(const char *name);
Text flag_choice(const Flag *f, int index); // empty past the last
void flag_set(Options *o, const Flag *f, const char *text);
bool numbers_parse(double *numbers, int count, const char *text); // just `count`, as in 3,2?
bool flag_given(const Options *o, const char *name);
Options flags_parse(int argc, char **argv); // answers --help and --version, and exits

// ---- options.c: what they mean together ----

Method options_method(const Options *o); // given or by default
void options_settle(Options *o); // refuses flags that do not go together, and fills in defaults
void options_settle_schedule(Options *o, int64_t windows); // given how many --data has
double default_min_lr(int steps, double lr);
int default_warmup(int steps);
const Card *options_card(const Options *o); // of --gpu, or NULL
// Completes o->config from `loaded` (the model of --init), or else from the preset and data_vocab.
void options_settle_model(Options *o, const Config *loaded, int data_vocab);
