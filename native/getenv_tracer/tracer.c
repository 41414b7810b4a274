// Preloaded into the compilers that kcache runs, to learn which environment variables they read.
// kcache/tools/variables.py is the other end.
//
// For each variable that is read but not set, this appends a line to the file that
// KCACHE_GETENV_LOG names: the caller's address in hexadecimal, a space, and the variable's name.

#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#define EXPORTED __attribute__((visibility("default")))

enum { REMEMBERED = 4093 };

static char *find(const char *name) {
    size_t size = strlen(name);
    for (char **each = environ; each && *each; each++) {
        if (!strncmp(*each, name, size) && (*each)[size] == '=') {
            return *each + size + 1;
        }
    }
    return NULL;
}

// Returns false if this line is known to be in the log already. A worker compiles many kernels, and
// the log would otherwise grow with each.
static bool is_new(const char *line) {
    static _Atomic uint64_t written[REMEMBERED];
    uint64_t hash = 0xcbf29ce484222325; // FNV-1a
    for (; *line; line++) {
        hash = (hash ^ (unsigned char)*line) * 0x100000001b3;
    }
    bool result = written[hash % REMEMBERED] != hash;
    written[hash % REMEMBERED] = hash;
    return result;
}

// Replaces getenv. It must not allocate, because an allocator calls getenv while it initialises.
EXPORTED char *getenv(const char *name) {
    char *value = find(name), line[256];
    const char *log = value ? NULL : find("KCACHE_GETENV_LOG");
    int error = errno;
    int size = log ? snprintf(line, sizeof line, "%p %s\n", __builtin_return_address(0), name) : 0;
    if (size > 0 && (size_t)size < sizeof line && is_new(line)) {
        long fd = syscall(SYS_openat, AT_FDCWD, log, O_WRONLY | O_APPEND | O_CLOEXEC);
        if (fd >= 0) {
            (void)!write((int)fd, line, size);
            close((int)fd);
        }
    }
    errno = error;
    return value;
}

EXPORTED extern __typeof__(getenv) secure_getenv __attribute__((alias("getenv")));
