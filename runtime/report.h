// What a run prints: a summary at the start, and a line for each step.
#pragma once
#include "data/windows.h"
#include "runtime/footprint.h"
#include "runtime/run.h"

// Short text, returned by value so that several fit in one printf: bytes_text(n).text
typedef struct {
    char text[32];
} Text;
Text bytes_text(double bytes); // "1.50 GiB"
Text count_text(double count); // "135 M"

void report_model(const Config *config);
void report_split(const Options *o, const Split *split);
void report_start(const Options *o, const Model *m, const Windows *data, const Windows *val,
                  const Device *device);

// Forward and backward over one sequence, counted as is usual: 6 for each weight and token, and
// 3.5 times the forward pass for the unmasked pairs of attention. Recomputation does not count.
double sequence_flops(const Model *m, const int *window);

// flops is what the step's sequences took on this rank's data-parallel group.
void report_step(const StepRecord *record, const Options *o, double seconds, double flops,
                 const Device *device);
