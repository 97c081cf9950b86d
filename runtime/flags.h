// A table of flags drives parsing, --help and run.json, so that the three cannot disagree.
#pragma once
#include <jansson.h>

#include "runtime/common.h"

// Files, folders or globs, as given. The shell may have expanded one glob into many.
typedef struct {
    char **paths;
    int count;
} Paths;

// What a flag sets: a bool; an int; an int that takes k and M; an int64_t; a double; an int that
// counts the words of `value`, "a|b|c"; a const char *; Paths.
typedef enum { F_SWITCH, F_INT, F_TOKENS, F_INT64, F_NUMBER, F_CHOICE, F_TEXT, F_PATHS } FlagKind;

#define NOWHERE SIZE_MAX

// A row with only `help` is a heading, and an empty row ends the table.
typedef struct {
    const char *name, *value;
    FlagKind kind;
    size_t offset; // in the struct that is filled, or NOWHERE
    double min, max;
    const char *fallback; // parsed as the default, unless it is in parentheses
    const char *help;
} Flag;

void flags_set_defaults(void *into, const Flag *table);
// Refuses bad flags. Returns the flags_bit of every flag that was given.
uint64_t flags_parse(void *into, const Flag *table, int argc, char **argv);
uint64_t flags_bit(const Flag *table, const char *name);
void flags_print_help(const Flag *table);
json_t *flags_to_json(const void *from, const Flag *table); // null for a number below its min
