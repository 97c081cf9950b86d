#include "backend/device.h"

#include <malloc.h>
#include <omp.h>
#include <sched.h>
#include <sys/auxv.h>
#include <sys/mman.h>
#include <unistd.h>

#include "backend/cpu/vectors.h"
#include "backend/host/ranks.h"
#include "backend/trace.h"

Backend backend = {BACKEND_NAME, false, false};

// By default a waiting OpenMP thread spins for milliseconds, on a core that the thread it waits for
// may need. Only an environment variable shortens that, and the library reads it before main. So
// this runs even earlier, sets the variable, and executes the program again.
static void spin_briefly(int argc, char **argv, char **environment) {
    (void)argc;
    environ = environment;
    if (getenv("OMP_WAIT_POLICY") || getenv("GOMP_SPINCOUNT") || getenv("KMP_BLOCKTIME")) return;
    if (setenv("GOMP_SPINCOUNT", "300", 1) || setenv("KMP_BLOCKTIME", "0", 1)) return; // Clang's
    // NOLINTNEXTLINE(performance-no-int-to-ptr): getauxval returns addresses as integers
    execv((const char *)getauxval(AT_EXECFN), argv); // if it fails, threads spin
}
__attribute__((used, section(".preinit_array"))) static __auto_type first = spin_briefly;

// Each core is divided equally among the ranks of this host that may run on it.
static int fair_share_of_cores(cpu_set_t mine) {
    cpu_set_t *all = ranks_gather(&mine, sizeof mine, THIS_HOST);
    double share = 1e-6;
    for (int core = 0; core < CPU_SETSIZE; core++) {
        int users = 0;
        for (int rank = 0; rank < world.host_size; rank++) users += CPU_ISSET(core, &all[rank]);
        if (CPU_ISSET(core, &mine)) share += 1.0 / users;
    }
    free(all);
    double quota = system_number("/sys/fs/cgroup/cpu.max", "", 1e15) / 100000; // the usual period
    return MAX(1, (int)MIN(share, quota / world.host_size));
}

Device device_open(int threads) {
    cpu_set_t mine = {0}, launchers = {0};
    sched_getaffinity(0, sizeof mine, &mine);
    sched_getaffinity(getppid(), sizeof launchers, &launchers);
    if (getenv("OMPI_COMM_WORLD_SIZE") &&
        CPU_COUNT(&mine) < CPU_COUNT(&launchers) / world.host_size)
        say("notice: mpirun has bound each rank to %d of its %d cores; "
            "`mpirun --bind-to none` lets them use all",
            CPU_COUNT(&mine), CPU_COUNT(&launchers));
    int share = fair_share_of_cores(mine); // collective, so also where --threads is given
    if (!threads) threads = share;
    omp_set_dynamic(false);
    omp_set_num_threads(threads);
    // For the sake of ulimit -v, threads share one heap, and take their stacks before the room is
    // measured.
    mallopt(M_ARENA_MAX, 1);
#pragma omp parallel
    sched_yield();
    Device device = {.sharers = world.host_size};
    snprintf(device.name, sizeof device.name, "CPU (%d-bit vectors), %d thread%s per rank",
             32 * LANES, threads, plural(threads));
    return device;
}

size_t device_whole_bytes(void) { return 0; }
size_t device_free_bytes(void) { return host_free_bytes(); }

void *device_alloc(size_t bytes) {
    enum { HUGE_PAGE = 2 << 20 };
    void *memory;
    if (posix_memalign(&memory, bytes < HUGE_PAGE ? 64 : HUGE_PAGE, bytes))
        crash("out of memory: cannot allocate %zu bytes", bytes);
    // Rows of one head lie far apart, which small pages make slow. This is only a hint.
    if (bytes >= HUGE_PAGE) madvise(memory, bytes, MADV_HUGEPAGE);
    return memory;
}

void device_free(void *memory) { free(memory); }
void device_upload(void *to, const void *host, size_t bytes) { memcpy(to, host, bytes); }
void device_download(void *host, const void *from, size_t bytes) { memcpy(host, from, bytes); }

void *device_alloc_host(size_t bytes) { return device_alloc(bytes); }
void device_copy_wait(void) {}

void device_copy_start(void *device, void *host, size_t bytes, bool to_host) {
    trace_mark(LANE_COPY, to_host ? "to host" : "from host", bytes);
    memcpy(to_host ? host : device, to_host ? device : host, bytes);
    trace_mark(LANE_COPY, NULL, 0);
}

enum { PIECE = 1 << 18 }; // what one thread takes at a time

void device_zero(void *memory, size_t bytes) {
#pragma omp parallel for if (bytes > PIECE)
    for (size_t at = 0; at < bytes; at += PIECE)
        memset((char *)memory + at, 0, MIN(bytes - at, PIECE));
}

void device_fill(float *x, float value, size_t count) {
    for (size_t i = 0; i < count; i++) x[i] = value;
}

void device_narrow(real *to, const float *from, size_t count) {
#pragma omp parallel for if (count > PIECE)
    for (size_t i = 0; i < count; i++) to[i] = from[i];
}

Stamp device_stamp(Lane lane) {
    (void)lane; // all run on the host's clock
    return (Stamp){.seconds = seconds_now()};
}

double device_seconds_between(Stamp from, Stamp to) { return to.seconds - from.seconds; }
