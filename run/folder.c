// The folder of --out, which only rank 0 touches. A run may be killed between any two lines of this
// file. So a checkpoint is written, and also taken apart, under a scratch name, and one rename
// makes it appear or vanish.
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <math.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "run/run.h"

static Text in_out(const Run *r, const char *name) { return path_in(r->o.out, name); }

// ---- Checkpoints by number ----

static Text step_name(int step) { return text_of("step-%d", step); }
Text folder_checkpoint(const Run *r, int step) { return in_out(r, step_name(step).text); }

// The highest N below `limit` of any step-N in the folder, or 0.
static int step_below(const Run *r, int64_t limit) {
    DIR *folder = opendir(r->o.out);
    if (!folder) fail("cannot list --out %s: %s", r->o.out, strerror(errno));
    int highest = 0;
    for (struct dirent *entry; (entry = readdir(folder));) {
        int step = strncmp(entry->d_name, "step-", 5) ? 0 : strtol(entry->d_name + 5, NULL, 10);
        if (step < limit && !strcmp(entry->d_name, step_name(step).text))
            highest = MAX(highest, step);
    }
    closedir(folder);
    return highest;
}

static Text resume_from(const char *how, int step) {
    return step ? text_of("%s step-%d", how, step) : text_of("start afresh");
}

// Some file systems have no links, and a resume needs none, so a failure is only worth a notice.
void folder_link_latest(const Run *r) {
    if (!r->writes) return;
    Text link = in_out(r, "latest"), draft = in_out(r, ".latest"), old = {""};
    Text name = step_name(r->saved_step);
    if (readlink(link.text, old.text, sizeof old.text - 1) < 0 && errno != ENOENT) {
        say("notice: %s is not a link, so it stays as it is", link.text);
    } else if (r->saved_step == 0) {
        unlink(link.text);
    } else if (strcmp(old.text, name.text) != 0) {
        unlink(draft.text);
        const char *error = os_problem(symlink(name.text, draft.text))
                                ?: rename_synced(draft.text, link.text, r->o.out);
        if (error) say("notice: cannot link %s to %s: %s", link.text, name.text, error);
    }
}

static void remove_old_checkpoints(const Run *r) {
    Text scratch = in_out(r, ".partial");
    for (int step = r->saved_step, kept = 0; step > 0; step = step_below(r, step)) {
        Text path = folder_checkpoint(r, step);
        if (!checkpoint_is_ours(path.text, step) || ++kept <= r->o.keep) continue;
        const char *error =
            os_problem(rename(path.text, scratch.text)) ?: remove_folder(scratch.text);
        if (error) say("notice: cannot remove %s: %s", path.text, error);
    }
}

// ---- Opening ----

static void require_writable(const Run *r, const char *error) {
    if (error)
        refuse("cannot write to --out %s: %s; choose a folder that you can write to", r->o.out,
               error);
}

// The kernel drops the lock when its process ends, however that happens.
static void lock_folder(const Run *r) {
    require_writable(r, make_folders(r->o.out));
    int lock = open(in_out(r, ".lock").text, O_RDWR | O_CREAT | O_CLOEXEC, 0666);
    require_writable(r, os_problem(lock < 0));
    if (flock(lock, LOCK_EX | LOCK_NB) == 0) return;
    if (errno == EWOULDBLOCK)
        refuse("--out %s is in use by a live run; stop that one, or choose another folder",
               r->o.out);
    say("notice: cannot lock %s (%s), so start no second run in it", r->o.out, strerror(errno));
}

// folder_begin creates the log before run.json. So a run.json beside an empty log is ours, of a run
// that never took a step.
static bool holds_run(const Run *r) {
    struct stat log;
    if (r->saved_step > 0) return true;
    if (stat(in_out(r, "log.jsonl").text, &log) == 0) return log.st_size > 0;
    return path_exists(in_out(r, "run.json").text);
}

static void check_checkpoint(const Run *r) {
    Text path = folder_checkpoint(r, r->saved_step);
    json_t *saved;
    const char *error = checkpoint_verify(&saved, path.text, r->saved_step);
    if (error)
        refuse("cannot resume %s: %s. Move that folder out of %s, and --resume will %s", path.text,
               error, r->o.out, resume_from("fall back to", step_below(r, r->saved_step)).text);
    settings_compare(&r->settings, saved, path.text);
    json_decref(saved);
}

