// Every token-local op and flat-array kernel, forward and backward, against fp64.
#include <math.h>
#include <string.h>

#include "attention/flash.h"
#include "model/layer.h"
#include "model/update.h"
#include "tests/support/splits.h"

// The three products of a linear layer, y[rows][out] = x[rows][in] w[out][in]^T.
static void matmul_forward(real *y, const real *x, const real *w, int rows, int in, int out) {
    device_gemm(matrix(y, rows, out), 0, matrix(x, rows, in), transposed(matrix(w, out, in)));
}

static void matmul_backward(real *dx, float *dw, const real *dy, const real *x, const real *w,
                            int rows, int in, int out) {
    device_gemm(matrix(dx, rows, in), 0, matrix(dy, rows, out), matrix(w, out, in));
    device_gemm(float_matrix(dw, out, in), 1, transposed(matrix(dy, rows, out)),
                matrix(x, rows, in));
}

static int width(int wanted) { return round_up(wanted, width_multiple()); }

// Sums that start from `first`, for outputs that are added to, or from nothing.
static Sum *sums_from(const double *first, size_t count) {
    Sum *sums = case_alloc(count, sizeof *sums);
    for (size_t i = 0; first && i < count; i++) sum_add(&sums[i], first[i]);
    return sums;
}

static void check_reals(const char *name, const real *got, const Sum *want, size_t count) {
    check_sums(name, download_reals(got, count), want, count, STORED_AS_REAL);
}

static void check_floats(const char *name, const float *got, const Sum *want, size_t count) {
    check_sums(name, download_floats(got, count), want, count, STORED_AS_FLOAT);
}

static real *blank_reals(size_t count) { return device_poison(count * sizeof(real)); }
static float *blank_floats(size_t count) { return device_poison(count * sizeof(float)); }

// ---- Embedding ----

static void embed_case(int rows, int dim, int vocab) {
    case_begin("embed: %d rows, dim %d, vocabulary %d", rows, dim, vocab);
    size_t count = (size_t)rows * dim, table_count = (size_t)vocab * dim;
    int *tokens = case_alloc(rows, sizeof *tokens);
    for (int row = 1; row < rows; row++) tokens[row] = random_int(0, vocab - 1);
    tokens[rows / 2] = vocab - 1;
    double *table = random_reals(table_count, 1), *dx = random_reals(count, 1);
    double *before = random_floats(table_count, 1), *want_x = case_alloc(count, sizeof *want_x);
    Sum *want_dtable = sums_from(before, table_count);
    for (size_t i = 0; i < count; i++) {
        size_t cell = (size_t)tokens[i / dim] * dim + i % dim;
        want_x[i] = table[cell];
        sum_add(&want_dtable[cell], dx[i]);
    }

    int *device_tokens = device_copy(tokens, rows * sizeof *tokens);
    real *x = blank_reals(count);
    float *dtable = upload_floats(before, table_count);
    embed_forward(x, device_tokens, upload_reals(table, table_count), 1, rows, dim);
    embed_backward(dtable, upload_reals(dx, count), device_tokens, 1, rows, dim);
    check_equal("x", download_reals(x, count), want_x, count);
    check_floats("dtable", dtable, want_dtable, table_count);
    case_end();
}

static void test_embed(void) {
    embed_case(1, width(1), 1);
    embed_case(37, width(13), 5);
    embed_case(70, width(300), 301);
    embed_case(300, width(66), 1);
    if (test_small) return;
    embed_case(2500, width(130), 40);
    embed_case(33, width(4099), 7);
    embed_case(70001, width(3), 50257); // more rows than a CUDA grid has in y or z
}

// ---- RMSNorm ----

// y is checked against the x that was stored, since the backward pass starts from that x.
// Adds the terms of one vector.
static void exact_norm(Sum *want_y, Sum *want_dx, Sum *want_dw, const double *x, const double *dy,
                       const double *w, int dim, double eps) {
    double squares = 0;
    Sum along_x = {0};
    for (int i = 0; i < dim; i++) {
        squares += x[i] * x[i];
        sum_add(&along_x, dy[i] * w[i] * x[i]);
    }
    double rms = sqrt(squares / dim + eps);
    for (int i = 0; i < dim; i++) {
        double through_rms = -x[i] / (dim * rms * rms * rms);
        sum_add(&want_y[i], x[i] / rms * w[i]);
        sum_add(&want_dw[i], dy[i] * x[i] / rms);
        sum_add(&want_dx[i], dy[i] * w[i] / rms);
        sum_add(&want_dx[i], through_rms * along_x.value);
        want_dx[i].squares += through_rms * through_rms * along_x.squares;
    }
}

