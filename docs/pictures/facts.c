// Prints, as JSON, what draw.py draws: the masks that the ring's kernel is given, and
// where a real all-to-all puts things. Run it on 4 ranks, with the CPU back end.
#include <stdio.h>
#include <stdlib.h>

#include "attention/attention.h"

enum { RANKS = 4, TOKENS = 32, ROWS = TOKENS / RANKS, HEADS = 4 };

// Prints every rank's `count` ints, one list for each rank.
static void print_gathered(const char *name, const int *mine, int count) {
    int *all = ranks_gather(mine, count * sizeof *mine, ALL_HOSTS);
    for (int i = 0; world.rank == 0 && i < RANKS * count; i++) {
        if (i == 0)
            printf("\"%s\": [[", name);
        else
            printf(i % count ? ", " : "], [");
        printf("%d", all[i]);
    }
    say("]],");
    free(all);
}

static void set_up(Attention *a, Split *split, int degree, LayoutKind layout, Memory *memory) {
    SplitRequest request = {TOKENS,  ATTENTION_HYBRID,         layout,
                            .dp = 1, .ulysses_degree = degree, .doc_token = NO_DOCUMENTS};
    *split = split_make(&request, HEADS, RANKS, world.rank);
    attention_reserve(a, split, (Heads){HEADS, HEADS, 2}, true, memory);
}

// steps[query][key] is 1 + the step at which this rank computes that pair, or 0.
static void print_ring(const char *name, LayoutKind layout) {
    Memory memory = {.allocate = true};
    Attention a;
    Split s;
    set_up(&a, &s, 1, layout, &memory);
    int tokens[TOKENS] = {0}, steps[TOKENS][TOKENS] = {{0}};
    Mask mask = mask_reserve(&s, 0, &memory);
    mask_set(&mask, tokens);
    for (int step = 0; step < RANKS; step++)
        for (int row = 0; row < ROWS; row++) {
            Span span = mask.spans[step * ROWS + row];
            int keys = ring_key_shard(&s.layout, s.first_shard, step);
            for (int key = span.lo; key < span.hi; key++)
                steps[split_position(&s, row)][layout_position(&s.layout, keys, key)] = 1 + step;
        }
    print_gathered(name, &steps[0][0], TOKENS * TOKENS);
    int key_shards[RANKS];
    for (int step = 0; step < RANKS; step++)
        key_shards[step] = ring_key_shard(&s.layout, s.first_shard, step);
    if (layout == LAYOUT_CONTIGUOUS) print_gathered("key shards", key_shards, RANKS);
    memory_release(&memory);
}

// Each element is tagged position * HEADS + head.
static void print_trade(const char *name, int degree) {
    Memory memory = {.allocate = true};
    Attention a;
    Split s;
    set_up(&a, &s, degree, LAYOUT_ZIGZAG, &memory);
    int tags[ROWS * HEADS];
    for (int i = 0; i < ROWS * HEADS; i++)
        tags[i] = split_position(&s, i / HEADS) * HEADS + i % HEADS;
    print_gathered(text_of("%s before", name).text, tags, COUNT(tags));
    ulysses_to_heads(a.split, tags, a.scratch, HEADS * sizeof *tags);
    print_gathered(text_of("%s after", name).text, tags, COUNT(tags));
    memory_release(&memory);
}

int main(void) {
    ranks_start();
    if (world.size != RANKS) refuse("run this on %d ranks", RANKS);
    device_open(1);
    say("{");
    print_ring("contiguous", LAYOUT_CONTIGUOUS);
    print_ring("zigzag", LAYOUT_ZIGZAG);
    print_ring("striped", LAYOUT_STRIPED);
    print_trade("ulysses", RANKS);
    print_trade("hybrid", 2);
    say("\"tokens\": %d, \"heads\": %d}", TOKENS, HEADS);
    ranks_exit(0);
}
