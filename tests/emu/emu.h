// A strict stand-in for a GPU, as its files see each other. README.md has the rules.
// What can befall a correct program (no device, no memory, EMU_FAIL) returns an error code.
// What only a wrong program does is a fault, which ends the process.
#pragma once
#include <ptx_hopper.cuh>

#include <mutex>

namespace emu {

// ---- control.cpp: settings, chance and faults ----

long long setting(const char *name, long long otherwise); // a number from the environment
uint64_t draw(uint64_t limit);                            // below limit, decided by EMU_SEED
bool injected(const char *call);                          // does EMU_FAIL name this very call?
double now();                                             // in seconds
// Prints a line that starts with "emu:", and exits with status 70.
[[noreturn]] __attribute__((format(printf, 1, 2))) void fault(const char *format, ...);

// ---- device.cpp ----

extern int current_device;
extern cudaError_t lasting_error;      // once the device has failed, so does every call
int architecture();                    // the compute capability, as in 86 or 90
size_t block_shared_limit();           // in bytes, as GPUs of that capability have it
size_t capacity();                     // of a device, in bytes
cudaError_t report(cudaError_t error); // keeps it for cudaGetLastError
inline cudaError_t report_failure() {
    return report(lasting_error ? lasting_error : cudaErrorLaunchFailure);
}

// Opens a call that returns `error` when EMU_FAIL says so, and holds the device until it returns.
#define EMU_CALL(error)                                                                            \
    std::lock_guard<std::recursive_mutex> held(emu::hold_device());                                \
    if (emu::lasting_error || emu::injected(__func__)) return error
#define CUDA_CALL EMU_CALL(emu::report_failure())

// ---- memory.cpp ----

char *map_guarded(size_t bytes);     // whole pages, with a wide stretch on each side that traps
bool take_for_library(size_t bytes); // of the device's memory; false if there is not that much
void poison(void *memory, size_t bytes);
bool is_poison(const void *memory, size_t bytes);
bool overlap(const void *a, size_t a_bytes, const void *b, size_t b_bytes);
void check_device_range(const void *memory, size_t bytes, size_t alignment, const char *what);

// Device memory can be touched only while one of these exists.
struct OpenMemory {
    OpenMemory();
    ~OpenMemory();
};

// ---- streams.cpp ----

std::recursive_mutex &hold_device();
void enqueue(cudaStream_t stream, std::function<void()> work);
// Work that needs other ranks: `poll` never blocks, and is called until it returns true.
void enqueue_transfer(cudaStream_t stream, std::function<bool()> poll);
void enqueue_endless(cudaStream_t stream);
void count_overlap(cudaStream_t stream); // of its next work with transfers that it need not follow
void finish_stream(cudaStream_t stream);
void finish_device();
void advance_if_idle(); // for another thread to call now and then

// ---- kernel.cpp ----

constexpr int WARP = 32, RESIDENT = 4; // the most blocks that run at once
extern int resident;                   // which of those is running
using WarpOp = void (*)(void *const operands[WARP], Site site);
// Returns when all lanes have come to this site and `op` has run, once, on their operands.
void meet(WarpOp op, void *operands, Site site);
bool in_kernel();
void describe_thread(char *text, size_t size); // which thread of which kernel is running

// ---- shared.cpp ----

void shared_begin_block(size_t bytes);
void shared_end_block();
void shared_end_round(); // each lane of one warp has run to its next meeting
void check_shared_range(const void *address, int bytes, Site site);
// One pass through the 32 banks, which serves 128 / bytes lanes. A lane with NULL sits it out.
void count_bank_conflicts(const void *const *addresses, int bytes, Site site);

// ---- tma.cpp and wgmma.cpp ----

void tma_begin_block(size_t bytes);
void tma_end_block();
bool tma_land_one(); // of this block's loads, if it has any in flight
const char *read_as_proxy(uint32_t address, Site site); // 16 bytes, as wgmma and the TMA see them
void wgmma_end_block();

// ---- tensor_core.cpp ----

typedef float Row __attribute__((vector_size(8 * sizeof(float))));
void tensor_core(Row &sum, const float a[16], const Row b[16]); // sum += the sum of a[k] b[k]

} // namespace emu
