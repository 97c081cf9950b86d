// The shape of a Llama-style decoder.
#pragma once
#include "backend/host/common.h"

// Families differ from Llama only in their weights and in the fields of Config.
typedef enum {
    LLAMA,
    MISTRAL,
    QWEN2,
    QWEN3,
    MINISTRAL,
    SMOLLM3,
    GRANITE,
    GRANITE4,
    FAMILY_COUNT
} FamilyName;
typedef struct {
    const char *type, *architecture; // as config.json names them
    // In JSON, what transformers assumes where a config is silent. Of the SWITCHES in
    // config_json.c, the family has only those that are listed here.
    const char *defaults;
    bool qkv_bias;
    bool head_norm; // RMSNorm on each head of Q and K, before RoPE
    bool fused_ffn; // files have the gate and the up matrix as one tensor
} Family;
extern const Family FAMILIES[FAMILY_COUNT];

typedef enum { ROPE_PLAIN, ROPE_LINEAR, ROPE_LLAMA3, ROPE_YARN, ROPE_COUNT } RopeScaling;
extern const char *const ROPE_NAMES[ROPE_COUNT];

// A scaling slows the pairs down by `factor`. llama3 and yarn do so for those that turn fewer than
// `slow` times in the original context, keep those that turn more than `fast` times, and blend.
typedef struct {
    double theta;
    RopeScaling scaling;
    double factor, slow, fast;
    int original_context;
    double gain;   // yarn: of queries and keys
    bool truncate; // yarn: the blend runs between whole pairs
} Rope;

// With a rank, the model is frozen, and each matrix W of a layer acts as W + alpha / rank * B A.
typedef struct {
    int rank; // or 0
    double alpha;
    bool embeddings;   // the embedding, the head and the norms are trained too
    char targets[128]; // the matrices that have adapters, as in " q_proj v_proj "; empty for all
} Lora;

// What sets a layer apart from Llama's.
typedef struct {
    bool slides, lacks_rope;
} LayerKind;

// Granite's factors. Each is 0 in a model that has none.
typedef struct {
    double embedding, residual; // multiply the input embedding, and each block's output
    double scores;              // multiplies them, in place of 1 / sqrt(head_dim)
    double logits;              // divides them
} Multipliers;

// Within these limits, every width fits an int and every parameter count an int64_t.
enum { MAX_LAYERS = 1 << 10, MAX_WIDTH = 1 << 20, MAX_VOCAB = 1 << 24, MAX_LORA = 1 << 14 };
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
    FamilyName family;
    int sliding_window; // how many keys a query of a layer that slides sees, itself included; or 0
    LayerKind kinds[MAX_LAYERS + 1]; // the last stands for the head
    Multipliers multipliers;
    Lora lora;
} Config;

int sliding_layers(const Config *config); // how many there are
int layers_without_rope(const Config *config);

typedef struct {
    const char *flag, *key; // on the command line, and in config.json
    int most;
} Size;
extern const Size SIZES[SIZE_COUNT];

// Refuses sizes that make no model, or that this back end has no kernels for.
void config_check(const Config *config);

// With the other fields as transformers has them by default.
Rope rope_scaled(double theta, RopeScaling scaling, double factor, int original_context);
double yarn_gain(double factor, double strength);

// The angle per position, in radians, of the pair of elements (i, i + head_dim / 2).
double rope_frequency(const Config *config, int i);
