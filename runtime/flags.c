#include "runtime/flags.h"

#include <ctype.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "runtime/ranks.h"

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
static const Flag *find_flag(const Flag *table, const char *word, int length) {
    int dashes = strspn(word, "-"), least = INT32_MAX;
    const char *typed = word + dashes, *nearest = "help";
    for (const Flag *f = table; f->help; f++) {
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

// The index-th word of "a|b|c", which is *length long; or NULL.
static const char *choice_at(const char *words, int index, int *length) {
    for (; index > 0; index--) {
        words = strchr(words, '|');
        if (!words++) return NULL;
    }
    *length = strcspn(words, "|");
    return words;
}

static int parse_choice(const Flag *f, const char *text) {
    const char *word;
    for (int i = 0, length; (word = choice_at(f->value, i, &length)); i++)
        if (!strncasecmp(word, text, length) && !text[length]) return i;
    refuse("--%s takes one of %s, not '%s'", f->name, f->value, text);
}

static void set_value(void *into, const Flag *f, const char *text) {
    void *field = (char *)into + f->offset;
    switch (f->kind) {
    case F_INT:
    case F_TOKENS: *(int *)field = parse_number(f, text); break;
    case F_INT64: *(int64_t *)field = parse_number(f, text); break;
    case F_NUMBER: *(double *)field = parse_number(f, text); break;
    case F_CHOICE: *(int *)field = parse_choice(f, text); break;
    default: *(const char **)field = text;
    }
}

void flags_set_defaults(void *into, const Flag *table) {
    for (const Flag *f = table; f->help; f++)
        if (f->name && f->fallback[0] != '(') set_value(into, f, f->fallback);
}

static bool is_flag(const char *word) { return !strncmp(word, "--", 2); }

uint64_t flags_bit(const Flag *table, const char *name) {
    for (const Flag *f = table; f->help; f++)
        if (f->name && !strcmp(f->name, name)) return (uint64_t)1 << (f - table);
    abort();
}

uint64_t flags_parse(void *into, const Flag *table, int argc, char **argv) {
    uint64_t given = 0;
    for (int i = 1; i < argc; i++) {
        char *word = argv[i];
        if (word[0] != '-')
            refuse("unexpected argument '%s'; values follow their flag, as in --data FILE", word);
        int length = strcspn(word, "=");
        const Flag *f =
            !strcmp(word, "-h") ? find_flag(table, "--help", 6) : find_flag(table, word, length);
        given |= flags_bit(table, f->name);
        if (f->offset == NOWHERE) continue;
        void *field = (char *)into + f->offset;
        if (f->kind == F_SWITCH) {
            if (word[length]) refuse("--%s takes no value; give the flag alone", f->name);
            *(bool *)field = true;
            continue;
        }
        if (word[length])
            argv[i] += length + 1; // so that a list of paths can start here
        else
            i++;
        if (i == argc || !argv[i][0] || (!word[length] && is_flag(argv[i])))
            refuse("--%s needs a value: --%s %s", f->name, f->name, f->value);
        if (f->kind != F_PATHS) {
            set_value(into, f, argv[i]);
            continue;
        }
        Paths *list = field;
        if (list->count && !strcmp(f->name, "data"))
            refuse("--data is given twice; for several files give a folder, a glob, or all of them "
                   "after one --data");
        *list = (Paths){argv + i, 1};
        for (; i + 1 < argc && argv[i + 1][0] != '-'; i++) list->count++;
    }
    return given;
}

// ---- Output ----

void flags_print_help(const Flag *table) {
    for (const Flag *f = table; f->help; f++) {
        if (!f->name) {
            say("\n%s", f->help);
            continue;
        }
        char usage[64];
        snprintf(usage, sizeof usage, "--%s %s", f->name, f->value);
        int described = f->fallback[0] == '(', length = strlen(f->fallback) - 2 * described;
        say("  %-35s %s [%.*s]", usage, f->help, length, f->fallback + described);
    }
}

// JSON must be UTF-8, and a file's name need not be.
static json_t *path_json(const char *path) {
    json_t *text = json_string(path);
    return text ? text : json_string("(not UTF-8)");
}

static json_t *value_json(const void *field, const Flag *f) {
    switch (f->kind) {
    case F_SWITCH: return json_boolean(*(const bool *)field);
    case F_INT:
    case F_TOKENS:
        return *(const int *)field < f->min ? json_null() : json_integer(*(const int *)field);
    case F_INT64: return json_integer(*(const int64_t *)field);
    case F_NUMBER: return json_real(*(const double *)field);
    case F_TEXT: return *(char *const *)field ? path_json(*(char *const *)field) : json_null();
    case F_CHOICE: {
        int length = 0;
        const char *word = choice_at(f->value, *(const int *)field, &length);
        return json_stringn(word, length);
    }
    default: {
        const Paths *list = field;
        json_t *paths = list->count ? json_array() : json_null();
        for (int i = 0; i < list->count; i++)
            json_array_append_new(paths, path_json(list->paths[i]));
        return paths;
    }
    }
}

json_t *flags_to_json(const void *from, const Flag *table) {
    json_t *object = json_object();
    for (const Flag *f = table; f->help; f++) {
        if (!f->name || f->offset == NOWHERE) continue;
        char key[LONGEST_NAME];
        snprintf(key, sizeof key, "%s", f->name);
        for (char *dash; (dash = strchr(key, '-'));) *dash = '_';
        json_object_set_new(object, key, value_json((const char *)from + f->offset, f));
    }
    return object;
}
