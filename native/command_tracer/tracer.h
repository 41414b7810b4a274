// command_tracer.so is preloaded into a compiler command that has missed, and into every program
// that it starts. It notes what each of them reads, fails to find, writes and runs.
// kcache/tools/command/trace.py reads the notes, and explains their tags.

#pragma once

#include <limits.h>
#include <stdbool.h>

#define EXPORTED __attribute__((visibility("default")))
#define ALIAS(name, function)                                                                      \
    EXPORTED extern __typeof__(function)(name) __attribute__((alias(#function)))

enum {
    READ = 'r',
    ABSENT = '-',
    PRESENT = '+',
    LISTED = 'd',
    RESOLVED = 'l',
    WRITTEN = 'w',
    VARIABLE = 'v',
    PROGRAM = 'p',
    LIBRARY = 'b',
    STARTING = 'x',
    NOT_STARTED = 'X',
    EXPANDED = 'f',
    UNWATCHED = 'F',
    HASH_FOUND = 'h',
    ARRAY = 'n',
    UNKNOWN = '?',
};

#define SEPARATOR "\x1f" // between the parts of a note

// Adds a note, whose text is `first` followed by `second`. It leaves errno as it was.
void note(char tag, const char *first, const char *second);

// Returns a variable's value without noting that, or NULL.
const char *variable(const char *name);

// Returns the function that `name` would be without this library. It is looked up only once.
void *next_function(const char *name, void *_Atomic *known);
#define NEXT(name, type)                                                                           \
    ({                                                                                             \
        static void *_Atomic known;                                                                \
        (type) next_function(name, &known);                                                        \
    })
