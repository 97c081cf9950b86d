// Fibres: stacks that take turns on one thread.
#pragma once
#include <stddef.h>

#if defined(__x86_64__) && !defined(EMU_PORTABLE_FIBRES)
struct Fibre {
    void *stack_pointer;
};
#define EMU_FAST_FIBRES
#else
#include <ucontext.h>
struct Fibre {
    ucontext_t context;
};
#endif

// The first switch to the fibre calls `entry`, which must not return.
void fibre_create(Fibre *fibre, char *stack, size_t bytes, void (*entry)());
extern "C" void fibre_switch(Fibre *from, Fibre *to);
