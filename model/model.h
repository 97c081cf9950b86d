// The decoder, on this rank's rows of one sequence at a time.
#pragma once
#include "attention/attention.h"
#include "model/gradients.h"

// What a run does to save memory. None of it changes a bit of the result.
typedef struct {
    bool recompute;         // a layer keeps only x, attended and lse, and repeats its products
    bool offload;           // what the layers keep waits in host memory
    bool optimizer_on_host; // so do AdamW's moments and the master weights
    bool weights_on_host;   // so do the weights and their gradients, but for the units in use
    bool repeats_attention; // a layer keeps only x
    bool forward_only;      // there is no backward pass, so nothing is kept
} Way;

// One of the arrays that Rows points into. It has [copies][the rank's rows], and layer l uses copy
// l % copies. An array with no copies is scratch for one tile.
typedef struct {
    size_t offset; // of its pointer in Rows
    size_t row_bytes;
    int copies;
    bool offloaded; // to the host, between the two passes
    char *device, *host;
} Buffer;

typedef struct {
    Config config;
    Split split;
    Way way;
    Params params;
    Gradients grads;
    Attention attention;
    // What sets the kinds of layer apart. Only those that some layer needs have any memory.
    Mask masks[2];       // by whether it slides
    float *rotations[2]; // by whether it lacks RoPE: [rows] as in Rows

    int tile_rows, loss_rows; // the most rows that a layer takes at once, and that the head does
    Buffer buffers[40];
    int buffer_count;
    int *tokens, *targets; // [rows]
    real *logits;          // [loss_rows][padded vocabulary]
    float *losses;         // [rows] each token's, after model_loss
    float *partials;
} Model;

// Bytes on each rank, counted by the code that a run itself uses.
typedef struct {
    double total, host; // on the device, and pinned beside it
    double state;       // of the total: weights, gradients and optimizer
    double share;       // of that state: this rank's own, without the slots
    double sent;        // by attention, in the mean layer's forward pass
} Footprint;

static inline const Mask *mask_of(const Model *m, int layer) {
    return &m->masks[m->config.kinds[layer].slides];
}

// ---- buffers.c: where the tensors live ----

Model model_describe(const Config *config, Split split, Way way); // no device memory yet
// The model points into itself after these, so it must not be copied.
void model_reserve_state(Model *m, Memory *memory, Memory *pinned); // weights and optimizer
void model_reserve_work(Model *m, Memory *memory, Memory *pinned);
Footprint footprint_of(const Config *config, Split split, Way way);

Rows rows_at(const Model *m, int layer, int row, int count); // layer `layers` is the head
// When offloading, starts to copy what that layer keeps. device_copy_wait must have ended the last.
void activations_move(Model *m, int layer, bool to_host);

// ---- passes.c: forward and backward over the layers ----

// window is a whole sequence on the host: seq_len inputs, and one more token as the last target.
// A token that is stored as ~id is an input, but no target.
void model_forward(Model *m, const int *window, bool differentiate);

// Fills `losses`, times the scale. With `differentiate`, it moves them to grads, and starts the
// backward pass of their sum, which model_backward finishes.
void model_loss(Model *m, double scale, bool differentiate);
void model_backward(Model *m);
void model_logits(Model *m, float *host, int row); // [vocab], in place of the loss

double model_pairs(const Model *m); // of query and key, in the mean layer, for the last sequence

// For one sequence with that many pairs, counted as is usual. A weight takes 2 for each
// token forward, 2 backward, and 2 more if it is trained. Attention takes 2.5 times as much
// backward.
typedef struct {
    double forward, backward;
    double repeated; // to save memory, which a run's speed does not count
} Flops;
Flops model_flops(const Model *m, double pairs);
