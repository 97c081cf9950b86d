#include "backend/host/ranks.h"

#include <fcntl.h>
#include <mpi.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <unistd.h>

#include "backend/host/watchdog.h"

enum { CLAIM, ALIVE, ADVANCED }; // the tags of notes

World world = {.size = 1, .host_size = 1};

static bool started;
static MPI_Comm notes; // carries empty messages, which mean something by arriving
static MPI_Comm host;  // the ranks of this host
static pthread_t watcher;
static atomic_int stop_signal;
static atomic_bool terminated, patient, ending;

void say_line(const char *line) {
    if (world.rank != 0 || world.quiet) return;
    // mpirun stops reading once it has a SIGTERM, and a line must not hold up the last save.
    watchdog_note(WAITING_FOR_OUTPUT);
    bool ready;
    do ready = poll(&(struct pollfd){.fd = STDOUT_FILENO, .events = POLLOUT}, 1, 50) > 0;
    while (!ready && !terminated);
    watchdog_note(WORKING);
    if (!ready) return;
    puts(line);
    fflush(stdout);
}

// ---- Start and end ----

static void on_signal(int number) {
    stop_signal = number;
    if (number == SIGTERM) terminated = true;
}

int ranks_stop_signal(void) { return stop_signal; }

void ranks_be_patient(void) {
    patient = true;
    signal(SIGPIPE, on_signal);
    if (signal(SIGHUP, SIG_IGN) != SIG_IGN) signal(SIGHUP, on_signal); // but not under nohup
}

static void post(int rank, int tag) {
    MPI_Request request;
    MPI_Isend(NULL, 0, MPI_BYTE, rank, tag, notes, &request);
    MPI_Request_free(&request);
} // NOLINT(clang-analyzer-optin.mpi.MPI-Checker): a dead rank must not be waited for

static bool posted_by(int rank, int tag) {
    int arrived;
    MPI_Iprobe(rank, tag, notes, &arrived, MPI_STATUS_IGNORE);
    return arrived;
}

// mpirun also sends SIGTERM when a rank has died, and kills the rest a second later. The step would
// then never end, so each rank asks its neighbours whether they are there.
static void call_the_roll(void) {
    int next = (world.rank + 1) % world.size, before = (world.rank ?: world.size) - 1;
    post(next, ALIVE);
    post(before, ALIVE);
    for (double end = seconds_now() + 0.5; seconds_now() < end; usleep(10000))
        if (ending || (posted_by(next, ALIVE) && posted_by(before, ALIVE) && patient)) return;
    crash("ended by SIGTERM: another rank died, or the job was cancelled");
}

// A rank that makes progress tells rank 0, which tells the others, so that their --timeout
// restarts.
static void keep_timeout(void) {
    static double told_at;
    bool heard = false;
    while (posted_by(MPI_ANY_SOURCE, ADVANCED)) {
        MPI_Recv(NULL, 0, MPI_BYTE, MPI_ANY_SOURCE, ADVANCED, notes, MPI_STATUS_IGNORE);
        heard = true;
    }
    bool has_news = watchdog_look(heard) || (heard && world.rank == 0);
    double timeout = watchdog_seconds();
    if (!has_news || timeout == 0 || seconds_now() - told_at < timeout / 32) return;
    for (int rank = 1; world.rank == 0 && rank < world.size; rank++) post(rank, ADVANCED);
    if (world.rank != 0) post(0, ADVANCED);
    told_at = seconds_now();
}

// The main thread may be stuck in a transfer for good, so this one notices that and SIGTERM.
static void *watch(void *unused) {
    bool called = false;
    for (int tick = 0; !ending; tick++) {
        usleep(10000);
        if (tick % 5 || posted_by(MPI_ANY_SOURCE, CLAIM)) continue;
        if (!called && (terminated || posted_by(MPI_ANY_SOURCE, ALIVE))) {
            called = true;
            call_the_roll();
        }
        keep_timeout();
    }
    return unused;
}

// The watchdog's thread cannot run beside MPI's start or end, so an alarm limits those.
static void give_up(int number) {
    (void)number;
    const char *message = ending ? "error: another rank did not end within --timeout\n"
                                 : "error: another rank did not start within --timeout; check that "
                                   "mpirun can reach every host\n";
    (void)!write(STDERR_FILENO, message, strlen(message));
    _exit(1);
}

static void limit_to_timeout(int extra_seconds) {
    signal(SIGALRM, give_up);
    if (watchdog_seconds() > 0) alarm(watchdog_seconds() + extra_seconds);
}

void ranks_start(void) {
    // A closed stream's number would go to the next file, which would then get what is printed.
    for (int stream = 0; stream <= 2; stream++)
        if (fcntl(stream, F_GETFD) < 0) open("/dev/null", O_RDWR);
    signal(SIGUSR1, on_signal);
    signal(SIGUSR2, on_signal);
    if (!getenv("OMPI_COMM_WORLD_SIZE") && !getenv("PMIX_RANK") && !getenv("PMI_RANK")) {
        // Without a launcher, start no daemon, and make no folder that other such runs would share.
        setenv("OMPI_MCA_ess_singleton_isolated", "1", 0);
        setenv("OMPI_MCA_orte_create_session_dirs", "0", 0);
    }
    // The lowest rank gives up first, so that there is one error.
    limit_to_timeout(2 + 2 * strtol(getenv("OMPI_COMM_WORLD_RANK") ?: "0", NULL, 10));
    int level;
    MPI_Init_thread(NULL, NULL, MPI_THREAD_MULTIPLE, &level);
    MPI_Comm_rank(MPI_COMM_WORLD, &world.rank);
    MPI_Comm_size(MPI_COMM_WORLD, &world.size);
    MPI_Comm_dup(MPI_COMM_WORLD, &notes);

    MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &host);
    MPI_Comm_rank(host, &world.host_rank);
    MPI_Comm_size(host, &world.host_size);
    alarm(0);
    gethostname(world.host, sizeof world.host - 1);

    if (level < MPI_THREAD_MULTIPLE) crash("this MPI lacks MPI_THREAD_MULTIPLE; use Open MPI");
    watchdog_start();
    if (pthread_create(&watcher, NULL, watch, NULL)) crash("cannot start a thread");
    signal(SIGTERM, on_signal);
    started = true;
}

