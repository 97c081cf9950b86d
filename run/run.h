// A run: the model with all that surrounds it. Functions are collective unless they only print.
#pragma once
#include "checkpoint/checkpoint.h"
#include "model/model.h"
#include "run/options.h"

// The values of run.json; and labels for the keys that a resume must keep, or tell of a change in.
typedef struct {
    json_t *values, *labels[FIXED + 1];
} Settings;

typedef struct {
    Options o;
    Source source; // the model of --init
    Tokens tokens, val_tokens;
    Windows data, val;
    int val_windows; // in one validation
    int *window;     // [seq_len + 1] the sequence at hand, whole, on the host

    Device device;
    Memory memory;
    Model model;
    Optimizer optimizer;
    int step, last_step; // the weights are those after `step` steps

    int saved_step; // of the newest checkpoint, or 0
    double saved_at;
    bool writes; // on rank 0, with --out; the rest is used only then
    FILE *log;
    Settings settings;
} Run;

typedef struct {
    Totals totals;
    double flops, seconds; // of this rank's data-parallel group
    bool validated;
    float val_loss;
} Step;

static inline bool every(int steps, int step) { return steps && step % steps == 0; }

// ---- inputs.c ----

void inputs_open(Run *r); // settles the model's sizes, and cuts the data into windows
// Ends the run on all ranks together, and saves it, if one of these windows cannot be read.
void inputs_check(Run *r, const Windows *windows, int64_t first, int count);
const int *inputs_window(Run *r, const Windows *windows, int64_t n); // once it is checked

// ---- run.c ----

void run_start(Run *r); // takes all memory and loads the weights; exits if no step is left to take
void run_end_step(Run *r, const Step *step);
NORETURN void run_diverged(Run *r, Totals totals, int64_t first_window);
NORETURN void run_finish(Run *r, int status);

// ---- folder.c: run.json, log.jsonl and the checkpoints. Without --out, these do nothing. ----

// Takes the folder and finds saved_step, but changes nothing in it. Refuses a folder that is
// unwritable, in use, or holds a run (without --resume), and a resume that would change the maths.
void folder_open(Run *r);
Text folder_checkpoint(const Run *r, int step);
void folder_begin(Run *r); // writes run.json, and cuts the log back to saved_step
void folder_link_latest(const Run *r);
void folder_log(Run *r, const Step *step);
void folder_save(Run *r); // unless this step is saved already

// ---- settings.c, on rank 0 alone ----

Settings settings_of(const Run *r);
// Refuses a resume from `checkpoint` that would change the maths. Notes the changes it allows.
void settings_compare(const Settings *now, const json_t *saved, const char *checkpoint);

// ---- plan.c ----

NORETURN void plan_print(Run *r);
void plan_check(const Run *r); // refuses a run that cannot fit in memory, with what would help

// ---- report.c ----

Text bytes_text(double bytes); // "1.50 GiB"
void report_shape(const Options *o, const Split *split);
void report_start(const Run *r);
void report_step(const Run *r, const Step *step);