static void norm_case(int rows, int dim, bool with_skip, double deviation) {
    case_begin("norm: %d rows, dim %d, x near %g%s", rows, dim, deviation,
               with_skip ? ", skip" : "");
    const float eps = 1e-5f;
    size_t count = (size_t)rows * dim;
    double *x = random_reals(count, deviation), *skip = random_reals(count, deviation);
    double *w = random_floats(dim, 1), *dw_before = random_floats(dim, 1);
    double *dy = random_reals(count, 1), *dx_before = random_reals(count, 1);
    Sum *want_x = sums_from(x, count);
    for (size_t i = 0; with_skip && i < count; i++) sum_add(&want_x[i], skip[i]);

    real *device_x = upload_reals(x, count), *y = blank_reals(count);
    real *dx = upload_reals(dx_before, count);
    float *device_w = upload_floats(w, dim), *dw = upload_floats(dw_before, dim);
    Norm n = {rows, 1, dim, dim, eps};
    norm_forward(y, device_x, with_skip ? upload_reals(skip, count) : NULL, device_w, n);
    norm_backward(dx, true, dw, blank_floats((size_t)NORM_PARTIALS * dim + rows),
                  upload_reals(dy, count), device_x, device_w, n);
    x = download_reals(device_x, count);

    Sum *want_y = sums_from(NULL, count), *want_dx = sums_from(dx_before, count);
    Sum *want_dw = sums_from(dw_before, dim);
    for (size_t at = 0; at < count; at += dim)
        exact_norm(want_y + at, want_dx + at, want_dw, x + at, dy + at, w, dim, eps);
    check_sums("x", x, want_x, count, STORED_AS_REAL);
    check_reals("y", y, want_y, count);
    check_reals("dx", dx, want_dx, count);
    check_floats("dweight", dw, want_dw, dim);
    case_end();
}

static void test_norm(void) {
    norm_case(1, width(1), false, 1);
    norm_case(5, width(13), true, 1);
    norm_case(33, width(100), false, 3e-3); // where eps matters
    norm_case(3, width(64), true, 0);
    norm_case(7, width(2053), true, 300);
    norm_case(NORM_PARTIALS + 3, width(17), true, 1);
    if (test_small) return;
    norm_case(4 * NORM_PARTIALS + 1, width(263), false, 1);
    norm_case(9, width(16390), true, 1);
    norm_case(70001, width(3), true, 1);
}

// ---- Biases, and the norm of each head ----

static void bias_case(int rows, int count) {
    case_begin("bias: %d rows of %d", rows, count);
    size_t all = (size_t)rows * count;
    double *y = random_reals(all, 1), *bias = random_floats(count, 1),
           *before = random_floats(count, 1);
    Sum *want_y = sums_from(y, all), *want_dbias = sums_from(before, count);
    for (size_t i = 0; i < all; i++) {
        sum_add(&want_y[i], bias[i % count]);
        sum_add(&want_dbias[i % count], y[i]);
    }
    real *got = upload_reals(y, all);
    float *dbias = upload_floats(before, count);
    bias_backward(dbias, blank_floats((size_t)NORM_PARTIALS * count), got, rows, count);
    bias_forward(got, upload_floats(bias, count), rows, count);
    check_reals("y", got, want_y, all);
    check_floats("dbias", dbias, want_dbias, count);
    case_end();
}

// A norm of the queries' heads, which must leave the rest of each row as it was.
static void head_norm_case(int rows, Heads h) {
    case_begin("head norm: %d rows, heads %d/%d of %d", rows, h.heads, h.kv_heads, h.head_dim);
    size_t d = h.head_dim, all_heads = h.heads + 2 * h.kv_heads, count = rows * all_heads * d;
    Norm n = {rows, h.heads, d, all_heads * d, 0.1f};
    double *x = random_reals(count, 1), *dy = random_reals(count, 1), *old = random_reals(count, 1);
    double *w = random_floats(d, 1), *before = random_floats(d, 1);
    Sum *want_y = sums_from(NULL, count), *want_dx = sums_from(NULL, count);
    Sum *want_dw = sums_from(before, d);
    for (size_t at = 0; at < count; at += d) {
        bool is_query = at / d % all_heads < (size_t)h.heads;
        if (is_query) exact_norm(want_y + at, want_dx + at, want_dw, x + at, dy + at, w, d, n.eps);
        for (size_t i = at; !is_query && i < at + d; i++) {
            want_y[i].value = old[i];
            want_dx[i].value = old[i];
        }
    }
    real *y = upload_reals(old, count), *dx = upload_reals(old, count);
    real *device_x = upload_reals(x, count);
    float *dw = upload_floats(before, d), *device_w = upload_floats(w, d);
    norm_forward(y, device_x, NULL, device_w, n);
    norm_backward(dx, false, dw, blank_floats((NORM_PARTIALS * d + rows) * h.heads),
                  upload_reals(dy, count), device_x, device_w, n);
    check_reals("y", y, want_y, count);
    check_reals("dx", dx, want_dx, count);
    check_floats("dweight", dw, want_dw, d);
    case_end();
}

static void test_families(void) {
    const int rows[] = {1, 17, 70, test_small ? 300 : 17001};
    for (int i = 0; i < COUNT(rows); i++) {
        bias_case(rows[i], width(i % 2 ? 21 : 2100));
        head_norm_case(rows[i], (Heads){3 - i / 3 * 2, 1, head_size(6 + 14 * i, 32 << i % 3)});
    }
}

// ---- Matrix products ----

