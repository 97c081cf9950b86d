// Transfers over MPI, whose errors end the job by themselves.
#include "backend/comm.h"

#include <mpi.h>
#include <omp.h>

#include "backend/cpu/vectors.h"
#include "backend/host/watchdog.h"
#include "backend/trace.h"

enum { MESSAGE_BYTES = 1 << 30 }; // MPI counts in ints
// MPI allocates scratch as large as a collective. So those run in turn, in small pieces.
enum { PIECE_BYTES = 1 << 20 };

typedef struct {
    enum { BROADCAST, REDUCE, ALL_REDUCE } kind;
    char *data;
    size_t bytes;
    SumType type;
    Among among;
    int root;
} Collective;

static MPI_Comm communicators[3];
static int sizes[3], group_rank;
static MPI_Request *messages, piece; // in flight
static Collective *queue;
static int message_count, queued, finished;
static unsigned pieces; // started so far

void comm_open(int group_size) {
    watchdog_note(WAITING_FOR_RANKS);
    group_rank = world.rank % group_size;
    int colours[] = {0, world.rank / group_size, group_rank};
    for (int i = 0; i < COUNT(colours); i++) {
        MPI_Comm_split(MPI_COMM_WORLD, colours[i], world.rank, &communicators[i]);
        MPI_Comm_size(communicators[i], &sizes[i]);
    }
    watchdog_note(WORKING);
    piece = MPI_REQUEST_NULL;
}

void comm_close(void) {}

void comm_start(const Exchange *exchanges, int count) {
    trace_mark(LANE_TRANSFER, "exchange", bytes_to_others(exchanges, count));
    for (const Exchange *e = exchanges; e < exchanges + count; e++)
        for (size_t at = 0; at < e->bytes; at += MESSAGE_BYTES) {
            int n = MIN(e->bytes - at, MESSAGE_BYTES);
            message_count += 2;
            messages = host_resize(messages, message_count, sizeof(MPI_Request));
            MPI_Request *pair = messages + message_count - 2;
            MPI_Irecv((char *)e->receive + at, n, MPI_BYTE, e->from, 0, MPI_COMM_WORLD, pair);
            MPI_Isend((const char *)e->send + at, n, MPI_BYTE, e->to, 0, MPI_COMM_WORLD, pair + 1);
        }
}

void comm_all_reduce(void *data, size_t count, SumType type, Among ranks) {
    if (sizes[ranks] == 1 || count == 0) return;
    trace_mark(LANE_TRANSFER, "all-reduce", 0);
    APPEND(queue, queued) = (Collective){ALL_REDUCE, data, count * sum_bytes(type), type, ranks, 0};
}

void comm_gather(void *whole, const void *part, size_t part_bytes) {
    trace_mark(LANE_TRANSFER, "gather", 0);
    memcpy((char *)whole + group_rank * part_bytes, part, part_bytes);
    for (int root = 0; root < sizes[AMONG_GROUP]; root++)
        APPEND(queue, queued) = (Collective){
            BROADCAST, (char *)whole + root * part_bytes, part_bytes, SUM_FLOAT, AMONG_GROUP, root};
}

void comm_scatter_sum(void *whole, size_t part_count, SumType type) {
    trace_mark(LANE_TRANSFER, "reduce-scatter", 0);
    size_t bytes = part_count * sum_bytes(type);
    for (int root = 0; root < sizes[AMONG_GROUP]; root++)
        APPEND(queue, queued) =
            (Collective){REDUCE, (char *)whole + root * bytes, bytes, type, AMONG_GROUP, root};
}

// NOLINTBEGIN(clang-analyzer-optin.mpi.MPI-Checker): it takes only MPI_Wait for the end of a
// request
static void start_piece(Collective *c) {
    int bytes = MIN(c->bytes, PIECE_BYTES), count = bytes / sum_bytes(c->type);
    MPI_Datatype type = c->type == SUM_FLOAT ? MPI_FLOAT : MPI_INT64_T;
    MPI_Comm comm = communicators[c->among];
    void *terms = c->root == group_rank ? MPI_IN_PLACE : c->data;
    if (c->kind == BROADCAST) MPI_Ibcast(c->data, bytes, MPI_BYTE, c->root, comm, &piece);
    if (c->kind == REDUCE) MPI_Ireduce(terms, c->data, count, type, MPI_SUM, c->root, comm, &piece);
    if (c->kind == ALL_REDUCE)
        MPI_Iallreduce(MPI_IN_PLACE, c->data, count, type, MPI_SUM, comm, &piece);
    c->data += bytes;
    c->bytes -= bytes;
    pieces++;
    if (c->bytes == 0) finished++;
}

void comm_poll(void) {
    if (omp_get_thread_num() != 0 || (!message_count && !queued)) return;
    int arrived, idle = true;
    MPI_Testall(message_count, messages, &arrived, MPI_STATUSES_IGNORE);
    while (queued && !MPI_Test(&piece, &idle, MPI_STATUS_IGNORE) && idle && finished < queued)
        start_piece(&queue[finished]);
    if (!arrived || !idle) return;
    message_count = 0;
    queued = 0;
    finished = 0;
    trace_mark(LANE_TRANSFER, NULL, 0);
}
// NOLINTEND(clang-analyzer-optin.mpi.MPI-Checker)

void comm_follow_copies(void) {} // they are done at once

void comm_wait(void) {
    if (!message_count && !queued) return;
    const char *interrupted = trace_compute("wait");
    watchdog_note(WAITING_FOR_RANKS);
    while (message_count || queued) {
        unsigned before = pieces;
        comm_poll();
        if (pieces != before) watchdog_note(WAITING_FOR_RANKS); // the transfer has advanced
    }
    watchdog_note(WORKING);
    trace_compute(interrupted);
}
