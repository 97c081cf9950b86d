// Which rank of a group holds which parameters, and how the others get them.
#include "backend/comm.h"
#include "model/params.h"

void params_empty_slots(Params *p) {
    for (int i = 0; i < COUNT(p->in_slot); i++) p->in_slot[i] = NO_UNIT;
}

void params_share_out(Params *p, Group group) {
    p->group = group;
    params_empty_slots(p);
    for (int i = 0; i < own_units(p); i++) {
        Unit *u = &p->units[i];
        u->shared = group.size > 1 && i != VECTORS;
        u->part =
            u->shared ? (size_t)round_up(ceil_div(u->count, group.size), NORM_BLOCK) : u->count;
        size_t before = u->shared ? MIN(u->count, group.index * u->part) : 0;
        u->mine = MIN(u->part, u->count - before);
        u->at = p->held;
        u->first_block = p->blocks + before / NORM_BLOCK;
        p->held += u->part;
        p->blocks += ceil_div(u->count, NORM_BLOCK);
        if (u->shared) p->slot = MAX(p->slot, group.size * u->part);
    }
    if (p->tied) p->units[head_unit(p)] = p->units[EMBEDDING];
}

void params_reserve(Params *p, Memory *memory, Memory *for_optimizer) {
    size_t vectors = p->units[VECTORS].count;
    TAKE_REALS(memory, p->working, p->held + 2 * p->slot, 1);
    if (memory->allocate) device_zero(p->working, p->held * sizeof(real));
    if (backend.is_gpu) {
        TAKE(memory, p->vectors, vectors + (for_optimizer ? 0 : PIECE), 1);
    } else { // the working weights are floats, and so are their own master
        p->vectors = (float *)p->working;
        p->state[MASTER] = p->vectors;
    }
    for (State s = backend.is_gpu ? MASTER : MEAN; for_optimizer && s < STATE_COUNT; s++) {
        TAKE(for_optimizer, p->state[s], p->held, 1);
        if (memory->allocate) device_zero(p->state[s], p->held * sizeof(float));
    }
}

// When it only evaluates, a GPU keeps no master of its matrices. Their floats are then uploaded, a
// piece at a time, to spare room after the vectors, and rounded from there into `working`.
float *params_state(const Params *p, State state, size_t at) {
    size_t vectors = p->units[VECTORS].count;
    if (state == MASTER && (at < vectors || !p->state[MASTER]))
        return p->vectors + MIN(at, vectors);
    return p->state[state] + at;
}

size_t params_place(const Params *p, Weight w) {
    const Unit *u = &p->units[w.unit];
    return (u->shared ? params_slot(p, w.unit) : u->at) + w.offset;
}

void params_fetch(Params *p, int unit) {
    const Unit *u = &p->units[unit];
    if (!u->shared || p->in_slot[unit % 2] == unit) return;
    p->in_slot[unit % 2] = unit;
    comm_gather(p->working + params_slot(p, unit), p->working + u->at, u->part * sizeof(real));
}

Share params_share(const Params *p, const Tensor *t, size_t from, size_t count, int member) {
    const Unit *u = &p->units[t->unit];
    size_t start = t->offset + from, part_start = u->shared ? member * u->part : 0;
    size_t lo = MAX(start, part_start), hi = MIN(start + count, part_start + u->part);
    return lo < hi ? (Share){lo - start, u->at + lo - part_start, hi - lo} : (Share){0};
}

void params_write(Params *p, const float *host, State state, const Tensor *t, size_t from,
                  size_t count) {
    Share mine = params_share(p, t, from, count, p->group.index);
    float *to = params_state(p, state, mine.at);
    device_upload(to, host + mine.skip, mine.count * sizeof *host);
    if (state == MASTER && backend.is_gpu) device_narrow(p->working + mine.at, to, mine.count);
    params_empty_slots(p);
}

void params_read(const Params *p, float *host, State state, const Tensor *t, size_t from,
                 size_t count) {
    for (int member = 0; member < (p->units[t->unit].shared ? p->group.size : 1); member++) {
        Share s = params_share(p, t, from, count, member);
        if (s.count == 0) continue;
        if (world.rank == member)
            device_download(host + s.skip, params_state(p, state, s.at), s.count * sizeof *host);
        ranks_hand_in(host + s.skip, s.count * sizeof *host, member);
    }
}