static void matmul_case(int rows, int in, int out) {
    case_begin("matmul: %d rows, %d in, %d out", rows, in, out);
    size_t x_count = (size_t)rows * in, y_count = (size_t)rows * out, w_count = (size_t)out * in;
    double *x = random_reals(x_count, 1), *w = random_reals(w_count, 1);
    double *dy = random_reals(y_count, 1), *dw_before = random_floats(w_count, 1);
    Sum *want_y = sums_from(NULL, y_count), *want_dx = sums_from(NULL, x_count);
    Sum *want_dw = sums_from(dw_before, w_count);
    for (size_t r = 0; r < (size_t)rows; r++)
        for (size_t o = 0; o < (size_t)out; o++)
            for (int i = 0; i < in; i++) {
                sum_add(&want_y[r * out + o], x[r * in + i] * w[o * in + i]);
                sum_add(&want_dx[r * in + i], dy[r * out + o] * w[o * in + i]);
                sum_add(&want_dw[o * in + i], dy[r * out + o] * x[r * in + i]);
            }

    real *device_x = upload_operands(x, x_count), *device_w = upload_operands(w, w_count);
    real *y = blank_reals(y_count), *dx = blank_reals(x_count);
    float *dw = upload_floats(dw_before, w_count);
    matmul_forward(y, device_x, device_w, rows, in, out);
    matmul_backward(dx, dw, upload_operands(dy, y_count), device_x, device_w, rows, in, out);
    check_reals("y", y, want_y, y_count);
    check_reals("dx", dx, want_dx, x_count);
    if (!IS_BF16) check_floats("y", (float *)y, want_y, y_count); // results are never rounded there
    if (!IS_BF16) check_floats("dx", (float *)dx, want_dx, x_count);
    check_floats("dw", dw, want_dw, w_count);
    case_end();
}

// Each matrix is the left part of a wider array, and the rest of c's must stay as it is.
static void strided_case(int m, int n, int k, int stride) {
    case_begin("matmul: %d x %d x %d, in rows of %d", m, n, k, stride);
    size_t count = (size_t)m * stride;
    double *a = random_reals(count, 1), *b = random_reals((size_t)n * stride, 1);
    double *before = random_floats(count, 1);
    Sum *want = sums_from(before, count);
    for (int i = 0; i < m; i++)
        for (int j = 0; j < n; j++)
            for (int t = 0; t < k; t++)
                sum_add(&want[i * stride + j], a[i * stride + t] * b[j * stride + t]);
    Matrix c = float_matrix(upload_floats(before, count), m, stride);
    Matrix left = matrix(upload_reals(a, count), m, stride);
    Matrix right = matrix(upload_reals(b, (size_t)n * stride), n, stride);
    c.cols = n;
    left.cols = k;
    right.cols = k;
    device_gemm(c, 1, left, transposed(right));
    check_floats("c", c.at, want, count);
    case_end();
}

// c = beta c + (s a) (t b), where each matrix is some middle columns of a wider array. Scales that
// are powers of two give the same result whether or not an operand is rounded after them.
static void scaled_case(int m, int n, int k, float beta, bool turned) {
    case_begin("matmul: %d x %d x %d, scaled columns, beta %g, turned %d", m, n, k, beta, turned);
    const int first = 8, stride = MAX(m, MAX(n, k)) + 2 * first;
    const float s = -4, t = 0.125f;
    size_t count = (size_t)m * stride, square = (size_t)stride * stride;
    double *a = random_reals(square, 1), *b = random_reals(square, 1);
    double *before = random_reals(count, 1);
    Sum *want = sums_from(before, count);
    for (int i = 0; i < m; i++)
        for (int j = 0; j < n; j++) {
            Sum *cell = &want[i * stride + first + j];
            if (beta == 0) *cell = (Sum){0};
            for (int x = 0; x < k; x++) {
                double left = a[first + (turned ? x * stride + i : i * stride + x)];
                double right = b[first + (turned ? j * stride + x : x * stride + j)];
                sum_add(cell, s * t * left * right);
            }
        }
    Matrix left = matrix(upload_reals(a, square), turned ? k : m, stride);
    Matrix right = matrix(upload_reals(b, square), turned ? n : k, stride);
    left = times(s / 2, columns(times(2, left), first, turned ? m : k));
    right = times(t, columns(right, first, turned ? k : n));
    real *c = upload_reals(before, count);
    device_gemm(columns(matrix(c, m, stride), first, n), beta, turned ? transposed(left) : left,
                turned ? transposed(right) : right);
    check_reals("c", c, want, count);
    case_end();
}

static void test_matmul(void) {
    for (int variant = 0; variant < 4; variant++) {
        scaled_case(24, 8, 40, variant % 2, variant / 2);
        scaled_case(16, 72, 8, variant % 2, variant / 2);
        if (!test_small) scaled_case(width(67), width(13), width(531), variant % 2, variant / 2);
    }
    strided_case(21, 40, 16, 56);
    matmul_case(1, width(1), width(1));
    matmul_case(7, width(13), width(29));
    matmul_case(64, 64, 64);
    matmul_case(130, width(67), width(35));
    matmul_case(40, 48, 16); // whole panels, and sums too short for bf16, after longer ones
    if (test_small) return;
    matmul_case(2051, width(33), width(70));
    matmul_case(35, width(2051), width(70));
    matmul_case(35, width(70), width(2051));
    matmul_case(257, width(515), width(513));
}

