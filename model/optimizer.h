// AdamW with clipping by global norm, and the learning rate's schedule.
#pragma once
#include "model/params.h"

typedef struct {
    int steps, warmup;
    double lr, min_lr, weight_decay, grad_clip;
} Schedule;

typedef struct {
    float *mean, *variance; // [params.count] on the device
} Optimizer;

double schedule_lr(const Schedule *schedule, int step); // steps count from 1

void optimizer_reserve(Optimizer *o, const Params *params, Memory *memory); // state starts at zero
void optimizer_step(Optimizer *o, Params *params, const float *grads, float grad_norm,
                    const Schedule *schedule, int step);
