// The inner loop of every matrix product on the CPU: a tile of sums that stay in registers.
//
// A matrix that is "in panels" is cut into runs of PANEL columns: [columns / PANEL][rows][PANEL].
// Every stride is then a constant at any size, and the loops spend nothing on addresses.
#pragma once
#include "backend/cpu/bf16.h"

// A register tile is TILE_ROWS rows of one panel. Twelve vectors and their operands fill 16
// registers. Arm and AVX-512 have 32, and a larger tile loads less for each multiplication.
// A loop unrolls TERMS terms of the sums. Many more would not fit a Xeon's decoded instructions.
#if defined(__aarch64__)
enum { TILE_ROWS = 6, PANEL_VECS = 4, TERMS = 8 };
#elif defined(__AVX512F__)
enum { TILE_ROWS = 12, PANEL_VECS = 2, TERMS = 4 };
#else
enum { TILE_ROWS = 6, PANEL_VECS = 2, TERMS = 8 };
#endif
enum { PANEL = PANEL_VECS * LANES };

#define ALWAYS_INLINE static inline __attribute__((always_inline))
#define NEVER_INLINE static __attribute__((noinline)) // so that it has every register
#ifdef __clang__
#define UNROLL _Pragma("clang loop unroll(full)")
#else
#define UNROLL _Pragma("GCC unroll 32")
#endif
#define ROLLED _Pragma("GCC unroll 1")
// NOLINTNEXTLINE(bugprone-macro-parentheses): it declares `i`
#define EACH(i, from, to) UNROLL for (int i = (from); i < (to); i++)
// Gives each precision its own copy of the statement that follows, so that strides stay constant.
#define IN_PRECISION(paired)                                                                       \
    EACH(paired, 0, 2)                                                                             \
        if ((paired) == backend.in_bf16)

// a b + sum, just where it stands. In an unrolled loop GCC would reorder these until sums spill.
// All lanes of `a` are equal.
ALWAYS_INLINE Vec vec_fma(Vec a, Vec b, Vec sum) {
#if defined(__FMA__)
    __asm__ volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#elif defined(__aarch64__)
    __asm__ volatile("fmla %0.4s, %2.4s, %1.s[0]" : "+w"(sum) : "w"(a[0]), "w"(b));
#elif defined(__SSE__)
    __asm__ volatile("" : "=x"(sum) : "0"(a * b + sum));
#else
    sum += a * b;
#endif
    return sum;
}

// Columns come in runs. Element (i, k) of the r-th is at[i * row + k * col + r * run].
typedef struct {
    const float *at;
    int row, col, run, run_length;
    bool paired; // each element is a pair of bf16, and so is each of the other matrix's
} Strided;

// sum[rows] += a[rows][cols] b[cols][PANEL], for `rows` rows from `row`, and likewise columns.
// With no instruction for pairs, each column takes two turns, which give the same bits.
ALWAYS_INLINE void multiply(Vec sum[TILE_ROWS][PANEL_VECS], Strided a, const float *b, int row,
                            int rows, int col, int cols) {
    const int turns = a.paired && !DOT_OF_PAIRS ? 2 : 1;
    EACH(turn, col * turns, (col + cols) * turns) {
        const int k = turn / turns;
        if (turns == 2) __asm__ volatile("" ::: "memory"); // load again, since no register is free
        Vec y[PANEL_VECS];
        EACH(v, 0, PANEL_VECS) y[v] = part_of(VEC(b + k * PANEL + v * LANES), turn % 2, turns);
        EACH(i, row, row + rows) {
            const float *at = a.at + i * a.row + k * a.col;
            Vec x = part_of(splat(*at), turn % 2, turns), *to = sum[i];
            EACH(v, 0, PANEL_VECS) {
#ifdef __AVX512F__
                if (DOT_OF_PAIRS && a.paired)
                    __asm__ volatile("vdpbf16ps %2, %1, %0" : "+v"(to[v]) : "v"(x), "v"(y[v]));
                // An FMA that reads memory saves an instruction, but adds a load. Doing so in every
                // third row is fastest.
                else if (!a.paired && i % 3 == 2)
                    __asm__ volatile("vfmadd231ps %2%{1to16%}, %1, %0"
                                     : "+v"(to[v])
                                     : "v"(y[v]), "m"(*at));
                else
#endif
                    to[v] = vec_fma(x, y[v], to[v]);
            }
        }
    }
}

// to[4][4] = from[4][4], transposed. Compilers make eight shuffles of it.
ALWAYS_INLINE void transpose4(float *to, size_t to_step, const float *from, size_t from_step) {
    typedef float Four __attribute__((vector_size(16), aligned(4), may_alias));
    Four x[4], y[4];
    EACH(i, 0, 4) x[i] = *(const Four *)(from + i * from_step);
    EACH(round, 0, 2) {
        EACH(i, 0, 4) {
            Four a = x[i / 2], b = x[i / 2 + 2];
            y[i] = i % 2 ? (Four){a[2], b[2], a[3], b[3]} : (Four){a[0], b[0], a[1], b[1]};
        }
        EACH(i, 0, 4) x[i] = y[i];
    }
    EACH(i, 0, 4) *(Four *)(to + i * to_step) = x[i];
}
