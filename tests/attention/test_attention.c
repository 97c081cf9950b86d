// The block kernel, the all-to-all and the whole split attention, against fp64.
#include <math.h>
#include <string.h>

#include "attention/attention.h"
#include "tests/support/reference.h"
#include "tests/support/splits.h"

// The float sum behind a score is off by up to 32 roundings of it, and that becomes the relative
// error of its softmax weight.
static double float_error(const AttentionSolution *s) {
    return FLOAT_ERROR + 32 * FLOAT_ROUNDING * s->largest_score;
}

// Tensor cores take the weights and their gradients as reals. Each is off by 0.4 roundings at
// random, and so is the output that backward reads, which leaves 4 at over six deviations.
static Tolerance tolerance(const AttentionSolution *s, double of_value) {
    return (Tolerance){of_value, 4 * REAL_ROUNDING + float_error(s)};
}

// Adds +-1000 to every score, through the first element of each head. Keys keep their sign for
// runs of rows, so some queries see only -1000, and others leap from there to +1000.
static void make_scores_extreme(double *q, double *kv, int queries, int keys, Heads h) {
    int d = h.head_dim;
    for (int i = 0; i < queries * h.heads; i++)
        q[i * d] = round_to_real((random_int(0, 1) ? 1000 : -1000) * sqrt(d) / 32);
    for (int i = 0; i < keys * h.kv_heads; i++) kv[i * 2 * d] = i / h.kv_heads / 24 % 3 ? 32 : -32;
}

// ---- The block kernel ----

// Patterns: causal, strictly causal, full, empty, window, documents, a gap of whole tiles, or
// random with empty stretches.
static Span *make_spans(char pattern, int rows) {
    Span *spans = case_alloc(rows, sizeof *spans), at = {0, 0};
    for (int row = 0; row < rows; row++) {
        switch (pattern) {
        case 'c': at.hi = row + 1; break;
        case 's': at.hi = row; break;
        case 'f': at.hi = rows; break;
        case 'e': at = (Span){rows / 2, rows / 2}; break;
        case 'w': at = (Span){MAX(0, row - 20), MIN(rows, row + 3)}; break;
        case 'g': at = row < 30 ? (Span){0, 30} : (Span){rows - 20, rows}; break;
        case 'd': at = (Span){random_int(0, rows / 4 + 1) ? at.lo : row, row + 1}; break;
        default:
            at.hi += random_int(0, 39) ? random_int(0, 1) : random_int(0, 50);
            at.hi = MIN(at.hi, rows);
            if (row / 19 % 5 == 4) at.lo = at.hi;
            if (!random_int(0, 9)) at.lo = random_int(at.lo, (3 * at.lo + at.hi) / 4);
        }
        spans[row] = at;
    }
    return spans;
}

static void check_forward(const float *out, const float *lse, const AttentionSolution *want,
                          size_t count, int head_dim) {
    const double *got_lse = download_floats(lse, count);
    for (size_t i = 0; i < count; i++)
        check_near("lse", got_lse[i], want->lse[i], float_error(want) / log(2));
    check_sums("out", download_floats(out, count * head_dim), want->out, count * head_dim,
               tolerance(want, 0));
}

// Puts `lead` rows of zeros before x[rows][count / rows].
static double *after_zeros(const double *x, size_t count, int rows, int lead) {
    double *all = case_alloc(count / rows * (lead + rows), sizeof *all);
    memcpy(all + count / rows * lead, x, count * sizeof *x);
    return all;
}

static int piece; // if not 0, the backward pass takes that many keys at a time

