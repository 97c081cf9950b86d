// OpenBLAS rounds differently for each thread count. So it runs single-threaded, on tiles of the
// output that depend on the shape alone, and the threads share out the tiles.
#include <cblas.h>

#include "runtime/cpu.h"
#include "runtime/device.h"

void device_gemm(void *c, bool c_is_float, float beta, const real *a, bool a_transposed,
                 const real *b, bool b_transposed, int m, int n, int k) {
    (void)c_is_float; // a real is one too
    // Every tile packs its own inputs, so tiles are as large as leaves a few to share out.
    int down = 1, across = 1;
    for (;;) {
        int longest = MAX(m / down, n / across), tiles = down * across;
        if (longest <= (tiles < 2 ? 64 : tiles < 16 ? 512 : 1024)) break;
        *(m / down >= n / across ? &down : &across) *= 2;
    }
    int tile_m = round_up(ceil_div(m, down), 8), tile_n = round_up(ceil_div(n, across), 8);
#pragma omp parallel for collapse(2) schedule(dynamic)
    for (int i = 0; i < m; i += tile_m)
        for (int j = 0; j < n; j += tile_n) {
            comm_poll();
            cblas_sgemm(CblasRowMajor, a_transposed ? CblasTrans : CblasNoTrans,
                        b_transposed ? CblasTrans : CblasNoTrans, MIN(tile_m, m - i),
                        MIN(tile_n, n - j), k, 1, a + (size_t)i * (a_transposed ? 1 : k),
                        a_transposed ? m : k, b + (size_t)j * (b_transposed ? k : 1),
                        b_transposed ? k : n, beta, (float *)c + (size_t)i * n + j, n);
        }
}
