// Device memory. Each allocation starts as NaN and ends where a guard begins. Its pages are closed
// unless the device is at work, so the host cannot follow a device pointer either.
#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <vector>

#include "backend/host/common.h"
#include "emu.h"

namespace emu {

constexpr size_t GUARD = 16 << 20, POISON_FILE = 4 << 20;
// Less than the 256 bytes that CUDA gives, to end nearer the guard. No access needs more.
constexpr size_t ALIGNMENT = 16;

struct Allocation {
    char *pages, *data;
    size_t page_bytes, bytes;
    bool pinned, freed; // a freed one stays closed, and its addresses are never used again
};
static std::vector<Allocation> allocations;
static size_t bytes_in_use;
static bool is_open;

static struct Peaks {
    bool report = setting("EMU_PEAKS", 0);
    size_t device = 0, pinned = 0;
    ~Peaks() {
        if (report) printf("emu: at most %zu bytes on the device and %zu pinned\n", device, pinned);
    }
} peaks;

size_t capacity() { return setting("EMU_MEMORY", 16LL << 30); }

char *map_guarded(size_t bytes) {
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    char *all = (char *)mmap(nullptr, bytes + 2 * GUARD, PROT_NONE, flags, -1, 0);
    if (all == MAP_FAILED || mprotect(all + GUARD, bytes, PROT_READ | PROT_WRITE))
        fault("cannot map %zu bytes", bytes);
    return all + GUARD;
}

// 0x7fff over and over is NaN as bf16, float and double, and a wild index as an integer.
static char poison_at(const char *at) { return (uintptr_t)at % 2 ? 0x7f : (char)0xff; }

void poison(void *memory, size_t bytes) { std::fill_n((uint32_t *)memory, bytes / 4, 0x7fff7fff); }

bool is_poison(const void *memory, size_t bytes) {
    const char *start = (const char *)memory;
    return std::all_of(start, start + bytes, [](const char &c) { return c == poison_at(&c); });
}

// Private views of one file of poison, so that a page costs nothing until it is touched.
static void map_poison(char *pages, size_t bytes) {
    static int file = [] {
        std::vector<uint32_t> content(POISON_FILE / 4);
        poison(content.data(), POISON_FILE);
        int made = memfd_create("poison", MFD_CLOEXEC);
        if (write(made, content.data(), POISON_FILE) != POISON_FILE) fault("cannot make poison");
        return made;
    }();
    for (size_t at = 0; at < bytes; at += POISON_FILE)
        if (mmap(pages + at, MIN(bytes - at, POISON_FILE), PROT_READ | PROT_WRITE,
                 MAP_PRIVATE | MAP_FIXED | MAP_NORESERVE, file, 0) == MAP_FAILED)
            fault("cannot map %zu bytes", bytes);
}

bool overlap(const void *a, size_t a_bytes, const void *b, size_t b_bytes) {
    uintptr_t a_at = (uintptr_t)a, b_at = (uintptr_t)b;
    return std::max(a_at, b_at) < std::min(a_at + a_bytes, b_at + b_bytes);
}

// The allocation whose pages or guards hold this address.
static Allocation *find(const void *address) {
    auto holds = [&](const Allocation &a) {
        return overlap(address, 1, a.pages - GUARD, a.page_bytes + 2 * GUARD);
    };
    static size_t last;
    if (last < allocations.size() && holds(allocations[last])) return &allocations[last];
    last =
        std::find_if(allocations.rbegin(), allocations.rend(), holds).base() - allocations.begin();
    return last-- ? &allocations[last] : nullptr;
}

void check_device_range(const void *memory, size_t bytes, size_t alignment, const char *what) {
    if (bytes == 0) return;
    const Allocation *a = find(memory);
    if (!a) fault("%s is not device memory", what);
    if (a->freed) fault("%s is freed memory", what);
    ptrdiff_t at = (const char *)memory - a->data;
    if (at < 0 || bytes > a->bytes || (size_t)at > a->bytes - bytes)
        fault("%s is out of bounds: %zu bytes at %td of %zu", what, bytes, at, a->bytes);
    if (at % alignment) fault("%s is misaligned: it needs %zu bytes", what, alignment);
}

void check_kernel_pointer(const volatile void *pointer) {
    std::lock_guard<std::recursive_mutex> held(hold_device());
    if (pointer && !find((const void *)pointer)) fault("a kernel's argument is not device memory");
}

// A lambda's captures have no types to go by, so any word that is a mapped address is a pointer.
void check_captures(const void *lambda, size_t bytes) {
    for (size_t at = 0; at + sizeof(char *) <= bytes; at += sizeof(char *)) {
        char *word;
        memcpy(&word, (const char *)lambda + at, sizeof word);
        char *page = word - (uintptr_t)word % getpagesize();
        if ((uintptr_t)word >> 44 && !msync(page, 1, MS_ASYNC)) check_kernel_pointer(word);
    }
}

// ---- Traps ----

static void protect(const Allocation &a, int access) {
    if (!a.pinned && !a.freed && mprotect(a.pages, a.page_bytes, access)) fault("mprotect failed");
}

OpenMemory::OpenMemory() {
    for (const Allocation &a : allocations) protect(a, PROT_READ | PROT_WRITE);
    is_open = true;
}

// Guards are whole pages, so a write just outside an allocation shows only as missing poison.
OpenMemory::~OpenMemory() {
    for (const Allocation &a : allocations) {
        if (a.freed) continue;
        size_t before = a.data - a.pages, after = a.page_bytes - before - a.bytes;
        if (!is_poison(a.pages, before) || !is_poison(a.data + a.bytes, after))
            fault("a write out of bounds, next to an allocation of %zu bytes", a.bytes);
        protect(a, PROT_NONE);
    }
    is_open = false;
}

static struct sigaction earlier_handler;

static void on_trap(int, siginfo_t *info, void *) {
    if (const Allocation *a = find(info->si_addr)) {
        const char *what = "the host touched device memory";
        if (a->freed)
            what = "a use of freed memory";
        else if (is_open || a->pinned)
            what = "an access out of bounds";
        fault("%s: byte %td of %zu", what, (char *)info->si_addr - a->data, a->bytes);
    }
    if (in_kernel() && info->si_code == SI_KERNEL) fault("a misaligned access or a wild pointer");
    if (in_kernel()) fault("an access out of bounds, at %p", info->si_addr);
    sigaction(SIGSEGV, &earlier_handler, nullptr); // which gets the trap when it repeats
}

static void *allocate(size_t bytes, bool pinned) {
    if (allocations.empty()) {
        struct sigaction action = {};
        action.sa_sigaction = on_trap;
        action.sa_flags = SA_SIGINFO;
        sigaction(SIGSEGV, &action, &earlier_handler);
    }
    if (bytes == 0) return nullptr;
    size_t page_bytes = round_up(bytes, getpagesize());
    char *pages = map_guarded(page_bytes), *data = pages + page_bytes - round_up(bytes, ALIGNMENT);
    map_poison(pages, page_bytes);
    allocations.push_back({pages, data, page_bytes, bytes, pinned, false});
    protect(allocations.back(), PROT_NONE);
    if (!pinned) bytes_in_use += bytes;
    peaks.device = MAX(peaks.device, bytes_in_use);
    peaks.pinned += pinned ? bytes : 0;
    return data;
}

static void release(void *memory, bool pinned) {
    if (!memory) return;
    finish_device();
    Allocation *a = find(memory);
    if (!a || a->data != memory || a->freed || a->pinned != pinned)
        fault("freeing what is not a live %s allocation", pinned ? "pinned" : "device");
    if (mmap(a->pages, a->page_bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) ==
        MAP_FAILED)
        fault("cannot unmap %zu bytes", a->bytes);
    a->freed = true;
    if (!pinned) bytes_in_use -= a->bytes;
}

bool take_for_library(size_t bytes) {
    if (bytes > capacity() - bytes_in_use) return false;
    bytes_in_use += bytes;
    return true;
}

} // namespace emu