// One shard of queries meets a shard of keys for each letter of `patterns`, by the end of which
// every query must have seen a key. Before those rows come `lead` that see nothing and are not
// seen.
static void late_case(int lead, int rows, Heads h, const char *patterns, bool extreme) {
    h.head_dim = head_size(h.head_dim, h.head_dim);
    case_begin("flash: rows %d to %d, heads %d/%d of %d, spans %s%s", lead, lead + rows, h.heads,
               h.kv_heads, h.head_dim, patterns, extreme ? ", scores of +-1000" : "");
#define UPLOAD(kind, x, count)                                                                     \
    upload_##kind(after_zeros(x, count, rows, lead), (count) / rows * (lead + rows))
    int blocks = strlen(patterns), keys = blocks * rows;
    size_t lse_count = (size_t)rows * h.heads, q_count = lse_count * h.head_dim;
    size_t kv_count = (size_t)rows * h.kv_heads * 2 * h.head_dim;
    double *q = random_reals(q_count, 1.5), *kv = random_reals(blocks * kv_count, 1);
    double *dout = random_reals(q_count, 1), *dq_before = random_floats(q_count, 0.01);
    if (extreme) make_scores_extreme(q, kv, rows, keys, h);
    bool *visible = case_alloc((size_t)rows * keys, sizeof *visible);

    size_t lse_lead = (size_t)lead * h.heads, q_lead = lse_lead * h.head_dim;
    float *out = UPLOAD(floats, q, q_count), *lse = UPLOAD(floats, q, lse_count);
    device_zero(out + q_lead, q_count * sizeof *out);
    device_fill(lse, -INFINITY, lse_lead + lse_count);
    Block *block = case_alloc(blocks, sizeof *block);
    AttentionSolution want;
    int b = 0;
    do {
        Span *spans = make_spans(patterns[b], rows);
        for (size_t row = 0; row < (size_t)rows; row++)
            for (int key = spans[row].lo; key < spans[row].hi; key++)
                visible[row * keys + b * rows + key] = true;
        Span *moved = case_alloc(lead + rows, sizeof *moved);
        for (int row = 0; row < rows; row++)
            moved[lead + row] = (Span){lead + spans[row].lo, lead + spans[row].hi};
        block[b] = (Block){lead + rows,
                           h,
                           UPLOAD(operands, q, q_count),
                           UPLOAD(operands, kv + b * kv_count, kv_count),
                           device_copy(moved, (lead + rows) * sizeof *moved),
                           moved};
        flash_forward(out, lse, block[b]);
        want = reference_attention(
            (AttentionProblem){rows, keys, h, q, kv, b + 1 == blocks ? dout : NULL, visible});
        check_forward(out + q_lead, lse + lse_lead, &want, lse_count, h.head_dim);
    } while (++b < blocks);

    // Backward starts from the exact lse, so that it passes or fails by itself.
    float *dq = UPLOAD(floats, dq_before, q_count), *delta = UPLOAD(floats, want.delta, lse_count);
    lse = UPLOAD(floats, want.lse, lse_count);
    for (b = 0; b < blocks; b++) {
        float *dkv = device_poison(2 * (q_lead + q_count) * sizeof *dkv);
        int *counters = device_poison(flash_counters(h) * sizeof *counters);
        BackwardArgs args = {{0}, dq, dkv, UPLOAD(operands, dout, q_count), lse, delta, counters};
        for (int end = lead + rows; args.keys.hi < end;) {
            args.keys = (Span){args.keys.hi, MIN(args.keys.hi + (piece ?: end), end)};
            args.head_dkv = dkv + (size_t)args.keys.lo * h.heads * 2 * h.head_dim;
            flash_backward(args, block[b]);
        }
        check_equal("dkv of unseen keys", download_floats(dkv, 2 * q_lead),
                    case_alloc(2 * q_lead, sizeof(double)), 2 * q_lead);
        check_sums("dkv", download_floats(dkv + 2 * q_lead, 2 * q_count),
                   want.dkv + b * 2 * q_count, 2 * q_count, tolerance(&want, 0));
    }
    for (size_t i = 0; i < q_count; i++) sum_add(&want.dq[i], dq_before[i]);
    check_sums("dq", download_floats(dq + q_lead, q_count), want.dq, q_count, tolerance(&want, 0));
    case_end();
}

static void flash_case(int rows, Heads h, const char *patterns, bool extreme) {
    late_case(0, rows, h, patterns, extreme);
}

// Long enough that every buffer of a pipeline is used again, and that several blocks add to a dQ.
static void test_pipes(void) {
    flash_case(650, (Heads){1, 1, 64}, "f", false);
    flash_case(530, (Heads){1, 1, 128}, "c", false);
    flash_case(420, (Heads){2, 1, 64}, "gc", false);
    flash_case(390, (Heads){1, 1, 32}, "f", false);
}

