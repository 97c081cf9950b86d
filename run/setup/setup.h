// From flags to a run that is ready to take its memory. start.c calls these in order.
// Functions are collective, unless they say otherwise.
#pragma once
#include "run/checkpoint/checkpoint.h"
#include "run/setup/flags.h"

// The flags of a command, with what --resume has found.
typedef struct {
    json_t *flags;            // those that were typed, and those that the run had
    json_t *settings;         // of that run, or NULL if there is none
    int step;                 // of its newest checkpoint, or 0
    const char *checkpoint;   // that checkpoint, on rank 0; or NULL
    const char *model_folder; // --init, or the checkpoint if that stands in for it; or NULL
} Resumed;

// ---- sources.c and tokenizer.c: the model and the data that a run is given ----

typedef struct {
    Pretrained pretrained; // of --init
    Tokens *streams;       // all of --data, and then all of --val-data
    int train_count, val_count;
    const Tokens *lead;       // the stream to take the tokenizer from, or NULL
    const TokenFile *carried; // on rank 0: checkpoints get the tokenizer beside this shard; or NULL
    int vocab;                // that a new model needs for them
    int64_t tokens;           // of all --data
    uint64_t hash;            // likewise
    enum { KNOWN_TOKENS, NEW_TOKENS, RESET_ROWS, NEW_END } to_learn; // what frozen rows could not
} Sources;

Sources sources_open(const Options *asked, const Resumed *resumed);

// These are for rank 0 alone. The first refuses data of another tokenizer than the model's.
void tokenizer_check(const Sources *s);
// Also refuses added tokens and templates that disagree. For training, it finds the new tokens.
void tokenizer_compare_added(Sources *s, const Options *asked);
// Reads the files that checkpoints will carry. `checkpoint` is the one that is resumed, or NULL.
void tokenizer_keep(Sources *s, const char *checkpoint, int seq_len);

// ---- options.c: what the flags mean together ----

// Refuses flags that do not go together, before any file is opened. Also chooses the precision.
Options options_asked(const Resumed *resumed);
// Adds all that depends on the model and the data. The result lasts, and never changes.
const Options *options_settle(const Options *asked, const Sources *sources);
Method options_method(const Options *o); // given or by default
double default_min_lr(int steps, double lr);
int default_warmup(int steps);

// ---- lora.c ----

// Part of options_settle. `source` is the config of --init, or a preset's.
void lora_settle(Options *o, const Config *source, const Sources *sources);

// ---- inputs.c: the windows that a run reads ----

typedef struct {
    Mix data, val;  // each source of `val` is a set, with the windows that it picked
    bool has_masks; // may any source mask tokens?
    int *window;    // [seq_len + 1] the sequence at hand, whole, on the host
    Text unread;    // why this rank could not read a window, or empty
    bool lost;      // the cause is a file that is gone or changed, and not a bad token
} Inputs;

// A plan needs only the first window, in the files' order.
Inputs inputs_open(const Sources *sources, const DataFlags *flags, const Workload *work, bool plan);
// Ranks cannot stop amid their transfers, so a window that cannot be read comes back as zeros.
const int *inputs_window(Inputs *in, Mix mix, int64_t n);
int64_t inputs_targets(Inputs *in, int64_t first, int count); // in these windows of --data

// ---- fit.c: how a workload fits in memory. None of these is collective. ----

#define GIB 0x1p30
enum { PLANNED_HOST = 8 }; // the most ranks that a plan puts on one host

// In bytes. The `most` are what the flags could raise the room to.
typedef struct {
    double device, most_device; // for one rank
    double host, most_host;     // that a host's ranks may pin together
    double both;                // for one rank, on its device and pinned
    int ranks_per_host;
    const char *set_by; // the limit on the device's room, or NULL if that is what is free
    bool host_by_flag;
} Room;

typedef struct {
    Way way;
    Footprint need;
    bool fits;
} Fit;

int fit_fsdp(Workload work);               // what its leeway.fsdp comes to
Fit fit_choose(Workload work, Room room);  // the first way that fits, or else the most frugal
int fit_longest(Workload work, Room room); // --seq-len, or 0 if none fits

// ---- advice.c: what to say of a workload that does not fit. Neither is collective. ----

Text advice_need(Fit fit, Room room);
// A sentence for each change that would make it fit, each after a space.
Text advice_remedies(Workload work, Room room);

// ---- devices.c ----

typedef struct {
    Device device;
    Way way;         // the same on all ranks
    Kernels kernels; // likewise
} Placement;

double devices_least_memory(int timeout); // of any rank's GPU, whole; or 0 if one has none
// Opens and connects the devices, and checks their kernels. Refuses a run that does not fit.
Placement devices_open(const Options *o, const Split *split);
