// Launches the portable kernels, which run on the tensor cores of any GPU since sm_80, or passes
// the call on to the Hopper kernels.
#include "attention/kernels/portable/backward.cuh"
#include "attention/kernels/portable/forward.cuh"

// Tiles are as large as fits in 255 registers without a spill. At that an SM has the registers for
// two blocks, and every GPU since sm_80 has the shared memory for two of 49 KiB.
template <int D>
static void forward(float *out, float *lse, Block b) {
    constexpr int N = D == 128 ? 32 : 64;
    using Tiles = ForwardTiles<D, N>;
    static_assert(sizeof(Tiles) <= 49 << 10);
    for_each_key_stretch(b, Tiles::QUERIES, [&](Launch l) {
        launch(forward_kernel<D, N>, l.blocks(), Tiles::THREADS, sizeof(Tiles), out, lse, l);
    });
}

// Queries come in tiles of 64, in two stages. At head size 128 that takes 148 KiB, which an A100
// has. An RTX card has 99 KiB, and takes tiles of 32 in one stage. The bits are the same.
template <int D, int M = 64, int STAGES = 2>
static void backward(BackwardArgs g, Block b) {
    constexpr size_t BYTES = sizeof(BackwardTiles<D, M, STAGES>);
    if constexpr (BYTES > 99 << 10)
        if (BYTES > block_shared_bytes) return backward<D, 32, 1>(g, b);
    for_each_query_stretch(g, b, [&](Launch l) {
        launch(backward_kernel<D, M, STAGES>, l.blocks(), BOTH_TEAMS, BYTES, g, l);
    });
}

// ---- Which kernels ----

static bool hopper;

bool flash_use_hopper(bool asked) {
    hopper = asked && HOPPER;
    // A kernel that traps fails some later call, and nothing tells which kernel it was.
    trap_advice = hopper ? "; if the Hopper kernels are the cause, use --kernels portable" : "";
    return hopper == asked;
}

void flash_forward(float *out, float *lse, Block block) {
    if constexpr (HOPPER)
        if (hopper) return hopper_forward(out, lse, block);
    if (block.h.head_dim == 32) forward<32>(out, lse, block);
    if (block.h.head_dim == 64) forward<64>(out, lse, block);
    if (block.h.head_dim == 128) forward<128>(out, lse, block);
}

void flash_backward(BackwardArgs args, Block block) {
    if constexpr (HOPPER)
        if (hopper) return hopper_backward(args, block);
    if (block.h.head_dim == 32) backward<32>(args, block);
    if (block.h.head_dim == 64) backward<64>(args, block);
    if (block.h.head_dim == 128) backward<128>(args, block);
}
