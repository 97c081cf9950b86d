// Finds the files behind --data or --val-data.
#pragma once
#include "runtime/options.h"

// Expands globs, and folders with their subfolders but without hidden names. Returns each name
// once, in bytewise order; the caller frees the names and the array. Refuses a path with no file.
Paths files_find(const char *flag, Paths given);

// Refuses with "FLAG PATH PROBLEM", and names the host unless this is rank 0.
__attribute__((noreturn)) void files_refuse(const char *flag, const char *path,
                                            const char *problem);
__attribute__((noreturn)) void files_refuse_unreadable(const char *flag, const char *path,
                                                       int error_number);
