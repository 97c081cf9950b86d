// log.jsonl, which has one line of JSON for each step.
#include "run/out/folder.h"

// A kill may have cut the last line short, and a power cut may have left zeros in any.
static bool is_ours(const json_t *record, const char *line, size_t length) {
    const json_t *step = json_object_get(record, "step");
    if (record)
        return step &&
               json_object_get(record, json_integer_value(step) ? "tokens_per_s" : "val_loss");
    return strlen(line) < length || strspn(line, " \r\n") == length ||
           (line[length - 1] != '\n' && !strncmp(line, "{\"step\"", MIN(length, 7)));
}

static void see_line(Health *health, int step, const json_t *line) {
    health_see_step(health, step, json_number_value(json_object_get(line, "loss")),
                    json_number_value(json_object_get(line, "grad_norm")));
}

LogContents log_read(const char *path, int saved_step, bool unvalidated, Health *health) {
    LogContents log = {.last_step = -1};
    FILE *file = fopen(path, "r");
    char *line = NULL;
    size_t capacity = 0;
    while (file) {
        ssize_t length = getline(&line, &capacity, file);
        if (length <= 0) break;
        json_t *record = json_loadb(line, length, 0, NULL), *step = json_object_get(record, "step");
        log.foreign |= !is_ours(record, line, length);
        if (step) log.last_step = json_integer_value(step);
        bool is_saved = step && log.last_step == saved_step, whole = line[length - 1] == '\n';
        if (is_saved) log.validated = whole && json_is_number(json_object_get(record, "val_loss"));
        bool stays = log.last_step <= saved_step && !(is_saved && unvalidated && !log.validated);
        if (saved_step && stays && whole && log.kept_bytes == log.bytes) {
            log.kept_bytes += length;
            see_line(health, log.last_step, record);
        }
        log.bytes += length;
        json_decref(record);
    }
    free(line);
    if (file) fclose(file);
    return log;
}

// ---- Writing ----

// Rounded to 9 digits, which give back the bits of a float.
static json_t *short_number(double x) {
    return isfinite(x) ? json_real(strtod(text_of("%.9g", x).text, NULL)) : json_null();
}

static void put(json_t *record, const char *key, json_t *value) {
    json_object_set_new(record, key, value);
}

static json_t *put_losses(json_t *record, const char *prefix, const Losses *v) {
    json_t *losses = json_array(), *targets = json_array();
    for (int bin = 0; bin < v->bins; bin++) {
        json_array_append_new(losses, short_number(mean_loss(v, bin, bin + 1)));
        json_array_append_new(targets, json_integer(v->sums[TARGETS][bin]));
    }
    put(record, text_of("%sloss", prefix).text, short_number((float)mean_loss(v, 0, v->bins)));
    put(record, text_of("%sloss_by_position", prefix).text, losses);
    put(record, text_of("%stargets_by_position", prefix).text, targets);
    return record;
}

static void put_validation(json_t *record, const Validation *v) {
    json_t *sets = json_array();
    for (const Losses *set = v->sets; set < v->sets + v->set_count; set++)
        json_array_append_new(sets,
                              put_losses(json_pack("{so}", "data", path_json(set->name)), "", set));
    put_losses(record, "val_", &v->all);
    put(record, "val_sets", sets);
}

json_t *log_line(const Step *step) {
    json_t *record = json_pack("{si}", "step", step->number);
    if (step->number > 0) {
        put(record, "loss", short_number(step->totals.loss));
        put(record, "grad_norm", short_number(step->totals.grad_norm));
        put(record, "lr", json_real(step->lr));
        put(record, "tokens_per_s", short_number(step->tokens / step->seconds));
    }
    put(record, "tokens", json_integer(step->number * step->tokens));
    put(record, "time", json_real(round(seconds_on(CLOCK_REALTIME) * 1e3) / 1e3));
    return record;
}

const char *log_write(FILE *log, json_t *line, const Validation *val, Health *health) {
    see_line(health, json_integer_value(json_object_get(line, "step")), line);
    json_t *record = json_copy(line);
    if (val->all.bins) put_validation(record, val);
    const char *error = object_append(log, record);
    json_decref(record);
    return error;
}
