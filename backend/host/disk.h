// Paths, whole files and JSON. What is written here is on the disk when the call returns.
// Functions that return text return NULL or a problem.
#pragma once
#include <jansson.h>
#include <sys/stat.h>

#include "backend/host/ranks.h"

typedef struct {
    uint8_t *data;
    size_t size;
} Bytes;

typedef struct {
    char **paths;
    int count;
} Paths;

Text path_in(const char *folder, const char *name);
bool path_exists(const char *path);            // a link to nowhere exists too
Text file_identity(const struct stat *status); // equal for two names of one file
bool starts_with(Bytes bytes, const char *start);
Bytes without_bom(Bytes text);
void paths_free(Paths list);

const char *file_map(Bytes *bytes, const char *path);
void file_unmap(Bytes bytes);
// Reads up to part->size bytes from `offset` on. The status is the file's after that.
const char *file_read(Bytes *part, struct stat *status, const char *path, int64_t offset);
const char *file_checksum(uint64_t *sum, const char *path);
const char *file_disguise(Bytes bytes); // a well-known kind that nothing here reads: "is a ..."
const char *object_parse(json_t **object, Bytes text);
const char *object_read(json_t **object, const char *path);

const char *file_write(const char *path, Bytes bytes);
const char *object_write(const char *path, const json_t *object);
const char *object_append(FILE *file, json_t *object); // as one line, flushed but not synced
const char *file_finish(FILE *file, bool written);     // syncs and closes
const char *sync_folder(const char *path);             // makes new and changed names last
const char *rename_synced(const char *from, const char *to, const char *folder);
const char *make_folders(const char *path);  // like mkdir -p
const char *remove_folder(const char *path); // like rm -rf

// The sum of random_bits(word, index) over 8-byte words. A change to one word always changes it.
uint64_t checksum(Bytes bytes, uint64_t first_index);
json_int_t whole_value(const json_t *value); // of 8 or 8.0; 0 for anything but a whole number
json_t *hash_json(uint64_t hash);            // as 16 hex digits, which no JSON reader rounds
Text show(const json_t *value);              // for a message; a missing value looks like null
