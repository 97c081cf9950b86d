// Times this back end's attention, or its arithmetic ceiling, for scripts/bench, on one thread.
// For each line on its input it does the work once, and prints a line of JSON.
//
//     bench_kernels ceiling
//     bench_kernels attention TOKENS HEADS KV_HEADS HEAD_DIM SHARDS [portable|hopper]
#include <stdio.h>
#include <stdlib.h>

#include "attention/attention.h"
#include "backend/cpu/vectors.h"
#include "backend/host/ranks.h"

static Memory memory = {.allocate = true};

// Zeros would run faster than real data does.
static real *random_reals(size_t count) {
    float *host = host_alloc(count, sizeof *host), *wide = device_alloc(count * sizeof *wide);
    for (size_t i = 0; i < count; i++) host[i] = (int16_t)random_bits(memory.count, i) / 2e4f;
    real *x = memory_take(&memory, count * sizeof *x);
    device_upload(wide, host, count * sizeof *host);
    device_narrow(x, wide, count);
    device_download(host, wide, sizeof *host);
    device_free(wide);
    free(host);
    return x;
}

static bool asked(void) {
    char line[16];
    return fgets(line, sizeof line, stdin);
}

// With several shards, this one rank computes the blocks of every rank of a zigzag ring.
static void time_attention(int tokens, Heads h, int shards) {
    SplitRequest request = {
        .seq_len = tokens, .dp = 1, .bitwise = {shards, 1}, .doc_token = NO_DOCUMENTS};
    Split split = split_make(&request, h.kv_heads, 1, 0);
    Attention a;
    attention_reserve(&a, &split, h, true, &memory);
    int *one_document = host_alloc(tokens, sizeof *one_document);
    Mask mask = mask_reserve(&split, 0, &memory);
    mask_set(&mask, one_document);
    free(one_document);

    size_t q_size = (size_t)split.rows * h.heads * h.head_dim;
    size_t kv_size = (size_t)split.rows * h.kv_heads * 2 * h.head_dim;
    real *q = random_reals(q_size), *kv = random_reals(kv_size), *dout = random_reals(q_size);
    real *out, *dq, *dkv;
    float *lse;
    TAKE(&memory, out, q_size, 1);
    TAKE(&memory, dq, q_size, 1);
    TAKE(&memory, dkv, kv_size, 1);
    TAKE(&memory, lse, split.rows, h.heads);
    while (asked()) {
        Stamp start = device_stamp(LANE_COMPUTE);
        attention_forward(&a, &mask, out, lse, q, kv);
        Stamp middle = device_stamp(LANE_COMPUTE);
        attention_backward(&a, &mask, dq, dkv, dout, out, lse, q, kv);
        double both = device_seconds_between(start, device_stamp(LANE_COMPUTE));
        say("{\"forward\": %g, \"both\": %g}", device_seconds_between(start, middle), both);
    }
}

// One core's multiply-adds, with nothing to wait for. Returns how many FLOP that was.
static double multiply_add(void) {
    enum { CHAINS = 12, ROUNDS = 20000000 };
    static volatile float opaque = 0.5f;
    Vec sums[CHAINS], factor = splat(opaque), term = splat(opaque);
    for (int i = 0; i < CHAINS; i++) sums[i] = splat(opaque);
    for (int round = 0; round < ROUNDS; round++)
#pragma GCC unroll 12
        for (int i = 0; i < CHAINS; i++) sums[i] = sums[i] * factor + term;
    for (int i = 0; i < CHAINS; i++) opaque = vec_sum(sums[i]) / (2 * LANES);
    return 2.0 * ROUNDS * CHAINS * LANES;
}

static void time_ceiling(bool is_gpu) {
    int n = is_gpu ? 8192 : 1024;
    size_t size = (size_t)n * n;
    real *a = random_reals(size), *b = random_reals(size), *c = random_reals(size);
    while (asked()) {
        Stamp start = device_stamp(LANE_COMPUTE);
        device_gemm(matrix(c, n, n), 0, matrix(a, n, n), transposed(matrix(b, n, n)));
        double gemm = 2.0 * size * n / device_seconds_between(start, device_stamp(LANE_COMPUTE));
        double now = seconds_now(), flop = multiply_add();
        say("{\"gemm\": %g, \"fma\": %g}", gemm, flop / (seconds_now() - now));
    }
}

int main(int argc, char **argv) {
    ranks_start();
    int n[5] = {0}, given = 0;
    for (int i = 0; i < MIN(argc - 2, COUNT(n)); i++) {
        n[i] = (int)strtol(argv[i + 2], NULL, 10);
        if (n[i] > 0) given++;
    }
    bool ceiling = argc == 2 && !strcmp(argv[1], "ceiling");
    if (!ceiling && given < COUNT(n))
        refuse("scripts/bench runs this program; the top of its source has the arguments");
    Device device = device_open(1);
    if (!strcmp(argv[argc - 1], "hopper")) kernels_choose(KERNELS_HOPPER, &device, n[3]);
    if (ceiling)
        time_ceiling(!strcmp(backend.name, "cuda"));
    else
        time_attention(n[0], (Heads){n[1], n[2], n[3]}, n[4]);
    memory_release(&memory);
    ranks_exit(0);
}
