// Finds the files behind a flag's paths.
#include <errno.h>
#include <fts.h>
#include <glob.h>
#include <stdlib.h>
#include <string.h>

#include "data/tokens.h"

static NORETURN void unreadable(const char *flag, const char *path, int error_number) {
    refuse("%s %s cannot be read: %s; check the path and its permissions", flag, path,
           strerror(error_number));
}

static void add_tree(Paths *found, const char *flag, char *root) {
    FTS *tree = fts_open((char *[]){root, NULL}, FTS_LOGICAL | FTS_NOCHDIR, NULL);
    if (!tree) unreadable(flag, root, errno);
    for (FTSENT *entry; (entry = fts_read(tree));) {
        const char *path = entry->fts_path;
        if (entry->fts_level > 0 && entry->fts_name[0] == '.') {
            fts_set(tree, entry, FTS_SKIP);
            continue;
        }
        switch (entry->fts_info) {
        case FTS_F: APPEND(found->paths, found->count) = strdup(path); break;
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
static void add_matches(Paths *found, const char *flag, char *path) {
    if (path_exists(path) || !strpbrk(path, "*?[{~")) {
        add_tree(found, flag, path);
        return;
    }
    glob_t matches;
    if (glob(path, GLOB_BRACE | GLOB_TILDE, NULL, &matches))
        refuse("%s %s matches no file; check the path", flag, path);
    for (size_t i = 0; i < matches.gl_pathc; i++) add_tree(found, flag, matches.gl_pathv[i]);
    globfree(&matches);
}

static int by_name(const void *a, const void *b) {
    return strcmp(*(char *const *)a, *(char *const *)b);
}

Paths files_find(const char *flag, Paths given) {
    Paths found = {0};
    for (int i = 0; i < given.count; i++) {
        int before = found.count;
        add_matches(&found, flag, given.paths[i]);
        if (found.count == before)
            refuse("%s %s is an empty folder; give one with data files", flag, given.paths[i]);
    }
    if (found.count) qsort(found.paths, found.count, sizeof *found.paths, by_name);
    int kept = 0;
    for (int i = 0; i < found.count; i++) {
        if (kept && !strcmp(found.paths[i], found.paths[kept - 1]))
            free(found.paths[i]);
        else
            found.paths[kept++] = found.paths[i];
    }
    found.count = kept;
    return found;
}
