// Preloaded, this disturbs rank 0's use of files whose path holds $DISTURB_PATH.
//
//     DISTURB=freeze   at the DISTURB_AFTER-th fsync or close, stops rank 1, as if its host were
//     cut off DISTURB=hang     that use never returns, as on a file server that has gone
//     DISTURB=slow     every use takes 0.3 seconds
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

static const char *setting(const char *name) { return getenv(name) ? getenv(name) : ""; }

// Rank 1 leaves its process id in the file $DISTURB_PID.
__attribute__((constructor)) static void sign_in(void) {
    FILE *file =
        strcmp(setting("OMPI_COMM_WORLD_RANK"), "1") ? NULL : fopen(setting("DISTURB_PID"), "w");
    if (!file) return;
    fprintf(file, "%d", getpid());
    fclose(file);
}

static void freeze_rank_1(void) {
    char text[32] = "";
    FILE *file = fopen(setting("DISTURB_PID"), "r");
    if (file && fgets(text, sizeof text, file)) kill(strtol(text, NULL, 10), SIGSTOP);
    if (file) fclose(file);
}

static void disturb(int descriptor) {
    static long uses;
    char link[64], path[4096] = "";
    snprintf(link, sizeof link, "/proc/self/fd/%d", descriptor);
    if (strcmp(setting("OMPI_COMM_WORLD_RANK"), "0") != 0 ||
        readlink(link, path, sizeof path - 1) < 0 || !strstr(path, setting("DISTURB_PATH")))
        return;
    if (!strcmp(setting("DISTURB"), "slow")) usleep(300000);
    if (++uses != strtol(setting("DISTURB_AFTER"), NULL, 10)) return;
    if (!strcmp(setting("DISTURB"), "freeze")) freeze_rank_1();
    while (!strcmp(setting("DISTURB"), "hang")) pause();
}

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
int fsync(int descriptor) {
    disturb(descriptor);
    return syscall(SYS_fsync, descriptor);
}

int close(int descriptor) {
    disturb(descriptor);
    return syscall(SYS_close, descriptor);
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
