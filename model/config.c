#include "model/config.h"

#include "attention/flash.h"
#include "backend/host/ranks.h"

const Family FAMILIES[FAMILY_COUNT] = {
    [LLAMA] = {.type = "llama", .architecture = "LlamaForCausalLM"},
    [MISTRAL] = {.type = "mistral", .architecture = "MistralForCausalLM"},
    [QWEN2] = {.type = "qwen2", .architecture = "Qwen2ForCausalLM", .qkv_bias = true},
    [QWEN3] = {.type = "qwen3", .architecture = "Qwen3ForCausalLM", .head_norm = true},
};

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
