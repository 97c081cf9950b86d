// Keeps --timeout. The main thread notes what it is doing, and another thread looks at that.
#pragma once
#include <stdbool.h>

// A wait for other ranks ends the run once no rank has advanced for this long, and a wait for this
// rank's GPU once that GPU has not. 0 means never. `advice` ends the message, or NULL for the
// usual.
void watchdog_set(double seconds, const char *advice);
double watchdog_seconds(void);

// MPI and CUDA spin while they wait, which looks like work. So a call that may wait is noted first.
// A wait for someone to read the output is no advance, but only other ranks give up on it.
typedef enum { WORKING, WAITING_FOR_RANKS, WAITING_FOR_DEVICE, WAITING_FOR_OUTPUT } Activity;
void watchdog_note(Activity now);

// `heartbeat` returns a number that changes as the device advances, and that is negative while the
// device waits for a transfer. The old function is not running once this returns.
void watchdog_listen(int (*heartbeat)(void));

// For ranks.c, which starts the watchdog on the main thread, and then makes it look every 50 ms.
// Returns whether other ranks should go on waiting for this one.
void watchdog_start(void);
bool watchdog_look(bool others_advance);
