// Exact causal attention over a sequence that is split over ranks. There is one path:
//
//     all-to-all to heads  ->  ring  ->  all-to-all to tokens
//
// --attention ring has Ulysses groups of one rank, and --attention ulysses has a ring of one.
#pragma once
#include "attention/ring.h"
#include "attention/ulysses.h"

typedef struct {
    Heads h; // of the whole model
    const Split *split;
    void *scratch;
    Ring ring;
    float *delta; // [rows][heads]
} Attention;

// `split` must outlive the attention.
void attention_reserve(Attention *a, const Split *split, Heads h, bool backward, Memory *memory);

// Exchanges a few bytes with every rank that attention will, under that window or none.
void attention_connect(const Split *split, int sliding_window);

// Trades this rank's q[rows][heads][head_dim] and kv[rows][kv_heads][2][head_dim], in place, for
// the form that the next two functions take: all rows of the Ulysses group, for this rank's heads.
void attention_scatter(Attention *a, real *q, real *kv);

// out is [rows][heads][head_dim], for this rank's rows. lse, of rows * heads, is for backward.
void attention_forward(Attention *a, const Mask *mask, real *out, float *lse, const real *q,
                       const real *kv);

// dq and dkv are for this rank's rows, shaped as q and kv were before attention_scatter.
// They may be q and kv themselves, since they are written last. dout is overwritten.
void attention_backward(Attention *a, const Mask *mask, real *dq, real *dkv, real *dout,
                        const real *out, const float *lse, const real *q, const real *kv);

// Bytes that one rank sends to others for one layer's forward pass.
double attention_bytes_sent(const Attention *a, const Mask *mask);
