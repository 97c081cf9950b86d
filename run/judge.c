// Judges checkpoints by forward passes, where the losses of the steps have not settled it.
//
// A higher loss may mean worse weights, or only harder data. To tell which, the checkpoints must be
// compared on the same windows.
#include "backend/trace.h"
#include "run/run.h"

enum { STEPS_BETWEEN_COMPARISONS = 32, FEWEST_TOKENS = 2048 };

// The loss of the loaded weights on the next steps' windows. NaN stands for no result.
static double loss_ahead(Run *r) {
    const Workload *w = &r->options->work;
    int count = MAX(JUDGING_STEPS * w->batch, FEWEST_TOKENS / w->split.seq_len);
    Inputs in = r->inputs; // a copy, so that a window that cannot be read does not end the run yet
    progress_begin("judging a checkpoint", ceil_div(count, w->split.dp) * w->config.layers);
    Losses v = evaluate(&r->model, &in, in.data, (int64_t)r->step * w->batch, count);
    double loss = mean_loss(&v, 0, v.bins);
    // Weights that have overflowed give every token the same probability, and never learn again.
    return fabs(loss - log(r->model.config.vocab)) > 1e-5 ? loss : NAN;
}

// Loads each checkpoint from the healthy one on. The newest whose loss is at most `slack` times the
// lowest becomes the healthy one. A loss above `bound` does not count.
static void compare(Run *r, double slack, double bound) {
    Health *h = &r->folder.health;
    double lowest = INFINITY;
    int before = h->healthy_step;
    for (int step = folder_next_whole(&r->folder, before - 1); step;
         step = folder_next_whole(&r->folder, step)) {
        checkpoint_load(&r->model.params, folder_checkpoint(r->folder.name, step).text);
        double loss = loss_ahead(r);
        if (loss < bound && loss <= slack * lowest) h->healthy_step = step;
        lowest = fmin(lowest, loss);
    }
    // If a checkpoint wins that was not healthy, it was the data that raised the loss.
    if (h->healthy_step > before) h->ceiling = fmax(h->ceiling, ABOUT_AS_GOOD * lowest);
    h->compared_step = r->step;
}

// The run's own weights come back from its newest checkpoint, so that must be whole.
static void compare_and_go_on(Run *r, double slack) {
    Text newest = folder_checkpoint(r->folder.name, r->step);
    if (!folder_next_whole(&r->folder, r->step - 1)) return;
    // Windows unlike the recent ones may be hard for all checkpoints, and then a broken one can win
    // by chance. So one that is clearly worse than random weights does not count.
    compare(r, slack, log(r->model.config.vocab) + 1);
    if (!folder_next_whole(&r->folder, r->step - 1))
        fail("%s was moved or changed while in use; put it back, and add --resume", newest.text);
    checkpoint_load(&r->model.params, newest.text);
}

// A later checkpoint must be no worse here, or small losses in quality would add up over a run.
void judge_crowded_folder(Run *r) {
    const Health *h = &r->folder.health;
    int since = r->step - MAX(h->healthy_step, h->compared_step);
    bool due = health_removable(h) > r->folder.keep + 2 && since > STEPS_BETWEEN_COMPARISONS;
    if (r->step == r->folder.saved_step && ranks_any(due)) compare_and_go_on(r, 1);
}

// No step follows the last checkpoint. It is worth judging only while an older one could then go.
void judge_last_checkpoint(Run *r) {
    Health *h = &r->folder.health;
    if (!ranks_any(health_removable(h) > r->folder.keep)) return;
    health_judge(h, r->step, loss_ahead(r));
    if (ranks_any(r->folder.writes && h->healthy_step < r->step))
        compare_and_go_on(r, ABOUT_AS_GOOD);
    folder_prune(&r->folder);
    if (health_removable(h) > r->folder.keep)
        say("notice: more than --keep checkpoints stay, since the last was not shown to be as "
            "good");
}

// With no healthy checkpoint to beat, the winner must beat a fresh start. A resumed run may have
// had a healthy one that its log does not show, so there it need only beat random weights.
void judge_after_divergence(Run *r) {
    const Health *h = &r->folder.health;
    double fresh = r->settings.saved ? log(r->model.config.vocab) : h->first_loss;
    compare(r, ABOUT_AS_GOOD, h->healthy_step ? INFINITY : fresh + 1);
}