void ranks_refuse_other_launchers(void) {
    static const char *const sizes[] = {"PMI_SIZE", "WORLD_SIZE", "SLURM_STEP_NUM_TASKS"};
    if (world.size > 1 || getenv("OMPI_COMM_WORLD_SIZE")) return;
    for (int i = 0; i < COUNT(sizes); i++) {
        long size = strtol(getenv(sizes[i]) ?: "", NULL, 10);
        if (size > 1)
            refuse("%s is %ld, but this process has found no other rank, so each would train "
                   "alone; start them with Open MPI's mpirun, or unset %s to run one alone",
                   sizes[i], size, sizes[i]);
    }
}

void ranks_exit(int status) {
    if (status == 0 && (fflush(stdout) || ferror(stdout))) {
        fputs("error: some output is lost: standard output is closed, or its disk is full\n",
              stderr);
        status = 1;
    }
    if (started) {
        ending = true;
        pthread_join(watcher, NULL);
        limit_to_timeout(10); // this waits for every rank too
        MPI_Finalize();
    }
    exit(status);
}

// ---- Errors ----

#define WAIT(call)                                                                                 \
    do {                                                                                           \
        watchdog_note(WAITING_FOR_RANKS);                                                          \
        call;                                                                                      \
        watchdog_note(WORKING);                                                                    \
    } while (0)

// Every collective starts here, with status 0 on healthy ranks. The lowest rank that has an error
// prints it, and all exit with its status. If that is not rank 0, the hosts differ somehow.
static void vote(int status, const char *message) {
    int first = status ? world.rank : world.size;
    if (started) WAIT(MPI_Allreduce(MPI_IN_PLACE, &first, 1, MPI_INT, MPI_MIN, MPI_COMM_WORLD));
    if (first == world.size) return;
    Text where = first ? text_of("on host %s (rank %d), ", world.host, first) : text_of("%s", "");
    if (first == world.rank) fprintf(stderr, "error: %s%s\n", where.text, message);
    if (started) WAIT(MPI_Bcast(&status, 1, MPI_INT, first, MPI_COMM_WORLD));
    ranks_exit(status);
}

void ranks_stop(int status, const char *message) {
    vote(status, message);
    abort();
}

// Several ranks may crash at once, and cannot vote on who prints the error. So each tells all the
// others that it will, unless one has already. If several do so together, the lowest wins.
static bool wins_claim(void) {
    if (posted_by(MPI_ANY_SOURCE, CLAIM)) return false;
    for (int rank = 0; rank < world.size; rank++) post(rank, CLAIM);
    for (double end = seconds_now() + 0.15; seconds_now() < end; usleep(1000))
        for (int rank = 0; rank < world.rank; rank++)
            if (posted_by(rank, CLAIM)) return false;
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
        sleep(10); // the winner's MPI_Abort ends this sleep
    MPI_Abort(MPI_COMM_WORLD, 1);
    _exit(1);
}

// ---- Collectives ----

void ranks_agree(void) { vote(0, ""); }

bool ranks_any(bool mine) {
    ranks_agree();
    if (started) WAIT(MPI_Allreduce(MPI_IN_PLACE, &mine, 1, MPI_C_BOOL, MPI_LOR, MPI_COMM_WORLD));
    return mine;
}

void ranks_broadcast(void *data, int bytes) {
    ranks_agree();
    if (started) WAIT(MPI_Bcast(data, bytes, MPI_BYTE, 0, MPI_COMM_WORLD));
}

void *ranks_gather(const void *mine, size_t bytes, Scope scope) {
    ranks_agree();
    void *all = memcpy(host_alloc(world.size, bytes), mine, bytes);
    MPI_Comm among = scope == THIS_HOST ? host : MPI_COMM_WORLD;
    if (started) WAIT(MPI_Allgather(mine, bytes, MPI_BYTE, all, bytes, MPI_BYTE, among));
    return all;
}

void ranks_sum(int64_t *numbers, int count) {
    ranks_agree();
    if (started)
        WAIT(MPI_Allreduce(MPI_IN_PLACE, numbers, count, MPI_INT64_T, MPI_SUM, MPI_COMM_WORLD));
}

void ranks_hand_in(void *data, int bytes, int rank) {
    if (rank != 0 && world.rank == rank)
        WAIT(MPI_Send(data, bytes, MPI_BYTE, 0, 1, MPI_COMM_WORLD));
    if (rank != 0 && world.rank == 0)
        WAIT(MPI_Recv(data, bytes, MPI_BYTE, rank, 1, MPI_COMM_WORLD, MPI_STATUS_IGNORE));
}
