// The folder of --out, which only rank 0 touches. A run may be killed between any two lines of this
// file. So a checkpoint is written, and also taken apart, under a scratch name, and one rename
// makes it appear or vanish.
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <sys/file.h>
#include <unistd.h>

#include "run/out/folder.h"

// Files are changed through the folder's descriptor, since its name may pass to another run's
// folder.
static Text in_out(const Folder *f, const char *name) { return path_in(f->path.text, name); }

// ---- Checkpoints by number ----

static Text step_name(int step) { return text_of("step-%d", step); }
Text folder_checkpoint(const char *out, int step) { return path_in(out, step_name(step).text); }

// The N of step-N, or 0 for any other name.
static int step_named(const char *name) {
    int step = strncmp(name, "step-", 5) ? 0 : strtol(name + 5, NULL, 10);
    return strcmp(name, step_name(step).text) ? 0 : step;
}

// Each N of a step-N in the folder, in rising order, for the caller to free.
static int *list_steps(int *count, const char *out) {
    struct dirent **names = NULL;
    int all = scandir(out, &names, NULL, versionsort);
    if (all < 0 && errno != ENOENT && errno != ENOTDIR)
        refuse("cannot list --out %s: %s", out, strerror(errno));
    int *steps = host_alloc(MAX(all, 0), sizeof *steps);
    *count = 0;
    for (int i = 0; i < all; i++) {
        int step = step_named(names[i]->d_name);
        if (step > 0) steps[(*count)++] = step;
        free(names[i]);
    }
    free(names);
    return steps;
}

int folder_newest(const char *out) {
    int count, *steps = list_steps(&count, out), newest = count ? steps[count - 1] : 0;
    free(steps);
    return newest;
}

static void require_our_folder(const Folder *f) {
    struct stat now;
    bool unread = stat(path_in(f->name, ".lock").text, &now);
    bool gone = unread && (errno == ENOENT || errno == ENOTDIR);
    if (gone || (!unread && (now.st_ino != f->lock.st_ino || now.st_dev != f->lock.st_dev)))
        fail("--out %s was removed, moved or replaced during the run, so nothing more is written "
             "to it; if it was moved, give its new name to --out, with --resume",
             f->name);
}

static Text resume_from(const char *how, int step) {
    return step ? text_of("%s step-%d", how, step) : text_of("start afresh");
}

// Some file systems have no links, and a resume needs none, so a failure is only worth a notice.
void folder_link_latest(const Folder *f) {
    if (!f->writes) return;
    Text link = in_out(f, "latest"), draft = in_out(f, ".latest"), old = {""};
    Text name = step_name(f->saved_step), shown = quoted(path_in(f->name, "latest").text);
    bool is_link = readlink(link.text, old.text, sizeof old.text - 1) >= 0;
    if (is_link ? !step_named(old.text) : errno != ENOENT) {
        say("notice: %s is not a link to a checkpoint, so it stays as it is", shown.text);
    } else if (f->saved_step == 0) {
        unlink(link.text);
    } else if (strcmp(old.text, name.text) != 0) {
        unlink(draft.text);
        const char *error = os_problem(symlink(name.text, draft.text))
                                ?: rename_synced(draft.text, link.text, f->path.text);
        if (error) say("notice: cannot link %s to %s: %s", shown.text, name.text, error);
    }
}

void folder_prune(Folder *f) {
    if (!f->has_saved) return;
    Health *h = &f->health;
    for (Checkpoint *c = health_next_to_remove(h, f->keep); c;
         c = health_next_to_remove(h, f->keep)) {
        Text path = in_out(f, step_name(c->step).text), scratch = in_out(f, ".partial");
        c->removable = checkpoint_is_ours(path.text, c->step); // a file may have been added to it
        if (!c->removable) continue;
        const char *error =
            os_problem(rename(path.text, scratch.text)) ?: remove_folder(scratch.text);
        if (error)
            say("notice: cannot remove %s: %s",
                quoted(folder_checkpoint(f->name, c->step).text).text, error);
        h->count--;
        memmove(c, c + 1, (h->list + h->count - c) * sizeof *c);
    }
    ranks_agree();
}

int folder_next_whole(const Folder *f, int step) {
    int next = 0;
    for (int i = 0; i < f->health.count && !next; i++) {
        int n = f->health.list[i].step;
        if (n > step && !checkpoint_verify(NULL, folder_checkpoint(f->name, n).text, n, true))
            next = n;
    }
    ranks_broadcast(&next, sizeof next);
    return next;
}

