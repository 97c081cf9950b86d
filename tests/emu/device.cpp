// A host with EMU_GPUS devices, and the runtime's error codes.
#include <stdio.h>

#include <utility>

#include "emu.h"

int emu::current_device;
cudaError_t emu::lasting_error;
static thread_local cudaError_t last_error;

cudaError_t emu::report(cudaError_t error) {
    if (error) last_error = error;
    return error;
}

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }

const char *cudaGetErrorString(cudaError_t error) {
    switch (error) {
    case cudaSuccess: return "no error";
    case cudaErrorMemoryAllocation: return "out of memory";
    case cudaErrorInsufficientDriver: return "the driver is too old";
    case cudaErrorNoDevice: return "no CUDA-capable device is detected";
    case cudaErrorInvalidDevice: return "invalid device ordinal";
    case cudaErrorNoKernelImageForDevice: return "no kernel image is available";
    case cudaErrorInvalidPtx: return "a PTX JIT compilation failed";
    case cudaErrorJitCompilerNotFound: return "PTX JIT compiler library not found";
    case cudaErrorUnsupportedPtxVersion: return "the PTX is of an unsupported toolchain";
    case cudaErrorNotReady: return "device not ready";
    case cudaErrorECCUncorrectable: return "uncorrectable ECC error encountered";
    case cudaErrorIllegalAddress: return "an illegal memory access was encountered";
    case cudaErrorHardwareStackError: return "hardware stack error";
    case cudaErrorLaunchFailure: return "unspecified launch failure";
    }
    return "unrecognized error code";
}

int emu::architecture() { return (int)setting("EMU_ARCH", 86); }

size_t emu::block_shared_limit() {
    switch (architecture()) {
    case 80: return 163 << 10;
    case 90:
    case 100: return 227 << 10;
    default: return 99 << 10;
    }
}

static int device_count() { return (int)emu::setting("EMU_GPUS", 8); }

static cudaError_t find_device(int device) {
    if (device_count() == 0) return emu::report(cudaErrorNoDevice);
    return emu::report(device < 0 || device >= device_count() ? cudaErrorInvalidDevice
                                                              : cudaSuccess);
}

cudaError_t cudaRuntimeGetVersion(int *version) {
    CUDA_CALL;
    *version = 13000;
    return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int *count) {
    CUDA_CALL;
    *count = device_count();
    return find_device(0);
}

cudaError_t cudaSetDevice(int device) {
    CUDA_CALL;
    if (cudaError_t error = find_device(device)) return error;
    emu::current_device = device;
    return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp *properties, int device) {
    CUDA_CALL;
    *properties = {"emulated GPU",
                   emu::architecture() / 10,
                   emu::architecture() % 10,
                   (int)emu::setting("EMU_SMS", 1),
                   emu::block_shared_limit(),
                   emu::capacity()};
    return find_device(device);
}

cudaError_t cudaDeviceGetPCIBusId(char *id, int size, int device) {
    CUDA_CALL;
    snprintf(id, size, "0000:%02X:00.0", device + 1);
    return find_device(device);
}
