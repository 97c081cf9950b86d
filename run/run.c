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
    folder_save(&r->folder, &(Snapshot){r->step, &r->model.params, &work->config,
                                        work->split.seq_len, &r->source, r->settings.values});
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

void run_end_step(Run *r, const Step *step) {
    const Options *o = r->options;
    report_step(step, o->work.schedule.steps, r->placement.device.peak_flops * world.size);
    report_validation(&step->val);
    folder_log(&r->folder, step);
    // Signals and clocks differ between ranks, so they vote.
    bool stop = ranks_any(ranks_stop_signal()), last = r->step == r->last_step;
    bool overdue = !o->save_every && ranks_any(seconds_now() - r->saved_at > SAVE_SECONDS);
    if (stop || overdue || last || every(o->save_every, r->step)) save(r);
    if (!stop) judge_crowded_folder(r);
    folder_prune(&r->folder);
    if (step->val.all.bins) run_check_inputs(r);
    if (step->val.stopped) say("notice: a signal cut the validation of step %d short", r->step);
    if (stop && (!last || step->val.stopped)) stop_for_signal(r);
    if (last) judge_last_checkpoint(r);
}

void run_without_steps(Run *r) {
    if (r->trace) trace_start();
    double start = seconds_now();
    Step step = {.val = validate(&r->model, &r->inputs)};
    trace_stop();
    if (step.val.stopped) stop_for_signal(r);
    run_check_inputs(r);
    const Losses *all = &step.val.all;
    if (all->bins) {
        say("step 0 | val loss %.4f | %.0f tokens/s", mean_loss(all, 0, all->bins),
            (double)all->windows * step.val.seq_len / (seconds_now() - start));
        report_validation(&step.val);
        folder_log(&r->folder, &step);
    }
    free(step.val.sets);
    ranks_agree();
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
    const char *error = r->trace ? trace_write(r->trace) : NULL;
    if (error) fail("cannot write --trace %s: %s", r->trace, error);
    end(0);
}
