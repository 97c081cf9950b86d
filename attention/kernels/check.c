// The kernels run on random inputs, and a few rows are then worked out again in plain loops. Each
// pass, forward and backward, takes two calls, as a ring of two would. In the first, the rows are
// two documents under a causal mask. In the second, a query sees all the keys after it, so that
// even the last keys get gradients that are large enough to judge.
#include "attention/flash.h"
#include "backend/host/ranks.h"
#include "backend/memory.h"

enum { CALLS = 2, RUNS = 4, SAMPLED_ROWS = 16, GROUP = 2, LARGEST_HEAD = 128, MOST_TILES = 132 };
enum { Q, KV, DOUT, DELTA, INPUTS };
enum { OUT, DQ, DKV, LSE, RESULTS };
static const char *const RESULT_NAMES[] = {"the output", "dQ", "dK or dV", "lse"};

// lse and delta are [rows][heads], and the other tensors [rows][heads][head_dim]. K/V has that size
// too, since with a GROUP of 2, each pair of heads has one key and one value.
typedef struct {
    int rows;
    Heads h;
    size_t vectors, count; // rows * heads, and that times head_dim
    float *in[INPUTS];     // on the host
    Memory memory;
    Span spans[CALLS][128 * MOST_TILES];
    Block calls[CALLS];
    const real *dout;
    float *delta, *head_dkv;
    int *counters;
    float *results; // on the device. Here and in the host's copies, result r starts at r * count.
    size_t result_bytes;
} Trial;

// ---- Running the kernels ----

// The values have 8 bits, so bf16 holds them exactly. Queries are large, which lets a few keys
// decide each row: among even weights, a wrong key would hardly show.
static float *random_input(Trial *t, int input, size_t count) {
    float *x = host_alloc(count, sizeof *x);
    t->in[input] = x;
    for (size_t i = 0; i < count; i++)
        x[i] = (int8_t)random_bits(input, i) / (input == Q ? 32.f : 64.f);
    return x;
}

static const real *random_reals(Trial *t, int input) {
    real *x = memory_take(&t->memory, t->count * sizeof *x);
    device_upload(t->head_dkv, random_input(t, input, t->count), t->count * sizeof(float));
    device_narrow(x, t->head_dkv, t->count);
    return x;
}

static int document_start(const Trial *t, int row) { return row < t->rows / 3 ? 0 : t->rows / 3; }

// A real GPU gets 528 tiles, which fill its SMs, and more keys than one launch takes. A simulated
// one has few SMs, and gets a tile for each. Either way the last tile is ragged.
static void set_up(Trial *t, int sms, int head_dim) {
    int rows = 128 * (sms < 16 ? sms : MOST_TILES) - 91, kv_heads = MIN(sms, 2);
    *t = (Trial){.rows = rows, .h = {GROUP * kv_heads, kv_heads, head_dim}};
    t->vectors = (size_t)rows * t->h.heads;
    t->count = t->vectors * head_dim;
    t->memory.allocate = true;
    t->result_bytes = (LSE * t->count + t->vectors) * sizeof(float);
    t->results = memory_take(&t->memory, t->result_bytes);
    TAKE(&t->memory, t->head_dkv, t->count, 2);
    TAKE(&t->memory, t->counters, flash_counters(t->h), 1);
    TAKE(&t->memory, t->delta, t->vectors, 1);
    device_upload(t->delta, random_input(t, DELTA, t->vectors), t->vectors * sizeof(float));
    t->dout = random_reals(t, DOUT);
    const real *q = random_reals(t, Q), *kv = random_reals(t, KV);
    for (int call = 0; call < CALLS; call++) {
        Span *spans = t->spans[call], *on_device;
        for (int row = 0; row < rows; row++)
            spans[row] =
                call == 0 ? (Span){document_start(t, row), row + 1} : (Span){row + 1, rows};
        TAKE(&t->memory, on_device, rows, 1);
        device_upload(on_device, spans, rows * sizeof *spans);
        t->calls[call] = (Block){rows, t->h, q, kv, on_device, spans};
    }
}

