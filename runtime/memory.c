#include "runtime/memory.h"

#include <assert.h>

// Each buffer is its own allocation, so that sanitizers see an overrun from one into the next.
void *memory_take(Memory *memory, double bytes) {
    memory->bytes += bytes;
    if (!memory->allocate || bytes == 0) return NULL;
    assert(memory->count < COUNT(memory->buffers));
    return memory->buffers[memory->count++] =
               (memory->pinned ? device_alloc_host : device_alloc)((size_t)bytes);
}

void memory_release(Memory *memory) {
    while (memory->count)
        (memory->pinned ? device_free_host : device_free)(memory->buffers[--memory->count]);
    memory->bytes = 0;
}
