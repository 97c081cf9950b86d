#include "fibre.h"

#ifdef EMU_FAST_FIBRES

// swapcontext makes a system call for the signal mask, and one mma takes 32 switches.
asm(R"(
    .pushsection .text
    .globl fibre_switch
    .type fibre_switch, @function
fibre_switch:
    push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
    mov %rsp, (%rdi)
    mov (%rsi), %rsp
    pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
    ret
    .popsection
)");

void fibre_create(Fibre *fibre, char *stack, size_t bytes, void (*entry)()) {
    // Six registers, where to go on, and the return address that `entry` never uses.
    void **frame = (void **)(stack + bytes) - 8;
    frame[6] = (void *)entry;
    fibre->stack_pointer = frame;
}

#else

void fibre_create(Fibre *fibre, char *stack, size_t bytes, void (*entry)()) {
    getcontext(&fibre->context);
    fibre->context.uc_stack.ss_sp = stack;
    fibre->context.uc_stack.ss_size = bytes;
    makecontext(&fibre->context, entry, 0);
}

void fibre_switch(Fibre *from, Fibre *to) { swapcontext(&from->context, &to->context); }

#endif
