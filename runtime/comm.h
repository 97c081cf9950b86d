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
static inline size_t sum_bytes(SumType type) { return type == SUM_FLOAT ? 4 : 8; }

// Neighbouring ranks form groups. A rank's twins are those in its place in every group.
typedef enum { AMONG_ALL, AMONG_GROUP, AMONG_TWINS } Among;

// Collective, after device_open. 0 seconds means no timeout.
void comm_open(double timeout_seconds, int group_size);
void comm_close(void);

// Starts all the exchanges at once. Messages between two ranks match in order.
void comm_start(const Exchange *exchanges, int count);
// Starts to sum in place. All those ranks get the same bits.
void comm_all_reduce(void *data, size_t count, SumType type, Among ranks);
// In a group of several, whole is [ranks] parts. The first starts to fill it with each rank's part.
// The second starts to sum it over the group, and leaves each rank the sum of its own part, in
// place.
void comm_gather(void *whole, const void *part, size_t part_bytes);
void comm_scatter_sum(void *whole, size_t part_count, SumType type);

// Compute asked for after this sees every transfer started before it. On CUDA the host goes on.
void comm_wait(void);
