// The stand-in for backend/cuda/ptx.cuh, which documents these functions.
#pragma once
#include <cuda_runtime.h>

#include <functional>
#include <tuple>

namespace emu {
void launch(cudaStream_t stream, const void *kernel, dim3 grid, int threads, size_t shared_bytes,
            std::function<void()> thread_body);
void check_kernel_pointer(const volatile void *pointer);
void check_captures(const void *lambda, size_t bytes);
void *block_memory();
void park(Site site); // lets others run, until something that a thread can wait for has changed
void note_change();
void copy_async(void *shared, const void *global, int bytes, bool inside, Site site);

template <typename T>
void check_argument(const T &argument) {
    static_assert(std::is_trivially_copy_constructible_v<T>,
                  "a kernel's arguments are copied as bytes");
    if constexpr (std::is_pointer_v<T>) check_kernel_pointer(argument);
#if __has_builtin(__builtin_clear_padding)
    if constexpr (std::is_invocable_v<T, size_t>) {
        T lambda = argument;
        __builtin_clear_padding(&lambda);
        check_captures(&lambda, sizeof lambda);
    }
#endif
}

inline uint32_t round_to_bf16(float x) {
    uint32_t bits = __float_as_uint(x);
    return isnan(x) ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}
} // namespace emu

template <typename... Params, typename... Args>
void launch_on(cudaStream_t stream, void (*kernel)(Params...), dim3 grid, int threads,
               size_t shared_bytes, Args... args) {
    // NOLINTNEXTLINE(bugprone-sizeof-expression): an argument may be a pointer
    static_assert((sizeof(Params) + ... + 0) <= 4096, "a kernel takes 4 KiB of arguments at most");
    std::tuple<Params...> params(args...);
    std::apply([](const auto &...each) { (emu::check_argument(each), ...); }, params);
    emu::launch(stream, (const void *)kernel, grid, threads, shared_bytes,
                [=] { std::apply(kernel, params); });
}

template <typename T>
T *shared_memory() {
    return static_cast<T *>(emu::block_memory());
}

inline uint32_t pack_bf16(float low, float high) {
    return emu::round_to_bf16(low) | emu::round_to_bf16(high) << 16;
}

inline float fast_exp2(float x) { return x < -126 ? 0 : exp2f(x); } // flushes subnormals

inline void cp_async_16(void *shared, const void *global, bool inside,
                        emu::Site site = emu::Site::here()) {
    emu::copy_async(shared, global, 16, inside, site);
}

inline void cp_async_4(void *shared, const void *global, bool inside,
                       emu::Site site = emu::Site::here()) {
    emu::copy_async(shared, global, 4, inside, site);
}

void cp_async_wait();
void ldmatrix(uint32_t (&m)[4], const void *row, emu::Site site = emu::Site::here());
void ldmatrix_trans(uint32_t (&m)[4], const void *row, emu::Site site = emu::Site::here());
void mma(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1,
         emu::Site site = emu::Site::here());

inline void add_to_global(float *to, float x) { *to += x; }
inline int counter_read(const int *counter) { return *counter; }
void counter_increment(int *counter);

template <typename Done>
void spin_until(Done done, emu::Site site = emu::Site::here()) {
    while (!done()) emu::park(site);
}
