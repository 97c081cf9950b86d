// Preloaded, this disturbs the use of files by rank 0 or a lone process. A use is an fsync or a
// close of a path that holds $DISTURB_PATH, in which a last $ stands for the path's end.
//
//     DISTURB=freeze   the DISTURB_AFTER-th use stops rank 1, as if its host were cut off
//     DISTURB=hang     that use never returns, as on a file server that has gone
//     DISTURB=signal   that use raises the signal with the number $DISTURB_SIGNAL
//     DISTURB=slow     every use takes 0.3 seconds
//
// Uses count only once the file $DISTURB_LOG has $DISTURB_LINES lines, if those are given.
// With $DISTURB_LOG, the disturbance prints that file's number of lines.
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

static long number(const char *name) { return strtol(setting(name), NULL, 10); }

static long logged_lines(void) {
    long lines = 0;
    FILE *file = fopen(setting("DISTURB_LOG"), "r");
    if (!file) return 0;
    for (int c = getc(file); c != EOF; c = getc(file))
        if (c == '\n') lines++;
    fclose(file);
    return lines;
}

static void disturb(int descriptor) {
    static long uses;
    char link[64], path[4096] = "";
    snprintf(link, sizeof link, "/proc/self/fd/%d", descriptor);
    ssize_t length = readlink(link, path, sizeof path - 2);
    if (number("OMPI_COMM_WORLD_RANK") != 0 || length < 0) return;
    path[length] = '$';
    if (!strstr(path, setting("DISTURB_PATH")) || logged_lines() < number("DISTURB_LINES")) return;
    if (!strcmp(setting("DISTURB"), "slow")) usleep(300000);
    if (++uses != number("DISTURB_AFTER")) return;
    if (getenv("DISTURB_LOG")) fprintf(stderr, "disturbed after %ld lines\n", logged_lines());
    if (!strcmp(setting("DISTURB"), "freeze")) freeze_rank_1();
    if (!strcmp(setting("DISTURB"), "signal")) raise(number("DISTURB_SIGNAL"));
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
