// The command line. One table drives parsing, --help, run.json and what a resume may change.
#pragma once
#include "run/setup/options.h"

typedef enum {
    F_SWITCH,  // sets a bool
    F_INT,     // an int
    F_TOKENS,  // an int, which may be written with k or M
    F_INT64,   // an int64_t
    F_NUMBER,  // a double
    F_CHOICE,  // an int, to the index of a word in `value`, "a|b|c"
    F_TEXT,    // a const char *
    F_PATHS,   // PathLists
    F_BITWISE, // Bitwise
    F_EXIT,    // nothing: flags_parse answers it, and exits
} FlagKind;

// On --resume, a setting may change freely, with a notice, or not at all. If it is not given, it
// keeps the run's value, unless it is for ONE_START only.
typedef enum { FREE, NOTED, FIXED, ONE_START, UNRECORDED } Policy;

// A row with only `help` is a heading, and an empty row ends the table.
typedef struct {
    const char *name, *value;
    FlagKind kind;
    size_t offset; // in Options
    double min, max;
    Policy policy;
    const char *fallback; // parsed as the default, unless it is in parentheses
    const char *help;
} Flag;
extern const Flag FLAGS[];

// Returns the flags that are given, as in {"steps": "9", "resume": true, "data": [["a", "b"]]}.
json_t *flags_parse(int argc, char **argv);
// Finds --timeout alone, and refuses nothing, since it is needed before the ranks have met.
int flags_timeout(int argc, char **argv);
Options flags_read(json_t *given); // with the table's defaults for the rest, and nothing settled
bool flag_given(const Options *o, const char *name);

Text flag_choice(const char *name, int index);                    // empty past the last
bool numbers_parse(double *numbers, int count, const char *text); // just `count`, as in 3,2?
