// Ring attention: queries stay where they are, and keys and values go round.
// Shapes here are a rank's after the all-to-all: rows = held_shards * shard_rows, for its heads.
#pragma once
#include "attention/flash.h"
#include "attention/mask.h"

typedef struct {
    const Split *split;
    Heads h;         // this rank's
    real *kv_slots;  // [held_shards + 1] shards of K/V passing through; later, dK/dV going home
    float *by_query; // [rows][heads][head_dim] the sum over keys: the output, or going backward dQ
    int piece;       // the most keys that the backward kernel takes at once
    float *head_dkv; // [piece][heads][2][head_dim] their share of dK and dV
    float *dkv_sums; // [held_shards + 1] shards of dK/dV, as they add up
    int *counters;   // scratch for a GPU's backward kernel
} Ring;

// The caller supplies by_query, which is free for other uses between the calls below.
void ring_reserve(Ring *ring, const Split *split, Heads h, bool backward, Memory *memory);

void ring_forward(Ring *ring, const Mask *mask, real *out, float *lse, const real *q,
                  const real *kv);
void ring_backward(Ring *ring, const Mask *mask, real *dq, real *dkv, const real *dout,
                   const float *lse, const float *delta, const real *q, const real *kv);
