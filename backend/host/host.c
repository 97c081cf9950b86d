#include <ctype.h>
#include <errno.h>
#include <fnmatch.h>
#include <stdarg.h>
#include <sys/resource.h>

#include "backend/host/ranks.h"

void *host_alloc(size_t count, size_t size) {
    void *memory = calloc(MAX(count, 1), size);
    if (!memory) crash("out of host memory: cannot allocate %zu times %zu bytes", count, size);
    return memory;
}

void *host_resize(void *array, size_t count, size_t size) {
    array = reallocarray(array, MAX(count, 1), size);
    if (!array) crash("out of host memory: cannot allocate %zu times %zu bytes", count, size);
    return array;
}

// The room doubles whenever the count reaches a power of two.
void *host_append(void *array_pointer, int *count, size_t size) {
    char *array;
    memcpy(&array, array_pointer, sizeof array);
    if ((*count & (*count - 1)) == 0) array = host_resize(array, 2 * (size_t)*count, size);
    memcpy(array_pointer, &array, sizeof array);
    (*count)++;
    return array + (*count - 1) * size;
}

Text text_of(const char *format, ...) {
    Text t;
    va_list args;
    va_start(args, format);
    vsnprintf(t.text, sizeof t.text, format, args);
    va_end(args);
    return t;
}

Text quoted(const char *word) {
    bool plain = *word, lines = false;
    for (const char *c = word; *c; c++) {
        plain &= isalnum((uint8_t)*c) || strchr("%+,-./:=@_", *c);
        lines |= (uint8_t)*c < ' ';
    }
    if (plain) return text_of("%s", word);
    Text t = text_of("%s'", lines ? "$" : "");
    for (const char *c = word; *c; c++) {
        if (lines && ((uint8_t)*c < ' ' || strchr("'\\", *c)))
            t = text_of("%s\\%03o", t.text, *c);
        else if (*c == '\'')
            t = text_of("%s'\\''", t.text);
        else
            t = text_of("%s%c", t.text, *c);
    }
    return text_of("%s'", t.text);
}

// With three significant digits.
static Text scaled(double x, double base, const char *const units[6]) {
    int unit = 0;
    for (; x >= 999.5 && unit < 5; unit++) x /= base;
    if (unit == 0 || x >= 99.95) return text_of("%.0f%s", x, units[unit]);
    return text_of("%.*f%s", x < 9.995 ? 2 : 1, x, units[unit]);
}

Text bytes_text(double bytes) {
    return scaled(bytes, 1024, (const char *[]){" B", " KiB", " MiB", " GiB", " TiB", " PiB"});
}

Text count_text(double count) {
    return scaled(count, 1000, (const char *[]){"", "k", "M", "G", "T", "P"});
}

const char *keep_problem(const char *text) {
    static Text line;
    line = text_of("%s", text);
    for (char *c = line.text; *c; c++)
        if ((unsigned char)*c < ' ') *c = '?'; // a name may hold anything
    return line.text;
}

const char *os_problem(bool failed) { return failed ? strerror(errno) : NULL; }

double seconds_on(clockid_t clock) {
    struct timespec now;
    clock_gettime(clock, &now);
    return now.tv_sec + now.tv_nsec * 1e-9;
}

double system_number(const char *path, const char *key, double otherwise) {
    FILE *file = fopen(path, "r");
    if (!file) return otherwise;
    char line[256];
    double value = otherwise;
    while (fgets(line, sizeof line, file))
        if (!strncmp(line, key, strlen(key)) && sscanf(line + strlen(key), "%lf", &value)) break;
    fclose(file);
    return value;
}

// How each version of control groups names its folder, its limit, and the memory in use.
typedef struct {
    const char *root, *limit, *used;
} Groups;

// A container or a batch job may have a limit of its own, on its control group or one above it.
static double free_in_group(Groups g, char *group) {
    double room = 1e18;
    for (char *end = strchr(group, '\n'); end; end = strrchr(group, '/')) {
        *end = 0;
        double limit = system_number(text_of("%s%s/%s", g.root, group, g.limit).text, "", 1e18);
        double used = system_number(text_of("%s%s/memory.stat", g.root, group).text, g.used, 0);
        room = fmin(room, limit - used);
    }
    return room;
}

static double free_in_groups(void) {
    const Groups first = {"/sys/fs/cgroup/memory", "memory.limit_in_bytes", "total_rss "};
    const Groups second = {"/sys/fs/cgroup", "memory.max", "anon "};
    double room = 1e18;
    char line[PATH_MAX];
    FILE *groups = fopen("/proc/self/cgroup", "r");
    while (groups && fgets(line, sizeof line, groups)) {
        if (!strncmp(line, "0::", 3))
            room = fmin(room, free_in_group(second, line + 3));
        else if (!fnmatch("+([0-9]):?(*,)memory?(,*):/*", line, FNM_EXTMATCH))
            room = fmin(room, free_in_group(first, strchr(line, '/')));
    }
    if (groups) fclose(groups);
    return room;
}

// What a limit of ulimit leaves to this process.
static double free_under(int resource, const char *used) {
    struct rlimit limit = {RLIM_INFINITY, RLIM_INFINITY};
    getrlimit(resource, &limit);
    return limit.rlim_cur - 1024 * system_number("/proc/self/status", used, 0);
}

size_t host_free_bytes(void) {
    return fmax(
        fmin(1024 * system_number("/proc/meminfo", "MemAvailable:", 1e12), free_in_groups()), 0);
}

double host_free_addresses(void) {
    return fmin(free_under(RLIMIT_AS, "VmSize:"), free_under(RLIMIT_DATA, "VmData:"));
}

static bool is_installed(void) { return !strcmp(program_invocation_short_name, "context-train"); }
const char *prepare_command(void) { return is_installed() ? "context-prepare" : "data/prepare.py"; }
const char *export_command(void) { return is_installed() ? "context-export" : "scripts/export"; }
