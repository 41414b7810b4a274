// Stands in for the C library's functions that take a path.
//
// `kcache warm` builds a recorded command at its recorded paths, since its output may show them.
// It names a scratch folder in KCACHE_TRACE_OVERLAY. The files below that folder's `root` then
// cover those of the machine, and all writes go there.

#define _GNU_SOURCE
#include "tracer.h"

#include <ctype.h>
#include <errno.h>
#include <linux/fcntl.h>
#include <stdarg.h>
#include <stdint.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

// <stdio.h>, <stdlib.h> and <sys/stat.h> are left out, since they may redirect the names below.
#pragma clang diagnostic ignored "-Wbuiltin-requires-header"
int snprintf(char *text, size_t size, const char *format, ...);
void free(void *memory);

enum { ROOM = 2 * PATH_MAX, TYPE_BITS = 0170000, FOLDER_TYPE = 0040000 };
static const int64_t SECOND = 1000000000;

// struct stat, as far as it is the same on x86-64 and AArch64, and the mode of each.
struct status {
    uint64_t device, inode;
#ifdef __x86_64__
    uint64_t links;
    uint32_t mode, other[5];
#else
    uint32_t mode, other[7];
#endif
    int64_t size, blocks[2];
    struct timespec accessed, modified, changed;
    int64_t unused[3];
};

static bool starts_with(const char *text, const char *start) {
    return !strncmp(text, start, strlen(start));
}

// Removes the overlay's folder from the start of a real path.
static char *uncovered(char *path) {
    const char *overlay = variable("KCACHE_TRACE_OVERLAY");
    if (path && overlay && starts_with(path, overlay) &&
        starts_with(path + strlen(overlay), "/root")) {
        const char *rest = path + strlen(overlay) + strlen("/root");
        rest = *rest ? rest : "/";
        memmove(path, rest, strlen(rest) + 1);
    }
    return path;
}

EXPORTED char *getcwd(char *path, size_t size) {
    return uncovered(NEXT("getcwd", char *(*)(char *, size_t))(path, size));
}

// Returns the path to use for `path`, which may be written into `room`.
static const char *covered(const char *path, bool is_written, char room[ROOM]) {
    const char *overlay = variable("KCACHE_TRACE_OVERLAY");
    if (!overlay || !path || !*path || starts_with(path, overlay) || !strcmp(path, "/dev/null")) {
        return path;
    }
    char folder[PATH_MAX] = "";
    int error = errno;
    if (*path != '/' && syscall(SYS_getcwd, folder, sizeof folder) > 0) {
        uncovered(folder);
    }
    (void)snprintf(room, ROOM, "%s/root%s%s%s", overlay, folder, *folder ? "/" : "", path);
    bool is_covered = is_written || !syscall(SYS_faccessat, AT_FDCWD, room, F_OK);
    errno = error;
    return is_covered ? room : room + strlen(overlay) + strlen("/root");
}

// The room is not initialised, since a compile tries tens of thousands of paths.
#define COVERED(path, is_written) covered(path, is_written, __builtin_alloca(ROOM))

static void note_probe(const char *path, bool is_found) {
    if (path && *path) {
        note(is_found ? PRESENT : ABSENT, path, "");
    }
}

// Notes a file that has been opened for reading, with a status from which kcache can tell that it
// is still the same when it is hashed. There is none if another write could leave the same ctime.
static void note_read(const char *path, int fd) {
    struct status status;
    struct timespec now;
    if (syscall(SYS_fstat, fd, &status) || (status.mode & TYPE_BITS) == FOLDER_TYPE) {
        note_probe(path, true);
        return;
    }
    clock_gettime(CLOCK_REALTIME_COARSE, &now);
    int64_t changed = status.changed.tv_sec * SECOND + status.changed.tv_nsec;
    int64_t age = now.tv_sec * SECOND + now.tv_nsec - changed;
    char text[80] = SEPARATOR;
    if (age > (status.changed.tv_nsec ? 0 : SECOND) || age < -SECOND) {
        (void)snprintf(text, sizeof text, SEPARATOR "%lu %ld %ld", status.inode, status.size,
                       changed);
    }
    note(READ, path, text);
}

static void note_open(const char *path, bool is_written, int fd) {
    int error = errno;
    if (is_written) {
        note(WRITTEN, path, "");
    } else if (fd >= 0) {
        note_read(path, fd);
    } else {
        note_probe(path, false);
    }
    errno = error;
}

