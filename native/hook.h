// What the two halves of the native client share. hook/ catches calls, and client/ answers them.

#pragma once

#include <stddef.h>
#include <stdint.h>

#define EXPORTED __attribute__((visibility("default")))

enum { MOST_HOOKS = 1024 };

// One loaded NVRTC, nvJitLink or NVVM.
struct compiler {
    uintptr_t base;               // the address at which it is loaded
    const struct hook *hooks;     // those of all compilers: MOST_HOOKS of them
    void (*flag_lost_call)(void); // tells `kcache run` that a compile went by unseen
    size_t environment_size;      // of what follows
    char environment[]; // as the compiler's start-up code saw it; a NUL ends each variable
};

// One function of a compiler. The slot is free if `compiler` is NULL.
struct hook {
    void *real;
    const char *name;
    struct compiler *compiler;
};

// A call's arguments, whatever their types. Both x86-64 and AArch64 pass integers and pointers as
// whole words in order, and floating-point numbers in registers of their own. So passing on more
// than a function takes does no harm, and an unknown one can be called as its caller meant it.
struct call {
    const struct hook *hook;
    const void *caller;
    uintptr_t words[12];
    double numbers[8];
};

#define PARAMETERS                                                                                 \
    uintptr_t w0, uintptr_t w1, uintptr_t w2, uintptr_t w3, uintptr_t w4, uintptr_t w5,            \
        uintptr_t w6, uintptr_t w7, uintptr_t w8, uintptr_t w9, uintptr_t w10, uintptr_t w11,      \
        double n0, double n1, double n2, double n3, double n4, double n5, double n6, double n7

typedef uintptr_t any_function(PARAMETERS);
typedef uintptr_t call_handler(const struct call *);

static inline uintptr_t pass_on(const struct call *call) {
    const uintptr_t *w = call->words;
    const double *n = call->numbers;
    return ((any_function *)call->hook->real)(w[0], w[1], w[2], w[3], w[4], w[5], w[6], w[7], w[8],
                                              w[9], w[10], w[11], n[0], n[1], n[2], n[3], n[4],
                                              n[5], n[6], n[7]);
}

// Copies the variables to `copy`, unless that is NULL, each ended by a NUL. Returns their size.
static inline size_t flatten_environment(char *const *variables, char *copy) {
    size_t size = 0;
    for (; variables && *variables; variables++) {
        const char *next = *variables;
        do {
            if (copy) {
                copy[size] = *next;
            }
            size++;
        } while (*next++);
    }
    return size;
}
