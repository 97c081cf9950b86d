#include "model/config.h"

#include "attention/flash.h"
#include "backend/host/ranks.h"

// Single quotes stand for double ones.
#define BIASES "'attention_bias': false, 'mlp_bias': false, "
#define MISTRAL_SIZES "'num_key_value_heads': 8, 'max_position_embeddings': 131072, "
#define WINDOW "'sliding_window': 4096, 'layer_types': null"
#define QWEN_SIZES_AND_WINDOW                                                                      \
    "'num_key_value_heads': 32, 'max_position_embeddings': 32768, 'use_sliding_window': false, "   \
    "'max_window_layers': 28, " WINDOW
#define MULTIPLIERS                                                                                \
    "'embedding_multiplier': 1, 'residual_multiplier': 1, 'attention_multiplier': 1, "             \
    "'logits_scaling': 1"

// clang-format off
const Family FAMILIES[FAMILY_COUNT] = {
    [LLAMA] = {"llama", "LlamaForCausalLM", .defaults = BIASES "'max_position_embeddings': 2048"},
    [MISTRAL] = {"mistral", "MistralForCausalLM", .defaults = MISTRAL_SIZES WINDOW},
    [MINISTRAL] = {"ministral", "MinistralForCausalLM", .defaults = MISTRAL_SIZES WINDOW},
    [QWEN2] = {"qwen2", "Qwen2ForCausalLM", .defaults = QWEN_SIZES_AND_WINDOW, .qkv_bias = true},
    [QWEN3] = {"qwen3", "Qwen3ForCausalLM", .head_norm = true,
               .defaults = "'attention_bias': false, 'head_dim': 128, " QWEN_SIZES_AND_WINDOW},
    [SMOLLM3] = {"smollm3", "SmolLM3ForCausalLM",
                 .defaults = BIASES "'num_key_value_heads': 4, 'max_position_embeddings': 32768, "
                             "'tie_word_embeddings': true, 'rope_theta': 2e6, 'layer_types': null, "
                             "'use_sliding_window': false, 'sliding_window': null, "
                             "'no_rope_layers': null, "
                             "'no_rope_layer_interval': 4"},
    [GRANITE] = {"granite", "GraniteForCausalLM", .defaults = BIASES MULTIPLIERS},
    [GRANITE4] = {"granitemoehybrid", "GraniteMoeHybridForCausalLM", .fused_ffn = true,
                  .defaults = "'attention_bias': false, 'num_local_experts': 8, 'layer_types': null, "
                              "'shared_intermediate_size': 1024, 'position_embedding_type': null, "
                              MULTIPLIERS},
};
// clang-format on

const char *const ROPE_NAMES[ROPE_COUNT] = {"default", "linear", "llama3", "yarn"};

const Size SIZES[SIZE_COUNT] = {
    {"--layers", "num_hidden_layers", MAX_LAYERS}, {"--dim", "hidden_size", MAX_WIDTH},
    {"--heads", "num_attention_heads", MAX_HEADS}, {"--kv-heads", "num_key_value_heads", MAX_HEADS},
    {"--head-dim", "head_dim", MAX_HEAD_DIM},      {"--ffn", "intermediate_size", MAX_WIDTH},
    {"--vocab", "vocab_size", MAX_VOCAB},
};

void config_check(const Config *c) {
    for (int i = 0; i < SIZE_COUNT; i++) {
        int size = c->sizes[i], multiple = SIZES[i].most == MAX_WIDTH ? width_multiple() : 1;
        if (size < 1 || size > SIZES[i].most)
            refuse("the model's %s is %d, but must be from 1 to %d", SIZES[i].flag, size,
                   SIZES[i].most);
        if (size % multiple)
            refuse("%s %d: the %s back end needs a multiple of %d, such as %d", SIZES[i].flag, size,
                   backend.name, multiple, (int)round_up(size, multiple));
    }
    if (c->heads % c->kv_heads)
        refuse("--kv-heads %d does not divide --heads %d; %d would", c->kv_heads, c->heads,
               gcd(c->heads, c->kv_heads));
    if (c->head_dim % 2)
        refuse("--head-dim %d is odd, but RoPE rotates pairs; %d would work", c->head_dim,
               c->head_dim + 1);
    if (backend.is_gpu && !gpu_has_head_dim(c->head_dim))
        refuse("--head-dim %d: the %s back end has kernels for 32, 64 and 128; the cpu back end "
               "takes any even size",
               c->head_dim, backend.name);
}

int sliding_layers(const Config *c) {
    int count = 0;
    for (int l = 0; l < c->layers; l++)
        if (c->kinds[l].slides) count++;
    return count;
}

int layers_without_rope(const Config *c) {
    int count = 0;
    for (int l = 0; l < c->layers; l++)
        if (c->kinds[l].lacks_rope) count++;
    return count;
}

// ---- RoPE ----

double yarn_gain(double factor, double strength) {
    return 1 + 0.1 * strength * log(fmax(factor, 1));
}

Rope rope_scaled(double theta, RopeScaling scaling, double factor, int original_context) {
    int fast = scaling == ROPE_YARN ? 32 : 4;
    return (Rope){theta, scaling, factor, 1, fast, original_context, yarn_gain(factor, 1), true};
}

// Which pair, as a real number, turns that often within the original context?
static double pair_with_turns(const Config *c, double turns) {
    return c->head_dim / 2.0 * log(c->rope.original_context / (2 * M_PI * turns)) /
           log(c->rope.theta);
}

double rope_frequency(const Config *c, int i) {
    const Rope *r = &c->rope;
    double frequency = pow(r->theta, -2.0 * i / c->head_dim), kept;
    if (r->scaling == ROPE_PLAIN) return frequency;
    if (r->scaling == ROPE_LINEAR) return frequency / r->factor;
    if (r->scaling == ROPE_LLAMA3) { // blends along the number of turns
        kept = (r->original_context * frequency / (2 * M_PI) - r->slow) / (r->fast - r->slow);
    } else { // YaRN blends along the pairs
        double first = pair_with_turns(c, r->fast), last = pair_with_turns(c, r->slow);
        first = fmax(r->truncate ? floor(first) : first, 0);
        last = fmin(r->truncate ? ceil(last) : last, c->head_dim - 1);
        kept = 1 - (i - first) / (last == first ? 1e-3 : last - first);
    }
    kept = fmax(0, fmin(kept, 1));
    return frequency * (kept + (1 - kept) / r->factor);
}
