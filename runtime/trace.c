#include "runtime/trace.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "runtime/ranks.h"

typedef struct {
    Lane lane;
    const char *name;
    size_t bytes;
    Stamp stamp;
} Mark;

// A mark as it travels to rank 0. An empty name is an idle lane.
typedef struct {
    Lane lane;
    char name[28];
    size_t bytes;
    double start, end; // seconds
} Interval;

bool trace_on;
static const char *path;
static Stamp origin;
static Mark *marks;
static size_t mark_count, mark_room;
static const char *computing; // the compute lane's span

static FILE *open_file(const char *mode, void (*error)(const char *, ...)) {
    FILE *file = fopen(path, mode);
    if (!file) error("cannot write --trace %s: %s", path, strerror(errno));
    return file;
}

void trace_open(const char *file_name) {
    path = file_name;
    if (world.rank == 0) {
        bool existed = access(path, F_OK) == 0;
        fclose(open_file("a", refuse));
        if (!existed) unlink(path); // the run may not get as far as its last step
    }
    ranks_agree();
}

// Hosts share no clock, so every rank counts from the same barrier.
void trace_start(void) {
    ranks_agree();
    origin = device_stamp(LANE_COMPUTE);
    trace_on = true;
}

void trace_mark(Lane lane, const char *name, size_t bytes_sent) {
    if (mark_count == mark_room) {
        mark_room = 2 * mark_room + 256;
        Mark *grown = realloc(marks, mark_room * sizeof *marks);
        if (!grown) crash("out of host memory for --trace");
        marks = grown;
    }
    marks[mark_count++] = (Mark){lane, name, bytes_sent, device_stamp(lane)};
    if (lane == LANE_COMPUTE) computing = name;
}

const char *trace_wait(void) {
    const char *interrupted = computing;
    trace_compute("wait");
    return interrupted;
}

// Returns `room` intervals, the unused ones nameless.
static Interval *to_intervals(size_t room) {
    Interval *intervals = host_alloc(room, sizeof *intervals), *open[2] = {NULL, NULL};
    for (size_t i = 0; i < mark_count; i++) {
        Mark m = marks[i];
        double time = device_seconds_between(origin, m.stamp);
        if (open[m.lane]) open[m.lane]->end = time;
        open[m.lane] = &intervals[i];
        intervals[i] = (Interval){.lane = m.lane, .bytes = m.bytes, .start = time, .end = time};
        snprintf(intervals[i].name, sizeof intervals[i].name, "%s", m.name ? m.name : "");
    }
    return intervals;
}

static void write_file(const Interval *all, size_t per_rank) {
    static const char *const label =
        "%s\n{\"ph\":\"M\",\"name\":\"%s_name\",\"pid\":%d,\"tid\":%d,\"args\":{\"name\":\"%s\"}}";
    FILE *file = open_file("w", fail);
    fputs("{\"traceEvents\":[", file);
    for (int rank = 0; rank < world.size; rank++) {
        // Ids count from 1 and never repeat, as those of a real system, which viewers expect.
        int pid = 2 * rank + 1;
        char name[32];
        snprintf(name, sizeof name, "rank %d", rank);
        fprintf(file, label, rank ? "," : "", "process", pid, pid, name);
        fprintf(file, label, ",", "thread", pid, pid + LANE_COMPUTE, "compute");
        fprintf(file, label, ",", "thread", pid, pid + LANE_TRANSFER, "transfer");
        for (const Interval *s = all + rank * per_rank; s < all + (rank + 1) * per_rank; s++) {
            long long start = s->start * 1e6, end = s->end * 1e6;
            if (!s->name[0]) continue;
            fprintf(file, ",\n{\"ph\":\"X\",\"name\":\"%s\",\"pid\":%d,\"tid\":%d,", s->name, pid,
                    pid + (int)s->lane);
            if (s->bytes) fprintf(file, "\"args\":{\"bytes\":%zu},", s->bytes);
            fprintf(file, "\"ts\":%lld,\"dur\":%lld}", start, end - start);
        }
    }
    fputs("\n]}\n", file);
    if (ferror(file) | fclose(file)) fail("cannot write --trace %s: %s", path, strerror(errno));
}

void trace_stop(void) {
    trace_compute(NULL);
    trace_on = false;
}

void trace_write(void) {
    size_t *counts = ranks_gather(&mark_count, sizeof mark_count), most = 0;
    for (int rank = 0; rank < world.size; rank++) most = MAX(most, counts[rank]);
    Interval *mine = to_intervals(most), *all = ranks_gather(mine, most * sizeof *mine);
    if (world.rank == 0) write_file(all, most);
    ranks_agree();
    free(counts);
    free(mine);
    free(all);
}
