#include "tests/support/check.h"

#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "attention/flash.h"
#include "backend/comm.h"
#include "backend/host/watchdog.h"

typedef struct {
    int64_t checks, failures;
    double used; // the largest error, as a share of what was allowed
    char first_failure[400];
} Verdict;

typedef struct Allocation {
    struct Allocation *next;
    void *memory;
    void (*release)(void *);
} Allocation;

bool test_small, test_hopper;
static Verdict verdict;
static Allocation *allocations;
static int cases, failed_cases;
static uint64_t seed, draws, downloads_hash;

// ---- Memory ----

static void *until_case_end(void *memory, void (*release)(void *)) {
    Allocation *a = host_alloc(1, sizeof *a);
    *a = (Allocation){allocations, memory, release};
    allocations = a;
    return memory;
}

void *case_alloc(size_t count, size_t size) {
    return until_case_end(host_alloc(count, size), free);
}

void *device_copy(const void *host, size_t bytes) {
    if (!bytes) return NULL;
    void *device = until_case_end(device_alloc(bytes), device_free);
    device_upload(device, host, bytes);
    return device;
}

void *host_copy(const void *device, size_t bytes) {
    unsigned char *host = case_alloc(bytes, 1);
    device_download(host, device, bytes);
    for (size_t i = 0; i < bytes; i++) downloads_hash = (downloads_hash ^ host[i]) * 0x100000001b3u;
    return host;
}

void *device_poison(size_t bytes) {
    return device_copy(memset(case_alloc(bytes, 1), 0xff, bytes), bytes);
}

typedef union {
    float value;
    uint32_t bits;
} FloatBits;

double round_to_real(double x) {
    if (!backend.in_bf16 || !isfinite(x)) return (float)x;
    int exponent;
    double mantissa = frexp(x, &exponent);
    return ldexp(nearbyint(mantissa * 256), exponent - 8);
}

float *upload_floats(const double *x, size_t count) {
    float *host = case_alloc(count, sizeof *host);
    for (size_t i = 0; i < count; i++) host[i] = x[i];
    return device_copy(host, count * sizeof *host);
}

real *upload_reals(const double *x, size_t count) {
    if (!IS_BF16) return (void *)upload_floats(x, count);
    uint16_t *host = case_alloc(count, sizeof *host);
    for (size_t i = 0; i < count; i++) host[i] = (FloatBits){round_to_real(x[i])}.bits >> 16;
    return device_copy(host, count * sizeof *host);
}

real *upload_operands(const double *x, size_t count) {
    if (IS_BF16 || !backend.in_bf16) return upload_reals(x, count);
    FloatBits *host = case_alloc(count, sizeof *host);
    for (size_t i = 0; i < count; i++) {
        host[i] = (FloatBits){x[i]};
        int most = host[i].bits >> 16 & 1 ? 0x7fff : 0x8000; // a tie rounds to the even one
        if (!x[i]) continue;
        if (i % 2)
            host[i].bits += random_int(-most, most);
        else
            host[i].bits += i % 4 ? most : -most;
    }
    return device_copy(host, count * sizeof *host);
}

double *download_floats(const float *x, size_t count) {
    const float *host = host_copy(x, count * sizeof *x);
    double *values = case_alloc(count, sizeof *values);
    for (size_t i = 0; i < count; i++) values[i] = host[i];
    return values;
}

double *download_reals(const real *x, size_t count) {
    if (!IS_BF16) return download_floats((const void *)x, count);
    const uint16_t *host = host_copy(x, count * sizeof *x);
    double *values = case_alloc(count, sizeof *values);
    for (size_t i = 0; i < count; i++)
        values[i] = (FloatBits){.bits = (uint32_t)host[i] << 16}.value;
    return values;
}

// ---- Random numbers ----

static double uniform(void) { return ((random_bits(seed, draws++) >> 12) + 0.5) * 0x1p-52; }

int random_int(int least, int most) { return least + (int)(uniform() * (most - least + 1.0)); }

double *random_floats(size_t count, double deviation) {
    double *x = case_alloc(count, sizeof *x);
    for (size_t i = 0; i < count; i++) {
        double radius = deviation * sqrt(-2 * log(uniform()));
        x[i] = (float)(radius * cosf(2 * M_PI * uniform()));
    }
    return x;
}

double *random_reals(size_t count, double deviation) {
    double *x = random_floats(count, deviation);
    for (size_t i = 0; i < count; i++) x[i] = round_to_real(x[i]);
    return x;
}

// ---- Verdicts ----

void check_that(bool holds, const char *format, ...) {
    verdict.checks++;
    if (holds || verdict.failures++) return;
    va_list args;
    va_start(args, format);
    vsnprintf(verdict.first_failure, sizeof verdict.first_failure, format, args);
    va_end(args);
}

