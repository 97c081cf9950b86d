// Transfers over NCCL, all on one stream of their own. The host never waits here:
// events order the two streams.
#include <nccl.h>

#include "backend/cuda/gpu.cuh"

static ncclComm_t communicator, among[3]; // of all ranks; and by Among, or NULL for a rank alone
static int group_rank;

// ---- Errors ----

NORETURN static void report_nccl(ncclResult_t result, const char *call) {
    const char *detail = ncclGetLastError(NULL);
    crash("NCCL: %s%s, in %.*s; %sNCCL_DEBUG=WARN shows more", ncclGetErrorString(result),
          text_if(*detail, " (%.*s)", (int)strcspn(detail, "\n"), detail), (int)strcspn(call, "("),
          call, text_if(strstr(detail, "/dev/shm"), "in Docker, give --shm-size=1g; "));
}

static void check_nccl(ncclResult_t result, const char *call) {
    if (result == ncclSuccess) return;
    check_for_trap();
    report_nccl(result, call);
}
#define NCCL(call) WAITING_ON_GPU(check_nccl(call, #call))

// The watchdog's thread calls this. A transfer that fails reports it nowhere else.
static int check_transfers() {
    for (ncclComm_t part : among) {
        if (!part) continue;
        ncclResult_t state, result = ncclCommGetAsyncError(part, &state);
        if (result != ncclSuccess) report_nccl(result, "ncclCommGetAsyncError");
        if (state != ncclSuccess && state != ncclInProgress) report_nccl(state, "a transfer");
    }
    return last_heartbeat();
}

static Text version_text(int code) {
    return text_of("%d.%d.%d", code / 10000, code / 100 % 100, code % 100);
}

// An NCCL that does not know the card fails at its first transfer, with no word of the cause.
static void check_version() {
    int version, needed = 21800; // the first with ncclCommSplit
    if (gpu_capability >= 100) needed = 22501;
    if (gpu_capability >= 120) needed = 22602;
    NCCL(ncclGetVersion(&version));
    if (version < needed)
        fail("NCCL %s is too old for a GPU of compute capability %d.%d, which needs %s; install a "
             "newer one, and build again with `make NCCL_HOME=ITS_FOLDER`",
             version_text(version).text, gpu_capability / 10, gpu_capability % 10,
             version_text(needed).text);
}

// ---- Transfers ----

void comm_open(int group_size) {
    if (world.size == 1) return;
    setenv("NCCL_NVLS_ENABLE", "0", 0);     // sums made in the switch can differ from run to run
    setenv("NCCL_RUNTIME_CONNECT", "0", 0); // collectives take their memory now, and not in step 1
    check_version();
    ncclUniqueId id = {};
    if (world.rank == 0) NCCL(ncclGetUniqueId(&id));
    ranks_broadcast(&id, sizeof id);
    transfer_in_flight = true; // these calls wait for other ranks
    NCCL(ncclCommInitRank(&communicator, world.size, id, world.rank));
    among[AMONG_ALL] = communicator;
    among[group_size == 1 ? AMONG_REPLICAS : AMONG_GROUP] = communicator;
    group_rank = world.rank % group_size;
    if (group_size > 1 && group_size < world.size) {
        NCCL(ncclCommSplit(communicator, world.rank / group_size, world.rank, &among[AMONG_GROUP],
                           NULL));
        NCCL(ncclCommSplit(communicator, group_rank, world.rank, &among[AMONG_REPLICAS], NULL));
    }
    transfer_in_flight = false;
    watchdog_listen(check_transfers);
}

void comm_close() {
    CUDA(cudaDeviceSynchronize());
    watchdog_listen(NULL);
    transfer_in_flight = true; // these calls wait for other ranks
    for (ncclComm_t part : among)
        if (part && part != communicator) NCCL(ncclCommDestroy(part));
    if (communicator) NCCL(ncclCommDestroy(communicator));
}

// What is sent must have been computed, and what is overwritten must have been read.
static void begin_transfer(const char *name, size_t bytes_sent) {
    follow(transfer_stream, compute_stream);
    trace_mark(LANE_TRANSFER, name, bytes_sent);
    transfer_in_flight = true;
}

// A send blocks until its receive is posted, so sends and receives must start as one group.
void comm_start(const Exchange *exchanges, int count) {
    begin_transfer("exchange", bytes_to_others(exchanges, count));
    NCCL(ncclGroupStart());
    for (const Exchange *e = exchanges; e < exchanges + count; e++) {
        NCCL(ncclSend(e->send, e->bytes, ncclChar, e->to, communicator, transfer_stream));
        NCCL(ncclRecv(e->receive, e->bytes, ncclChar, e->from, communicator, transfer_stream));
    }
    NCCL(ncclGroupEnd());
    trace_mark(LANE_TRANSFER, NULL, 0);
}

void comm_follow_copies() {
    follow(transfer_stream, copy_stream);
    transfer_in_flight = true;
}

void comm_wait() {
    if (!transfer_in_flight) return;
    const char *interrupted = trace_compute("wait");
    heartbeat(true);
    follow(compute_stream, transfer_stream);
    heartbeat();
    transfer_in_flight = false;
    trace_compute(interrupted);
}

static ncclDataType_t nccl_type(SumType type) { return type == SUM_FLOAT ? ncclFloat : ncclInt64; }

void comm_all_reduce(void *data, size_t count, SumType type, Among ranks) {
    if (!among[ranks] || count == 0) return;
    begin_transfer("all-reduce", 0);
    NCCL(ncclAllReduce(data, data, count, nccl_type(type), ncclSum, among[ranks], transfer_stream));
    trace_mark(LANE_TRANSFER, NULL, 0);
}

void comm_gather(void *whole, const void *part, size_t part_bytes) {
    begin_transfer("gather", 0);
    NCCL(ncclAllGather(part, whole, part_bytes, ncclChar, among[AMONG_GROUP], transfer_stream));
    trace_mark(LANE_TRANSFER, NULL, 0);
}

void comm_scatter_sum(void *whole, size_t part_count, SumType type) {
    begin_transfer("reduce-scatter", 0);
    void *mine = (char *)whole + group_rank * part_count * sum_bytes(type);
    NCCL(ncclReduceScatter(whole, mine, part_count, nccl_type(type), ncclSum, among[AMONG_GROUP],
                           transfer_stream));
    trace_mark(LANE_TRANSFER, NULL, 0);
}
