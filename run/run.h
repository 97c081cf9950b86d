// A run: the model with all that surrounds it. Only train.c and this folder's own files see it.
// Every function here is collective.
#pragma once
#include "run/out/folder.h"

typedef struct {
    // These do not change once the run has started.
    const Options *options;
    Pretrained source; // what each checkpoint inherits
    Settings settings;
    Placement placement;
    int last_step;
    const char *trace; // the file of --trace, or NULL if there is nothing to trace

    Inputs inputs;
    Folder folder;
    Model model;
    Memory state, pinned, work; // the model's
    int step;                   // the weights are those after this many steps
    json_t *unvalidated;        // that step's line of the log, until it has been validated
    double saved_at;
} Run;

static inline bool every(int steps, int step) { return steps && step % steps == 0; }

// ---- start.c ----

// From the command line to loaded weights. Exits after a plan, or if no step is left to take.
void run_start(Run *r, int argc, char **argv);

// ---- run.c: when a run saves, and how it ends ----

void run_check_inputs(Run *r); // if a window could not be read, saves the run and ends it
void run_end_step(Run *r, const Step *step); // validates, logs, and may save or stop
void run_make_up_validation(Run *r);         // if that of the resumed step was cut short
void run_without_steps(Run *r);
NORETURN void run_diverged(Run *r, int64_t first_window);
NORETURN void run_finish(Run *r); // after a sample, if one is asked for

// ---- judge.c: each of these may find a later checkpoint healthy ----

void judge_crowded_folder(Run *r); // after a save that would force a checkpoint out
void judge_last_checkpoint(Run *r);
void judge_after_divergence(Run *r); // leaves some checkpoint's weights in the model
