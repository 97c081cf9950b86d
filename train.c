// context.c trains a Llama-style decoder on sequences that are split over ranks.
//
// Every rank runs this same program, on only some rows of each sequence. Ranks meet inside
// attention, where a query needs the keys of other ranks, and during the backward pass, to sum
// their gradients. With --fsdp they also gather each layer's weights before they use it.
// train_mini.c shows the idea in one file, and docs/tour.md leads from there to this program.
#include "backend/trace.h"
#include "run/run.h"

// A step trains on `batch` windows of the data. With --dp, each data-parallel group of ranks takes
// some of them. Each token's loss is divided by the whole step's number of targets, so ranks only
// have to add up their gradients.
static Step train_step(Run *r, int64_t first) {
    Model *m = &r->model;
    Inputs *in = &r->inputs;
    const Workload *work = &r->options->work;
    Group dp = m->split.dp;
    int batch = work->batch;
    double start = seconds_now(), flops = 0;
    int64_t targets = inputs_targets(in, first, batch);

    progress_begin("step", 3.0 * m->config.layers * batch / dp.size);
    gradients_clear(&m->grads, batch);
    for (int i = dp.index; i < batch; i += dp.size) {
        m->grads.last = i + dp.size >= batch; // the all-reduce then starts during the backward pass
        model_forward(m, inputs_window(in, in->data, first + i), true);
        model_loss(m, 1.0 / MAX(targets, 1), true);
        model_backward(m);
        Flops work_done = model_flops(m, model_pairs(m));
        flops += work_done.forward + work_done.backward;
    }
    Totals totals = gradients_reduce(&m->grads); // waits for the all-reduce

    run_check_inputs(r);
    if (!isfinite(totals.loss) || !isfinite(totals.grad_norm)) run_diverged(r, first);
    // Ranks that hold the same weights have the same gradients, so they make the same update.
    r->step++;
    optimizer_step(&m->params, totals.grad_norm, &work->schedule, r->step);
    if (!targets) totals.loss = NAN; // and not a perfect 0
    return (Step){.number = r->step,
                  .totals = totals,
                  .lr = schedule_lr(&work->schedule, r->step),
                  .tokens = (int64_t)batch * work->split.seq_len,
                  .flops = flops * dp.size,
                  .seconds = seconds_now() - start};
}

static void train(Run *r) {
    run_make_up_validation(r);
    while (r->step < r->last_step) {
        if (r->trace && r->step + 1 == r->last_step) trace_start();
        Step step = train_step(r, (int64_t)r->step * r->options->work.batch);
        trace_stop();
        run_end_step(r, &step); // validates, logs, and may save or stop
    }
}

int main(int argc, char **argv) {
    static Run run;
    run_start(&run, argc, argv);
    if (run.options->work.schedule.steps)
        train(&run);
    else
        run_without_steps(&run);
    run_finish(&run);
}
