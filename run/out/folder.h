// The folder of --out: its log, its checkpoints, and which of those stay.
// What changes the folder is collective, though only rank 0 touches it.
#pragma once
#include "run/console/console.h"
#include "run/out/settings.h"

// ---- health.c and log.c: which checkpoints are good, and log.jsonl. On rank 0 alone. ----

enum { JUDGING_STEPS = 4 };
#define ABOUT_AS_GOOD 1.03 // as a ratio of losses
typedef struct {
    int step;
    bool removable;         // not if a user has protected it
    int seen;               // of the JUDGING_STEPS after it
    double first_loss, sum; // of those steps
} Checkpoint;

typedef struct {
    Checkpoint *list; // oldest first
    int count;
    int healthy_step;  // of the newest checkpoint that was judged good, or 0
    int compared_step; // at which judge.c last compared checkpoints
    int steps;
    double first_loss, last; // of the run's first step, and of its latest
    double mean, jump;       // running means: of the loss, and of its change from step to step
    double ceiling;          // a checkpoint is healthy if its loss is no higher
} Health;

void health_add(Health *h, int step, bool removable);
void health_see_step(Health *h, int step, double loss, double grad_norm);
void health_judge(Health *h, int step, double loss); // by a mean loss of that checkpoint's weights
int health_removable(const Health *h);               // how many there are
Checkpoint *health_next_to_remove(const Health *h, int keep); // or NULL

typedef struct {
    off_t bytes, kept_bytes; // all, and those of the whole lines up to the saved step
    int last_step;           // or -1
    bool validated;          // the saved step's line has a validation loss
    bool foreign;            // another program wrote some line
} LogContents;
// Also passes each kept line to health_see_step. If the saved step is `unvalidated`, its line is
// kept only if it has a validation loss after all.
LogContents log_read(const char *path, int saved_step, bool unvalidated, Health *health);
json_t *log_line(const Step *step); // without the validation
const char *log_write(FILE *log, json_t *line, const Validation *val, Health *health);

// ---- folder.c: the folder of --out. Without that flag, these do nothing. ----

typedef struct {
    const char *name; // as --out gives it
    int keep;
    int saved_step; // of the newest checkpoint, or 0

    bool writes; // only on rank 0; the other ranks do not use the fields below
    Text path;   // stays with the folder, even if that is renamed
    FILE *log;
    off_t log_bytes;     // that a resume keeps
    json_t *unvalidated; // the saved step's line, if its validation was cut short; or NULL
    struct stat lock;
    bool has_saved; // since this process started; nothing is removed before that
    Health health;
} Folder;

int folder_newest(const char *out); // the highest step saved there, or 0
Text folder_checkpoint(const char *out, int step);
// On rank 0: refuses a damaged checkpoint, with the way to fall back. See checkpoint_verify.
void folder_require_whole(json_t **settings, const char *out, int step, bool arrays);
// Takes the folder and finds saved_step, but changes nothing in it. Refuses a folder that is
// unwritable, in use, or holds a run (without --resume), and a resume that would change the maths.
Folder folder_open(OutFlags flags, Settings *settings);
// Writes run.json, and cuts the log back to saved_step.
void folder_begin(Folder *f, const Settings *settings);
void folder_link_latest(const Folder *f);
void folder_log(Folder *f, json_t *line, const Validation *val);
void folder_save(Folder *f, const Snapshot *snapshot); // unless that step is saved already
void folder_prune(Folder *f);
int folder_next_whole(const Folder *f, int step); // the next undamaged checkpoint after it, or 0
// Renames the checkpoints after the last good one, which a resume then takes. Returns advice.
Text folder_fall_back(Folder *f);
