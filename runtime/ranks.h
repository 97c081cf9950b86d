// The processes of a run: who they are, how their hosts agree, and how they end.
// This is MPI on every back end. Tensors travel through comm.h instead.
#pragma once
#include "runtime/common.h"

typedef struct {
    int rank, size;           // among all ranks
    int host_rank, host_size; // among the ranks on this host
    char host[256];
} World;
extern World world; // rank 0 of 1 until ranks_start

void ranks_start(void);
__attribute__((noreturn)) void ranks_exit(int status); // on all ranks together

// Collectives on host memory. Each first lets any rank in refuse() or fail() end the run.
void ranks_agree(void); // a barrier
bool ranks_any(bool mine);
void ranks_broadcast(void *data, size_t bytes); // from rank 0
// Returns [world.size][bytes] on every rank, for the caller to free.
void *ranks_gather(const void *mine, size_t bytes);

// Three ways to end with one "error:" line, however many ranks see the problem.
// refuse (bad input, status 2) and fail (status 1) wait for the other ranks to reach their next
// collective above, so no transfer may lie between. crash (status 1) waits for nobody.
__attribute__((noreturn)) PRINTF_LIKE(1) void refuse(const char *format, ...);
__attribute__((noreturn)) PRINTF_LIKE(1) void fail(const char *format, ...);
__attribute__((noreturn)) PRINTF_LIKE(1) void crash(const char *format, ...);

PRINTF_LIKE(1) void say(const char *format, ...); // one whole, flushed line, from rank 0 only

unsigned ranks_any_wait(void);         // numbers the ranks_any that this rank is in, or is 0
bool ranks_stop_requested(void);       // has this rank had a SIGUSR1?
void ranks_watch(void (*check)(void)); // calls check from another thread, every 50 ms

void *host_alloc(size_t count, size_t size); // zeroed memory, or a crash
double seconds_now(void);
