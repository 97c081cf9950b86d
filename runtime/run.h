// The folder of --out: run.json, log.jsonl and the checkpoints. Only rank 0 touches it.
// Without --out, these functions do nothing.
#pragma once
#include "data/tokens.h"
#include "runtime/options.h"

typedef struct Run Run;

typedef struct {
    int step;
    float loss, grad_norm;
    double lr, tokens_per_s;
    bool has_val_loss;
    float val_loss;
} StepRecord;

// Collective. Takes the folder and finds the checkpoint to resume from, but changes nothing that
// it holds. Refuses a folder that is unwritable, in use, or holds a run (without --resume), and
// a resume that would change the maths. The arguments must outlive the run.
Run *run_open(const Options *options, const Split *split, const Tokens *data);
int run_saved_step(const Run *run); // of the newest checkpoint, or 0; the same on every rank

// Collective, once nothing else can refuse the run. Loads the checkpoint, if there is one, writes
// run.json, and cuts the log back to the checkpoint's step.
void run_begin(Run *run, Params *params, Optimizer *optimizer);

void run_log(Run *run, const StepRecord *record); // may fail(), so a collective must come next

// Collective. Saves the state after `step`, unless that is saved already.
void run_save(Run *run, const Params *params, const Optimizer *optimizer, int step);
void run_close(Run *run);
