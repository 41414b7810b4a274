// Notes each program of the command, and each start of one, so that a program that has not loaded
// this library shows as a start too many. Also watches gcc expand `__FILE__` and `__TIMESTAMP__`.

#define _GNU_SOURCE
#include "tracer.h"

#include <link.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/auxv.h>
#include <time.h>
#include <unistd.h>

// Code may compute with a file's path and leave no trace of it in the output. So gcc's front end is
// given a prefix to replace in `__FILE__` and its like, which no path has. It changes nothing, but
// gcc compares each such path with it, by strncmp.
#define NO_FOLDER "/dev/null/kcache"
static char watching_option[] = "-fmacro-prefix-map=" NO_FOLDER "=" NO_FOLDER;
enum { FIRST_GCC_WITH_THAT_OPTION = 8 };

EXPORTED int strncmp(const char *left, const char *right, size_t size) {
    if (size == sizeof NO_FOLDER - 1 && !strcmp(right, NO_FOLDER)) {
        note(EXPANDED, left, "");
    }
    for (; size && *left && *left == *right; size--) {
        left++, right++;
    }
    return size ? (unsigned char)*left - (unsigned char)*right : 0;
}

// gcc calls this only for `__TIMESTAMP__`.
EXPORTED char *asctime(const struct tm *time) {
    note(UNKNOWN, "it uses __TIMESTAMP__", "");
    return NEXT("asctime", char *(*)(const struct tm *))(time);
}

static size_t count_of(char *const *words) {
    size_t count = 0;
    while (words[count]) {
        count++;
    }
    return count;
}

// Notes that a program is about to start, and returns its arguments. Those of gcc's front end are
// copied to `room`, with `watching_option` added. The front end's folder is named for its version.
static char *const *starting(const char *path, char *const *words, size_t count, char **room) {
    note(STARTING, "", "");
    const char *name = strrchr(path, '/'), *version = name;
    if (strcmp(name ? name + 1 : path, "cc1") != 0 &&
        strcmp(name ? name + 1 : path, "cc1plus") != 0) {
        return words;
    }
    while (version && version > path && version[-1] != '/') {
        version--;
    }
    if (!version || strtol(version, NULL, 10) < FIRST_GCC_WITH_THAT_OPTION) {
        note(UNWATCHED, "", "");
        return words;
    }
    memcpy((void *)room, (const void *)words, count * sizeof *words);
    room[count] = watching_option;
    room[count + 1] = NULL;
    return room;
}

#define STARTING_WITH(path, words)                                                                 \
    ({                                                                                             \
        size_t count = count_of(words);                                                            \
        starting(path, words, count, (char **)__builtin_alloca((count + 2) * sizeof(char *)));     \
    })

static int started(int failure) {
    if (failure) {
        note(NOT_STARTED, "", "");
    }
    return failure;
}

// These are looked up in the constructor, since the child of a vfork must not allocate.
static __typeof__(&execve) real_execve, real_execvpe;

EXPORTED int execve(const char *path, char *const *words, char *const *variables) {
    return started(real_execve(path, STARTING_WITH(path, words), variables));
}

EXPORTED int execv(const char *path, char *const *words) { return execve(path, words, environ); }

EXPORTED int execvp(const char *name, char *const *words) {
    return started(real_execvpe(name, STARTING_WITH(name, words), environ));
}

#define SPAWN(name)                                                                                \
    EXPORTED int name(pid_t *pid, const char *path, const posix_spawn_file_actions_t *actions,     \
                      const posix_spawnattr_t *how, char *const *words, char *const *variables) {  \
        return started(NEXT(#name, __typeof__(&(name)))(pid, path, actions, how,                   \
                                                        STARTING_WITH(path, words), variables));   \
    }

SPAWN(posix_spawn)
SPAWN(posix_spawnp)

EXPORTED int system(const char *command) {
    note(STARTING, "", "");
    return NEXT("system", __typeof__(&system))(command);
}

EXPORTED FILE *popen(const char *command, const char *mode) {
    note(STARTING, "", "");
    return NEXT("popen", __typeof__(&popen))(command, mode);
}

// Notes the libraries that hold most of the assembler, the linker and NVVM.
static int note_library(struct dl_phdr_info *library, size_t size, void *unused) {
    (void)size, (void)unused;
    if (strstr(library->dlpi_name, "/libbfd") || strstr(library->dlpi_name, "/libnvvm")) {
        note(LIBRARY, library->dlpi_name, "");
    }
    return 0;
}

// Notes this program's path as it was started, its real path, and its arguments.
__attribute__((constructor)) static void note_program(int count, char **words) {
    real_execve = NEXT("execve", __typeof__(real_execve));
    real_execvpe = NEXT("execvpe", __typeof__(real_execvpe));
    char real[PATH_MAX] = "", *text = NULL;
    size_t size = 0;
    (void)!readlink("/proc/self/exe", real, sizeof real - 1);
    FILE *stream = open_memstream(&text, &size);
    for (int i = -1; stream && i < count; i++) {
        (void)fprintf(stream, SEPARATOR "%s", i < 0 ? real : words[i]);
    }
    if (stream && !fclose(stream)) {
        note(PROGRAM, (const char *)getauxval(AT_EXECFN), text);
    }
    free(text);
    dl_iterate_phdr(note_library, NULL);
}
