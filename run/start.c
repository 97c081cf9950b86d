// How a run starts. run_start, at the end of this file, has the five steps.
#include <unistd.h>

#include "backend/host/watchdog.h"
#include "run/run.h"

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

static bool is_finished(const Run *r) {
    return !ranks_any(r->folder.unvalidated) && r->step > 0 && r->step >= r->last_step;
}

// Takes the folder of --out, and finds the steps that are left. Nothing in it changes yet.
static void claim_folder(Run *r, Sources sources, const Split *split, const char *checkpoint) {
    const Options *o = r->options;
    const char *out = o->out.path;
    int steps = o->work.schedule.steps;
    if (out && world.rank == 0) {
        if (o->work.config.lora.rank && steps) pretrained_become_base(&sources.pretrained);
        r->settings = settings_of(o, &sources, split);
        tokenizer_keep(&sources, checkpoint,
                       o->work.split.seq_len); // it may be gone by the first save
    }
    r->source = sources.pretrained;
    r->folder = folder_open(o->out, &r->settings);
    r->step = r->folder.saved_step;
    r->last_step = MIN(o->stop_after ?: steps, steps);
    if (r->step > 0 && !steps)
        refuse("--steps 0 resumes nothing; to evaluate that run, give --init %s",
               quoted(path_in(out, "latest").text).text);
    if (o->out.resume && r->step == 0)
        say("notice: --resume found no checkpoint in %s, so the run starts afresh",
            quoted(out).text);
    if (!is_finished(r)) {
        if (r->step < r->last_step || !steps) r->trace = o->trace;
        if (r->trace && world.rank == 0) check_trace_path(r->trace);
        return;
    }
    say("%s has reached step %d already, so there is nothing to train", quoted(out).text, r->step);
    folder_link_latest(&r->folder); // a kill may have come between the last save and its link
    ranks_agree();
    if (!o->sample.length) ranks_exit(0);
}

static void load_model(Run *r, Split split) {
    const Options *o = r->options;
    Model *m = &r->model;
    *m = model_describe(&o->work.config, split, r->placement.way);
    r->state = (Memory){.allocate = true};
    r->work = (Memory){.allocate = true};
    r->pinned = (Memory){.allocate = true, .pinned = true};
    model_reserve_state(m, &r->state, &r->pinned);
    Params *p = &m->params;
    bool is_whole_in_checkpoint = r->step > 0 && !p->lora.rank;
    if (o->init && !is_whole_in_checkpoint) pretrained_load_weights(p, &r->source, o->data.seed);
    if (r->step > 0)
        checkpoint_load(p, folder_checkpoint(o->out.path, r->step).text);
    else if (o->init)
        fresh_rows_write(p, &r->source);
    else
        for (int i = 0; i < p->tensor_count; i++) params_randomize(p, &p->tensors[i], o->data.seed);
    model_reserve_work(m, &r->work, &r->pinned);
}

// Only now that nothing can refuse the run does it write to its folder.
static void begin(Run *r) {
    const Options *o = r->options;
    const Schedule *schedule = &o->work.schedule;
    json_object_set_new(r->settings.values, "kernels",
                        json_string(flag_choice("kernels", r->placement.kernels).text));
    folder_begin(&r->folder, &r->settings);
    if (r->source.base) checkpoint_protect(r->source.base);
    if (r->step > 0 && world.rank == 0) resume_note_rate(schedule, r->settings.saved, r->step);
    if (o->out.path && schedule->steps) ranks_be_patient();
    report_start(&o->work, &r->inputs, &r->model.split, &r->placement, o->out.path);
    if (r->step > 0) say("resuming from step %d", r->step);
    if (!schedule->steps && !o->init)
        say("notice: the weights are random; --init DIR loads a model");
    r->saved_at = seconds_now();
}

// Each step returns a value that nothing changes later.
void run_start(Run *r, int argc, char **argv) {
    watchdog_set(flags_timeout(argc, argv), NULL);
    ranks_start();

    // 1. Parse the flags.
    json_t *typed = flags_parse(argc, argv);

    // 2. Merge those of the run that is resumed.
    const Resumed resumed = resume_merge(typed);
    const Options asked = options_asked(&resumed);

    // 3. Open the model and the data.
    const Sources sources = sources_open(&asked, &resumed);

    // 4. Settle everything: the options, the windows, the split and the folder. A plan ends here.
    const Options *o = options_settle(&asked, &sources);
    r->options = o;
    r->inputs = inputs_open(&sources, &o->data, &o->work, o->plan.ranks);
    if (o->sample.length) sample_check(o->sample, o->work.config.vocab, &sources);
    if (o->plan.ranks) plan_print(o->work, o->plan, o->memory, r->inputs.data);
    ranks_refuse_other_launchers();
    const Split split = split_make(&o->work.split, o->work.config.kv_heads, world.size, world.rank);
    claim_folder(r, sources, &split, resumed.checkpoint);

    // 5. Fit it in memory.
    r->placement = devices_open(o, &split);
    load_model(r, split);
    if (!is_finished(r)) begin(r);
}