void folder_open(Run *r) {
    r->writes = r->o.out && world.rank == 0;
    if (r->writes) {
        signal(SIGXFSZ, SIG_IGN); // a limit on file size is then an error like a full disk
        if (r->o.init) source_keep(&r->source, &r->model.params);
        r->settings = settings_of(r);
        lock_folder(r);
        r->saved_step = step_below(r, INT64_MAX);
        if (!r->o.resume && holds_run(r))
            refuse("--out %s already holds a run; add --resume to continue it, or choose another "
                   "folder",
                   r->o.out);
        if (r->saved_step > 0) check_checkpoint(r);
    }
    ranks_broadcast(&r->saved_step, sizeof r->saved_step);
}

// ---- The log ----

// Drops the steps that will be taken again, and a line that was cut short.
static const char *open_log(Run *r) {
    r->log = fopen(in_out(r, "log.jsonl").text, "a+");
    if (!r->log) return strerror(errno);
    rewind(r->log);
    char *line = NULL;
    size_t capacity = 0;
    off_t kept = 0;
    for (ssize_t length; (length = getline(&line, &capacity, r->log)) > 0; kept += length) {
        json_t *record = json_loadb(line, length, 0, NULL);
        json_int_t step = json_integer_value(json_object_get(record, "step"));
        json_decref(record);
        if (r->saved_step == 0 || step > r->saved_step || line[length - 1] != '\n') break;
    }
    free(line);
    return os_problem(ferror(r->log) || ftruncate(fileno(r->log), kept) ||
                      fseek(r->log, 0, SEEK_END));
}

void folder_begin(Run *r) {
    if (r->writes) {
        Text draft = in_out(r, ".run.json");
        require_writable(r, remove_folder(in_out(r, ".partial").text));
        require_writable(r, object_write(draft.text, r->settings.values) ?: open_log(r));
        require_writable(r, os_problem(rename(draft.text, in_out(r, "run.json").text)));
        folder_link_latest(r);
    }
    ranks_agree();
}

static void log_number(FILE *log, const char *key, int digits, double x) {
    fprintf(log, isfinite(x) ? ", \"%s\": %.*g" : ", \"%s\": null", key, digits, x);
}

void folder_log(Run *r, const Step *step) {
    if (!r->writes) return;
    // 9 digits give back the bits of a float, and 17 those of a double.
    fprintf(r->log, "{\"step\": %d", r->step);
    log_number(r->log, "loss", 9, step->totals.loss);
    log_number(r->log, "grad_norm", 9, step->totals.grad_norm);
    log_number(r->log, "lr", 17, schedule_lr(&r->o.schedule, r->step));
    log_number(r->log, "tokens_per_s", 9, (double)r->o.batch * r->o.split.seq_len / step->seconds);
    if (step->validated) log_number(r->log, "val_loss", 9, step->val_loss);
    fputs("}\n", r->log);
    if (fflush(r->log) || ferror(r->log))
        fail("cannot write %s: %s; make room, then add --resume", in_out(r, "log.jsonl").text,
             strerror(errno));
}

// ---- Saving ----

// The log reaches the disk first, so that it never ends before the newest checkpoint.
static void publish(const Run *r, const char *path) {
    Text scratch = in_out(r, ".partial");
    const Params *params = &r->model.params;
    const char *error = os_problem(fsync(fileno(r->log))) ?: remove_folder(scratch.text);
    error = error ?: os_problem(mkdir(scratch.text, 0777));
    error =
        error ?: model_export(scratch.text, params, &r->o.config, r->o.split.seq_len, &r->source);
    error =
        error ?: checkpoint_save(scratch.text, params, &r->optimizer, r->step, r->settings.values);
    error = error ?: rename_synced(scratch.text, path, r->o.out);
    if (!error) return;
    remove_folder(scratch.text);
    fail("cannot save %s: %s; once that is mended, --resume will %s", path, error,
         resume_from("continue from", r->saved_step).text);
}

void folder_save(Run *r) {
    if (!r->o.out || r->step == r->saved_step) return;
    Text path = folder_checkpoint(r, r->step);
    if (r->writes) publish(r, path.text);
    r->saved_step = r->step;
    folder_link_latest(r);
    if (r->writes) remove_old_checkpoints(r);
    say("saved %s", path.text);
    ranks_agree();
    r->saved_at = seconds_now();
}
