// A run: the model with all that surrounds it. Each file below calls only those above it.
// Functions are collective, unless they only print or say otherwise.
#pragma once
#include "model/model.h"
#include "run/checkpoint/checkpoint.h"
#include "run/setup/options.h"

// Losses are summed in fixed point, so that no split changes their sum.
enum { MAX_BINS = 64 };
enum { LOSS_SUMS, TARGETS, BROKEN, COLUMNS };
typedef struct {
    int bins;     // of positions; 0 where there was no validation
    int windows;  // that it covers
    bool stopped; // a signal cut it short, and there is no result
    int64_t sums[COLUMNS][MAX_BINS];
} Validation;

typedef struct {
    int number;            // from 1; an evaluation with no training is step 0
    Totals totals;         // with a loss of NaN if the step had no targets
    double flops, seconds; // of this rank's data-parallel group
    Validation val;        // over all sets
} Step;

// ---- tokenizer.c: do the data and the model have the same tokenizer? ----

void tokenizer_check(const Pretrained *model, const Tokens *data); // or refuses
// On rank 0: gives the model the tokenizer of its shards, or else that of its last checkpoint.
void tokenizer_adopt(Pretrained *model, const Tokens *data, const char *checkpoint, int seq_len);

// ---- inputs.c: the model and the data that a run is given ----

typedef struct {
    Pretrained pretrained; // of --init
    Mix data, val;         // each source of `val` is a set, with the windows that it picked
    Validation *results;   // for each set, of the last validation
    const Tokens *lead;    // the source to take the tokenizer from, or NULL
    int64_t tokens;        // of all --data
    uint64_t hash;         // likewise
    bool has_masks, lost;  // may any source mask tokens, and has any lost a file?
    int *window;           // [seq_len + 1] the sequence at hand, whole, on the host
    Text unread;           // why this rank could not read a window, or empty
} Inputs;

// Also settles the model's sizes and the schedule. `checkpoint` is the one to resume from, or NULL.
void inputs_open(Inputs *in, Options *o, const char *checkpoint);
// Ranks cannot stop amid their transfers, so a window that cannot be read comes back as zeros.
const int *inputs_window(Inputs *in, Mix mix, int64_t n);
int64_t inputs_targets(Inputs *in, int64_t first, int count); // in these windows of --data

// ---- evaluate.c and sample.c: the forward pass alone ----

Validation evaluate(Model *m, Inputs *in, Mix mix, int64_t first, int count); // of its windows
Validation validate(Model *m, Inputs *in); // on every set; also fills in->results
double mean_loss(const Validation *v, int first_bin, int end_bin); // NaN if they have no target
void sample_check(const Options *o, const Inputs *in); // refuses a model that cannot write text
// Returns false if a signal cut it short. The model cannot train afterwards.
bool sample(Model *m, Memory *work, const Options *o);

// ---- settings.c and resume.c: run.json, and what --resume takes from it ----

typedef struct {
    json_t *values;
    json_t *labels[FIXED + 1]; // for each Policy, its keys and what messages call them
    json_t *saved;             // the values in the checkpoint that is resumed, or NULL
} Settings;

#define NOT_UTF8 "(not UTF-8)" // stands for a path that JSON cannot hold
json_t *path_json(const char *path);
Text setting_key(const Flag *f);
json_t *settings_given(const Options *o); // call before any default is filled in
Settings settings_of(const Options *o, const Inputs *in, const Split *split, json_t *given);
bool settings_are_ours(const json_t *values);
// Compares the settings of one policy with the saved ones. NOTED prints a change. FIXED refuses it,
// or with no `checkpoint` to name, returns false.
bool settings_compare(const Settings *s, Policy policy, const char *checkpoint);

// `checkpoint` is the newest one on rank 0, or NULL.
void resume_take_settings(Options *o, const char *checkpoint);
void resume_note_rate(const Schedule *now, const json_t *saved, int step); // if it has changed

// ---- health.c and log.c: which checkpoints are good, and log.jsonl. On rank 0 alone. ----

enum { JUDGING_STEPS = 4 };
#define ABOUT_AS_GOOD 1.03 // as a ratio of losses
typedef struct {
    int step;
    bool removable;         // not if a user has protected it
    int seen;               // of the JUDGING_STEPS after it
    double first_loss, sum; // of those steps
} Checkpoint;

typedef struct {
    Checkpoint *list; // oldest first
    int count;
    int healthy_step;  // of the newest checkpoint that was judged good, or 0
    int compared_step; // at which judge.c last compared checkpoints
    int steps;
    double last, mean, jump, ceiling, first_loss; // of the loss
} Health;

