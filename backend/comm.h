// Transfers of device memory between ranks: cpu/comm.c (MPI) or cuda/comm.cu (NCCL).
// A transfer starts after the compute asked for so far and runs beside what is asked for next.
// Its buffers are off limits until comm_wait.
#pragma once
#include "backend/host/ranks.h"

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

// With --fsdp, neighbouring ranks form groups. A rank's replicas hold the same part of the weights
// as it does, in the other groups. Without --fsdp, all ranks are replicas.
typedef enum { AMONG_ALL, AMONG_GROUP, AMONG_REPLICAS } Among;

void comm_open(int group_size); // collective, after device_open
void comm_close(void);

// Starts all the exchanges at once. Messages between two ranks match in order.
void comm_start(const Exchange *exchanges, int count);
// Starts to sum in place. All those ranks get the same bits.
void comm_all_reduce(void *data, size_t count, SumType type, Among ranks);
// Start an all-gather and an in-place reduce-scatter within this rank's --fsdp group. `whole` has
// one part for each rank of the group.
void comm_gather(void *whole, const void *part, size_t part_bytes);
void comm_scatter_sum(void *whole, size_t part_count, SumType type);

// Later transfers, and comm_wait, also wait for the copies to and from the host started so far.
void comm_follow_copies(void);

// Compute asked for after this sees every transfer started before it. On CUDA the host goes on.
void comm_wait(void);
