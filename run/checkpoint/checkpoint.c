#include "run/checkpoint/checkpoint.h"

enum { FORMAT_VERSION = 1 };

#define STATE "state.json"

static const char *array_name(State state, bool adapter) {
    static const char *const names[] = {"model.safetensors", "adamw.mean", "adamw.variance"};
    return adapter && state == MASTER ? ADAPTER_WEIGHTS : names[state];
}

// The tensors that are trained, by their names in a checkpoint, for the caller to free.
static Tensor *saved_tensors(int *count, const Params *p, State state) {
    Tensor *saved = NULL;
    *count = 0;
    for (const Tensor *t = p->tensors; t < p->tensors + p->tensor_count; t++) {
        if (!p->units[t->unit].trained) continue;
        APPEND(saved, *count) = p->lora.rank ? adapter_named(*t, t->name) : *t;
        bool is_head_too = t->unit == EMBEDDING && p->head == p->unit_count;
        if (p->lora.rank && is_head_too && state == MASTER) // PEFT wants it under both names
            APPEND(saved, *count) = adapter_named(*t, HEAD_TENSOR);
    }
    return saved;
}

static const char *write_checksums(const char *folder) {
    Paths names = model_files(folder);
    json_t *sums = json_object();
    const char *error = names.count ? NULL : "its folder cannot be listed";
    for (int i = 0; i < names.count && !error; i++) {
        uint64_t sum = 0;
        error = file_checksum(&sum, path_in(folder, names.paths[i]).text);
        json_object_set_new(sums, names.paths[i], hash_json(sum));
    }
    error = error ?: object_write(path_in(folder, CHECKSUMS).text, sums);
    json_decref(sums);
    paths_free(names);
    return error;
}

const char *checkpoint_save(const char *folder, const Snapshot *s, const char *error) {
    for (State state = MASTER; state < STATE_COUNT; state++) {
        int count;
        Tensor *saved = saved_tensors(&count, s->params, state);
        Text path = path_in(folder, array_name(state, s->config->lora.rank));
        error = safetensors_save(path.text, s->params, state, saved, count, error);
        free(saved);
    }
    json_t *state = json_pack("{s:i, s:i, s:O, s:O*}", "format_version", FORMAT_VERSION, "step",
                              s->step, "settings", s->settings, "unvalidated", s->unvalidated);
    error = error ?: model_export(folder, s) ?: object_write(path_in(folder, STATE).text, state);
    json_decref(state);
    return error ?: write_checksums(folder) ?: sync_folder(folder);
}

const char *checkpoint_settings(json_t **settings, const char *folder, int step) {
    json_t *state;
    const char *error = object_read(&state, path_in(folder, STATE).text);
    const json_t *version = json_object_get(state, "format_version");
    if (error)
        error = problem(STATE " is damaged: %s", error);
    else if (json_integer_value(version) != FORMAT_VERSION)
        error = problem(STATE " has format version %s, and this program reads only %d; use the "
                              "program that wrote it",
                        show(version).text, FORMAT_VERSION);
    else if (json_integer_value(json_object_get(state, "step")) != step)
        error = problem(STATE " is of step %s", show(json_object_get(state, "step")).text);
    if (settings) *settings = error ? NULL : json_incref(json_object_get(state, "settings"));
    json_decref(state);
    return error;
}

json_t *checkpoint_unvalidated(const char *folder) {
    json_t *state;
    object_read(&state, path_in(folder, STATE).text);
    json_t *line = json_incref(json_object_get(state, "unvalidated"));
    json_decref(state);
    return line;
}

const char *checkpoint_verify(json_t **settings, const char *folder, int step, bool arrays) {
    const char *error = checkpoint_settings(settings, folder, step), *name;
    if (error) return error;
    json_t *sums, *expected;
    error = object_read(&sums, path_in(folder, CHECKSUMS).text);
    if (!error && !json_object_get(sums, STATE)) error = "it lacks " STATE;
    for (State state = MASTER; state < STATE_COUNT; state++) {
        name = array_name(state, json_object_get(sums, ADAPTER_CONFIG));
        if (!error && !json_object_get(sums, name)) error = problem("it lacks %s", name);
        if (!arrays) json_object_del(sums, name);
    }
    if (error) error = problem(CHECKSUMS " is damaged: %s", error);
    json_object_foreach(sums, name, expected) {
        if (error) break;
        uint64_t sum = 0;
        error = file_checksum(&sum, path_in(folder, name).text);
        json_t *found = hash_json(sum);
        if (!error && !json_equal(found, expected)) error = "it does not match " CHECKSUMS;
        json_decref(found);
        if (error) error = problem("%s is damaged: %s", name, error);
    }
    json_decref(sums);
    return error;
}

void checkpoint_load(Params *params, const char *folder) {
    for (State state = MASTER; state < STATE_COUNT; state++) {
        Text path = path_in(folder, array_name(state, params->lora.rank));
        Safetensors s = {0};
        const char *error = world.rank == 0 ? safetensors_open(&s, path.text) : NULL;
        if (error) refuse("--resume: cannot use %s: %s", path.text, error);
        int count;
        Tensor *saved = saved_tensors(&count, params, state);
        for (int i = 0; i < count; i++) // a diverged run may have saved inf
            safetensors_load(params, state, &saved[i], &s, path.text, false);
        free(saved);
        safetensors_close(&s);
    }
}

void checkpoint_protect(const char *folder) {
    Text keep = path_in(folder, "keep");
    bool is_checkpoint =
        path_exists(path_in(folder, CHECKSUMS).text) && path_exists(path_in(folder, STATE).text);
    if (!is_checkpoint || path_exists(keep.text)) return;
    const char *error = file_write(keep.text, (Bytes){(uint8_t *)"", 0}) ?: sync_folder(folder);
    if (error)
        say("notice: cannot write %s (%s), so see that its own run does not delete it",
            quoted(keep.text).text, error);
}

bool checkpoint_is_ours(const char *path, int step) {
    struct stat status;
    json_t *sums = NULL;
    bool ours = !lstat(path, &status) && S_ISDIR(status.st_mode) &&
                !checkpoint_settings(NULL, path, step) &&
                !object_read(&sums, path_in(path, CHECKSUMS).text);
    Paths names = model_files(path);
    for (int i = 0; i < names.count; i++)
        ours &= json_object_get(sums, names.paths[i]) || !strcmp(names.paths[i], CHECKSUMS);
    paths_free(names);
    json_decref(sums);
    return ours;
}
