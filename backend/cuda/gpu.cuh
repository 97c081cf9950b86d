// Shared by the CUDA back end's files: the streams, checked calls, launches and 16-byte accesses.
#pragma once
#include <ptx.cuh>

extern "C" {
#include "backend/comm.h"
#include "backend/host/watchdog.h"
#include "backend/trace.h"
}

// Kernels and cuBLAS run on the first. Every NCCL call goes on the second, so that they all keep
// one order on every rank.
extern cudaStream_t compute_stream, transfer_stream, copy_stream;

// What is put on `stream` from now on waits for all that is on `other` so far. The host goes on.
void follow(cudaStream_t stream, cudaStream_t other);
void gemm_open(); // sets up cuBLAS

extern int gpu_capability;        // as in 90
extern size_t block_shared_bytes; // the most shared memory that a block may have on this GPU

// ---- Errors and --timeout ----

extern const char *trap_advice; // ends the message if a kernel has trapped
void check_cuda(cudaError_t error, const char *call);
// After a kernel has trapped, cuBLAS and NCCL fail too. This ends the run with the real cause.
void check_for_trap();

// Almost any call may wait for the GPU: a copy to pageable memory does, and so does a launch when
// the queue is full. From a transfer's start until comm_wait, the cause may be another rank.
extern bool transfer_in_flight;
#define WAITING_ON_GPU(statement)                                                                  \
    do {                                                                                           \
        watchdog_note(transfer_in_flight ? WAITING_FOR_RANKS : WAITING_FOR_DEVICE);                \
        statement;                                                                                 \
        watchdog_note(WORKING);                                                                    \
    } while (0)
#define CUDA(call) WAITING_ON_GPU(check_cuda(call, #call))

// The GPU tells the watchdog that it has come this far, and whether it now waits for a transfer.
// The kernels that a step may spend minutes in are followed by one.
void heartbeat(bool awaits_transfer = false);
int last_heartbeat();

// ---- Launches ----

constexpr int WARP = 32, BLOCK = 256;
constexpr unsigned ALL_LANES = 0xffffffff;
constexpr float LOG2_E = 1.44269504088896341f;

template <typename... Params, typename... Args>
void launch(void (*kernel)(Params...), size_t blocks, int threads, int shared_bytes, Args... args) {
    if (blocks == 0) return;
    if (shared_bytes > 48 << 10)
        CUDA(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                  shared_bytes));
    WAITING_ON_GPU(launch_on(compute_stream, kernel, dim3(blocks), threads, shared_bytes, args...));
    check_cuda(cudaGetLastError(), "a kernel launch");
}

template <typename F>
__global__ void each_kernel(size_t count, size_t step, F f) {
    size_t i = ((size_t)blockIdx.x * blockDim.x + threadIdx.x) * step;
    if (i < count) f(i);
}

// A parallel loop: a thread calls f(i) for each i from 0 to below `count`, `step` apart.
template <typename F>
void for_each(size_t count, size_t step, F f) {
    launch(each_kernel<F>, ceil_div(count, step * BLOCK), BLOCK, 0, count, step, f);
}

__device__ inline int lane_index() { return threadIdx.x % WARP; }
__device__ inline int warp_index() { return threadIdx.x / WARP; }

// ---- Eight elements at a time ----

struct Eight {
    float x[8];
    __device__ float &operator[](int i) { return x[i]; }
};

__device__ inline float widen(bf16 x) { return __uint_as_float((uint32_t)x.bits << 16); }
__device__ inline float low_half(uint32_t pair) { return __uint_as_float(pair << 16); }
__device__ inline float high_half(uint32_t pair) { return __uint_as_float(pair & 0xffff0000); }

__device__ inline Eight unpack(uint4 bits) {
    uint32_t pairs[4] = {bits.x, bits.y, bits.z, bits.w};
    Eight e;
    for (int i = 0; i < 4; i++) {
        e[2 * i] = low_half(pairs[i]);
        e[2 * i + 1] = high_half(pairs[i]);
    }
    return e;
}

__device__ inline uint4 pack(Eight e) {
    return make_uint4(pack_bf16(e[0], e[1]), pack_bf16(e[2], e[3]), pack_bf16(e[4], e[5]),
                      pack_bf16(e[6], e[7]));
}

__device__ inline Eight load(const bf16 *from) { return unpack(*(const uint4 *)from); }
__device__ inline void store(bf16 *to, Eight e) { *(uint4 *)to = pack(e); }

__device__ inline Eight load(const float *from) {
    float4 a = ((const float4 *)from)[0], b = ((const float4 *)from)[1];
    return {{a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w}};
}

__device__ inline void store(float *to, Eight e) {
    ((float4 *)to)[0] = make_float4(e[0], e[1], e[2], e[3]);
    ((float4 *)to)[1] = make_float4(e[4], e[5], e[6], e[7]);
}

__device__ inline Eight operator+(Eight a, Eight b) {
    for (int i = 0; i < 8; i++) a[i] += b[i];
    return a;
}

__device__ inline float dot(Eight a, Eight b) {
    float sum = 0;
    for (int i = 0; i < 8; i++) sum += a[i] * b[i];
    return sum;
}

// ---- Reductions, in a fixed order. Every thread gets the result. ----

enum Op { SUM, LARGEST };

template <Op OP, typename T>
__device__ inline T combine(T a, T b) {
    return OP == SUM ? a + b : fmaxf(a, b);
}

// Over each run of `lanes` neighbouring lanes, a power of two.
template <Op OP, typename T>
__device__ inline T warp_reduce(T x, int lanes = WARP) {
    for (int distance = lanes / 2; distance > 0; distance /= 2)
        x = combine<OP>(x, __shfl_xor_sync(ALL_LANES, x, distance));
    return x;
}

// Over a block of BLOCK threads. `per_warp` is BLOCK / WARP values of shared memory, used once.
template <Op OP>
__device__ inline float block_reduce(float x, float *per_warp) {
    x = warp_reduce<OP>(x);
    if (lane_index() == 0) per_warp[warp_index()] = x;
    __syncthreads(); // every warp's value is there
    x = per_warp[0];
    for (int warp = 1; warp < BLOCK / WARP; warp++) x = combine<OP>(x, per_warp[warp]);
    return x;
}
