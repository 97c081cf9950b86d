// Prints what the data code makes of its arguments, as JSON for test_data.py to judge.
//   test_data read SEQ_LEN VOCAB SEED WINDOWS PATH... [--val-data PATH...]
//   test_data pick COUNT SEED FIRST PICKS
// VOCAB 0 follows the data, and SEED -1 does not shuffle. WINDOWS is a list like 0,1,7, in which
// "cut" stands for truncating the first path.
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "backend/host/ranks.h"
#include "data/windows.h"

static int64_t number(const char *text) { return strtoll(text, NULL, 10); }

static json_t *show_picks(char **args) {
    Windows windows = {.count = number(args[0]), .shuffle = true, .seed = number(args[1])};
    json_t *picks = json_array();
    for (int64_t i = 0; i < number(args[3]); i++)
        json_array_append_new(picks, json_integer(windows_pick(&windows, number(args[2]) + i)));
    return picks;
}

static json_t *show_window(const Windows *windows, int64_t n) {
    int *tokens = host_alloc(windows->seq_len + 1, sizeof *tokens);
    const char *error = windows_read(windows, tokens, n);
    json_t *shown = error ? json_string(error) : json_array();
    for (int i = 0; !error && i <= windows->seq_len; i++)
        json_array_append_new(shown, json_integer(tokens[i]));
    free(tokens);
    return shown;
}

static json_t *show_stream(char **args, int arg_count) {
    Paths paths = {args + 4, 0};
    while (4 + paths.count < arg_count && strcmp(paths.paths[paths.count], "--val-data") != 0)
        paths.count++;
    Paths val_paths = {paths.paths + paths.count + 1, MAX(arg_count - 5 - paths.count, 0)};
    Tokens data = tokens_open("--data", paths, TYPE_UNSTATED);
    if (val_paths.count) {
        Tokens val = tokens_open("--val-data", val_paths, TYPE_UNSTATED);
        tokens_check_pair(&data, &val);
    }
    int vocab = number(args[1]) ? number(args[1]) : tokens_vocab(&data);
    Windows windows =
        windows_open(&data, number(args[0]), vocab, number(args[2]) >= 0, number(args[2]));

    json_t *read = json_array();
    for (char *n = strtok(args[3], ","); n; n = strtok(NULL, ",")) {
        if (strcmp(n, "cut") != 0)
            json_array_append_new(read, show_window(&windows, number(n)));
        else if (truncate(paths.paths[0], 2))
            crash("cannot truncate %s", paths.paths[0]);
    }
    char hash[17];
    snprintf(hash, sizeof hash, "%016" PRIx64, data.hash);
    json_t *shown =
        json_pack("{ss sb sI ss si sI so}", "kind", format_describe(&data.files->format).text,
                  "is_text", data.is_text, "count", (json_int_t)data.count, "hash", hash, "vocab",
                  vocab, "windows", (json_int_t)windows.count, "read", read);
    return shown;
}

int main(int argc, char **argv) {
    if (getenv("OMPI_COMM_WORLD_SIZE")) ranks_start(); // MPI takes longer to start than any case
    if (argc < 6) refuse("see the top of tests/data/test_data.c for the arguments");
    json_t *shown =
        strcmp(argv[1], "pick") ? show_stream(argv + 2, argc - 2) : show_picks(argv + 2);
    if (world.rank == 0 && json_dumpf(shown, stdout, JSON_COMPACT)) crash("cannot print");
    json_decref(shown);
    ranks_agree();
    ranks_exit(0);
}
