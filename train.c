// context.c trains a Llama-style decoder on sequences that are split over ranks.
//
// Every rank runs this same program and holds the same weights, but only some rows of each
// sequence. Ranks meet in two places: inside attention, where a query needs the keys of other
// ranks, and once a step, to sum their gradients. docs/tour.md walks through the rest.
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "data/windows.h"
#include "model/huggingface.h"
#include "model/model.h"
#include "runtime/footprint.h"
#include "runtime/plan.h"
#include "runtime/ranks.h"
#include "runtime/report.h"
#include "runtime/run.h"
#include "runtime/trace.h"

enum { SAVE_SECONDS = 30 * 60, STATUS_STOPPED = 75 };

typedef struct {
    Options o;
    Tokens tokens, val_tokens;
    Windows data, val;
    int *window; // [seq_len + 1] the sequence at hand, whole, on the host
    Device device;
    Memory memory;
    Model model;
    Optimizer optimizer;
    Run *run;
    int step; // the weights are those after this many steps
} Trainer;

// ---- Setting up ----

// Bytes are valid token ids, so a model with a tokenizer would take them and learn nonsense.
static void refuse_bytes(const Tokens *tokens, const char *init, int vocab) {
    if (tokens->is_text || (vocab > 256 && tokens_are_bytes(tokens)))
        refuse("%s is read as bytes, but the model has a tokenizer; run `data/prepare.py TEXT "
               "--tokenizer %s --out DIR` and give --data DIR/train",
               tokens->flag, init);
}

// The model's size may depend on the data, and what the data may hold depends on the model.
static void choose_model_and_data(Trainer *t) {
    Options *o = &t->o;
    Config loaded;
    if (o->init) loaded = huggingface_read_config(o->init);
    t->tokens = tokens_open("--data", o->data);
    t->val_tokens = tokens_open("--val-data", o->val_data);
    tokens_refuse_overlap(&t->tokens, &t->val_tokens);
    if (o->init && huggingface_has_tokenizer(o->init)) {
        refuse_bytes(&t->tokens, o->init, loaded.vocab);
        refuse_bytes(&t->val_tokens, o->init, loaded.vocab);
    }

    int vocab = 256;
    if (options_need_data_vocab(o) && t->tokens.count) vocab = tokens_vocab(&t->tokens);
    options_settle_model(o, o->init ? &loaded : NULL, vocab);

    int seq_len = o->split.seq_len;
    if (t->tokens.count)
        t->data = windows_open(&t->tokens, seq_len, o->config.vocab, !o->no_shuffle, o->seed);
    if (t->val_tokens.count)
        t->val = windows_open(&t->val_tokens, seq_len, o->config.vocab, false, 0);
    t->window = host_alloc(seq_len + 1, sizeof *t->window);
}

static void show_plan(Trainer *t) {
    device_use_threads(MAX(t->o.threads, 1));
    t->data.shuffle = false;
    const char *problem = t->data.count ? windows_read(&t->data, t->window, 0) : NULL;
    if (problem) refuse("%s", problem);
    plan_print(&t->o, t->data.count ? t->window : NULL);
}

// All memory is taken here. A step allocates none on the device.
static void build_model(Trainer *t) {
    const Options *o = &t->o;
    Model *m = &t->model;
    t->device = device_open(o->threads);
    footprint_check(o, &m->split, &t->device);
    comm_open(o->timeout);

    m->config = o->config;
    m->params = params_describe(&o->config);
    m->recompute = o->recompute;
    t->memory.allocate = true;
    model_plan(m, &t->memory);
    optimizer_plan(&t->optimizer, &m->params, &t->memory);

    if (t->step == 0 && o->init) huggingface_load_weights(&m->params, o->init);
    if (t->step == 0 && !o->init) params_randomize(&m->params, o->seed);
    run_begin(t->run, &m->params, &t->optimizer); // on a resume, this loads the checkpoint
}

// ---- One step ----

static void save(Trainer *t) {
    if (t->step > 0) run_save(t->run, &t->model.params, &t->optimizer, t->step);
}

// A bad token must stop all ranks together, so they look for one before any transfer starts.
static void check_windows(Trainer *t, const Windows *windows, int64_t first, int count) {
    Group dp = t->model.split.dp;
    const char *problem = NULL;
    for (int i = dp.index; i < count && !problem; i += dp.size)
        problem = windows_read(windows, t->window, first + i);
    if (!ranks_any(problem)) return;
    save(t);
    if (problem) refuse("%s", problem);
    ranks_agree();
}