// A path that starts at a descriptor can't be named.
static void check_folder(int folder, const char *path) {
    if (folder != AT_FDCWD && path && *path && *path != '/') {
        note(UNKNOWN, "a stage opens a file through its folder's descriptor: ", path);
    }
}

static int open_at(int folder, const char *path, int flags, unsigned mode) {
    bool is_written = (flags & O_ACCMODE) != O_RDONLY;
    check_folder(folder, path);
    int fd = (int)syscall(SYS_openat, folder, COVERED(path, is_written), flags, mode);
    note_open(path, is_written, fd);
    return fd;
}

#define MODE_AFTER(flags)                                                                          \
    ({                                                                                             \
        va_list rest;                                                                              \
        va_start(rest, flags);                                                                     \
        unsigned mode = va_arg(rest, unsigned);                                                    \
        va_end(rest);                                                                              \
        mode;                                                                                      \
    })

EXPORTED int open(const char *path, int flags, ...) {
    return open_at(AT_FDCWD, path, flags, MODE_AFTER(flags));
}

EXPORTED int openat(int folder, const char *path, int flags, ...) {
    return open_at(folder, path, flags, MODE_AFTER(flags));
}

EXPORTED int creat(const char *path, unsigned mode) {
    return open_at(AT_FDCWD, path, O_WRONLY | O_CREAT | O_TRUNC, mode);
}

ALIAS(open64, open);
ALIAS(__open_2, open);
ALIAS(__open64_2, open);
ALIAS(openat64, openat);
ALIAS(creat64, creat);

int fileno(void *stream);

static void *opened(const char *path, const char *mode, void *stream) {
    if (path) {
        note_open(path, strpbrk(mode, "wa+"), stream ? fileno(stream) : -1);
    }
    return stream;
}

EXPORTED void *fopen(const char *path, const char *mode) {
    void *(*real)(const char *, const char *) = NEXT("fopen", __typeof__(real));
    return opened(path, mode, real(COVERED(path, strpbrk(mode, "wa+")), mode));
}

EXPORTED void *freopen(const char *path, const char *mode, void *stream) {
    void *(*real)(const char *, const char *, void *) = NEXT("freopen", __typeof__(real));
    return opened(path, mode, real(COVERED(path, strpbrk(mode, "wa+")), mode, stream));
}

ALIAS(fopen64, fopen);
ALIAS(freopen64, freopen);

EXPORTED void *opendir(const char *path) {
    void *folder = NEXT("opendir", void *(*)(const char *))(COVERED(path, false));
    note(folder ? LISTED : ABSENT, path, "");
    return folder;
}

EXPORTED int fstatat(int folder, const char *path, void *status, int flags) {
    check_folder(folder, path);
    int result = (int)syscall(SYS_newfstatat, folder, COVERED(path, false), status, flags);
    note_probe(path, !result);
    return result;
}

EXPORTED int stat(const char *path, void *status) { return fstatat(AT_FDCWD, path, status, 0); }

EXPORTED int lstat(const char *path, void *status) {
    return fstatat(AT_FDCWD, path, status, AT_SYMLINK_NOFOLLOW);
}

// Programs that were built against a glibc before 2.33 pass a version number first.
EXPORTED int __xstat(int version, const char *path, void *status) {
    (void)version;
    return stat(path, status);
}

EXPORTED int __lxstat(int version, const char *path, void *status) {
    (void)version;
    return lstat(path, status);
}

ALIAS(fstatat64, fstatat);
ALIAS(stat64, stat);
ALIAS(lstat64, lstat);
ALIAS(__xstat64, __xstat);
ALIAS(__lxstat64, __lxstat);

EXPORTED int access(const char *path, int mode) {
    const char *used = COVERED(path, false);
    int result = (int)syscall(SYS_faccessat, AT_FDCWD, used, mode), error = errno;
    note_probe(path, !result || (error == EACCES && !syscall(SYS_faccessat, AT_FDCWD, used, F_OK)));
    errno = error;
    return result;
}

EXPORTED char *realpath(const char *path, char *room) {
    char *(*real)(const char *) = NEXT("canonicalize_file_name", __typeof__(real));
    char *found = uncovered(real(COVERED(path, false))), text[PATH_MAX + 1];
    if (!found) {
        note_probe(path, false);
        return NULL;
    }
    (void)snprintf(text, sizeof text, SEPARATOR "%s", found);
    note(RESOLVED, path, text);
    if (room) {
        memcpy(room, found, strlen(found) + 1);
        free(found);
    }
    return room ? room : found;
}

