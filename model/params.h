// All parameters lie end to end in one array, and so do their gradients and AdamW's moments. The
// array is cut into units, in the sense of PyTorch's FSDP: first all norms' weights and biases
// ("vectors"), then the embedding, each layer's matrices, and the output matrix ("head").
//
// With --fsdp, a group of ranks shares out every unit but the vectors. A rank's arrays then hold
// its part of each unit, followed by two slots for whole units: one in use, and one being gathered.
// Without --fsdp the group is one rank, which holds every unit whole and needs no slots.
#pragma once
#include "attention/split.h"
#include "backend/memory.h"
#include "model/config.h"
#include "model/layer.h"

enum { NO_UNIT = -1, VECTORS, EMBEDDING, FIRST_LAYER };

// The gradient's norm is summed in blocks of this many elements. Ranks' parts are whole blocks, so
// the norm has the same bits with any --fsdp.
enum { NORM_BLOCK = 4096 };

typedef struct {
    size_t count;
    bool shared;
    size_t part;        // the room for each rank's part
    size_t at, mine;    // where this rank holds its part, and how much of that is in use
    size_t first_block; // the NORM_BLOCK at which this rank's part starts
} Unit;

// A weight as the model multiplies by it: [out][in]. A norm's weight or a bias is [1][width].
typedef struct {
    size_t offset; // in its unit
    int out, in, unit;
} Weight;

typedef enum { MATRIX, NORM, BIAS } TensorKind;

// A weight as Hugging Face files name it: a matrix of [rows][cols], or else [cols], and rows is 1.
typedef struct {
    char name[64]; // "model.layers.0.self_attn.q_proj.weight"
    size_t offset; // in its unit
    int rows, cols, unit;
    TensorKind kind;
} Tensor;

typedef enum { MASTER, MEAN, VARIANCE, STATE_COUNT } State; // the weights, and AdamW's moments

typedef struct {
    Weight embedding; // its vocabulary is padded with rows of zeros, as is the head's
    Weight (*layers)[LAYER_WEIGHTS]; // after the last layer's row comes one for the model's head
    Tensor *tensors;                 // without a head that is tied to the embedding
    Unit *units; // a tied head has a unit of its own, which is a copy of the embedding's
    int tensor_count, unit_count;
    bool tied;
    size_t unpadded_count, blocks;

    Group group;
    size_t held, slot;         // this rank's elements, and those of one slot
    int in_slot[2];            // the unit whose weights are there, or NO_UNIT
    float *state[STATE_COUNT]; // [held] on the device or the host; see params_state
    float *vectors;            // their master, which the ops read, and so always on the device
    real *working; // [held + 2 slot] the master, rounded for the matmuls; the same array on the CPU
} Params;

static inline int head_unit(const Params *p) { return p->unit_count - 1; }
// Those with weights of their own, which a tied head has not.
static inline int own_units(const Params *p) { return p->tied ? p->unit_count - 1 : p->unit_count; }

// ---- params.c: what there is ----

Params params_describe(const Config *config, Group group); // with no device memory yet
void params_free(Params *params);
void params_randomize(Params *params, uint64_t seed); // the same bits on every machine

// ---- fsdp.c: who holds it ----

void params_share_out(Params *params, Group group);
// The moments and the padding start at zero. With no `for_optimizer` there are no moments, and a
// GPU keeps its matrices only in bf16.
void params_reserve(Params *params, Memory *memory, Memory *for_optimizer);
float *params_state(const Params *params, State state, size_t at); // at an index of this rank's

static inline size_t params_slot(const Params *p, int unit) { return p->held + unit % 2 * p->slot; }
// Where a weight is whole, in `working` and among the gradients, while its unit is in use.
size_t params_place(const Params *params, Weight w);
void params_fetch(Params *params, int unit); // starts to gather it, unless it is there
void params_empty_slots(Params *params);     // once the weights have changed

// The part of a tensor's elements [from, from + count) that one member of the group holds: `count`
// elements, after the first `skip`. They start at index `at` of that member's arrays.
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
void optimizer_step(Params *params, const float *grads, float grad_norm, const Schedule *schedule,
                    int step);
