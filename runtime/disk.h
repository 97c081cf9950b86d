// Paths, whole files and JSON. What is written here is on the disk when the call returns.
#pragma once
#include <jansson.h>
#include <linux/limits.h>
#include <stdio.h>

#include "runtime/common.h"

typedef struct {
    uint8_t *data;
    size_t size;
} Bytes;

// Passed by value, so path_in(folder, name).text lasts for the statement that it stands in.
typedef struct {
    char text[PATH_MAX];
} Path;

Path path_in(const char *folder, const char *name);
bool path_exists(const char *path); // a link to nowhere exists too

// Readers return NULL, or a problem: one line that says what is wrong, valid until the next one.
PRINTF_LIKE(1) const char *problem(const char *format, ...);
const char *file_map(Bytes *bytes, const char *path);
void file_unmap(Bytes bytes);
const char *file_checksum(uint64_t *sum, const char *path);
const char *file_disguise(Bytes bytes); // a well-known kind of file that holds no model, or NULL
const char *object_parse(json_t **object, Bytes text);
const char *object_read(json_t **object, const char *path);

// Writers return false and leave the cause in errno.
bool file_write(const char *path, Bytes bytes);
bool object_write(const char *path, const json_t *object);
bool file_finish(FILE *file, bool written); // syncs and closes; false unless all was written
bool folder_sync(const char *path);         // makes new and changed names last
bool folder_make(const char *path);         // with its parents, like mkdir -p
bool folder_remove(const char *path);       // with its files, if it is there

// The sum of random_bits(word, index) over 8-byte words. A change to one word always changes it.
uint64_t checksum(Bytes bytes, uint64_t first_index);
json_t *hash_json(uint64_t hash); // as 16 hex digits, which no JSON reader rounds

// What a JSON value looks like in a message. A missing one looks like null.
typedef struct {
    char text[200];
} Shown;
Shown show(const json_t *value);
