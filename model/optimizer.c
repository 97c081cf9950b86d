#include "backend/trace.h"
#include "model/params.h"
#include "model/update.h"

// A linear warm-up. Then half a cosine down to min_lr, or else a level rate and a straight descent.
double schedule_lr(const Schedule *s, int step) {
    if (step <= s->warmup) return s->lr * step / s->warmup;
    double progress = (double)(step - s->warmup) / (s->steps - s->warmup), left = s->steps - step;
    if (s->decay_steps == COSINE)
        return s->min_lr + (s->lr - s->min_lr) * (1 + cos(M_PI * progress)) / 2;
    return left >= s->decay_steps ? s->lr : s->min_lr + (s->lr - s->min_lr) * left / s->decay_steps;
}

void optimizer_step(Params *p, float grad_norm, const Schedule *schedule, int step) {
    trace_compute("optimizer");
    double lr = schedule_lr(schedule, step), clip = schedule->grad_clip;
    AdamStep adam = {.grad_scale = clip > 0 ? fmin(1, clip / (grad_norm + 1e-6)) : 1,
                     .rate1 = 1 - schedule->betas[0],
                     .rate2 = 1 - schedule->betas[1],
                     .eps = 1e-8,
                     .step_size = lr / (1 - pow(schedule->betas[0], step)),
                     .correction = 1 / sqrt(1 - pow(schedule->betas[1], step))};
    for (int i = 0; i < p->tensor_count; i++) {
        const Tensor *t = &p->tensors[i];
        if (!p->units[t->unit].trained) continue;
        Arrays a = p->units[t->unit].own;
        Share mine = params_share(p, t, 0, (size_t)t->rows * t->cols, p->group.index);
        size_t at = mine.at;
        adam.keep = is_matrix(t->kind) ? 1 - lr * schedule->weight_decay : 1;
        adamw(a.state[MASTER] + at, a.working + at, a.state[MEAN] + at, a.state[VARIANCE] + at,
              a.grad + at, mine.count, adam);
    }
    params_empty_slots(p);
}
