// Tensor cores truncate, so a long sum of terms of one sign comes out low. This measures that bias
// in each of attention's four sums, over 256k keys or queries. tests/slow/numerics runs it.
#include <math.h>

#include "attention/flash.h"
#include "tests/support/check.h"

enum { LONG = 256 << 10, FEW = 16, D = 64 };
static const double ALLOWED_BIAS = 4e-4;

static double *around_one(size_t count) {
    double *x = random_reals(count, 0.25);
    for (size_t i = 0; i < count; i++) x[i] = round_to_real(x[i] + 1);
    return x;
}

static double dot(const double *a, const double *b) {
    double sum = 0;
    for (int i = 0; i < D; i++) sum += a[i] * b[i];
    return sum;
}

// Of the first D elements in each of FEW rows, which lie `step` apart.
static void check_bias(const char *name, const double *got, const double *want, int step) {
    double bias = 0;
    for (int i = 0; i < FEW * D; i++) {
        int at = i / D * step + i % D;
        bias += (got[at] / want[at] - 1) / (FEW * D);
    }
    case_begin(", %s %+.4f%%", name, 100 * bias);
    check_near(name, bias, 0, ALLOWED_BIAS);
}

// The last FEW queries see every key, or else every query sees the first FEW keys. With a delta of
// zero and inputs near one, every term of every sum is positive.
static void long_case(bool many_keys) {
    case_begin("bias over %d %s", LONG, many_keys ? "keys" : "queries");
    size_t count = (size_t)LONG * D, first = many_keys ? LONG - FEW : 0;
    int keys = many_keys ? LONG : FEW;
    double *q = around_one(count), *kv = around_one(2 * count), *dout = around_one(count);
    double *out = case_alloc(count, sizeof *out), *dq = case_alloc(count, sizeof *dq);
    double *dkv = case_alloc(2 * count, sizeof *dkv), *lse = case_alloc(LONG, sizeof *lse);
    Span *spans = case_alloc(LONG, sizeof *spans);
    float *got_out = upload_floats(out, count), *got_dq = upload_floats(dq, count);
    float *got_lse = upload_floats(lse, LONG), *delta = upload_floats(lse, LONG);

    for (size_t i = first; i < LONG; i++) {
        spans[i].hi = keys;
        double total = 0, scale = 1 / sqrt(D);
        for (size_t j = 0; j < (size_t)keys; j++)
            total += exp(scale * dot(q + i * D, kv + 2 * j * D));
        lse[i] = log2(total);
        for (size_t j = 0; j < (size_t)keys; j++) {
            const double *k = kv + 2 * j * D, *v = k + D;
            double p = exp(scale * dot(q + i * D, k)) / total, ds = p * dot(dout + i * D, v);
            for (int c = 0; c < D; c++) {
                out[i * D + c] += p * v[c];
                dq[i * D + c] += scale * ds * k[c];
                dkv[2 * j * D + c] += scale * ds * q[i * D + c];
                dkv[(2 * j + 1) * D + c] += p * dout[i * D + c];
            }
        }
    }

    Heads h = {1, 1, D};
    Block block = {LONG,
                   h,
                   upload_reals(q, count),
                   upload_reals(kv, 2 * count),
                   device_copy(spans, LONG * sizeof *spans),
                   spans};
    float *got_dkv = device_poison(2 * count * sizeof *got_dkv);
    int *counters = device_poison(flash_counters(h) * sizeof *counters);
    flash_backward((BackwardArgs){{0, LONG},
                                  got_dq,
                                  got_dkv,
                                  upload_reals(dout, count),
                                  upload_floats(lse, LONG),
                                  delta,
                                  counters},
                   block);
    if (many_keys) {
        device_fill(got_lse, -INFINITY, LONG);
        flash_forward(got_out, got_lse, block);
        check_bias("out", download_floats(got_out + first * D, FEW * D), out + first * D, D);
        check_bias("dq", download_floats(got_dq + first * D, FEW * D), dq + first * D, D);
    } else {
        const double *got = download_floats(got_dkv, FEW * 2 * D);
        check_bias("dk", got, dkv, 2 * D);
        check_bias("dv", got + D, dkv + D, 2 * D);
    }
    case_end();
}

static void test_keys(void) { long_case(true); }
static void test_queries(void) { long_case(false); }

int main(int argc, char **argv) {
    const TestGroup groups[] = {{"keys", test_keys, false}, {"queries", test_queries, false}};
    test_main(argc, argv, groups, COUNT(groups));
}
