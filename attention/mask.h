// Which keys each of this rank's queries sees, at each step of the ring. Positions, layouts,
// documents and sliding windows matter only here. The ring and the kernels see just the spans.
#pragma once
#include "attention/split.h"
#include "backend/memory.h"

typedef struct {
    const Split *split;
    int sliding_window; // how many keys a query sees at most, itself included; or 0 for all
    int steps;          // that the ring takes
    Span *spans;        // [steps][held_shards][shard_rows]
    Span *host_spans;   // the same, on the host
    int64_t pairs;      // of query and key, in the whole sequence; 0 until it is set
} Mask;

// `split` must outlive the mask.
Mask mask_reserve(const Split *split, int sliding_window, Memory *memory);
void mask_set(Mask *mask, const int *tokens); // from all seq_len of a sequence, on the host

// Where the spans of this rank's j-th shard start.
static inline size_t mask_at(const Mask *mask, int j, int step) {
    return ((size_t)step * mask->split->held_shards + j) * mask->split->layout.shard_rows;
}

// From the first key that any query of that shard sees, to the last. It is empty if they see none.
Span mask_keys_seen(const Mask *mask, int j, int step);
