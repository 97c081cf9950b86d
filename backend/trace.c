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

// Each event has a line. The comma that goes before it is dropped for the very first.
static void print_event(FILE *file, json_t *event) {
    fputs(",\n", file);
    json_dumpf(event, file, JSON_COMPACT);
    json_decref(event);
}

static void print_label(FILE *file, const char *kind, int pid, int tid, const char *name) {
    print_event(file, json_pack("{ss ss si si s{ss}}", "ph", "M", "name", kind, "pid", pid, "tid",
                                tid, "args", "name", name));
}

// Ids count from 1 and never repeat, as viewers expect of a real system's.
static void print_events(FILE *file) {
    int pid = 2 * world.rank + 1, tids[] = {pid, pid + 1, 2 * world.size + world.rank + 1};
    print_label(file, "process_name", pid, pid, text_of("rank %d", world.rank).text);
    print_label(file, "thread_name", pid, tids[LANE_COMPUTE], "compute");
    print_label(file, "thread_name", pid, tids[LANE_TRANSFER], "transfer");
    if (copies) print_label(file, "thread_name", pid, tids[LANE_COPY], "copy");
    for (const Mark *m = marks, *last = marks + mark_count - 1; m < last; m++) {
        if (!m->name) continue;
        const Mark *next = m + 1;
        while (next < last && next->lane != m->lane) next++;
        json_t *args = m->bytes ? json_pack("{sI}", "bytes", (json_int_t)m->bytes) : NULL;
        print_event(file, json_pack("{ss ss si si so* sI sI}", "ph", "X", "name", m->name, "pid",
                                    pid, "tid", tids[m->lane], "args", args, "ts", microseconds(m),
                                    "dur", microseconds(next) - microseconds(m)));
    }
}

// Each rank makes its part of the list as text, and rank 0 joins them.
const char *trace_write(const char *path) {
    char *mine = NULL;
    size_t size, most = 0;
    FILE *part = open_memstream(&mine, &size);
    if (part) print_events(part);
    if (!part || fclose(part)) crash("out of host memory for the trace");
    size_t *sizes = ranks_gather(&size, sizeof size, ALL_HOSTS);
    for (int rank = 0; rank < world.size; rank++) most = MAX(most, sizes[rank] + 1);
    mine = host_resize(mine, most, 1);
    char *all = ranks_gather(mine, most, ALL_HOSTS);
    FILE *file = world.rank == 0 ? fopen(path, "w") : NULL;
    bool failed = world.rank == 0 && !file;
    if (file) {
        fprintf(file, "{\"traceEvents\":[%s", all + 1); // without the first comma
        for (int rank = 1; rank < world.size; rank++) fputs(all + rank * most, file);
        fputs("\n]}\n", file);
        failed = ferror(file);
        if (fclose(file)) failed = true;
    }
    const char *error = os_problem(failed);
    free(mine);
    free(sizes);
    free(all);
    return error;
}
