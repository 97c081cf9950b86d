#include "tests/support/splits.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

int test_window;

SplitRequest plain_request(int seq_len) {
    test_window = 0;
    return (SplitRequest){.seq_len = seq_len, .dp = 1, .doc_token = NO_DOCUMENTS};
}

int head_size(int any, int tensor_cores) {
    if (!IS_BF16) return any;
    return !test_hopper || hopper_has_head_dim(tensor_cores) ? tensor_cores : 64;
}

static int random_divisor(int n) {
    for (;;) {
        int divisor = random_int(1, n);
        if (n % divisor == 0) return divisor;
    }
}

SplitRequest random_request(Heads *h, int ranks, int longest) {
    SplitRequest r = plain_request(random_int(1, random_int(0, 3) ? longest : 2 * ranks));
    if (random_int(0, 2) == 0) r.dp = random_divisor(ranks);
    int degree = ranks / r.dp;
    r.method = (Method)random_int(ATTENTION_RING, ATTENTION_HYBRID);
    r.layout = (LayoutKind)random_int(LAYOUT_ZIGZAG, LAYOUT_STRIPED);
    if (r.layout == LAYOUT_ZIGZAG && random_int(0, 1)) r.chunk = random_int(1, 40);
    if (random_int(0, 1)) r.doc_token = DOC_TOKEN;
    if (random_int(0, 2) == 0) test_window = random_int(1, random_int(1, r.seq_len));
    if (random_int(0, 2) == 0) r.bitwise = (Bitwise){degree * random_int(1, degree > 4 ? 2 : 3), 1};

    int ulysses = 1;
    if (r.method == ATTENTION_ULYSSES) ulysses = degree;
    if (r.method == ATTENTION_HYBRID) ulysses = random_divisor(degree);
    if (r.method == ATTENTION_HYBRID && random_int(0, 1)) r.ulysses_degree = ulysses;
    if (r.bitwise.shards && r.seq_len % 2)
        r.bitwise = (Bitwise){r.bitwise.shards / ulysses, ulysses * (1 + r.seq_len % 3)};
    h->kv_heads = ulysses * random_int(1, ulysses > 2 ? 1 : 3);
    h->heads = h->kv_heads * random_int(1, h->kv_heads > 3 ? 2 : 3);
    int any_size = 2 * random_int(1, 10);
    h->head_dim = head_size(any_size, 32 << random_int(0, test_small ? 0 : 2));
    return r;
}

static void append_flag(char *text, size_t size, const char *flag, int value, int usual) {
    size_t used = strlen(text);
    if (value != usual) snprintf(text + used, size - used, " %s %d", flag, value);
}

const char *request_flags(const SplitRequest *r, Heads h) {
    static const char *methods[] = {"ring", "ulysses", "hybrid"};
    static const char *layouts[] = {"zigzag", "contiguous", "striped"};
    static char text[300];
    snprintf(text, sizeof text,
             "--seq-len %d --heads %d --kv-heads %d --head-dim %d --attention %s --layout %s",
             r->seq_len, h.heads, h.kv_heads, h.head_dim, methods[r->method], layouts[r->layout]);
    append_flag(text, sizeof text, "--dp", r->dp, 1);
    append_flag(text, sizeof text, "--ulysses-degree", r->ulysses_degree, 0);
    append_flag(text, sizeof text, "--chunk", r->chunk, 0);
    append_flag(text, sizeof text, "--bitwise", r->bitwise.shards, 0);
    append_flag(text, sizeof text, "x", r->bitwise.slices, r->bitwise.shards > 0);
    append_flag(text, sizeof text, "--doc-token", r->doc_token, NO_DOCUMENTS);
    append_flag(text, sizeof text, "under a window of", test_window, 0);
    return text;
}

int *random_tokens(int count, int vocab, int doc_length) {
    int *tokens = case_alloc(count, sizeof *tokens);
    for (int i = 0; i < count; i++) {
        tokens[i] = random_int(0, vocab - 2);
        if (tokens[i] >= DOC_TOKEN) tokens[i]++;
        if (doc_length && random_int(1, doc_length) == 1) tokens[i] = DOC_TOKEN;
    }
    return tokens;
}

double *gather_sequences(const Split *split, const double *mine, int width) {
    int degree = split->ring.size * split->ulysses.size, ranks = split->dp.size * degree;
    size_t length = split->layout.seq_len, total = split->dp.size * length;
    size_t rows = split->rows, row_bytes = width * sizeof *mine;

    int64_t *places = case_alloc(rows, sizeof *places); // in the result, or -1 for padding
    for (size_t row = 0; row < rows; row++) {
        size_t position = split_position(split, row);
        places[row] = position < length ? (int64_t)(split->dp.index * length + position) : -1;
    }
    int64_t *all_places = ranks > 1 ? ranks_gather(places, rows * sizeof *places, ALL_HOSTS) : NULL;
    double *all_rows = ranks > 1 ? ranks_gather(mine, rows * row_bytes, ALL_HOSTS) : NULL;

    double *whole = case_alloc(total, row_bytes);
    int *owners = case_alloc(total, sizeof *owners);
    for (size_t row = 0; row < ranks * rows; row++) {
        int64_t place = (all_places ? all_places : places)[row];
        if (place < 0) continue;
        memcpy(whole + place * width, (all_rows ? all_rows : mine) + row * width, row_bytes);
        owners[place]++;
    }
    for (size_t i = 0; i < total; i++)
        check_that(owners[i] == 1, "position %zu has %d owners", i % length, owners[i]);
    free(all_places);
    free(all_rows);
    return whole;
}
