// Context parallelism in one file. This trains a small Llama on the bytes of a text, with each
// sequence split over MPI ranks. It is written to be read from top to bottom, not to be fast.
//
//     mpicc -O2 train_mini.c -lm -o train_mini
//     mpirun -np 4 ./train_mini TEXT ring|ulysses STEPS
//     ./train --data TEXT --seq-len 128 --no-shuffle --steps STEPS     # gives the same losses
//
// Every rank has all the weights, and a shard of the sequence: some of its tokens, one in each row
// of the activations. Most of the model works on one row at a time, and never notices the split.
// Ranks meet in attention, where a query needs the keys of other ranks, and once a step to add up
// their gradients. docs/tour.md explains all this, and goes on to the real trainer.
#include <math.h>
#include <mpi.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { SEQ_LEN = 128, VOCAB = 256, LAYERS = 4, DIM = 128, HEADS = 4, HEAD_DIM = 32, FFN = 384 };

// ---- The split, and tensors ----

static int rank, ranks; // this process, and how many there are
static int use_ring;    // or else Ulysses
static int rows;        // in each rank's shard: SEQ_LEN / ranks

// Row i of rank r's shard holds the token at positions[r * rows + i] of the sequence. main makes
// the shards contiguous: rank 0 gets the first tokens, rank 1 the next, and so on.
static int positions[SEQ_LEN];
static const int *shard_of(int owner) { return positions + owner * rows; }

typedef struct {
    float *value, *grad; // a matrix and its gradient, each [height][width]
    int height, width;
} Tensor;

// All tensors lie end to end in these arrays: the weights, and then activations, which start as 0.
enum { ROOM = 4 << 20 };
static float values[ROOM], grads[ROOM];
static int weight_count, used;

static Tensor new_tensor(int height, int width) {
    used += height * width;
    return (Tensor){values + used - height * width, grads + used - height * width, height, width};
}

static float dot(const float *a, const float *b, int n) {
    float sum = 0;
    for (int i = 0; i < n; i++) sum += a[i] * b[i];
    return sum;
}

static void axpy(float *y, float a, const float *x, int n) {
    for (int i = 0; i < n; i++) y[i] += a * x[i];
}

// ---- Ops on a rank's own rows ----
// A backward op takes the forward op's result y, and adds to the gradients of its inputs.

// y = x w^T
static Tensor linear(Tensor x, Tensor w) {
    Tensor y = new_tensor(rows, w.height);
    for (int i = 0; i < rows; i++)
        for (int j = 0; j < y.width; j++)
            y.value[i * y.width + j] = dot(x.value + i * x.width, w.value + j * x.width, x.width);
    return y;
}

static void linear_backward(Tensor y, Tensor x, Tensor w) {
    for (int i = 0; i < rows; i++)
        for (int j = 0; j < y.width; j++) {
            float dy = y.grad[i * y.width + j];
            axpy(x.grad + i * x.width, dy, w.value + j * x.width, x.width);
            axpy(w.grad + j * x.width, dy, x.value + i * x.width, x.width);
        }
}

static float inverse_rms(const float *x) { return 1 / sqrtf(dot(x, x, DIM) / DIM + 1e-5f); }

// y = x / rms(x) * w
static Tensor rms_norm(Tensor x, Tensor w) {
    Tensor y = new_tensor(rows, DIM);
    for (int at = 0; at < rows * DIM; at += DIM) {
        float r = inverse_rms(x.value + at);
        for (int j = 0; j < DIM; j++) y.value[at + j] = x.value[at + j] * r * w.value[j];
    }
    return y;
}

static void rms_norm_backward(Tensor y, Tensor x, Tensor w) {
    for (int at = 0; at < rows * DIM; at += DIM) {
        float r = inverse_rms(x.value + at), mean = dot(y.grad + at, y.value + at, DIM) / DIM;
        for (int j = 0; j < DIM; j++) {
            float normed = x.value[at + j] * r;
            x.grad[at + j] += r * (y.grad[at + j] * w.value[j] - normed * mean);
            w.grad[j] += y.grad[at + j] * normed;
        }
    }
}

// y = silu(gate) * up
static Tensor swiglu(Tensor gate, Tensor up) {
    Tensor y = new_tensor(rows, FFN);
    for (int i = 0; i < rows * FFN; i++)
        y.value[i] = gate.value[i] / (1 + expf(-gate.value[i])) * up.value[i];
    return y;
}

