// The safetensors format: a 64-bit length, that much JSON, then the tensors end to end.
#pragma once
#include "backend/host/disk.h"
#include "model/params.h"

typedef enum { DTYPE_F32, DTYPE_BF16, DTYPE_F16 } Dtype;

typedef struct {
    char name[128];
    Dtype dtype;
    bool is_vector; // [cols], and rows is 1
    int64_t rows, cols;
    Bytes bytes; // inside the file, at any alignment
} StoredTensor;

// The tensors of one file, or of all the files of a model. Starts as {0}.
typedef struct {
    StoredTensor *tensors;
    int count;
    Bytes *files;
    int file_count;
} Safetensors;

// These add a file's tensors to `s` and return NULL, or a problem. Only the first touches a disk.
const char *safetensors_open(Safetensors *s, const char *path);
const char *safetensors_parse(Safetensors *s, Bytes file);
// Unmaps the pages that were read, to keep memory low. Reading them again still works.
void safetensors_forget(const Safetensors *s);
void safetensors_close(Safetensors *s);

StoredTensor *safetensors_find(const Safetensors *s, const char *name); // or NULL
void safetensors_read(float *out, const StoredTensor *tensor, size_t first, size_t count);

// Loading is collective, from the `s` of rank 0, and refuses missing or misshapen tensors.
// Saving is collective too, as in checkpoint_save.
void safetensors_load(Params *params, State state, const Tensor *t, const Safetensors *s,
                      const char *source, bool only_finite);
const char *safetensors_save(const char *path, const Params *params, State state,
                             const Tensor *tensors, int count, const char *error);

// The stored form of `wanted`. Refuses one that `source` lacks, or has in another shape.
const StoredTensor *safetensors_require(const Safetensors *s, const Tensor *wanted,
                                        const char *source);
