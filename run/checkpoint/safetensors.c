#include "run/checkpoint/safetensors.h"

#include <inttypes.h>
#include <sys/mman.h>

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "the format is little-endian");

// ---- Parsing ----

// Element i of an array of sizes, or -1.
static int64_t size_at(const json_t *array, size_t i) {
    const json_t *size = json_array_get(array, i);
    return json_is_integer(size) ? json_integer_value(size) : -1;
}

static const char *parse_entry(StoredTensor *t, const json_t *entry, Bytes data) {
    const json_t *shape = json_object_get(entry, "shape");
    const json_t *offsets = json_object_get(entry, "data_offsets");
    static const char *const dtypes[] = {"\"F32\"", "\"BF16\"", "\"F16\""}; // in Dtype's order
    Text dtype = show(json_object_get(entry, "dtype"));
    for (t->dtype = DTYPE_F32; strcmp(dtype.text, dtypes[t->dtype]) != 0; t->dtype++)
        if (t->dtype == DTYPE_F16)
            return problem("has dtype %s; only F32, BF16 and F16 work", dtype.text);

    t->is_vector = json_array_size(shape) == 1;
    t->rows = t->is_vector ? 1 : size_at(shape, 0);
    t->cols = size_at(shape, t->is_vector ? 0 : 1);
    if (json_array_size(shape) > 2 || t->rows < 1 || t->cols < 1)
        return problem("has shape %s, which is no vector or matrix", show(shape).text);
    int64_t bytes = t->dtype == DTYPE_F32 ? 4 : 2;
    if (__builtin_mul_overflow(bytes, t->rows, &bytes) ||
        __builtin_mul_overflow(bytes, t->cols, &bytes))
        return problem("has shape %s, whose size overflows", show(shape).text);

    int64_t begin = size_at(offsets, 0), end = size_at(offsets, 1);
    if (json_array_size(offsets) != 2 || begin < 0 || end < begin || end - begin != bytes)
        return problem("has data_offsets %s, but its shape takes %" PRId64 " bytes",
                       show(offsets).text, bytes);
    if ((uint64_t)end > data.size)
        return problem("ends at byte %" PRId64 " of %zu: the file is cut short; get it again", end,
                       data.size);
    t->bytes = (Bytes){data.data + begin, bytes};
    return NULL;
}

static int by_place(const void *a, const void *b) {
    const StoredTensor *x = a, *y = b;
    if (x->bytes.data == y->bytes.data) return 0;
    return x->bytes.data < y->bytes.data ? -1 : 1;
}

// tensors: [json_object_size(header)]. They must cover the data exactly.
static const char *parse_entries(StoredTensor *tensors, json_t *header, Bytes data) {
    int count = 0;
    const char *name;
    json_t *entry;
    json_object_foreach(header, name, entry) {
        StoredTensor *t = &tensors[count++];
        bool fits = snprintf(t->name, sizeof t->name, "%s", name) < (int)sizeof t->name;
        const char *error = fits ? parse_entry(t, entry, data) : "has too long a name";
        if (error) return problem("tensor %s %s", t->name, error);
    }
    qsort(tensors, count, sizeof *tensors, by_place);
    size_t at = 0;
    for (int i = 0; i < count; i++) {
        if (tensors[i].bytes.data != data.data + at)
            return problem("tensor %s overlaps another, or follows a hole", tensors[i].name);
        at += tensors[i].bytes.size;
    }
    return at == data.size ? NULL : problem("%zu bytes follow its last tensor", data.size - at);
}

const char *safetensors_parse(Safetensors *s, Bytes file) {
    uint64_t length;
    if (file.size < 8) return "it is empty or cut short; get it again";
    memcpy(&length, file.data, 8);
    if (length > file.size - 8) {
        if (file_disguise(file)) return problem("it %s", file_disguise(file));
        return problem("its header claims %" PRIu64 " bytes of %zu: it is cut short, or is no "
                       "safetensors file; get it again",
                       length, file.size);
    }
    json_t *header;
    const char *error = object_parse(&header, (Bytes){file.data + 8, length});
    if (error) return problem("in its header: %s", error);
    json_object_del(header, "__metadata__");
    int count = json_object_size(header);
    s->tensors = host_resize(s->tensors, s->count + count, sizeof *s->tensors);
    Bytes data = {file.data + 8 + length, file.size - 8 - length};
    error = parse_entries(s->tensors + s->count, header, data);
    if (!error) s->count += count;
    json_decref(header);
    return error;
}

const char *safetensors_open(Safetensors *s, const char *path) {
    Bytes *file = &APPEND(s->files, s->file_count);
    return file_map(file, path) ?: safetensors_parse(s, *file);
}

void safetensors_close(Safetensors *s) {
    for (int i = 0; i < s->file_count; i++) file_unmap(s->files[i]);
    free(s->files);
    free(s->tensors);
    *s = (Safetensors){0};
}

