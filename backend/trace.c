#include "backend/trace.h"

#include "backend/host/disk.h"

typedef struct {
    Lane lane;
    const char *name;
    size_t bytes;
    Stamp stamp;
} Mark;

static bool tracing, copies;
static Stamp origin;
static Mark *marks;
static int mark_count;

// Hosts share no clock, so every rank counts from the same barrier.
void trace_start(void) {
    ranks_agree();
    origin = device_stamp(LANE_COMPUTE);
    tracing = true;
}

void trace_stop(void) {
    trace_compute(NULL);
    tracing = false;
}

void trace_mark(Lane lane, const char *name, size_t bytes) {
    copies |= lane == LANE_COPY;
    if (tracing) APPEND(marks, mark_count) = (Mark){lane, name, bytes, device_stamp(lane)};
}

const char *trace_compute(const char *name) {
    static const char *current;
    const char *ended = current;
    current = name;
    trace_mark(LANE_COMPUTE, name, 0);
    return ended;
}

static long long microseconds(const Mark *m) {
    return 1e6 * device_seconds_between(origin, m->stamp);
}

static json_t *label(const char *kind, int pid, int tid, const char *name) {
    return json_pack("{ss ss si si s{ss}}", "ph", "M", "name", kind, "pid", pid, "tid", tid, "args",
                     "name", name);
}

// This rank's events. Ids count from 1 and never repeat, as viewers expect of a real system's.
static json_t *my_events(void) {
    int pid = 2 * world.rank + 1, tids[] = {pid, pid + 1, 2 * world.size + world.rank + 1};
    json_t *events =
        json_pack("[ooo]", label("process_name", pid, pid, text_of("rank %d", world.rank).text),
                  label("thread_name", pid, tids[LANE_COMPUTE], "compute"),
                  label("thread_name", pid, tids[LANE_TRANSFER], "transfer"));
    if (copies) json_array_append_new(events, label("thread_name", pid, tids[LANE_COPY], "copy"));
    for (const Mark *m = marks, *last = marks + mark_count - 1; m < last; m++) {
        if (!m->name) continue;
        const Mark *next = m + 1;
        while (next < last && next->lane != m->lane) next++;
        json_t *args = m->bytes ? json_pack("{sI}", "bytes", (json_int_t)m->bytes) : NULL;
        json_array_append_new(events, json_pack("{ss ss si si so* sI sI}", "ph", "X", "name",
                                                m->name, "pid", pid, "tid", tids[m->lane], "args",
                                                args, "ts", microseconds(m), "dur",
                                                microseconds(next) - microseconds(m)));
    }
    return events;
}

// Each rank makes its part of the list as text, and rank 0 joins them.
const char *trace_write(const char *path) {
    json_t *events = my_events();
    char *mine = json_dumps(events, JSON_COMPACT | JSON_EMBED);
    if (!mine) crash("out of host memory for the trace");
    json_decref(events);
    size_t size = strlen(mine) + 1, most = 0;
    size_t *sizes = ranks_gather(&size, sizeof size, ALL_HOSTS);
    for (int rank = 0; rank < world.size; rank++) most = MAX(most, sizes[rank]);
    mine = host_resize(mine, most, 1);
    char *all = ranks_gather(mine, most, ALL_HOSTS);
    FILE *file = world.rank == 0 ? fopen(path, "w") : NULL;
    for (int rank = 0; file && rank < world.size; rank++)
        fprintf(file, "%s\n%s", rank ? "," : "{\"traceEvents\":[", all + rank * most);
    if (file) fputs("\n]}\n", file);
    const char *error = os_problem(file ? ferror(file) | fclose(file) : world.rank == 0);
    free(mine);
    free(sizes);
    free(all);
    return error;
}
