#include "selftest.h"

int main(int argc, char **argv) {
    if (argc < 2 || !cases.count(argv[1])) {
        fprintf(stderr, "usage: emu_selftest CASE [FLAW]\n");
        return 2;
    }
    if (argc > 2) chosen_flaw = argv[2];
    stream = new_stream();
    cases[argv[1]]();
    OK(cudaDeviceSynchronize());
    OK(cudaGetLastError());
}
