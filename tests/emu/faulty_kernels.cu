// The linker puts these between the trainer and the attention kernels, to make tests/faulty_train.
//
//     FAULT="KIND KERNELS RANK"     as in "dq hopper 1"; a rank of -1 means all
#include <stdio.h>

#include <vector>

#include "attention/kernels/flash.cuh"
#include "tests/emu/emu.h"

static bool hopper;

static bool planted(const char *kind) {
    char asked[16] = "", kernels[16] = "";
    int rank = -1;
    // NOLINTNEXTLINE(cert-err34-c): the tests write this text
    sscanf(getenv("FAULT") ?: "", "%15s %15s %d", asked, kernels, &rank);
    return !strcmp(asked, kind) && hopper == !strcmp(kernels, "hopper") &&
           (rank < 0 || rank == world.rank);
}

// Multiplies `count` values at the start of one head of row 5. The portable kernels have no other
// set to disagree with, so their faults are in every head of every row.
static void scale(float *device, const Block &b, int width, int count, float factor) {
    std::vector<float> x((size_t)b.rows * b.h.heads * width);
    device_download(x.data(), device, x.size() * sizeof x[0]);
    for (size_t at = 0; at < x.size(); at += width)
        if (!hopper || at == (size_t)5 * b.h.heads * width)
            for (int i = 0; i < count; i++) x[at + i] *= factor;
    device_upload(device, x.data(), x.size() * sizeof x[0]);
}

// NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp): the linker's names
extern "C" {
decltype(flash_use_hopper) __real_flash_use_hopper;
decltype(flash_forward) __real_flash_forward;
decltype(flash_backward) __real_flash_backward;

bool __wrap_flash_use_hopper(bool use) {
    hopper = use;
    return __real_flash_use_hopper(use);
}

void __wrap_flash_forward(float *out, float *lse, Block b) {
    if (planted("trap")) emu::report(cudaErrorLaunchFailure);
    if (planted("newer-ptx")) emu::report(cudaErrorUnsupportedPtxVersion);
    if (planted("no-image")) emu::report(cudaErrorNoKernelImageForDevice);
    __real_flash_forward(out, lse, b);
    if (planted("out")) scale(out, b, b.h.head_dim, b.h.head_dim, 1.05f);
    if (planted("lse")) scale(lse, b, 1, 1, 1.01f);
    if (planted("nan")) scale(out, b, b.h.head_dim, 1, NAN);
}

void __wrap_flash_backward(BackwardArgs args, Block b) {
    float *dq = args.dq, *head_dkv = args.head_dkv;
    static int calls;
    int d = b.h.head_dim;
    __real_flash_backward(args, b);
    if (planted("dq")) scale(dq, b, d, d, 1.05f);
    if (planted("dk")) scale(head_dkv, b, 2 * d, d, 1.2f);
    if (planted("dv")) {
        scale(head_dkv, b, 2 * d, 2 * d, 1.2f);
        scale(head_dkv, b, 2 * d, d, 1 / 1.2f);
    }
    if (planted("race") && ++calls == 6) scale(dq, b, d, 1, 1 + 0x1p-23f); // a last bit, once
}
}
// NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp)
