#include "backend/host/disk.h"

#include <errno.h>
#include <fcntl.h>
#include <ftw.h>
#include <inttypes.h>
#include <sys/mman.h>
#include <unistd.h>

enum { MAX_JSON_BYTES = 100000000 }; // the limit of a safetensors header

Text path_in(const char *folder, const char *name) {
    Text path = text_of("%s/%s", folder, name);
    if (strlen(path.text) >= PATH_MAX)
        refuse("the path of %s in %.200s... is too long; use a shorter one", name, folder);
    return path;
}

bool path_exists(const char *path) {
    struct stat status;
    return lstat(path, &status) == 0;
}

Text file_identity(const struct stat *status) {
    return text_of("%ju %ju", (uintmax_t)status->st_dev, (uintmax_t)status->st_ino);
}

bool starts_with(Bytes bytes, const char *start) {
    return bytes.size >= strlen(start) && !memcmp(bytes.data, start, strlen(start));
}

Bytes without_bom(Bytes text) {
    return starts_with(text, "\xef\xbb\xbf") ? (Bytes){text.data + 3, text.size - 3} : text;
}

void paths_free(Paths list) {
    for (int i = 0; i < list.count; i++) free(list.paths[i]);
    free(list.paths);
}

// ---- Reading ----

const char *file_map(Bytes *bytes, const char *path) {
    *bytes = (Bytes){0};
    int file = open(path, O_RDONLY | O_NONBLOCK); // opening a pipe must not wait
    if (file < 0) return strerror(errno);
    struct stat status;
    const char *error = NULL;
    if (fstat(file, &status) || !S_ISREG(status.st_mode)) {
        error = "it is not a regular file";
    } else if (status.st_size > 0) {
        void *data = mmap(NULL, status.st_size, PROT_READ, MAP_PRIVATE, file, 0);
        error = os_problem(data == MAP_FAILED);
        if (!error) *bytes = (Bytes){data, status.st_size};
    }
    close(file);
    return error;
}

void file_unmap(Bytes bytes) {
    if (bytes.size) munmap(bytes.data, bytes.size);
}

const char *file_read(Bytes *part, struct stat *status, const char *path, int64_t offset) {
    int file = open(path, O_RDONLY | O_NONBLOCK);
    if (file < 0) return strerror(errno);
    size_t done = 0;
    ssize_t some;
    do {
        some = pread(file, part->data + done, part->size - done, offset + done);
        if (some > 0) done += some;
    } while (some > 0);
    const char *error = os_problem(some < 0 || fstat(file, status));
    part->size = done;
    close(file);
    return error;
}

uint64_t checksum(Bytes bytes, uint64_t first_index) {
    uint64_t sum = 0, word;
    size_t words = bytes.size / 8, rest = bytes.size % 8;
    for (size_t i = 0; i < words; i++) {
        memcpy(&word, bytes.data + 8 * i, 8);
        sum += random_bits(word, first_index + i);
    }
    if (rest == 0) return sum;
    word = (uint64_t)rest << 56; // or else trailing zeros would not count
    memcpy(&word, bytes.data + 8 * words, rest);
    return sum + random_bits(word, first_index + words);
}

const char *file_checksum(uint64_t *sum, const char *path) {
    FILE *file = fopen(path, "rb");
    if (!file) return strerror(errno);
    static uint8_t block[1 << 20];
    *sum = 0;
    for (size_t at = 0; !feof(file) && !ferror(file);) {
        size_t size = fread(block, 1, sizeof block, file);
        *sum += checksum((Bytes){block, size}, at / 8);
        at += size;
    }
    const char *error = os_problem(ferror(file));
    fclose(file);
    return error;
}

const char *file_disguise(Bytes bytes) {
    static const char *const kinds[][2] = {
        {"version https://git-lfs", "is a Git LFS pointer; fetch the file with git lfs pull"},
        {"\x1f\x8b\x08", "is a gzip file; unpack it, or give packed text to %s"},
        {"\x28\xb5\x2f\xfd", "is a zstd file; unpack it, or give packed text to %s"},
        {"\xfd\x37zXZ", "is an xz file; unpack it, or give packed text to %s"},
        {"BZh91AY", "is a bzip2 file; unpack it, or give packed text to %s"},
        {"PK\x03\x04", "is a zip file, as .npz and PyTorch files are; unpack it, or save tokens "
                       "with numpy.save and a model with save_pretrained"},
        {"PAR1\x15", "is a Parquet file; make shards of its text with %s"},
        {"ARROW1", "is an Arrow file; make shards of its text with %s"},
        {"%PDF-", "is a PDF file; extract its text first"},
    };
    for (int i = 0; i < COUNT(kinds); i++)
        if (starts_with(bytes, kinds[i][0])) return problem(kinds[i][1], prepare_command());
    return NULL;
}

