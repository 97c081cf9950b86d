#include "backend/host/watchdog.h"

#include <pthread.h>
#include <stdatomic.h>

#include "backend/host/ranks.h"

static _Atomic double timeout;
static const char *_Atomic special_advice;
static atomic_int activity;
static atomic_uint notes; // counts the calls of watchdog_note
static clockid_t main_thread_clock;
static pthread_mutex_t heartbeat_lock = PTHREAD_MUTEX_INITIALIZER;
static int (*read_heartbeat)(void);

void watchdog_start(void) { pthread_getcpuclockid(pthread_self(), &main_thread_clock); }
double watchdog_seconds(void) { return timeout; }

void watchdog_set(double seconds, const char *advice) {
    special_advice = advice;
    timeout = seconds;
}

void watchdog_note(Activity now) {
    activity = now;
    notes++;
}

void watchdog_listen(int (*heartbeat)(void)) {
    pthread_mutex_lock(&heartbeat_lock);
    read_heartbeat = heartbeat;
    pthread_mutex_unlock(&heartbeat_lock);
}

// What can be seen of this rank at one moment.
typedef struct {
    double time, work; // by the clock, and by the main thread's use of the processor
    unsigned notes;
    int heartbeat;
    Activity activity;
} Signs;

static Signs read_signs(void) {
    Signs signs = {seconds_now(), seconds_on(main_thread_clock), notes, 0, activity};
    pthread_mutex_lock(&heartbeat_lock);
    if (read_heartbeat) signs.heartbeat = read_heartbeat();
    pthread_mutex_unlock(&heartbeat_lock);
    if (signs.heartbeat < 0) signs.activity = WAITING_FOR_RANKS;
    return signs;
}

// A rank advances if a wait of its own ends, if its GPU advances, or if its main thread uses the
// processor outside a wait, as in a slow save.
bool watchdog_look(bool others_advance) {
    static Signs last;
    static double waited; // seconds since the last advance that matters to this wait
    Signs now = read_signs();
    bool advanced = now.notes != last.notes || now.heartbeat != last.heartbeat ||
                    (now.activity == WORKING && now.work != last.work);
    bool on_device = now.activity == WAITING_FOR_DEVICE;
    bool on_ranks = now.activity == WAITING_FOR_RANKS && !others_advance;
    waited += fmin(now.time - last.time, 1); // a pause by Ctrl-Z does not count
    if (advanced || !(on_device || on_ranks)) waited = 0;
    last = now;

    double limit = timeout;
    const char *advice = special_advice;
    if (limit > 0 && waited > limit && on_device)
        crash("the GPU has not advanced within %g seconds: a kernel or the driver is stuck, or the "
              "run needs a longer --timeout",
              limit);
    if (limit > 0 && waited > limit)
        crash(
            "no rank has advanced within %g seconds: %s", limit,
            advice
                ?: "a rank, its GPU or the network is stuck, or the run needs a longer --timeout");
    return advanced || on_device; // if its GPU is stuck, this rank is the one to say so
}