// Sums the mean loss of `count` windows from the `first` on, and with `differentiate` its gradient.
// Data-parallel groups take turns at the windows, and the ranks of a group share each of theirs.
// Returns the arithmetic that this rank's group did.
static double accumulate(Trainer *t, const Windows *windows, int64_t first, int count,
                         bool differentiate) {
    Model *m = &t->model;
    Group dp = m->split.dp;

    double flops = 0;
    gradients_clear(&m->grads, count);
    for (int i = dp.index; i < count; i += dp.size) {
        const char *problem = windows_read(windows, t->window, first + i);
        if (problem) crash("%s", problem); // it was fine when it was checked
        model_forward(m, t->window);
        model_loss(m, 1.0 / ((double)count * windows->seq_len), differentiate);
        if (differentiate) model_backward(m);
        flops += sequence_flops(m, t->window);
    }
    return flops;
}

// Every rank has the same totals, so all of them come here together.
static void stop_on_bad_step(Trainer *t, Totals totals, int64_t first) {
    char windows[256] = "";
    for (int i = 0, length = 0; i < MIN(t->o.batch, 9); i++)
        length += snprintf(windows + length, sizeof windows - length, i < 8 ? " %lld" : " ...",
                           (long long)windows_pick(&t->data, first + i));
    save(t);
    fail("step %d, on window%s%s of --data: %s, so the update was not made%s; try a lower --lr",
         t->step + 1, t->o.batch > 1 ? "s" : "", windows,
         totals.out_of_range
             ? "a gradient is not finite, or outside the fixed-point range of --bitwise"
             : "the loss or its gradient is not finite",
         t->o.out && t->step ? " and the step before is saved" : "");
}

static int val_windows(const Trainer *t) { return MIN(t->o.val_windows, t->val.count); }

static float validate(Trainer *t) {
    accumulate(t, &t->val, 0, val_windows(t), false);
    Totals totals = gradients_reduce_loss(&t->model.grads);
    return totals.out_of_range ? NAN : totals.loss;
}

static bool every(int steps, int step) { return steps && step % steps == 0; }

static void train_step(Trainer *t, bool traced) {
    const Options *o = &t->o;
    Model *m = &t->model;
    int64_t first = (int64_t)t->step * o->batch;
    check_windows(t, &t->data, first, o->batch);
    if (traced) trace_start();
    double start = seconds_now();

    double flops = accumulate(t, &t->data, first, o->batch, true);
    Totals totals = gradients_reduce(&m->grads);
    if (!isfinite(totals.loss) || !isfinite(totals.grad_norm) || totals.out_of_range)
        stop_on_bad_step(t, totals, first);
    // The same gradients meet the same weights on every rank, so the weights stay the same.
    t->step++;
    optimizer_step(&t->optimizer, &m->params, m->grads.values, totals.grad_norm, &o->schedule,
                   t->step);

    double seconds = seconds_now() - start;
    if (traced) trace_stop();
    StepRecord record = {.step = t->step,
                         .loss = totals.loss,
                         .grad_norm = totals.grad_norm,
                         .lr = schedule_lr(&o->schedule, t->step),
                         .tokens_per_s = (double)o->batch * o->split.seq_len / seconds};
    record.has_val_loss =
        t->val.count && (every(o->val_every, t->step) || t->step == o->schedule.steps);
    if (record.has_val_loss) record.val_loss = validate(t);
    report_step(&record, o, seconds, flops, &t->device);
    run_log(t->run, &record);
}

// ---- The run ----

// Returns the exit status.
static int train(Trainer *t, int last_step) {
    const Options *o = &t->o;
    check_windows(t, &t->val, 0, val_windows(t));
    double saved_at = seconds_now();
    while (t->step < last_step) {
        train_step(t, o->trace && t->step + 1 == last_step);

        // Signals and clocks differ between ranks, so they vote.
        bool stop = ranks_any(ranks_stop_requested());
        bool overdue = !o->save_every && ranks_any(seconds_now() - saved_at > SAVE_SECONDS);
        if (stop || overdue || every(o->save_every, t->step) || t->step == last_step) {
            save(t);
            saved_at = seconds_now();
        }
        if (stop && t->step < last_step) {
            say("stopped by SIGUSR1 after step %d%s", t->step, o->out ? "; --resume goes on" : "");
            return STATUS_STOPPED;
        }
    }
    if (o->trace) trace_write();
    return 0;
}

int main(int argc, char **argv) {
    static Trainer t;
    const Options *o = &t.o;
    ranks_start();
    t.o = options_parse(argc, argv);
    choose_model_and_data(&t);
    if (o->plan) {
        show_plan(&t);
        ranks_exit(0);
    }

    t.model.split = split_make(&o->split, o->config.kv_heads, world.size, world.rank);
    t.run = run_open(o, &t.model.split, &t.tokens);
    t.step = run_saved_step(t.run);
    int last_step = o->stop_after ? MIN(o->stop_after, o->schedule.steps) : o->schedule.steps;
    int status = 0;
    if (t.step >= last_step) {
        say("%s has reached step %d already, so there is nothing to do", o->out, t.step);
    } else {
        if (o->trace) trace_open(o->trace);
        build_model(&t);
        report_start(o, &t.model, &t.data, &t.val, &t.device);
        status = train(&t, last_step);
        comm_close();
    }
    run_close(t.run);
    ranks_exit(status);
}
