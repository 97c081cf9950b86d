// Transfers over MPI, whose errors end the job by themselves.
#include "runtime/comm.h"

#include <mpi.h>
#include <omp.h>

#include "runtime/cpu.h"
#include "runtime/trace.h"

enum { PIECE_BYTES = 1 << 30 }; // MPI counts in ints

static MPI_Request *requests; // the transfers in flight
static int pending;

void comm_open(double timeout_seconds) { (void)timeout_seconds; }
void comm_close(void) {}

static MPI_Request *next_request(void) {
    requests = host_resize(requests, pending + 1, sizeof(MPI_Request));
    return &requests[pending++];
}

void comm_start(const Exchange *exchanges, int count) {
    trace_transfer("exchange", bytes_to_others(exchanges, count));
    for (const Exchange *e = exchanges; e < exchanges + count; e++)
        for (size_t at = 0; at < e->bytes; at += PIECE_BYTES) {
            int n = MIN(e->bytes - at, PIECE_BYTES);
            MPI_Irecv((char *)e->receive + at, n, MPI_BYTE, e->from, 0, MPI_COMM_WORLD,
                      next_request());
            MPI_Isend((const char *)e->send + at, n, MPI_BYTE, e->to, 0, MPI_COMM_WORLD,
                      next_request());
        }
}

void comm_poll(void) {
    if (omp_get_thread_num() != 0 || !pending) return;
    int done;
    MPI_Testall(pending, requests, &done, MPI_STATUSES_IGNORE);
    if (!done) return;
    pending = 0;
    trace_transfer(NULL, 0);
}

void comm_wait(void) {
    if (!pending) return;
    const char *interrupted = trace_compute("wait");
    while (pending) comm_poll();
    trace_compute(interrupted);
}

void comm_all_reduce(void *data, size_t count, SumType type) {
    if (world.size == 1) return;
    const char *interrupted = trace_compute("wait");
    trace_transfer("all-reduce", 0);
    // MPI allocates scratch as large as the message, so small pieces keep to the reserved memory.
    enum { PIECE = 1 << 18 };
    size_t size = type == SUM_FLOAT ? sizeof(float) : sizeof(int64_t);
    for (size_t at = 0; at < count; at += PIECE)
        MPI_Allreduce(MPI_IN_PLACE, (char *)data + at * size, MIN(count - at, PIECE),
                      type == SUM_FLOAT ? MPI_FLOAT : MPI_INT64_T, MPI_SUM, MPI_COMM_WORLD);
    trace_transfer(NULL, 0);
    trace_compute(interrupted);
}