// On a GPU, sums start again every 16k rows, and that many rows make heads run in several groups.
static void test_stretches(void) {
    late_case((16 << 10) - 150, 290, (Heads){1, 1, 64}, "rc", false);
    late_case((16 << 10) - 60, 100, (Heads){3, 1, 128}, "f", false);
    // No launch covers the first stretch, and whole tiles of keys lie between the other two.
    late_case((32 << 10) - 30, 420, (Heads){1, 1, 64}, "ge", false);
    // The second piece of keys starts inside a stretch, and so does the third.
    piece = (8 << 10) + 128;
    late_case((16 << 10) - 30, 420, (Heads){1, 1, 64}, "rc", false);
    piece = 128;
    flash_case(400, (Heads){2, 1, 64}, "gwf", false);
    piece = 0;
}

static void test_flash(void) {
    const char *patterns[] = {"cf", "sce", "rd", "ew", "dr", "wrs"};
    const int sizes[] = {32, 64, 128, 2, 6, 14, 16, 18, 48, 70, 80, 130, 256};
    for (int s = 0; s < (IS_BF16 ? 3 : COUNT(sizes)); s++) {
        flash_case(1, (Heads){1, 1, sizes[s]}, "ec", false);
        flash_case(37, (Heads){4, 2, sizes[s]}, "cr", false);
        flash_case(135, (Heads){1, 1, sizes[s]}, "rdf", false);
        flash_case(75, (Heads){2, 1, sizes[s]}, "sc", true);
    }
    // On either side of the edges of the CUDA kernels' tiles and the CPU kernel's panels.
    const int near[] = {2, 15, 16, 17, 31, 32, 33, 63, 64, 65, 127, 128, 129, 193, 255, 256, 257};
    for (int i = 0; i < COUNT(near); i++)
        for (int s = 0; s < (test_small ? 1 : 3); s++)
            flash_case(near[i], (Heads){near[i] < 100 ? 3 : 1, 1, sizes[s]},
                       patterns[(i + s) % COUNT(patterns)], false);
    if (test_small) return;
    // Longer ones.
    const int far[] = {511, 512, 513, 1023, 1024, 1025, 1300, 2049};
    for (int i = 0; i < COUNT(far); i++)
        flash_case(far[i], (Heads){2, 1 + i % 2, head_size(4 + 2 * i % 6, sizes[i % 3])},
                   patterns[i % COUNT(patterns)], i == 2);
    flash_case(1100, (Heads){1, 1, 64}, "c", false);
    flash_case(1030, (Heads){1, 1, 128}, "d", false);
    flash_case(1030, (Heads){1, 1, head_size(8, 32)}, "f", false);
    if (IS_BF16) return;
    // The edges of the CPU kernel's strips, key tiles, runs of queries, and narrow and wide bands.
    const int edges[] = {47, 48, 49, 95, 96, 97, 1055, 1056, 1057, 2113, 4225};
    for (int i = 0; i < COUNT(edges); i++) {
        Heads h = {1, 1, edges[i] < 2000 ? 34 : 2};
        flash_case(edges[i], h, "f", false);
        flash_case(edges[i], h, edges[i] < 2000 ? "rd" : "d", false);
    }
}

// ---- The all-to-all ----

// Each word says which rank, row and column it started in.
static void ulysses_case(int degree, int seq_len, int words) {
    SplitRequest request = plain_request(seq_len);
    request.method = ATTENTION_HYBRID;
    request.ulysses_degree = degree;
    Split split = split_make(&request, degree, world.size, world.rank);
    int rows = split.rows, width = degree * words, count = rows * width;
    case_begin("all-to-all: groups of %d, %d rows, %d bytes for each rank", degree, rows,
               4 * words);
    Memory memory = {.allocate = true};
    void *staging = memory_take(&memory, count * sizeof(int));

    int *tags = case_alloc(count, sizeof *tags);
    for (int i = 0; i < count; i++) tags[i] = world.rank * count + i;
    void *x = device_copy(tags, count * sizeof *tags);
    ulysses_to_heads(&split, x, staging, width * sizeof *tags);
    const int *got = host_copy(x, count * sizeof *tags);
    int me = world.rank % degree;
    for (int i = 0; i < count; i++) {
        int owner = world.rank - me + i / words / rows, row = i / words % rows;
        int want = owner * count + row * width + me * words + i % words;
        check_that(got[i] == want, "to heads: word %d is %d, not %d", i, got[i], want);
    }
    ulysses_to_tokens(&split, x, staging, width * sizeof *tags);
    got = host_copy(x, count * sizeof *tags);
    for (int i = 0; i < count; i++)
        check_that(got[i] == tags[i], "to tokens: word %d is %d, not %d", i, got[i], tags[i]);
    memory_release(&memory);
    case_end();
}

