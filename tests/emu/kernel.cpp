// Kernels, with a fibre for each thread of a block. Blocks run one by one in a random order.
// Between two barriers the warps do too, so each gets as far from the others as it legally can.
#include <dlfcn.h>
#include <stdio.h>

#include <map>
#include <numeric>
#include <vector>

#include "emu.h"
#include "fibre.h"

dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace emu {

constexpr int MAX_THREADS = 1024;
constexpr size_t STACK_BYTES = 256 << 10;
constexpr size_t PLAIN_SHARED = 48 << 10, MAX_SHARED = 99 << 10; // the least of any GPU we support

struct Thread {
    Fibre fibre;
    Thread *next; // to run in this round of its warp
    WarpOp op;    // where it waits; NULL at a barrier and at the kernel's end
    Site site;
};

static const Site KERNEL_END = {"the kernel's end", 0};
static Thread threads[MAX_THREADS], *running;
static void *operands_of[MAX_THREADS];
static Fibre scheduler;
static const void *running_kernel;
static const std::function<void()> *running_body;
static std::map<const void *, size_t> shared_limits;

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
    operands_of[self - threads] = operands;
    switch_to(self->next, &self->fibre);
}

static void thread_main() {
    for (;;) {
        (*running_body)();
        meet(nullptr, nullptr, KERNEL_END);
    }
}

static void create_threads(int count) {
    static int created;
    for (; created < count; created++) {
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

// Runs a warp to a barrier or to the kernel's end. In a round, each lane runs to its next meeting.
static void run_warp(int first) {
    int lanes = min(WARP, (int)blockDim.x - first), flip = (int)draw(WARP);
    Thread *leader = nullptr;
    for (int i = 0; i < WARP; i++) {
        if ((i ^ flip) >= lanes) continue;
        threads[first + (i ^ flip)].next = leader;
        leader = &threads[first + (i ^ flip)];
    }
    for (const Thread &lane0 = threads[first];;) {
        switch_to(leader, &scheduler);
        shared_end_round();
        for (int lane = 1; lane < lanes; lane++) require_same_place(first, first + lane);
        if (!lane0.op) return;
        if (lanes < WARP)
            fault("%s:%d: a warp op on %d lanes", lane0.site.file, lane0.site.line, lanes);
        lane0.op(&operands_of[first], lane0.site);
    }
}

static void run_block(size_t shared_bytes) {
    static std::vector<unsigned> warps;
    shared_begin_block(shared_bytes);
    do {
        draw_order(warps, (blockDim.x + WARP - 1) / WARP);
        for (unsigned warp : warps) run_warp(warp * WARP);
        for (unsigned warp : warps) require_same_place(0, warp * WARP);
    } while (threads[0].site.file != KERNEL_END.file);
    shared_end_block();
}

static void run_grid(dim3 grid, size_t shared_bytes) {
    std::vector<unsigned> blocks;
    draw_order(blocks, (size_t)grid.x * grid.y * grid.z);
    gridDim = grid;
    for (unsigned block : blocks) {
        blockIdx = dim3(block % grid.x, block / grid.x % grid.y, block / grid.x / grid.y);
        run_block(shared_bytes);
    }
}

void launch(cudaStream_t stream, const void *kernel, dim3 grid, int block_threads,
            size_t shared_bytes, std::function<void()> thread_body) {
    EMU_CALL((void)report(cudaErrorLaunchFailure));
    if (!grid.x || !grid.y || !grid.z || grid.x > INT32_MAX || grid.y > 65535 || grid.z > 65535)
        fault("a launch with a grid of %u x %u x %u", grid.x, grid.y, grid.z);
    if (block_threads < 1 || block_threads > MAX_THREADS)
        fault("a launch with %d threads in a block", block_threads);
    size_t limit = shared_limits.emplace(kernel, PLAIN_SHARED).first->second;
    if (shared_bytes > limit)
        fault("a launch with %zu bytes of shared memory, past the kernel's %zu", shared_bytes,
              limit);
    if (shared_bytes > 4096) count_overlap(stream); // only attention takes that much
    enqueue(stream, [=, thread_body = std::move(thread_body)] {
        create_threads(block_threads);
        blockDim = dim3(block_threads);
        running_kernel = kernel;
        running_body = &thread_body;
        run_grid(grid, shared_bytes);
        running_kernel = running_body = nullptr;
    });
}

} // namespace emu

void __syncthreads(emu::Site site) { emu::meet(nullptr, nullptr, site); }

cudaError_t cudaFuncSetAttribute(const void *kernel, cudaFuncAttribute, int value) {
    CUDA_CALL;
    if ((size_t)value > emu::MAX_SHARED)
        emu::fault("a kernel asks for %d bytes of shared memory; some GPUs have 99 KiB", value);
    emu::shared_limits[kernel] = value;
    return cudaSuccess;
}
