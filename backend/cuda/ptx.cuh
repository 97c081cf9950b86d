// The inline PTX that every GPU since sm_80 has, and the one kernel launch. With ptx_hopper.cuh,
// this is all that the emulator must replace: the rest of the .cu files is plain C++.
#pragma once
#include <cuda_runtime.h>
#include <stdint.h>

template <typename... Params, typename... Args>
void launch_on(cudaStream_t stream, void (*kernel)(Params...), dim3 grid, int threads,
               size_t shared_bytes, Args... args) {
    kernel<<<grid, threads, shared_bytes, stream>>>(args...);
}

// The block's dynamic shared memory. No kernel declares static shared memory. Hopper's
// swizzling acts on whole addresses, and so needs this alignment.
template <typename T>
__device__ inline T *shared_memory() {
    extern __shared__ __align__(1024) unsigned char block_memory[];
    return reinterpret_cast<T *>(block_memory);
}

__device__ inline uint32_t shared_address(const void *p) { return __cvta_generic_to_shared(p); }

// Rounds two floats to the nearest bf16; `low` lands in the low half.
__device__ inline uint32_t pack_bf16(float low, float high) {
    uint32_t pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

__device__ inline float fast_exp2(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

// Starts a copy of 16 or 4 aligned bytes to shared memory. If !inside, it reads nothing and
// writes zeros.
__device__ inline void cp_async_16(void *shared, const void *global, bool inside) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(shared)),
                 "l"(global), "r"(inside ? 16 : 0)
                 : "memory");
}

__device__ inline void cp_async_4(void *shared, const void *global, bool inside) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(shared_address(shared)),
                 "l"(global), "r"(inside ? 4 : 0)
                 : "memory");
}

// Waits for all of this thread's copies. Other threads see them after a barrier as well.
__device__ inline void cp_async_wait() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// A warp loads four 8x8 matrices of bf16. Lane 8j + r names row r of matrix j, and lane l gets
// elements 2(l%4) and 2(l%4) + 1 of row l/4 of matrix j (or of its transpose) in m[j].
#define LDMATRIX(HOW)                                                                              \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" HOW ".shared.b16 {%0, %1, %2, %3}, [%4];"         \
                 : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])                                  \
                 : "r"(shared_address(row))                                                        \
                 : "memory")
__device__ inline void ldmatrix(uint32_t (&m)[4], const void *row) { LDMATRIX(""); }
__device__ inline void ldmatrix_trans(uint32_t (&m)[4], const void *row) { LDMATRIX(".trans"); }

// A warp computes c[16][8] += a[16][16] b[16][8] on the tensor cores, from bf16 into fp32.
// In lane l, c[i] is row l/4 + 8(i/2), column 2(l%4) + i%2.
__device__ inline void mma(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
                 "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                 : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// ---- Between blocks ----

// *to += x. The memory system does the add, so the thread need not wait for *to.
__device__ inline void add_to_global(float *to, float x) {
    asm volatile("red.global.add.f32 [%0], %1;" ::"l"(to), "f"(x) : "memory");
}

// A counter in global memory orders the work of two blocks. A thread that reads an increment also
// sees what the other block wrote before it.
__device__ inline int counter_read(const int *counter) {
    int value;
    asm volatile("ld.acquire.gpu.global.b32 %0, [%1];" : "=r"(value) : "l"(counter) : "memory");
    return value;
}

__device__ inline void counter_increment(int *counter) {
    asm volatile("red.release.gpu.global.add.s32 [%0], 1;" ::"l"(counter) : "memory");
}

__device__ inline uint32_t slow_clock() { // ticks every 4.3 seconds
    uint32_t ticks;
    asm volatile("mov.u32 %0, %%globaltimer_hi;" : "=r"(ticks));
    return ticks;
}

// After half a minute it traps, where a GPU would otherwise hang. brkpt assembles to the same
// BPT.TRAP as trap, but with a trap ptxas holds all warpgroups to the registers they start with.
template <typename Done>
__device__ inline void spin_until(Done done) {
    if (done()) return;
    for (uint32_t start = slow_clock(); !done();)
        if (slow_clock() - start > 7) asm volatile("brkpt;");
}
