#include "runtime/disk.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "runtime/ranks.h"

enum { MAX_JSON_BYTES = 100000000 }; // the limit of a safetensors header

Path path_in(const char *folder, const char *name) {
    Path path;
    if (snprintf(path.text, sizeof path.text, "%s/%s", folder, name) >= (int)sizeof path.text)
        refuse("the path of %s in %.200s... is too long; use a shorter one", name, folder);
    return path;
}

bool path_exists(const char *path) {
    struct stat status;
    return lstat(path, &status) == 0;
}

const char *problem(const char *format, ...) {
    static char line[2048];
    char draft[sizeof line]; // an argument may be the previous line
    va_list args;
    va_start(args, format);
    vsnprintf(draft, sizeof draft, format, args);
    va_end(args);
    for (char *c = draft; *c; c++)
        if ((unsigned char)*c < ' ') *c = '?'; // a name out of a file may hold anything
    return memcpy(line, draft, sizeof line);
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
        if (data == MAP_FAILED)
            error = strerror(errno);
        else
            *bytes = (Bytes){data, status.st_size};
    }
    close(file);
    return error;
}

void file_unmap(Bytes bytes) {
    if (bytes.size) munmap(bytes.data, bytes.size);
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
    for (size_t at = 0, size; (size = fread(block, 1, sizeof block, file)); at += size)
        *sum += checksum((Bytes){block, size}, at / 8);
    const char *error = ferror(file) ? strerror(errno) : NULL;
    fclose(file);
    return error;
}

const char *file_disguise(Bytes bytes) {
    static const char *const kinds[][2] = {
        {"version https://git-lfs", "it is a Git LFS pointer; fetch the file with git lfs pull"},
        {"\x1f\x8b\x08", "it is compressed with gzip; unpack it with gunzip"},
        {"PAR1", "it is a Parquet table, not part of a model"},
        {"PK\x03\x04", "it is a zip or PyTorch archive; save the model with save_pretrained"},
        {"GGUF", "it is a GGUF file; download the model's safetensors instead"},
    };
    for (int i = 0; i < COUNT(kinds); i++) {
        size_t length = strlen(kinds[i][0]);
        if (bytes.size >= length && !memcmp(bytes.data, kinds[i][0], length)) return kinds[i][1];
    }
    return NULL;
}

const char *object_parse(json_t **object, Bytes text) {
    *object = NULL;
    if (text.size == 0) return "it is empty";
    if (file_disguise(text)) return file_disguise(text);
    if (text.size > MAX_JSON_BYTES) return "it has more than 100 MB of JSON";
    json_error_t error;
    json_t *value = json_loadb((char *)text.data, text.size, JSON_REJECT_DUPLICATES, &error);
    if (!value) return problem("bad JSON in line %d: %s", error.line, error.text);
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
    const char *error = file_map(&text, path);
    if (!error) error = object_parse(object, text);
    file_unmap(text);
    return error;
}

// ---- Writing ----

bool file_finish(FILE *file, bool written) {
    if (!file) return false;
    written = written && fflush(file) == 0 && fsync(fileno(file)) == 0;
    int cause = errno;
    bool closed = fclose(file) == 0;
    if (!written) errno = cause;
    return written && closed;
}

bool file_write(const char *path, Bytes bytes) {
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

bool object_write(const char *path, const json_t *object) {
    char *text = json_text(object, JSON_INDENT(2));
    FILE *file = fopen(path, "w");
    bool written = file_finish(file, file && fprintf(file, "%s\n", text) > 0);
    free(text);
    return written;
}

json_t *hash_json(uint64_t hash) { return json_sprintf("%016" PRIx64, hash); }

Shown show(const json_t *value) {
    Shown shown;
    char *text = json_text(value ? value : json_null(), JSON_ENSURE_ASCII);
    snprintf(shown.text, sizeof shown.text, "%s", text);
    free(text);
    return shown;
}

bool folder_sync(const char *path) {
    int folder = open(path, O_RDONLY | O_DIRECTORY);
    if (folder < 0) return false;
    bool synced = fsync(folder) == 0 || errno == EINVAL; // some file systems have no such thing
    close(folder);
    return synced;
}

bool folder_make(const char *path) {
    Path prefix = path_in(path, "");
    for (char *end = prefix.text; (end = strchr(end + 1, '/')); *end = '/') {
        *end = '\0';
        if (!path_exists(prefix.text) && mkdir(prefix.text, 0777) && errno != EEXIST) return false;
    }
    return true;
}

bool folder_remove(const char *path) {
    int descriptor = open(path, O_RDONLY | O_DIRECTORY | O_NOFOLLOW);
    DIR *folder = descriptor < 0 ? NULL : fdopendir(descriptor);
    if (!folder) return errno == ENOENT;
    for (struct dirent *entry; (entry = readdir(folder));)
        unlinkat(descriptor, entry->d_name, 0); // rmdir reports whatever stays
    closedir(folder);
    return rmdir(path) == 0;
}