static void run_kernels(const Trial *t, float *got) {
    float *lse = t->results + LSE * t->count;
    device_zero(t->results, t->result_bytes);
    device_fill(lse, -INFINITY, t->vectors);
    for (int call = 0; call < CALLS; call++) flash_forward(t->results, lse, t->calls[call]);
    float *dq = t->results + DQ * t->count;
    BackwardArgs args = {{0}, dq, t->head_dkv, t->dout, lse, t->delta, t->counters};
    int piece = MAX(t->rows / 128, 1) * 128; // which leaves the ragged tile to a second one
    for (int call = 0; call < CALLS; call++)
        for (int key = 0; key < t->rows; key += piece) {
            args.keys = (Span){key, MIN(key + piece, t->rows)};
            flash_backward(args, t->calls[call]);
            flash_fold(t->results + DKV * t->count, t->head_dkv, args.keys, t->h);
        }
    device_download(got, t->results, t->result_bytes);
}

// ---- Judging the results ----

// Rounding the weights to bf16 moves a vector by up to 0.4% of its length, in each of two sets of
// kernels. lse is never rounded so. NaN fails.
static const char *compare(const Trial *t, const float *got, int result, size_t vector,
                           const float *want, const char *source) {
    int width = result == LSE ? 1 : t->h.head_dim;
    const float *x = got + result * t->count + vector * width;
    float error = 0, length = 0;
    for (int i = 0; i < width; i++) {
        error += (x[i] - want[i]) * (x[i] - want[i]);
        length += want[i] * want[i];
    }
    if (sqrtf(error) <= 1e-3f + (result == LSE ? 0 : 0.015f * sqrtf(length))) return NULL;
    return problem("%s of row %zu differs from that of %s", RESULT_NAMES[result],
                   vector / t->h.heads, source);
}

// Returns the weight that a query gives a key, and the gradient of their score. Both are indices of
// vectors. The weight comes from the kernels' lse, which is right if a query's weights add up to 1.
static float weight(float *ds, const Trial *t, const float *got, size_t query, size_t key) {
    int d = t->h.head_dim;
    const float *q = t->in[Q] + query * d, *dout = t->in[DOUT] + query * d;
    const float *k = t->in[KV] + key * d, *v = k + d;
    float score = 0, dp = 0;
    for (int i = 0; i < d; i++) {
        score += q[i] * k[i];
        dp += dout[i] * v[i];
    }
    bool seen = (int)(key / t->h.heads) >= document_start(t, query / t->h.heads);
    float p = seen ? expf(score / sqrtf(d) - got[LSE * t->count + query] * (float)M_LN2) : 0;
    *ds = p * (dp - t->in[DELTA][query]) / sqrtf(d);
    return p;
}

// Works out one head of one row: as a query against all keys, and as a key against all queries.
static const char *against_plain_loops(const Trial *t, const float *got, int row, int head) {
    size_t d = t->h.head_dim, heads = t->h.heads, first_head = head / GROUP * GROUP;
    size_t my_query = row * heads + head, my_key = row * heads + first_head;
    float out[LARGEST_HEAD] = {0}, dq[LARGEST_HEAD] = {0}, total = 0, ds;
    float dk[LARGEST_HEAD] = {0}, dv[LARGEST_HEAD] = {0};
    for (size_t other = first_head; other < t->vectors; other += heads) {
        const float *k = t->in[KV] + other * d, *v = k + d;
        float p = weight(&ds, t, got, my_query, other);
        total += p;
        for (size_t i = 0; i < d; i++) {
            out[i] += p * v[i];
            dq[i] += ds * k[i];
        }
        for (size_t query = other; query < other + GROUP; query++) {
            const float *q = t->in[Q] + query * d, *dout = t->in[DOUT] + query * d;
            p = weight(&ds, t, got, query, my_key);
            for (size_t i = 0; i < d; i++) {
                dk[i] += ds * q[i];
                dv[i] += p * dout[i];
            }
        }
    }
    float lse = got[LSE * t->count + my_query] + log2f(total);
    const char *source = "plain arithmetic";
    return compare(t, got, LSE, my_query, &lse, source)
               ?: compare(t, got, OUT, my_query, out, source)
               ?: compare(t, got, DQ, my_query, dq, source)
               ?: compare(t, got, DKV, my_key, dk, source)
               ?: compare(t, got, DKV, my_key + 1, dv, source);
}