static void swiglu_backward(Tensor y, Tensor gate, Tensor up) {
    for (int i = 0; i < rows * FFN; i++) {
        float g = gate.value[i], sigmoid = 1 / (1 + expf(-g));
        gate.grad[i] += y.grad[i] * up.value[i] * sigmoid * (1 + g * (1 - sigmoid));
        up.grad[i] += y.grad[i] * g * sigmoid;
    }
}

// RoPE rotates pairs of elements in place. With a direction of -1 it rotates a gradient back. The
// angle comes from the token's position in the whole sequence, not from its row on this rank.
static void rope(float *x, int direction) {
    for (int i = 0; i < rows * HEADS; i++)
        for (int j = 0, position = shard_of(rank)[i / HEADS]; j < HEAD_DIM / 2; j++) {
            double angle = direction * position * pow(1e4, -2.0 * j / HEAD_DIM);
            float *first = x + i * HEAD_DIM + j, *second = first + HEAD_DIM / 2;
            float a = *first, b = *second;
            *first = a * cos(angle) - b * sin(angle);
            *second = a * sin(angle) + b * cos(angle);
        }
}

// ---- Attention between some queries and some keys ----

typedef struct {
    Tensor q, k, v, out; // [rows][heads][HEAD_DIM]
    float *lse;          // [rows][heads] the log of the softmax's denominator
} Attention;

// The queries and keys of one call: how many there are, and their positions.
typedef struct {
    int heads, queries, keys;
    const int *query_positions, *key_positions;
} Block;

// The online softmax. out and lse are always the exact attention over the keys seen so far, so keys
// may come in any order and in any number of calls. Before the first, out is 0 and lse is -inf.
static void attend(Attention a, Block b) {
    for (int i = 0; i < b.queries * b.heads; i++)                       // each head of each query
        for (int j = i % b.heads; j < b.keys * b.heads; j += b.heads) { // that head of each key
            if (b.key_positions[j / b.heads] > b.query_positions[i / b.heads]) continue; // causal
            float *q = a.q.value + i * HEAD_DIM, *out = a.out.value + i * HEAD_DIM;
            float *k = a.k.value + j * HEAD_DIM, *v = a.v.value + j * HEAD_DIM;
            float score = dot(q, k, HEAD_DIM) / sqrtf(HEAD_DIM), top = fmaxf(a.lse[i], score);
            a.lse[i] = top + logf(expf(a.lse[i] - top) + expf(score - top));
            float p = expf(score - a.lse[i]); // the new key's share; the earlier ones keep 1 - p
            for (int c = 0; c < HEAD_DIM; c++) out[c] += p * (v[c] - out[c]);
        }
}

// With the final out and lse, each pair of a query and a key adds its own terms to the gradients.
// So here too the keys may come in any order. docs/tour.md derives the terms.
static void attend_backward(Attention a, Block b) {
    for (int i = 0; i < b.queries * b.heads; i++) {
        float *q = a.q.value + i * HEAD_DIM, *dout = a.out.grad + i * HEAD_DIM;
        float delta = dot(dout, a.out.value + i * HEAD_DIM, HEAD_DIM);
        for (int j = i % b.heads; j < b.keys * b.heads; j += b.heads) {
            if (b.key_positions[j / b.heads] > b.query_positions[i / b.heads]) continue;
            float *k = a.k.value + j * HEAD_DIM, *v = a.v.value + j * HEAD_DIM;
            float p = expf(dot(q, k, HEAD_DIM) / sqrtf(HEAD_DIM) - a.lse[i]);
            float ds = p * (dot(dout, v, HEAD_DIM) - delta) / sqrtf(HEAD_DIM);
            axpy(a.q.grad + i * HEAD_DIM, ds, k, HEAD_DIM);
            axpy(a.k.grad + j * HEAD_DIM, ds, q, HEAD_DIM);
            axpy(a.v.grad + j * HEAD_DIM, p, dout, HEAD_DIM);
        }
    }
}

// ---- The ring: queries stay where they are, and keys and values go round ----

// Sends x[rows][DIM] to the next rank, and replaces it with that of the previous rank.
static void pass_on(float *x) {
    int next = (rank + 1) % ranks, previous = (rank + ranks - 1) % ranks;
    MPI_Sendrecv_replace(x, rows * DIM, MPI_FLOAT, next, 0, previous, 0, MPI_COMM_WORLD,
                         MPI_STATUS_IGNORE);
}