EXPORTED char *canonicalize_file_name(const char *path) { return realpath(path, NULL); }

ALIAS(__realpath_chk, realpath);

EXPORTED int mkstemps(char *path, int ending) {
    int fd = NEXT("mkstemps", int (*)(char *, int))(path, ending);
    note(WRITTEN, path, "");
    return fd;
}

EXPORTED int mkstemp(char *path) { return mkstemps(path, 0); }

ALIAS(mkstemps64, mkstemps);
ALIAS(mkstemp64, mkstemp);

EXPORTED int mkdir(const char *path, unsigned mode) {
    note(WRITTEN, path, "");
    return (int)syscall(SYS_mkdirat, AT_FDCWD, COVERED(path, true), mode);
}

EXPORTED int rename(const char *from, const char *to) {
    note(WRITTEN, to, "");
    return (int)syscall(SYS_renameat, AT_FDCWD, COVERED(from, true), AT_FDCWD, COVERED(to, true));
}

EXPORTED int chmod(const char *path, unsigned mode) {
    return (int)syscall(SYS_fchmodat, AT_FDCWD, COVERED(path, true), mode);
}

EXPORTED int chdir(const char *path) {
    note(UNKNOWN, "a stage changes its folder to ", path);
    return (int)syscall(SYS_chdir, path);
}

// Returns whether the code has `hash` in a function's name, as a cubin or PTX spells that.
static bool names_a_function(const char *code, size_t size, const char *hash) {
    for (const char *at = code; (at = memmem(at, code + size - at, hash, strlen(hash))); at++) {
        const char *name = at;
        while (name > code && (isalnum((unsigned char)name[-1]) || name[-1] == '_')) {
            name--;
        }
        if (name - code > 7 &&
            (starts_with(name - 6, ".text.") || starts_with(name - 7, ".entry "))) {
            return true;
        }
    }
    return false;
}

// Notes each array in PTX that starts with a slash. nvcc's own front end expands `__builtin_FILE`.
static void note_arrays(const char *code, size_t size) {
    const char start[] = "{47, ";
    for (const char *at = code; (at = memmem(at, code + size - at, start, strlen(start))); at++) {
        char text[PATH_MAX];
        size_t left = code + size - at;
        (void)snprintf(text, sizeof text, "%.*s", (int)(left < sizeof text ? left : sizeof text),
                       at);
        text[strcspn(text, "}")] = '\0';
        note(ARRAY, text, "");
    }
}

// nvcc puts a hash of the source's path into the module's id, and that id into private names. It
// may then compress the code, so its temporary files are searched before they are deleted.
// KCACHE_TRACE_HASH has the hash that kcache expects.
static void search_for_paths(const char *path) {
    const char *hash = variable("KCACHE_TRACE_HASH"), *ending = strrchr(path, '.');
    if (!hash || !ending || !strstr(".module_id .ptx .cubin", ending)) {
        return;
    }
    int fd = (int)syscall(SYS_openat, AT_FDCWD, path, O_RDONLY | O_CLOEXEC);
    off_t size = fd < 0 ? 0 : lseek(fd, 0, SEEK_END);
    void *data = size > 0 ? mmap(NULL, size, PROT_READ, MAP_PRIVATE, fd, 0) : NULL;
    if (data == MAP_FAILED) {
        note(UNKNOWN, "there is no memory to search ", path);
    } else if (data) {
        if (strcmp(ending, ".module_id") != 0 ? names_a_function(data, size, hash)
                                              : memmem(data, size, hash, strlen(hash)) != NULL) {
            note(HASH_FOUND, ending, "");
        }
        if (!strcmp(ending, ".ptx")) {
            note_arrays(data, size);
        }
        munmap(data, size);
    }
    if (fd >= 0) {
        close(fd);
    }
}

EXPORTED int unlink(const char *path) {
    search_for_paths(path);
    return (int)syscall(SYS_unlinkat, AT_FDCWD, COVERED(path, true), 0);
}

EXPORTED int remove(const char *path) {
    search_for_paths(path);
    return NEXT("remove", int (*)(const char *))(COVERED(path, true));
}
