// Which rank of a group holds which parameters, and how the others get them.
#include "backend/comm.h"
#include "model/params.h"

void params_empty_slots(Params *p) {
    for (int i = 0; i < COUNT(p->in_slot); i++) p->in_slot[i] = NO_UNIT;
}

void params_share_out(Params *p, Group group) {
    p->group = group;
    params_empty_slots(p);
    for (int i = 0; i < p->unit_count; i++) {
        Unit *u = &p->units[i];
        u->sharded = group.size > 1 && i >= EMBEDDING;
        u->part =
            u->sharded ? (size_t)round_up(ceil_div(u->count, group.size), NORM_BLOCK) : u->count;
        size_t before = u->sharded ? MIN(u->count, group.index * u->part) : 0;
        u->mine = MIN(u->part, u->count - before);
        u->first_block = p->blocks + before / NORM_BLOCK;
        if (u->trained) p->blocks += ceil_div(u->count, NORM_BLOCK);
    }
}

// ---- Memory ----

static void take_weights(Arrays *a, Memory *memory, double count, double trained, bool exact) {
    a->working = memory_take_zeros(memory, count * real_bytes());
    a->grad = memory_take_zeros(memory, trained * sizeof *a->grad);
    if (exact) a->fixed = memory_take_zeros(memory, trained * sizeof *a->fixed);
}

// The ops read the vectors' master, so that is always there, and on the device.
static void take_state(Unit *u, bool vectors, Memory *memory, Memory *for_optimizer) {
    float **state = u->own.state;
    double bytes = (double)u->part * sizeof(float);
    if (!backend.is_gpu)
        state[MASTER] = (float *)u->own.working;
    else if (vectors || u->trained)
        state[MASTER] = memory_take_zeros(vectors ? memory : for_optimizer, bytes);
    for (State s = MEAN; s < STATE_COUNT && u->trained; s++)
        state[s] = memory_take_zeros(for_optimizer, bytes);
}

void params_reserve(Params *p, Memory *memory, Memory *for_weights, Memory *for_optimizer,
                    bool exact) {
    size_t slot = 0, trained_slot = 0;
    double before = memory->bytes;
    for (int i = 0; i < p->unit_count; i++) {
        Unit *u = &p->units[i];
        if (!for_optimizer) u->trained = false;
        u->on_host = for_weights->pinned && i >= EMBEDDING;
        take_weights(&u->own, u->on_host ? for_weights : memory, u->part, u->trained ? u->part : 0,
                     exact);
        take_state(u, holds_vectors(i), memory, for_optimizer);
        if (needs_slot(u)) slot = MAX(slot, p->group.size * u->part);
        if (needs_slot(u) && u->trained) trained_slot = MAX(trained_slot, p->group.size * u->part);
    }
    p->own_bytes = memory->bytes - before;
    for (int i = 0; i < COUNT(p->slots); i++)
        take_weights(&p->slots[i], memory, slot, trained_slot, exact);
    if (backend.is_gpu && !p->units[FIRST_LAYER].trained) TAKE(memory, p->staging, PIECE, 1);
}

// ---- Slots ----

const Arrays *params_whole(const Params *p, int unit) {
    return needs_slot(unit_of(p, unit)) ? &p->slots[unit % 2] : &unit_of(p, unit)->own;
}

void params_fetch(Params *p, int unit) {
    const Unit *u = unit_of(p, unit);
    if (!needs_slot(u) || p->in_slot[unit % 2] == unit) return;
    p->in_slot[unit % 2] = unit;
    real *whole = p->slots[unit % 2].working, *part = u->own.working;
    if (u->on_host) {
        part = whole + p->group.index * u->part;
        device_copy_start(part, u->own.working, u->part * sizeof(real), false);
        comm_follow_copies();
    }
    if (u->sharded) comm_gather(whole, part, u->part * sizeof(real));
}

// ---- Reading and writing tensors ----

Share params_share(const Params *p, const Tensor *t, size_t from, size_t count, int member) {
    const Unit *u = &p->units[t->unit];
    size_t start = t->offset + from, part_start = u->sharded ? member * u->part : 0;
    size_t lo = MAX(start, part_start), hi = MIN(start + count, part_start + u->part);
    return lo < hi ? (Share){lo - start, lo - part_start, hi - lo} : (Share){0};
}

void params_write(Params *p, const float *host, State state, const Tensor *t, size_t from,
                  size_t count) {
    const Arrays *own = &p->units[t->unit].own;
    Share mine = params_share(p, t, from, count, p->group.index);
    float *to = own->state[state] ? own->state[state] + mine.at : p->staging;
    device_upload(to, host + mine.skip, mine.count * sizeof *host);
    if (state == MASTER && backend.is_gpu) device_narrow(own->working + mine.at, to, mine.count);
    params_empty_slots(p);
}

void params_read(const Params *p, float *host, State state, const Tensor *t, size_t from,
                 size_t count) {
    const Unit *u = &p->units[t->unit];
    for (int member = 0; member < (u->sharded ? p->group.size : 1); member++) {
        Share s = params_share(p, t, from, count, member);
        if (s.count == 0) continue;
        if (world.rank == member)
            device_download(host + s.skip, u->own.state[state] + s.at, s.count * sizeof *host);
        ranks_hand_in(host + s.skip, s.count * sizeof *host, member);
    }
}