// After the last step each rank has its own keys and values again, as the backward pass needs.
static void ring_forward(Attention a) {
    for (int step = 0; step < ranks; step++) {
        int owner = (rank + ranks - step) % ranks; // of the keys that this rank has now
        attend(a, (Block){HEADS, rows, rows, shard_of(rank), shard_of(owner)});
        pass_on(a.k.value);
        pass_on(a.v.value);
    }
}

// Every rank's queries add to a key's gradient, so that gradient travels with its key.
static void ring_backward(Attention a) {
    for (int step = 0; step < ranks; step++) {
        int owner = (rank + ranks - step) % ranks;
        attend_backward(a, (Block){HEADS, rows, rows, shard_of(rank), shard_of(owner)});
        pass_on(a.k.value);
        pass_on(a.v.value);
        pass_on(a.k.grad);
        pass_on(a.v.grad);
    }
}

// ---- Ulysses: ranks trade some tokens of all heads for all tokens of some heads ----

// Transposes x[height][width]. Each cell is the heads of one token that go to one rank.
static void transpose(float *x, int height, int width) {
    static float copy[SEQ_LEN * DIM];
    int cell = DIM / ranks;
    memcpy(copy, x, rows * DIM * sizeof *x);
    for (int i = 0; i < height; i++)
        for (int j = 0; j < width; j++)
            memcpy(x + (j * height + i) * cell, copy + (i * width + j) * cell, cell * sizeof *x);
}

// x[rows][HEADS][HEAD_DIM] becomes x[SEQ_LEN][HEADS / ranks][HEAD_DIM]. The all-to-all cuts x into
// equal pieces, and swaps piece r for the piece that rank r has for this rank.
static void to_heads(float *x) {
    transpose(x, rows, ranks); // what goes to each rank now lies in one piece
    MPI_Alltoall(MPI_IN_PLACE, 0, MPI_FLOAT, x, rows * DIM / ranks, MPI_FLOAT, MPI_COMM_WORLD);
}

static void to_tokens(float *x) {
    MPI_Alltoall(MPI_IN_PLACE, 0, MPI_FLOAT, x, rows * DIM / ranks, MPI_FLOAT, MPI_COMM_WORLD);
    transpose(x, ranks, rows);
}

// q, k, v and lse stay split by heads, as the backward pass needs them.
static void ulysses_forward(Attention a) {
    to_heads(a.q.value);
    to_heads(a.k.value);
    to_heads(a.v.value);
    attend(a, (Block){HEADS / ranks, SEQ_LEN, SEQ_LEN, positions, positions});
    to_tokens(a.out.value);
}

static void ulysses_backward(Attention a) {
    to_heads(a.out.value); // for delta
    to_heads(a.out.grad);
    attend_backward(a, (Block){HEADS / ranks, SEQ_LEN, SEQ_LEN, positions, positions});
    to_tokens(a.q.grad);
    to_tokens(a.k.grad);
    to_tokens(a.v.grad);
}

// ---- The model ----

typedef struct {
    Tensor attention_norm, wq, wk, wv, wo, ffn_norm, w_gate, w_up, w_down; // weights
    Tensor x, x_norm, mid, mid_norm, gate, up, hidden, y; // activations, from input x to output y
    Attention a;
} Layer;

static Layer layers[LAYERS];
static Tensor embedding, final_norm; // weights; the embedding is also the output matrix

static Tensor layer_forward(Layer *l, Tensor x) {
    l->x = x;
    l->x_norm = rms_norm(x, l->attention_norm);
    l->a = (Attention){linear(l->x_norm, l->wq), linear(l->x_norm, l->wk), linear(l->x_norm, l->wv),
                       new_tensor(rows, DIM), new_tensor(rows, HEADS).value};
    for (int i = 0; i < rows * HEADS; i++) l->a.lse[i] = -INFINITY;
    rope(l->a.q.value, 1);
    rope(l->a.k.value, 1);
    use_ring ? ring_forward(l->a) : ulysses_forward(l->a); // only this involves other ranks
    l->mid = linear(l->a.out, l->wo);
    axpy(l->mid.value, 1, x.value, rows * DIM); // the residual connection

    l->mid_norm = rms_norm(l->mid, l->ffn_norm);
    l->gate = linear(l->mid_norm, l->w_gate);
    l->up = linear(l->mid_norm, l->w_up);
    l->hidden = swiglu(l->gate, l->up);
    l->y = linear(l->hidden, l->w_down);
    axpy(l->y.value, 1, l->mid.value, rows * DIM);
    return l->y;
}

