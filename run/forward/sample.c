// --sample: a model of bytes writes some text.
#include "run/forward/forward.h"

void sample_check(SampleFlags flags, int vocab, const Sources *sources) {
    if (sources->pretrained.has_tokenizer || vocab > 256 ||
        (sources->tokens && !tokens_are_bytes(sources->lead)))
        refuse("--sample needs a model of bytes; for others, docs/fine-tuning.md has the lines for "
               "transformers");
    for (const char *c = flags.prompt ?: ""; *c; c++)
        if ((uint8_t)*c >= vocab)
            refuse("--prompt has the byte %d, outside the model's vocabulary of %d", (uint8_t)*c,
                   vocab);
}

static int draw(const float *logits, int vocab, uint64_t key) {
    int best = 0; // the largest of the logits plus Gumbel noise is a draw from their softmax
    double top = -INFINITY;
    for (int token = 0; token < vocab; token++) {
        double noisy = logits[token] - log(-log(((random_bits(key, token) >> 12) + 0.5) * 0x1p-52));
        if (noisy > top) {
            top = noisy;
            best = token;
        }
    }
    return best;
}

// Only the rank that holds position `last` draws a token. The others offer 0, and a sum tells all.
static int next_token(Model *m, const int *window, int last, uint64_t key) {
    int row = m->split.rows - 1;
    while (row > 0 && split_position(&m->split, row) != last) row--;
    float logits[256];
    model_forward(m, window, false);
    model_logits(m, logits, row);
    bool mine = m->split.dp.index == 0 && split_position(&m->split, row) == last;
    int64_t token = mine ? draw(logits, m->config.vocab, key) : 0;
    ranks_sum(&token, 1);
    return token;
}

// What a terminal could take for a command: a control of ASCII, or one of UTF-8's U+0080 to U+009F.
static bool is_control(int before, int byte) {
    if (before == 0xc2 && byte >= 0x80 && byte < 0xa0) return true;
    return (byte < ' ' && byte != '\n' && byte != '\t') || byte == 127;
}

// A demonstration: each byte takes a whole forward pass, over a sequence just long enough for all.
bool sample(Model *m, Memory *work, SplitRequest request, SampleFlags flags, uint64_t seed) {
    int start = flags.prompt ? strlen(flags.prompt) : 1, length = start + flags.length;
    int *tokens = host_alloc(length + 1, sizeof *tokens);
    tokens[0] = request.doc_token != NO_DOCUMENTS ? request.doc_token : '\n' % m->config.vocab;
    for (int at = 0; flags.prompt && at < start; at++) tokens[at] = (uint8_t)flags.prompt[at];

    request.seq_len = MIN(request.seq_len, length);
    m->split = split_make(&request, m->config.kv_heads, world.size, world.rank);
    m->way = (Way){.forward_only = true};
    memory_release(work);
    model_reserve_work(m, work, &(Memory){0});

    char *text = host_alloc(length + 1, 1);
    int i = 0;
    for (; i < length && !(i >= start && ranks_any(ranks_stop_signal())); i++) {
        int first = MAX(0, i - request.seq_len);
        if (i >= start)
            tokens[i] =
                next_token(m, tokens + first, i - 1 - first, random_bits(seed + 1, ~(uint64_t)i));
        text[i] = is_control(i ? tokens[i - 1] : 0, tokens[i]) ? '?' : tokens[i];
    }
    say("sample   %d bytes%s:", i - start, flags.prompt ? " after the prompt" : "");
    say_line(flags.prompt ? text : text + 1); // without a prompt, the first token is ours
    free(tokens);
    free(text);
    return i == length;
}
