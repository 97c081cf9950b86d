// Where Hopper finds things, worked out from the bits that it is given. No kernel shares this code.
#pragma once
#include <cuda.h>

namespace emu {

inline uint32_t swizzled(uint32_t address, uint32_t width) {
    return address ^ (address >> 3 & (width - 16));
}

// The shared address of element (r, k) of a bf16 operand, where r is m or n.
inline uint32_t operand_address(uint64_t descriptor, bool transposed, uint32_t r, uint32_t k) {
    auto field = [&](int bit) { return (uint32_t)(descriptor >> bit & 0x3fff) * 16; };
    uint32_t start = field(0), leading = field(16), stride = field(32);
    uint32_t width = descriptor >> 62 ? 256 >> (descriptor >> 62) : 16;
    if (width == 16)
        return start + r / 8 * stride + k / 8 * leading +
               (transposed ? k % 8 * 16 + r % 8 * 2 : r % 8 * 16 + k % 8 * 2);
    uint32_t offset = transposed
                          ? 2 * r / width * leading + 2 * r % width + k / 8 * stride + k % 8 * width
                          : r / 8 * stride + r % 8 * width + 2 * k;
    return swizzled(start + offset, width);
}

// The shared address of element (y, x) of a box that starts at `start`.
inline uint32_t box_address(const CUtensorMap &map, uint32_t start, int y, int x) {
    return swizzled(start + (y * map.box[0] + x) * map.strides[0], map.swizzle_bytes);
}

// Places in a warpgroup's tile.
struct Place {
    int row, column;
};

inline Place accumulator_place(int thread, int i) {
    return {thread / 32 * 16 + thread % 32 / 4 + i / 2 % 2 * 8, i / 4 * 8 + thread % 4 * 2 + i % 2};
}

inline Place left_operand_place(int thread, int reg, int half) {
    return {thread / 32 * 16 + thread % 32 / 4 + reg % 2 * 8, reg / 2 * 8 + thread % 4 * 2 + half};
}

// ldmatrix and stmatrix: the lane that names the row where a lane's half register belongs, and
// which element of that row it is.
inline Place matrix_place(int lane, int reg, int half, bool transposed) {
    int g = lane / 4, pair = lane % 4 * 2 + half;
    return transposed ? Place{8 * reg + pair, g} : Place{8 * reg + g, pair};
}

} // namespace emu
