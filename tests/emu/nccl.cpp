// NCCL over MPI. A group, or a collective, is one piece of work on its stream, and ends only when
// the peers have taken all that it sends. Each message carries the call that sent it, and messages
// between two ranks match in order, so the receiver sees any difference in order, count or type.
#define OMPI_SKIP_MPICXX
#include <mpi.h>
#include <nccl.h>
#include <signal.h>
#include <stdio.h>
#include <unistd.h>

#include <atomic>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <thread>
#include <vector>

#include "emu.h"

using namespace emu;

#define NCCL_CALL EMU_CALL(ncclSystemError)

enum Path { SENDING, RECEIVING, COLLECTIVES };

struct ncclComm {
    MPI_Comm mpi; // unused by one rank alone
    int rank, size;
    std::set<std::pair<Path, int>> connected = {}; // with the peer
};

enum Kind { MESSAGE, ALL_GATHER, ALL_REDUCE, REDUCE_SCATTER };

static size_t type_bytes(ncclDataType_t type) {
    switch (type) {
    case ncclChar: return 1;
    case ncclFloat: return 4;
    default: return 8;
    }
}

static const char *type_name(ncclDataType_t type) {
    switch (type) {
    case ncclChar: return "ncclChar";
    case ncclFloat: return "ncclFloat";
    default: return "ncclInt64";
    }
}

struct Call {
    size_t count;
    ncclDataType_t type;
    Kind kind;

    size_t bytes() const { return count * type_bytes(type); }
    std::string text() const {
        const char *kinds[] = {"a message", "an all-gather", "an all-reduce", "a reduce-scatter"};
        return std::string(kinds[kind]) + " of " + std::to_string(count) + " " + type_name(type);
    }
};

struct Message {
    Call call;
    int peer;
    void *buffer;
    std::vector<char> wire = {}; // the call, then the data; empty until sent or received

    const char *data() const { return wire.data() + sizeof call; }
};

struct Transfer {
    ncclComm_t comm = nullptr;
    std::vector<Message> sends, receives;
    std::vector<MPI_Request> requests;
    double started = 0;
};

static Transfer group;
static int group_depth;
static std::optional<cudaStream_t> the_stream;
static std::atomic<const char *> last_error{""};

// ---- Running a transfer ----

static void start(Transfer &t) {
    t.started = now();
    for (Message &send : t.sends) {
        send.wire.resize(sizeof(Call) + send.call.bytes());
        memcpy(send.wire.data(), &send.call, sizeof(Call));
        std::copy_n((char *)send.buffer, send.call.bytes(), send.wire.data() + sizeof(Call));
        if (send.peer != t.comm->rank)
            MPI_Issend(send.wire.data(), (int)send.wire.size(), MPI_BYTE, send.peer, 0, t.comm->mpi,
                       &t.requests.emplace_back());
    }
}

static bool try_receive(Transfer &t, Message &receive) {
    if (receive.peer == t.comm->rank) {
        for (Message &send : t.sends)
            if (send.peer == receive.peer && receive.wire.empty()) receive.wire.swap(send.wire);
    } else {
        int arrived, bytes;
        MPI_Status status;
        MPI_Iprobe(receive.peer, 0, t.comm->mpi, &arrived, &status);
        if (!arrived) return false;
        MPI_Get_count(&status, MPI_BYTE, &bytes);
        receive.wire.resize(bytes);
        MPI_Recv(receive.wire.data(), bytes, MPI_BYTE, receive.peer, 0, t.comm->mpi, &status);
    }
    Call sent;
    memcpy(&sent, receive.wire.data(), sizeof sent);
    if (sent.text() != receive.call.text())
        fault("mismatch: rank %d expects %s, but rank %d is at %s", t.comm->rank,
              receive.call.text().c_str(), receive.peer, sent.text().c_str());
    return true;
}

// As on a ring, each stretch of the buffer is summed from another rank on: all ranks get the same
// bits, but which bits depends on the count.
template <typename T>
static void sum_terms(const std::vector<Message> &terms) {
    size_t count = terms[0].call.count, ranks = terms.size();
    for (size_t i = 0; i < count; i++) {
        size_t first = i * ranks / count;
        T sum = ((const T *)terms[first].data())[i];
        for (size_t r = 1; r < ranks; r++) sum += ((const T *)terms[(first + r) % ranks].data())[i];
        ((T *)terms[0].buffer)[i] = sum;
    }
}

static void deliver(const std::vector<Message> &receives) {
    if (receives.empty() || receives[0].call.kind < ALL_REDUCE)
        for (const Message &m : receives) std::copy_n(m.data(), m.call.bytes(), (char *)m.buffer);
    else if (receives[0].call.type == ncclFloat)
        sum_terms<float>(receives);
    else
        sum_terms<uint64_t>(receives); // wraps as int64 does on a GPU
}

