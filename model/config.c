#include "model/config.h"

#include <math.h>

#include "runtime/device.h"
#include "runtime/ranks.h"

static void check_size(const char *flag, int64_t size, int most) {
    if (size < 1 || size > most)
        refuse("the model's %s is %lld, but must be from 1 to %d", flag, (long long)size, most);
}

static void check_width(const char *flag, int width) {
    check_size(flag, width, MAX_WIDTH);
    if (width % backend.width_multiple)
        refuse("%s %d: the %s back end needs a multiple of %d, such as %d", flag, width,
               backend.name, backend.width_multiple, (int)round_up(width, backend.width_multiple));
}

void config_check(const Config *c) {
    check_size("--layers", c->layers, MAX_LAYERS);
    check_size("--heads", c->heads, MAX_HEADS);
    check_size("--kv-heads", c->kv_heads, MAX_HEADS);
    check_size("--head-dim", c->head_dim, MAX_WIDTH / MAX_HEADS);
    check_size("--vocab", c->vocab, MAX_VOCAB);
    check_width("--dim", c->dim);
    check_width("--ffn", c->ffn);
    if (c->heads % c->kv_heads)
        refuse("--kv-heads %d does not divide --heads %d; %d would", c->kv_heads, c->heads,
               gcd(c->heads, c->kv_heads));
    if (c->head_dim % 2)
        refuse("--head-dim %d is odd, but RoPE rotates pairs; %d would work", c->head_dim,
               c->head_dim + 1);
    const int *sizes = backend.head_dims;
    if (sizes[0] && c->head_dim != sizes[0] && c->head_dim != sizes[1] && c->head_dim != sizes[2])
        refuse("--head-dim %d: the %s back end has kernels for %d, %d and %d; the cpu back end "
               "takes any even size",
               c->head_dim, backend.name, sizes[0], sizes[1], sizes[2]);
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
