// The rule by which the steps after a checkpoint judge it, on losses that no rounding can change.
#include "run/out/folder.h"
#include "tests/support/check.h"

// The losses swing between 0.9 and 1.1, which puts the ceiling near 1.11. Then come four of
// `after`.
static void judge_case(double after, bool healthy) {
    case_begin("a checkpoint that is followed by losses of %g", after);
    Health h = {0};
    for (int step = 1; step <= 40; step++) health_see_step(&h, step, step % 2 ? 1.1 : 0.9, 1);
    health_add(&h, 40, true);
    for (int step = 41; step <= 40 + JUDGING_STEPS; step++) health_see_step(&h, step, after, 1);
    check_near("the healthy step", h.healthy_step, healthy ? 40 : 0, 0);
    free(h.list);
    case_end();
}

static void test_luck(void) {
    judge_case(0.97, true);
    judge_case(1.06, false); // under the ceiling, but by less than half of the usual jump
    judge_case(1.5, false);
}

int main(int argc, char **argv) {
    const TestGroup groups[] = {{"luck", test_luck, false}};
    test_main(argc, argv, groups, COUNT(groups));
}
