// Launches, memory, barriers and warp ops.
#include "selftest.h"

__global__ static void nothing() {}

CASE(launch) {
    auto most = cudaFuncAttributeMaxDynamicSharedMemorySize;
    if (!flaw("no_opt_in"))
        OK(cudaFuncSetAttribute(nothing, most, (99 << 10) + one_if_flaw("opt_in")));
    launch_on(stream, nothing, 1, 1024 + one_if_flaw("threads"),
              (99 << 10) + one_if_flaw("shared"));
    launch_on(stream, nothing, dim3(flaw("empty") ? 0 : 1, 65535 + one_if_flaw("tall")), 1, 0);
}

__global__ static void copy_floats(float *to, const float *from) {
    to[threadIdx.x] = from[threadIdx.x];
}

__global__ static void copy_vector(float *to, const float *from) {
    const float4 &vector = *(const float4 *)from;
    *(float4 *)to = vector;
}

CASE(memory) {
    std::vector<float> host(8, 1);
    float *from = flaw("unwritten") ? fresh<float>(8) : upload(host), *to = fresh<float>(7);
    if (flaw("host_reads")) EXPECT(*(volatile float *)from == 1);
    if (flaw("freed")) OK(cudaFree(from));
    if (flaw("host_pointer")) from = host.data();
    launch_on(stream, copy_vector, 1, 1, 0, to, from + one_if_flaw("misaligned"));
    launch_on(stream, copy_floats, 1, 7, 0,
              to + one_if_flaw("write_after") - one_if_flaw("write_before"),
              from + 1 + one_if_flaw("read_after") - 2 * one_if_flaw("read_before"));
    EXPECT(download(to, 7 + one_if_flaw("long_copy")) == std::vector<float>(7, 1));
    OK(cudaFree(to));
    if (flaw("freed_twice")) OK(cudaFree(to));
}

template <typename F>
__global__ static void call(F f) {
    f(0);
}

CASE(lambda) {
    std::vector<float> host(1, 1);
    float *from = flaw("host_pointer") ? host.data() : upload(host), *to = fresh<float>(1);
    auto copy = [=] __device__(size_t i) { to[i] = from[i]; };
    launch_on(stream, call<decltype(copy)>, 1, 1, 0, copy);
    EXPECT(download(to, 1) == host);
}

CASE(capacity) { // with EMU_MEMORY=1000 and EMU_GPUS=0
    size_t free_bytes, total;
    void *memory = fresh<char>(600);
    OK(cudaMemGetInfo(&free_bytes, &total));
    EXPECT(free_bytes == 400 && total == 1000);
    EXPECT(cudaMalloc(&memory, 401) == cudaErrorMemoryAllocation);
    int count;
    EXPECT(cudaGetDeviceCount(&count) == cudaErrorNoDevice && count == 0);
    EXPECT(cudaGetLastError() == cudaErrorNoDevice);
}

// Each of 64 threads ends with the value of the thread opposite, in each of two rounds.
__global__ static void reverse(float *out, const float *in) {
    float *tile = shared_memory<float>();
    int i = threadIdx.x;
    if (flaw("early_return") && i >= 32) return;
    for (int round = 0; round < 2; round++, in += 64, out += 64) {
        if (i < 16 && !flaw("unwritten"))
            cp_async_16(tile + 4 * i + one_if_flaw("misaligned_to") + 4 * one_if_flaw("copy_after"),
                        in + 4 * i + one_if_flaw("misaligned_from") +
                            4 * one_if_flaw("source_after"),
                        true);
        if (!flaw("no_wait") && !flaw("late_wait")) cp_async_wait();
        if (!flaw("no_first_barrier")) __syncthreads();
        if (flaw("late_wait")) cp_async_wait();
        out[i] = tile[63 - i + one_if_flaw("read_after")];
        if (flaw("write_before")) tile[-1] = 0;
        if (flaw("other_barrier") && i >= 32)
            __syncthreads(); // NOLINT(bugprone-branch-clone)
        else if (!flaw("no_second_barrier"))
            __syncthreads();
    }
}

