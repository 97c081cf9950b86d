// What a run is asked to do. Only run/setup/ writes these, and each part of the program takes just
// the small struct that it needs. To add a flag, give it a field here and a row in flags.c.
#pragma once
#include "data/windows.h"
#include "model/model.h"

enum { MAX_RANKS = 1 << 14, MAX_SEQ_LEN = 16 << 20, MAX_STEPS = 1 << 30 };

typedef struct {
    Paths *list; // one for each time that the flag is given
    int count;
} PathLists;

typedef struct {
    PathLists train, val;
    const char *mix; // or NULL
    int token_type, val_windows;
    bool no_shuffle;
    int64_t seed; // of the windows' order, and also of new weights and of samples
} DataFlags;

// What would follow if a flag were changed. Advice must know that, to name only changes that work.
typedef struct {
    int fsdp;          // as it was asked for: 0 for the default, and MAX_RANKS for all
    double card_bytes; // the whole memory of the smallest GPU, or 0
    int ranks_per_host;
    Method method_without_bitwise;
    int length_multiple; // of --seq-len, or 0 if a resume has fixed that
    bool may_adapt;      // --lora could be added
    bool needs_embeddings, may_freeze_embeddings;
} Leeway;

// What is computed, and by how many ranks.
typedef struct {
    Config config;
    SplitRequest split;
    Schedule schedule; // with no steps, there is only a forward pass
    int ranks, batch;
    int kernels;                // the Kernels that are asked for
    bool recompute, offload;    // the least that the run gives up to save memory
    const char *why_embeddings; // the reason for config.lora.embeddings, be it yes or no
    Leeway leeway;
} Workload;

typedef struct {
    double device, host; // in GiB, and infinite where not given
} MemoryFlags;

typedef struct {
    int ranks;        // or 0 for a real run
    const char *gpu;  // or NULL
    const Card *card; // of that name
    bool json;
    bool whole_run;  // the number of steps was asked for, so their time is worth giving
    int checkpoints; // the most that the run's folder holds at once
} PlanFlags;

typedef struct {
    const char *path; // or NULL
    bool resume;
    int keep;
} OutFlags;

typedef struct {
    int length;         // or 0
    const char *prompt; // or NULL
} SampleFlags;

typedef struct {
    DataFlags data;
    Workload work;
    MemoryFlags memory;
    PlanFlags plan;
    OutFlags out;
    SampleFlags sample;

    const char *init, *base, *trace;       // or NULL
    int val_every, save_every, stop_after; // 0 where not given
    int in_bf16, threads, timeout;

    // These only decide the fields above, and are recorded.
    int preset;    // -1 with --init alone
    double epochs; // or 0
    enum { UNSTATED = -1, YES, NO } lora_embeddings;
    const char *betas, *rope_scaling;
    json_t *given;    // the flags on the command line, and those that --resume took over
    json_t *resumed;  // the settings of the run that --resume found, or NULL
    int resumed_step; // of its newest checkpoint, or 0
} Options;
