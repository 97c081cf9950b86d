// Who owns which position. The sequence is dealt to shards like cards, `chunk` tokens at a time.
// Contiguous, zigzag and striped differ only in these numbers:
//
//     contiguous  0 0 0 0 1 1 1 1     zigzag  0 0 1 1 1 1 0 0     striped  0 1 0 1 0 1 0 1
//
// Rows of a shard rise in position. Positions from seq_len on are padding.
#pragma once
#include "runtime/common.h"

typedef struct {
    int seq_len;
    int shards;
    int chunk;
    bool snake;     // deal every other lap backwards
    int shard_rows; // the same for every shard, padding included
    int steps; // of the ring: a shard's queries see keys in itself and steps - 1 shards before it
} Layout;

// The keys of one shard that a query may see: rows lo to hi - 1.
typedef struct {
    int lo, hi;
} Span;

int64_t layout_position(const Layout *layout, int shard, int row);
int layout_rows_before(const Layout *layout, int shard, int64_t position); // of that shard

static inline int token_id(int stored) { return stored < 0 ? ~stored : stored; } // ~id is no target

// starts[seq_len] = the first position that each one sees: the start of its document, or of the
// `reach` of a sliding window, which counts the position itself. They may be NO_DOCUMENTS and 0.
enum { NO_DOCUMENTS = -1 };
void find_starts(int *starts, const int *tokens, int seq_len, int doc_token, int reach);

// The whole mask: a query sees the keys from its start up to itself.
// A position of padding is a document of its own.
Span layout_span(const Layout *layout, const int *starts, int64_t position, int key_shard);
void layout_spans(Span *spans, const Layout *layout, const int *starts, int shard, int key_shard);
