// What a run prints. Only rank 0's lines appear, and nothing here is collective.
#pragma once
#include "run/forward/forward.h"

// What one step reports, to the console and to the log.
typedef struct {
    int number;    // from 1; an evaluation with no training is step 0
    Totals totals; // with a loss of NaN if the step had no targets
    double lr;
    int64_t tokens; // over all ranks, as is the next
    double flops;
    double seconds;
} Step;

// ---- report.c ----

void report_shape(const Workload *work, const Split *split);
void report_memory(Footprint f, Way w, int ranks_per_host);
// The banner. `out` is the run's folder, or NULL.
void report_start(const Workload *work, const Inputs *in, const Split *split,
                  const Placement *placement, const char *out);
// `val` may have no bins, and the peak is that of all ranks.
void report_step(const Step *step, const Losses *val, int all_steps, double peak_flops);
void report_validation(const Validation *v);

// ---- plan.c ----

NORETURN void plan_print(Workload work, PlanFlags flags, MemoryFlags memory, Mix data);
