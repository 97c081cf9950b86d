// Kernels, with a fibre for each thread. Blocks start in a random order. Each warp runs as far from
// the others as it legally can: to a barrier, or until it waits for something. Up to four blocks
// are resident. The others may overtake a block when it waits, or when one of its warps has come to
// a barrier.
#include <dlfcn.h>
#include <stdio.h>
#include <unistd.h>

#include <algorithm>
#include <map>
#include <numeric>
#include <utility>
#include <vector>

#include "emu.h"
#include "fibre.h"

dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace emu {

constexpr int MAX_THREADS = 1024;
constexpr size_t STACK_BYTES = 256 << 10;
constexpr int GIVE_WAY_ONCE_IN = 24; // runs of a warp
constexpr size_t PLAIN_SHARED = 48 << 10;

struct Thread {
    Fibre fibre;
    Thread *next; // to run in this round of its warp
    WarpOp op;    // where it waits; NULL at a barrier and at the kernel's end
    Site site;
    uint64_t parked_at; // `changes`, when it found that it must wait; or 0
};

struct Block {
    Thread threads[MAX_THREADS];
    void *operands[MAX_THREADS];
    int created; // fibres
    bool live;
    dim3 index;
    std::vector<unsigned> warps;      // in the order in which they run
    bool arrived[MAX_THREADS / WARP]; // at a barrier or the kernel's end
    unsigned lazy_group;              // four warps that run only when no other can
};

int resident;
static const Site KERNEL_END = {"the kernel's end", 0};
static Block blocks[RESIDENT];
static Thread *threads, *running; // of the resident block
static uint64_t changes = 1;
static bool any_parked; // in this round of a warp
static bool signalled;  // the running block has just incremented a counter
static Fibre scheduler;
static const void *running_kernel;
static const std::function<void()> *running_body;
static std::map<const void *, size_t> shared_limits;

static struct AttentionBlocks {
    long long mode = setting("EMU_BLOCKS", 0);
    size_t count = 0;
    ~AttentionBlocks() {
        if (mode) printf("emu: attention launched %zu blocks\n", count);
    }
} attention_blocks;

bool in_kernel() { return running_kernel; }

void describe_thread(char *text, size_t size) {
    Dl_info program = {};
    dladdr(running_kernel, &program);
    snprintf(text, size, " (near thread %u of block %u,%u,%u; `addr2line -Cfe %s %#tx` names it)",
             threadIdx.x, blockIdx.x, blockIdx.y, blockIdx.z, program.dli_fname,
             (const char *)running_kernel - (const char *)program.dli_fbase);
}

static void switch_to(Thread *thread, Fibre *from) {
    running = thread;
    if (thread) threadIdx.x = thread - threads;
    fibre_switch(from, thread ? &thread->fibre : &scheduler);
}

void meet(WarpOp op, void *operands, Site site) {
    Thread *self = running;
    if (!self) fault("%s:%d: device code was called on the host", site.file, site.line);
    self->op = op;
    self->site = site;
    blocks[resident].operands[self - threads] = operands;
    switch_to(self->next, &self->fibre);
}

void note_change() { changes++; }

void park(Site site) {
    running->parked_at = changes;
    any_parked = true;
    meet(nullptr, nullptr, site);
}

static void thread_main() {
    for (;;) {
        (*running_body)();
        meet(nullptr, nullptr, KERNEL_END);
    }
}

static void create_threads(int count) {
    for (int &created = blocks[resident].created; created < count; created++) {
        size_t stagger = created % 64 * 1088; // or all the stacks would share a few cache sets
        fibre_create(&threads[created].fibre, map_guarded(STACK_BYTES), STACK_BYTES - stagger,
                     thread_main);
    }
}

static void require_same_place(int a, int b) {
    const Site &x = threads[a].site, &y = threads[b].site;
    if (threads[a].op == threads[b].op && x.line == y.line && x.file == y.file) return;
    fault("a barrier or warp op that some thread never reaches: %d is at %s:%d, %d at %s:%d", a,
          x.file, x.line, b, y.file, y.line);
}

static void draw_order(std::vector<unsigned> &order, size_t count) {
    order.resize(count);
    std::iota(order.begin(), order.end(), 0);
    for (size_t i = count; i > 1; i--) std::swap(order[i - 1], order[draw(i)]);
}

// Chains the lanes that can run, and returns the first: all of them, or those that are parked and
// may find a change.
static Thread *chain_lanes(int first, int lanes, bool all) {
    Thread *leader = nullptr;
    for (int i = 0, flip = (int)draw(WARP); i < WARP; i++) {
        if ((i ^ flip) >= lanes) continue;
        Thread &lane = threads[first + (i ^ flip)];
        if (!all && !lane.parked_at) continue;
        lane.parked_at = 0;
        lane.next = leader;
        leader = &lane;
    }
    return leader;
}

// Runs a warp as far as it can go, and tells whether it moved. In a round, each lane runs to its
// next meeting.
static bool run_warp(Block &block, int warp) {
    int first = warp * WARP, lanes = min(WARP, (int)blockDim.x - first);
    uint64_t parked_at = UINT64_MAX;
    for (int lane = first; lane < first + lanes; lane++)
        if (threads[lane].parked_at) parked_at = min(parked_at, threads[lane].parked_at);
    if (block.arrived[warp] || parked_at == changes) return false;
    bool all = parked_at == UINT64_MAX;
    for (Thread *leader = chain_lanes(first, lanes, all);;) {
        const Thread &lane0 = threads[first];
        any_parked = false;
        switch_to(leader, &scheduler);
        shared_end_round();
        if (any_parked) return true;
        for (int lane = 1; lane < lanes; lane++) require_same_place(first, first + lane);
        if (!lane0.op) {
            block.arrived[warp] = true;
            return true;
        }
        if (lanes < WARP)
            fault("%s:%d: a warp op on %d lanes", lane0.site.file, lane0.site.line, lanes);
        lane0.op(&block.operands[first], lane0.site);
        if (!all) {
            all = true;
            leader = chain_lanes(first, lanes, all);
        }
    }
}

static Block &enter(int place) {
    resident = place;
    threads = blocks[place].threads;
    blockIdx = blocks[place].index;
    return blocks[place];
}

static void release_warps(Block &block) {
    draw_order(block.warps, (blockDim.x + WARP - 1) / WARP);
    block.lazy_group = draw(block.warps.size() / 4 + 1);
    memset(block.arrived, 0, sizeof block.arrived);
}

static void begin_block(int place, unsigned number, size_t shared_bytes) {
    blocks[place].index =
        dim3(number % gridDim.x, number / gridDim.x % gridDim.y, number / gridDim.x / gridDim.y);
    Block &block = enter(place);
    block.live = true;
    create_threads(blockDim.x);
    release_warps(block);
    shared_begin_block(shared_bytes);
    tma_begin_block(shared_bytes);
}

enum Outcome { STUCK, MOVED, GAVE_WAY };

// Runs a block until it ends, some warp waits, or it gives way. It gives way now and then, and
// always after it has signalled to other blocks, so that they act before its other warps do.
static Outcome run_block(Block &block) {
    for (;; release_warps(block)) {
        bool moved = false, all_arrived = true;
        for (bool lazy : {false, true})
            for (unsigned warp : block.warps) {
                if ((warp / 4 == block.lazy_group) != lazy || (lazy && moved && any_parked))
                    continue;
                if (!run_warp(block, warp)) continue;
                moved = true;
                if (std::exchange(signalled, false) || draw(GIVE_WAY_ONCE_IN) == 0) return GAVE_WAY;
            }
        for (unsigned warp : block.warps) all_arrived &= block.arrived[warp];
        if (!all_arrived) return moved || tma_land_one() ? MOVED : STUCK;
        for (unsigned warp : block.warps) require_same_place(0, warp * WARP);
        if (threads[0].site.file == KERNEL_END.file) break;
    }
    shared_end_block();
    tma_end_block();
    wgmma_end_block();
    block.live = false;
    return MOVED;
}

[[noreturn]] static void report_deadlock() {
    for (int place = 0; place < RESIDENT; place++)
        for (threadIdx.x = 0; enter(place).live && threadIdx.x < blockDim.x; threadIdx.x++)
            if (const Thread &t = threads[threadIdx.x]; t.parked_at)
                fault("a deadlock: no thread can go on, and one waits at %s:%d", t.site.file,
                      t.site.line);
    fault("a deadlock");
}

// Places are tried in order of favour, which changes now and then. A free one takes the next block.
static void run_grid(dim3 grid, size_t shared_bytes) {
    std::vector<unsigned> waiting, places;
    draw_order(waiting, (size_t)grid.x * grid.y * grid.z);
    draw_order(places, 1 + draw(RESIDENT));
    gridDim = grid;
    for (int live = 0; live || !waiting.empty();) {
        if (live && draw(32) == 0) draw_order(places, places.size());
        bool moved = false;
        for (size_t i = 0; i < places.size() && !moved; i++) {
            int place = live ? places[i] : 0;
            if (!blocks[place].live && waiting.empty()) continue;
            if (!blocks[place].live) {
                begin_block(place, waiting.back(), shared_bytes);
                waiting.pop_back();
                live++;
            }
            Outcome outcome = run_block(enter(place));
            moved = outcome != STUCK;
            if (outcome == GAVE_WAY)
                std::rotate(places.begin() + i, places.begin() + i + 1, places.end());
            if (!blocks[place].live) live--;
        }
        if (!moved) report_deadlock();
    }
}

void launch(cudaStream_t stream, const void *kernel, dim3 grid, int block_threads,
            size_t shared_bytes, std::function<void()> thread_body) {
    EMU_CALL((void)report_failure());
    if (injected("trap")) lasting_error = cudaErrorIllegalAddress;
    if (injected("ecc")) lasting_error = cudaErrorECCUncorrectable;
    if (injected("stuck")) return enqueue_endless(stream);
    if (!grid.x || !grid.y || !grid.z || grid.x > INT32_MAX || grid.y > 65535 || grid.z > 65535)
        fault("a launch with a grid of %u x %u x %u", grid.x, grid.y, grid.z);
    if (block_threads < 1 || block_threads > MAX_THREADS)
        fault("a launch with %d threads in a block", block_threads);
    size_t limit = shared_limits.emplace(kernel, PLAIN_SHARED).first->second;
    if (shared_bytes > limit)
        fault("a launch with %zu bytes of shared memory, past the kernel's %zu", shared_bytes,
              limit);
    if (shared_bytes > 4096) { // only attention takes that much
        count_overlap(stream);
        attention_blocks.count += (size_t)grid.x * grid.y * grid.z;
        if (attention_blocks.mode == 2) return;
        static const long long delay = setting("EMU_SLOW", 0);
        if (delay) enqueue(stream, [] { usleep(1000 * delay); });
    }
    enqueue(stream, [=, thread_body = std::move(thread_body)] {
        blockDim = dim3(block_threads);
        running_kernel = kernel;
        running_body = &thread_body;
        run_grid(grid, shared_bytes);
        running_kernel = nullptr;
        running_body = nullptr;
    });
}

} // namespace emu

void __syncthreads(emu::Site site) { emu::meet(nullptr, nullptr, site); }

void counter_increment(int *counter) {
    ++*counter;
    emu::note_change();
    emu::signalled = true;
}

cudaError_t cudaFuncSetAttribute(const void *kernel, cudaFuncAttribute, int value) {
    CUDA_CALL;
    int most = emu::block_shared_limit() >> 10;
    if (value > most << 10)
        emu::fault("a kernel asks for %d bytes of shared memory, past %d KiB", value, most);
    emu::shared_limits[kernel] = value;
    return cudaSuccess;
}
