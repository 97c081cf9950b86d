// Times this back end's attention, or its arithmetic ceiling, for scripts/bench. Prints JSON.
//
//     bench_kernels THREADS REPEATS ceiling
//     bench_kernels THREADS REPEATS attention TOKENS HEADS KV_HEADS HEAD_DIM SHARDS
#include <stdio.h>
#include <stdlib.h>

#include "attention/attention.h"
#include "runtime/cpu.h"
#include "runtime/ranks.h"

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

static int by_size(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

// seconds[0] is a warm-up.
static double median(double *seconds, int repeats) {
    qsort(seconds + 1, repeats, sizeof *seconds, by_size);
    return (seconds[1 + (repeats - 1) / 2] + seconds[1 + repeats / 2]) / 2;
}

// With several shards, this one rank computes the blocks of every rank of a zigzag ring.
static void time_attention(int repeats, int tokens, Heads h, int shards) {
    SplitRequest request = {
        .seq_len = tokens, .dp = 1, .bitwise = shards, .doc_token = NO_DOCUMENTS};
    Split split = split_make(&request, h.kv_heads, 1, 0);
    Attention a;
    attention_plan(&a, &split, h, &memory);
    int *one_document = host_alloc(tokens, sizeof *one_document);
    attention_set_mask(&a, one_document);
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
    double forward[repeats + 1], both[repeats + 1];
    for (int i = 0; i <= repeats; i++) {
        Stamp start = device_stamp(LANE_COMPUTE);
        attention_forward(&a, out, lse, q, kv);
        Stamp middle = device_stamp(LANE_COMPUTE);
        attention_backward(&a, dq, dkv, dout, out, lse, q, kv);
        both[i] = device_seconds_between(start, device_stamp(LANE_COMPUTE));
        forward[i] = device_seconds_between(start, middle);
    }
    say("{\"forward\": %g, \"both\": %g}", median(forward, repeats), median(both, repeats));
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

static void time_ceiling(int repeats, bool is_gpu) {
    int n = is_gpu ? 8192 : 1024;
    size_t size = (size_t)n * n;
    real *a = random_reals(size), *b = random_reals(size), *c = random_reals(size);
    double gemm[repeats + 1], fma[repeats + 1];
    for (int i = 0; i <= repeats; i++) {
        Stamp start = device_stamp(LANE_COMPUTE);
        matmul_forward(c, a, b, n, n, n);
        gemm[i] = device_seconds_between(start, device_stamp(LANE_COMPUTE)) / (2.0 * size * n);
        double now = seconds_now(), flop = multiply_add();
        fma[i] = (seconds_now() - now) / flop;
    }
    say("{\"gemm\": %g, \"fma\": %g}", 1 / median(gemm, repeats), 1 / median(fma, repeats));
}

int main(int argc, char **argv) {
    ranks_start();
    int n[9] = {0};
    for (int i = 1; i < MIN(argc, COUNT(n)); i++) n[i] = (int)strtol(argv[i], NULL, 10);
    bool ceiling = argc == 4 && !strcmp(argv[3], "ceiling");
    if (n[2] < 1 || !(ceiling || (argc == 9 && n[4] > 0 && n[5] > 0 && n[6] > 0 && n[7] > 0)))
        refuse("scripts/bench runs this program; the top of its source has the arguments");
    device_open(n[1]);
    if (ceiling)
        time_ceiling(n[2], !strcmp(backend.name, "cuda"));
    else
        time_attention(n[2], n[4], (Heads){n[5], n[6], n[7]}, n[8]);
    memory_release(&memory);
    ranks_exit(0);
}
