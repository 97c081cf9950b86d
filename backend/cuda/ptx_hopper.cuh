// The inline PTX that only Hopper has (sm_90a): mbarriers, the TMA, and wgmma.
#pragma once
#include <cuda.h>
#include <ptx.cuh>

// A warpgroup gives up registers, or waits until it can take those that others gave up.
template <int COUNT>
__device__ inline void shrink_registers() {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}

template <int COUNT>
__device__ inline void grow_registers() {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
}

// ---- Waiting ----

// An mbarrier counts arrivals and expected bytes. When all have come, its phase ends.
typedef uint64_t Barrier;

__device__ inline void barrier_init(Barrier *b, int arrivals) { // a __syncthreads must follow
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;\n"
                 "fence.mbarrier_init.release.cluster;" ::"r"(shared_address(b)),
                 "r"(arrivals)
                 : "memory");
}

__device__ inline void barrier_arrive(Barrier *b) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(b)) : "memory");
}

__device__ inline void barrier_arrive_and_expect(Barrier *b, int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(b)),
                 "r"(bytes)
                 : "memory");
}

// Was the last phase to end of this parity? Phases count from 0, so a new barrier has passed 1.
__device__ inline bool barrier_passed(Barrier *b, unsigned parity) {
    uint32_t passed;
    asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2;\n"
                 "selp.b32 %0, 1, 0, p; }"
                 : "=r"(passed)
                 : "r"(shared_address(b)), "r"(parity)
                 : "memory");
    return passed;
}

// ---- The TMA: one thread moves a box of a tensor, which a map describes ----

// Elements outside the tensor arrive as zeros. All of the box's bytes count at the barrier.
__device__ inline void tma_load(void *shared, const CUtensorMap &map, int x, int y, int z,
                                Barrier *b) {
    asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes "
                 "[%0], [%1, {%2, %3, %4}], [%5];" ::"r"(shared_address(shared)),
                 "l"(&map), "r"(x), "r"(y), "r"(z), "r"(shared_address(b))
                 : "memory");
}

// Adds a box to the tensor, but for what lies outside it.
__device__ inline void tma_add(const CUtensorMap &map, int x, int y, int z, const void *shared) {
    asm volatile("cp.reduce.async.bulk.tensor.3d.global.shared::cta.add.bulk_group "
                 "[%0, {%1, %2, %3}], [%4];" ::"l"(&map),
                 "r"(x), "r"(y), "r"(z), "r"(shared_address(shared))
                 : "memory");
}

// Until this thread's adds have reached the tensor. With .read, they would only have left the box.
__device__ inline void tma_add_wait() {
    asm volatile("cp.async.bulk.commit_group;\ncp.async.bulk.wait_group 0;" ::: "memory");
}

// The TMA and wgmma reach shared memory by another path, and see a thread's stores only after this.
__device__ inline void proxy_fence() {
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// Likewise, the TMA's adds come after what this thread has learnt from a counter only after this.
__device__ inline void global_proxy_fence() {
    asm volatile("fence.proxy.async.global;" ::: "memory");
}

// The opposite of ldmatrix.
__device__ inline void stmatrix(void *row, const uint32_t (&m)[4]) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                     shared_address(row)),
                 "r"(m[0]), "r"(m[1]), "r"(m[2]), "r"(m[3])
                 : "memory");
}

// ---- wgmma: four warps start d[64][N] += a[64][16] b[N][16]^T, and go on ----
// Each warp has 16 rows of d, laid out as mma's pieces. A fence comes before a batch and a commit
// after it. Its registers and shared operands are off limits until a wait covers it.

__device__ inline void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ inline void wgmma_commit() {
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int PENDING> // the newest batches that may still be running
__device__ inline void wgmma_wait() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// The compiler does not know that a fence or a wait concerns a register. This makes it keep the
// register's uses on their side.
__device__ inline void pin(float &x) { asm volatile("" : "+f"(x)::"memory"); }
__device__ inline void pin(uint32_t &x) { asm volatile("" : "+r"(x)::"memory"); }

// PTX wants every register of d spelled out.
// clang-format off
#define PIECE(i) "+f"(d[i][0]), "+f"(d[i][1]), "+f"(d[i][2]), "+f"(d[i][3])
#define PIECES_32(i) PIECE(i), PIECE(i + 1), PIECE(i + 2), PIECE(i + 3)
#define PIECES_64(i) PIECES_32(i), PIECES_32(i + 4)
#define PIECES_128(i) PIECES_64(i), PIECES_64(i + 8)
#define NAMES_32 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15"
#define NAMES_64 NAMES_32 ",%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define NAMES_128 NAMES_64 ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47" \
                           ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define WGMMA(N, ADD, OPERANDS, ...) \
    if constexpr (PIECES * 8 == N) \
        asm volatile("{ .reg .pred p; setp.ne.b32 p, " ADD ", 0;\n" \
                     "wgmma.mma_async.sync.aligned.m64n" #N "k16.f32.bf16.bf16 {" NAMES_##N "}, " \
                     OPERANDS "; }" : PIECES_##N(0) : __VA_ARGS__)
// clang-format on

// a and b are descriptors of shared memory. TRANSPOSED: both are stored with k down the rows.
template <bool TRANSPOSED, int PIECES>
__device__ inline void wgmma(float (&d)[PIECES][4], uint64_t a, uint64_t b, int add) {
    static_assert(PIECES == 4 || PIECES == 8 || PIECES == 16);
    WGMMA(32, "%16", "%17, %18, p, 1, 1, %19, %19", "r"(add), "l"(a), "l"(b), "n"(+TRANSPOSED));
    WGMMA(64, "%32", "%33, %34, p, 1, 1, %35, %35", "r"(add), "l"(a), "l"(b), "n"(+TRANSPOSED));
    WGMMA(128, "%64", "%65, %66, p, 1, 1, %67, %67", "r"(add), "l"(a), "l"(b), "n"(+TRANSPOSED));
}

// a is in registers, as mma takes it, and b is stored with k down the rows.
template <int PIECES>
__device__ inline void wgmma(float (&d)[PIECES][4], const uint32_t (&a)[4], uint64_t b) {
    static_assert(PIECES == 8 || PIECES == 16);
#define INPUTS "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b)
    WGMMA(64, "1", "{%32, %33, %34, %35}, %36, p, 1, 1, 1", INPUTS);
    WGMMA(128, "1", "{%64, %65, %66, %67}, %68, p, 1, 1, 1", INPUTS);
#undef INPUTS
}
