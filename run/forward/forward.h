// The forward pass alone: validation and sampling. Functions are collective, but for mean_loss.
#pragma once
#include "run/setup/setup.h"

// The losses of some windows, in bins by position. They are summed in fixed point, so that no split
// changes their sum.
enum { MAX_BINS = 64 };
enum { LOSS_SUMS, TARGETS, BROKEN, COLUMNS };
typedef struct {
    const char *name; // of a validation set
    int bins;         // 0 where there is no result
    int windows;
    int64_t sums[COLUMNS][MAX_BINS];
} Losses;

typedef struct {
    Losses all;   // with no bins if there was no validation, or it was stopped
    Losses *sets; // [set_count], for the caller to free
    int set_count, seq_len;
    bool stopped; // by a signal
} Validation;

// ---- evaluate.c ----

// Scores `count` windows of a mix. If a signal cuts that short, the result has no bins.
Losses evaluate(Model *m, Inputs *in, Mix mix, int64_t first, int count);
Validation validate(Model *m, Inputs *in);
double mean_loss(const Losses *v, int first_bin, int end_bin); // NaN if they have no target

// ---- sample.c ----

void sample_check(SampleFlags flags, int vocab, const Sources *sources); // or refuses the model
// Returns false if a signal cut it short. The model cannot train afterwards.
bool sample(Model *m, Memory *work, SplitRequest request, SampleFlags flags, uint64_t seed);