static void test_ulysses(void) {
    for (int degree = 1; degree <= world.size; degree++) {
        if (world.size % degree) continue;
        ulysses_case(degree, 1, 1);
        ulysses_case(degree, 13 * world.size, 3);
        ulysses_case(degree, test_small ? 70 : 3000, 48);
    }
}

// ---- The whole attention ----

// Each is [sequences][seq_len][...], with a sequence for each data-parallel group.
typedef struct {
    const int *tokens;
    double *q, *kv, *dout;
} Inputs;

enum { OUT, DQ, DKV, RESULTS };
static const char *const RESULT_NAMES[] = {"out", "dq", "dkv"};
typedef struct {
    double *of[RESULTS];
} Results;

static int result_width(int result, Heads h) {
    return (result == DKV ? 2 * h.kv_heads : h.heads) * h.head_dim;
}

// Rows of padding get numbers too, which would show if a real row saw them.
static real *upload_rows(const Split *split, const double *whole, int width) {
    double *rows = case_alloc((size_t)split->rows * width, sizeof *rows);
    size_t length = split->layout.seq_len;
    for (int row = 0; row < split->rows; row++)
        memcpy(rows + (size_t)row * width,
               whole + (split->dp.index * length + split_position(split, row) % length) * width,
               width * sizeof *rows);
    return upload_reals(rows, (size_t)split->rows * width);
}

static Results run_attention(SplitRequest request, Heads h, Inputs in, int ranks) {
    if (ranks == 1) {
        request.method = ATTENTION_RING;
        request.dp = 1;
        request.ulysses_degree = 0;
    }
    Split split = split_make(&request, h.kv_heads, ranks, world.rank % ranks);
    Memory memory = {.allocate = true};
    Attention a = {0};
    attention_reserve(&a, &split, h, true, &memory);
    size_t rows = split.rows;
    if (piece) a.ring.piece = MIN(a.ring.piece, piece);
    float *lse = device_poison(rows * h.heads * sizeof *lse);
    real *q = upload_rows(&split, in.q, result_width(DQ, h));
    real *kv = upload_rows(&split, in.kv, result_width(DKV, h));
    real *dout = upload_rows(&split, in.dout, result_width(OUT, h));
    real *got[RESULTS] = {device_poison(rows * result_width(OUT, h) * sizeof(real)), q, kv};

    Mask mask = mask_reserve(&split, test_window, &memory);
    mask_set(&mask, in.tokens + split.dp.index * request.seq_len);
    attention_scatter(&a, q, kv);
    attention_forward(&a, &mask, got[OUT], lse, q, kv);
    attention_backward(&a, &mask, got[DQ], got[DKV], dout, got[OUT], lse, q, kv);

    Results results;
    for (int r = 0; r < RESULTS; r++) {
        size_t count = rows * result_width(r, h);
        const double *mine = download_reals(got[r], count);
        for (size_t i = 0; i < count; i++) // padding too, since it goes on into the weights' sums
            check_that(isfinite(mine[i]), "%s[%zu] is %g", RESULT_NAMES[r], i, mine[i]);
        results.of[r] = gather_sequences(&split, mine, result_width(r, h));
    }
    memory_release(&memory);
    return results;
}

// Checks one group's sequence, and returns the root of each result's summed squared errors.
static double *check_results(Results got, const SplitRequest *request, Heads h, Inputs in,
                             size_t sequence) {
    int length = request->seq_len, pair = 2 * h.head_dim, group = h.heads / h.kv_heads;
    size_t q_count = (size_t)length * result_width(DQ, h);
    size_t kv_count = (size_t)length * result_width(DKV, h);
    AttentionSolution s = reference_attention((AttentionProblem){
        length, length, h, in.q + sequence * q_count, in.kv + sequence * kv_count,
        in.dout + sequence * q_count,
        reference_mask(in.tokens + sequence * length, length, request->doc_token, test_window)});
    Sum *want[RESULTS] = {s.out, s.dq, case_alloc(kv_count, sizeof(Sum))};
    for (size_t i = 0; i < 2 * q_count; i++) {
        Sum *sum = &want[DKV][i / pair / group * pair + i % pair];
        *sum = (Sum){sum->value + s.dkv[i].value, sum->squares + s.dkv[i].squares};
    }
    double *errors = case_alloc(RESULTS, sizeof *errors);
    for (int r = 0; r < RESULTS; r++) {
        size_t count = r == DKV ? kv_count : q_count;
        const double *values = got.of[r] + sequence * count;
        check_sums(RESULT_NAMES[r], values, want[r], count, tolerance(&s, REAL_ROUNDING));
        for (size_t i = 0; i < count; i++)
            errors[r] = hypot(errors[r], values[i] - want[r][i].value);
    }
    return errors;
}

