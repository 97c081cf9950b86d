#include <cublas_v2.h>

#include "backend/cuda/gpu.cuh"

#define CUBLAS(call) WAITING_ON_GPU(check_cublas(call, #call))
static void check_cublas(cublasStatus_t status, const char *call) {
    if (status == CUBLAS_STATUS_SUCCESS) return;
    check_for_trap();
    crash("cuBLAS: %s, in %.*s", cublasGetStatusString(status), (int)strcspn(call, "("), call);
}

static cublasHandle_t handle;

void gemm_open() {
    constexpr size_t WORKSPACE_BYTES = 32 << 20; // what Hopper's kernels want
    CUBLAS(cublasCreate(&handle));
    CUBLAS(cublasSetStream(handle, compute_stream)); // first, since it resets the workspace
    void *workspace = device_alloc(WORKSPACE_BYTES);
    CUBLAS(cublasSetWorkspace(handle, workspace, WORKSPACE_BYTES));
    CUBLAS(cublasSetMathMode(handle, CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION));
}

static cublasOperation_t operation(Matrix x) { return x.transposed ? CUBLAS_OP_T : CUBLAS_OP_N; }

// cuBLAS is column-major, so it sees each matrix transposed and is asked for c^T = b^T a^T.
void device_gemm(Matrix c, float beta, Matrix a, Matrix b) {
    const float alpha = a.scale * b.scale;
    CUBLAS(cublasGemmEx(handle, operation(b), operation(a), c.cols, c.rows, a.cols, &alpha, b.at,
                        CUDA_R_16BF, b.stride, a.at, CUDA_R_16BF, a.stride, &beta, c.at,
                        c.is_float ? CUDA_R_32F : CUDA_R_16BF, c.stride, CUBLAS_COMPUTE_32F,
                        CUBLAS_GEMM_DEFAULT));
}
