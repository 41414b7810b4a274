// Checks the statuses of a hit's installed headers, for kcache/util/stat_cache.py. A kernel has a
// hundred or more, so in Python this took as long as all the rest of a hit.

#define _GNU_SOURCE
#include <fcntl.h>
#include <limits.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define EXPORTED __attribute__((visibility("default")))

// As `signature` in stat_cache.py. All zeros stand for a path that leads to nothing.
struct signature {
    uint64_t device, inode, size, modified, changed;
};

// The folder of the last path. A lookup from there spares the kernel a walk down from the root.
struct folder {
    char path[PATH_MAX];
    size_t length;
    int fd;
};

static uint64_t nanoseconds(struct timespec time) {
    return (uint64_t)time.tv_sec * 1000000000 + (uint64_t)time.tv_nsec;
}

static void leave(struct folder *folder) {
    if (folder->fd >= 0) {
        close(folder->fd);
    }
    folder->fd = -1;
}

// Opens the folder of `path`, unless that is open. Returns the rest of the path, or all of it if
// the folder can't be opened.
static const char *enter(struct folder *folder, const char *path) {
    const char *slash = strrchr(path, '/');
    size_t length = slash && slash[1] && slash - path < PATH_MAX - 1 ? slash + 1 - path : 0;
    if (length != folder->length || memcmp(path, folder->path, length) != 0) {
        leave(folder);
        *(char *)mempcpy(folder->path, path, length) = 0;
        folder->length = length;
        folder->fd = open(folder->path, O_PATH | O_DIRECTORY | O_CLOEXEC);
    }
    return folder->fd < 0 ? path : path + length;
}

static struct signature signature_of(struct folder *folder, const char *path) {
    const char *name = enter(folder, path);
    struct stat status;
    if (fstatat(folder->fd < 0 ? AT_FDCWD : folder->fd, name, &status, 0)) {
        return (struct signature){0};
    }
    return (struct signature){status.st_dev, status.st_ino, status.st_size,
                              nanoseconds(status.st_mtim), nanoseconds(status.st_ctim)};
}

// Returns whether each of `count` paths has its signature. A zero ends each of the `paths`.
EXPORTED bool kcache_statuses_hold(const char *paths, const char *signatures, int count) {
    struct folder folder = {.fd = -1};
    bool is_same = true;
    for (; is_same && count--; paths += strlen(paths) + 1) {
        struct signature now = signature_of(&folder, paths);
        is_same = memcmp(&now, signatures, sizeof now) == 0;
        signatures += sizeof now;
    }
    leave(&folder);
    return is_same;
}
