// What happens between a run's steps, and how it ends.
#include "run/run.h"

#include "backend/trace.h"

enum { SAVE_SECONDS = 30 * 60, STATUS_STOPPED = 75 };

static NORETURN void end(int status) {
    ranks_agree();
    comm_close();
    ranks_exit(status);
}

static NORETURN void stop_for_signal(const Run *r) {
    say("stopped by a signal%s",
        text_if(r->step && r->folder.name, " after step %d, which is saved", r->step));
    end(STATUS_STOPPED);
}

static void save(Run *r) {
    const Workload *work = &r->options->work;
    folder_save(&r->folder,
                &(Snapshot){r->step, &r->model.params, &work->config, work->split.seq_len,
                            &r->source, r->settings.values, r->unvalidated});
    r->saved_at = seconds_now();
}

void run_check_inputs(Run *r) {
    const Inputs *in = &r->inputs;
    if (!ranks_any(in->unread.text[0])) return;
    save(r);
    folder_prune(&r->folder);
    int saved = r->folder.saved_step;
    if (in->unread.text[0])
        ranks_stop(in->lost ? 1 : 2,
                   problem("%s%s", in->unread.text,
                           text_if(saved, ". Step %d is saved for --resume", saved)));
    ranks_agree();
}

// Signals and clocks differ between ranks, so they vote.
static bool is_save_due(const Run *r) {
    int save_every = r->options->save_every;
    bool overdue = !save_every && ranks_any(seconds_now() - r->saved_at > SAVE_SECONDS);
    return overdue || r->step == r->last_step || every(save_every, r->step);
}

// Ends the run if the validation could not read its data, or a signal cut it short. A resume then
// makes it up.
static void end_validation(Run *r, Validation val) {
    free(val.sets);
    run_check_inputs(r);
    if (!val.stopped) return;
    if (r->step) say("notice: a signal cut the validation of step %d short", r->step);
    save(r);
    folder_prune(&r->folder);
    stop_for_signal(r);
}

// A validation may take long, so a step that is due to be saved is saved before it.
void run_end_step(Run *r, const Step *step) {
    const Options *o = r->options;
    int steps = o->work.schedule.steps;
    bool validates = r->inputs.val.count && (every(o->val_every, r->step) || r->step == steps);
    bool save_due = is_save_due(r), last = r->step == r->last_step;
    json_t *line = log_line(step);
    Validation val = {0};
    if (validates) {
        r->unvalidated = line;
        if (save_due) save(r);
        val = validate(&r->model, &r->inputs);
    }
    report_step(step, &val.all, steps, r->placement.device.peak_flops * world.size);
    report_validation(&val);
    folder_log(&r->folder, line, &val);
    if (validates) end_validation(r, val);
    r->unvalidated = NULL;
    json_decref(line);

    if (save_due) save(r);
    bool stop = ranks_any(ranks_stop_signal()); // which may have come during that save
    if (stop) save(r);
    if (!stop) judge_crowded_folder(r);
    folder_prune(&r->folder);
    if (stop && !last) stop_for_signal(r);
    if (last) judge_last_checkpoint(r);
}

static Validation validate_and_report(Run *r) {
    double start = seconds_now();
    Validation val = validate(&r->model, &r->inputs);
    const Losses *all = &val.all;
    if (all->bins && !ranks_any(r->inputs.unread.text[0]))
        say("step %d | val loss %.4f | %.0f tokens/s", r->step, mean_loss(all, 0, all->bins),
            (double)all->windows * val.seq_len / (seconds_now() - start));
    report_validation(&val);
    return val;
}

void run_make_up_validation(Run *r) {
    if (!ranks_any(r->folder.unvalidated)) return;
    Validation val = validate_and_report(r);
    folder_log(&r->folder, r->folder.unvalidated, &val);
    end_validation(r, val);
    if (r->step < r->last_step) return;
    r->folder.has_saved = r->folder.name; // the resume has verified that checkpoint
    folder_prune(&r->folder);
    judge_last_checkpoint(r);
}

void run_without_steps(Run *r) {
    if (r->trace) trace_start();
    Validation val = validate_and_report(r);
    trace_stop();
    run_check_inputs(r);
    if (val.all.bins) folder_log(&r->folder, log_line(&(Step){0}), &val);
    end_validation(r, val);
}

// Names a step's first eight windows, each by its number within its source.
static Text windows_text(Mix data, int64_t first, int batch) {
    Text list = {""};
    for (int i = 0; i < MIN(batch, 8); i++) {
        int64_t n = first + i;
        const Windows *w = mix_pick(data, &n);
        list = text_of("%s %lld%s", list.text, (long long)windows_pick(w, n),
                       text_if(data.count > 1, " (%s)", w->tokens->name));
    }
    return text_of("window%s%s%s", plural(batch), list.text, text_if(batch > 8, " ..."));
}

// Every rank has the same totals, so all of them come here together.
void run_diverged(Run *r, int64_t first_window) {
    judge_after_divergence(r);
    Text advice = folder_fall_back(&r->folder);
    fail("step %d, on %s of --data: the loss or its gradient is not finite, or too large for %s; "
         "try a lower --lr%s",
         r->step + 1, windows_text(r->inputs.data, first_window, r->options->work.batch).text,
         r->model.split.fixed_slices ? "the fixed-point range of --bitwise" : "its sum",
         advice.text);
}

void run_finish(Run *r) {
    const Options *o = r->options;
    if (o->sample.length && !sample(&r->model, &r->work, o->work.split, o->sample, o->data.seed))
        stop_for_signal(r);
    if (r->source.base && pretrained_is_changed(&r->source, &o->work.config))
        say("notice: this adapter has another RoPE or vocabulary than its base, so it must be "
            "exported to be served: %s %s --out DIR",
            export_command(), quoted(r->folder.name).text);
    const char *error = r->trace ? trace_write(r->trace) : NULL;
    if (error) fail("cannot write --trace %s: %s", r->trace, error);
    end(0);
}
