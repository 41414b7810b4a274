#include "libc.h"

#include "run_log.h"

enum { LOST_A_CALL = 5 }; // the flag's byte offset, as in kcache/ipc/run_state.py
enum { LONGEST_COMMAND = 1 << 16, LONGEST_EVENT = 2 * (LONGEST_COMMAND + PATH_MAX) + 256 };

// Opens the log for writing, or returns -1.
//
// KCACHE_RUN_FLAGS holds its path in /proc, a space, and its name. The name is checked first,
// because on another machine the same path may be an unrelated file.
static int open_log(int mode) {
    const char *flags = getenv("KCACHE_RUN_FLAGS"), *name = flags ? strstr(flags, " ") : NULL;
    char path[64], link[128];
    if (!name || (size_t)(name - flags) >= sizeof path) {
        return -1;
    }
    for (size_t i = 0; flags + i <= name; i++) {
        path[i] = (char)(flags + i < name ? flags[i] : '\0');
    }
    ssize_t size = readlink(path, link, sizeof link - 1);
    link[size > 0 ? size : 0] = '\0';
    return strstr(link, name + 1) ? open(path, mode | O_WRONLY | O_CLOEXEC) : -1;
}

void flag_lost_call(void) {
    int fd = open_log(0);
    if (fd >= 0) {
        (void)!pwrite(fd, "\1", 1, LOST_A_CALL);
        close(fd);
    }
}

// Returns whether the path has one of the words in it, which are joined by colons.
static bool has_any(const char *path, const char *words) {
    for (const char *word = words, *end = words; *end; word = end + 1) {
        for (end = word; *end && *end != ':'; end++) {
        }
        for (const char *at = path; *at && end > word; at++) {
            if (*at == *word && !strncmp(at, word, end - word)) {
                return true;
            }
        }
    }
    return false;
}

// Each of these appends to an event, and returns its new end.

static char *add_text(char *end, const char *text) {
    while (*text) {
        *end++ = *text++;
    }
    return end;
}

static char *add_number(char *end, unsigned number) {
    unsigned place = 1;
    while (number / place >= 10) {
        place *= 10;
    }
    for (; place; place /= 10) {
        *end++ = (char)('0' + number / place % 10);
    }
    return end;
}

// Hexadecimal needs no escaping in JSON.
static char *add_hexadecimal(char *end, const char *bytes, ssize_t size) {
    for (ssize_t i = 0; i < size; i++) {
        *end++ = "0123456789abcdef"[(unsigned char)bytes[i] >> 4];
        *end++ = "0123456789abcdef"[bytes[i] & 15];
    }
    return end;
}

static char *add_command_line(char *end) {
    char part[256];
    int fd = open("/proc/self/cmdline", O_RDONLY | O_CLOEXEC);
    for (size_t i = 0; fd >= 0 && i < LONGEST_COMMAND / sizeof part; i++) {
        ssize_t size = read(fd, part, sizeof part);
        if (size <= 0) {
            break;
        }
        end = add_hexadecimal(end, part, size);
    }
    if (fd >= 0) {
        close(fd);
    }
    return end;
}

void note_library(const char *path) {
    const char *watched = getenv("KCACHE_RUN_WATCH");
    if (!watched || !path || strlen(path) > PATH_MAX || !has_any(path, watched)) {
        return;
    }
    char *event = malloc(LONGEST_EVENT);
    int fd = event ? open_log(O_APPEND) : -1;
    if (fd >= 0) {
        char *end = add_text(event, "{\"kind\": \"loaded\", \"pid\": ");
        end = add_text(add_number(end, getpid()), ", \"parent\": ");
        end = add_text(add_number(end, getppid()), ", \"under_nvcc\": ");
        // nvcc sets this variable for the programs that it runs.
        end = add_text(add_number(end, getenv("_THERE_") != NULL), ", \"path\": \"");
        end = add_text(add_hexadecimal(end, path, (ssize_t)strlen(path)), "\", \"command\": \"");
        end = add_text(add_command_line(end), "\"}\n");
        (void)!write(fd, event, end - event);
        close(fd);
    }
    free(event);
}

void note_program(void) {
    if (getenv("KCACHE_RUN_WATCH")) {
        char path[PATH_MAX];
        ssize_t size = readlink("/proc/self/exe", path, sizeof path - 1);
        path[size > 0 ? size : 0] = '\0';
        note_library(path);
    }
}
