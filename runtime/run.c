// A run may be killed between any two lines of this file. So a checkpoint is written, and also
// taken apart, under a scratch name, and one rename makes it appear or vanish.
#include "runtime/run.h"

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

#include "model/checkpoint.h"
#include "model/config_json.h"
#include "runtime/ranks.h"
#include "runtime/settings.h"

struct Run {
    const Options *options;
    int saved_step;

    // The rest is used only where `writes` is true: on rank 0, with --out.
    bool writes;
    int lock;
    FILE *log;
    json_t *settings, *model_config;
    Origin origin;
};

static Path in_out(const Run *run, const char *name) { return path_in(run->options->out, name); }

// ---- Checkpoints by number ----

static Path step_name(int step) {
    Path name;
    snprintf(name.text, sizeof name.text, "step-%d", step);
    return name;
}

static Path step_path(const Run *run, int step) { return in_out(run, step_name(step).text); }

// The highest N below `limit` of any step-N in the folder, or 0.
static int step_below(const Run *run, int64_t limit) {
    DIR *folder = opendir(run->options->out);
    if (!folder) fail("cannot list --out %s: %s", run->options->out, strerror(errno));
    int highest = 0;
    for (struct dirent *entry; (entry = readdir(folder));) {
        if (strncmp(entry->d_name, "step-", 5) != 0) continue;
        int step = strtol(entry->d_name + 5, NULL, 10);
        if (step < limit && !strcmp(entry->d_name, step_name(step).text))
            highest = MAX(highest, step);
    }
    closedir(folder);
    return highest;
}

// Some file systems have no links, and a resume needs none, so a failure is only worth a notice.
static void link_latest(const Run *run) {
    Path link = in_out(run, "latest"), draft = in_out(run, ".latest"), old = {0};
    Path name = step_name(run->saved_step);
    bool is_link = readlink(link.text, old.text, sizeof old.text - 1) >= 0;
    if (!is_link && errno != ENOENT) {
        say("notice: %s is not a link, so it stays as it is", link.text);
    } else if (run->saved_step == 0) {
        unlink(link.text);
    } else if (strcmp(old.text, name.text) != 0) {
        unlink(draft.text);
        if (symlink(name.text, draft.text) || rename(draft.text, link.text) ||
            !folder_sync(run->options->out))
            say("notice: cannot link %s to %s: %s", link.text, name.text, strerror(errno));
    }
}

static void remove_old_checkpoints(const Run *run) {
    Path scratch = in_out(run, ".partial");
    int kept = 0;
    for (int step = run->saved_step; step > 0; step = step_below(run, step)) {
        Path path = step_path(run, step);
        if (!checkpoint_is_ours(path.text, step) || ++kept <= run->options->keep) continue;
        if (rename(path.text, scratch.text) || !folder_remove(scratch.text))
            say("notice: cannot remove %s: %s", path.text, strerror(errno));
    }
}

// ---- Opening ----

static void refuse_unwritable(const Run *run) {
    refuse("cannot write to --out %s: %s; choose a folder that you can write to", run->options->out,
           strerror(errno));
}

// The kernel drops the lock when its process ends, however that happens.
static void lock_folder(Run *run) {
    const char *out = run->options->out;
    if (!folder_make(out)) refuse_unwritable(run);
    run->lock = open(in_out(run, ".lock").text, O_RDWR | O_CREAT | O_CLOEXEC, 0666);
    if (run->lock < 0) refuse_unwritable(run);
    if (flock(run->lock, LOCK_EX | LOCK_NB) == 0) return;
    if (errno == EWOULDBLOCK)
        refuse("--out %s is in use by a live run; stop that one, or choose another folder", out);
    say("notice: cannot lock %s (%s), so start no second run in it", out, strerror(errno));
}

// run_begin creates the log before run.json. So a run.json beside an empty log is ours, of a run
// that never took a step.
static bool holds_run(const Run *run) {
    struct stat log;
    if (run->saved_step > 0) return true;
    if (stat(in_out(run, "log.jsonl").text, &log) == 0) return log.st_size > 0;
    return path_exists(in_out(run, "run.json").text);
}

static void check_checkpoint(const Run *run) {
    Path path = step_path(run, run->saved_step);
    json_t *saved;
    const char *error = checkpoint_verify(&saved, path.text, run->saved_step);
    if (error) {
        int before = step_below(run, run->saved_step);
        refuse("cannot resume %s: %s. Move that folder out of %s, and --resume will %s%s",
               path.text, error, run->options->out, before ? "fall back to " : "start afresh",
               before ? step_name(before).text : "");
    }
    settings_compare(saved, run->settings, path.text);
    json_decref(saved);
}

