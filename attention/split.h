// How ranks share a step. They form a grid [dp][ring][ulysses], so that a Ulysses group is made
// of neighbours. In each data-parallel group, the rows of all shards are put end to end, and the
// ranks take equal parts of them in rank order.
#pragma once
#include "attention/layout.h"
#include "backend/host/host.h"

typedef enum { ATTENTION_RING, ATTENTION_ULYSSES, ATTENTION_HYBRID } Method;
typedef enum { LAYOUT_ZIGZAG, LAYOUT_CONTIGUOUS, LAYOUT_STRIPED } LayoutKind;

// --bitwise RxU cuts the sequence into R shards of U slices each, whatever the ranks.
typedef struct {
    int shards, slices;
} Bitwise;
Text bitwise_text(Bitwise bitwise); // as the flag takes it

// What the flags ask for. Zeros in fsdp, ulysses_degree, chunk or bitwise mean "not given".
typedef struct {
    int seq_len;
    Method method;
    LayoutKind layout;
    int dp, fsdp, ulysses_degree, chunk;
    Bitwise bitwise;
    int doc_token; // or NO_DOCUMENTS
} SplitRequest;

// Some ranks, evenly spaced, one of which is this rank.
typedef struct {
    int size, index;
    int first, stride;
} Group;

// Indices wrap around, from -size on.
static inline int group_rank(Group g, int index) {
    return g.first + (index + g.size) % g.size * g.stride;
}

typedef struct {
    Layout layout;
    Group dp, ring, ulysses;
    Group fsdp; // the neighbours that share out the weights, whatever the grid
    int doc_token;
    int fixed_slices; // of the whole sequence under --bitwise, or else 0

    // A slice is the rows whose gradients are summed in floats: all of a rank's, or with --bitwise
    // a fixed part of one shard.
    int slices, slice_rows;
    int rows; // slices * slice_rows

    // Inside attention a rank holds every row of its Ulysses group, for some of the heads.
    int held_shards, first_shard;
} Split;

// Can this CP degree, with Ulysses groups of this size, keep the bits of any --bitwise asked for?
bool split_suits(Bitwise bitwise, int degree, int ulysses);

// Whether split_make would accept the request.
bool split_works(const SplitRequest *request, int kv_heads, int ranks);

// Rank `rank`'s part among `ranks`. Refuses a request that cannot work, with one that can.
Split split_make(const SplitRequest *request, int kv_heads, int ranks, int rank);

// The position of one of this rank's `rows`.
int64_t split_position(const Split *split, int row);
