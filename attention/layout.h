// Who owns which position. The sequence is dealt to shards like cards, `chunk` tokens at a time.
// Contiguous, zigzag and striped differ only in these numbers:
//
//     contiguous  0 0 0 0 1 1 1 1     zigzag  0 0 1 1 1 1 0 0     striped  0 1 0 1 0 1 0 1
//
// Rows of a shard rise in position. Positions from seq_len on are padding.
#pragma once
#include "backend/host/common.h"

typedef struct {
    int seq_len;
    int shards;
    int chunk;
    bool snake;     // deal every other round of chunks backwards, as zigzag does
    int shard_rows; // the same for every shard, padding included
} Layout;

// The keys of one shard that a query may see: rows lo to hi - 1.
typedef struct {
    int lo, hi;
} Span;

int64_t layout_position(const Layout *layout, int shard, int row);
int layout_owner(const Layout *layout, int64_t position);                  // its shard
int layout_rows_before(const Layout *layout, int shard, int64_t position); // of that shard

// How many steps the ring takes: one for each shard of keys that a shard's queries can reach.
int layout_steps(const Layout *layout, int sliding_window);

// The shard of keys that a shard of queries meets at a step.
static inline int ring_key_shard(const Layout *layout, int query_shard, int step) {
    return (query_shard - step + layout->shards) % layout->shards;
}

// Fills starts[seq_len] with the first position that each position sees: the start of its document
// or of its sliding window, whichever is later. NO_DOCUMENTS and a window of 0 turn those off.
enum { NO_DOCUMENTS = -1 };
void find_starts(int *starts, const int *tokens, int seq_len, int doc_token, int sliding_window);

// The whole mask: a query sees the keys from its start up to itself.
// A position of padding is a document of its own.
Span layout_span(const Layout *layout, const int *starts, int64_t position, int key_shard);