// ---- Adapters ----

// How far `with` lies from `without` in the direction of `effect`, as a share of that effect.
static double share_of(const double *effect, const real *with, const real *without, size_t count) {
    double *moved = download_reals(with, count), *still = download_reals(without, count);
    double along = 0, whole = 0;
    for (size_t i = 0; i < count; i++) {
        along += (moved[i] - still[i]) * effect[i];
        whole += effect[i] * effect[i];
    }
    return along / whole;
}

// B A is 0.0001 of W, far below a bf16's last place, so it can only tip a rounding now and then.
// That gives the right output on average, unless the large product was rounded before.
static void test_small_adapter(void) {
    enum { ROWS = 2048, WIDTH = 64, RANK = 8, CELLS = ROWS * WIDTH };
    case_begin("adapter: 0.0001 of its matrix");
    double *x = random_reals(CELLS, 1), *dy = random_reals(CELLS, 1);
    double *a = random_reals(RANK * WIDTH, 1), *b = random_reals(WIDTH * RANK, 1e-4 / sqrt(RANK));
    double *y_effect = case_alloc(CELLS, sizeof *x), *dx_effect = case_alloc(CELLS, sizeof *x);
    for (int out = 0; out < WIDTH; out++)
        for (int in = 0; in < WIDTH; in++) {
            double change = 0;
            for (int i = 0; i < RANK; i++) change += b[out * RANK + i] * a[i * WIDTH + in];
            for (int row = 0; row < ROWS; row++) {
                y_effect[row * WIDTH + out] += change * x[row * WIDTH + in];
                dx_effect[row * WIDTH + in] += change * dy[row * WIDTH + out];
            }
        }

    // layer_output adds its product to a residual stream of zeros. head_backward leaves its own in
    // dnorm, so the same matrix serves as the head.
    WeightView w[LAYER_WEIGHTS] = {0}, head[HEAD_WEIGHTS] = {0};
    w[DOWN] = (WeightView){.matrix = upload_reals(random_reals(WIDTH * WIDTH, 1), WIDTH * WIDTH),
                           .out = WIDTH,
                           .in = WIDTH,
                           .scale = 1};
    head[FINAL_NORM] = (WeightView){.vector = upload_floats(x, WIDTH), .out = 1, .in = WIDTH};
    double *zeros = case_alloc(CELLS, sizeof *zeros);
    Rows r = {.count = ROWS, .norm_eps = 1e-5f, .hidden = upload_reals(x, CELLS)};
    r.x = r.hidden;
    r.x_norm = r.hidden;
    r.mid = upload_reals(zeros, CELLS);
    r.dx = upload_reals(zeros, CELLS);
    r.low = blank_reals(ROWS * RANK);
    r.dlow = blank_reals(ROWS * RANK);
    r.partials = blank_floats(CELLS);
    real *y[2], *dx[2];
    for (int adapted = 0; adapted < 2; adapted++) {
        if (adapted)
            w[DOWN].adapter = (Adapter){.parts = 1,
                                        .rank = RANK,
                                        .starts = {0, WIDTH},
                                        .scale = 1,
                                        .a = upload_reals(a, RANK * WIDTH),
                                        .b = upload_reals(b, WIDTH * RANK),
                                        .da = upload_floats(zeros, RANK * WIDTH),
                                        .db = upload_floats(zeros, WIDTH * RANK)};
        head[HEAD] = w[DOWN];
        y[adapted] = blank_reals(CELLS);
        dx[adapted] = blank_reals(CELLS);
        r.dnorm = dx[adapted];
        layer_output(y[adapted], &r, w);
        head_backward(upload_reals(dy, CELLS), &r, head);
    }
    double of_y = share_of(y_effect, y[1], y[0], CELLS);
    double of_dx = share_of(dx_effect, dx[1], dx[0], CELLS);
    check_near("the share that reaches y", of_y, 1, 0.1);
    check_near("the share that reaches dx", of_dx, 1, 0.1);
    case_end();
}

// ---- RoPE ----

