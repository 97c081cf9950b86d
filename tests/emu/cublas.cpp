// cuBLAS over OpenBLAS. Like the real one, it orders its sums by the shape of the whole product.
#include <cblas.h>
#include <cublas_v2.h>

#include <deque>
#include <vector>

#include "backend/host/common.h"
#include "emu.h"

using namespace emu;

#define CUBLAS_CALL EMU_CALL(CUBLAS_STATUS_EXECUTION_FAILED)

struct cublasContext {
    cudaStream_t stream;
    bool has_workspace, sums_stay_fp32;
};

// Column-major, as stored.
struct Matrix {
    void *data;
    cudaDataType_t type;
    int rows, columns, stride;
    bool transposed;

    size_t element_bytes() const { return type == CUDA_R_32F ? 4 : 2; }
    size_t bytes() const {
        return rows && columns ? ((size_t)(columns - 1) * stride + rows) * element_bytes() : 0;
    }
    float get(size_t row, size_t column) const {
        size_t at = column * stride + row;
        if (type == CUDA_R_32F) return ((float *)data)[at];
        return __uint_as_float((uint32_t)((uint16_t *)data)[at] << 16);
    }
    void set(size_t row, size_t column, float x) const {
        size_t at = column * stride + row;
        if (type == CUDA_R_32F)
            ((float *)data)[at] = x;
        else
            ((uint16_t *)data)[at] = round_to_bf16(x);
    }
};

// The stored form of a matrix that is rows x columns once `op` is applied.
static Matrix operand(const void *data, cudaDataType_t type, cublasOperation_t op, int rows,
                      int columns, int stride, const char *name) {
    if (op == CUBLAS_OP_T) std::swap(rows, columns);
    Matrix matrix = {(void *)data, type, rows, columns, stride, op == CUBLAS_OP_T};
    if (rows < 0 || columns < 0 || stride < max(rows, 1))
        fault("%s is %d x %d, with a leading dimension of %d", name, rows, columns, stride);
    check_device_range(data, matrix.bytes(), matrix.element_bytes(), name);
    return matrix;
}

static std::vector<float> widen(const Matrix &x) {
    std::vector<float> dense((size_t)x.rows * x.columns);
    for (size_t column = 0; column < (size_t)x.columns; column++)
        for (int row = 0; row < x.rows; row++) dense[column * x.rows + row] = x.get(row, column);
    return dense;
}

// Sums each half of k apart, with a cut that depends on the shape and on the pointers' alignment.
static void multiply(const Matrix &c, const Matrix &a, const Matrix &b, float alpha, float beta,
                     bool sums_stay_fp32) {
    int m = c.rows, n = c.columns, k = a.transposed ? a.rows : a.columns;
    uint64_t addresses = (uintptr_t)a.data | (uintptr_t)b.data | (uintptr_t)c.data;
    uint64_t misalignment = addresses % setting("EMU_ALIGNMENT", 16);
    uint64_t shape = random_bits(random_bits(random_bits(m, n), k), misalignment);
    int cuts[3] = {0, k > 1 ? 1 + (int)(shape % (k - 1)) : k, k};
    std::vector<float> dense_a = widen(a), dense_b = widen(b), parts[2];
    for (int p = 0; p < 2; p++) {
        size_t from = cuts[p];
        parts[p].resize((size_t)m * n);
        if (cuts[p] == cuts[p + 1]) continue;
        cblas_sgemm(CblasColMajor, a.transposed ? CblasTrans : CblasNoTrans,
                    b.transposed ? CblasTrans : CblasNoTrans, m, n, cuts[p + 1] - cuts[p], 1,
                    &dense_a[a.transposed ? from : from * m], a.rows,
                    &dense_b[b.transposed ? from * n : from], b.rows, 0, parts[p].data(), m);
        if (c.type == CUDA_R_16BF && !sums_stay_fp32)
            for (float &x : parts[p]) x = __uint_as_float(round_to_bf16(x) << 16);
    }
    for (size_t column = 0; column < (size_t)n; column++)
        for (int row = 0; row < m; row++) {
            float sum = alpha * (parts[0][column * m + row] + parts[1][column * m + row]);
            c.set(row, column, beta == 0 ? sum : sum + beta * c.get(row, column));
        }
}

cublasStatus_t cublasGemmEx(cublasHandle_t handle, cublasOperation_t a_op, cublasOperation_t b_op,
                            int m, int n, int k, const void *alpha, const void *a,
                            cudaDataType_t a_type, int lda, const void *b, cudaDataType_t b_type,
                            int ldb, const void *beta, void *c, cudaDataType_t c_type, int ldc,
                            cublasComputeType_t, cublasGemmAlgo_t) {
    CUBLAS_CALL;
    if (a_type != b_type || (a_type == CUDA_R_32F && c_type != CUDA_R_32F))
        fault("cublasGemmEx does not take this mix of types");
    Matrix left = operand(a, a_type, a_op, m, k, lda, "A of cublasGemmEx");
    Matrix right = operand(b, b_type, b_op, k, n, ldb, "B of cublasGemmEx");
    Matrix out = operand(c, c_type, CUBLAS_OP_N, m, n, ldc, "C of cublasGemmEx");
    if (overlap(c, out.bytes(), a, left.bytes()) || overlap(c, out.bytes(), b, right.bytes()))
        fault("C of cublasGemmEx overlaps A or B");
    float scale = *(const float *)alpha, keep = *(const float *)beta;
    bool fp32 = handle->sums_stay_fp32;
    if (m && n) enqueue(handle->stream, [=] { multiply(out, left, right, scale, keep, fp32); });
    return CUBLAS_STATUS_SUCCESS;
}

const char *cublasGetStatusString(cublasStatus_t status) {
    return status ? "the function failed to launch on the GPU" : "success";
}

cublasStatus_t cublasCreate(cublasHandle_t *handle) {
    CUBLAS_CALL;
    static std::deque<cublasContext> handles;
    openblas_set_num_threads(1); // its bits depend on the number
    *handle = &handles.emplace_back();
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetStream(cublasHandle_t handle, cudaStream_t stream) {
    CUBLAS_CALL;
    if (handle->has_workspace) fault("cublasSetStream drops the workspace: set the stream first");
    handle->stream = stream;
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetWorkspace(cublasHandle_t handle, void *workspace, size_t bytes) {
    CUBLAS_CALL;
    check_device_range(workspace, bytes, 256, "the workspace of cuBLAS");
    handle->has_workspace = true;
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetMathMode(cublasHandle_t handle, cublasMath_t mode) {
    CUBLAS_CALL;
    handle->sums_stay_fp32 = mode & CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION;
    return CUBLAS_STATUS_SUCCESS;
}
