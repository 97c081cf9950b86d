// context.c trains a Llama-style decoder on sequences that are split over ranks.
//
// Every rank runs this same program with the same weights, but only some rows of each sequence.
// Ranks meet in two places: inside attention, where a query needs the keys of other ranks, and once
// a step, to sum their gradients. docs/tour.md walks through the rest.
#include <math.h>

#include "run/run.h"
#include "runtime/trace.h"

// Data-parallel groups take turns at a step's windows, and the ranks of a group share each of
// theirs. Every token's loss is scaled from the start, so all that is left is to add up.
static Step train_step(Run *r, int64_t first) {
    Model *m = &r->model;
    Group dp = m->split.dp;
    int batch = r->o.batch;
    double start = seconds_now(), flops = 0;
    double scale = 1.0 / MAX(inputs_targets(r, &r->data, first, batch), 1);

    gradients_clear(&m->grads, batch);
    for (int i = dp.index; i < batch; i += dp.size) {
        m->grads.last = i + dp.size >= batch; // the all-reduce then starts during the backward pass
        model_forward(m, inputs_window(r, &r->data, first + i), true);
        model_loss(m, scale, true);
        model_backward(m);
        flops += model_flops(m);
    }
    Totals totals = gradients_reduce(&m->grads); // and ends here

    inputs_check(r);
    if (!isfinite(totals.loss) || !isfinite(totals.grad_norm) || totals.out_of_range)
        run_diverged(r, totals, first);
    // The same gradients meet the same weights on every rank, so the weights stay the same.
    optimizer_step(&m->params, m->grads.values, totals.grad_norm, &r->o.schedule, ++r->step);
    return (Step){.totals = totals, .flops = flops, .seconds = seconds_now() - start};
}

static void train(Run *r) {
    const Options *o = &r->o;
    while (r->step < r->last_step) {
        if (o->trace && r->step + 1 == r->last_step) trace_start();
        Step step = train_step(r, (int64_t)r->step * o->batch);
        trace_stop();
        if (every(o->val_every, r->step) || r->step == o->schedule.steps) step.val = evaluate(r);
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
    if (run.o.schedule.steps)
        train(&run);
    else
        run_without_steps(&run);
    if (run.o.sample) sample(&run);
    run_finish(&run, 0);
}
