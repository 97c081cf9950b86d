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

// Gradients of activations. Only those that cross attention are needed for all slices at once.
typedef struct {
    real *x, *q, *kv, *attended;         // [rows][...]
    real *norm, *qkv, *gate_up, *hidden; // [slice_rows][...]
} ActivationGradients;

typedef struct {
    Config config;
    Split split;
    Params params;
    bool recompute; // keep only x, attended and lse for every layer

    Gradients grads;
    Attention attention;

    int *tokens, *targets; // [rows]
    float *rotation;       // [rows][2][head_dim / 2] RoPE's cosines and sines
    Activations all;       // [layers][rows][...]; one more layer of x and x_norm feeds the loss
    real *qkv;             // [slice_rows][heads + 2 kv_heads][head_dim] before RoPE
    int loss_rows;         // how many rows of logits exist at once
    real *logits;          // [loss_rows][padded vocabulary]
    float *losses;         // [rows] each token's, after model_loss
    ActivationGradients d;
    float *norm_partials;
} Model;

// Bytes on each rank, counted by the code that a run itself uses.
typedef struct {
    double total;
    double state; // weights, gradients and optimizer, which no split makes smaller
    double sent;  // in one layer's forward pass
} Footprint;

// ---- buffers.c: where the tensors live ----

Model model_describe(const Config *config, Split split, bool recompute); // no device memory yet
void model_reserve(Model *m, Memory *memory); // the model must not move afterwards
Footprint footprint_of(const Config *config, Split split, bool recompute);

// A layer's activations from `row` on. Layer `layers` is the final norm: only x and x_norm.
Activations activations_at(const Model *m, int layer, int row);
ActivationGradients activation_gradients_at(const Model *m, int row);

// ---- model.c: the maths ----

// window is a whole sequence on the host: seq_len inputs, and one more token as the last target.
void model_forward(Model *m, const int *window);

// Adds scale times the sum of this rank's token losses to grads. With `differentiate`, it also
// starts the backward pass, which model_backward finishes.
void model_loss(Model *m, double scale, bool differentiate);
void model_backward(Model *m);

// Forward and backward over the last sequence, counted as is usual: 6 for each weight and token,
// and 3.5 times the forward pass for the unmasked pairs of attention. Recomputation does not count.
double model_flops(const Model *m);
