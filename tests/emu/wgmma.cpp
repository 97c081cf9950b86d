// wgmma, a warp's quarter at a time. A real one runs at any time until its wait. So its
// accumulators turn to NaN at once, and it reads its operands last.
#include <deque>
#include <map>
#include <vector>

#include "emu.h"
#include "maps.h"

using namespace emu;

namespace {

struct Product {
    Wgmma lanes[WARP];
    uint32_t a[WARP][4]; // as they were at the start
    int batch;
    Site site;
};

struct Accumulator {
    Row sums[16][32]; // [row][column / 8]
    int products;     // in flight
};

struct State {
    std::deque<Product> in_flight;
    std::map<const float *, Accumulator> accumulators; // by lane 0's registers
    int batches;
    bool fenced;
} states[RESIDENT][32];

State &my_state() { return states[resident][threadIdx.x / WARP]; }

float &sum_at(Accumulator &c, int lane, int i) {
    Place place = accumulator_place(lane, i);
    return ((float *)c.sums[place.row])[place.column];
}

// Calls f(r, k, value) for `count` rows of an operand, from `first` on.
template <typename F>
void read_operand(uint64_t descriptor, bool transposed, int first, int count, Site site, F f) {
    if (descriptor >> 46 & 0xffff) fault("%s:%d: stray bits in a descriptor", site.file, site.line);
    for (int r = 0; r < count; r += transposed ? 8 : 1)
        for (int k = 0; k < 16; k += transposed ? 1 : 8) { // 16 bytes are always together
            uint16_t piece[8];
            memcpy(piece,
                   read_as_proxy(operand_address(descriptor, transposed, first + r, k), site), 16);
            for (int i = 0; i < 8; i++) {
                float value = __uint_as_float(piece[i] << 16);
                if (transposed)
                    f(r + i, k, value);
                else
                    f(r, k + i, value);
            }
        }
}

void start_warp(void *const operands[WARP], Site site) {
    State &s = my_state();
    if (!s.fenced) fault("%s:%d: a wgmma with no fence since the last wait", site.file, site.line);
    Product &p = s.in_flight.emplace_back();
    p.batch = s.batches;
    p.site = site;
    const Wgmma &first = *(Wgmma *)operands[0];
    Accumulator &c = s.accumulators[first.d];
    for (int l = 0; l < WARP; l++) {
        p.lanes[l] = *(Wgmma *)operands[l];
        const Wgmma &w = p.lanes[l];
        if (w.a != first.a || w.b != first.b)
            fault("%s:%d: lanes with other descriptors", site.file, site.line);
        if (w.a_registers) memcpy(p.a[l], w.a_registers, sizeof p.a[l]);
        if (c.products) continue;
        for (int i = 0; i < w.n / 2; i++) sum_at(c, l, i) = w.d[i];
        poison(w.d, w.n / 2 * sizeof(float));
    }
    c.products++;
    // It may also read at once, so its tiles must be here.
    for (int r = 0; r < first.n; r += 64)
        read_as_proxy(operand_address(first.b, first.b_transposed, r, 0), site);
    if (!first.a_registers) read_as_proxy(operand_address(first.a, first.a_transposed, 0, 0), site);
}

void complete(State &s, const Product &p) {
    const Wgmma &w = p.lanes[0];
    float a[16][16];
    Row b[32][16];
    if (!w.a_registers)
        read_operand(w.a, w.a_transposed, threadIdx.x / WARP % 4 * 16, 16, p.site,
                     [&](int m, int k, float x) { a[m][k] = x; });
    for (int l = 0; w.a_registers && l < WARP; l++) {
        if (memcmp(p.a[l], p.lanes[l].a_registers, sizeof p.a[l]) != 0)
            fault("%s:%d: a wgmma's left operand was written before its wait", p.site.file,
                  p.site.line);
        for (int i = 0; i < 8; i++) {
            Place place = left_operand_place(l, i / 2, i % 2);
            a[place.row][place.column] = __uint_as_float(p.a[l][i / 2] >> i % 2 * 16 << 16);
        }
    }
    read_operand(w.b, w.b_transposed, 0, w.n, p.site,
                 [&](int n, int k, float x) { ((float *)&b[n / 8][k])[n % 8] = x; });

    Accumulator &c = s.accumulators[w.d];
    for (int m = 0; m < 16; m++)
        for (int piece = 0; piece < w.n / 8; piece++) {
            if (!w.add) c.sums[m][piece] = Row{};
            tensor_core(c.sums[m][piece], a[m], b[piece]);
        }
    if (--c.products) return;
    for (int l = 0; l < WARP; l++)
        for (int i = 0; i < w.n / 2; i++) {
            if (!isnan(p.lanes[l].d[i]))
                fault("%s:%d: a wgmma's accumulator was written before its wait", p.site.file,
                      p.site.line);
            p.lanes[l].d[i] = sum_at(c, l, i);
        }
}

void wait_warp(void *const operands[WARP], Site) {
    State &s = my_state();
    s.fenced = false;
    for (int end = s.batches - *(int *)operands[0];
         !s.in_flight.empty() && s.in_flight[0].batch < end;) {
        complete(s, s.in_flight[0]);
        s.in_flight.pop_front();
    }
}

} // namespace

void emu::start_wgmma(Wgmma product, Site site) { meet(start_warp, &product, site); }
void emu::wgmma_wait(int pending, Site site) { meet(wait_warp, &pending, site); }

void wgmma_fence(Site site) {
    meet([](void *const *, Site) { my_state().fenced = true; }, nullptr, site);
}

void wgmma_commit(Site site) {
    meet([](void *const *, Site) { my_state().batches++; }, nullptr, site);
}

void emu::wgmma_end_block() {
    for (unsigned warp = 0; warp * WARP < blockDim.x; warp++)
        if (!states[resident][warp].in_flight.empty())
            fault("a block ends with a wgmma that no wait has covered");
}