static bool within(double got, double want, double allowed) {
    if (got == want) return true;
    double share = fabs(got - want) / allowed;
    verdict.used = fmax(verdict.used, share);
    return share <= 1 && isfinite(allowed);
}

void check_near(const char *name, double got, double want, double allowed) {
    check_that(within(got, want, allowed), "%s is %.9g, not %.9g +- %.3g", name, got, want,
               allowed);
}

void check_equal(const char *name, const double *got, const double *want, size_t count) {
    for (size_t i = 0; i < count; i++)
        check_that(got[i] == want[i], "%s[%zu] is %.9g, not exactly %.9g", name, i, got[i],
                   want[i]);
}

void check_sums(const char *name, const double *got, const Sum *want, size_t count, Tolerance t) {
    for (size_t i = 0; i < count; i++) {
        double size = fabs(want[i].value);
        double allowed = t.of_value * size + t.of_terms * (size + sqrt(want[i].squares));
        check_that(within(got[i], want[i].value, allowed + NEGLIGIBLE),
                   "%s[%zu] is %.9g, not %.9g +- %.3g", name, i, got[i], want[i].value, allowed);
    }
}

// The title comes out first, so that it names the case that crashes or hangs.
void case_begin(const char *format, ...) {
    if (world.rank != 0) return;
    va_list args;
    va_start(args, format);
    vprintf(format, args);
    va_end(args);
    fflush(stdout);
}

void case_end(void) {
    Verdict *ranks = ranks_gather(&verdict, sizeof verdict, ALL_HOSTS), all = {0};
    for (int rank = 0; rank < world.size; rank++) {
        all.checks += ranks[rank].checks;
        all.failures += ranks[rank].failures;
        all.used = fmax(all.used, ranks[rank].used);
    }
    bool passed = all.checks && !all.failures;
    if (passed)
        say(": ok, %lld checks, %.2f of the tolerance", (long long)all.checks, all.used);
    else
        say(": FAILED %lld of %lld checks", (long long)all.failures, (long long)all.checks);
    for (int rank = 0; rank < world.size; rank++)
        if (ranks[rank].failures) say("    rank %d: %s", rank, ranks[rank].first_failure);
    free(ranks);
    cases++;
    if (!passed) failed_cases++;
    verdict = (Verdict){0};

    while (allocations) {
        Allocation *a = allocations;
        allocations = a->next;
        a->release(a->memory);
        free(a);
    }
}

// ---- main ----

static bool number_after(long *number, const char *argument, const char *prefix) {
    if (strncmp(argument, prefix, strlen(prefix)) != 0) return false;
    const char *digits = argument + strlen(prefix);
    char *end;
    *number = strtol(digits, &end, 10);
    return end > digits && !*end && *number >= 0;
}

static int group_named(const char *name, const TestGroup *groups, int count) {
    char names[400] = "";
    for (int g = 0; g < count; g++) {
        if (strcmp(name, groups[g].name) == 0) return g;
        snprintf(names + strlen(names), sizeof names - strlen(names), " %s", groups[g].name);
    }
    refuse("'%s' is not small, hopper, seed=N, threads=N or one of the groups:%s", name, names);
}

void test_main(int argc, char **argv, const TestGroup *groups, int count) {
    ranks_start();
    long first_seed = 0, threads = 0;
    uint64_t named = 0, left_out = 0;
    for (int i = 1; i < argc; i++) {
        if (strcmp(argv[i], "small") == 0)
            test_small = true;
        else if (strcmp(argv[i], "hopper") == 0)
            test_hopper = true;
        else if (strcmp(argv[i], "bf16") == 0)
            backend.in_bf16 = true;
        else if (argv[i][0] == '-')
            left_out |= UINT64_C(1) << group_named(argv[i] + 1, groups, count);
        else if (!number_after(&first_seed, argv[i], "seed=") &&
                 !number_after(&threads, argv[i], "threads="))
            named |= UINT64_C(1) << group_named(argv[i], groups, count);
    }
    Device device = device_open(threads);
    if (test_hopper && (device.capability != 90 || !flash_use_hopper(true)))
        refuse("the Hopper kernels need a Hopper GPU, and a build that has them");
    watchdog_set(600, NULL);
    comm_open(1);

    for (int g = 0; g < count; g++) {
        if (named ? !(named >> g & 1) : groups[g].on_request || left_out >> g & 1) continue;
        seed = random_bits(first_seed, g); // a group draws the same inputs when it runs alone
        draws = 0;
        groups[g].run();
    }
    say("%d cases, %d failed (%s, ranks %d, seed %ld), hash %016llx", cases, failed_cases,
        backend.name, world.size, first_seed, (unsigned long long)downloads_hash);
    comm_close();
    ranks_exit(failed_cases || !cases);
}
