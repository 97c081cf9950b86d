#include "backend/cuda/gpu.cuh"

Backend backend = {BACKEND_NAME, true, true};

cudaStream_t compute_stream, transfer_stream, copy_stream;
int gpu_capability;
size_t block_shared_bytes;
static cudaEvent_t event;

// Uploads wait their turn in this pinned memory, so the host waits only if it fills up.
constexpr size_t STAGING_BYTES = 32 << 20;
static char *staging;
static size_t staged;

// ---- Errors and --timeout ----

const char *trap_advice = "";
bool transfer_in_flight;
static float *beat; // pinned

void check_cuda(cudaError_t error, const char *call) {
    if (error == cudaSuccess) return;
    if (error == cudaErrorNoKernelImageForDevice || error == cudaErrorUnsupportedPtxVersion ||
        error == cudaErrorInvalidPtx || error == cudaErrorJitCompilerNotFound)
        crash("CUDA: %s: this build has no machine code for this GPU; build it again with `make "
              "BACKEND=cuda GPU_ARCHS=%d train`, and an nvcc that knows sm_%d",
              cudaGetErrorString(error), gpu_capability, gpu_capability);
    bool trapped = error == cudaErrorIllegalAddress ||
                   (cudaErrorHardwareStackError <= error && error <= cudaErrorLaunchFailure);
    crash("CUDA: %s, in %s%s", cudaGetErrorString(error), call, trapped ? trap_advice : "");
}

void check_for_trap() {
    size_t free_bytes, total;
    check_cuda(cudaMemGetInfo(&free_bytes, &total), "an earlier kernel");
}

void heartbeat(bool awaits_transfer) {
    static int count;
    count = count % (1 << 23) + 1; // a float holds that exactly
    device_fill(beat, awaits_transfer ? -count : count, 1);
}

int last_heartbeat() { return (int)*(volatile float *)beat; }

// ---- Opening the GPU ----

// Compares bus ids, since a scheduler may show each rank its own GPU as number 0.
static int count_sharers(int gpu) {
    char bus[32] = "";
    CUDA(cudaDeviceGetPCIBusId(bus, sizeof bus, gpu));
    char *all = (char *)ranks_gather(bus, sizeof bus, THIS_HOST);
    int sharers = 0;
    for (int rank = 0; rank < world.host_size; rank++)
        if (!strcmp(all + rank * sizeof bus, bus)) sharers++;
    free(all);
    return sharers;
}

// NCCL refuses two ranks on one GPU of one host. Told that each rank is on a host of its own, it
// accepts them and talks over sockets.
static void let_ranks_share_gpus() {
    setenv("NCCL_HOSTID", text_of("%s-rank-%d", world.host, world.rank).text, 1);
    setenv("NCCL_NET", "Socket", 0);
    setenv("NCCL_IB_DISABLE", "1", 0);
    if (world.host_size == world.size) setenv("NCCL_SOCKET_IFNAME", "lo", 0);
    say("notice: more ranks than GPUs, so they share and talk over sockets. This is for checking "
        "results, not for speed.");
}

Device device_open(int) {
    int count = 0;
    cudaError_t error;
    WAITING_ON_GPU(error = cudaGetDeviceCount(&count)); // this starts the driver
    if (error != cudaSuccess || count == 0)
        fail("found no CUDA GPU on %s (%s); `make BACKEND=cpu train` builds ./train for the CPU",
             world.host, cudaGetErrorString(error == cudaSuccess ? cudaErrorNoDevice : error));
    int gpu = world.host_rank % count, least, greatest;
    cudaDeviceProp properties;
    CUDA(cudaGetDeviceProperties(&properties, gpu));
    if (properties.major < 8)
        fail("the %s on %s has no bf16 tensor cores, which came with compute capability 8.0; "
             "`make BACKEND=cpu train` builds ./train for the CPU",
             properties.name, world.host);
    gpu_capability = 10 * properties.major + properties.minor;
    block_shared_bytes = properties.sharedMemPerBlockOptin;
    CUDA(cudaSetDevice(gpu));
    // A transfer's few blocks must not queue behind the thousands of the kernel that it overlaps.
    CUDA(cudaDeviceGetStreamPriorityRange(&least, &greatest));
    CUDA(cudaStreamCreateWithPriority(&compute_stream, cudaStreamNonBlocking, least));
    CUDA(cudaStreamCreateWithPriority(&transfer_stream, cudaStreamNonBlocking, greatest));
    CUDA(cudaStreamCreateWithPriority(&copy_stream, cudaStreamNonBlocking, least));
    CUDA(cudaEventCreateWithFlags(&event, cudaEventDisableTiming));
    staging = (char *)device_alloc_host(STAGING_BYTES);
    beat = (float *)device_alloc_host(sizeof *beat);
    *beat = 0;
    watchdog_listen(last_heartbeat);
    gemm_open();

    Device device = {};
    device.capability = gpu_capability;
    device.sms = properties.multiProcessorCount;
    device.sharers = count_sharers(gpu);
    if (ranks_any(device.sharers > 1)) let_ranks_share_gpus();
    const Card *card = CARDS;
    while (card->name && !strstr(properties.name, card->device_name)) card++;
    device.peak_flops = card->teraflops * 1e12 / device.sharers;
    snprintf(device.name, sizeof device.name, "%s", properties.name);
    return device;
}

