// Runs attention forward and backward on one rank, so that EMU_BLOCKS can count its blocks.
//
//     emu_launches TOKENS DOCUMENT_LENGTH SLIDING_WINDOW portable|hopper     0 means none
#include <stdlib.h>
#include <string.h>

#include "attention/attention.h"

int main(int argc, char **argv) {
    ranks_start();
    if (argc != 5) refuse("the top of tests/emu/launches.c has the arguments");
    int length = strtol(argv[1], NULL, 10), document = strtol(argv[2], NULL, 10);
    SplitRequest request = {.seq_len = length, .dp = 1, .doc_token = 1};
    device_open(1);
    flash_use_hopper(!strcmp(argv[4], "hopper"));

    Split split = split_make(&request, 1, 1, 0);
    Memory memory = {.allocate = true};
    Attention a;
    attention_reserve(&a, &split, (Heads){1, 1, 64}, true, &memory);
    int *tokens = host_alloc(length, sizeof *tokens);
    for (int i = 0; document && i < length; i += document) tokens[i] = request.doc_token;
    Mask mask = mask_reserve(&split, strtol(argv[3], NULL, 10), &memory);
    mask_set(&mask, tokens);
    free(tokens);

    real *q, *kv, *out;
    float *lse;
    TAKE(&memory, q, split.rows, 64);
    TAKE(&memory, kv, split.rows, 2 * 64);
    TAKE(&memory, out, split.rows, 64);
    TAKE(&memory, lse, split.rows, 1);
    attention_forward(&a, &mask, out, lse, q, kv);
    attention_backward(&a, &mask, q, kv, out, out, lse, q, kv);
    ranks_exit(0);
}
