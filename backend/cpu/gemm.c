// Threads share out blocks of the output. An element is summed over runs of terms that k alone
// decides, so its bits depend on neither the blocks nor the threads.
#include <omp.h>

#include "backend/cpu/tile.h"

enum {
    DEPTH = 256, // b is packed [DEPTH][COLS] at a time, which stays in the second-level cache
    COLS = 384,
    ROWS = 3 * LINE, // of a transposed a, packed at once: whole tiles, and whole cache lines
    // A packed panel of b has a spare row, and a packed row of a has a spare line, so that
    // neighbours start in different sets of the cache.
    HEIGHT = DEPTH + 1,
    WIDTH = DEPTH + LINE,
};
_Static_assert(COLS % PANEL == 0 && ROWS % TILE_ROWS == 0 && DEPTH % LINE == 0, "");

// Part of a matrix. Element (i, j) is at[i * down + j * across], and one of those steps is 1.
typedef struct {
    float *at;
    size_t down, across;
    int rows, cols;
} View;

static View part(View x, int i, int j, int rows, int cols) {
    return (View){x.at + i * x.down + j * x.across, x.down, x.across, MIN(rows, x.rows - i),
                  MIN(cols, x.cols - j)};
}

static View flip(View x) { return (View){x.at, x.across, x.down, x.cols, x.rows}; }

static View view(Matrix x) {
    if (x.transposed) return (View){x.at, 1, x.stride, x.rows, x.cols};
    return (View){x.at, x.stride, 1, x.rows, x.cols};
}

// to[x.cols / width][height][width] = x. If x is transposed, width is a multiple of 4.
ALWAYS_INLINE void pack(float *to, int height, int width, View x) {
    int done = x.across == 1 ? x.cols / width * width : 0;
    for (int i = 0; i < x.rows; i++)
        for (int j = 0; j < done; j += width)
            memcpy(to + j * height + i * width, x.at + i * x.down + j, width * sizeof *to);
    for (; x.across != 1 && x.rows % 4 == 0 && done + 4 <= x.cols; done += 4)
        for (int i = 0; i < x.rows; i += 4)
            transpose4(to + (done / width * height + i) * width + done % width, width,
                       x.at + done * x.across + i, x.across);
    for (int j = done; j < x.cols; j++)
        for (int i = 0; i < x.rows; i++)
            to[(j / width * height + i) * width + j % width] = x.at[i * x.down + j * x.across];
}

// Cache lines that will soon be needed. The inner loop fetches them behind its arithmetic.
typedef struct {
    const float **next, **end;
} Wanted;

static void want(Wanted *w, View x) {
    if (x.across != 1) x = flip(x);
    for (int i = 0; i < x.rows; i++)
        for (int j = 0; j < x.cols; j += LINE) *w->end++ = x.at + i * x.down + j;
}

typedef struct {
    float alpha, beta;
} Factors;

// c[TILE_ROWS][PANEL] = beta c + alpha a b
ALWAYS_INLINE void tile(float *c, size_t c_step, Factors f, Strided a, const float *b, int depth,
                        Wanted *w) {
    Vec sum[TILE_ROWS][PANEL_VECS] = {0};
    ROLLED for (int k = 0; k < depth; k += TERMS, a.at += TERMS * a.col, b += TERMS * PANEL) {
        EACH(n, 0, TERMS / 4)
            if (w->next < w->end) __builtin_prefetch(*w->next++, 0, 2);
        multiply(sum, a, b, 0, TILE_ROWS, 0, TERMS);
    }
    EACH(i, 0, TILE_ROWS) {
        EACH(v, 0, PANEL_VECS) {
            float *to = c + i * c_step + v * LANES;
            sum[i][v] *= f.alpha;
            if (f.beta) sum[i][v] += f.beta * VEC(to);
            VEC(to) = sum[i][v];
        }
    }
}

// a is [depth][TILE_ROWS] or [TILE_ROWS][WIDTH], in pairs or not. Each of the four has its own
// code, with constant strides.
NEVER_INLINE void any_tile(float *c, size_t c_step, Factors f, const float *a, bool by_columns,
                           const float *b, int depth, Wanted *restrict w) {
    Strided down = {a, .row = 1, .col = TILE_ROWS}, along = {a, .row = WIDTH, .col = 1};
    IN_PRECISION(paired) {
        down.paired = paired;
        along.paired = paired;
        if (by_columns)
            tile(c, c_step, f, down, b, paired ? depth / 2 : depth, w);
        else
            tile(c, c_step, f, along, b, paired ? depth / 2 : depth, w);
    }
}