static void layer_backward(Layer *l) {
    axpy(l->mid.grad, 1, l->y.grad, rows * DIM);
    linear_backward(l->y, l->hidden, l->w_down);
    swiglu_backward(l->hidden, l->gate, l->up);
    linear_backward(l->up, l->mid_norm, l->w_up);
    linear_backward(l->gate, l->mid_norm, l->w_gate);
    rms_norm_backward(l->mid_norm, l->mid, l->ffn_norm);

    axpy(l->x.grad, 1, l->mid.grad, rows * DIM);
    linear_backward(l->mid, l->a.out, l->wo);
    use_ring ? ring_backward(l->a) : ulysses_backward(l->a);
    rope(l->a.k.grad, -1);
    rope(l->a.q.grad, -1);
    linear_backward(l->a.v, l->x_norm, l->wv);
    linear_backward(l->a.k, l->x_norm, l->wk);
    linear_backward(l->a.q, l->x_norm, l->wq);
    rms_norm_backward(l->x_norm, l->x, l->attention_norm);
}

// Returns this rank's part of the mean loss, and sets the logits' gradient. The mean is over the
// whole sequence. A row's target is the next token there, even if another rank has it as an input.
static double cross_entropy(Tensor logits, const uint8_t *tokens) {
    double loss = 0;
    for (int i = 0; i < rows; i++) {
        float *z = logits.value + i * VOCAB, *dz = logits.grad + i * VOCAB, top = z[0], total = 0;
        int target = tokens[shard_of(rank)[i] + 1];
        for (int j = 0; j < VOCAB; j++) top = fmaxf(top, z[j]);
        for (int j = 0; j < VOCAB; j++) total += expf(z[j] - top);
        for (int j = 0; j < VOCAB; j++) dz[j] = expf(z[j] - top) / total / SEQ_LEN;
        dz[target] -= 1.0f / SEQ_LEN;
        loss += (top + logf(total) - z[target]) / SEQ_LEN;
    }
    return loss;
}

