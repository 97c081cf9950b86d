// Streams and events. Nothing runs until the host waits, and then only until it may go on.
// One stream at a time is the favourite, and runs as far ahead of the others as its waits allow.
#include <sched.h>
#include <stdio.h>
#include <unistd.h>

#include <atomic>
#include <deque>
#include <memory>
#include <vector>

#include "emu.h"

// A vector clock: how much work of each stream, by index, comes before some point.
using Clock = std::vector<uint64_t>;

struct Work {
    Clock after;
    std::function<bool()> poll;
    bool is_transfer, overlapped;
};

struct CUstream_st {
    size_t index = 0;
    std::deque<Work> queue;
    uint64_t done = 0;
    Clock end; // what the next work must come after
};

struct CUevent_st {
    bool timed;
    Clock point;                     // of the latest record
    std::shared_ptr<double> seconds; // when that record ran
};

static std::deque<CUstream_st> streams(1); // the first is the default stream
static std::recursive_mutex device_mutex;
static std::atomic<uint64_t> host_calls;
static int transfers_queued;

// A wait counts if any work was queued since the last.
static struct HostWaits {
    bool report = emu::setting("EMU_WAITS", 0), due = false;
    int count = 0, overlapped = 0;
    ~HostWaits() {
        if (!report) return;
        printf("emu: the host waited %d times, and %d transfers could run beside attention\n",
               count, overlapped);
    }
} host_waits;

static CUstream_st &named(cudaStream_t stream) { return stream ? *stream : streams[0]; }

static void join(Clock &clock, const Clock &other) {
    clock.resize(streams.size());
    for (size_t s = 0; s < other.size(); s++) clock[s] = max(clock[s], other[s]);
}

static bool lags(const CUstream_st &stream, const Clock &clock) {
    return stream.index < clock.size() && stream.done < clock[stream.index];
}

static bool reached(const Clock &clock) {
    for (const CUstream_st &stream : streams)
        if (lags(stream, clock)) return false;
    return true;
}

static bool is_ready(const CUstream_st &s) { return !s.queue.empty() && reached(s.queue[0].after); }

static void push(CUstream_st &stream, std::function<bool()> poll, bool is_transfer) {
    stream.queue.push_back({stream.end, std::move(poll), is_transfer, false});
    stream.end.resize(streams.size());
    stream.end[stream.index]++;
    if (is_transfer) transfers_queued++;
    host_waits.due = true;
}

static bool step(CUstream_st &stream) {
    if (!stream.queue[0].poll()) return false;
    if (stream.queue[0].is_transfer) transfers_queued--;
    stream.queue.pop_front();
    stream.done++;
    return true;
}

// Other streams stand still meanwhile, so that a seed gives one schedule, but not for ever: a
// program may watch for a stuck transfer from another stream.
static void finish_next_work(CUstream_st &stream) {
    for (double began = emu::now(); !step(stream);) {
        double waited = emu::now() - began;
        waited < 1e-3 ? sched_yield() : usleep(100);
        for (CUstream_st &other : streams)
            if (waited > 0.5 && &other != &stream && is_ready(other)) step(other);
    }
}

// A transfer that the host does not wait for is left alone, since its peers may not have asked for
// it yet. Waiting on any other holds nobody up, because all transfers are on one stream.
static void run_until(const Clock &goal) {
    if (host_waits.due) host_waits.count++;
    host_waits.due = false;
    if (reached(goal)) return;
    emu::OpenMemory open;
    const uint64_t reigns[] = {2, 16, UINT64_MAX, UINT64_MAX};
    uint64_t mean_reign = reigns[emu::draw(4)]; // of a favourite, in pieces of work
    std::vector<uint64_t> favour(streams.size());
    for (bool first = true; !reached(goal); first = false) {
        if (first || emu::draw(mean_reign) == 0)
            for (uint64_t &f : favour) f = emu::draw(UINT64_MAX);
        CUstream_st *next = nullptr;
        for (CUstream_st &s : streams)
            if (is_ready(s) && (!s.queue[0].is_transfer || lags(s, goal)) &&
                (!next || favour[s.index] > favour[next->index]))
                next = &s;
        if (!next) emu::fault("no stream can go on");
        finish_next_work(*next);
    }
}

