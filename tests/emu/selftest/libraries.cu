// Streams, cuBLAS and NCCL.
#define OMPI_SKIP_MPICXX
#include <cublas_v2.h>
#include <mpi.h>
#include <nccl.h>

#include "selftest.h"

__global__ static void add(int *to, const int *from) { *to += *from; }

// Two streams take turns to double one number, through one event that is recorded again each time.
CASE(streams) {
    cudaStream_t side = new_stream();
    cudaEvent_t event;
    OK(cudaEventCreateWithFlags(&event, cudaEventDisableTiming));
    int *x = upload<int>({1}), *y = upload<int>({0});
    for (int turn = 0; turn < 3; turn++) {
        OK(cudaEventRecord(event, stream));
        if (!flaw("side_does_not_wait") || turn != 1) OK(cudaStreamWaitEvent(side, event));
        OK(cudaMemcpyAsync(y, x, sizeof *x, cudaMemcpyDeviceToDevice, side));
        OK(cudaEventRecord(event, side));
        if (!flaw("main_does_not_wait") || turn != 1) OK(cudaStreamWaitEvent(stream, event));
        launch_on(flaw("default_stream") ? nullptr : stream, add, 1, 1, 0, x, y);
    }
    EXPECT(download(x, 1)[0] == 8);
    OK(cudaEventDestroy(event));
}

CASE(host_buffers) {
    int pageable = 3, got = 0, *pinned, *x = fresh<int>(1), *y = fresh<int>(1);
    OK(cudaHostAlloc(&pinned, sizeof *pinned, cudaHostAllocMapped));
    *pinned = 40;
    OK(cudaMemcpyAsync(x, &pageable, sizeof *x, cudaMemcpyHostToDevice, stream));
    OK(cudaMemcpyAsync(y, pinned, sizeof *y, cudaMemcpyHostToDevice, stream));
    pageable = 0;
    if (flaw("pinned_reused")) *pinned = 0;
    launch_on(stream, add, 1, 1, 0, x, y);
    launch_on(stream, add, 1, 1, 0, pinned, x);
    auto kind = flaw("wrong_kind") ? cudaMemcpyHostToDevice : cudaMemcpyDeviceToHost;
    OK(cudaMemcpyAsync(&got, x, sizeof *x, kind, stream));
    if (!flaw("no_sync")) OK(cudaStreamSynchronize(stream));
    EXPECT(got == 43 && *pinned == 83);
    OK(cudaFreeHost(pinned));
}

// ---- cuBLAS ----

static cublasHandle_t open_cublas() {
    cublasHandle_t handle;
    OK(cublasCreate(&handle));
    if (!flaw("stream_last")) OK(cublasSetStream(handle, stream));
    OK(cublasSetWorkspace(handle, fresh<char>(1024), 1024));
    if (flaw("stream_last")) OK(cublasSetStream(handle, stream));
    return handle;
}

// A column-major rows x columns matrix of the pattern, or its transpose, with a stride of 8.
static uint16_t *stored(int rows, int columns, bool turned, int salt) {
    std::vector<uint16_t> host(8 * (turned ? rows : columns), 0x7fff);
    for (int r = 0; r < rows; r++)
        for (int c = 0; c < columns; c++)
            host[turned ? r * 8 + c : c * 8 + r] = bf16_of(pattern(r, c, salt));
    return upload(host);
}

CASE(gemm) {
    cublasHandle_t handle = open_cublas();
    const int m = 3, n = 5, k = 7;
    float alpha = 2, *c = fresh<float>(m * n);
    for (int pass = 0; pass < 4; pass++) {
        float beta = pass > 0 || flaw("unwritten") ? 1 : 0;
        uint16_t *a = stored(m, k, pass & 1, 3), *b = stored(k, n, pass & 2, 5);
        OK(cublasGemmEx(
            handle, pass & 1 ? CUBLAS_OP_T : CUBLAS_OP_N, pass & 2 ? CUBLAS_OP_T : CUBLAS_OP_N, m,
            n + one_if_flaw("long"), k, &alpha, a, CUDA_R_16BF, flaw("stride") ? m : 8, b,
            flaw("types") ? CUDA_R_32F : CUDA_R_16BF, 8, &beta, flaw("in_place") ? (void *)a : c,
            CUDA_R_32F, m, CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT));
    }
    std::vector<float> got = download(c, m * n);
    for (int i = 0; i < m * n; i++) {
        float sum = 0;
        for (int j = 0; j < k; j++) sum += pattern(i % m, j, 3) * pattern(j, i / m, 5);
        EXPECT(got[i] == 4 * alpha * sum);
    }
}