const char *object_parse(json_t **object, Bytes text) {
    *object = NULL;
    if (text.size == 0) return "it is empty";
    if (file_disguise(text)) return problem("it %s", file_disguise(text));
    if (text.size > MAX_JSON_BYTES) return "it has more than 100 MB of JSON";
    if (starts_with(text, "\xff\xfe") || starts_with(text, "\xfe\xff"))
        return "it is UTF-16 or UTF-32; save it as UTF-8";
    json_error_t error;
    json_t *value = json_loadb((char *)text.data, text.size, JSON_REJECT_DUPLICATES, &error);
    for (char *c = error.text; *c; c++)
        if ((uint8_t)*c > '~') *c = '?'; // it may be invisible
    if (!value)
        return problem("bad JSON in line %d, column %d: %s", error.line, error.column, error.text);
    if (!json_is_object(value)) {
        json_decref(value);
        return "its JSON is not an object";
    }
    *object = value;
    return NULL;
}

const char *object_read(json_t **object, const char *path) {
    *object = NULL;
    Bytes text;
    const char *error = file_map(&text, path) ?: object_parse(object, without_bom(text));
    file_unmap(text);
    return error;
}

// ---- Writing ----

const char *file_finish(FILE *file, bool written) {
    const char *error = os_problem(!file || !written || fflush(file) || fsync(fileno(file)));
    return file && fclose(file) && !error ? strerror(errno) : error;
}

const char *file_write(const char *path, Bytes bytes) {
    FILE *file = fopen(path, "wb");
    return file_finish(file, file && fwrite(bytes.data, 1, bytes.size, file) == bytes.size);
}

// Jansson writes 0.1 as 0.10000000000000001, so ask for fewer digits where they lose nothing.
static char *json_text(const json_t *value, size_t flags) {
    for (int digits = 15;; digits++) {
        char *text = json_dumps(value, flags | JSON_ENCODE_ANY | JSON_REAL_PRECISION(digits));
        if (!text) crash("out of host memory while writing JSON");
        json_t *again = json_loads(text, JSON_DECODE_ANY, NULL);
        bool exact = json_equal(value, again);
        json_decref(again);
        if (exact || digits == 17) return text;
        free(text);
    }
}

const char *object_write(const char *path, const json_t *object) {
    char *text = json_text(object, JSON_INDENT(2));
    FILE *file = fopen(path, "w");
    const char *error = file_finish(file, file && fprintf(file, "%s\n", text) > 0);
    free(text);
    return error;
}

// Each value is written apart, so that one which needs 17 digits does not lengthen the others.
const char *object_append(FILE *file, json_t *object) {
    const char *key, *before = "{";
    json_t *value;
    json_object_foreach(object, key, value) {
        char *text = json_text(value, 0);
        fprintf(file, "%s\"%s\": %s", before, key, text);
        free(text);
        before = ", ";
    }
    fputs("}\n", file);
    return os_problem(fflush(file) || ferror(file));
}

json_int_t whole_value(const json_t *value) {
    double x = json_real_value(value);
    return json_is_real(value) && x == floor(x) && fabs(x) < 0x1p62 ? (json_int_t)x
                                                                    : json_integer_value(value);
}

json_t *hash_json(uint64_t hash) { return json_sprintf("%016" PRIx64, hash); }

Text show(const json_t *value) {
    char *text = json_text(value ?: json_null(), JSON_ENSURE_ASCII);
    Text shown = text_of("%.600s", text);
    free(text);
    return shown;
}

const char *sync_folder(const char *path) {
    int folder = open(path, O_RDONLY | O_DIRECTORY);
    if (folder < 0) return strerror(errno);
    const char *error = os_problem(fsync(folder) && errno != EINVAL); // some file systems cannot
    close(folder);
    return error;
}

const char *rename_synced(const char *from, const char *to, const char *folder) {
    return os_problem(rename(from, to)) ?: sync_folder(folder);
}

const char *make_folders(const char *path) {
    Text prefix = path_in(path, "");
    for (char *end = strchr(prefix.text + 1, '/'); end; end = strchr(end + 1, '/')) {
        *end = '\0';
        if (!path_exists(prefix.text) && mkdir(prefix.text, 0777) && errno != EEXIST)
            return strerror(errno);
        *end = '/';
    }
    return NULL;
}

static int remove_entry(const char *path, const struct stat *status, int kind, struct FTW *place) {
    (void)status;
    (void)kind;
    (void)place;
    return remove(path);
}

const char *remove_folder(const char *path) {
    return os_problem(path_exists(path) && nftw(path, remove_entry, 8, FTW_DEPTH | FTW_PHYS));
}
