// log.jsonl, which has one line of JSON for each step.
#include "run/run.h"

// A kill may have cut the last line short, and a power cut may have left zeros in any.
static bool is_ours(const json_t *record, const char *line, size_t length) {
    const json_t *step = json_object_get(record, "step");
    if (record)
        return step &&
               json_object_get(record, json_integer_value(step) ? "tokens_per_s" : "val_loss");
    return strlen(line) < length || strspn(line, " \r\n") == length ||
           (line[length - 1] != '\n' && !strncmp(line, "{\"step\"", MIN(length, 7)));
}

LogContents log_read(const char *path, int saved_step, Health *health) {
    LogContents log = {.last_step = -1};
    FILE *file = fopen(path, "r");
    char *line = NULL;
    size_t capacity = 0;
    for (ssize_t length; file && (length = getline(&line, &capacity, file)) > 0;
         log.bytes += length) {
        json_t *record = json_loadb(line, length, 0, NULL), *step = json_object_get(record, "step");
        log.foreign |= !is_ours(record, line, length);
        if (step) log.last_step = json_integer_value(step);
        if (saved_step && log.last_step <= saved_step && line[length - 1] == '\n' &&
            log.kept_bytes == log.bytes) {
            log.kept_bytes += length;
            health_see_step(health, log.last_step,
                            json_number_value(json_object_get(record, "loss")),
                            json_number_value(json_object_get(record, "grad_norm")));
        }
        json_decref(record);
    }
    free(line);
    if (file) fclose(file);
    return log;
}

// 9 digits give back the bits of a float, and 17 those of a double.
static void write_number(FILE *log, const char *before, int digits, double x) {
    fprintf(log, isfinite(x) ? "%s%.*g" : "%snull", before, digits, x);
}

static void write_validation(FILE *log, const char *prefix, const Validation *v) {
    write_number(log, text_of(", \"%sloss\": ", prefix).text, 9, (float)mean_loss(v, 0, v->bins));
    fprintf(log, ", \"%sloss_by_position\": ", prefix);
    for (int bin = 0; bin < v->bins; bin++)
        write_number(log, bin ? ", " : "[", 9, mean_loss(v, bin, bin + 1));
    fprintf(log, "], \"%stargets_by_position\": ", prefix);
    for (int bin = 0; bin < v->bins; bin++)
        write_number(log, bin ? ", " : "[", 17, v->sums[TARGETS][bin]);
    fputs("]", log);
}

const char *log_write(FILE *log, const Options *o, const Inputs *in, const Step *step) {
    int64_t tokens = (int64_t)o->batch * o->split.seq_len;
    fprintf(log, "{\"step\": %d", step->number);
    if (step->number > 0) {
        write_number(log, ", \"loss\": ", 9, step->totals.loss);
        write_number(log, ", \"grad_norm\": ", 9, step->totals.grad_norm);
        write_number(log, ", \"lr\": ", 17, schedule_lr(&o->schedule, step->number));
        write_number(log, ", \"tokens_per_s\": ", 9, tokens / step->seconds);
    }
    fprintf(log, ", \"tokens\": %.0f, \"time\": %.3f", (double)step->number * tokens,
            seconds_on(CLOCK_REALTIME));
    if (step->val.bins) write_validation(log, "val_", &step->val);
    for (int i = 0; step->val.bins && i < in->val.count; i++) {
        fputs(i ? "}, {\"data\": " : ", \"val_sets\": [{\"data\": ", log);
        json_t *name = path_json(in->val.sources[i].tokens->name);
        json_dumpf(name, log, JSON_ENCODE_ANY), json_decref(name);
        write_validation(log, "", &in->results[i]);
    }
    fputs(step->val.bins ? "}]}\n" : "}\n", log);
    return os_problem(fflush(log) || ferror(log));
}