void safetensors_forget(const Safetensors *s) {
    for (int i = 0; i < s->file_count; i++)
        madvise(s->files[i].data, s->files[i].size, MADV_DONTNEED);
}

// ---- Loading ----

StoredTensor *safetensors_find(const Safetensors *s, const char *name) {
    for (int i = 0; i < s->count; i++)
        if (!strcmp(s->tensors[i].name, name)) return &s->tensors[i];
    return NULL;
}

// 1 bit of sign, 5 of exponent and 10 of fraction.
static float from_f16(uint16_t bits) {
    int exponent = bits >> 10 & 31, fraction = bits & 1023;
    float size = (1024 + fraction) * 0x1p-25f * (1u << exponent);
    if (exponent == 0) size = fraction * 0x1p-24f;
    if (exponent == 31) size = fraction ? NAN : INFINITY;
    return bits >> 15 ? -size : size;
}

void safetensors_read(float *out, const StoredTensor *tensor, size_t first, size_t count) {
    if (tensor->dtype == DTYPE_F32) memcpy(out, tensor->bytes.data + 4 * first, 4 * count);
    for (size_t i = 0; tensor->dtype != DTYPE_F32 && i < count; i++) {
        uint16_t bits;
        memcpy(&bits, tensor->bytes.data + 2 * (first + i), 2);
        uint32_t widened = (uint32_t)bits << 16; // a bf16 is the upper half of a float
        memcpy(out + i, &widened, sizeof *out);
        if (tensor->dtype == DTYPE_F16) out[i] = from_f16(bits);
    }
}

static json_t *shape_json(bool is_vector, json_int_t rows, json_int_t cols) {
    return is_vector ? json_pack("[I]", cols) : json_pack("[II]", rows, cols);
}

const StoredTensor *safetensors_require(const Safetensors *s, const Tensor *wanted,
                                        const char *source) {
    const StoredTensor *t = safetensors_find(s, wanted->name);
    if (!t) refuse("%s lacks the tensor %s, which its config calls for", source, wanted->name);
    if (t->is_vector == is_matrix(wanted->kind) || t->rows != wanted->rows ||
        t->cols != wanted->cols)
        refuse("%s has the tensor %s in shape %s, but its config calls for %s", source, t->name,
               show(shape_json(t->is_vector, t->rows, t->cols)).text,
               show(shape_json(!is_matrix(wanted->kind), wanted->rows, wanted->cols)).text);
    return t;
}

void safetensors_load(Params *params, State state, const Tensor *t, const Safetensors *s,
                      const char *source, bool only_finite) {
    static float piece[PIECE];
    const StoredTensor *stored = world.rank == 0 ? safetensors_require(s, t, source) : NULL;
    for (size_t at = 0, size = (size_t)t->rows * t->cols; at < size; at += PIECE) {
        size_t count = MIN(size - at, PIECE);
        if (stored) safetensors_read(piece, stored, at, count);
        safetensors_forget(s);
        for (size_t i = 0; stored && only_finite && i < count; i++)
            if (!isfinite(piece[i]))
                refuse("%s has %g at element %zu of the tensor %s; use an intact copy", source,
                       piece[i], at + i, t->name);
        ranks_broadcast(piece, count * sizeof(float));
        params_write(params, piece, state, t, at, count);
    }
}

// ---- Saving ----

static bool write_header(FILE *file, const Tensor *tensors, int count) {
    json_t *header = json_pack("{s:{s:s}}", "__metadata__", "format", "pt");
    json_int_t begin = 0;
    for (const Tensor *t = tensors; t < tensors + count; t++) {
        json_int_t end = begin + (json_int_t)t->rows * t->cols * 4;
        json_t *entry = json_pack("{s:s, s:o, s:[II]}", "dtype", "F32", "shape",
                                  shape_json(!is_matrix(t->kind), t->rows, t->cols), "data_offsets",
                                  begin, end);
        if (json_object_set_new(header, t->name, entry)) crash("out of host memory in a save");
        begin = end;
    }
    char *text = json_dumps(header, JSON_COMPACT);
    if (!text) crash("out of host memory in a save");
    uint64_t length = round_up(strlen(text), 8); // spaces align the data
    bool written = fwrite(&length, 8, 1, file) == 1 && fprintf(file, "%-*s", (int)length, text) > 0;
    free(text);
    json_decref(header);
    return written;
}

const char *safetensors_save(const char *path, const Params *params, State state,
                             const Tensor *tensors, int count, const char *error) {
    FILE *file = error ? NULL : fopen(path, "wb");
    error = error ?: os_problem(!file || !write_header(file, tensors, count));
    static float piece[PIECE];
    for (const Tensor *t = tensors; t < tensors + count; t++)
        for (size_t at = 0, size = (size_t)t->rows * t->cols; at < size; at += PIECE) {
            size_t n = MIN(size - at, PIECE);
            params_read(params, piece, state, t, at, n);
            error = error ?: os_problem(fwrite(piece, sizeof(float), n, file) != n);
        }
    const char *at_end = file_finish(file, true);
    return error ?: at_end;
}
