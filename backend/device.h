// The device that a rank computes on: cpu/device.c or cuda/device.cu, as the Makefile links it.
// Work runs in the order it is asked for, but may still be running when a call returns.
// Only device_download waits for it.
#pragma once
#include "backend/host/common.h"

typedef struct {
    uint16_t bits;
} bf16;
typedef REAL real; // of activations. The Makefile sets float for the CPU and bf16 for CUDA.

typedef struct {
    const char *name;
    bool is_gpu, in_bf16; // in_bf16: matrix products round their operands to bf16
} Backend;
// On a CPU build, --plan --gpu sets this to a GPU's, to count that one's memory.
extern Backend backend;
static inline int real_bytes(void) { return backend.is_gpu ? 2 : 4; }
static inline int width_multiple(void) { return backend.is_gpu ? 8 : 1; } // of a row of reals

typedef struct {
    const char *name, *device_name; // for --gpu; and a part of the driver's name for it
    int capability;
    double gib, teraflops; // dense bf16
    double portable_share; // of that peak, which a plan assumes of a step with the portable kernels
} Card;
extern const Card CARDS[]; // ends with a row of zeros; the first match counts

typedef struct {
    char name[320];
    int sharers;       // ranks that share its memory, this one included
    int capability;    // a GPU's compute capability, as in 90
    int sms;           // its streaming multiprocessors
    double peak_flops; // 0 where unknown
} Device;

Device device_open(int threads); // collective; 0 threads means this rank's fair share

size_t device_whole_bytes(void); // of this rank's GPU, even before it is open; or 0 if it has none
size_t device_free_bytes(void);
void *device_alloc(size_t bytes); // holds anything at first
void device_free(void *memory);
void device_upload(void *to, const void *host, size_t bytes); // host is reusable at once
void device_download(void *host, const void *from, size_t bytes);

// Pinned host memory, which has one address everywhere, so that kernels, uploads and downloads can
// use it, though slowly. A copy starts after the compute asked for so far, and runs beside what
// is asked for next. Its buffers are off limits until device_copy_wait.
void *device_alloc_host(size_t bytes);
void device_copy_start(void *device, void *host, size_t bytes, bool to_host);
void device_copy_wait(void);

void device_zero(void *memory, size_t bytes);
void device_fill(float *x, float value, size_t count);
void device_narrow(real *to, const float *from, size_t count); // CUDA: count is a multiple of 8

// A view of [rows][cols], whose rows start `stride` elements apart. If it is transposed, its
// columns do.
typedef struct {
    void *at;
    int rows, cols, stride;
    bool transposed;
    bool is_float; // or else it holds reals
    float scale;   // a product takes each element times this
} Matrix;

static inline Matrix matrix(const real *at, int rows, int cols) {
    return (Matrix){(void *)at, rows, cols, cols, false, false, 1};
}

static inline Matrix float_matrix(float *at, int rows, int cols) {
    return (Matrix){at, rows, cols, cols, false, true, 1};
}

static inline Matrix transposed(Matrix x) {
    return (Matrix){x.at, x.cols, x.rows, x.stride, !x.transposed, x.is_float, x.scale};
}

static inline Matrix times(float scale, Matrix x) {
    x.scale *= scale;
    return x;
}

// Some columns of a matrix of reals that is not transposed.
static inline Matrix columns(Matrix x, int first, int count) {
    x.at = (real *)x.at + first;
    x.cols = count;
    return x;
}

// c = beta c + a b. Only c may hold floats, and it may not be transposed or scaled.
void device_gemm(Matrix c, float beta, Matrix a, Matrix b);

// Clocks for the trace. A stamp marks when a lane has finished the work asked of it so far.
typedef enum { LANE_COMPUTE, LANE_TRANSFER, LANE_COPY } Lane;
typedef union {
    void *event;
    double seconds;
} Stamp;
Stamp device_stamp(Lane lane);
double device_seconds_between(Stamp from, Stamp to); // waits for both