Run *run_open(const Options *o, const Split *split, const Tokens *data) {
    Run *run = host_alloc(1, sizeof *run);
    *run = (Run){o, .writes = o->out && world.rank == 0};
    if (run->writes) {
        signal(SIGXFSZ, SIG_IGN); // a limit on file size is then an error like a full disk
        if (o->init) run->origin = huggingface_read_origin(o->init, &o->config);
        run->settings = settings_json(o, split, data, &run->origin);
        run->model_config = config_to_json(&o->config, run->origin.config, o->split.seq_len);
        lock_folder(run);
        run->saved_step = step_below(run, INT64_MAX);
        if (!o->resume && holds_run(run))
            refuse("--out %s already holds a run; add --resume to continue it, or choose another "
                   "folder",
                   o->out);
        if (run->saved_step > 0) check_checkpoint(run);
    }
    ranks_broadcast(&run->saved_step, sizeof run->saved_step);
    return run;
}

int run_saved_step(const Run *run) { return run->saved_step; }

// ---- The log ----

// Drops the steps that will be taken again, and a line that was cut short.
static bool open_log(Run *run) {
    run->log = fopen(in_out(run, "log.jsonl").text, "a+");
    if (!run->log) return false;
    rewind(run->log);
    char *line = NULL;
    size_t capacity = 0;
    off_t kept = 0;
    for (ssize_t length; (length = getline(&line, &capacity, run->log)) > 0; kept += length) {
        json_t *record = json_loadb(line, length, 0, NULL);
        json_int_t step = json_integer_value(json_object_get(record, "step"));
        json_decref(record);
        if (run->saved_step == 0 || step > run->saved_step || line[length - 1] != '\n') break;
    }
    free(line);
    return !ferror(run->log) && !ftruncate(fileno(run->log), kept) && !fseek(run->log, 0, SEEK_END);
}

static void log_number(FILE *log, const char *key, int digits, double x) {
    fprintf(log, isfinite(x) ? ", \"%s\": %.*g" : ", \"%s\": null", key, digits, x);
}

void run_log(Run *run, const StepRecord *r) {
    if (!run->writes) return;
    // 9 digits give back the bits of a float, and 17 those of a double.
    fprintf(run->log, "{\"step\": %d", r->step);
    log_number(run->log, "loss", 9, r->loss);
    log_number(run->log, "grad_norm", 9, r->grad_norm);
    log_number(run->log, "lr", 17, r->lr);
    log_number(run->log, "tokens_per_s", 9, r->tokens_per_s);
    if (r->has_val_loss) log_number(run->log, "val_loss", 9, r->val_loss);
    fputs("}\n", run->log);
    if (fflush(run->log) || ferror(run->log))
        fail("cannot write %s: %s; make room, then add --resume", in_out(run, "log.jsonl").text,
             strerror(errno));
}

// ---- Beginning, saving and closing ----

void run_begin(Run *run, Params *params, Optimizer *optimizer) {
    if (run->saved_step > 0)
        checkpoint_load(params, optimizer, step_path(run, run->saved_step).text);
    if (run->writes) {
        Path draft = in_out(run, ".run.json");
        if (!folder_remove(in_out(run, ".partial").text) ||
            !object_write(draft.text, run->settings) || !open_log(run) ||
            rename(draft.text, in_out(run, "run.json").text))
            refuse_unwritable(run);
        link_latest(run);
    }
    ranks_agree();
}

// The log reaches the disk first, so that it never ends before the newest checkpoint.
static void publish(const Run *run, const Params *params, const Optimizer *optimizer, int step) {
    Path scratch = in_out(run, ".partial"), path = step_path(run, step);
    if (!fsync(fileno(run->log)) && folder_remove(scratch.text) && !mkdir(scratch.text, 0777) &&
        huggingface_save(scratch.text, params, run->model_config, &run->origin) &&
        checkpoint_save(scratch.text, params, optimizer, step, run->settings) &&
        !rename(scratch.text, path.text) && folder_sync(run->options->out))
        return;
    const char *cause = strerror(errno);
    folder_remove(scratch.text);
    fail("cannot save %s: %s; once that is mended, --resume will %s%s", path.text, cause,
         run->saved_step ? "continue from " : "start afresh",
         run->saved_step ? step_name(run->saved_step).text : "");
}

void run_save(Run *run, const Params *params, const Optimizer *optimizer, int step) {
    if (!run->options->out || step == run->saved_step) return;
    if (run->writes) publish(run, params, optimizer, step);
    run->saved_step = step;
    if (run->writes) {
        link_latest(run);
        remove_old_checkpoints(run);
        say("saved %s", step_path(run, step).text);
    }
    ranks_agree();
}

void run_close(Run *run) {
    if (run->writes) {
        // A run that was finished already may have been killed just before its last link.
        if (run->log)
            fclose(run->log);
        else
            link_latest(run);
        close(run->lock);
        json_decref(run->settings);
        json_decref(run->model_config);
        huggingface_free_origin(&run->origin);
    }
    free(run);
}
