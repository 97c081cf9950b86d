#include "data/windows.h"

#include <inttypes.h>

enum { CHECKED_TOKENS = 1 << 20, SHUFFLE_ROUNDS = 8 };

Windows windows_open(Tokens *tokens, int seq_len, int vocab, bool shuffle, uint64_t seed) {
    int run = tokens->files->format.pack ?: 1;
    int64_t longest = (tokens->count - 1) / run * run;
    if (tokens->count <= seq_len)
        refuse("%s %s has %" PRId64 " tokens, but one window of --seq-len %d takes %d; give more "
               "data%s",
               tokens->flag, tokens->name, tokens->count, seq_len, seq_len + 1,
               text_if(longest > 0, ", or use --seq-len %d or less", (int)longest));

    for (const TokenFile *file = tokens->files; file < tokens->files + tokens->file_count; file++)
        if (file->format.pack && (seq_len % file->format.pack || file->start % file->format.pack))
            refuse("%s %s is packed in runs of %d tokens, which windows would cut; use a --seq-len "
                   "that is a multiple of that, and only files that are packed alike",
                   tokens->flag, file->path, file->format.pack);

    int checked = MIN(tokens->count, CHECKED_TOKENS);
    int *start = host_alloc(checked, sizeof *start);
    const char *error = tokens_read(tokens, start, 0, checked, vocab);
    free(start);
    if (error) refuse("%s", error);
    int64_t count = windows_in(tokens, seq_len);
    return (Windows){tokens, seq_len, vocab, count, shuffle, seed, .share = count};
}

// A Feistel network: a permutation of the numbers of 2 * half bits, since each round can be undone.
static uint64_t permute(uint64_t x, int half, uint64_t key) {
    uint64_t mask = ((uint64_t)1 << half) - 1, left = x >> half, right = x & mask;
    for (int round = 0; round < SHUFFLE_ROUNDS; round++) {
        uint64_t mixed = left ^ (random_bits(random_bits(key, round), right) & mask);
        left = right;
        right = mixed;
    }
    return left << half | right;
}

// A resumed run relies on this order, so a change here is a change of the checkpoint format.
int64_t windows_pick(const Windows *windows, int64_t n) {
    uint64_t count = windows->count, epoch = n / count, x = n % count;
    if (!windows->shuffle) return windows->picks ? windows->picks[n] : (int64_t)x;
    int half = 3; // narrower halves mix poorly
    while ((count - 1) >> half >> half) half++;
    // Hashing the seed first keeps this key apart from those that draw the weights.
    uint64_t key = random_bits(random_bits(~windows->seed, 0), epoch);
    // Following x's cycle until it is back in range leaves a permutation of [0, count).
    do x = permute(x, half, key);
    while (x >= count);
    return x;
}

double mix_shares(Mix mix) {
    double sum = 0;
    for (int i = 0; i < mix.count; i++) sum += mix.sources[i].share;
    return sum;
}

// Cuts the sources into two groups. Of the first n windows, floor(n * its share) come from the
// first group. Each group is cut likewise, and each level of that adds an error of less than one
// window. A resumed run relies on this order too.
const Windows *mix_pick(Mix mix, int64_t *n) {
    if (mix.count == 1) return mix.sources;
    Mix first = {mix.sources, mix.count / 2},
        second = {mix.sources + first.count, mix.count - first.count};
    int64_t before = *n * mix_shares(first) / mix_shares(mix);
    int64_t after = (*n + 1) * mix_shares(first) / mix_shares(mix);
    *n = after > before ? before : *n - before;
    return mix_pick(after > before ? first : second, n);
}

// A conversation that began before the window lacks part of its prompt there, so none of it is a
// target. Only a conversation has masked tokens, so one between the last document token and the
// window's start shows that the window cuts a conversation, and not a text.
static const char *mask_cut_conversation(const Windows *w, int *window, int64_t start) {
    const TokenFormat *format = &tokens_file_at(w->tokens, start)->format;
    int doc_token = format->origin.doc_token, at = MIN(start, format->longest_conversation);
    if (at == 0 || token_id(window[0]) == doc_token) return NULL;
    int *before = host_alloc(at + 1, sizeof *before);
    const char *error = tokens_read(w->tokens, before, start - at, at + 1, w->vocab);
    while (at > 0 && before[at] >= 0 && before[at] != doc_token) at--;
    bool cut = before[at] < 0 && before[at] != ~doc_token;
    for (int i = 0; cut && i <= w->seq_len && token_id(window[i]) != doc_token; i++)
        window[i] = ~token_id(window[i]);
    free(before);
    return error;
}

const char *windows_read(const Windows *w, int *out, int64_t n) {
    int64_t start = windows_pick(w, n) * w->seq_len;
    const char *error = tokens_read(w->tokens, out, start, w->seq_len + 1, w->vocab);
    // A prompt is masked, unlike a text. It must not see a document token that no server sends.
    for (int i = 1; !error && w->tokens->chat_file && i < w->seq_len; i++) {
        const TokenFormat *format = &tokens_file_at(w->tokens, start + i)->format;
        bool is_first = out[i] < 0 && token_id(out[i - 1]) == format->origin.doc_token;
        if (is_first && format->unserved_doc_token) out[i] = ~(~out[i] + OPENS_PROMPT);
    }
    return error ?: mask_cut_conversation(w, out, start);
}
