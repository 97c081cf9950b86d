// What the C tests share: their main, random inputs, copies to and from the device, and verdicts.
//
//     [mpirun -np N] test_NAME [small] [hopper] [seed=N] [threads=N] [GROUP... | -GROUP...]
//
// -GROUP leaves one out. `small` keeps to shapes that suit the emulator and sanitizers. The last
// line has a hash of all that rank 0 read from its device, so that two runs can be compared bit for
// bit.
#pragma once
#include "backend/device.h"
#include "backend/host/ranks.h"

typedef struct {
    const char *name;
    void (*run)(void);
    bool on_request; // runs only when named
} TestGroup;

__attribute__((noreturn)) void test_main(int argc, char **argv, const TestGroup *groups, int count);
extern bool test_small, test_hopper;

// A case is collective. It fails if any rank's check fails, or if no rank checks anything.
PRINTF_LIKE(1) void case_begin(const char *format, ...); // again, it prints more of the title
void case_end(void);

// ---- Memory, all of which lasts until case_end. Host arrays hold doubles. ----

void *case_alloc(size_t count, size_t size); // zeroed, on the host
void *device_copy(const void *host, size_t bytes);
void *host_copy(const void *device, size_t bytes);
void *device_poison(size_t bytes); // NaN as any type, so that what is never written shows

real *upload_reals(const double *x, size_t count);
// For products that must round their floats to bf16, this moves each to some float that rounds to
// it.
real *upload_operands(const double *x, size_t count);
float *upload_floats(const double *x, size_t count);
double *download_reals(const real *x, size_t count);
double *download_floats(const float *x, size_t count);

// ---- Random numbers. Ranks that make the same calls get the same ones. ----

int random_int(int least, int most);
// Normal values that a real, or a float, holds exactly: the reference gets the very same inputs.
double *random_reals(size_t count, double deviation);
double *random_floats(size_t count, double deviation);
double round_to_real(double x);

// ---- Verdicts. NaN never passes. ----

#define IS_BF16 (sizeof(real) == 2)
// The most that one rounding changes a number, relative to it.
#define FLOAT_ROUNDING 0x1p-24
#define REAL_ROUNDING (backend.in_bf16 ? 0x1p-8 : FLOAT_ROUNDING)
// Adding n terms of either sign in float is off by about sqrt(n) / 3 roundings of their root sum of
// squares. This is six times that for 16,000 terms, and also covers an approximate exp or rsqrt.
#define FLOAT_ERROR (256 * FLOAT_ROUNDING)
#define NEGLIGIBLE 1e-30 // kernels may flush what is near the bottom of float's range

// An exact result with the size of the terms behind it, which is what errors are proportional to
// where terms cancel.
typedef struct {
    double value, squares;
} Sum;

static inline void sum_add(Sum *sum, double term) {
    sum->value += term;
    sum->squares += term * term;
}

// An element may be off by of_value * |value| + of_terms * (|value| + sqrt(squares)).
typedef struct {
    double of_value, of_terms;
} Tolerance;
#define STORED_AS_FLOAT ((Tolerance){0, FLOAT_ERROR})
#define STORED_AS_REAL ((Tolerance){REAL_ROUNDING, FLOAT_ERROR})

PRINTF_LIKE(2) void check_that(bool holds, const char *format, ...);
void check_near(const char *name, double got, double want, double allowed);
void check_equal(const char *name, const double *got, const double *want, size_t count);
void check_sums(const char *name, const double *got, const Sum *want, size_t count, Tolerance t);
