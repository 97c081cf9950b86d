// Decides which checkpoints may go. judge.c takes over where the steps' losses do not settle that.
//
// A checkpoint is saved before anything shows whether its weights are good, so the steps after it
// judge it. It is healthy if their mean loss is about as low as the best that the run has had.
#include "run/out/folder.h"

// The ceiling is the lowest that a short running mean of the loss has been, with a margin for
// chance: 3%, plus the usual jump from one step to the next but at most 10%.
static void lower_ceiling(Health *h, double loss) {
    h->steps++;
    if (h->steps > 1) h->jump += (fabs(loss - h->last) - h->jump) / MIN(h->steps - 1, 32);
    h->mean += (loss - h->mean) / MIN(h->steps, 3);
    h->last = loss;
    double ceiling = ABOUT_AS_GOOD * h->mean + fmin(h->jump, h->mean / 10);
    if (h->steps == 1) h->first_loss = loss;
    h->ceiling = h->steps == 1 ? ceiling : fmin(h->ceiling, ceiling);
}

void health_add(Health *h, int step, bool removable) {
    APPEND(h->list, h->count) = (Checkpoint){step, removable, .first_loss = INFINITY};
}

// Where the loss is noisy, a few steps may be low by luck. So half of the usual jump is added
// first.
void health_judge(Health *h, int step, double loss) {
    if (loss + h->jump / 2 <= h->ceiling) h->healthy_step = MAX(h->healthy_step, step);
}

// A step with no targets shows nothing. Weights that give a loss but no gradient are broken.
void health_see_step(Health *h, int step, double loss, double grad_norm) {
    if (!(loss > 0)) return;
    if (grad_norm > 0) lower_ceiling(h, loss);
    for (Checkpoint *c = h->list; c < h->list + h->count && c->step < step; c++) {
        bool replaced = c + 1 < h->list + h->count && c[1].step < step; // by later weights
        if (c->seen == JUDGING_STEPS || (!c->seen && replaced)) continue;
        c->sum += grad_norm > 0 ? loss : INFINITY;
        c->seen++;
        if (c->seen == 1) c->first_loss = c->sum + h->jump / 2; // in case it was lucky
        // Only the first step ran on the checkpoint's own weights. If its loss is far above the
        // mean of the four, it is the one that counts.
        if (c->seen == JUDGING_STEPS)
            health_judge(h, c->step, fmax(c->sum / JUDGING_STEPS, c->first_loss - h->jump));
    }
}

// Of the checkpoints after the healthy one, that with the lowest first loss, or NULL. It may be
// waiting for its verdict, or be good itself and have been followed by a bad update.
static const Checkpoint *most_promising(const Health *h) {
    const Checkpoint *best = NULL;
    for (const Checkpoint *c = h->list; c < h->list + h->count; c++)
        if (c->step > h->healthy_step && c->first_loss < (best ? best->first_loss : INFINITY))
            best = c;
    return best;
}

int health_removable(const Health *h) {
    int count = 0;
    for (int i = 0; i < h->count; i++)
        if (h->list[i].removable) count++;
    return count;
}

// The newest `keep` checkpoints stay. An older one goes once a later one is healthy. It also goes
// if there would be more than keep + 2, unless it is the most promising, or the healthy one. With
// none known to be healthy, as may be after a resume, the oldest takes that place.
Checkpoint *health_next_to_remove(const Health *h, int keep) {
    int spare = health_removable(h) - keep, older = 0;
    const Checkpoint *promising = most_promising(h);
    for (Checkpoint *c = h->list; older < spare; c++) {
        if (!c->removable) continue;
        bool needed = c->step == (h->healthy_step ?: h->list->step) || c == promising;
        if (c->step < h->healthy_step || (spare > 2 && !needed)) return c;
        older++;
    }
    return NULL;
}
