// Small CUDA programs that are right, or wrong in one chosen way. tests/backend/test_emulator.py
// runs `emu_selftest CASE [FLAW]` and knows what each must report.
#pragma once
#include <stdio.h>
#include <stdlib.h>

#include <map>
#include <ptx.cuh>
#include <string>
#include <vector>

inline std::map<std::string, void (*)()> cases;
inline std::string chosen_flaw;
inline cudaStream_t stream;

// Returns a value so that it can initialize a static variable, and thus run before main.
inline bool add_case(const char *name, void (*run)()) {
    cases[name] = run;
    return true;
}

#define CASE(name)                                                                                 \
    static void case_##name();                                                                     \
    static const bool has_##name = add_case(#name, case_##name);                                   \
    static void case_##name()

inline bool flaw(const char *name) { return chosen_flaw == name; }

// A flaw adds this to a size or an address to make it wrong by one.
inline int one_if_flaw(const char *name) { return flaw(name) ? 1 : 0; }

inline void expect(bool holds, const char *condition) {
    if (holds) return;
    fprintf(stderr, "wrong result: %s\n", condition);
    _Exit(1);
}

#define EXPECT(condition) expect((condition), #condition)
#define OK(call) EXPECT((call) == 0)

inline cudaStream_t new_stream() {
    cudaStream_t made;
    OK(cudaStreamCreateWithPriority(&made, cudaStreamNonBlocking, 0));
    return made;
}

template <typename T>
T *fresh(size_t count) {
    T *memory;
    OK(cudaMalloc(&memory, count * sizeof(T)));
    return memory;
}

template <typename T>
T *upload(const std::vector<T> &host) {
    T *memory = fresh<T>(host.size());
    OK(cudaMemcpyAsync(memory, host.data(), host.size() * sizeof(T), cudaMemcpyHostToDevice,
                       stream));
    return memory;
}

template <typename T>
std::vector<T> download(const T *memory, size_t count) {
    std::vector<T> host(count);
    OK(cudaMemcpyAsync(host.data(), memory, count * sizeof(T), cudaMemcpyDeviceToHost, stream));
    OK(cudaStreamSynchronize(stream));
    return host;
}

inline uint16_t bf16_of(float x) { return pack_bf16(x, 0); }

// Small integers with no symmetry, so that bf16 holds them and their sums of products are exact.
inline float pattern(int row, int column, int salt) {
    return (float)((row * row * 7 + column * 13 + row * column * salt) % 17 - 8);
}
