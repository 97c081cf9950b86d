// --resume takes every setting that is not given from the run that it finds.
#include <unistd.h>

#include "run/out/folder.h"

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
    if (!text) text = host_alloc(size, 1);
    ranks_broadcast(text, size);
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
static json_t *path_of(const Flag *f, const json_t *value, const json_t *saved) {
    const char *path = json_string_value(value) ?: "";
    const char *then = json_string_value(json_object_get(saved, "directory")) ?: "";
    if (f->kind == F_PATHS && !strcmp(path, NOT_UTF8))
        refuse("--resume cannot take over --%s, whose name is not UTF-8; give it again", f->name);
    Text there = path_in(then, path);
    bool relative = *then && !strchr("/~", path[0]);
    bool moved = strcmp(then, getcwd((char[PATH_MAX]){""}, PATH_MAX) ?: "") != 0;
    bool is_there = path_exists(there.text) || (path_exists(then) && !path_exists(path));
    return json_string(relative && moved && is_there ? there.text : path);
}

// Adds the sources in `list`, which is one list of paths or a list of such lists.
static void add_sources(json_t *sources, const Flag *f, const json_t *list, const json_t *saved) {
    json_t *paths = json_array();
    for (size_t i = 0; i < json_array_size(list); i++) {
        const json_t *item = json_array_get(list, i);
        if (json_is_array(item))
            add_sources(sources, f, item, saved);
        else
            json_array_append_new(paths, path_of(f, item, saved));
    }
    if (json_array_size(paths)) json_array_append(sources, paths);
    json_decref(paths);
}

// A recorded value, as flags_parse would give it.
static json_t *as_typed(const Flag *f, const json_t *value, const json_t *saved) {
    if (!strcmp(f->name, "init") || !strcmp(f->name, "base")) return path_of(f, value, saved);
    if (f->kind != F_PATHS) return json_string(json_string_value(value) ?: show(value).text);
    json_t *sources = json_array();
    add_sources(sources, f, value, saved);
    return sources;
}

// The run's flags: all that cannot change, and of the others those that were given.
static json_t *flags_of(const json_t *saved, const json_t *typed) {
    json_t *flags = json_object(), *given = json_object_get(saved, "given") ?: guess_given(saved);
    for (const Flag *f = FLAGS; f->help; f++) {
        if (!f->name || f->policy > FIXED || json_object_get(typed, f->name)) continue;
        const json_t *value =
            json_object_get(f->policy == FIXED ? saved : given, setting_key(f).text);
        if (value && !json_is_null(value) && !json_is_false(value))
            json_object_set_new(flags, f->name, as_typed(f, value, saved));
    }
    return flags;
}

static json_t *joined(json_t *kept, json_t *typed) {
    json_t *flags = json_copy(kept);
    json_object_update(flags, typed);
    return flags;
}

static bool same_numbers(const char *a, const char *b) {
    for (;;) {
        char *a_end, *b_end;
        if (strtod(a, &a_end) != strtod(b, &b_end) || *a_end != *b_end) return false;
        if (*a_end != ',') return *a_end == 0;
        a = a_end + 1;
        b = b_end + 1;
    }
}

// Some of the run's flags do not suit the new command, and are dropped.
static json_t *merge_flags(const json_t *saved, json_t *typed, int ranks) {
    static const char *const of_the_split[] = {"attention", "ulysses-degree", "dp", "fsdp"};
    json_t *kept = flags_of(saved, typed);
    if (number(saved, "ranks") != ranks) {
        for (int i = 0; i < COUNT(of_the_split); i++) json_object_del(kept, of_the_split[i]);
        // In a --bitwise run the layout decides the bits, so it stays.
        const json_t *bitwise = json_object_get(saved, "bitwise");
        if (!bitwise || json_is_null(bitwise)) json_object_del(kept, "layout");
    }
    if (json_object_get(typed, "steps")) json_object_del(kept, "epochs");
    if (json_object_get(typed, "epochs")) json_object_del(kept, "steps");
    const Options merged = flags_read(joined(kept, typed));
    if (options_method(&merged) != ATTENTION_HYBRID) json_object_del(kept, "ulysses-degree");
    if (merged.work.split.layout != LAYOUT_ZIGZAG) json_object_del(kept, "chunk");
    if (merged.data.val.count == 0) json_object_del(kept, "val-every");

    json_t *flags = joined(kept, typed), *mix = json_object_get(saved, "mix");
    if (json_is_string(mix) && same_numbers(merged.data.mix, json_string_value(mix)))
        json_object_set(flags, "mix", mix); // as the run spelled it
    return flags;
}