static Inputs random_inputs(const SplitRequest *request, Heads h, const int *tokens) {
    size_t rows = (size_t)request->dp * request->seq_len;
    Inputs in = {.tokens = tokens, .q = random_reals(rows * result_width(DQ, h), 1.5)};
    in.kv = random_reals(rows * result_width(DKV, h), 1);
    in.dout = random_reals(rows * result_width(OUT, h), 1);
    return in;
}

// `tokens` has a sequence for each data-parallel group.
static void attention_case(SplitRequest request, Heads h, const int *tokens, bool extreme) {
    case_begin("attention: %s%s", request_flags(&request, h), extreme ? ", scores of +-1000" : "");
    int rows = request.dp * request.seq_len;
    Inputs in = random_inputs(&request, h, tokens);
    if (extreme) make_scores_extreme(in.q, in.kv, rows, rows, h);
    Results got = run_attention(request, h, in, world.size);
    if (world.rank < request.dp) check_results(got, &request, h, in, world.rank);
    if (request.bitwise.shards && world.rank == world.size - 1 && world.size > 1) {
        Results alone = run_attention(request, h, in, 1);
        for (int r = 0; r < RESULTS; r++)
            check_equal(RESULT_NAMES[r], got.of[r], alone.of[r],
                        (size_t)request.seq_len * result_width(r, h));
    }
    case_end();
}

static void with_documents(SplitRequest request, Heads h, int doc_length) {
    request.doc_token = doc_length ? DOC_TOKEN : NO_DOCUMENTS;
    // Without --doc-token, that token is like any other.
    attention_case(request, h,
                   random_tokens(request.dp * request.seq_len, 10, doc_length ? doc_length : 10),
                   false);
}

static void test_layouts(void) {
    int n = world.size;
    Heads h = {4, 2, head_size(6, 32)};
    for (LayoutKind layout = LAYOUT_ZIGZAG; layout <= LAYOUT_STRIPED; layout++) {
        SplitRequest r = plain_request(16 * n);
        r.layout = layout;
        with_documents(r, h, 0);
        attention_case(r, h, random_tokens(r.seq_len, 10, 0), true);
        with_documents(r, h, 1); // every token is a document
        r.seq_len = test_small ? 23 * n + 1 : 698;
        with_documents(r, (Heads){2, 1, h.head_dim}, 0);
        with_documents(r, (Heads){2, 2, h.head_dim}, r.seq_len / 4);
        r.seq_len = 7;
        with_documents(r, h, 0);
        r.seq_len = MAX(1, n - 1);
        with_documents(r, h, 0);
    }
}

// Documents that start on the edge of each chunk, one before it and one after it.
static void test_document_edges(void) {
    for (LayoutKind layout = LAYOUT_ZIGZAG; layout <= LAYOUT_CONTIGUOUS; layout++)
        for (int shift = -1; shift <= 1; shift++) {
            SplitRequest r = plain_request(32 * world.size);
            r.layout = layout;
            r.doc_token = DOC_TOKEN;
            int chunk = split_make(&r, 1, world.size, 0).layout.chunk;
            int *tokens = random_tokens(r.seq_len, 10, 0);
            for (int at = chunk + shift; at < r.seq_len; at += chunk * random_int(1, 2))
                tokens[at] = DOC_TOKEN;
            attention_case(r, (Heads){2, 1, head_size(4, 32)}, tokens, false);
        }
}

// Sliding windows of one key, of a shard's length and one either side, of two shards and a half,
// and longer than the sequence.
static void test_windows(void) {
    const int windows[] = {1, 2, 15, 16, 17, 18, 40, 32 * world.size + 5};
    for (int i = 0; i < COUNT(windows); i++)
        for (LayoutKind layout = LAYOUT_ZIGZAG; layout <= LAYOUT_STRIPED; layout++)
            for (int held = 1; held <= (layout == LAYOUT_CONTIGUOUS ? 2 : 1); held++) {
                SplitRequest r = plain_request(16 * held * world.size);
                r.layout = layout;
                test_window = windows[i];
                if (held > 1) r.bitwise = (Bitwise){held * world.size, 1};
                with_documents(r, (Heads){2, 1, head_size(4, 32)}, i % 2 * 20);
            }
}

