// How a run starts, when it saves, and how it ends.
#include "run/run.h"

#include <unistd.h>

#include "backend/host/watchdog.h"
#include "backend/trace.h"

enum { SAVE_SECONDS = 30 * 60, STATUS_STOPPED = 75 };

// Refuses a --trace that cannot be written, or that would overwrite anything but an earlier trace.
static void check_trace_path(const char *path) {
    struct stat status;
    bool existed = stat(path, &status) == 0;
    FILE *file = fopen(path, "a");
    if (!file) refuse("cannot write --trace %s: %s", path, os_problem(true));
    fclose(file);
    char target[PATH_MAX] = "";
    Bytes old = {0};
    if (realpath(path, target) && !existed) unlink(target); // the run may not reach its last step
    if (existed && status.st_size > 0) file_map(&old, path);
    if (belongs_to_run(target) || (old.size && !starts_with(old, "{\"traceEvents\"")))
        refuse("--trace %s would overwrite a file that is no trace; choose another name", path);
    file_unmap(old);
}

// The checkpoint that --resume would take, on rank 0; or NULL.
static const char *newest_checkpoint(const Options *o) {
    static Text path;
    int step = world.rank == 0 && o->resume && o->out ? folder_newest(o->out) : 0;
    return step ? (path = folder_checkpoint(o->out, step), path.text) : NULL;
}

void run_open(Run *r, int argc, char **argv) {
    ranks_start();
    r->o = flags_parse(argc, argv);
    world.quiet = r->o.json;
    watchdog_set(r->o.timeout, NULL);
    if (r->o.resume && r->o.out) resume_take_settings(&r->o, newest_checkpoint(&r->o));
    watchdog_set(r->o.timeout, NULL);
    r->given = settings_given(&r->o);
    options_settle(&r->o);
    inputs_open(&r->in, &r->o, newest_checkpoint(&r->o));
    if (r->o.sample) sample_check(&r->o, &r->in);
}

// Rank 0 takes what checkpoints will inherit now, since those files may be gone by the first save.
static void open_folder(Run *r) {
    const Options *o = &r->o;
    Inputs *in = &r->in;
    if (o->out && world.rank == 0) {
        if (o->init) pretrained_keep(&in->pretrained, &r->model.params, o->split.seq_len);
        if (in->tokens && (!o->init || in->lead->chat_file)) // for its template and end tokens
            tokenizer_adopt(&in->pretrained, in->lead, newest_checkpoint(o), o->split.seq_len);
        r->settings = settings_of(o, in, &r->model.split, r->given);
    }
    r->folder = folder_open(o, &r->settings);
}

void run_start(Run *r) {
    Options *o = &r->o;
    Model *m = &r->model;
    ranks_refuse_other_launchers();
    *m = model_describe(
        &o->config, split_make(&o->split, o->config.kv_heads, world.size, world.rank), (Way){0});
    open_folder(r);
    r->step = r->folder.saved_step;
    r->last_step = MIN(o->stop_after ?: o->schedule.steps, o->schedule.steps);
    if (r->step > 0 && !o->schedule.steps)
        refuse("--steps 0 resumes nothing; to evaluate that run, give --init %s",
               quoted(path_in(o->out, "latest").text).text);
    bool finished = r->step > 0 && r->step >= r->last_step;
    if (finished) {
        say("%s has reached step %d already, so there is nothing to train", quoted(o->out).text,
            r->step);
        folder_link_latest(&r->folder); // a kill may have come between the last save and its link
        if (!o->sample) ranks_agree(), ranks_exit(0);
        o->trace = NULL;
    }
    if (o->resume && r->step == 0)
        say("notice: --resume found no checkpoint in %s, so the run starts afresh",
            quoted(o->out).text);
    if (o->trace && world.rank == 0) check_trace_path(o->trace);

    r->device = devices_open(o, &m->split);
    m->way = fit_run(o, &r->device);
    if (backend.is_gpu) o->kernels = kernels_choose(o->kernels, &r->device, o->config.head_dim);
    if (backend.is_gpu && m->split.fixed_slices) devices_check_products(&m->params);
    json_object_set_new(r->settings.values, "kernels",
                        json_string(flag_choice(flag_named("kernels"), o->kernels).text));
    r->state.allocate = r->pinned.allocate = r->work.allocate = r->pinned.pinned = true;
    model_reserve_state(m, &r->state, &r->pinned);
    model_reserve_work(m, &r->work, &r->pinned);

    if (r->step > 0)
        checkpoint_load(&m->params, folder_checkpoint(o->out, r->step).text);
    else if (o->init)
        pretrained_load_weights(&m->params, &r->in.pretrained);
    else
        params_randomize(&m->params, o->seed);
    if (finished) return;
    folder_begin(&r->folder, &r->settings);
    if (r->step > 0 && world.rank == 0) resume_note_rate(&o->schedule, r->settings.saved, r->step);
    if (o->out && o->schedule.steps) ranks_be_patient();
    report_start(o, &r->in, m, &r->device);
    r->saved_at = seconds_now();
}