static void rope_case(int rows, Heads h) {
    case_begin("rope: %d rows, heads %d/%d of %d", rows, h.heads, h.kv_heads, h.head_dim);
    int d = h.head_dim, half = d / 2, all_heads = h.heads + 2 * h.kv_heads;
    size_t q_count = (size_t)rows * h.heads * d, count = (size_t)rows * all_heads * d;
    // Here q and kv lie end to end, and so do their gradients. Any numbers serve as a rotation.
    double *qkv = random_reals(count, 1), *dsplit = random_reals(count, 1);
    double *rotation = random_floats((size_t)rows * d, 1);
    Sum *want_split = sums_from(NULL, count), *want_dqkv = sums_from(NULL, count);
    for (size_t row = 0; row < (size_t)rows; row++)
        for (int head = 0; head < all_heads; head++) {
            bool is_query = head < h.heads, is_value = head >= h.heads + h.kv_heads;
            size_t from = (row * all_heads + head) * d, to = (row * h.heads + head) * d;
            if (!is_query)
                to = q_count + (row * h.kv_heads + (head - h.heads) % h.kv_heads) * 2 * d;
            if (is_value) to += d;
            for (int i = 0; i < half; i++) {
                double c = is_value ? 1 : rotation[row * d + i];
                double s = is_value ? 0 : rotation[row * d + half + i];
                const double turn[2][2] = {{c, -s}, {s, c}};
                for (int cell = 0; cell < 4; cell++) {
                    size_t out = to + i + cell / 2 * half, in = from + i + cell % 2 * half;
                    sum_add(&want_split[out], turn[cell / 2][cell % 2] * qkv[in]);
                    sum_add(&want_dqkv[in], turn[cell / 2][cell % 2] * dsplit[out]);
                }
            }
        }

    size_t kv_count = count - q_count;
    real *q = blank_reals(q_count), *kv = blank_reals(kv_count), *dqkv = blank_reals(count);
    float *device_rotation = upload_floats(rotation, (size_t)rows * d);
    real *joined = upload_reals(qkv, count);
    rope(q, kv, joined, joined, device_rotation, rows, h, true);
    rope(upload_reals(dsplit, q_count), upload_reals(dsplit + q_count, kv_count), dqkv, dqkv,
         device_rotation, rows, h, false);
    check_reals("q", q, want_split, q_count);
    check_reals("kv", kv, want_split + q_count, kv_count);
    check_reals("dqkv", dqkv, want_dqkv, count);
    case_end();
}

static void test_rope(void) {
    rope_case(1, (Heads){1, 1, head_size(2, 32)});
    rope_case(19, (Heads){6, 2, head_size(10, 64)});
    rope_case(5, (Heads){7, 7, 128});
    rope_case(40, (Heads){9, 3, 32});
    if (!test_small) rope_case(1031, (Heads){4, 1, head_size(70, 64)});
}

// ---- SwiGLU ----

static void swiglu_case(int rows, int ffn, double deviation) {
    case_begin("swiglu: %d rows, ffn %d, inputs near %g", rows, ffn, deviation);
    size_t count = (size_t)rows * ffn;
    double *gate_up = random_reals(2 * count, deviation), *dhidden = random_reals(count, 1);
    Sum *want_hidden = sums_from(NULL, count), *want_d = sums_from(NULL, 2 * count);
    for (size_t i = 0; i < count; i++) {
        size_t g = i / ffn * 2 * ffn + i % ffn, u = g + ffn;
        double gate = gate_up[g], up = gate_up[u], sigmoid = 1 / (1 + exp(-gate));
        sum_add(&want_hidden[i], gate * sigmoid * up);
        sum_add(&want_d[u], dhidden[i] * gate * sigmoid);
        sum_add(&want_d[g], dhidden[i] * up * sigmoid);
        sum_add(&want_d[g], dhidden[i] * up * gate * sigmoid * (1 - sigmoid));
        // A sigmoid near the bottom of float's range is negligible, whatever multiplies it.
        double squares = pow(NEGLIGIBLE / FLOAT_ERROR * gate * up, 2);
        want_hidden[i].squares += squares;
        want_d[g].squares += squares * dhidden[i] * dhidden[i];
    }

    real *device_gate_up = upload_reals(gate_up, 2 * count);
    real *hidden = blank_reals(count), *dgate_up = blank_reals(2 * count);
    swiglu_forward(hidden, device_gate_up, rows, ffn);
    swiglu_backward(dgate_up, upload_reals(dhidden, count), device_gate_up, rows, ffn);
    check_reals("hidden", hidden, want_hidden, count);
    check_reals("dgate_up", dgate_up, want_d, 2 * count);
    case_end();
}

static void test_swiglu(void) {
    swiglu_case(1, width(1), 1);
    swiglu_case(23, width(43), 3);
    swiglu_case(9, width(300), 200); // exp(-gate) overflows a float
    if (!test_small) swiglu_case(259, width(1029), 2);
}

// ---- Cross-entropy ----

// Checks rows that were `logits`, on the host, before cross_entropy replaced them.
static void check_cross_entropy(const float *losses, const real *dlogits, const double *logits,
                                const int *targets, int rows, int vocab, int padded, float scale) {
    Sum *want_losses = sums_from(NULL, rows), *want_d = sums_from(NULL, (size_t)rows * padded);
    double largest = 0;
    for (int row = 0; row < rows; row++) {
        if (targets[row] == NO_TARGET) continue;
        const double *x = logits + (size_t)row * padded;
        Sum *d = want_d + (size_t)row * padded;
        double top = -INFINITY, total = 0;
        for (int i = 0; i < vocab; i++) top = fmax(top, x[i]);
        for (int i = 0; i < vocab; i++) total += exp(x[i] - top);
        for (int i = 0; i < vocab; i++) sum_add(&d[i], scale * exp(x[i] - top) / total);
        sum_add(&d[targets[row]], -scale);
        want_losses[row] = (Sum){scale * (top + log(total) - x[targets[row]]), scale * scale};
        largest = fmax(largest, fabs(top));
    }
    // A few roundings of an exponent as large as the logits become the power's relative error.
    double error = FLOAT_ERROR + 4 * FLOAT_ROUNDING * largest;
    check_sums("losses", download_floats(losses, rows), want_losses, rows, (Tolerance){0, error});
    check_sums("dlogits", download_reals(dlogits, (size_t)rows * padded), want_d,
               (size_t)rows * padded, (Tolerance){REAL_ROUNDING, error});
}

