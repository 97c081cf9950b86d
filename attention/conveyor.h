// Keeps track of which buffer holds which shard, as K/V or the sums of dK/dV go round the ring.
//
// Usually a rank holds one shard, and two buffers take turns: one is in use while the next shard
// arrives in the other. With --bitwise it holds several, in a row. Each step moves that row along
// by one: the last shard leaves for the next rank, and a new first one comes from the previous
// rank.
#pragma once
#include "attention/split.h"
#include "backend/comm.h"
#include "backend/device.h"

typedef struct {
    const Split *split;
    const void *own; // [held_shards] what this rank holds at step 0
    void *slots;     // [held_shards + 1] room for the shards that arrive
    size_t bytes;    // of one shard
} Conveyor;

void *conveyor_shard(const Conveyor *c, int j, int step); // this rank's j-th, at that step

// The transfer that turns the shards of `step` into those of step + 1.
Exchange conveyor_hop(const Conveyor *c, int step);

// After that many steps, rounds the finished fp32 sums, and starts to send each to the rank that
// owns its keys, where it lands in dkv. `scratch` has room for held_shards of them.
void conveyor_send_home(const Conveyor *sums, int steps, real *dkv, real *scratch);
