// The host runs far ahead of a GPU, and must not wait for it. So the device itself writes how far
// it is into host memory, and a thread shows that.
#include <pthread.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>
#include <unistd.h>

#include "backend/host/ranks.h"
#include "backend/trace.h"

static float *done, asked; // `done` is pinned, and NULL with no terminal
static const char *_Atomic name;
static _Atomic double total, began = INFINITY;

// mpirun gives every rank a pseudo-terminal, even where its own output goes to a file. So there the
// nearest ancestor with another output decides.
static bool on_terminal(void) {
    struct stat mine, out;
    if (!isatty(STDOUT_FILENO) || fstat(STDOUT_FILENO, &mine)) return false;
    if (!getenv("OMPI_COMM_WORLD_SIZE")) return true;
    for (int pid = getppid(); !stat(text_of("/proc/%d/fd/1", pid).text, &out);
         pid = system_number(text_of("/proc/%d/status", pid).text, "PPid:", 0))
        if (out.st_rdev != mine.st_rdev) return major(out.st_rdev) > 1; // a device, but not null
    return false;
}

// The cursor stays at the start of the line, so that the next line of output replaces this one.
static void *show(void *unused) {
    for (bool shown = false;; usleep(200000)) {
        double share = *(volatile float *)done / total;
        bool due = seconds_now() - began > 1 && share < 1;
        if (due || shown)
            dprintf(STDOUT_FILENO, "\033[K%s\r",
                    text_if(due, "%s: %d%%", name, (int)(100 * share)));
        shown = due;
    }
    return unused;
}

void progress_begin(const char *task, double passes) {
    if (!name && world.rank == 0 && on_terminal()) {
        done = device_alloc_host(sizeof *done);
        *done = 0;
        pthread_create(&(pthread_t){0}, NULL, show, NULL);
    }
    name = task;
    total = passes;
    began = seconds_now();
    asked = 0;
    if (done) *done = 0;
}

void progress_add(int passes) {
    asked += passes;
    if (done) device_fill(done, asked, 1);
}
