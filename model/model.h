// The decoder, on this rank's rows of one sequence at a time.
#pragma once
#include "attention/attention.h"
#include "model/gradients.h"
#include "model/ops.h"

// What a layer computes, each [rows][width].
typedef struct {
    real *x;        // [dim] the residual stream, as it enters
    real *x_norm;   // [dim]
    real *raw_qkv;  // [heads + 2 kv_heads][head_dim] before a norm of each head, if there is one
    real *q;        // [heads][head_dim]
    real *kv;       // [kv_heads][2][head_dim]
    real *attended; // [heads][head_dim]
    float *lse;     // [heads]
    real *mid;      // [dim] the residual stream, after attention
    real *mid_norm; // [dim]
    real *gate_up;  // [2][ffn]
    real *hidden;   // [ffn]
} Activations;

// Gradients of activations. Only those that cross attention are needed for all rows at once.
typedef struct {
    real *x, *q, *kv, *attended;         // [rows][...]
    real *norm, *qkv, *gate_up, *hidden; // [tile_rows][...]
} ActivationGradients;

// What every layer keeps for the backward pass: all of it; x, attended and lse (--recompute); those
// on the host (--offload); or nothing, where there is no such pass.
typedef enum { KEEP_ALL, KEEP_LITTLE, KEEP_ON_HOST, KEEP_NOTHING } Keep;

// Rows of a layer that go through the token-local ops together. Layer `layers` is the final norm.
typedef struct {
    int layer, row, rows;
} Tile;

typedef struct {
    Config config;
    Split split;
    Keep keep;
    Params params;
    Gradients grads;
    Attention attention;

    int tile_rows, loss_rows; // the most in a tile, and in one of logits
    int *tokens, *targets;    // [rows]
    float *rotation;          // [rows][2][head_dim / 2] RoPE's cosines and sines
    Activations all, on_host; // [copies][rows][...]
    real *qkv;                // [tile_rows][heads + 2 kv_heads][head_dim] before RoPE
    real *logits;             // [loss_rows][padded vocabulary]
    float *losses;            // [rows] each token's, after model_loss
    ActivationGradients d;
    float *norm_partials;
} Model;

// Bytes on each rank, counted by the code that a run itself uses.
typedef struct {
    double total, host; // on the device, and pinned beside it
    double state;       // of the total: weights, gradients and optimizer
    double sent;        // by attention, in one layer's forward pass
} Footprint;

// ---- buffers.c: where the tensors live ----

Model model_describe(const Config *config, Split split, Keep keep); // no device memory yet
// The state, with what is kept on the host; and all else. The model must not move afterwards.
void model_reserve_state(Model *m, Memory *memory, Memory *pinned);
void model_reserve_work(Model *m, Memory *memory);
Footprint footprint_of(const Config *config, Split split, Keep keep);

Activations activations_at(const Model *m, int layer, int row);
ActivationGradients activation_gradients_at(const Model *m, int row);
// With KEEP_ON_HOST: waits for the last move, and starts that of a layer, if it is one that moves.
void activations_move(Model *m, int layer, bool to_host);

// ---- model.c: the maths ----

// window is a whole sequence on the host: seq_len inputs, and one more token as the last target.
// A token that is stored as ~id is an input, but no target.
void model_forward(Model *m, const int *window, bool differentiate);

// Adds scale times the sum of this rank's token losses to grads. With `differentiate`, it also
// starts the backward pass, which model_backward finishes.
void model_loss(Model *m, double scale, bool differentiate);
void model_backward(Model *m);
void model_logits(Model *m, float *host, int row); // [vocab], in place of the loss

// Forward and backward over a sequence, counted as is usual: 6 for each weight and token, and 3.5
// times the forward pass for the unmasked pairs of attention. Recomputation does not count.
double model_flops(const Model *m); // of attention.pairs