static void cross_entropy_case(int rows, int vocab, int padded, double mean, double deviation) {
    case_begin("cross_entropy: %d rows, vocabulary %d in %d, logits %g +- %g", rows, vocab, padded,
               mean, deviation);
    size_t count = (size_t)rows * padded;
    double *logits = random_reals(count, deviation);
    for (size_t i = 0; i < count; i++) // padding would win the softmax if it took part
        logits[i] = round_to_real((int)(i % padded) < vocab ? mean + logits[i] : 5000);
    int *targets = case_alloc(rows, sizeof *targets);
    if (rows > 1) targets[1] = vocab - 1;
    for (int row = 2; row < rows; row++)
        targets[row] = row % 5 == 2 ? NO_TARGET : random_int(0, vocab - 1);

    real *device_logits = upload_reals(logits, count);
    float *losses = blank_floats(rows), scale = 0.37f;
    cross_entropy(losses, device_logits, device_copy(targets, rows * sizeof *targets), rows, vocab,
                  padded, scale);
    check_cross_entropy(losses, device_logits, logits, targets, rows, vocab, padded, scale);
    case_end();
}

static void test_cross_entropy(void) {
    cross_entropy_case(3, 1, width(1), 0, 1);
    cross_entropy_case(9, 13, width(13), 0, 2);
    cross_entropy_case(6, 256, 256, 1000, 8);
    cross_entropy_case(6, 250, 320, -1000, 8);
    cross_entropy_case(6, 99, 128, 0, 300);
    cross_entropy_case(4, 9001, width(9001), 0, 3);
    if (test_small) return;
    cross_entropy_case(1031, 257, width(257), 0, 3);
    cross_entropy_case(7, 128256, 128256, 0, 3);
}

// Logits from a product, and their gradient back through it, with the last rows past 2^31 elements.
// The other rows are zero and have no target.
static void test_huge(void) {
    enum { ROWS = 16752, LAST = 4, FIRST = ROWS - LAST, VOCAB = 128256, DIM = 8 };
    case_begin("matmul and cross_entropy: %d rows, vocabulary %d", ROWS, VOCAB);
    double *x = random_reals((size_t)ROWS * DIM, 1), *w = random_reals((size_t)VOCAB * DIM, 1);
    memset(x, 0, sizeof *x * FIRST * DIM);
    int *targets = case_alloc(ROWS, sizeof *targets);
    for (int row = 0; row < ROWS; row++) targets[row] = row < FIRST ? NO_TARGET : VOCAB - row;
    real *device_x = upload_reals(x, (size_t)ROWS * DIM), *dx = blank_reals((size_t)ROWS * DIM);
    real *device_w = upload_reals(w, (size_t)VOCAB * DIM);
    real *all = device_alloc(sizeof(real) * ROWS * VOCAB), *last = all + (size_t)FIRST * VOCAB;
    float *losses = blank_floats(ROWS), *dw = upload_floats(w, (size_t)VOCAB * DIM);

    matmul_forward(all, device_x, device_w, ROWS, DIM, VOCAB);
    double *logits = download_reals(last, (size_t)LAST * VOCAB);
    cross_entropy(losses, all, device_copy(targets, sizeof *targets * ROWS), ROWS, VOCAB, VOCAB, 1);
    check_cross_entropy(losses + FIRST, last, logits, targets + FIRST, LAST, VOCAB, VOCAB, 1);
    double *dlogits = download_reals(last, (size_t)LAST * VOCAB);
    matmul_backward(dx, dw, all, device_x, device_w, ROWS, DIM, VOCAB);

    Sum *want_logits = sums_from(NULL, (size_t)LAST * VOCAB);
    Sum *want_dx = sums_from(NULL, (size_t)ROWS * DIM),
        *want_dw = sums_from(w, (size_t)VOCAB * DIM);
    for (int cell = 0; cell < LAST * VOCAB; cell++)
        for (int i = 0; i < DIM; i++) {
            int in_x = (FIRST + cell / VOCAB) * DIM + i, in_w = cell % VOCAB * DIM + i;
            sum_add(&want_logits[cell], x[in_x] * w[in_w]);
            sum_add(&want_dx[in_x], dlogits[cell] * w[in_w]);
            sum_add(&want_dw[in_w], dlogits[cell] * x[in_x]);
        }
    check_sums("logits", logits, want_logits, (size_t)LAST * VOCAB, STORED_AS_REAL);
    check_floats("dw", dw, want_dw, (size_t)VOCAB * DIM);
    check_sums("dx", download_reals(dx, (size_t)ROWS * DIM), want_dx, (size_t)ROWS * DIM,
               (Tolerance){REAL_ROUNDING, 3 * FLOAT_ERROR}); // of eight times 16,000 terms
    device_free(all);
    case_end();
}

// ---- Around the attention kernels ----

