#include "data/files.h"

#include <errno.h>
#include <fts.h>
#include <glob.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "runtime/ranks.h"

// The lowest rank with an error prints it. If that is not rank 0, the hosts see different files.
void files_refuse(const char *flag, const char *path, const char *problem) {
    if (world.rank == 0) refuse("%s %s %s", flag, path, problem);
    refuse("on host %s (rank %d), %s %s %s", world.host, world.rank, flag, path, problem);
}

void files_refuse_unreadable(const char *flag, const char *path, int error_number) {
    char problem[256];
    snprintf(problem, sizeof problem, "cannot be read: %s; check the path and its permissions",
             strerror(error_number));
    files_refuse(flag, path, problem);
}

static void add_file(Paths *found, const char *path) {
    if ((found->count & (found->count - 1)) == 0) { // full at every power of two
        char **more = host_alloc(2 * (size_t)found->count, sizeof *more);
        if (found->count) memcpy(more, found->paths, found->count * sizeof *more);
        free(found->paths);
        found->paths = more;
    }
    size_t bytes = strlen(path) + 1;
    found->paths[found->count++] = memcpy(host_alloc(bytes, 1), path, bytes);
}

static bool has_folder(const char *parent, const char *name) {
    char path[PATH_MAX];
    struct stat status;
    snprintf(path, sizeof path, "%s/%s", parent, name);
    return !stat(path, &status) && S_ISDIR(status.st_mode);
}

static void add_tree(Paths *found, const char *flag, char *root) {
    FTS *tree = fts_open((char *[]){root, NULL}, FTS_LOGICAL | FTS_NOCHDIR, NULL);
    if (!tree) files_refuse_unreadable(flag, root, errno);
    for (FTSENT *entry; (entry = fts_read(tree));) {
        const char *path = entry->fts_path;
        if (entry->fts_level > 0 && entry->fts_name[0] == '.') {
            fts_set(tree, entry, FTS_SKIP);
            continue;
        }
        switch (entry->fts_info) {
        case FTS_F: add_file(found, path); break;
        case FTS_D:
            if (has_folder(path, "train") && has_folder(path, "val"))
                files_refuse(flag, path,
                             "holds both train and val; give its train folder to --data and its "
                             "val folder to --val-data");
            break;
        case FTS_DP:        // a folder again, on the way out
        case FTS_DC: break; // a link to a folder above, whose files are found anyway
        case FTS_SLNONE: files_refuse(flag, path, "is a link to nothing; mend or remove it");
        case FTS_DEFAULT: files_refuse(flag, path, "is a pipe or a device; give a regular file");
        default: files_refuse_unreadable(flag, path, entry->fts_errno);
        }
    }
    if (errno) files_refuse_unreadable(flag, root, errno);
    fts_close(tree);
}

// A name that exists is taken as it is, even if it looks like a glob.
static void add_matches(Paths *found, const char *flag, char *path) {
    struct stat status;
    if (!lstat(path, &status) || !strpbrk(path, "*?[{~")) {
        add_tree(found, flag, path);
        return;
    }
    glob_t matches;
    if (glob(path, GLOB_BRACE | GLOB_TILDE, NULL, &matches))
        files_refuse(flag, path, "matches no file; check the path");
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
            files_refuse(flag, given.paths[i], "is an empty folder; give one with data files");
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
