// A token that is new to a model needs a row in the embedding and the head. So does one whose row
// is almost zero, as base models leave those of their chat tokens: each RMSNorm would blow that
// row's gradient up. Such rows start at the mean row, which makes their tokens merely unlikely.
#include "run/checkpoint/checkpoint.h"

static const char *const MATRICES[] = {EMBEDDING_TENSOR, HEAD_TENSOR};

static int by_size(const void *a, const void *b) {
    float x = *(const float *)a, y = *(const float *)b;
    if (x == y) return 0;
    return x < y ? -1 : 1;
}

static float median(const float *values, size_t count) {
    float *sorted = memcpy(host_alloc(count, sizeof *sorted), values, count * sizeof *sorted);
    qsort(sorted, count, sizeof *sorted, by_size);
    float middle = sorted[count / 2];
    free(sorted);
    return middle;
}

// Fills mean[cols] and norms[rows].
static void measure(float *mean, float *norms, const Safetensors *s, const StoredTensor *t) {
    double *sums = host_alloc(t->cols, sizeof *sums);
    float *row = host_alloc(t->cols, sizeof *row);
    for (int64_t i = 0; i < t->rows; i++) {
        safetensors_read(row, t, i * t->cols, t->cols);
        double squares = 0;
        for (int64_t j = 0; j < t->cols; j++) {
            sums[j] += row[j];
            squares += (double)row[j] * row[j];
        }
        norms[i] = sqrt(squares);
        if (i % 1024 == 0) safetensors_forget(s);
    }
    for (int64_t j = 0; j < t->cols; j++) mean[j] = sums[j] / t->rows;
    free(sums);
    free(row);
}

json_t *fresh_rows_find(Pretrained *source, json_t *suspects) {
    Safetensors s = pretrained_weights(source);
    int stored = source->config.vocab;
    float *norms = host_alloc(stored, sizeof *norms);
    json_t *untrained = json_object(), *value;
    for (int m = 0; m < (source->config.tied ? 1 : 2); m++) {
        FreshRows rows = {host_alloc(source->config.dim, sizeof(float)),
                          host_alloc(source->rows, sizeof(bool))};
        measure(rows.mean, norms, &s, safetensors_find(&s, MATRICES[m]));
        float least = median(norms, stored) / 1000;
        const char *name;
        json_object_foreach(suspects, name, value) {
            json_int_t id = json_integer_value(value);
            if (id < 0 || id >= stored || !(norms[id] < least)) continue;
            rows.fresh[id] = true;
            json_object_set(untrained, name, value);
        }
        for (int id = stored; id < source->rows; id++) rows.fresh[id] = true;
        source->fresh[m] = rows;
    }
    free(norms);
    safetensors_close(&s);
    return untrained;
}

// Rank 0 comes with the rows, and the others get room for them.
static void write_rows(Params *params, const Tensor *t, FreshRows rows) {
    if (!ranks_any(rows.mean)) return;
    if (!rows.mean)
        rows = (FreshRows){host_alloc(t->cols, sizeof(float)), host_alloc(t->rows, sizeof(bool))};
    ranks_broadcast(rows.mean, t->cols * sizeof(float));
    ranks_broadcast(rows.fresh, t->rows * sizeof(bool));
    for (size_t id = 0; id < (size_t)t->rows; id++)
        if (rows.fresh[id]) params_write(params, rows.mean, MASTER, t, id * t->cols, t->cols);
    free(rows.mean);
    free(rows.fresh);
}

void fresh_rows_write(Params *params, const Pretrained *source) {
    for (int m = 0; m < COUNT(MATRICES); m++)
        for (const Tensor *t = params->tensors; t < params->tensors + params->tensor_count; t++) {
            if (strcmp(t->name, MATRICES[m]) != 0) continue;
            write_rows(params, t, source->fresh[m]);
            break;
        }
}