CASE(block) {
    std::vector<float> in(128);
    for (int i = 0; i < 128; i++) in[i] = i;
    float *out = fresh<float>(128);
    launch_on(stream, reverse, 1, 64, 64 * sizeof(float), out, upload(in));
    std::vector<float> got = download(out, 128);
    for (int i = 0; i < 128; i++) EXPECT(got[i] == (i ^ 63));
}

__global__ static void number_blocks(int *numbers) { numbers[blockIdx.x] = numbers[8]++; }

CASE(block_order) {
    int *numbers = upload(std::vector<int>(9));
    launch_on(stream, number_blocks, 8, 1, 0, numbers);
    std::vector<int> got = download(numbers, 9);
    EXPECT(got[8] == 8);
    if (flaw("assumed")) EXPECT(got[0] < got[7]);
}

__global__ static void warp_ops() {
    int lane = threadIdx.x % 32, *slots = shared_memory<int>();
    if (flaw("lane_leaves") && lane == 5) return;
    double sum = lane + 0x1p-40;
    for (int flip = 16; flip; flip /= 2)
        sum += __shfl_xor_sync(flaw("mask") ? 0xffff : ~0u, sum, flip);
    EXPECT(sum == 496 + 0x1p-35);
    EXPECT(__shfl_sync(~0u, (int)threadIdx.x, 3) == (int)threadIdx.x - lane + 3);
    EXPECT(__ballot_sync(~0u, lane % 4 == 1) == 0x22222222);
    EXPECT(__any_sync(~0u, lane == 31) && !__any_sync(~0u, lane == 32));
    slots[threadIdx.x] = lane;
    if (!flaw("no_syncwarp")) __syncwarp();
    EXPECT(slots[threadIdx.x ^ 1] == (lane ^ 1));
    cp_async_4(&slots[64 + threadIdx.x], nullptr, false);
    cp_async_wait();
    EXPECT(slots[64 + threadIdx.x] == 0);
}

CASE(warp) { launch_on(stream, warp_ops, 1, flaw("half_warp") ? 48 : 64, 128 * sizeof(int)); }

CASE(rounding) {
    EXPECT(pack_bf16(1 + 0x1p-8f, 1 + 0x3p-8f) == 0x3f823f80); // ties go to even
    EXPECT(pack_bf16(__uint_as_float(0xffffffff), -INFINITY) == 0xff807fff);
    EXPECT(fast_exp2(-127) == 0 && fast_exp2(-INFINITY) == 0 && fast_exp2(3) == 8);
    EXPECT(__float2ll_rn(2.5f) == 2 && __float2ll_rn(1e30f) == INT64_MAX);
    EXPECT(__fdividef(1e38f, 2e38f) == 0 && max(NAN, 1.f) == 1 && min(2, 3L) == 2);
}

// c = a b for 16 x 16 matrices stored as a[m][k] and b[n][k], or both the other way round.
// Rows in shared memory are padded to 48 bytes, which spreads any eight over all the banks.
__global__ static void product(float *c, const uint16_t *a, const uint16_t *b, bool turned) {
    int l = threadIdx.x, pitch = flaw("unpadded") ? 16 : 24;
    uint16_t *a_tile = shared_memory<uint16_t>(), *b_tile = a_tile + 16 * pitch;
    int by_columns = (l & 15) * pitch + 8 * (l >> 4);
    int by_rows = ((l & 7) + 8 * (l >> 4)) * pitch + 8 * (l >> 3 & 1);
    int row = flaw("copy_by_rows") ? l / 2 : l % 16, column = flaw("copy_by_rows") ? l % 2 : l / 16;
    cp_async_16(a_tile + row * pitch + 8 * column, a + row * 16 + 8 * column, true);
    cp_async_16(b_tile + row * pitch + 8 * column, b + row * 16 + 8 * column, true);
    cp_async_wait();
    __syncwarp();
    uint32_t a_part[4], b_part[4];
    if (turned) {
        ldmatrix_trans(a_part, a_tile + by_rows);
        ldmatrix_trans(b_part, b_tile + by_columns);
    } else {
        ldmatrix(a_part, a_tile + by_columns + one_if_flaw("misaligned"));
        ldmatrix(b_part, b_tile + by_rows + 16 * one_if_flaw("load_after"));
    }
    for (int half = 0; half < 2; half++) {
        float sums[4] = {100, 100, 100, 100};
        mma(sums, a_part, b_part[2 * half], b_part[2 * half + 1]);
        for (int i = 0; i < 4; i++)
            c[(l / 4 + 8 * (i / 2)) * 16 + 8 * half + 2 * (l % 4) + i % 2] = sums[i];
    }
}