// ---- Memory ----

size_t device_whole_bytes() {
    int count = 0;
    cudaDeviceProp properties;
    WAITING_ON_GPU(cudaGetDeviceCount(&count)); // device_open says why there is none
    if (count == 0) return 0;
    CUDA(cudaGetDeviceProperties(&properties, world.host_rank % count));
    return properties.totalGlobalMem;
}

size_t device_free_bytes() {
    size_t free_bytes, total;
    CUDA(cudaMemGetInfo(&free_bytes, &total));
    return free_bytes;
}

void *device_alloc(size_t bytes) {
    void *memory;
    CUDA(cudaMalloc(&memory, bytes));
    return memory;
}

void device_free(void *memory) { CUDA(cudaFree(memory)); }

static void drain() {
    CUDA(cudaStreamSynchronize(compute_stream));
    staged = 0;
}

void device_upload(void *to, const void *host, size_t bytes) {
    for (size_t at = 0, n; at < bytes; at += n, staged += n) {
        if (staged == STAGING_BYTES) drain();
        n = MIN(bytes - at, STAGING_BYTES - staged);
        memcpy(staging + staged, (const char *)host + at, n);
        CUDA(cudaMemcpyAsync((char *)to + at, staging + staged, n, cudaMemcpyDefault,
                             compute_stream));
    }
}

void device_download(void *host, const void *from, size_t bytes) {
    CUDA(cudaMemcpyAsync(host, from, bytes, cudaMemcpyDefault, compute_stream));
    drain();
}

void *device_alloc_host(size_t bytes) {
    void *memory;
    // Pinning may take minutes, but that is the host's work, and no wait for the GPU.
    check_cuda(cudaHostAlloc(&memory, bytes, cudaHostAllocDefault), "cudaHostAlloc");
    return memory;
}

void follow(cudaStream_t stream, cudaStream_t other) {
    CUDA(cudaEventRecord(event, other));
    CUDA(cudaStreamWaitEvent(stream, event, 0)); // as it is now, so it can be recorded again
}

void device_copy_start(void *device, void *host, size_t bytes, bool to_host) {
    follow(copy_stream, compute_stream);
    trace_mark(LANE_COPY, to_host ? "to host" : "from host", bytes);
    CUDA(cudaMemcpyAsync(to_host ? host : device, to_host ? device : host, bytes, cudaMemcpyDefault,
                         copy_stream));
    trace_mark(LANE_COPY, NULL, 0);
}

void device_copy_wait() {
    const char *interrupted = trace_compute("wait");
    follow(compute_stream, copy_stream);
    trace_compute(interrupted);
}

void device_zero(void *memory, size_t bytes) {
    CUDA(cudaMemsetAsync(memory, 0, bytes, compute_stream));
}

void device_fill(float *x, float value, size_t count) {
    for_each(count, 1, [=] __device__(size_t i) { x[i] = value; });
}

void device_narrow(real *to, const float *from, size_t count) {
    for_each(count, 8, [=] __device__(size_t i) { store(to + i, load(from + i)); });
}

Stamp device_stamp(Lane lane) {
    cudaStream_t streams[] = {compute_stream, transfer_stream, copy_stream};
    cudaEvent_t stamp;
    CUDA(cudaEventCreate(&stamp));
    CUDA(cudaEventRecord(stamp, streams[lane]));
    return {stamp};
}

double device_seconds_between(Stamp from, Stamp to) {
    float milliseconds;
    CUDA(cudaEventSynchronize((cudaEvent_t)from.event));
    CUDA(cudaEventSynchronize((cudaEvent_t)to.event));
    CUDA(cudaEventElapsedTime(&milliseconds, (cudaEvent_t)from.event, (cudaEvent_t)to.event));
    return milliseconds / 1e3;
}