// Checks the kernels in use, and leaves their results in `got`. `portable` may be NULL.
static const char *check_kernels(const Trial *t, float *got, float *again, const float *portable) {
    const char *error = NULL;
    run_kernels(t, got);
    // The sampled rows are spread over the tiles. Each lies 41 rows further into its tile than the
    // last, so that they fall to different warps and registers.
    for (int i = 0; i < SAMPLED_ROWS && !error; i++) {
        int back = (t->rows / 128 * i / SAMPLED_ROWS * 128 + 41 * i % 128) % t->rows;
        error = against_plain_loops(t, got, t->rows - 1 - back, i % t->h.heads);
    }
    for (int r = 0; portable && r < RESULTS; r++)
        for (size_t v = 0, width = r == LSE ? 1 : t->h.head_dim; v < t->vectors && !error; v++)
            error =
                compare(t, got, r, v, portable + r * t->count + v * width, "the portable kernels");
    for (int run = 1; run < RUNS && !error; run++) { // no bit depends on timing, so a race shows
        run_kernels(t, again);
        if (memcmp(got, again, t->result_bytes) != 0) error = "their bits change from run to run";
    }
    return error;
}

// ---- Choosing ----

Kernels kernels_for(Kernels asked, const char *gpu, int capability, int head_dim) {
    if (asked == KERNELS_HOPPER && capability != 90)
        refuse("--kernels hopper needs compute capability 9.0, as an H100 has, and the %s has "
               "%d.%d; use --kernels portable",
               gpu, capability / 10, capability % 10);
    if (asked == KERNELS_HOPPER && !hopper_has_head_dim(head_dim))
        refuse("--kernels hopper takes head sizes 64 and 128, not %d; use --kernels portable",
               head_dim);
    bool suits = capability == 90 && hopper_has_head_dim(head_dim);
    return suits && asked != KERNELS_PORTABLE ? KERNELS_HOPPER : KERNELS_PORTABLE;
}

// Gives every rank the problem of the lowest rank that has one, or NULL.
static const char *first_problem(const char *mine, const Device *device) {
    char line[800] = "", (*lines)[sizeof line];
    if (mine)
        snprintf(line, sizeof line, "on rank %d (%s, on %s): %s", world.rank, device->name,
                 world.host, mine);
    lines = ranks_gather(line, sizeof line, ALL_HOSTS);
    const char *first = NULL;
    for (int rank = 0; rank < world.size && !first; rank++)
        if (lines[rank][0]) first = keep_problem(lines[rank]);
    free(lines);
    return first;
}

Kernels kernels_choose(Kernels asked, const Device *device, int head_dim) {
    Kernels mine = kernels_for(asked, device->name, device->capability, head_dim);
    bool hopper = !ranks_any(mine == KERNELS_PORTABLE);
    static Trial t;
    flash_use_hopper(false);
    set_up(&t, device->sms, head_dim);
    float *portable = host_alloc(3, t.result_bytes),
          *again = portable + t.result_bytes / sizeof(float);
    float *got = again + t.result_bytes / sizeof(float);
    const char *error = first_problem(check_kernels(&t, portable, again, NULL), device);
    if (error)
        fail("the portable attention kernels failed the start-up check %s; try another GPU, driver "
             "or nvcc",
             error);
    const char *lack = "this build has none; make builds them beside an H100, unless HOPPER=0";
    if (hopper)
        error = first_problem(
            flash_use_hopper(true) ? check_kernels(&t, got, again, portable) : lack, device);
    if (error && asked == KERNELS_HOPPER)
        fail("the Hopper kernels failed the start-up check %s; use --kernels portable", error);
    if (error)
        say("notice: the Hopper kernels failed the start-up check %s. The slower portable kernels "
            "run instead.",
            error);
    memory_release(&t.memory);
    for (int i = 0; i < INPUTS; i++) free(t.in[i]);
    free(portable);
    flash_use_hopper(hopper && !error);
    return hopper && !error ? KERNELS_HOPPER : KERNELS_PORTABLE;
}
