// Attention between one shard of queries and one shard of keys: the flash files of kernels/.
// The kernels know nothing of ranks, layouts, causality or documents. They get one span of keys
// for each query, with 0 <= lo <= hi <= rows. Neither lo nor hi decreases from one row to the next.
//
// Scores are q.k / sqrt(head_dim). lse is log2 of the sum of exp(score) over the keys seen so far.
// A head's bits do not depend on the other heads, the thread count or timing.
#pragma once
#include "attention/layout.h"
#include "backend/device.h"

enum { MAX_HEADS = 1 << 10, MAX_HEAD_DIM = 1 << 10 };
typedef struct {
    int heads, kv_heads, head_dim;
} Heads;

typedef struct {
    int rows; // of queries, and of keys
    Heads h;
    const real *q;          // [rows][heads][head_dim]
    const real *kv;         // [rows][kv_heads][2][head_dim]
    const Span *spans;      // [rows]
    const Span *host_spans; // the same on the host, where they decide which tiles to launch
} Block;

// Facts about the GPU's kernels, which --plan needs on any build.
static inline bool gpu_has_head_dim(int d) { return d == 32 || d == 64 || d == 128; }
static inline bool hopper_has_head_dim(int d) { return d == 64 || d == 128; }

// Switches a GPU between the portable kernels and those of kernels/hopper. Returns false if this
// build lacks the ones asked for.
bool flash_use_hopper(bool asked);

// Folds the block into out[rows][heads][head_dim] and lse[rows][heads], which start as 0 and -inf.
// After every call they are the exact attention over the keys seen so far.
void flash_forward(float *out, float *lse, Block block);

// The backward pass takes a piece of the block's keys at a time, so that head_dkv stays small.
enum { KEY_MULTIPLE = 128 };
typedef struct {
    Span keys;        // the piece; it starts at a KEY_MULTIPLE, and ends at one or at `rows`
    float *dq;        // [rows][heads][head_dim], which gains the piece's terms
    float *head_dkv;  // [keys][heads][2][head_dim], for each query head's terms of dK and dV
    const real *dout; // [rows][heads][head_dim]
    const float *lse, *delta; // [rows][heads]; lse is the final one, over all blocks
    int *counters;            // [flash_counters(h)] scratch, by which a GPU's blocks take turns
} BackwardArgs;
enum { TURNS_PER_HEAD = 512 };
static inline int flash_counters(Heads h) { return 1 + h.heads * TURNS_PER_HEAD; }
void flash_backward(BackwardArgs args, Block block);

// ---- Small kernels around those: kernels/glue_cpu.c or kernels/glue_cuda.cu ----

// delta[count] = the dot products of dout[count][head_dim] and out[count][head_dim]
void flash_delta(float *delta, const real *dout, const real *out, size_t count, int head_dim);

// Adds head_dkv to those keys' rows of sum[rows][kv_heads][2][head_dim], each group in head order.
void flash_fold(float *sum, const float *head_dkv, Span keys, Heads h);

// to[cols][rows] = from[rows][cols], for cells of `cell_bytes`, a multiple of 4
void transpose_cells(void *to, const void *from, int rows, int cols, size_t cell_bytes);

// ---- kernels/check.c: before a run trusts a GPU's kernels, it tries them on that GPU ----

typedef enum { KERNELS_AUTO, KERNELS_PORTABLE, KERNELS_HOPPER } Kernels;

// The set that is meant for a GPU, before any check. Refuses KERNELS_HOPPER where that cannot run.
Kernels kernels_for(Kernels asked, const char *gpu, int capability, int head_dim);

// Checks the kernels on every rank, switches all ranks to one set that passed, and returns it. Ends
// the run if the portable kernels fail, or if the Hopper kernels do and were asked for by name.
Kernels kernels_choose(Kernels asked, const Device *device, int head_dim);
