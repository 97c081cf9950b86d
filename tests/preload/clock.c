// Preloaded, this makes a step take 11 minutes: the clock gains that for each line of $CLOCK_LOG.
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
    for (int c; log && (c = getc(log)) != EOF;) now->tv_sec += c == '\n' ? 11 * 60 : 0;
    if (log) fclose(log);
    return status;
}
