#include "runtime/device.h"

#include <cblas.h>
#include <math.h>
#include <omp.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/sysinfo.h>

#include "runtime/ranks.h"

const Backend backend = {BACKEND_NAME, "fp32", 1};

// The number after `key` at the start of a line of a file, or `otherwise`.
static double read_number(const char *path, const char *key, double otherwise) {
    FILE *file = fopen(path, "r");
    if (!file) return otherwise;
    char line[256];
    double value = otherwise;
    while (fgets(line, sizeof line, file))
        if (!strncmp(line, key, strlen(key)) && sscanf(line + strlen(key), "%lf", &value)) break;
    fclose(file);
    return value;
}

// A container or a batch job may have a limit of its own, on its control group or one above it.
static double free_in_group(char *group) {
    double room = 1e18;
    for (char *end = strchr(group, '\n'); end; end = strrchr(group, '/')) {
        *end = 0;
        double limit = read_number(text_of("/sys/fs/cgroup%s/memory.max", group).text, "", 1e18);
        double used = read_number(text_of("/sys/fs/cgroup%s/memory.stat", group).text, "anon ", 0);
        room = fmin(room, limit - used);
    }
    return room;
}

static size_t free_memory(void) {
    double room = 1024 * read_number("/proc/meminfo", "MemAvailable:", 1e12);
    char line[400];
    FILE *groups = fopen("/proc/self/cgroup", "r");
    while (groups && fgets(line, sizeof line, groups))
        if (!strncmp(line, "0::", 3)) room = fmin(room, free_in_group(line + 3));
    if (groups) fclose(groups);
    return fmax(room, 0);
}

// Each core counts for the ranks of this host that may run on it, in equal parts.
static int fair_share_of_cores(void) {
    struct Seat {
        char host[sizeof world.host];
        cpu_set_t cores;
    } mine = {0};
    memcpy(mine.host, world.host, sizeof mine.host);
    sched_getaffinity(0, sizeof mine.cores, &mine.cores);
    struct Seat *all = ranks_gather(&mine, sizeof mine);
    double share = 1e-6;
    for (int core = 0; core < CPU_SETSIZE; core++) {
        if (!CPU_ISSET(core, &mine.cores)) continue;
        int users = 0;
        for (int rank = 0; rank < world.size; rank++)
            users += CPU_ISSET(core, &all[rank].cores) && !strcmp(all[rank].host, mine.host);
        share += 1.0 / users;
    }
    free(all);
    double quota = read_number("/sys/fs/cgroup/cpu.max", "", 1e15) / 100000; // the usual period
    return MAX(1, (int)MIN(share, quota / world.host_size));
}

void device_use_threads(int threads) { omp_set_num_threads(threads); }

Device device_open(int threads) {
    int share = fair_share_of_cores();
    if (getenv("OMPI_MCA_orte_bound_at_launch") && share < get_nprocs() / world.host_size)
        say("notice: mpirun has bound each rank to %d of this host's %d cores; `mpirun --bind-to "
            "none` lets them use all",
            share, get_nprocs());
    if (!threads) threads = share;
    openblas_set_num_threads(1); // its bits depend on its thread count; gemm_cpu.c threads itself
    omp_set_dynamic(false);
    device_use_threads(threads);
    Device device = {.free_bytes = free_memory(), .sharers = world.host_size};
    snprintf(device.name, sizeof device.name, "CPU (OpenBLAS %s), %d thread%s per rank",
             openblas_get_corename(), threads, plural(threads));
    return device;
}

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
    (void)lane; // both run on the host's clock
    return (Stamp){.seconds = seconds_now()};
}

double device_seconds_between(Stamp from, Stamp to) { return to.seconds - from.seconds; }