CASE(tensor_core) {
    for (bool turned : {false, true}) {
        std::vector<uint16_t> a(256), b(256);
        for (int i = 0; i < 16; i++)
            for (int k = 0; k < 16; k++) {
                a[turned ? k * 16 + i : i * 16 + k] = bf16_of(pattern(i, k, 3));
                b[turned ? k * 16 + i : i * 16 + k] = bf16_of(pattern(i, k, 5));
            }
        float *c = fresh<float>(256);
        launch_on(stream, product, 1, 32, 2 * 16 * 48, c, upload(a), upload(b), turned);
        std::vector<float> got = download(c, 256);
        for (int i = 0; i < 256; i++) {
            float sum = 100;
            for (int k = 0; k < 16; k++) sum += pattern(i / 16, k, 3) * pattern(i % 16, k, 5);
            EXPECT(got[i] == sum);
        }
    }
}

// Every element of the result is `start` and 16 terms of `term`.
__global__ static void add_terms(float start, float term, float want) {
    uint32_t terms = pack_bf16(term, term), ones = pack_bf16(1, 1);
    float sums[4] = {start, start, start, start};
    mma(sums, {terms, terms, terms, terms}, ones, ones);
    for (float sum : sums) EXPECT(sum == want);
}

CASE(truncation) {
    cudaDeviceProp device;
    OK(cudaGetDeviceProperties(&device, 0));
    auto check = [](float start, float term, float want) {
        for (float sign : {1.f, -1.f})
            launch_on(stream, add_terms, 1, 32, 0, sign * start, sign * term, sign * want);
    };
    check(1, 0x1p-24f, 1 + 0x1p-20f); // all are added before the sum is rounded
    check(1, 0x1p-25f, device.major == 9 ? 1 + 0x1p-21f : 1);
    check(1, 0x7p-28f, 1);                      // each term is cut on its own
    check(2 - 0x1p-23f, 0x1p-3f, 4 - 0x1p-22f); // to the nearest, this would be 4
    check(INFINITY, 1, INFINITY);
}

// Blocks write their tickets into a list, in turns. The second warp writes, and the first waits.
__global__ static void take_turns(int *counters, int *list) {
    int &ticket = *shared_memory<int>();
    if (threadIdx.x == 0) ticket = atomicAdd(counters, 1);
    __syncthreads();
    if (threadIdx.x == 0 && !flaw("no_wait"))
        spin_until([&] { return counter_read(counters + 1) == ticket; });
    __syncthreads();
    if (threadIdx.x == 32) list[atomicAdd(counters + 2, 1)] = ticket;
    if (!flaw("passed_early")) __syncthreads();
    if (threadIdx.x == 0) counter_increment(counters + 1);
}

CASE(turns) {
    constexpr int BLOCKS = 100;
    int *list = fresh<int>(BLOCKS);
    launch_on(stream, take_turns, BLOCKS, 64, sizeof(int), upload(std::vector<int>(3)), list);
    std::vector<int> order = download(list, BLOCKS);
    for (int i = 0; i < BLOCKS; i++) EXPECT(order[i] == i);
}