// A checkpoint has all that a resume needs of --init. So --init may be gone by then, or be the
// `latest` of a run that has moved on. Any other model must be the one that the run started from.
static const char *model_folder(const Resumed *r, const json_t *typed) {
    const char *init = json_string_value(json_object_get(r->flags, "init"));
    if (!init || !r->checkpoint) return init;
    if (number(r->settings, "lora")) return r->checkpoint; // which names its base
    const char *before = json_string_value(json_object_get(r->settings, "init")) ?: "";
    bool in_a_run = !strcmp(before, init) && path_exists(path_in(init, "state.json").text);
    bool taken_over = !json_object_get(typed, "init");
    return taken_over || in_a_run || !holds_model(init) ? r->checkpoint : init;
}

// A --base that the run began with may be a link that has moved on, such as RUN/latest. So unless
// the command names a new place, the one that the checkpoint names comes first.
static void drop_stale_base(const Resumed *r, const json_t *typed) {
    const json_t *given = json_object_get(typed, "base");
    bool is_old = !given || json_equal(given, json_object_get(r->settings, "base"));
    bool is_known = r->checkpoint && holds_adapter(r->checkpoint) &&
                    holds_model(adapter_base_name(r->checkpoint));
    if (ranks_any(is_known) && is_old) json_object_del(r->flags, "base");
}

static bool has_logged(const char *out) {
    struct stat log;
    return world.rank == 0 && !stat(path_in(out, "log.jsonl").text, &log) && log.st_size > 0;
}

Resumed resume_merge(json_t *typed) {
    const Options o = flags_read(typed);
    const char *out = o.out.path;
    Resumed r = {.flags = typed};
    if (o.out.resume && out) {
        if (world.rank == 0) r.step = folder_newest(out);
        if (r.step) r.checkpoint = strdup(folder_checkpoint(out, r.step).text);
        ranks_broadcast(&r.step, sizeof r.step);
        r.settings = read_settings(out, r.checkpoint);
        // If the earlier run never finished a step, a command with --data starts afresh, with its
        // own flags.
        bool trained = ranks_any(r.checkpoint || has_logged(out));
        if (!trained && flag_given(&o, "data")) r.settings = NULL;
    }
    if (r.settings) r.flags = merge_flags(r.settings, typed, o.plan.ranks ?: world.size);
    r.model_folder = model_folder(&r, typed);
    // Its config and tokenizer are about to be read, and damage to them is no fault of --init.
    if (r.checkpoint) folder_require_whole(NULL, out, r.step, false);
    if (r.settings) drop_stale_base(&r, typed);
    return r;
}

void resume_note_rate(const Schedule *now, const json_t *saved, int step) {
    Schedule before = {.steps = number(saved, "steps"), .warmup = number(saved, "warmup")};
    before.lr = number(saved, "lr");
    before.min_lr = number(saved, "min_lr");
    const json_t *decay = json_object_get(saved, "decay_steps");
    before.decay_steps = json_is_integer(decay) ? json_integer_value(decay) : COSINE;
    double from = schedule_lr(&before, MIN(step + 1, before.steps));
    double to = schedule_lr(now, step + 1);
    if (from != to) say("notice: the learning rate changes from %.3g to %.3g", from, to);
}
