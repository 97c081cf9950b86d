// The parameters are cut into units, in the sense of PyTorch's FSDP: the embedding, each layer's
// matrices, and the output matrix ("head"). Three small units come before those: the norms' weights
// and biases ("vectors") that are trained, those that are frozen, and the adapters. Only a unit
// that is trained has gradients, master weights and AdamW's moments.
//
// With --fsdp, a group of ranks shares out all but the small units. A rank then holds its part of
// each, and two slots for whole units: one in use, and one being gathered.
// Without --fsdp the group is one rank, which holds every unit whole and needs no slots.
// To save device memory, a rank may keep what it holds on its host, and fill the slots from there.
#pragma once
#include "attention/split.h"
#include "backend/memory.h"
#include "model/config.h"
#include "model/layer.h"

enum { NO_UNIT = -1, VECTORS, FROZEN_VECTORS, ADAPTERS, EMBEDDING, FIRST_LAYER };

// The gradient's norm is summed in blocks of this many elements. Ranks' parts are whole blocks, so
// the norm has the same bits with any --fsdp.
enum { NORM_BLOCK = 4096 };

typedef enum { MASTER, MEAN, VARIANCE, STATE_COUNT } State; // the weights, and AdamW's moments

// The arrays of a part of a unit, or of a slot. Those that it does not need are NULL.
typedef struct {
    real *working; // the weights, rounded for the matmuls; on the CPU, the same array as the master
    float *state[STATE_COUNT];
    float *grad;
    int64_t *fixed; // under --bitwise, the gradient's exact sums
} Arrays;

typedef struct {
    size_t count;
    bool trained, sharded, on_host;
    size_t part, mine;  // the room for each rank's part, and how much of this rank's is in use
    size_t first_block; // the NORM_BLOCK at which this rank's part starts
    Arrays own;         // [part]
} Unit;

// A weight as the model multiplies by it: [out][in]. A norm's weight or a bias is [1][width].
typedef struct {
    size_t offset; // in its unit
    int out, in, unit;
    float scale;       // of its product, or of the embedding's rows
    Adapter adapter;   // without its pointers
    size_t adapter_at; // in ADAPTERS, where its A is, and then its B
} Weight;

typedef enum { MATRIX, LORA_A, LORA_B, NORM, BIAS } TensorKind;
static inline bool is_matrix(TensorKind kind) { return kind < NORM; }

// A weight as Hugging Face files name it: a matrix of [rows][cols], or else [cols], and rows is 1.
typedef struct {
    char name[96]; // "model.layers.0.self_attn.q_proj.weight"
    size_t offset; // in its unit
    int rows, cols, unit;
    TensorKind kind;
} Tensor;

typedef struct {
    Weight embedding; // its vocabulary is padded with rows of zeros, as is the head's
    Weight (*layers)[LAYER_WEIGHTS]; // after the last layer's row comes one for the model's head
    Tensor *tensors;                 // without a head that is tied to the embedding
    Unit *units;                     // likewise
    int tensor_count, unit_count;
    int head; // its unit's number. A tied head has one too, which stands for the embedding's unit.
    Lora lora;
    size_t unpadded_count, trained_count, blocks;

    Group group;
    double own_bytes; // of the units' own arrays, as far as they are on the device
    Arrays slots[2];
    int in_slot[2]; // the unit whose weights are there, or NO_UNIT
    float *staging; // [PIECE] on a GPU, for weights that have no master
} Params;

static inline Unit *unit_of(const Params *p, int unit) {
    return &p->units[unit < p->unit_count ? unit : EMBEDDING];
}
static inline bool needs_slot(const Unit *u) { return u->sharded || u->on_host; }
static inline bool holds_vectors(int unit) { return unit == VECTORS || unit == FROZEN_VECTORS; }

// ---- params.c: what there is ----

Params params_describe(const Config *config, Group group); // with no device memory yet
void params_free(Params *params);
Text module_of(const Tensor *t); // as PEFT names its targets, such as "q_proj"
// Gives a tensor its first values, with the same bits on every machine.
void params_randomize(Params *params, const Tensor *t, uint64_t seed);

// ---- fsdp.c: who holds it ----

void params_share_out(Params *params, Group group);
// All starts at zero. `for_weights` is for the large units' weights and gradients. With no
// `for_optimizer`, nothing is trained. `exact` is for --bitwise.
void params_reserve(Params *params, Memory *memory, Memory *for_weights, Memory *for_optimizer,
                    bool exact);

const Arrays *params_whole(const Params *params, int unit); // where it is while it is in use
void params_fetch(Params *params, int unit); // starts to gather it, unless it is there
void params_empty_slots(Params *params);     // once the weights have changed

// The part of a tensor's elements [from, from + count) that one member of the group holds: `count`
// elements, after the first `skip`. They start at index `at` of that member's part.
typedef struct {
    size_t skip, at, count;
} Share;
Share params_share(const Params *params, const Tensor *t, size_t from, size_t count, int member);

// Sets this rank's share of at most PIECE elements of a tensor, from `from` on.
enum { PIECE = 1 << 18 };
void params_write(Params *params, const float *host, State state, const Tensor *t, size_t from,
                  size_t count);

// Collective: rank 0 gets the elements from whichever ranks hold them.
void params_read(const Params *params, float *host, State state, const Tensor *t, size_t from,
                 size_t count);

// ---- optimizer.c: AdamW with clipping by global norm, and the learning rate's schedule ----

enum { COSINE = -1 };
typedef struct {
    int steps, warmup;
    double lr, min_lr, weight_decay, grad_clip, betas[2];
    int decay_steps; // or COSINE
} Schedule;

double schedule_lr(const Schedule *schedule, int step); // steps count from 1

// Updates what this rank holds.
void optimizer_step(Params *params, float grad_norm, const Schedule *schedule, int step);
