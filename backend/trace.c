#include "backend/trace.h"

#include "backend/host/ranks.h"

typedef struct {
    Lane lane;
    const char *name;
    size_t bytes;
    Stamp stamp;
} Mark;

static bool tracing, copies;
static Stamp origin;
static Mark *marks;
static size_t mark_count;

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
    trace_mark(LANE_COMPUTE, current = name, 0);
    return ended;
}

static long long microseconds(const Mark *m) {
    return 1e6 * device_seconds_between(origin, m->stamp);
}

static void print_events(FILE *file) {
    static const char *const label =
        "%s\n{\"ph\":\"M\",\"name\":\"%s_name\",\"pid\":%d,\"tid\":%d,\"args\":{\"name\":\"%s\"}}";
    // Ids count from 1 and never repeat, as those of a real system, which viewers expect.
    int pid = 2 * world.rank + 1, tids[] = {pid, pid + 1, 2 * world.size + world.rank + 1};
    fprintf(file, label, world.rank ? "," : "{\"traceEvents\":[", "process", pid, pid,
            text_of("rank %d", world.rank).text);
    fprintf(file, label, ",", "thread", pid, tids[LANE_COMPUTE], "compute");
    fprintf(file, label, ",", "thread", pid, tids[LANE_TRANSFER], "transfer");
    if (copies) fprintf(file, label, ",", "thread", pid, tids[LANE_COPY], "copy");
    for (const Mark *m = marks, *last = marks + mark_count - 1; m < last; m++) {
        if (!m->name) continue;
        const Mark *next = m + 1;
        while (next < last && next->lane != m->lane) next++;
        fprintf(file, ",\n{\"ph\":\"X\",\"name\":\"%s\",\"pid\":%d,\"tid\":%d,", m->name, pid,
                tids[m->lane]);
        if (m->bytes) fprintf(file, "\"args\":{\"bytes\":%zu},", m->bytes);
        fprintf(file, "\"ts\":%lld,\"dur\":%lld}", microseconds(m),
                microseconds(next) - microseconds(m));
    }
    if (world.rank == world.size - 1) fputs("\n]}\n", file);
}

// Each rank makes its part of the text, and rank 0 joins them.
const char *trace_write(const char *path) {
    char *mine = NULL;
    size_t size, most = 0;
    FILE *file = open_memstream(&mine, &size);
    if (file) print_events(file);
    if (!file || fclose(file)) crash("out of host memory for the trace");
    size_t *sizes = ranks_gather(&size, sizeof size, ALL_HOSTS);
    for (int rank = 0; rank < world.size; rank++) most = MAX(most, sizes[rank]);
    char *all = ranks_gather(mine = host_resize(mine, most, 1), most, ALL_HOSTS);
    file = world.rank == 0 ? fopen(path, "w") : NULL;
    for (int rank = 0; file && rank < world.size; rank++)
        fwrite(all + rank * most, 1, sizes[rank], file);
    const char *error = os_problem(file ? ferror(file) | fclose(file) : world.rank == 0);
    free(mine), free(sizes), free(all);
    return error;
}
