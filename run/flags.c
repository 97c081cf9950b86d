#include <ctype.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "run/options.h"

enum { LONGEST_NAME = 32 };

// ---- Names ----

// Levenshtein distance from a real name to what was typed.
static int edit_distance(const char *name, const char *typed, int typed_length) {
    int length = strlen(name), row[LONGEST_NAME + 1] = {0};
    for (int i = 0; i <= length; i++) row[i] = i;
    for (int j = 0; j < typed_length; j++) {
        int diagonal = row[0]++;
        for (int i = 1; i <= length; i++) {
            int change = diagonal + (name[i - 1] != tolower((unsigned char)typed[j]));
            diagonal = row[i];
            row[i] = MIN(change, MIN(row[i], row[i - 1]) + 1);
        }
    }
    return row[length];
}

// `word` is as typed, with its dashes, up to `length`.
static const Flag *find_flag(const char *word, int length) {
    int dashes = strspn(word, "-"), least = INT32_MAX;
    const char *typed = word + dashes, *nearest = "help";
    for (const Flag *f = FLAGS; f->help; f++) {
        if (!f->name) continue;
        int size = strlen(f->name), shared = MIN(size, length - dashes);
        bool same_start = shared >= 2 && !strncmp(f->name, typed, shared);
        if (dashes == 2 && same_start && size == length - dashes) return f;
        // "--batch-size" and "--val" are near a real flag, however many letters differ.
        int edits = edit_distance(f->name, typed, length - dashes);
        int distance = same_start ? MIN(100 * edits, 200 + edits) : 100 * edits;
        if (distance < least) least = distance, nearest = f->name;
    }
    refuse("unknown flag %.*s; the nearest is --%s, and --help lists them all", length, word,
           nearest);
}

const Flag *flag_named(const char *name) {
    return find_flag(text_of("--%s", name).text, 2 + strlen(name));
}

// ---- Values ----

static double parse_number(const Flag *f, const char *text) {
    char *end;
    double x = strtod(text, &end);
    bool has_digits = end != text, whole = f->kind != F_NUMBER;
    if (f->kind == F_TOKENS && *end && strchr("kKmM", *end))
        x *= tolower(*end++) == 'k' ? 1 << 10 : 1 << 20;
    if (has_digits && !*end && x >= f->min && x <= f->max && (!whole || x == floor(x))) return x;
    if (!whole)
        refuse("--%s takes a number from %g to %g, not '%s'", f->name, f->min, f->max, text);
    refuse("--%s takes a whole number from %.0f to %.0f%s, not '%s'", f->name, f->min, f->max,
           f->kind == F_TOKENS ? ", with k or M if you like" : "", text);
}

Text flag_choice(const Flag *f, int index) {
    const char *word = f->value;
    while (index > 0 && *word) index -= *word++ == '|';
    return text_of("%.*s", (int)strcspn(word, "|"), word);
}

static int parse_choice(const Flag *f, const char *text) {
    for (int i = 0; flag_choice(f, i).text[0]; i++)
        if (!strcasecmp(flag_choice(f, i).text, text)) return i;
    refuse("--%s takes one of %s, not '%s'", f->name, f->value, text);
}

static void set_value(Options *o, const Flag *f, const char *text) {
    void *field = (char *)o + f->offset;
    switch (f->kind) {
    case F_SWITCH: *(bool *)field = true; break;
    case F_INT:
    case F_TOKENS: *(int *)field = parse_number(f, text); break;
    case F_INT64: *(int64_t *)field = parse_number(f, text); break;
    case F_NUMBER: *(double *)field = parse_number(f, text); break;
    case F_CHOICE: *(int *)field = parse_choice(f, text); break;
    default: *(const char **)field = text;
    }
}

// Takes a flag and its values from words[0] on, which end with NULL. Returns what follows them.
static char **take_flag(Options *o, char **words) {
    char *word = strcmp(*words, "-h") ? *words : "--help";
    if (word[0] != '-')
        refuse("unexpected argument '%s'; values follow their flag, as in --data FILE", word);
    int length = strcspn(word, "=");
    const Flag *f = find_flag(word, length);
    if (o->given[f - FLAGS] && f == flag_named("data"))
        refuse("--data is given twice; for several files give a folder, a glob, or all of them "
               "after one --data");
    o->given[f - FLAGS] = true;
    bool joined = word[length], apart = !joined && f->kind != F_SWITCH; // where is its value?
    if (joined && f->kind == F_SWITCH) refuse("--%s takes no value; give the flag alone", f->name);
    if (joined) *words += length + 1; // so that a list of paths can start here
    words += apart;
    if (!*words || !**words || (apart && !strncmp(*words, "--", 2)))
        refuse("--%s needs a value: --%s %s", f->name, f->name, f->value);

    int count = 1;
    while (f->kind == F_PATHS && words[count] && words[count][0] != '-') count++;
    if (f->kind == F_PATHS)
        *(Paths *)((char *)o + f->offset) = (Paths){words, count};
    else
        set_value(o, f, *words);
    return words + count;
}

static void print_help(const char *program) {
    say("usage: [mpirun -np RANKS] %s --data PATH [FLAGS]\n\nFlags take `--flag value` or "
        "`--flag=value`, and defaults are in brackets. Token counts take k and M: 32k.",
        program);
    for (const Flag *f = FLAGS; f->help; f++) {
        if (!f->name) say("\n%s", f->help);
        if (!f->name) continue;
        int described = f->fallback[0] == '(', length = strlen(f->fallback) - 2 * described;
        say("  %-34s  %s [%.*s]", text_of("--%s %s", f->name, f->value).text, f->help, length,
            f->fallback + described);
    }
}

void flags_parse(Options *o, int argc, char **argv) {
    for (const Flag *f = FLAGS; f->help; f++)
        if (f->name && f->fallback[0] != '(') set_value(o, f, f->fallback);
    for (char **words = argv + 1; words < argv + argc;) words = take_flag(o, words);
    if (o->version) say("context.c %s (%s)", VERSION, backend.name);
    if (o->help) print_help(argv[0]);
    if (o->help || o->version) ranks_exit(0);
}
