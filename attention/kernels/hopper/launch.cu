// Launches the Hopper kernels. This is the one file that is compiled for sm_90a.
#include "attention/kernels/hopper/backward.cuh"
#include "attention/kernels/hopper/forward.cuh"

struct Tuning {
    int consumers, keys, stages;          // forward
    int queries, query_stages, dq_stages; // backward
};

// For head sizes 64 and 128. A build takes the first row, and `scripts/bench tune` times them all.
constexpr Tuning TUNINGS[][2] = {
    {{3, 128, 2, 128, 2, 2}, {2, 128, 2, 64, 2, 2}},
    {{3, 128, 3, 128, 3, 1}, {2, 128, 3, 64, 3, 1}},
    {{2, 128, 3, 64, 3, 3}, {2, 64, 4, 64, 2, 1}},
    {{3, 64, 4, 64, 4, 2}, {3, 64, 3, 64, 1, 3}},
};
#ifndef TUNING
#define TUNING 0
#endif

// Describes array[rows][heads][D] to the TMA, with boxes of one panel of one head's tile.
template <typename T>
static CUtensorMap map_of(const T *array, int rows, int heads, int d, int tile_rows) {
    static decltype(&cuTensorMapEncodeTiled) encode; // the driver's, found with no need to link it
    cudaDriverEntryPointQueryResult found;
    const char *name = "cuTensorMapEncodeTiled";
#if CUDART_VERSION >= 12050
    if (!encode) CUDA(cudaGetDriverEntryPointByVersion(name, (void **)&encode, 12000, 0, &found));
#else
    if (!encode) CUDA(cudaGetDriverEntryPoint(name, (void **)&encode, 0, &found));
#endif
    cuuint64_t sizes[] = {(cuuint64_t)d, (cuuint64_t)rows, (cuuint64_t)heads};
    cuuint64_t strides[] = {sizeof(T) * heads * d, sizeof(T) * d};
    cuuint32_t box[] = {128 / sizeof(T), (cuuint32_t)tile_rows, 1}, steps[] = {1, 1, 1};
    auto type = sizeof(T) == 2 ? CU_TENSOR_MAP_DATA_TYPE_BFLOAT16 : CU_TENSOR_MAP_DATA_TYPE_FLOAT32;
    CUtensorMap map;
    if (!encode || encode(&map, type, 3, (void *)array, sizes, strides, box, steps,
                          CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                          CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE))
        crash("CUDA: the driver made no tensor map; --kernels portable needs none");
    return map;
}

constexpr size_t MOST_SHARED_BYTES = 227 << 10;

template <int D>
static void forward(float *out, float *lse, Block b) {
    constexpr Tuning T = TUNINGS[TUNING][D == 64 ? 0 : 1];
    using Shared = Forward<D, T.consumers, T.keys, T.stages>;
    static_assert(sizeof(Shared) <= MOST_SHARED_BYTES && T.stages > 1);
    ForwardMaps maps = {map_of(b.q, b.rows, b.h.heads, D, Shared::QUERIES),
                        map_of(b.kv, b.rows, 2 * b.h.kv_heads, D, T.keys)};
    for_each_key_stretch(b, Shared::QUERIES, [&](Launch l) {
        launch(hopper_forward_kernel<Shared>, l.blocks(), Shared::THREADS, sizeof(Shared), out, lse,
               maps, l);
    });
}

template <int D>
static void backward(BackwardArgs g, Block b) {
    constexpr Tuning T = TUNINGS[TUNING][D == 64 ? 0 : 1];
    using Shared = Backward<D, T.queries, T.query_stages, T.dq_stages>;
    static_assert(sizeof(Shared) <= MOST_SHARED_BYTES);
    auto by_query = [&](auto *array) {
        return map_of(array, b.rows, b.h.heads, D, Shared::QUERIES);
    };
    BackwardMaps maps = {by_query(b.q), map_of(b.kv, b.rows, 2 * b.h.kv_heads, D, KEYS),
                         by_query(g.dout), by_query(g.dq)};
    for_each_query_stretch(g, b, [&](Launch l) {
        launch(hopper_backward_kernel<D, Shared>, l.blocks(), Shared::THREADS, sizeof(Shared), g,
               maps, l);
    });
}

void hopper_forward(float *out, float *lse, Block b) {
    (b.h.head_dim == 64 ? forward<64> : forward<128>)(out, lse, b);
}
void hopper_backward(BackwardArgs g, Block b) {
    (b.h.head_dim == 64 ? backward<64> : backward<128>)(g, b);
}
