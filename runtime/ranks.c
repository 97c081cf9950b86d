#include "runtime/ranks.h"

#include <mpi.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { PIECE_BYTES = 1 << 30 };

World world = {.size = 1, .host_size = 1};

static bool started;
static MPI_Comm claims; // carries only the claims of crash()
static pthread_t watcher;
static atomic_bool stop_requested, terminated, ending;
static atomic_uint any_wait;
static pthread_mutex_t watch_lock = PTHREAD_MUTEX_INITIALIZER;
static void (*watch_check)(void);

void say_line(const char *line) {
    if (world.rank != 0) return;
    puts(line);
    fflush(stdout);
}

// ---- Start and end ----

static void on_signal(int number) { *(number == SIGUSR1 ? &stop_requested : &terminated) = true; }
bool ranks_stop_requested(void) { return stop_requested; }

// The lock means that the old check is not running once this returns.
void ranks_watch(void (*check)(void)) {
    pthread_mutex_lock(&watch_lock);
    watch_check = check;
    pthread_mutex_unlock(&watch_lock);
}

static bool claimed_by(int rank) {
    int arrived;
    MPI_Iprobe(rank, 0, claims, &arrived, MPI_STATUS_IGNORE);
    return arrived;
}

// The main thread may be stuck in a transfer for good, so this one notices that and SIGTERM.
static void *watch(void *unused) {
    for (int tick = 0; !ending; tick++) {
        usleep(10000);
        if (tick % 5 || claimed_by(MPI_ANY_SOURCE)) continue;
        if (terminated) crash("ended by SIGTERM: another rank died, or the job was cancelled");
        pthread_mutex_lock(&watch_lock);
        if (watch_check) watch_check();
        pthread_mutex_unlock(&watch_lock);
    }
    return unused;
}

void ranks_start(void) {
    struct sigaction action = {.sa_handler = on_signal, .sa_flags = SA_RESTART};
    sigaction(SIGUSR1, &action, NULL);
    if (!getenv("OMPI_COMM_WORLD_SIZE") && !getenv("PMIX_RANK") && !getenv("PMI_RANK")) {
        // Without a launcher, start no daemon, and make no folder that other such runs would share.
        setenv("OMPI_MCA_ess_singleton_isolated", "1", 0);
        setenv("OMPI_MCA_orte_create_session_dirs", "0", 0);
    }
    int level;
    MPI_Init_thread(NULL, NULL, MPI_THREAD_MULTIPLE, &level);
    MPI_Comm_rank(MPI_COMM_WORLD, &world.rank);
    MPI_Comm_size(MPI_COMM_WORLD, &world.size);
    MPI_Comm_dup(MPI_COMM_WORLD, &claims);

    MPI_Comm host;
    MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &host);
    MPI_Comm_rank(host, &world.host_rank);
    MPI_Comm_size(host, &world.host_size);
    MPI_Comm_free(&host);
    gethostname(world.host, sizeof world.host - 1);

    if (level < MPI_THREAD_MULTIPLE) crash("this MPI lacks MPI_THREAD_MULTIPLE; use Open MPI");
    if (pthread_create(&watcher, NULL, watch, NULL)) crash("cannot start a thread");
    sigaction(SIGTERM, &action, NULL);
    started = true;
}

void ranks_exit(int status) {
    if (started) {
        ending = true;
        pthread_join(watcher, NULL);
        MPI_Finalize();
    }
    exit(status);
}

// ---- Errors ----

// Every collective starts here, with status 0 on healthy ranks. The lowest rank that has an error
// prints it, and all exit with its status. If that is not rank 0, the hosts differ somehow.
static void vote(int status, const char *message) {
    int first = status ? world.rank : world.size;
    if (started) MPI_Allreduce(MPI_IN_PLACE, &first, 1, MPI_INT, MPI_MIN, MPI_COMM_WORLD);
    if (first == world.size) return;
    Text where = first ? text_of("on host %s (rank %d), ", world.host, first) : text_of("%s", "");
    if (first == world.rank) fprintf(stderr, "error: %s%s\n", where.text, message);
    if (started) MPI_Bcast(&status, 1, MPI_INT, first, MPI_COMM_WORLD);
    ranks_exit(status);
}

void ranks_stop(int status, const char *message) {
    vote(status, message);
    abort();
}

// No vote is possible here. The first rank to claim the error speaks, or the lowest of those whose
// claims cross in the post.
static bool wins_claim(void) {
    if (claimed_by(MPI_ANY_SOURCE)) return false;
    // NOLINTNEXTLINE(clang-analyzer-optin.mpi.MPI-Checker): a dead rank must not be waited for
    for (int rank = 0; rank < world.size; rank++) {
        MPI_Request request;
        MPI_Isend(NULL, 0, MPI_BYTE, rank, 0, claims, &request);
        MPI_Request_free(&request);
    }
    for (double end = seconds_now() + 0.15; seconds_now() < end; usleep(1000))
        for (int rank = 0; rank < world.rank; rank++)
            if (claimed_by(rank)) return false;
    return true;
}

void ranks_crash(const char *message) {
    static pthread_mutex_t one_thread = PTHREAD_MUTEX_INITIALIZER;
    pthread_mutex_lock(&one_thread);
    if (world.size == 1) {
        fprintf(stderr, "error: %s\n", message);
        _exit(1);
    }
    if (wins_claim())
        fprintf(stderr, "error: rank %d on %s: %s\n", world.rank, world.host, message);
    else
        sleep(10); // the winner ends this rank sooner
    MPI_Abort(MPI_COMM_WORLD, 1);
    _exit(1);
}

// ---- Collectives ----

void ranks_agree(void) { vote(0, ""); }

unsigned ranks_any_wait(void) { return any_wait; }

bool ranks_any(bool mine) {
    static unsigned calls;
    any_wait = ++calls;
    ranks_agree();
    if (started) MPI_Allreduce(MPI_IN_PLACE, &mine, 1, MPI_C_BOOL, MPI_LOR, MPI_COMM_WORLD);
    any_wait = 0;
    return mine;
}

void ranks_broadcast(void *data, size_t bytes) {
    ranks_agree();
    for (size_t at = 0; started && at < bytes; at += PIECE_BYTES)
        MPI_Bcast((char *)data + at, MIN(bytes - at, PIECE_BYTES), MPI_BYTE, 0, MPI_COMM_WORLD);
}

void *ranks_gather(const void *mine, size_t bytes) {
    ranks_agree();
    void *all = host_alloc(world.size, bytes);
    if (started)
        MPI_Allgather(mine, bytes, MPI_BYTE, all, bytes, MPI_BYTE, MPI_COMM_WORLD);
    else
        memcpy(all, mine, bytes);
    return all;
}
