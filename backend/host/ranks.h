// The processes of a run: who they are, how their hosts agree, and how they end.
// This is MPI on every back end. Tensors travel through comm.h instead.
#pragma once
#include "backend/host/host.h"

typedef struct {
    int rank, size;           // among all ranks
    int host_rank, host_size; // among the ranks on this host
    char host[256];
    bool quiet; // say() prints nothing, as under --json
} World;
extern World world; // rank 0 of 1 until ranks_start

void ranks_start(void);
void ranks_refuse_other_launchers(void);
NORETURN void ranks_exit(int status); // on all ranks together; lost output turns 0 into 1

// Collectives on host memory. Each first lets any rank in refuse() or fail() end the run.
void ranks_agree(void); // a barrier
bool ranks_any(bool mine);
void ranks_broadcast(void *data, int bytes); // from rank 0
void ranks_sum(int64_t *numbers, int count);
typedef enum { ALL_HOSTS, THIS_HOST } Scope;
void *ranks_gather(const void *mine, size_t bytes, Scope scope); // [ranks][bytes], to be freed

// Sends data from that rank to rank 0. On any other rank it does nothing.
void ranks_hand_in(void *data, int bytes, int rank);

// Two ways to end with one "error:" line, however many ranks see the problem. ranks_stop waits for
// the other ranks to reach their next collective above, so no transfer may lie between.
NORETURN void ranks_stop(int status, const char *message);
#define refuse(...) ranks_stop(2, problem(__VA_ARGS__)) // bad flags or input
#define fail(...) ranks_stop(1, problem(__VA_ARGS__))
NORETURN void ranks_crash(const char *message); // waits for nobody; status 1
#define crash(...) ranks_crash(text_of(__VA_ARGS__).text)

void say_line(const char *line); // whole and flushed, from rank 0 only
#define say(...) say_line(text_of(__VA_ARGS__).text)

// SIGUSR1, SIGUSR2 and SIGTERM ask the run to stop, and SIGTERM ends it after half a second. A run
// with something to save calls ranks_be_patient, which lifts that limit and adds SIGHUP and
// SIGPIPE.
int ranks_stop_signal(void); // the last that this rank had, or 0
void ranks_be_patient(void);
