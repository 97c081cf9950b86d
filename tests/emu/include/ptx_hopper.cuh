// The stand-in for backend/cuda/ptx_hopper.cuh, which documents these functions.
#pragma once
#include <cuda.h>
#include <ptx.cuh>

namespace emu {
void wgmma_wait(int pending, Site site);

struct Wgmma {
    float *d;
    int n;
    const uint32_t *a_registers; // or NULL
    uint64_t a, b;
    bool a_transposed, b_transposed, add;
};
void start_wgmma(Wgmma product, Site site);
} // namespace emu

#define HERE emu::Site site = emu::Site::here()

uint32_t shared_address(const void *p);

template <int COUNT>
void shrink_registers(HERE) {
    __syncwarp(~0u, site);
}

template <int COUNT>
void grow_registers(HERE) {
    __syncwarp(~0u, site);
}

typedef uint64_t Barrier;
void barrier_init(Barrier *b, int arrivals, HERE);
void barrier_arrive_and_expect(Barrier *b, int bytes, HERE);
inline void barrier_arrive(Barrier *b, HERE) { barrier_arrive_and_expect(b, 0, site); }
bool barrier_passed(Barrier *b, unsigned parity, HERE);

void tma_load(void *shared, const CUtensorMap &map, int x, int y, int z, Barrier *b, HERE);
void tma_add(const CUtensorMap &map, int x, int y, int z, const void *shared, HERE);
void tma_add_wait();
void proxy_fence(HERE);
inline void global_proxy_fence() {}
void stmatrix(void *row, const uint32_t (&m)[4], HERE);

void wgmma_fence(HERE);
void wgmma_commit(HERE);

template <int PENDING>
void wgmma_wait(HERE) {
    emu::wgmma_wait(PENDING, site);
}

inline void pin(float &) {}
inline void pin(uint32_t &) {}

template <bool TRANSPOSED, int PIECES>
void wgmma(float (&d)[PIECES][4], uint64_t a, uint64_t b, int add, HERE) {
    emu::start_wgmma({(float *)d, 8 * PIECES, nullptr, a, b, TRANSPOSED, TRANSPOSED, add != 0},
                     site);
}

template <int PIECES>
void wgmma(float (&d)[PIECES][4], const uint32_t (&a)[4], uint64_t b, HERE) {
    emu::start_wgmma({(float *)d, 8 * PIECES, a, 0, b, false, true, true}, site);
}

#undef HERE
