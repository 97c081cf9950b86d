// Transfers of device memory between ranks: comm_cpu.c (MPI) or comm_cuda.cu (NCCL).
// A transfer starts after the compute asked for so far and runs beside what is asked for next.
// Its buffers are off limits until comm_wait.
#pragma once
#include "runtime/ranks.h"

typedef struct {
    const void *send;
    int to;
    void *receive;
    int from;
    size_t bytes; // each way
} Exchange;

static inline size_t bytes_to_others(const Exchange *exchanges, int count) {
    size_t bytes = 0;
    for (int i = 0; i < count; i++) bytes += exchanges[i].to == world.rank ? 0 : exchanges[i].bytes;
    return bytes;
}

typedef enum { SUM_FLOAT, SUM_INT64 } SumType;

void comm_open(double timeout_seconds); // collective, after device_open; 0 means no timeout
void comm_close(void);

// Starts all the exchanges at once. Messages between two ranks match in order.
void comm_start(const Exchange *exchanges, int count);
// Compute asked for after this sees every transfer started before it. On CUDA the host goes on.
void comm_wait(void);
// Sums in place over all ranks, which all get the same bits. Needs no comm_wait.
void comm_all_reduce(void *data, size_t count, SumType type);
