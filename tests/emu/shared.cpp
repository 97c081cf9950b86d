// A block's shared memory, the asynchronous copies into it, and its bank conflicts.
#include <stdio.h>

#include <array>
#include <map>
#include <vector>

#include "backend/host/common.h"
#include "emu.h"

namespace emu {

constexpr size_t WINDOW = 256 << 10; // the block's bytes lie at its end, next to the guard
constexpr size_t MARGIN = 256;       // of poison before them
constexpr int BANK_ROW = 128;        // bytes in the 32 banks

static char *windows[RESIDENT];
static size_t memory_bytes; // the same for all blocks of a kernel

// ---- Banks ----

enum { IGNORE, COUNT_THEM, FORBID };

static struct Banks {
    long long mode = setting("EMU_BANKS", IGNORE), passes = 0, conflicts = 0;
    ~Banks() {
        if (mode != IGNORE) printf("emu: %lld bank conflicts in %lld passes\n", conflicts, passes);
    }
} banks;

// Lanes that ask for different addresses in one bank take turns. Each extra turn is a conflict.
void count_bank_conflicts(const void *const *addresses, int bytes, Site site) {
    if (banks.mode == IGNORE) return;
    int turns[WARP] = {}, most = 1;
    for (int lane = 0; lane < BANK_ROW / bytes; lane++) {
        bool is_new = addresses[lane];
        for (int other = 0; other < lane; other++) is_new &= addresses[other] != addresses[lane];
        if (is_new) most = max(most, ++turns[(uintptr_t)addresses[lane] % BANK_ROW / bytes]);
    }
    banks.passes++;
    banks.conflicts += most - 1;
    if (most > 1 && banks.mode == FORBID)
        fault("%s:%d: a %d-way bank conflict", site.file, site.line, most);
}

// Lanes do not meet at a cp.async, so their n-th copies from one line count as one instruction.
struct CopyLine {
    int issued[WARP];
    std::vector<std::array<const void *, WARP>> instructions;
};
static std::map<std::tuple<const char *, int, int>, CopyLine> copy_lines; // by file, line and bytes

static void note_copy(const void *to, int bytes, Site site) {
    CopyLine &line = copy_lines[{site.file, site.line, bytes}];
    size_t lane = threadIdx.x % WARP, nth = line.issued[lane]++;
    if (nth == line.instructions.size()) line.instructions.emplace_back();
    line.instructions[nth][lane] = to;
}

void shared_end_round() {
    if (copy_lines.empty()) return;
    for (const auto &[key, line] : copy_lines) {
        auto [file, number, bytes] = key;
        for (const auto &addresses : line.instructions)
            for (int lane = 0; lane < WARP; lane += BANK_ROW / bytes)
                count_bank_conflicts(&addresses[lane], bytes, {file, number});
    }
    copy_lines.clear();
}

// ---- The memory ----

struct Copy {
    void *to;
    const void *from; // NULL for zeros
    int bytes;
};
static std::vector<Copy> in_flight[RESIDENT][1024]; // for each thread

void *block_memory() { return windows[resident] + WINDOW - round_up(memory_bytes, BANK_ROW); }

void shared_begin_block(size_t bytes) {
    if (!windows[resident]) windows[resident] = map_guarded(WINDOW);
    memory_bytes = bytes;
    char *memory = (char *)block_memory();
    poison(memory - MARGIN, MARGIN + round_up(bytes, BANK_ROW));
    for (unsigned thread = 0; thread < blockDim.x; thread++) in_flight[resident][thread].clear();
}

void shared_end_block() {
    char *memory = (char *)block_memory();
    if (!is_poison(memory - MARGIN, MARGIN) ||
        !is_poison(memory + memory_bytes, round_up(memory_bytes, BANK_ROW) - memory_bytes))
        fault("a write out of bounds, next to %zu bytes of shared memory", memory_bytes);
}

void check_shared_range(const void *address, int bytes, Site site) {
    size_t at = (uintptr_t)address - (uintptr_t)block_memory();
    if (at & (bytes - 1)) fault("%s:%d: a misaligned shared address", site.file, site.line);
    if (at >= memory_bytes || at + bytes > memory_bytes)
        fault("%s:%d: out of bounds of shared memory: byte %td of %zu", site.file, site.line,
              (ptrdiff_t)at, memory_bytes);
}

// A real copy lands at any time until the wait. So the old bytes go at once, and the new ones
// come last.
void copy_async(void *shared, const void *global, int bytes, bool inside, Site site) {
    check_shared_range(shared, bytes, site);
    if (inside) check_device_range(global, bytes, bytes, "the source of a cp.async");
    poison(shared, bytes);
    in_flight[resident][threadIdx.x].push_back({shared, inside ? global : nullptr, bytes});
    if (banks.mode != IGNORE) note_copy(shared, bytes, site);
}

} // namespace emu

void cp_async_wait() {
    static const char zeros[16] = {};
    for (const emu::Copy &copy : emu::in_flight[emu::resident][threadIdx.x])
        memcpy(copy.to, copy.from ? copy.from : zeros, copy.bytes);
    emu::in_flight[emu::resident][threadIdx.x].clear();
}
