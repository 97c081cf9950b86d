// All parameters lie end to end, in units: first all vectors, then the embedding, each layer's
// matrices, and the head. Gradients and optimizer state lie alike.
//
// A group of ranks (--fsdp) may share out every unit but the vectors. Each then holds its part of
// them, and after those come two slots for whole units: one in use, and one in flight. In a group
// of one, a unit is whole where it is held, so nothing moves.
#pragma once
#include "attention/split.h"
#include "model/config.h"
#include "runtime/device.h"
#include "runtime/memory.h"

enum { VECTORS, EMBEDDING, FIRST_LAYER };

// Parts are cut between blocks, over which the gradient's norm is defined whatever the group.
enum { NORM_BLOCK = 4096 };

typedef struct {
    size_t first, count; // among all parameters
    bool shared;
    size_t part;        // the room for each rank's part
    size_t at, mine;    // where this rank holds its part, and how much of that is in use
    size_t first_block; // of that part, among all blocks
} Unit;

// A weight as the model multiplies by it: [out][in]. A norm's weight or a bias is [1][width].
typedef struct {
    size_t offset; // among all parameters
    int out, in, unit;
} Weight;

typedef struct {
    Weight attention_norm;
    Weight qkv;       // the query, key and value matrices, stacked
    Weight qkv_bias;  // if the family has one, and likewise:
    Weight head_norm; // [2][head_dim] for queries and for keys
    Weight output;
    Weight ffn_norm;
    Weight gate_up; // the gate and up matrices, stacked
    Weight down;
} LayerWeights;

typedef enum { MATRIX, NORM, BIAS } TensorKind;

// A weight as Hugging Face files name it: a matrix of [rows][cols], or else [cols], and rows is 1.
typedef struct {
    char name[64]; // "model.layers.0.self_attn.q_proj.weight"
    size_t offset;
    int rows, cols, unit;
    TensorKind kind;
} Tensor;

typedef enum { MASTER, MEAN, VARIANCE, STATE_COUNT } State; // the weights, and AdamW's moments

typedef struct {
    Weight embedding, final_norm, head; // the vocabulary is padded with rows of zeros
    LayerWeights *layers;
    Tensor *tensors; // a tied head is not listed,
    Unit *units;     // and its unit repeats the embedding's
    int tensor_count, unit_count;
    bool tied;
    size_t count, unpadded_count, blocks;

    Group group;
    size_t held, slot;         // this rank's elements, and those of one slot
    int in_slot[2];            // whose weights are there; VECTORS for none
    float *state[STATE_COUNT]; // [held] on the device
    real *working; // [held + 2 slot] the master, rounded for the matmuls; the same array on the CPU
} Params;

// ---- params.c: what there is ----

Params params_describe(const Config *config); // for a group of one, with no device memory yet
void params_free(Params *params);
void params_randomize(Params *params, uint64_t seed); // the same bits on every machine

// ---- units.c: who holds it ----

void params_share_out(Params *params, Group group);
void params_reserve(Params *params, bool moments, Memory *memory); // all start at zero
void params_refresh(Params *params);                               // after a change to the master

static inline size_t params_slot(const Params *p, int unit) { return p->held + unit % 2 * p->slot; }
// Where a weight is whole, in `working` and among the gradients, while its unit is in use.
size_t params_place(const Params *params, Weight w);
void params_fetch(Params *params, int unit); // starts to gather it, unless it is there

// Of `count` elements of a tensor from `from` on, the group's `member` holds some, after the first
// `skip`. They are at `at` in its arrays.
typedef struct {
    size_t skip, at, count;
} Share;
Share params_share(const Params *params, const Tensor *t, size_t from, size_t count, int member);

// Rank 0 reads elements from whoever holds them. Meanwhile the others serve it, until it serves
// too.
void params_read(const Params *params, float *host, State state, const Tensor *t, size_t from,
                 size_t count);
void params_serve(const Params *params);
