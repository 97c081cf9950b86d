// Device memory is reserved once, by functions that run twice: first to count, then to allocate.
// So the count is exact, a run that cannot fit never allocates, and neither does a step.
#pragma once
#include "backend/device.h"

typedef struct {
    bool allocate; // false: only count, and hand out NULL
    bool pinned;   // on the host, where it stays until the process ends
    double bytes;  // a double, since a plan for an absurd model may pass 2^64
    int count;
    void **buffers;
} Memory;

void *memory_take(Memory *memory, double bytes);
void *memory_take_zeros(Memory *memory, double bytes);
void memory_release(Memory *memory);

// Gives `pointer` room for rows x width of its elements.
#define TAKE(memory, pointer, rows, width)                                                         \
    (pointer) = memory_take(memory, (double)(rows) * (width) * sizeof *(pointer))
#define TAKE_REALS(memory, pointer, rows, width)                                                   \
    (pointer) = memory_take(memory, (double)(rows) * (width)*real_bytes())
