#include "attention/mask.h"

Mask mask_reserve(const Split *split, int sliding_window, Memory *memory) {
    Mask mask = {split, sliding_window, .steps = layout_steps(&split->layout, sliding_window)};
    TAKE(memory, mask.spans, mask.steps * split->held_shards, split->layout.shard_rows);
    if (mask.spans) mask.host_spans = host_alloc(mask_at(&mask, 0, mask.steps), sizeof(Span));
    return mask;
}

void mask_set(Mask *mask, const int *tokens) {
    const Split *split = mask->split;
    const Layout *layout = &split->layout;
    if (mask->pairs && split->doc_token == NO_DOCUMENTS) return; // it is the same every time
    int *starts = host_alloc(layout->seq_len, sizeof *starts);
    find_starts(starts, tokens, layout->seq_len, split->doc_token, mask->sliding_window);
    for (int step = 0; step < mask->steps; step++)
        for (int j = 0; j < split->held_shards; j++) {
            int shard = split->first_shard + j, key_shard = ring_key_shard(layout, shard, step);
            Span *spans = mask->host_spans + mask_at(mask, j, step);
            for (int row = 0; row < layout->shard_rows; row++)
                spans[row] =
                    layout_span(layout, starts, layout_position(layout, shard, row), key_shard);
        }
    device_upload(mask->spans, mask->host_spans, mask_at(mask, 0, mask->steps) * sizeof(Span));
    mask->pairs = 0;
    for (int query = 0; query < layout->seq_len; query++) mask->pairs += query + 1 - starts[query];
    free(starts);
}

// Neither end of a span falls from one row to the next.
Span mask_keys_seen(const Mask *mask, int j, int step) {
    const Span *first = mask->host_spans + mask_at(mask, j, step);
    const Span *last = first + mask->split->layout.shard_rows - 1;
    while (first < last && first->lo == first->hi) first++;
    while (first < last && last->lo == last->hi) last--;
    return (Span){first->lo, last->hi};
}
