// The types that the two halves of kcache's C library share. hook/ (hook.so) intercepts a program's
// calls to a compiler library, and client/ (client.so) answers them.

#pragma once

#include <stddef.h>
#include <stdint.h>

#define EXPORTED __attribute__((visibility("default")))

enum { MOST_HOOKS = 1024 };

// One loaded compiler library: NVRTC, nvJitLink or NVVM.
struct compiler {
    uintptr_t base;               // the library's load address
    const struct hook *hooks;     // the table of MOST_HOOKS hooks that all compilers share
    void (*flag_lost_call)(void); // tells `kcache run` that kcache may have missed a compile
    size_t environment_size;      // in bytes
    // The environment at the time when the library was loaded. A NUL ends each variable.
    char environment[];
};

// One intercepted function of a compiler. The table slot is free if `compiler` is NULL.
struct hook {
    void *real;
    const char *name;
    struct compiler *compiler;
};

// An intercepted call, with its arguments held as raw words and doubles.
//
// Both x86-64 and AArch64 pass integers and pointers as whole words in order, and floating-point
// numbers in registers of their own. So it is harmless to forward more arguments than a function
// takes, and a call can be forwarded without knowing the function's signature.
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

// Forwards the call to the real function.
static inline uintptr_t pass_on(const struct call *call) {
    const uintptr_t *w = call->words;
    const double *n = call->numbers;
    return ((any_function *)call->hook->real)(w[0], w[1], w[2], w[3], w[4], w[5], w[6], w[7], w[8],
                                              w[9], w[10], w[11], n[0], n[1], n[2], n[3], n[4],
                                              n[5], n[6], n[7]);
}

// Copies the variables to `copy`, each ended by a NUL, and returns their total size. If `copy` is
// NULL, only measures them.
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
