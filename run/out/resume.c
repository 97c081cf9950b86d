// --resume takes every setting that is not given from the run that it finds.
#include <unistd.h>

#include "run/run.h"

static double number(const json_t *saved, const char *key) {
    return json_number_value(json_object_get(saved, key));
}

// run.json is the newest record of the settings. If it is lost, every checkpoint has a copy.
static json_t *read_settings(const char *out, const char *checkpoint) {
    json_t *saved = NULL, *state = NULL;
    if (world.rank == 0) object_read(&saved, path_in(out, "run.json").text);
    if (checkpoint && !settings_are_ours(saved) &&
        !object_read(&state, path_in(checkpoint, "state.json").text))
        saved = json_object_get(state, "settings");
    char *text = settings_are_ours(saved) ? json_dumps(saved, 0) : NULL;
    int size = text ? strlen(text) : 0;
    ranks_broadcast(&size, sizeof size);
    ranks_broadcast(text = text ?: host_alloc(size, 1), size);
    saved = json_loadb(text, size, 0, NULL);
    free(text);
    return saved;
}

// Runs before version 0.2.0 record all values, but not which were given. One that equals its
// default counts as not given, which matters only for these three.
static json_t *guess_given(const json_t *saved) {
    json_t *given = json_deep_copy(saved);
    int steps = number(saved, "steps");
    if (number(saved, "warmup") == default_warmup(steps)) json_object_del(given, "warmup");
    if (number(saved, "min_lr") == default_min_lr(steps, number(saved, "lr")))
        json_object_del(given, "min_lr");
    if (strcmp(show(json_object_get(saved, "kernels")).text, "\"hopper\"") != 0)
        json_object_del(given, "kernels");
    return given;
}

// A relative path still means what it did in the directory where the run was started.
static char *path_of(const Flag *f, const json_t *value, const json_t *saved) {
    const char *path = json_string_value(value) ?: "";
    const char *then = json_string_value(json_object_get(saved, "directory")) ?: "";
    if (f->kind == F_PATHS && !strcmp(path, NOT_UTF8))
        refuse("--resume cannot take over --%s, whose name is not UTF-8; give it again", f->name);
    Text there = path_in(then, path);
    bool elsewhere = strcmp(then, getcwd((char[PATH_MAX]){""}, PATH_MAX) ?: "") != 0 &&
                     (path_exists(there.text) || (path_exists(then) && !path_exists(path)));
    return strdup(elsewhere && *then && !strchr("/~", path[0]) ? there.text : path);
}

// Several sources are a list of lists.
static void take_paths(Sources *sources, const Flag *f, const json_t *list, const json_t *saved) {
    Paths paths = {0};
    for (size_t i = 0; i < json_array_size(list); i++) {
        const json_t *item = json_array_get(list, i);
        if (json_is_array(item))
            take_paths(sources, f, item, saved);
        else
            APPEND(paths.paths, paths.count) = path_of(f, item, saved);
    }
    if (paths.count) APPEND(sources->list, sources->count) = paths;
}

static void take_over(Options *o, const Flag *f, const json_t *value, const json_t *saved) {
    if (f->kind == F_PATHS) take_paths((Sources *)((char *)o + f->offset), f, value, saved);
    if (f == flag_named("init"))
        o->init = path_of(f, value, saved);
    else if (f->kind != F_PATHS)
        flag_set(o, f, json_string_value(value) ?: strdup(show(value).text));
    // NOLINTNEXTLINE(clang-analyzer-unix.Malloc): a flag's text lasts as long as the run
    o->init_taken_over |= f == flag_named("init");
    o->given[f - FLAGS] = true;
}

static bool is_one_of(const Flag *f, const char *names) {
    return strstr(names, text_of(" %s ", f->name).text);
}

void resume_take_settings(Options *o, const char *checkpoint) {
    json_t *saved = read_settings(o->out, checkpoint);
    // A run that took no step has no say over a command that brings its own data.
    struct stat log;
    bool logged = world.rank == 0 && !stat(path_in(o->out, "log.jsonl").text, &log) && log.st_size;
    bool trained = ranks_any(checkpoint || logged);
    if (!saved || (flag_given(o, "data") && !trained)) return;
    o->resumed = saved;
    json_t *given = json_object_get(saved, "given") ?: guess_given(saved);
    bool other_ranks = number(saved, "ranks") != (o->plan ?: world.size);
    bool bitwise =
        json_object_get(given, "bitwise") && !json_is_null(json_object_get(given, "bitwise"));
    for (const Flag *f = FLAGS; f->help; f++) {
        if (!f->name || f->policy > FIXED || o->given[f - FLAGS]) continue;
        if (other_ranks && is_one_of(f, " attention ulysses-degree dp fsdp ")) continue;
        if (other_ranks && !bitwise && is_one_of(f, " layout ")) continue; // it decides the bits
        bool method_known = flag_given(o, "attention") || flag_given(o, "bitwise");
        bool not_hybrid = method_known && options_method(o) != ATTENTION_HYBRID;
        if (is_one_of(f, " ulysses-degree ") && not_hybrid) continue;
        if (is_one_of(f, " steps epochs ") && (o->epochs || flag_given(o, "steps"))) continue;
        if (is_one_of(f, " chunk ") && o->split.layout != LAYOUT_ZIGZAG) continue;
        const json_t *value =
            json_object_get(f->policy == FIXED ? saved : given, setting_key(f).text);
        if (value && !json_is_null(value) && !json_is_false(value)) take_over(o, f, value, saved);
    }
}

void resume_note_rate(const Schedule *now, const json_t *saved, int step) {
    Schedule before = {.steps = number(saved, "steps"), .warmup = number(saved, "warmup")};
    before.lr = number(saved, "lr"), before.min_lr = number(saved, "min_lr");
    const json_t *decay = json_object_get(saved, "decay_steps");
    before.decay_steps = json_is_integer(decay) ? json_integer_value(decay) : COSINE;
    double from = schedule_lr(&before, MIN(step + 1, before.steps));
    double to = schedule_lr(now, step + 1);
    if (from != to) say("notice: the learning rate changes from %.3g to %.3g", from, to);
}