static bool poll(Transfer &t) {
    if (!t.started) start(t);
    int done = 1;
    if (!t.requests.empty())
        MPI_Testall((int)t.requests.size(), t.requests.data(), &done, MPI_STATUSES_IGNORE);
    std::vector<bool> is_late(t.comm->size);
    for (Message &receive : t.receives)
        if (receive.wire.empty() && (is_late[receive.peer] || !try_receive(t, receive))) {
            is_late[receive.peer] = true;
            done = 0;
        }
    static const double patience = (double)setting("EMU_PATIENCE", 120);
    if (done) deliver(t.receives);
    if (!done && now() - t.started > patience)
        fault("deadlock: rank %d has waited %g s for its peers", t.comm->rank, patience);
    return done;
}

// ---- Asking for one ----

// A peer takes EMU_NCCL_MEMORY at first use, half for each direction. A communicator's collectives
// take as much as a peer.
static bool connect(ncclComm_t comm, Path path, int peer = -1) {
    if (peer == comm->rank || !comm->connected.insert({path, peer}).second) return true;
    if (take_for_library(setting("EMU_NCCL_MEMORY", 0) / (path == COLLECTIVES ? 1 : 2)))
        return true;
    last_error = "Cuda failure 2 'out of memory'";
    return false;
}

static void check_group(const Transfer &t) {
    int to_self = 0;
    for (const Message &send : t.sends)
        if (send.peer == t.comm->rank) to_self++;
    for (const Message &receive : t.receives) {
        if (receive.peer == t.comm->rank) to_self--;
        for (const auto *others : {&t.sends, &t.receives})
            for (const Message &other : *others)
                if (&other != &receive &&
                    overlap(other.buffer, other.call.bytes(), receive.buffer, receive.call.bytes()))
                    fault("a receive overlaps another buffer of its group");
    }
    if (to_self) fault("a send to self and its receive must share a group");
}

static void submit(Transfer transfer) {
    bool hangs = injected("hang"), dies = injected("die");
    enqueue_transfer(*the_stream, [=, t = std::make_shared<Transfer>(std::move(transfer))] {
        if (dies) raise(SIGKILL);
        return !hangs && poll(*t);
    });
}

static Message message(Call call, const void *buffer, int peer, ncclComm_t comm,
                       cudaStream_t stream) {
    if (the_stream.value_or(stream) != stream) fault("NCCL calls on two streams can deadlock");
    the_stream = stream;
    if (peer < 0 || peer >= comm->size) fault("NCCL has no rank %d among %d", peer, comm->size);
    if (call.bytes() > INT32_MAX - sizeof call) fault("messages of 2 GiB are not emulated");
    check_device_range(buffer, call.bytes(), Call{1, call.type, MESSAGE}.bytes(),
                       "a buffer of NCCL");
    return {call, peer, (void *)buffer};
}

static Transfer &open_group(ncclComm_t comm) {
    if (!group_depth) fault("a send or receive outside a group can deadlock");
    if (group.comm && group.comm != comm) fault("a group on two communicators is not emulated");
    group.comm = comm;
    return group;
}

ncclResult_t ncclGroupStart() {
    NCCL_CALL;
    group_depth++;
    return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
    NCCL_CALL;
    if (!group_depth) fault("ncclGroupEnd without ncclGroupStart");
    if (--group_depth || !group.comm) return ncclSuccess;
    check_group(group);
    submit(std::move(group));
    group = Transfer();
    return ncclSuccess;
}

ncclResult_t ncclSend(const void *data, size_t count, ncclDataType_t type, int to, ncclComm_t comm,
                      cudaStream_t stream) {
    NCCL_CALL;
    if (!connect(comm, SENDING, to)) return ncclUnhandledCudaError;
    open_group(comm).sends.push_back(message({count, type, MESSAGE}, data, to, comm, stream));
    return ncclSuccess;
}

ncclResult_t ncclRecv(void *data, size_t count, ncclDataType_t type, int from, ncclComm_t comm,
                      cudaStream_t stream) {
    NCCL_CALL;
    if (!connect(comm, RECEIVING, from)) return ncclUnhandledCudaError;
    open_group(comm).receives.push_back(message({count, type, MESSAGE}, data, from, comm, stream));
    return ncclSuccess;
}

// Each rank sends to every rank, and so receives from every rank.
static ncclResult_t collective(Call call, const void *from, void *to, ncclComm_t comm,
                               cudaStream_t stream) {
    if (group_depth || (call.kind != ALL_GATHER && call.type == ncclChar))
        fault("this kind of collective is not emulated");
    if (!connect(comm, COLLECTIVES)) return ncclUnhandledCudaError;
    size_t from_step = call.kind == REDUCE_SCATTER ? call.bytes() : 0,
           to_step = call.kind == ALL_GATHER ? call.bytes() : 0;
    bool in_place =
        (const char *)from + comm->rank * from_step == (char *)to + comm->rank * to_step;
    if (!in_place && overlap(from, max(call.bytes(), comm->size * from_step), to,
                             max(call.bytes(), comm->size * to_step)))
        fault("a collective's buffers overlap, but not as one in place");
    Transfer t;
    t.comm = comm;
    for (int peer = 0; peer < comm->size; peer++) {
        t.sends.push_back(message(call, (const char *)from + peer * from_step, peer, comm, stream));
        t.receives.push_back(message(call, (char *)to + peer * to_step, peer, comm, stream));
    }
    submit(std::move(t));
    return ncclSuccess;
}

