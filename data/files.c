// Finds the files behind a flag's paths.
#include <errno.h>
#include <fnmatch.h>
#include <fts.h>
#include <glob.h>

#include "data/tokens.h"

static NORETURN void unreadable(const char *flag, const char *path, int error_number) {
    refuse("%s %s cannot be read: %s; check the path and its permissions%s", flag, path,
           strerror(error_number),
           text_if(!strcmp(flag, "--val-data"), ", or give --val-data none"));
}

typedef struct {
    const char *flag;
    Paths found;
    int argument;
    json_t *taken; // for each file's identity, the argument that first led to it
    json_t *names; // the paths in `found`
    bool any;      // has this argument led to anything, even to what is passed over?
} Search;

bool belongs_to_run(const char *path) {
    const char *name = basename(path);
    return !fnmatch("@(run.json|?(old-)log?(-+([0-9])).jsonl|latest|step-+([0-9])|diverged-+([0-9])"
                    "|tensorboard|needle.@(json|svg))",
                    name, FNM_EXTMATCH) &&
           path_exists(text_of("%.*s.lock", (int)(name - path), path).text);
}

Text path_beside(const char *path, const char *suffix, const char *other) {
    int stem = (int)strlen(path) - (int)strlen(suffix);
    if (stem < 0 || strcmp(path + stem, suffix) != 0) return (Text){""};
    return text_of("%.*s%s", stem, path, other);
}

// What Megatron and datatrove write beside their tokens.
static bool is_index(const char *path) {
    return path_exists(path_beside(path, ".idx", ".bin").text) ||
           path_exists(path_beside(path, ".ds.index", ".ds").text) ||
           path_exists(path_beside(path, ".ds.metadata", ".ds").text);
}

// A file that two arguments lead to is read once. But several links to it inside one folder or glob
// are taken to be on purpose, and repeat it.
static void add_file(Search *s, const FTSENT *file) {
    Text identity = file_identity(file->fts_statp);
    const json_t *first = json_object_get(s->taken, identity.text);
    if (is_index(file->fts_path) || (first && json_integer_value(first) != s->argument)) return;
    if (json_object_get(s->names, file->fts_path)) return; // as in the glob {a,a*}
    json_object_set_new(s->taken, identity.text, json_integer(s->argument));
    json_object_set_new_nocheck(s->names, file->fts_path, json_true());
    APPEND(s->found.paths, s->found.count) = strdup(file->fts_path);
}

static void add_tree(Search *s, char *root) {
    const char *flag = s->flag;
    FTS *tree = fts_open((char *[]){root, NULL}, FTS_LOGICAL | FTS_NOCHDIR, NULL);
    if (!tree) unreadable(flag, root, errno);
    for (FTSENT *entry = fts_read(tree); entry; entry = fts_read(tree)) {
        const char *path = entry->fts_path;
        bool hidden = entry->fts_level > 0 && entry->fts_name[0] == '.';
        s->any |= !hidden && entry->fts_info != FTS_D && entry->fts_info != FTS_DP;
        if (hidden || belongs_to_run(path)) {
            fts_set(tree, entry, FTS_SKIP);
            continue;
        }
        switch (entry->fts_info) {
        case FTS_F: add_file(s, entry); break;
        case FTS_D:
            if (path_exists(path_in(path, "train/.").text) &&
                path_exists(path_in(path, "val/.").text))
                refuse("%s %s holds both train and val; give its train folder to --data and its "
                       "val folder to --val-data",
                       flag, path);
            break;
        case FTS_DP:        // a folder again, on the way out
        case FTS_DC: break; // a link to a folder above, whose files are found anyway
        case FTS_SLNONE: refuse("%s %s is a link to nothing; mend or remove it", flag, path);
        case FTS_DEFAULT: refuse("%s %s is a pipe or a device; give a regular file", flag, path);
        default: unreadable(flag, path, entry->fts_errno);
        }
    }
    if (errno) unreadable(flag, root, errno);
    fts_close(tree);
}

// A name that exists is taken as it is, even if it looks like a glob.
static void add_matches(Search *s, char *path) {
    if (path_exists(path) || !strpbrk(path, "*?[{~")) {
        bool prefix = !path_exists(path) && path_exists(path_beside(path, "", ".idx").text);
        Text megatron = path_beside(path, "", ".bin"); // which names its pairs by their prefix
        add_tree(s, prefix ? megatron.text : path);
        return;
    }
    glob_t matches;
    if (glob(path, GLOB_BRACE | GLOB_TILDE, NULL, &matches))
        refuse("%s %s matches no file; check the path", s->flag, path);
    for (size_t i = 0; i < matches.gl_pathc; i++) add_tree(s, matches.gl_pathv[i]);
    globfree(&matches);
}

static int by_name(const void *a, const void *b) {
    return strcmp(*(char *const *)a, *(char *const *)b);
}

Paths files_find(const char *flag, Paths given) {
    Search s = {.flag = flag, .taken = json_object(), .names = json_object()};
    for (; s.argument < given.count; s.argument++) {
        char *path = given.paths[s.argument];
        s.any = belongs_to_run(path);
        add_matches(&s, path);
        if (!s.any) refuse("%s %s is an empty folder; give one with data files", flag, path);
    }
    json_decref(s.taken);
    json_decref(s.names);
    if (s.found.count) qsort(s.found.paths, s.found.count, sizeof *s.found.paths, by_name);
    return s.found;
}