// The same for a row of tiles. One that the edge of c cuts short is worked on in a copy.
static void tiles(View c, Factors f, const float *a, bool by_columns, const float *b, int depth,
                  Wanted *w) {
    for (int j = 0; j < c.cols; j += PANEL, b += HEIGHT * PANEL) {
        if (c.rows == TILE_ROWS && j + PANEL <= c.cols) {
            any_tile(c.at + j, c.down, f, a, by_columns, b, depth, w);
            continue;
        }
        float copy[TILE_ROWS * PANEL] = {0};
        size_t bytes = MIN(PANEL, c.cols - j) * sizeof *copy;
        for (int i = 0; i < c.rows; i++) memcpy(copy + i * PANEL, c.at + i * c.down + j, bytes);
        any_tile(copy, PANEL, f, a, by_columns, b, depth, w);
        for (int i = 0; i < c.rows; i++) memcpy(c.at + i * c.down + j, copy + i * PANEL, bytes);
    }
}

// The same, for at most DEPTH terms and COLS columns. The copies are padded with zeros.
static void block(View c, Factors f, View a, View b) {
    static _Thread_local float *copies; // too large for the stack that OMP_STACKSIZE may leave
    if (!copies) copies = device_alloc((ROWS * DEPTH + HEIGHT * COLS) * sizeof *copies);
    float *left = copies, *right = copies + ROWS * DEPTH;
    int depth = round_up(b.rows, backend.in_bf16 ? 2 * LINE : TERMS);
    if (b.rows < depth || b.cols % PANEL)
        memset(copies, 0, (ROWS * DEPTH + HEIGHT * round_up(b.cols, PANEL)) * sizeof *copies);
    pack(right, HEIGHT, PANEL, b);
    for (int j = 0; j < b.cols; j += PANEL)
        pair_up(right + j * HEIGHT, depth * PANEL, depth * PANEL);
    bool by_columns = a.across != 1;
    int rows = by_columns ? ROWS : TILE_ROWS;
    for (int i = 0; i < c.rows; i += rows) {
        if (i % ROWS == 0) comm_poll();
        const float *lines[ROWS * (DEPTH + COLS) / LINE];
        Wanted w = {lines, lines};
        View out = part(c, i, 0, rows, COLS), in = part(a, i, 0, rows, DEPTH);
        want(&w, out);
        want(&w, part(a, i + out.rows, 0, rows, DEPTH));
        if (by_columns)
            pack(left, DEPTH, TILE_ROWS, flip(in));
        else
            for (int r = 0; r < in.rows; r++)
                memcpy(left + r * WIDTH, in.at + r * in.down, in.cols * sizeof *left);
        int interleaved = by_columns ? TILE_ROWS : 1, step = by_columns ? DEPTH : WIDTH;
        for (int r = 0; r < in.rows; r += interleaved)
            pair_up(left + r * step, depth * interleaved, depth * interleaved);
        for (int r = 0; r < out.rows; r += TILE_ROWS)
            tiles(part(out, r, 0, TILE_ROWS, COLS), f, left + r * DEPTH, by_columns, right, depth,
                  &w);
    }
}

void device_gemm(Matrix c, float beta, Matrix a, Matrix b) {
    int m = c.rows, n = c.cols, k = a.cols;
    // Each block packs its inputs again, so take the fewest blocks that keep 90% of the threads
    // busy.
    int down = 1, across = ceil_div(n, COLS);
    while (down * across < 0.9 * round_up(down * across, omp_get_max_threads())) {
        if (m / down >= n / across)
            down++;
        else
            across++;
    }
    int rows = round_up(ceil_div(m, down), TILE_ROWS), cols = round_up(ceil_div(n, across), PANEL);
    int terms = round_up(ceil_div(k, ceil_div(k, DEPTH)), LINE * terms_per_float());
#pragma omp parallel for collapse(2) schedule(dynamic)
    for (int i = 0; i < m; i += rows)
        for (int j = 0; j < n; j += cols)
            for (int at = 0; at < k; at += terms)
                block(part(view(c), i, j, rows, cols), (Factors){a.scale * b.scale, at ? 1 : beta},
                      part(view(a), i, at, rows, terms), part(view(b), at, j, terms, cols));
}