ncclResult_t ncclAllReduce(const void *terms, void *sums, size_t count, ncclDataType_t type,
                           ncclRedOp_t, ncclComm_t comm, cudaStream_t stream) {
    NCCL_CALL;
    return collective({count, type, ALL_REDUCE}, terms, sums, comm, stream);
}

ncclResult_t ncclAllGather(const void *part, void *whole, size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t stream) {
    NCCL_CALL;
    return collective({count, type, ALL_GATHER}, part, whole, comm, stream);
}

ncclResult_t ncclReduceScatter(const void *whole, void *part, size_t count, ncclDataType_t type,
                               ncclRedOp_t, ncclComm_t comm, cudaStream_t stream) {
    NCCL_CALL;
    return collective({count, type, REDUCE_SCATTER}, whole, part, comm, stream);
}

// ---- Communicators ----

// From the first communicator until MPI_Finalize, which deletes MPI_COMM_SELF's attributes first.
static void start_idle_thread() {
    static std::atomic<bool> ending;
    static std::thread *thread;
    if (thread) return;
    thread = new std::thread([] {
        for (; !ending; usleep(10000)) advance_if_idle();
    });
    auto stop = [](MPI_Comm, int, void *, void *) {
        ending = true;
        thread->join();
        return MPI_SUCCESS;
    };
    int key;
    MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, stop, &key, nullptr);
    MPI_Comm_set_attr(MPI_COMM_SELF, key, nullptr);
}

// Read once, so NCCL_HOSTID must be set before NCCL starts.
static const std::string &host_id() {
    const char *given = getenv("NCCL_HOSTID");
    static const std::string id = given ? given : "this host";
    return id;
}

static bool devices_are_distinct(MPI_Comm mpi, int size, const ncclUniqueId &id) {
    struct Member {
        ncclUniqueId id;
        char device[384];
    } mine = {id, ""};
    snprintf(mine.device, sizeof mine.device, "%d of %s", current_device, host_id().c_str());
    std::vector<Member> all(size);
    MPI_Allgather(&mine, sizeof mine, MPI_BYTE, all.data(), sizeof mine, MPI_BYTE, mpi);
    for (int a = 0; a < size; a++) {
        if (memcmp(&all[a].id, &id, sizeof id) != 0) fault("the ranks' ncclUniqueIds differ");
        for (int b = 0; b < a; b++)
            if (!strcmp(all[a].device, all[b].device)) return false;
    }
    return true;
}

ncclResult_t ncclGetUniqueId(ncclUniqueId *id) {
    NCCL_CALL;
    *id = {};
    snprintf(id->internal, sizeof id->internal, "%d on %.100s", getpid(), host_id().c_str());
    return ncclSuccess;
}

ncclResult_t ncclCommInitRank(ncclComm_t *comm, int size, ncclUniqueId id, int rank) {
    NCCL_CALL;
    MPI_Comm mpi = MPI_COMM_NULL;
    if (size > 1) {
        int mpi_rank, mpi_size;
        MPI_Comm_dup(MPI_COMM_WORLD, &mpi);
        MPI_Comm_rank(mpi, &mpi_rank);
        MPI_Comm_size(mpi, &mpi_size);
        if (rank != mpi_rank || size != mpi_size) fault("a communicator must have MPI's ranks");
        if (!devices_are_distinct(mpi, size, id)) {
            last_error = "Duplicate GPU detected";
            return ncclInvalidUsage;
        }
        start_idle_thread();
    }
    *comm = new ncclComm{mpi, rank, size};
    return ncclSuccess;
}

ncclResult_t ncclCommSplit(ncclComm_t comm, int colour, int key, ncclComm_t *part, void *) {
    NCCL_CALL;
    *part = new ncclComm;
    MPI_Comm_split(comm->mpi, colour, key, &(*part)->mpi);
    MPI_Comm_rank((*part)->mpi, &(*part)->rank);
    MPI_Comm_size((*part)->mpi, &(*part)->size);
    return ncclSuccess;
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
    NCCL_CALL;
    if (the_stream) finish_stream(*the_stream);
    if (comm->size > 1) MPI_Comm_free(&comm->mpi);
    delete comm;
    return ncclSuccess;
}

// Does not hold the device: a watchdog calls it while the main thread waits.
ncclResult_t ncclCommGetAsyncError(ncclComm_t, ncclResult_t *error) {
    static std::atomic<bool> failed;
    if (injected(__func__)) failed = true;
    *error = failed ? ncclSystemError : ncclSuccess;
    return ncclSuccess;
}

ncclResult_t ncclGetVersion(int *version) {
    *version = (int)setting("EMU_NCCL_VERSION", 22800);
    return ncclSuccess;
}

const char *ncclGetLastError(ncclComm_t) { return last_error; }

const char *ncclGetErrorString(ncclResult_t result) {
    switch (result) {
    case ncclSuccess: return "no error";
    case ncclInvalidUsage: return "invalid usage";
    case ncclUnhandledCudaError: return "unhandled cuda error";
    default: return "unhandled system error";
    }
}