// tokens is the whole sequence, and one more as the last target. Returns the loss.
static double forward_and_backward(const uint8_t *tokens) {
    memset(values + weight_count, 0, (used - weight_count) * sizeof(float));
    memset(grads, 0, used * sizeof(float));
    used = weight_count; // the last step's activations are no longer needed

    Tensor embedded = new_tensor(rows, DIM), x = embedded;
    for (int i = 0; i < rows; i++)
        axpy(embedded.value + i * DIM, 1, embedding.value + tokens[shard_of(rank)[i]] * DIM, DIM);
    for (int l = 0; l < LAYERS; l++) x = layer_forward(&layers[l], x);
    Tensor normed = rms_norm(x, final_norm), logits = linear(normed, embedding);
    double loss = cross_entropy(logits, tokens);

    linear_backward(logits, normed, embedding);
    rms_norm_backward(normed, x, final_norm);
    for (int l = LAYERS - 1; l >= 0; l--) layer_backward(&layers[l]);
    for (int i = 0; i < rows; i++)
        axpy(embedding.grad + tokens[shard_of(rank)[i]] * DIM, 1, embedded.grad + i * DIM, DIM);

    // The loss and the weights' gradients are sums over tokens, and each rank has a part of them.
    MPI_Allreduce(MPI_IN_PLACE, &loss, 1, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD);
    MPI_Allreduce(MPI_IN_PLACE, grads, weight_count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
    return loss;
}

// ---- AdamW. Every rank makes the same update, so all keep the same weights. ----

static float weight_decay[ROOM], adam_mean[ROOM], adam_variance[ROOM];

// The rate rises linearly to 3e-3, and then falls along half a cosine to a tenth of that.
static void update(int step, int steps) {
    int warmup = steps < 1000 ? steps / 10 : 100;
    double progress = (double)(step - warmup) / (steps - warmup);
    double lr = 3e-3 * (step <= warmup ? 1.0 * step / warmup : 0.55 + 0.45 * cos(M_PI * progress));
    double squares = 0;
    for (int i = 0; i < weight_count; i++) squares += grads[i] * grads[i];
    double clip = fmin(1, 1 / (sqrt(squares) + 1e-6)); // limits the gradient's norm to 1
    double mean_bias = 1 - pow(0.9, step), variance_bias = 1 - pow(0.95, step);
    for (int i = 0; i < weight_count; i++) {
        double g = clip * grads[i];
        adam_mean[i] = 0.9 * adam_mean[i] + 0.1 * g;
        adam_variance[i] = 0.95 * adam_variance[i] + 0.05 * g * g;
        double change = adam_mean[i] / mean_bias / (sqrt(adam_variance[i] / variance_bias) + 1e-8);
        values[i] -= lr * (change + weight_decay[i] * values[i]);
    }
}

// ---- Setting up ----

// The SplitMix64 hash. Every rank draws the same numbers from it, and so does the real trainer.
static uint64_t random_bits(uint64_t key, uint64_t counter) {
    uint64_t x = key + (counter + 1) * 0x9e3779b97f4a7c15u;
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9u;
    x = (x ^ x >> 27) * 0x94d049bb133111ebu;
    return x ^ x >> 31;
}

// A norm's weight is ones. A matrix has a deviation of 0.02, from sums of four uniform numbers.
static Tensor new_weight(int height, int width) {
    static int count;
    uint64_t key = random_bits(0, count++);
    for (int i = 0; i < height * width; i++, weight_count++) {
        int sum = -2 * 0xffff;
        for (int shift = 0; shift < 64; shift += 16) sum += random_bits(key, i) >> shift & 0xffff;
        values[weight_count] = height == 1 ? 1 : 0.02f * (sum * (sqrtf(3) / 0x10000));
        weight_decay[weight_count] = height == 1 ? 0 : 0.1f;
    }
    return new_tensor(height, width);
}

static void build_model(void) {
    embedding = new_weight(VOCAB, DIM);
    for (Layer *l = layers; l < layers + LAYERS; l++) {
        l->attention_norm = new_weight(1, DIM);
        l->wq = new_weight(DIM, DIM);
        l->wk = new_weight(DIM, DIM);
        l->wv = new_weight(DIM, DIM);
        l->wo = new_weight(DIM, DIM);
        l->ffn_norm = new_weight(1, DIM);
        l->w_gate = new_weight(FFN, DIM);
        l->w_up = new_weight(FFN, DIM);
        l->w_down = new_weight(DIM, FFN);
    }
    final_norm = new_weight(1, DIM);
}

// Ends the run if any rank finds that something does not hold.
static void require(int holds, const char *message) {
    MPI_Allreduce(MPI_IN_PLACE, &holds, 1, MPI_INT, MPI_LAND, MPI_COMM_WORLD);
    if (holds) return;
    if (rank == 0) fprintf(stderr, "error: %s\n", message);
    MPI_Finalize();
    exit(2);
}

// Reads up to `most` bytes, and returns how many. Like the real trainer, it drops what Windows
// editors add: a byte order mark, and a CR before each LF.
static int read_text(uint8_t *text, int most, const char *path) {
    FILE *file = fopen(path, "rb");
    require(file != NULL, "cannot open TEXT; give the path of a text file");
    int size = 0;
    for (int c = getc(file), count = 1; size < most && c != EOF; c = getc(file), count++) {
        if (c == '\n' && size > 0 && text[size - 1] == '\r') size--;
        text[size++] = c;
        if (count == 3 && size == 3 && !memcmp(text, "\xef\xbb\xbf", 3)) size = 0;
    }
    fclose(file);
    require(size > SEQ_LEN && !memchr(text, 0, size), "TEXT must be a text of over 128 bytes");
    return size;
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    require(argc == 4, "usage: mpirun -np 4 ./train_mini TEXT ring|ulysses STEPS");
    char *end;
    long steps = strtol(argv[3], &end, 10);
    use_ring = !strcmp(argv[2], "ring");
    require(!*end && steps >= 1 && steps <= 100000, "STEPS must be from 1 to 100000");
    require(use_ring || !strcmp(argv[2], "ulysses"), "the method must be ring or ulysses");
    require((use_ring ? SEQ_LEN : HEADS) % ranks == 0, "-np must divide 128 (ring) or 4 (ulysses)");
    static uint8_t text[100001 * SEQ_LEN]; // the longest run reads no further
    int sequences = (read_text(text, sizeof text, argv[1]) - 1) / SEQ_LEN;

    rows = SEQ_LEN / ranks;
    for (int i = 0; i < SEQ_LEN; i++) positions[i] = i;
    build_model();
    for (int step = 1; step <= steps; step++) {
        double loss = forward_and_backward(text + (step - 1) % sequences * SEQ_LEN);
        update(step, steps);
        if (rank == 0) printf("step %d | loss %.7f\n", step, loss);
    }
    MPI_Finalize();
}
