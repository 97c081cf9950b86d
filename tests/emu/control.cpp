// Settings from the environment, the seeded random numbers, injected errors, and faults.
#include <sched.h>
#include <stdarg.h>
#include <stdio.h>
#include <unistd.h>

#include <atomic>
#include <chrono>

#include "backend/host/common.h"
#include "emu.h"

namespace emu {

long long setting(const char *name, long long otherwise) {
    const char *text = getenv(name);
    if (!text || !*text) return otherwise;
    char *end;
    long long value = strtoll(text, &end, 10);
    if (*end || value < 0) fault("%s is '%s', not a whole number", name, text);
    return value;
}

static int rank() { return (int)setting("OMPI_COMM_WORLD_RANK", 0); }

uint64_t draw(uint64_t limit) {
    static uint64_t key = random_bits(setting("EMU_SEED", 0), rank()), counter;
    return random_bits(key, counter++) % limit;
}

struct Injection {
    char call[64] = "";
    int on_rank = -1, nth = 0;
    Injection() {
        const char *text = getenv("EMU_FAIL");
        if (text && *text && sscanf(text, "%63[^:]:%d:%d", call, &on_rank, &nth) != 3)
            fault("EMU_FAIL is '%s', not CALL:RANK:N", text);
        if (on_rank != rank()) call[0] = 0;
    }
};

bool injected(const char *call) {
    static const Injection injection;
    static std::atomic<int> calls;
    if (strcmp(call, injection.call) != 0 || ++calls != injection.nth) return false;
    while (setting("EMU_SPIN", 0)) sched_yield();
    return true;
}

double now() {
    using namespace std::chrono;
    return duration<double>(steady_clock::now().time_since_epoch()).count();
}

void fault(const char *format, ...) {
    char message[512], thread[256] = "";
    va_list args;
    va_start(args, format);
    vsnprintf(message, sizeof message, format, args);
    va_end(args);
    if (in_kernel()) describe_thread(thread, sizeof thread);
    fprintf(stderr, "emu: %s%s\n", message, thread);
    _exit(70);
}

} // namespace emu
