// All parameters lie end to end in one array. Gradients and optimizer state use the same offsets.
#pragma once
#include "model/config.h"
#include "runtime/device.h"
#include "runtime/memory.h"

// A weight as the model multiplies by it: [out][in]. A norm's weight or a bias is [1][width].
typedef struct {
    size_t offset;
    int out, in;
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
    int rows, cols;
    TensorKind kind;
} Tensor;

typedef struct {
    Weight embedding, final_norm, head; // the vocabulary is padded with rows of zeros
    LayerWeights *layers;
    Tensor *tensors; // a tied head is not listed
    int tensor_count;
    size_t count, unpadded_count;

    float *master; // [count] on the device
    real *working; // [count] master, rounded for the matmuls; the same array on the CPU
} Params;

Params params_describe(const Config *config); // offsets only: no device memory yet
void params_free(Params *params);
void params_reserve(Params *params, Memory *memory); // allocated parameters start at zero

void params_randomize(Params *params, uint64_t seed); // the same bits on every machine
void params_refresh(Params *params);                  // after a change to master