Text folder_fall_back(Folder *f) {
    if (!f->writes) return (Text){""};
    require_our_folder(f);
    Text aside = {""};
    int healthy = f->health.healthy_step;
    for (; f->saved_step > healthy; f->saved_step = folder_newest(f->name)) {
        Text from = in_out(f, step_name(f->saved_step).text);
        Text to = in_out(f, text_of("diverged-%d", f->saved_step).text);
        if (checkpoint_is_ours(to.text, f->saved_step)) remove_folder(to.text);
        if (rename_synced(from.text, to.text, f->path.text))
            return text_of(", after moving the checkpoints past step %d out of %s", healthy,
                           f->name);
        aside = text_of(" (later checkpoints are now named diverged-N)");
    }
    folder_link_latest(f);
    return text_of(" with --resume, which will %s%s",
                   resume_from("continue from", f->saved_step).text, aside.text);
}

// ---- Opening ----

static void require_writable(const Folder *f, const char *error) {
    if (error)
        refuse("cannot write to --out %s: %s; choose a folder that you can write to", f->name,
               error);
}

// The kernel drops the lock when its process ends, however that happens.
static void lock_folder(Folder *f) {
    require_writable(f, make_folders(f->name));
    int folder = open(f->name, O_PATH | O_DIRECTORY | O_CLOEXEC);
    require_writable(f, os_problem(folder < 0));
    f->path = text_of("/proc/self/fd/%d", folder);
    int lock = open(in_out(f, ".lock").text, O_RDWR | O_CREAT | O_CLOEXEC, 0666);
    require_writable(f, os_problem(lock < 0 || fstat(lock, &f->lock)));
    if (flock(lock, LOCK_EX | LOCK_NB) == 0) return;
    if (errno == EWOULDBLOCK)
        refuse("--out %s is in use by a live run; stop that one, or choose another folder",
               f->name);
    say("notice: cannot lock %s (%s), so start no second run in it", quoted(f->name).text,
        strerror(errno));
}

// Refuses a folder in which the run would overwrite anything. It may only cut its own log back to
// the step that it resumes from.
static void check_contents(const Folder *f, bool resume, Settings *settings, LogContents log) {
    if (!resume && (f->saved_step || log.bytes))
        refuse(
            "--out %s already holds a run; add --resume to continue it, or choose another folder",
            f->name);
    json_t *recorded;
    bool unread = object_read(&recorded, in_out(f, "run.json").text),
         ours = settings_are_ours(recorded);
    bool other_json =
        !ours && path_exists(in_out(f, "run.json").text) && !(unread && f->saved_step);
    if (other_json || log.foreign || (log.bytes && !ours && !f->saved_step))
        refuse("--out %s has a %s that this program did not write; move it away, or choose another "
               "folder",
               f->name, other_json ? "run.json" : "log.jsonl");
    if (f->saved_step || !log.bytes) return;
    if (log.last_step >= json_integer_value(json_object_get(recorded, "steps")) &&
        !path_exists(in_out(f, ".partial").text))
        refuse("--out %s holds the log of a finished run, but no checkpoint; to start afresh, move "
               "log.jsonl away, or choose another folder",
               f->name);
    settings->saved = recorded;
    settings_compare(settings, FIXED, f->name);
}

void folder_require_whole(json_t **settings, const char *out, int step, bool arrays) {
    Text path = folder_checkpoint(out, step);
    const char *error = checkpoint_verify(settings, path.text, step, arrays);
    if (!error) return;
    int count, *steps = list_steps(&count, out);
    refuse("cannot resume %s: %s. Move that folder out of %s, and --resume will %s", path.text,
           error, out, resume_from("fall back to", count > 1 ? steps[count - 2] : 0).text);
}

static void check_checkpoint(const Folder *f, Settings *settings) {
    Text path = folder_checkpoint(f->name, f->saved_step);
    folder_require_whole(&settings->saved, f->name, f->saved_step, true);
    settings_compare(settings, FIXED, path.text);
    if (!json_object_get(settings->values, "init_hash")) // --init is gone, but its hash stays
        json_object_set(settings->values, "init_hash",
                        json_object_get(settings->saved, "init_hash"));
}