static void glue_case(int rows, Heads h) {
    case_begin("flash_delta and flash_fold: %d rows, heads %d/%d of %d", rows, h.heads, h.kv_heads,
               h.head_dim);
    size_t d = h.head_dim, dots = (size_t)rows * h.heads, sum_count = 2 * d * rows * h.kv_heads;
    double *out = random_reals(dots * d, 1), *dout = random_reals(dots * d, 1);
    double *dkv = random_floats(dots * 2 * d, 1), *want_sum = random_floats(sum_count, 1);
    float *delta = blank_floats(dots), *sum = upload_floats(want_sum, sum_count);
    flash_delta(delta, upload_reals(dout, dots * d), upload_reals(out, dots * d), dots, d);
    flash_fold(sum, upload_floats(dkv, dots * 2 * d), (Span){0, rows}, h);

    Sum *want_delta = sums_from(NULL, dots), *want_fold = sums_from(want_sum, sum_count);
    size_t group = h.heads / h.kv_heads;
    for (size_t i = 0; i < dots * d; i++) sum_add(&want_delta[i / d], dout[i] * out[i]);
    for (size_t i = 0; i < dots * 2 * d; i++)
        sum_add(&want_fold[i / (2 * d) / group * 2 * d + i % (2 * d)], dkv[i]);
    check_floats("delta", delta, want_delta, dots);
    check_floats("sum", sum, want_fold, sum_count);
    case_end();
}

static void transpose_case(int rows, int cols, int words) {
    case_begin("transpose_cells: %d by %d cells of %d bytes", rows, cols, 4 * words);
    int count = rows * cols * words, *tags = case_alloc(count, sizeof *tags);
    size_t bytes = count * sizeof *tags;
    for (int i = 0; i < count; i++) tags[i] = i;
    void *to = device_poison(bytes);
    transpose_cells(to, device_copy(tags, bytes), rows, cols, words * sizeof *tags);
    const int *got = host_copy(to, bytes);
    for (int i = 0; i < count; i++) {
        int row = i / words % rows, col = i / words / rows;
        check_that(got[i] == (row * cols + col) * words + i % words, "word %d is %d", i, got[i]);
    }
    case_end();
}

static void test_glue(void) {
    glue_case(1, (Heads){1, 1, head_size(2, 32)});
    glue_case(13, (Heads){6, 2, head_size(14, 64)});
    glue_case(5, (Heads){3, 3, 128});
    glue_case(test_small ? 37 : 1031, (Heads){8, 1, 32});
    transpose_case(1, 1, 1);
    transpose_case(7, 3, 1);
    transpose_case(3, 50, 5);
    transpose_case(33, 4, 16);
    transpose_case(2, 3, 1026);
    if (!test_small) transpose_case(70001, 2, 4);
}

// ---- Flat arrays ----

static const size_t COUNTS[] = {1, 7, 1000, 8 * 1024 + 5, 600011};
static int count_cases(void) { return test_small ? COUNT(COUNTS) - 1 : COUNT(COUNTS); }

static void test_fill(void) {
    for (int c = 0; c < count_cases(); c++) {
        size_t count = width(COUNTS[c]), edge = 8; // the elements on either side must not change
        case_begin("device_fill, device_zero and device_narrow: %zu elements", count);
        double *x = random_floats(count + 2 * edge, 1);
        x[edge] = 1 + 0x1p-8; // ties round to even
        if (count > 2) {
            x[edge + 1] = 1 + 0x3p-8;
            x[edge + 2] = -INFINITY;
        }
        float *floats = upload_floats(x, count + 2 * edge);
        real *narrow = blank_reals(count);
        device_narrow(narrow, floats + edge, count);
        for (size_t i = edge; i < edge + count; i++) x[i] = round_to_real(x[i]);
        check_equal("narrowed", download_reals(narrow, count), x + edge, count);

        device_fill(floats + edge, -INFINITY, count);
        device_zero(floats + edge, count / 2 * sizeof *floats);
        for (size_t i = 0; i < count; i++) x[edge + i] = i < count / 2 ? 0 : -INFINITY;
        check_equal("filled", download_floats(floats, count + 2 * edge), x, count + 2 * edge);
        case_end();
    }
}

// The squares of 1e25 and 1e-25 are not floats.
static void reduce_case(size_t count, double deviation) {
    case_begin("block_squares: %zu elements near %g", count, deviation);
    double *x = random_floats(count, deviation);
    Sum sum = {0};
    for (size_t i = 0; i < count; i++) {
        x[i] = fabs(x[i]);
        sum_add(&sum, x[i]);
    }
    float *device_x = upload_floats(x, count);
    int block = 2052, blocks = ceil_div(count, block);
    double *squares = device_poison(blocks * sizeof *squares);
    for (int round = 0; round < 2; round++) { // the second has a NaN
        block_squares(squares, device_x, count, block);
        const double *each = host_copy(squares, blocks * sizeof *squares);
        double total = 0;
        for (int i = 0; i < blocks; i++) total += each[i];
        if (round == 0) check_near("the squares", total, sum.squares, 1e-12 * sum.squares);
        if (round == 1) check_that(isnan(total), "a NaN is lost in the squares");
        device_upload(device_x + count - 1, &(float){NAN}, sizeof(float));
    }
    case_end();
}

static void test_reduce(void) {
    for (int c = 0; c < count_cases(); c++) reduce_case(COUNTS[c], 1);
    reduce_case(100, 1e25);
    reduce_case(100, 1e-25);
}