// Every grid of data-parallel groups, ring and Ulysses, as usual, and with two shards or two slices
// to a rank.
static void test_grids(void) {
    for (int degree = 1; degree <= world.size; degree++)
        for (int u = 1; u <= degree && world.size % degree == 0; u++) {
            if (degree % u) continue;
            SplitRequest r = plain_request(9 * degree + 2);
            r.dp = world.size / degree;
            if (u == 1)
                r.method = ATTENTION_RING;
            else if (u == degree)
                r.method = ATTENTION_ULYSSES;
            else
                r.method = ATTENTION_HYBRID;
            r.ulysses_degree = r.method == ATTENTION_HYBRID ? u : 0;
            Heads h = {2 * u, u, head_size(10, 32)};
            with_documents(r, h, 0);
            r.bitwise = (Bitwise){2 * degree, 1};
            with_documents(r, h, 12);
            r.bitwise = (Bitwise){degree / u, 2 * u};
            with_documents(r, h, 12);
        }
}

// Shards of several pieces, the last of them short.
static void test_pieces(void) {
    piece = 128;
    SplitRequest r = plain_request(150 * world.size);
    with_documents(r, (Heads){2, 1, head_size(4, 32)}, 0);
    r.seq_len *= 2;
    r.bitwise = (Bitwise){2 * world.size, 1};
    if (world.size <= 3) with_documents(r, (Heads){1, 1, head_size(4, 32)}, 200);
    piece = 0;
}

static void test_head_counts(void) {
    const int counts[][2] = {{12, 12}, {7, 7}, {8, 2}, {9, 3}};
    for (int i = 0; i < COUNT(counts); i++) {
        SplitRequest r = plain_request(21);
        r.method = ATTENTION_HYBRID;
        with_documents(r, (Heads){counts[i][0], counts[i][1], head_size(8, 32)}, 0);
    }
    for (int size = 64; size <= 128; size *= 2)
        with_documents(plain_request(test_small ? 50 : 300), (Heads){2, 1, size}, 0);
}

// With float sums the error does not grow with the ring. Rounding dK/dV to bf16 at each hop makes
// it 1.7 times as large on 8 ranks, so even a bound of twice would be too kind.
static void test_error_growth(void) {
    if (!IS_BF16) return;
    SplitRequest request = plain_request(256);
    Heads h = {2, 1, head_size(32, 32)};
    for (LayoutKind layout = LAYOUT_ZIGZAG; layout <= LAYOUT_STRIPED; layout += 2) {
        request.layout = layout;
        case_begin("error beside one rank's: %s", request_flags(&request, h));
        Inputs in = random_inputs(&request, h, random_tokens(request.seq_len, 10, 0));
        Results got = run_attention(request, h, in, world.size);
        if (world.rank == 0) {
            double *split = check_results(got, &request, h, in, 0);
            double *alone = check_results(run_attention(request, h, in, 1), &request, h, in, 0);
            for (int r = 0; r < RESULTS; r++)
                check_near("the error over all ranks", split[r], 0, 1.25 * alone[r]);
        }
        case_end();
    }
}

static void test_random(void) {
    for (int i = 0; i < (test_small ? 8 : 60); i++) {
        Heads h;
        SplitRequest r = random_request(&h, world.size, test_small ? 70 : 200);
        with_documents(r, h, r.doc_token == NO_DOCUMENTS ? 0 : random_int(1, r.seq_len));
    }
}

int main(int argc, char **argv) {
    const TestGroup groups[] = {
        {"flash", test_flash, false},         {"pipes", test_pipes, false},
        {"stretches", test_stretches, false}, {"ulysses", test_ulysses, false},
        {"layouts", test_layouts, false},     {"edges", test_document_edges, false},
        {"windows", test_windows, false},     {"grids", test_grids, false},
        {"heads", test_head_counts, false},   {"growth", test_error_growth, false},
        {"pieces", test_pieces, false},       {"random", test_random, false},
    };
    test_main(argc, argv, groups, COUNT(groups));
}
