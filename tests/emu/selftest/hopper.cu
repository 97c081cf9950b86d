// Hopper's maps, for tests/attention/test_hopper.py to compare with CuTe's; and waits that go
// wrong.
#include <iostream>
#include <ptx_hopper.cuh>

#include "../maps.h"
#include "selftest.h"

using namespace emu;

// Where the elements of stmatrix's row come from in a tile, when its registers are a left operand.
static Place stored_from(int thread, bool transposed) {
    int first = thread / 32 * 32;
    for (int i = 0;; i++) {
        Place to = matrix_place(i / 8, i / 2 % 4, i % 2, transposed);
        if (to.row == thread - first && to.column == 0)
            return left_operand_place(first + i / 8, i / 2 % 4, i % 2);
    }
}

// The offset of a thread's element i in a tile of 256 columns, under the register map `kind`.
static int register_offset(const std::string &kind, int thread, int i) {
    auto offset = [](Place p) { return 256 * p.row + p.column; };
    if (kind == "D") return offset(accumulator_place(thread, i));
    if (kind == "A") return offset(left_operand_place(thread, i / 2 % 4, i % 2)) + i / 8 * 16;
    return offset(stored_from(thread, kind == "stmatrix.trans")) + 16 * i;
}

// Answers each line of its input with a line of numbers.
CASE(maps) {
    for (std::string kind; std::cin >> kind; puts("")) {
        uint64_t a, b, c;
        std::cin >> a >> b >> c;
        if (kind == "operand") // descriptor, transposed, extent
            for (uint32_t i = 0; i < 16 * c; i++)
                printf("%u ", operand_address(a, b, i / 16, i % 16));
        if (kind == "box") { // start, swizzle, rows
            CUtensorMap map;
            cuuint64_t sizes[] = {64, 1, 1}, strides[] = {128, 128};
            cuuint32_t box[] = {8u << b, (cuuint32_t)c, 1}, steps[] = {1, 1, 1};
            OK(cuTensorMapEncodeTiled(&map, CU_TENSOR_MAP_DATA_TYPE_BFLOAT16, 3, fresh<char>(128),
                                      sizes, strides, box, steps, {}, (CUtensorMapSwizzle)b, {},
                                      {}));
            for (uint32_t i = 0; i < c * box[0]; i++)
                printf("%u ", box_address(map, a, i / box[0], i % box[0]));
        }
        if (kind == "operand" || kind == "box") continue;
        for (int thread = 0; thread < 128; thread++)
            for (int i = 0; i < (int)a; i++) // a register map, and its count
                printf("%d ", register_offset(kind, thread, i));
    }
}

// Each block waits for the one before it. Within a block, warp 1 waits for warp 0.
__global__ static void relay(int *counters) {
    Barrier *b = shared_memory<Barrier>();
    int &ticket = *(int *)(b + 1);
    if (threadIdx.x == 0) {
        ticket = flaw("no_ticket") ? blockIdx.x : atomicAdd(counters, 1);
        if (!flaw("no_init")) barrier_init(b, 1 + one_if_flaw("count"));
    }
    __syncthreads();
    if (threadIdx.x == 0) {
        spin_until([&] { return counter_read(counters + 1) == ticket; });
        barrier_arrive(b);
        if (flaw("unseen")) barrier_arrive(b);
    }
    if (threadIdx.x == 32) {
        spin_until([&] { return barrier_passed(b, 0); });
        counter_increment(counters + 1);
    }
}

CASE(relay) {
    int *counters = upload(std::vector<int>(2));
    launch_on(stream, relay, 40, 64, 16, counters);
    EXPECT(download(counters, 2)[1] == 40);
}