// ---- The runtime's calls ----

using namespace emu;

// emu.mk has the compiler check the alignment of every access in a .cu file, and call this.
// A sanitizer's own handler may take its place.
extern "C" __attribute__((weak)) void
__ubsan_handle_type_mismatch_v1_abort(const Site *site, void *address) { // NOLINT
    fault("%s:%d: a misaligned access, at %p", site->file, site->line, address);
}

cudaError_t cudaMemGetInfo(size_t *free_bytes, size_t *total_bytes) {
    CUDA_CALL;
    *total_bytes = capacity();
    *free_bytes = capacity() - bytes_in_use;
    return cudaSuccess;
}

cudaError_t cudaMalloc(void **memory, size_t bytes) {
    CUDA_CALL;
    if (bytes > capacity() - bytes_in_use) return report(cudaErrorMemoryAllocation);
    *memory = allocate(bytes, false);
    return cudaSuccess;
}

cudaError_t cudaFree(void *memory) {
    CUDA_CALL;
    release(memory, false);
    return cudaSuccess;
}

cudaError_t cudaHostAlloc(void **memory, size_t bytes, unsigned) {
    CUDA_CALL;
    *memory = allocate(bytes, true);
    return cudaSuccess;
}

cudaError_t cudaHostGetDevicePointer(void **device, void *host, unsigned) {
    CUDA_CALL;
    if (!find(host) || !find(host)->pinned) fault("only pinned memory has a device pointer");
    *device = host;
    return cudaSuccess;
}

cudaError_t cudaFreeHost(void *memory) {
    CUDA_CALL;
    release(memory, true);
    return cudaSuccess;
}

// Checks one end of a copy, and tells whether it is pageable memory.
static bool check_copy_end(const void *memory, size_t bytes, bool on_host, const char *what) {
    const Allocation *a = find(memory);
    if (on_host && !a) return true;
    check_device_range(memory, bytes, 1, what);
    if (a->pinned != on_host) fault("%s is not where the copy's kind says", what);
    return false;
}

// Only a pageable source is read before the call returns. Any other host buffer is read or
// written when the copy runs: CUDA may wait for a pageable destination, but does not promise to.
cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream) {
    CUDA_CALL;
    if (bytes == 0) return cudaSuccess;
    if (overlap(to, bytes, from, bytes)) fault("a copy's source and destination overlap");
    auto on_host = [&](const void *end, cudaMemcpyKind host_kind) {
        return kind == cudaMemcpyDefault ? !find(end) || find(end)->pinned : kind == host_kind;
    };
    check_copy_end(to, bytes, on_host(to, cudaMemcpyDeviceToHost), "a copy's destination");
    if (check_copy_end(from, bytes, on_host(from, cudaMemcpyHostToDevice), "a copy's source")) {
        std::vector<char> staged((const char *)from, (const char *)from + bytes);
        enqueue(stream, [=, staged = std::move(staged)] { memcpy(to, staged.data(), bytes); });
    } else {
        enqueue(stream, [=] { memcpy(to, from, bytes); });
    }
    return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void *to, int byte, size_t bytes, cudaStream_t stream) {
    CUDA_CALL;
    check_device_range(to, bytes, 1, "the target of cudaMemsetAsync");
    if (bytes) enqueue(stream, [=] { memset(to, byte, bytes); });
    return cudaSuccess;
}
