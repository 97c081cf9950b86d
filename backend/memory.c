#include "backend/memory.h"

#include "backend/host/host.h"

// Each buffer is its own allocation, so that sanitizers see an overrun from one into the next.
void *memory_take(Memory *memory, double bytes) {
    memory->bytes += bytes;
    if (!memory->allocate || bytes == 0) return NULL;
    if (memory->pinned) return device_alloc_host(bytes);
    void *buffer = device_alloc(bytes);
    APPEND(memory->buffers, memory->count) = buffer;
    return buffer;
}

void *memory_take_zeros(Memory *memory, double bytes) {
    void *buffer = memory_take(memory, bytes);
    if (buffer) device_zero(buffer, bytes);
    return buffer;
}

void memory_release(Memory *memory) {
    while (memory->count) device_free(memory->buffers[--memory->count]);
}
