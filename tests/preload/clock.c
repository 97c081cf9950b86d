// Preloaded, this puts 11 minutes between steps: the clock gains that for each line of $CLOCK_LOG.
#include <stdio.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name)
int clock_gettime(clockid_t clock, struct timespec *now) {
    int status = syscall(SYS_clock_gettime, clock, now);
    const char *path = getenv("CLOCK_LOG");
    FILE *log = path ? fopen(path, "r") : NULL;
    if (!log) return status;
    for (int c = getc(log); c != EOF; c = getc(log))
        if (c == '\n') now->tv_sec += 11 * 60;
    fclose(log);
    return status;
}
