// AdamW with clipping by global norm, and the learning rate's schedule.
#pragma once
#include "model/params.h"

typedef struct {
    int steps, warmup;
    double lr, min_lr, weight_decay, grad_clip;
} Schedule;

double schedule_lr(const Schedule *schedule, int step); // steps count from 1

// Updates what this rank holds.
void optimizer_step(Params *params, const float *grads, float grad_norm, const Schedule *schedule,
                    int step);