Folder folder_open(OutFlags flags, Settings *settings) {
    Folder f = {.name = flags.path, .keep = flags.keep, .writes = flags.path && world.rank == 0};
    if (f.writes) {
        signal(SIGXFSZ, SIG_IGN); // a limit on file size is then an error like a full disk
        lock_folder(&f);
        int count, *steps = list_steps(&count, f.name);
        f.saved_step = count > 0 ? steps[count - 1] : 0;
        for (int i = 0; i < count; i++) {
            Text path = folder_checkpoint(f.name, steps[i]);
            Settings theirs = *settings; // another run's checkpoint is neither judged nor removed
            if (!checkpoint_settings(&theirs.saved, path.text, steps[i]) &&
                settings_compare(&theirs, FIXED, NULL))
                health_add(&f.health, steps[i], checkpoint_is_ours(path.text, steps[i]));
            json_decref(theirs.saved);
        }
        json_t *line = checkpoint_unvalidated(folder_checkpoint(f.name, f.saved_step).text);
        LogContents log = log_read(in_out(&f, "log.jsonl").text, f.saved_step, line, &f.health);
        if (!log.validated) f.unvalidated = line;
        f.log_bytes = log.kept_bytes;
        check_contents(&f, flags.resume, settings, log);
        if (f.saved_step > 0) check_checkpoint(&f, settings);
        free(steps);
    }
    ranks_broadcast(&f.saved_step, sizeof f.saved_step);
    return f;
}

// If `latest` names a checkpoint that has been moved away, the steps that led to it keep their log.
static const char *copy_log_of_moved(const Folder *f) {
    Text name = {""};
    Bytes log = {0};
    if (readlink(in_out(f, "latest").text, name.text, sizeof name.text - 1) < 0 ||
        step_named(name.text) <= f->saved_step || file_map(&log, in_out(f, "log.jsonl").text))
        return NULL;
    for (int n = 1; n == 1 || path_exists(name.text); n++)
        name = in_out(f, text_of("old-log-%d.jsonl", n).text);
    const char *error = (off_t)log.size > f->log_bytes ? file_write(name.text, log) : NULL;
    file_unmap(log);
    return error;
}

void folder_begin(Folder *f, const Settings *settings) {
    if (f->writes) {
        Text draft = in_out(f, ".run.json");
        settings_compare(settings, NOTED, NULL);
        require_writable(f, object_write(draft.text, settings->values));
        require_writable(f, copy_log_of_moved(f));
        f->log = fopen(in_out(f, "log.jsonl").text, "a+");
        require_writable(f, os_problem(!f->log || ftruncate(fileno(f->log), f->log_bytes)));
        require_writable(f, os_problem(rename(draft.text, in_out(f, "run.json").text)));
        require_writable(f, remove_folder(in_out(f, ".partial").text));
        folder_link_latest(f);
    }
    ranks_agree();
}

// ---- Writing ----

void folder_log(Folder *f, json_t *line, const Validation *val) {
    if (!f->writes) return;
    require_our_folder(f);
    const char *error = log_write(f->log, line, val, &f->health);
    if (error) fail("cannot write %s/log.jsonl: %s; make room, then add --resume", f->name, error);
}

// The log reaches the disk first, so that it lacks no step of the newest checkpoint. A step that is
// still to be validated has no line yet, so the checkpoint holds that.
static void publish(const Folder *f, const Snapshot *s) {
    Text scratch = in_out(f, ".partial"), path = in_out(f, step_name(s->step).text);
    const char *error = f->writes ? os_problem(fsync(fileno(f->log))) : "only rank 0 writes";
    error = error ?: remove_folder(scratch.text) ?: os_problem(mkdir(scratch.text, 0777));
    error = checkpoint_save(scratch.text, s, error);
    if (!f->writes) return;
    error = error ?: rename_synced(scratch.text, path.text, f->path.text);
    if (error) remove_folder(scratch.text);
    require_our_folder(f);
    if (!error) return;
    fail("cannot save %s: %s; once that is mended, --resume will %s",
         folder_checkpoint(f->name, s->step).text, error,
         resume_from("continue from", f->saved_step).text);
}

void folder_save(Folder *f, const Snapshot *s) {
    if (!f->name || s->step == f->saved_step) return;
    publish(f, s);
    f->saved_step = s->step;
    f->has_saved = true;
    folder_link_latest(f);
    if (f->writes) health_add(&f->health, s->step, true);
    say("saved %s", quoted(folder_checkpoint(f->name, s->step).text).text);
    ranks_agree();
}
