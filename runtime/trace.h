// A timeline of one step in Chrome's trace format, with a compute and a transfer lane per rank.
#pragma once
#include "runtime/device.h"

extern bool trace_on;

void trace_open(const char *file_name); // collective: refuses a path that cannot be written
void trace_start(void);                 // collective, with the device idle
void trace_stop(void);
void trace_write(void); // collective: writes the file

// Ends the lane's current span and starts the next. A NULL name leaves the lane idle.
void trace_mark(Lane lane, const char *name, size_t bytes_sent);

static inline void trace_compute(const char *name) {
    if (trace_on) trace_mark(LANE_COMPUTE, name, 0);
}

static inline void trace_transfer(const char *name, size_t bytes_sent) {
    if (trace_on) trace_mark(LANE_TRANSFER, name, bytes_sent);
}

// Returns the name of the span that it interrupts, for trace_compute to go on with.
const char *trace_wait(void);