namespace emu {

std::recursive_mutex &hold_device() {
    host_calls++;
    return device_mutex;
}

void enqueue(cudaStream_t stream, std::function<void()> work) {
    auto poll = [work = std::move(work)] {
        work();
        return true;
    };
    push(named(stream), std::move(poll), false);
}

void enqueue_transfer(cudaStream_t stream, std::function<bool()> poll) {
    push(named(stream), std::move(poll), true);
}

void enqueue_endless(cudaStream_t stream) {
    push(
        named(stream), [] { return false; }, false);
}

void count_overlap(cudaStream_t stream) {
    Clock after = named(stream).end;
    after.resize(streams.size());
    for (CUstream_st &other : streams)
        for (size_t i = 0; i < other.queue.size(); i++) {
            Work &work = other.queue[i];
            if (!work.is_transfer || work.overlapped || other.done + i < after[other.index])
                continue;
            work.overlapped = true;
            host_waits.overlapped++;
        }
}

void finish_stream(cudaStream_t stream) { run_until(named(stream).end); }

void finish_device() {
    Clock all;
    for (const CUstream_st &stream : streams) join(all, stream.end);
    run_until(all);
}

// A real device works while its host is elsewhere, say in an MPI barrier, and a peer may need it
// to. So queued transfers go ahead once the host has been silent for a while.
void advance_if_idle() {
    static uint64_t calls_seen;
    static double silent_since;
    std::unique_lock<std::recursive_mutex> held(device_mutex, std::try_to_lock);
    if (!held || calls_seen != host_calls) {
        calls_seen = host_calls;
        silent_since = now();
    }
    if (!held || !transfers_queued || now() - silent_since < 0.2) return;
    OpenMemory open;
    for (bool moved = true; moved && transfers_queued;) {
        moved = false;
        for (CUstream_st &stream : streams) moved |= is_ready(stream) && step(stream);
    }
}

} // namespace emu

// ---- The runtime's calls ----

cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
    CUDA_CALL;
    if (least) *least = 0;
    if (greatest) *greatest = -5;
    return cudaSuccess;
}

// A priority promises no order, so it has no effect here.
cudaError_t cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned flags, int) {
    CUDA_CALL;
    if (flags != cudaStreamNonBlocking) emu::fault("only non-blocking streams are emulated");
    *stream = &streams.emplace_back();
    (*stream)->index = streams.size() - 1;
    return cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
    CUDA_CALL;
    join(named(stream).end, event->point);
    return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
    CUDA_CALL;
    emu::finish_stream(stream);
    return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize() {
    CUDA_CALL;
    emu::finish_device();
    return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags) {
    CUDA_CALL;
    *event = new CUevent_st{!(flags & cudaEventDisableTiming), {}, nullptr};
    return cudaSuccess;
}

cudaError_t cudaEventCreate(cudaEvent_t *event) {
    CUDA_CALL;
    return cudaEventCreateWithFlags(event, cudaEventDefault);
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
    CUDA_CALL;
    event->seconds = std::make_shared<double>();
    emu::enqueue(stream, [seconds = event->seconds] { *seconds = emu::now(); });
    event->point = named(stream).end;
    return cudaSuccess;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
    CUDA_CALL;
    run_until(event->point);
    return cudaSuccess;
}

cudaError_t cudaEventElapsedTime(float *milliseconds, cudaEvent_t from, cudaEvent_t to) {
    CUDA_CALL;
    if (!from->timed || !to->timed || !from->seconds || !to->seconds)
        emu::fault("cudaEventElapsedTime needs two recorded events with timing");
    if (!reached(from->point) || !reached(to->point)) return cudaErrorNotReady;
    *milliseconds = (float)((*to->seconds - *from->seconds) * 1e3);
    return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
    CUDA_CALL;
    delete event;
    return cudaSuccess;
}
