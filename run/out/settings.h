// run.json, which records a run's settings, and what --resume takes from it.
#pragma once
#include "run/setup/setup.h"

// ---- settings.c ----

typedef struct {
    json_t *values;
    json_t *labels[FIXED + 1]; // for each Policy, its keys and what messages call them
    json_t *saved;             // the values in the checkpoint that is resumed, or NULL
} Settings;

#define NOT_UTF8 "(not UTF-8)" // stands for a path that JSON cannot hold
json_t *path_json(const char *path);
Text setting_key(const Flag *f);
Settings settings_of(const Options *o, const Sources *sources, const Split *split);
bool settings_are_ours(const json_t *values);
// Compares the settings of one policy with the saved ones. NOTED prints a change. FIXED refuses it,
// or with no `checkpoint` to name, returns false.
bool settings_compare(const Settings *s, Policy policy, const char *checkpoint);

// ---- resume.c ----

Resumed resume_merge(json_t *typed); // collective; without --resume, the flags stay as they are
void resume_note_rate(const Schedule *now, const json_t *saved, int step); // if it has changed
