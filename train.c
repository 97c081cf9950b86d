// context.c trains a Llama-style decoder on sequences that are split over ranks.
//
// Every rank runs this same program and holds the same weights, but only some rows of each
// sequence. Ranks meet in two places: inside attention, where a query needs the keys of other
// ranks, and once a step, to sum their gradients. docs/tour.md walks through the rest.
#include <math.h>

#include "run/run.h"
#include "runtime/trace.h"

// Sums the mean loss of `count` windows from the `first` on, and with `differentiate` its gradient.
// Data-parallel groups take turns at the windows, and the ranks of a group share each of theirs.
// Returns the arithmetic that this rank's group did.
static double accumulate(Run *r, const Windows *windows, int64_t first, int count,
                         bool differentiate) {
    Model *m = &r->model;
    double flops = 0;
    gradients_clear(&m->grads, count);
    for (int i = m->split.dp.index; i < count; i += m->split.dp.size) {
        model_forward(m, inputs_window(r, windows, first + i));
        model_loss(m, 1.0 / ((double)count * windows->seq_len), differentiate);
        if (differentiate) model_backward(m);
        flops += model_flops(m);
    }
    return flops;
}

static Step train_step(Run *r, int64_t first) {
    Model *m = &r->model;
    double start = seconds_now();
    double flops = accumulate(r, &r->data, first, r->o.batch, true);
    Totals totals = gradients_reduce(&m->grads); // the all-reduce
    inputs_check(r);
    if (!isfinite(totals.loss) || !isfinite(totals.grad_norm) || totals.out_of_range)
        run_diverged(r, totals, first);
    // The same gradients meet the same weights on every rank, so the weights stay the same.
    optimizer_step(&r->optimizer, &m->params, m->grads.values, totals.grad_norm, &r->o.schedule,
                   ++r->step);
    return (Step){.totals = totals, .flops = flops, .seconds = seconds_now() - start};
}

static float validate(Run *r) {
    accumulate(r, &r->val, 0, r->val_windows, false);
    Totals totals = gradients_reduce_loss(&r->model.grads);
    return inputs_missed(r) || totals.out_of_range ? NAN : totals.loss;
}

static void train(Run *r) {
    const Options *o = &r->o;
    while (r->step < r->last_step) {
        int64_t first = (int64_t)r->step * o->batch;
        if (o->trace && r->step + 1 == r->last_step) trace_start();
        Step step = train_step(r, first);
        trace_stop();
        step.validated =
            r->val_windows && (every(o->val_every, r->step) || r->step == o->schedule.steps);
        if (step.validated) step.val_loss = validate(r);
        run_end_step(r, &step); // logs, and may save or stop
    }
}

int main(int argc, char **argv) {
    static Run run;
    ranks_start();
    run.o = options_parse(argc, argv);
    inputs_open(&run);
    if (run.o.plan) plan_print(&run);
    run_start(&run);
    train(&run);
    run_finish(&run, 0);
}