void health_add(Health *h, int step, bool removable);
void health_see_step(Health *h, int step, double loss, double grad_norm);
void health_judge(Health *h, int step, double loss); // by a mean loss of that checkpoint's weights
int health_removable(const Health *h);               // how many there are
Checkpoint *health_next_to_remove(const Health *h, int keep); // or NULL

typedef struct {
    off_t bytes, kept_bytes; // all, and those of the whole lines up to the saved step
    int last_step;           // or -1
    bool foreign;            // another program wrote some line
} LogContents;
// Also passes each step up to saved_step to health_see_step.
LogContents log_read(const char *path, int saved_step, Health *health);
const char *log_write(FILE *log, const Options *o, const Inputs *in, const Step *step);

// ---- folder.c: the folder of --out. Without that flag, these do nothing. ----

typedef struct {
    const char *name; // as --out gives it
    int saved_step;   // of the newest checkpoint, or 0

    bool writes; // only on rank 0; the other ranks do not use the fields below
    Text path;   // stays with the folder, even if that is renamed
    FILE *log;
    off_t log_bytes; // that a resume keeps
    struct stat lock;
    bool has_saved; // since this process started; nothing is removed before that
    Health health;
} Folder;

int folder_newest(const char *out); // the highest step saved there, or 0; not collective
Text folder_checkpoint(const char *out, int step);
// Takes the folder and finds saved_step, but changes nothing in it. Refuses a folder that is
// unwritable, in use, or holds a run (without --resume), and a resume that would change the maths.
Folder folder_open(const Options *o, Settings *settings);
// Writes run.json, and cuts the log back to saved_step.
void folder_begin(Folder *f, const Settings *settings);
void folder_link_latest(const Folder *f);
void folder_log(Folder *f, const Options *o, const Inputs *in, const Step *step);
void folder_save(Folder *f, const Snapshot *snapshot); // unless that step is saved already
void folder_prune(Folder *f, int keep);
int folder_next_whole(const Folder *f, int step); // the next undamaged checkpoint after it, or 0
// Renames the checkpoints after the last good one, which a resume then takes. Returns advice.
Text folder_fall_back(Folder *f);

// ---- report.c: the console ----

Text bytes_text(double bytes); // "1.50 GiB"
void report_shape(const Options *o, const Split *split);
void report_memory(Footprint f, Way w);
void report_start(const Options *o, const Inputs *in, const Model *m, const Device *device);
void report_step(const Options *o, const Step *step, double peak_flops);
void report_validation(const Inputs *in, const Validation *all);

// ---- devices.c: the first minute on a GPU ----

Device devices_open(const Options *o, const Split *split); // with all peers connected
void devices_check_products(const Params *params);         // for --bitwise; or ends the run

// ---- fit.c and plan.c: memory, and --plan ----

#define GIB 0x1p30
typedef struct {
    double device, host, both; // bytes for one rank: on its device, pinned, and the two together
} Room;

typedef struct {
    Way way;
    Footprint need;
    bool fits;
} Fit;

// The first way that fits, or else the most frugal. Of these, only fit_run is collective.
Fit fit_choose(const Options *o, int ranks, Room room);
int fit_longest(Options o, int ranks, Room room); // --seq-len, or 0 if none fits
Text fit_advice(const Options *o, int ranks, Room room);
Text fit_text(const Options *o, Fit fit, Room room);
Way fit_run(const Options *o, const Device *device); // one way for all ranks; or refuses the run
NORETURN void plan_print(Options *o, Inputs *in);

// ---- judge.c and run.c: how a run starts, when it saves, and how it ends ----

typedef struct {
    Options o;
    Inputs in;
    json_t *given; // the flags that were given to this run, now or before
    Settings settings;
    Folder folder;
    Device device;
    Memory state, pinned, work;
    Model model;
    int step, last_step; // the weights are those after `step` steps
    double saved_at;
} Run;

static inline bool every(int steps, int step) { return steps && step % steps == 0; }

// Each may find a later checkpoint healthy. The last leaves some checkpoint's weights in the model.
void judge_crowded_folder(Run *r); // after a save that would force a checkpoint out
void judge_last_checkpoint(Run *r);
void judge_after_divergence(Run *r);

void run_open(Run *r, int argc, char **argv); // reads the flags, and opens the model and the data
void run_start(Run *r); // takes all memory and loads the weights; exits if no step is left to take
void run_check_inputs(Run *r); // if a window could not be read, saves the run and ends it
void run_end_step(Run *r, const Step *step);
void run_without_steps(Run *r);
NORETURN void run_diverged(Run *r, int64_t first_window);
NORETURN void run_finish(Run *r, bool stopped); // by a signal
