#include "attention/layout.h"

// A lap deals one chunk to every shard. This is the shard's place in that lap.
static int seat(const Layout *layout, int shard, int64_t lap) {
    return layout->snake && lap % 2 ? layout->shards - 1 - shard : shard;
}

int64_t layout_position(const Layout *layout, int shard, int row) {
    int64_t lap = row / layout->chunk;
    return (lap * layout->shards + seat(layout, shard, lap)) * layout->chunk + row % layout->chunk;
}

int layout_owner(const Layout *layout, int64_t position) {
    int64_t chunks = position / layout->chunk;
    return seat(layout, chunks % layout->shards, chunks / layout->shards);
}

int layout_rows_before(const Layout *layout, int shard, int64_t position) {
    int64_t chunk = layout->chunk, lap = position / (chunk * layout->shards);
    int64_t into_chunk = position - (lap * layout->shards + seat(layout, shard, lap)) * chunk;
    return lap * chunk + MAX(0, MIN(into_chunk, chunk));
}

// A sliding window lets the ring stop early. Not under zigzag, though, where the positions just
// before a shard's belong to the ranks on both sides of it.
int layout_steps(const Layout *layout, int sliding_window) {
    if (!sliding_window || layout->snake) return layout->shards;
    return MIN(layout->shards, 1 + ceil_div(sliding_window - 1, layout->chunk));
}

void find_starts(int *starts, const int *tokens, int seq_len, int doc_token, int sliding_window) {
    for (int position = 0, start = 0; position < seq_len; position++) {
        bool opens = token_id(tokens[position]) == doc_token || tokens[position] < -OPENS_PROMPT;
        if (opens && doc_token != NO_DOCUMENTS) start = position;
        starts[position] = sliding_window ? MAX(start, position + 1 - sliding_window) : start;
    }
}

Span layout_span(const Layout *layout, const int *starts, int64_t position, int key_shard) {
    int64_t start = position < layout->seq_len ? starts[position] : position;
    int lo = layout_rows_before(layout, key_shard, start);
    int hi = layout_rows_before(layout, key_shard, position + 1);
    // One shard's padding may lie past the last row of another.
    return (Span){MIN(lo, layout->shard_rows), MIN(hi, layout->shard_rows)};
}
