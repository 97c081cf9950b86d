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
} Layout;

// The keys of one shard that a query may see: rows lo to hi - 1.
typedef struct {
    int lo, hi;
} Span;

int64_t layout_position(const Layout *layout, int shard, int row);
int layout_rows_before(const Layout *layout, int shard, int64_t position); // of that shard

// starts[seq_len] = the position where each token's document starts. doc_token may be NO_DOCUMENTS.
enum { NO_DOCUMENTS = -1 };
void find_documents(int *starts, const int *tokens, int seq_len, int doc_token);

// The whole mask: a query sees the keys from the start of its document up to itself.
// A position of padding is a document of its own.
Span layout_span(const Layout *layout, const int *starts, int64_t position, int key_shard);
