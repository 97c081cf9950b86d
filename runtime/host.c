#include <ctype.h>
#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "runtime/ranks.h"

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
    for (const char *c = word; *c; c++)
        t = lines && ((uint8_t)*c < ' ' || strchr("'\\", *c)) ? text_of("%s\\%03o", t.text, *c)
            : *c == '\''                                      ? text_of("%s'\\''", t.text)
                                                              : text_of("%s%c", t.text, *c);
    return text_of("%s'", t.text);
}

const char *keep_problem(const char *text) {
    static Text line;
    line = text_of("%s", text);
    for (char *c = line.text; *c; c++)
        if ((unsigned char)*c < ' ') *c = '?'; // a name may hold anything
    return line.text;
}

const char *os_problem(bool failed) { return failed ? strerror(errno) : NULL; }

double seconds_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + now.tv_nsec * 1e-9;
}
