#include "model/config.h"

#include <math.h>

#include "attention/flash.h"
#include "runtime/ranks.h"

const Size SIZES[SIZE_COUNT] = {
    {"--layers", "num_hidden_layers", MAX_LAYERS},
    {"--dim", "hidden_size", MAX_WIDTH},
    {"--heads", "num_attention_heads", MAX_HEADS},
    {"--kv-heads", "num_key_value_heads", MAX_HEADS},
    {"--head-dim", "head_dim", MAX_WIDTH / MAX_HEADS},
    {"--ffn", "intermediate_size", MAX_WIDTH},
    {"--vocab", "vocab_size", MAX_VOCAB},
};

void config_check(const Config *c) {
    for (int i = 0; i < SIZE_COUNT; i++) {
        int size = c->sizes[i], multiple = SIZES[i].most == MAX_WIDTH ? backend.width_multiple : 1;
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
    if (!flash_has_head_dim(c->head_dim))
        refuse("--head-dim %d: the %s back end has kernels for 32, 64 and 128; the cpu back end "
               "takes any even size",
               c->head_dim, backend.name);
}

double rope_frequency(const Config *config, int i) {
    const Rope *r = &config->rope;
    double frequency = pow(r->theta, -2.0 * i / config->head_dim);
    if (r->scaling == ROPE_PLAIN) return frequency;
    if (r->scaling == ROPE_LINEAR) return frequency / r->factor;
    // Llama 3 keeps the pairs that turn often within the original context, and slows the rest.
    double turns = r->original_context * frequency / (2 * M_PI);
    double kept = (turns - r->low_freq_factor) / (r->high_freq_factor - r->low_freq_factor);
    kept = fmax(0, fmin(kept, 1));
    return frequency * (kept + (1 - kept) / r->factor);
}
