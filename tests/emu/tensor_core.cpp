// How tensor cores add, as arXiv 2512.07004 found it. The accumulator and 16 products (8 before
// Hopper) are aligned to the largest of them, cut to 25 bits after the point (24 before Hopper),
// summed exactly, and rounded toward zero.
#include "emu.h"

namespace emu {

typedef int Bits __attribute__((vector_size(sizeof(Row))));

static Bits size_of(Row x) { return (Bits)x & 0x7fffffff; } // orders as |x| does, with NaN on top

// Products of bf16 are exact in a float, and 17 terms below 2^26 fit an int.
template <int TERMS, int KEPT_BITS>
static Row add_products(Row sum, const float *a, const Row *b) {
    Bits largest = size_of(sum);
    Row rounded = sum;
#pragma GCC unroll 16
    for (int k = 0; k < TERMS; k++) {
        Bits size = size_of(a[k] * b[k]);
        largest = size > largest ? size : largest;
        rounded += a[k] * b[k];
    }
    Bits exponent = largest >> 23; // with 127 added
    exponent = exponent > KEPT_BITS ? exponent : KEPT_BITS + 1;
    Row unit = (Row)((exponent - KEPT_BITS) << 23), per_unit = 1 / unit;
    Bits units = __builtin_convertvector(sum * per_unit, Bits);
#pragma GCC unroll 16
    for (int k = 0; k < TERMS; k++) units += __builtin_convertvector(a[k] * b[k] * per_unit, Bits);
    Row nearest = __builtin_convertvector(units, Row);
    Bits back = __builtin_convertvector(nearest, Bits);
    Row toward_zero = (Row)((Bits)nearest + (units < 0 ? back < units : back > units));
    return exponent == 255 ? rounded : toward_zero * unit;
}

void tensor_core(Row &sum, const float a[16], const Row b[16]) {
    static const bool hopper = architecture() >= 90;
    sum = hopper ? add_products<16, 25>(sum, a, b)
                 : add_products<8, 24>(add_products<8, 24>(sum, a, b), a + 8, b + 8);
}

} // namespace emu
