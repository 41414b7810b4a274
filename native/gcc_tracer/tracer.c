// Preloaded into nvcc and every program that nvcc runs. It reports each program's path to kcache's
// worker. In the preprocessor, cc1plus, it also lets the worker see and redirect the files that are
// opened. kcache/tools/nvcc/tracer.py is the other end.
//
// A message to the worker is a list of notes, each a tag, a path and a NUL. The worker replies to
// the last note only, with AS_IT_IS, NOT_THERE, or INSTEAD followed by the path to use.

#define _GNU_SOURCE
#include <errno.h>
#include <limits.h>
#include <linux/fcntl.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <unistd.h>

#define EXPORTED __attribute__((visibility("default")))

enum { PROGRAM = 'p', SOURCE = 's', FOLDER = 'f', OPEN = 'o', END = 'e' };
enum { READ = 'r', FOUND = '+', NOT_FOUND = '-' }; // notes that need no reply
enum { AS_IT_IS = '=', NOT_THERE = '!', INSTEAD = '>' };
enum { MOST_DESCRIPTORS = 4096 };

static int worker = -1; // the socket; it stays open only in the single-threaded preprocessor
static char instead[PATH_MAX + 2]; // the worker's last reply
// By descriptor: the path of each header whose snapshot has been opened but not yet read.
static char *unread[MOST_DESCRIPTORS];

static char notes[1 << 15];
static size_t noted;
// The folders that hold none of the user's headers, one on each line.
static const char *fixed_folders;

// Sends the queued notes, waits for the worker's reply, and returns the reply's tag.
static char send_notes(void) {
    ssize_t size = 0;
    if (send(worker, notes, noted, MSG_NOSIGNAL) < 0 ||
        (size = recv(worker, instead, sizeof instead - 1, 0)) <= 0) {
        _exit(EXIT_FAILURE); // the worker is gone, so nobody needs this compile
    }
    instead[size] = '\0';
    noted = 0;
    return instead[0];
}

// Queues a note. It goes out with the next question, or when the queue is full.
static void note(char tag, const char *path) {
    size_t size = strnlen(path, PATH_MAX);
    if (noted + size + 2 > sizeof notes) {
        send_notes();
    }
    notes[noted] = tag;
    memcpy(notes + noted + 1, path, size);
    notes[noted + 1 + size] = '\0';
    noted += size + 2;
}

static char ask(char tag, const char *path) {
    note(tag, path);
    return send_notes();
}

// Returns whether a path can be opened without asking the worker, and reported afterwards. Most of
// a compile's two thousand lookups are in these folders, and a round trip for each would be slow.
static bool is_in_a_fixed_folder(const char *path) {
    for (const char *start = fixed_folders, *end = NULL; start && (end = strchr(start, '\n'));
         start = end + 1) {
        if (!strncmp(path, start, end - start)) {
            return true;
        }
    }
    return false;
}

__attribute__((destructor)) static void finish(void) {
    if (worker >= 0) {
        ask(END, "");
    }
}

// Reports this program to the worker. Only a cc1plus that reads the source stays connected.
__attribute__((constructor)) static void start(int count, char **arguments) {
    const char *name = getenv("KCACHE_TRACER");
    const char *source = getenv("KCACHE_TRACER_SOURCE");
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    if (!name || !source || strlen(name) >= sizeof address.sun_path) {
        return;
    }
    memcpy(address.sun_path + 1, name, strlen(name));
    worker = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);
    if (worker < 0 || connect(worker, (struct sockaddr *)&address,
                              offsetof(struct sockaddr_un, sun_path) + 1 + strlen(name))) {
        _exit(EXIT_FAILURE);
    }
    char program[PATH_MAX] = "";
    if (readlink("/proc/self/exe", program, sizeof program - 1) > 0) {
        ask(PROGRAM, program);
    }
    for (int i = 1; i < count && !strcmp(program_invocation_short_name, "cc1plus"); i++) {
        if (!strcmp(arguments[i], source) && ask(SOURCE, source) == INSTEAD) {
            // Use the source's original path, so that quoted includes are looked for beside it.
            arguments[i] = strdup(instead + 1);
            fixed_folders = getenv("KCACHE_TRACER_FIXED");
            return;
        }
    }
    close(worker);
    worker = -1;
}

// Replaces open. The worker may hide a file from the preprocessor, or substitute a snapshot of it.
EXPORTED int open(const char *path, int flags, ...) {
    va_list rest;
    va_start(rest, flags);
    unsigned mode = va_arg(rest, unsigned);
    va_end(rest);
    bool is_traced = worker >= 0 && (flags & O_ACCMODE) == O_RDONLY;
    bool is_fixed = is_traced && is_in_a_fixed_folder(path);
    int answer = is_traced && !is_fixed ? ask(OPEN, path) : AS_IT_IS;
    if (answer == NOT_THERE) {
        errno = ENOENT;
        return -1;
    }
    long fd = syscall(SYS_openat, AT_FDCWD, answer == INSTEAD ? instead + 1 : path, flags, mode);
    if (is_fixed) {
        int error = errno;
        note(fd < 0 ? NOT_FOUND : FOUND, path);
        errno = error;
    }
    if (fd >= MOST_DESCRIPTORS && answer == INSTEAD) {
        note(READ, path); // `unread` can't track this descriptor, so assume that it is read
    } else if (fd >= 0 && fd < MOST_DESCRIPTORS && worker >= 0) {
        free(unread[fd]);
        unread[fd] = answer == INSTEAD ? strdup(path) : NULL;
    }
    return (int)fd;
}

// Replaces read, to report a header's first read. __has_include opens a file without reading it,
// and the compile then does not depend on the file's contents.
EXPORTED ssize_t read(int fd, void *buffer, size_t size) {
    if (fd >= 0 && fd < MOST_DESCRIPTORS && unread[fd]) {
        note(READ, unread[fd]);
        free(unread[fd]);
        unread[fd] = NULL;
    }
    return syscall(SYS_read, fd, buffer, size);
}

// Some distributions build gcc with _FORTIFY_SOURCE, and it then calls this in place of read.
EXPORTED ssize_t __read_chk(int fd, void *buffer, size_t size, size_t room) {
    if (size > room) {
        abort();
    }
    return read(fd, buffer, size);
}

// Replaces stat. gcc never searches an include folder that was missing when it started. So it is
// shown an empty folder instead, and the worker learns of each header that could appear there.
static int status_of(const char *path, void *status) {
    long result = syscall(SYS_newfstatat, AT_FDCWD, path, status, 0);
    if (result && errno == ENOENT && worker >= 0 && ask(FOLDER, path) == INSTEAD) {
        result = syscall(SYS_newfstatat, AT_FDCWD, instead + 1, status, 0);
    }
    return (int)result;
}

// Programs that were built against a glibc before 2.33 pass a version number first.
static int versioned_status_of(int version, const char *path, void *status) {
    (void)version;
    return status_of(path, status);
}

EXPORTED extern __typeof__(open) open64 __attribute__((alias("open")));
EXPORTED extern __typeof__(status_of) stat __attribute__((alias("status_of")));
EXPORTED extern __typeof__(status_of) stat64 __attribute__((alias("status_of")));
EXPORTED extern __typeof__(versioned_status_of) __xstat
    __attribute__((alias("versioned_status_of")));
EXPORTED extern __typeof__(versioned_status_of) __xstat64
    __attribute__((alias("versioned_status_of")));