static void save(Run *r) {
    folder_save(&r->folder, &(Snapshot){r->step, &r->model.params, &r->o.config, r->o.split.seq_len,
                                        &r->in.pretrained, r->settings.values});
    r->saved_at = seconds_now();
}

void run_check_inputs(Run *r) {
    const Inputs *in = &r->in;
    if (!ranks_any(in->unread.text[0])) return;
    save(r);
    folder_prune(&r->folder, r->o.keep);
    Text saved = text_of(". Step %d is saved for --resume", r->folder.saved_step);
    if (in->unread.text[0])
        ranks_stop(in->lost ? 1 : 2,
                   problem("%s%s", in->unread.text, r->folder.saved_step ? saved.text : ""));
    ranks_agree();
}

void run_end_step(Run *r, const Step *step) {
    const Options *o = &r->o;
    report_step(o, step, r->device.peak_flops);
    report_validation(&r->in, &step->val);
    folder_log(&r->folder, o, &r->in, step);
    // Signals and clocks differ between ranks, so they vote.
    bool stop = ranks_any(ranks_stop_signal()), last = r->step == r->last_step;
    bool overdue = !o->save_every && ranks_any(seconds_now() - r->saved_at > SAVE_SECONDS);
    if (stop || overdue || last || every(o->save_every, r->step)) save(r);
    if (!stop) judge_crowded_folder(r);
    folder_prune(&r->folder, o->keep);
    if (step->val.bins) run_check_inputs(r);
    if (step->val.stopped) say("notice: a signal cut the validation of step %d short", r->step);
    if (stop && (!last || step->val.stopped)) run_finish(r, true);
    if (last) judge_last_checkpoint(r);
}

void run_without_steps(Run *r) {
    if (r->o.trace) trace_start();
    double start = seconds_now();
    Step step = {.val = validate(&r->model, &r->in)};
    trace_stop();
    if (step.val.stopped) run_finish(r, true);
    run_check_inputs(r);
    if (step.val.bins)
        say("step 0 | val loss %.4f | %.0f tokens/s", mean_loss(&step.val, 0, step.val.bins),
            (double)step.val.windows * r->o.split.seq_len / (seconds_now() - start));
    report_validation(&r->in, &step.val);
    if (step.val.bins) folder_log(&r->folder, &r->o, &r->in, &step);
    ranks_agree();
}

// Every rank has the same totals, so all of them come here together.
void run_diverged(Run *r, int64_t first_window) {
    Text windows = {""};
    for (int64_t i = 0, n = first_window; i < MIN(r->o.batch, 9); n = first_window + ++i) {
        const Windows *w = mix_pick(r->in.data, &n);
        windows =
            text_of(i < 8 ? "%s %lld%s" : "%s ...", windows.text, (long long)windows_pick(w, n),
                    text_if(r->in.data.count > 1, " (%s)", w->tokens->name));
    }
    judge_after_divergence(r);
    Text advice = folder_fall_back(&r->folder);
    fail("step %d, on window%s%s of --data: the loss or its gradient is not finite, or too large "
         "for %s; try a lower --lr%s",
         r->step + 1, plural(r->o.batch), windows.text,
         r->o.split.bitwise.shards ? "the fixed-point range of --bitwise" : "its sum", advice.text);
}

void run_finish(Run *r, bool stopped) {
    if (stopped)
        say("stopped by a signal%s",
            text_if(r->step && r->o.out, " after step %d, which is saved", r->step));
    const char *error = r->o.trace && !stopped ? trace_write(r->o.trace) : NULL;
    if (error) fail("cannot write --trace %s: %s", r->o.trace, error);
    ranks_agree();
    comm_close();
    ranks_exit(stopped ? STATUS_STOPPED : 0);
}
