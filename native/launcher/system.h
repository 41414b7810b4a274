// System calls and strings for the launcher. It uses no libc, and so runs on any Linux.

#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <sys/syscall.h>

enum { PATH_MAX = 4096, SIG_BLOCK = 0, SIG_SETMASK = 2, SIGNAL_SET_SIZE = 8 };

// Returns the call's result, or an error's number negated.
static inline long system_call(long number, long first, long second, long third, long fourth) {
#if defined(__x86_64__)
    register long r10 __asm__("r10") = fourth;
    __asm__ volatile("syscall"
                     : "+a"(number)
                     : "D"(first), "S"(second), "d"(third), "r"(r10)
                     : "rcx", "r11", "memory");
    return number;
#else
    register long x8 __asm__("x8") = number, x0 __asm__("x0") = first, x1 __asm__("x1") = second;
    register long x2 __asm__("x2") = third, x3 __asm__("x3") = fourth;
    __asm__ volatile("svc 0" : "+r"(x0) : "r"(x8), "r"(x1), "r"(x2), "r"(x3) : "memory");
    return x0;
#endif
}

// Copies `text` to `end`, and returns the new end, where the terminating zero is.
static inline char *append(char *end, const char *text) {
    while ((*end = *text++)) {
        end++;
    }
    return end;
}

// Returns what follows `start` in `text`, or NULL if `text` does not start with it.
static inline const char *after(const char *text, const char *start) {
    while (*start && *text == *start) {
        text++, start++;
    }
    return *start ? NULL : text;
}

static inline bool equal(const char *text, const char *other) {
    const char *rest = text ? after(text, other) : NULL;
    return rest && !*rest;
}
