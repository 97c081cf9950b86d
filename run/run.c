// How a run starts, when it saves, and how it ends.
#include "run/run.h"

#include <unistd.h>

#include "runtime/trace.h"

enum { SAVE_SECONDS = 30 * 60, STATUS_STOPPED = 75 };

static void check_trace_path(const char *path) {
    bool existed = path_exists(path);
    FILE *file = fopen(path, "a");
    if (!file) refuse("cannot write --trace %s: %s", path, os_problem(true));
    fclose(file);
    if (!existed) unlink(path); // the run may not get as far as its last step
}

void run_start(Run *r) {
    const Options *o = &r->o;
    Model *m = &r->model;
    *m = model_describe(&o->config,
                        split_make(&o->split, o->config.kv_heads, world.size, world.rank),
                        o->recompute);
    folder_open(r);
    r->step = r->saved_step;
    r->last_step = MIN(o->stop_after ?: o->schedule.steps, o->schedule.steps);
    if (r->step >= r->last_step) {
        say("%s has reached step %d already, so there is nothing to do", o->out, r->step);
        folder_link_latest(r); // it may have been killed just before its last link
        ranks_exit(0);
    }
    if (o->trace && world.rank == 0) check_trace_path(o->trace);

    r->device = device_open(o->threads);
    const char *error =
        o->kernels == KERNELS_HOPPER ? flash_use_hopper(&r->device, o->config.head_dim) : NULL;
    if (error) refuse("--kernels hopper: %s; use --kernels portable", error);
    plan_check(r);
    comm_open(o->timeout);
    r->memory.allocate = true;
    model_reserve(m, &r->memory);
    optimizer_reserve(&r->optimizer, &m->params, &r->memory);

    if (r->step > 0)
        checkpoint_load(&m->params, &r->optimizer, folder_checkpoint(r, r->step).text);
    else if (o->init)
        source_load_weights(&m->params, &r->source);
    else
        params_randomize(&m->params, o->seed);
    folder_begin(r);
    report_start(r);
    r->saved_at = seconds_now();
}

void run_end_step(Run *r, const Step *step) {
    const Options *o = &r->o;
    report_step(r, step);
    folder_log(r, step);
    // Signals and clocks differ between ranks, so they vote.
    bool stop = ranks_any(ranks_stop_requested()), last = r->step == r->last_step;
    bool overdue = !o->save_every && ranks_any(seconds_now() - r->saved_at > SAVE_SECONDS);
    if (stop || overdue || last || every(o->save_every, r->step)) folder_save(r);
    if (!stop || last) return;
    say("stopped by SIGUSR1 after step %d%s", r->step, o->out ? "; --resume goes on" : "");
    run_finish(r, STATUS_STOPPED);
}

// Every rank has the same totals, so all of them come here together.
void run_diverged(Run *r, Totals totals, int64_t first_window) {
    Text windows = {""};
    for (int i = 0; i < MIN(r->o.batch, 9); i++)
        windows = text_of(i < 8 ? "%s %lld" : "%s ...", windows.text,
                          (long long)windows_pick(&r->data, first_window + i));
    folder_save(r);
    fail("step %d, on window%s%s of --data: %s, so the update was not made%s; try a lower --lr",
         r->step + 1, plural(r->o.batch), windows.text,
         totals.out_of_range
             ? "a gradient is not finite, or outside the fixed-point range of --bitwise"
             : "the loss or its gradient is not finite",
         r->o.out && r->step ? " and the step before is saved" : "");
}

void run_finish(Run *r, int status) {
    const char *error = r->o.trace && status == 0 ? trace_write(r->o.trace) : NULL;
    if (error) fail("cannot write --trace %s: %s", r->o.trace, error);
    ranks_agree();
    comm_close();
    ranks_exit(status);
}