// The last term is `last`, which may be out of range.
static void fixed_case(size_t count, float last) {
    const float limit = 4096;
    case_begin("fixed_add and fixed_to_float: %zu terms, the last %.9g", count, last);
    double *terms = random_floats(count, 1);
    int64_t *before = case_alloc(count, sizeof *before);
    for (size_t i = 0; i < count; i++) {
        terms[i] = ldexp(terms[i], random_int(-50, 8));
        before[i] = (int64_t)random_int(-1000000, 1000000) * (1 + (INT64_C(1) << i % 40));
    }
    terms[count - 1] = last;
    int64_t *device_sums = device_copy(before, count * sizeof *before);
    int64_t *out_of_range = device_copy(&(int64_t){0}, sizeof *out_of_range);
    float *device_terms = upload_floats(terms, count), *floats = blank_floats(count);
    fixed_add(device_sums, out_of_range, device_terms, count, limit);
    fixed_to_float(floats, device_sums, count);

    const int64_t *sums = host_copy(device_sums, count * sizeof *sums);
    const int64_t *flag = host_copy(out_of_range, sizeof *flag);
    const double *left = download_floats(device_terms, count),
                 *got = download_floats(floats, count);
    for (size_t i = 0; i < count; i++) {
        check_near("what was added", sums[i] - before[i],
                   fabs(terms[i]) < limit ? ldexp(terms[i], 44) : 0, 0.5);
        check_that(left[i] == 0, "terms[%zu] is left as %g", i, left[i]);
        double want = ldexp(sums[i], -44);
        check_near("the sum as a float", got[i], want, FLOAT_ROUNDING * fabs(want));
    }
    check_near("out_of_range", *flag, !(fabsf(last) < limit), 0);
    case_end();
}

static void test_fixed(void) {
    for (int c = 0; c < count_cases(); c++) fixed_case(COUNTS[c], -4095.9998f);
    const float too_large[] = {4096, -4096, 1e30f, -INFINITY, NAN};
    for (int i = 0; i < COUNT(too_large); i++) fixed_case(300, too_large[i]);
}

static void adamw_case(size_t count, bool one_array) {
    case_begin("adamw: %zu parameters%s", count, one_array ? ", in place" : "");
    const AdamStep s = {0.7f, 0.1f, 0.05f, 1e-8f, 0.98f, 0.3f, 1.9f};
    double *w = random_floats(count, 1), *g = random_floats(count, 1);
    double *m = random_floats(count, 1), *v = random_floats(count, 1);
    Sum *want_w = sums_from(NULL, count), *want_m = sums_from(NULL, count);
    Sum *want_v = sums_from(NULL, count);
    for (size_t i = 0; i < count; i++) {
        double size = i % 7 == 6 ? 0 : ldexp(1, -(int)(i % 32)); // down to where eps matters
        g[i] *= size;
        m[i] *= size;
        v[i] = fabs(v[i]) * size * size;
        double clipped = g[i] * s.grad_scale;
        sum_add(&want_m[i], (1.0 - s.rate1) * m[i]);
        sum_add(&want_m[i], s.rate1 * clipped);
        sum_add(&want_v[i], (1.0 - s.rate2) * v[i] + s.rate2 * clipped * clipped);
        double rate = s.step_size / (sqrt(want_v[i].value) * s.correction + s.eps);
        want_w[i] = (Sum){-rate * want_m[i].value, rate * rate * want_m[i].squares};
        sum_add(&want_w[i], s.keep * w[i]);
    }

    float *master = upload_floats(w, count), *mean = upload_floats(m, count);
    float *variance = upload_floats(v, count);
    real *working = one_array ? (void *)master : blank_reals(count);
    adamw(master, working, mean, variance, upload_floats(g, count), count, s);
    const Tolerance a_few_roundings = {0, 8 * FLOAT_ROUNDING};
    w = download_floats(master, count);
    check_sums("master", w, want_w, count, a_few_roundings);
    check_sums("mean", download_floats(mean, count), want_m, count, a_few_roundings);
    check_sums("variance", download_floats(variance, count), want_v, count, a_few_roundings);
    for (size_t i = 0; i < count; i++) w[i] = round_to_real(w[i]);
    check_equal("working", download_reals(working, count), w, count);
    case_end();
}

static void test_adamw(void) {
    for (int c = 0; c < count_cases(); c++) adamw_case(width(COUNTS[c]), !IS_BF16 && c % 2 == 0);
}

int main(int argc, char **argv) {
    const TestGroup groups[] = {
        {"embed", test_embed, false},
        {"norm", test_norm, false},
        {"matmul", test_matmul, false},
        {"rope", test_rope, false},
        {"swiglu", test_swiglu, false},
        {"cross_entropy", test_cross_entropy, false},
        {"families", test_families, false},
        {"glue", test_glue, false},
        {"fill", test_fill, false},
        {"reduce", test_reduce, false},
        {"fixed", test_fixed, false},
        {"adamw", test_adamw, false},
        {"adapter", test_small_adapter, false},
        {"huge", test_huge, true},
    };
    test_main(argc, argv, groups, COUNT(groups));
}
