// Opens each rank's device, connects the ranks, measures the room, and checks what a run will rely
// on.
#include "backend/comm.h"
#include "backend/host/watchdog.h"
#include "run/setup/setup.h"

// Seconds. CUDA and NCCL may open slowly, but after that a first exchange is quick or never ends.
enum { LEAST_TO_OPEN = 300, FIRST_EXCHANGE = 100 };

#define WHAT_TO_TRY                                                                                \
    "Try NCCL_P2P_DISABLE=1; in Docker, --shm-size=1g; between hosts, NCCL_SOCKET_IFNAME. "        \
    "NCCL_DEBUG=INFO shows the paths that NCCL chose"

// NCCL takes memory for each peer at their first exchange: over 3 GiB on eight H100s.
static void exchange_with_all_peers(const Split *split, const Config *c) {
    float *number = device_alloc(sizeof *number);
    device_zero(number, sizeof *number);
    for (Among ranks = AMONG_ALL; ranks <= AMONG_REPLICAS; ranks++) {
        comm_all_reduce(number, 1, SUM_FLOAT, ranks);
        comm_wait();
    }
    if (sliding_layers(c) < c->layers) attention_connect(split, 0);
    if (sliding_layers(c) > 0) attention_connect(split, c->sliding_window);
    device_free(number);
}

double devices_least_memory(int timeout) {
    if (timeout) watchdog_set(MAX(timeout, LEAST_TO_OPEN), NULL);
    size_t least = device_whole_bytes(), *all = ranks_gather(&least, sizeof least, ALL_HOSTS);
    for (int rank = 0; rank < world.size; rank++) least = MIN(least, all[rank]);
    free(all);
    watchdog_set(timeout, NULL);
    return least;
}

static Device open_and_connect(const Options *o, const Split *split) {
    if (backend.is_gpu && o->timeout)
        watchdog_set(MAX(o->timeout, LEAST_TO_OPEN), "NCCL does not open. " WHAT_TO_TRY);
    Device device = device_open(o->threads);
    comm_open(split->fsdp.size);
    ranks_agree();
    if (backend.is_gpu) {
        watchdog_set(flag_given(o, "timeout") ? o->timeout : FIRST_EXCHANGE,
                     "the first exchange between the GPUs hangs. " WHAT_TO_TRY);
        exchange_with_all_peers(split, &o->work.config);
        ranks_agree();
    }
    watchdog_set(o->timeout, NULL);
    return device;
}

// ulimit -v also counts a file of weights, which is mapped whole while it is read.
static double free_addresses(const Options *o) {
    Params params = params_describe(&o->work.config, (Group){.size = 1});
    double file = o->init || o->out.path ? 4.0 * params.unpadded_count : 0;
    params_free(&params);
    return fmax(host_free_addresses() - file, 0);
}

// All ranks take the least room of any, so that they choose the same way.
static Room measure_room(const Options *o, const Device *device) {
    MemoryFlags flags = o->memory;
    double addresses = free_addresses(o);
    double free_host = fmin(host_free_bytes(), addresses * world.host_size);
    double free_here = (double)device_free_bytes() / device->sharers;
    if (!backend.is_gpu) free_here = fmin(free_here, addresses);
    // The margin is for MPI, and for the code that CUDA loads at a kernel's first use.
    double margin = fmin(free_here / 16, 2 * GIB);
    double asked = flags.device * GIB, asked_host = flags.host * GIB;
    Room room = {.device = asked <= free_here ? asked : free_here - margin,
                 .most_device = asked <= free_here ? free_here - margin : 0,
                 .host = asked_host <= free_host ? asked_host : 0.9 * free_host,
                 .most_host = 0.9 * free_host,
                 .both = backend.is_gpu ? INFINITY : free_here,
                 .ranks_per_host = world.host_size};
    Room *all = ranks_gather(&room, sizeof room, ALL_HOSTS);
    for (const Room *r = all; r < all + world.size; r++) {
        room.device = fmin(room.device, r->device);
        room.most_host = fmin(room.most_host, r->most_host);
        room.most_device = fmin(room.most_device, r->most_device);
        if (r->host / r->ranks_per_host <= room.host / room.ranks_per_host) {
            room.host = r->host;
            room.ranks_per_host = r->ranks_per_host;
        }
        room.both = fmin(room.both, r->both);
    }
    free(all);
    if (ranks_any(!backend.is_gpu && free_here == addresses)) room.set_by = "ulimit";
    if (room.device == asked) room.set_by = "--memory";
    room.host_by_flag = room.host == asked_host;
    return room;
}

// ---- cuBLAS under --bitwise ----

enum { SIDE = 256, CELLS = SIDE * SIDE };

// Squares a random matrix, with the operand and the result `offset` elements into their buffers.
static void square_at(float *result, int offset) {
    Memory memory = {.allocate = true};
    real *reals = memory_take(&memory, (CELLS + SIDE) * sizeof *reals);
    float *floats = memory_take(&memory, (CELLS + SIDE) * sizeof *floats);
    for (int i = 0; i < CELLS; i++) result[i] = (int32_t)random_bits(0, i) * 0x1p-31f;
    device_upload(floats, result, CELLS * sizeof *floats);
    device_narrow(reals + offset, floats, CELLS);
    Matrix x = matrix(reals + offset, SIDE, SIDE);
    device_gemm(float_matrix(floats + offset, SIDE, SIDE), 0, x, transposed(x));
    device_download(result, floats + offset, CELLS * sizeof *floats);
    memory_release(&memory);
}

// cuBLAS may choose its kernel by a pointer's alignment, and each split puts rows and weights at
// other addresses. All are multiples of 64 elements.
static void check_products(void) {
    static float aligned[CELLS], shifted[CELLS];
    square_at(aligned, 0);
    square_at(shifted, 64);
    for (int i = 0; i < CELLS; i++)
        if (aligned[i] != shifted[i])
            fail("this cuBLAS gives other bits when a matrix lies at another address, so --bitwise "
                 "cannot hold here; leave it out, or try another version of cuBLAS");
    ranks_agree();
}

Placement devices_open(const Options *o, const Split *split) {
    const Workload *work = &o->work;
    Device device = open_and_connect(o, split);
    Room room = measure_room(o, &device);
    Fit fit = fit_choose(*work, room);
    if (!fit.fits)
        refuse("this run does not fit in memory: %s.%s --plan shows what other ranks and cards "
               "would hold.",
               advice_need(fit, room).text, advice_remedies(*work, room).text);
    if (!backend.is_gpu) return (Placement){device, fit.way, KERNELS_PORTABLE};
    Kernels kernels = kernels_choose(work->kernels, &device, work->config.head_dim);
    if (split->fixed_slices) check_products();
    return (Placement){device, fit.way, kernels};
}
