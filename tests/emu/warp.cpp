// What the lanes of a warp do together. Each lane leaves its operands at the meeting, and the op
// runs once for all. The layouts are the PTX manual's: lane l has g = l / 4 and t = l % 4, and h
// picks the low or high half of a register.
#include "emu.h"
#include "maps.h"

using namespace emu;

template <typename Operands>
static Operands &lane_of(void *const operands[WARP], int lane) {
    return *static_cast<Operands *>(operands[lane]);
}

static void require_full(unsigned mask, Site site) {
    if (mask != ~0u) fault("%s:%d: only full masks are emulated", site.file, site.line);
}

void __syncwarp(unsigned mask, Site site) {
    require_full(mask, site);
    meet([](void *const *, Site) {}, nullptr, site);
}

static void ballot_warp(void *const operands[WARP], Site) {
    unsigned votes = 0;
    for (int l = 0; l < WARP; l++) votes |= lane_of<unsigned>(operands, l) << l;
    for (int l = 0; l < WARP; l++) lane_of<unsigned>(operands, l) = votes;
}

unsigned __ballot_sync(unsigned mask, int vote, Site site) {
    require_full(mask, site);
    unsigned votes = vote != 0;
    meet(ballot_warp, &votes, site);
    return votes;
}

struct Shuffle {
    uint64_t given, taken;
    int from;
};

static void shuffle_warp(void *const operands[WARP], Site) {
    for (int l = 0; l < WARP; l++) {
        Shuffle &lane = lane_of<Shuffle>(operands, l);
        lane.taken = lane_of<Shuffle>(operands, lane.from).given;
    }
}

uint64_t emu::shuffle_bits(unsigned mask, uint64_t bits, int from, Site site) {
    require_full(mask, site);
    Shuffle lane = {bits, 0, from & (WARP - 1)};
    meet(shuffle_warp, &lane, site);
    return lane.taken;
}

struct Load {
    uint32_t *m;
    const void *row;
};

// Lane 8j + r names row r of matrix j. Register j gets M[g][2t + h], or M[2t + h][g] transposed.
template <bool transposed>
static void ldmatrix_warp(void *const operands[WARP], Site site) {
    for (int j = 0; j < 4; j++) {
        const void *rows[8];
        uint16_t matrix[8][8];
        for (int r = 0; r < 8; r++) {
            rows[r] = lane_of<Load>(operands, 8 * j + r).row;
            check_shared_range(rows[r], 16, site);
            memcpy(matrix[r], rows[r], 16);
        }
        count_bank_conflicts(rows, 16, site);
        for (int l = 0; l < WARP; l++) {
            Place low = matrix_place(l, 0, 0, transposed), high = matrix_place(l, 0, 1, transposed);
            lane_of<Load>(operands, l).m[j] =
                matrix[low.row][low.column] | (uint32_t)matrix[high.row][high.column] << 16;
        }
    }
}

void ldmatrix(uint32_t (&m)[4], const void *row, Site site) {
    Load lane = {m, row};
    meet(ldmatrix_warp<false>, &lane, site);
}

void ldmatrix_trans(uint32_t (&m)[4], const void *row, Site site) {
    Load lane = {m, row};
    meet(ldmatrix_warp<true>, &lane, site);
}

static void stmatrix_warp(void *const operands[WARP], Site site) {
    const void *rows[WARP];
    for (int l = 0; l < WARP; l++) {
        rows[l] = lane_of<Load>(operands, l).row;
        check_shared_range(rows[l], 16, site);
    }
    for (int j = 0; j < 4; j++) count_bank_conflicts(rows + 8 * j, 16, site);
    for (int i = 0; i < 8 * WARP; i++) {
        int l = i / 8, j = i / 2 % 4, h = i % 2;
        Place to = matrix_place(l, j, h, false);
        ((uint16_t *)rows[to.row])[to.column] = lane_of<Load>(operands, l).m[j] >> 16 * h;
    }
}

void stmatrix(void *row, const uint32_t (&m)[4], Site site) {
    Load lane = {(uint32_t *)m, row};
    meet(stmatrix_warp, &lane, site);
}

struct Product {
    float *c;
    const uint32_t *a;
    uint32_t b[2];
};

static float half(uint32_t pair, int h) {
    return __uint_as_float(h ? pair & 0xffff0000 : pair << 16);
}

// m16n8k16
static void mma_warp(void *const operands[WARP], Site) {
    float a[16][16];
    Row b[16], sums[16];
    for (int l = 0; l < WARP; l++) {
        const Product &lane = lane_of<Product>(operands, l);
        int g = l / 4, t = l % 4;
#pragma GCC unroll 2
        for (int h = 0; h < 2; h++) {
#pragma GCC unroll 4
            for (int j = 0; j < 4; j++)
                a[g + 8 * (j & 1)][2 * t + h + 8 * (j >> 1)] = half(lane.a[j], h);
            for (int j = 0; j < 2; j++) b[2 * t + h + 8 * j][g] = half(lane.b[j], h);
        }
#pragma GCC unroll 4
        for (int i = 0; i < 4; i++) sums[g + 8 * (i >> 1)][2 * t + (i & 1)] = lane.c[i];
    }
    for (int m = 0; m < 16; m++) tensor_core(sums[m], a[m], b);
    for (int l = 0; l < WARP; l++) {
        float *c = lane_of<Product>(operands, l).c;
#pragma GCC unroll 4
        for (int i = 0; i < 4; i++) c[i] = sums[l / 4 + 8 * (i >> 1)][2 * (l % 4) + (i & 1)];
    }
}

void mma(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1, Site site) {
    Product lane = {c, a, {b0, b1}};
    meet(mma_warp, &lane, site);
}