// The first columns of a product have the same bits each time, but not once it has more columns.
CASE(gemm_bits) {
    cublasHandle_t handle = open_cublas();
    std::vector<uint16_t> host(64 * 64);
    for (size_t i = 0; i < host.size(); i++) host[i] = bf16_of(sinf(i * i));
    uint16_t *x = upload(host);
    float one = 1, zero = 0, *c = fresh<float>(64 * 64);
    auto first_columns = [&](int n) {
        OK(cublasGemmEx(handle, CUBLAS_OP_T, CUBLAS_OP_N, 64, n, 64, &one, x, CUDA_R_16BF, 64, x,
                        CUDA_R_16BF, 64, &zero, c, CUDA_R_32F, 64, CUBLAS_COMPUTE_32F,
                        CUBLAS_GEMM_DEFAULT));
        return download(c, 64 * 16);
    };
    std::vector<float> narrow = first_columns(16);
    EXPECT(first_columns(32) != narrow && first_columns(64) != narrow);
    EXPECT(first_columns(16) == narrow);
}

// ---- NCCL ----

static int rank, ranks;
static ncclComm_t comm;

static void open_nccl() {
    int level;
    MPI_Init_thread(nullptr, nullptr, MPI_THREAD_MULTIPLE, &level);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    OK(cudaSetDevice(0));
    if (!flaw("one_host")) setenv("NCCL_HOSTID", std::to_string(rank).c_str(), 1);
    ncclUniqueId id;
    OK(ncclGetUniqueId(&id));
    MPI_Bcast(&id, sizeof id, MPI_BYTE, 0, MPI_COMM_WORLD);
    OK(ncclCommInitRank(&comm, ranks, id, rank));
}

// Rank r's pair goes to the next rank, and to r itself.
static void pass_on(int64_t *from_previous, int64_t *from_self, const int64_t *mine) {
    size_t count = flaw("count") && rank == 0 ? 1 : 2;
    ncclDataType_t type = flaw("type") && rank == 0 ? ncclFloat : ncclInt64;
    if (!flaw("ungrouped")) OK(ncclGroupStart());
    OK(ncclSend(mine, count, type, (rank + 1) % ranks, comm, stream));
    if (flaw("send_first")) OK(ncclGroupEnd() || ncclGroupStart());
    OK(ncclRecv(from_previous, 2, ncclInt64, (rank + ranks - 1) % ranks, comm, stream));
    OK(ncclSend(mine, 2, ncclInt64, rank, comm, stream));
    if (flaw("self_apart")) OK(ncclGroupEnd() || ncclGroupStart());
    OK(ncclRecv(from_self, 2, ncclInt64, rank, comm, stream));
    OK(ncclGroupEnd());
}

CASE(nccl) {
    open_nccl();
    int64_t *mine = upload<int64_t>({rank, 1LL << 60}), *got = fresh<int64_t>(4);
    float *sum = upload<float>({rank + 1.f});
    bool sum_first = flaw("order") && rank == 0;
    if (!sum_first) pass_on(flaw("in_place") ? mine : got, got + 2, mine);
    cudaStream_t sum_stream = flaw("two_streams") ? new_stream() : stream;
    OK(ncclAllReduce(sum, sum, 1, ncclFloat, ncclSum, comm, sum_stream));
    if (sum_first) pass_on(got, got + 2, mine);
    OK(ncclAllReduce(got + 2, got + 2, 2, ncclInt64, ncclSum, comm, stream));
    if (rank != 0) MPI_Barrier(MPI_COMM_WORLD); // their devices must go on without their hosts
    std::vector<int64_t> expected = {(rank + ranks - 1) % ranks, 1LL << 60, ranks * (ranks - 1) / 2,
                                     ranks * (1LL << 60)};
    EXPECT(download(got, 4) == expected);
    EXPECT(download(sum, 1)[0] == ranks * (ranks + 1) / 2.f);
    if (rank == 0) MPI_Barrier(MPI_COMM_WORLD);
    OK(ncclCommDestroy(comm));
    MPI_Finalize();
}
