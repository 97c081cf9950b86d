// Host memory, short texts and the clock.
#pragma once
#include <linux/limits.h>
#include <time.h>

#include "backend/host/common.h"

void *host_alloc(size_t count, size_t size);               // zeroed memory, or a crash
void *host_resize(void *array, size_t count, size_t size); // likewise, but not zeroed
// Adds an element to an array that began empty, as in APPEND(list, count) = x.
#define APPEND(array, count) (*(__typeof__(array))host_append(&(array), &(count), sizeof *(array)))
void *host_append(void *array_pointer, int *count, size_t size);

// Passed by value, so text_of(...).text lasts for the statement that it stands in.
typedef struct {
    char text[2 * PATH_MAX];
} Text;
PRINTF_LIKE(1) Text text_of(const char *format, ...);
#define text_if(condition, ...) ((condition) ? text_of(__VA_ARGS__).text : "")
Text quoted(const char *word);     // as a shell reads it back, and on one line
const char *prepare_command(void); // data/prepare.py, as an installed or a built program knows it
const char *export_command(void);  // likewise, scripts/export
Text bytes_text(double bytes);     // "1.50 GiB"
Text count_text(double count);     // "1.50G"
static inline const char *plural(int64_t count) { return count == 1 ? "" : "s"; }

// A function that can fail, and leaves the decision to its caller, returns NULL or a problem: one
// line that says what is wrong, valid until the next. `a() ?: b()` gives the first problem.
#define problem(...) keep_problem(text_of(__VA_ARGS__).text)
const char *keep_problem(const char *text);
const char *os_problem(bool failed); // errno's, if a system call failed

double seconds_on(clockid_t clock);
#define seconds_now() seconds_on(CLOCK_MONOTONIC)

size_t host_free_bytes(void);     // for all of this host's ranks together
double host_free_addresses(void); // what ulimit -v and -d leave to this process
// The number after `key` at the start of a line of a file, or `otherwise`.
double system_number(const char *path, const char *key, double otherwise);
