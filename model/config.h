// The shape of a Llama-style decoder.
#pragma once
#include "runtime/common.h"

typedef enum { ROPE_PLAIN, ROPE_LINEAR, ROPE_LLAMA3 } RopeScaling;

typedef struct {
    double theta;
    RopeScaling scaling;
    double factor;                            // linear and llama3
    double low_freq_factor, high_freq_factor; // llama3
    int original_context;                     // llama3
} Rope;

enum { SIZE_COUNT = 7 };

typedef struct {
    union {
        struct {
            int layers, dim, heads, kv_heads, head_dim, ffn, vocab;
        };
        int sizes[SIZE_COUNT]; // the same, as SIZES describes them
    };
    bool tied; // the embedding is also the output matrix
    double norm_eps;
    Rope rope;
} Config;

// Within these limits, every width fits an int and every parameter count an int64_t.
enum { MAX_LAYERS = 1 << 10, MAX_WIDTH = 1 << 20, MAX_HEADS = 1 << 10, MAX_VOCAB = 1 << 24 };

typedef struct {
    const char *flag, *key; // on the command line, and in config.json
    int most;
} Size;
extern const Size SIZES[SIZE_COUNT];

// Refuses sizes that make no model, or that this back end has no kernels for.
void config_check(const Config *config);

// The angle per position, in radians, of the pair of elements (i, i + head_dim / 2).
double rope_frequency(const Config *config, int i);
