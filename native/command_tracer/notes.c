// The notes go to a file in memory, which every stage inherits and maps. So a note takes no system
// call, and needs no flushing before a fork, an exec or a crash.

#define _GNU_SOURCE
#include "tracer.h"

#include <dlfcn.h>
#include <errno.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/auxv.h>
#include <sys/mman.h>
#include <unistd.h>

#include "../trace_file.h"

const char *variable(const char *name) {
    size_t size = strlen(name);
    for (char **each = environ; each && *each; each++) {
        if (!strncmp(*each, name, size) && (*each)[size] == '=') {
            return *each + size + 1;
        }
    }
    return NULL;
}

void *next_function(const char *name, void *_Atomic *known) {
    return *known ? *known : (*known = dlsym(RTLD_NEXT, name));
}

// Maps the file at the first note, which an allocator may make before any constructor has run.
static struct trace_file *trace_file(void) {
    static struct trace_file *_Atomic mapped;
    const char *fd = mapped ? NULL : variable(TRACE_VARIABLE);
    if (fd) {
        void *start = mmap(NULL, sizeof *mapped, PROT_READ | PROT_WRITE, MAP_SHARED,
                           (int)strtol(fd, NULL, 10), 0);
        mapped = start == MAP_FAILED ? NULL : start;
    }
    return mapped;
}

// Returns the letter for this program's part in the command.
static char stage(void) {
    static _Atomic char known;
    if (!known) {
        const char *path = (const char *)getauxval(AT_EXECFN), *slash = strrchr(path, '/');
        const char *name = slash ? slash + 1 : path, *dash = strrchr(name, '-');
        name = dash ? dash + 1 : name;
        known = (char)(!strcmp(name, "cc1") || !strcmp(name, "cc1plus")  ? 'c'
                       : !strcmp(name, "as")                             ? 'a'
                       : !strcmp(name, "ld") || !strncmp(name, "ld.", 3) ? 'l'
                       : !strcmp(name, "__nvcc_device_query")            ? 'q'
                                                                         : 'o');
    }
    return known;
}

void note(char tag, const char *first, const char *second) {
    int error = errno;
    struct trace_file *file = trace_file();
    if (file) {
        size_t first_size = strlen(first), second_size = strlen(second);
        size_t size = 2 + first_size + second_size + 1;
        uint64_t start = __atomic_fetch_add(&file->size, size, __ATOMIC_RELAXED);
        if (start + size <= sizeof file->notes) {
            file->notes[start] = tag;
            file->notes[start + 1] = stage();
            memcpy(file->notes + start + 2, first, first_size);
            memcpy(file->notes + start + 2 + first_size, second, second_size + 1);
        }
    }
    errno = error;
}

EXPORTED char *getenv(const char *name) {
    note(VARIABLE, name, "");
    return (char *)variable(name);
}

ALIAS(secure_getenv, getenv);
