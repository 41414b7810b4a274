#include "libc.h"

#include "run_log.h"

enum { LOST_A_CALL = 5 }; // the flag's byte offset, as in kcache/ipc/run_state.py
enum { LONGEST_NAME = 100 };
enum { LONGEST_COMMAND = 1 << 16, LONGEST_EVENT = 2 * (LONGEST_COMMAND + PATH_MAX) + 256 };

// KCACHE_RUN_FLAGS holds the log's path in /proc, a space, and its name. Returns the name, or NULL.
static const char *log_name(void) {
    const char *flags = getenv("KCACHE_RUN_FLAGS"), *space = flags ? strstr(flags, " ") : NULL;
    return space && strlen(space) < LONGEST_NAME ? space + 1 : NULL;
}

// Opens the log for writing, or returns -1. Its name is checked first, because on another machine
// the same path may be an unrelated file.
static int open_log(const char *name, int mode) {
    const char *flags = getenv("KCACHE_RUN_FLAGS");
    char path[64], link[2 * LONGEST_NAME];
    if (!flags || (size_t)(name - flags) > sizeof path) {
        return -1;
    }
    for (size_t i = 0; flags + i < name; i++) {
        path[i] = (char)(flags + i + 1 < name ? flags[i] : '\0');
    }
    ssize_t size = readlink(path, link, sizeof link - 1);
    link[size > 0 ? size : 0] = '\0';
    return strstr(link, name) ? open(path, mode | O_WRONLY | O_CLOEXEC) : -1;
}

// Sends a message to the log's socket, as `_send` in kcache/ipc/run_state.py does.
static void send_to_log(const char *name, const char *message, size_t size) {
    static struct sockaddr_un address; // static, since zeroing it would call memset
    size_t name_size = strlen(name);
    address.sun_family = AF_UNIX;
    for (size_t i = 0; i < name_size / 2; i++) {
        address.sun_path[i + 1] = name[i];
    }
    struct iovec parts[] = {{(void *)name, name_size}, {(void *)message, size}};
    struct msghdr whole = {.msg_name = &address,
                           .msg_namelen =
                               offsetof(struct sockaddr_un, sun_path) + 1 + name_size / 2,
                           .msg_iov = parts,
                           .msg_iovlen = 2};
    int channel = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    if (channel >= 0) {
        (void)sendmsg(channel, &whole, MSG_NOSIGNAL);
        close(channel);
    }
}

void flag_lost_call(void) {
    const char *name = log_name();
    int fd = name ? open_log(name, 0) : -1;
    if (fd >= 0) {
        (void)!pwrite(fd, "\1", 1, LOST_A_CALL);
        close(fd);
    } else if (name) {
        send_to_log(name, &(char){LOST_A_CALL}, 1);
    }
}

static void add_event(const char *event, size_t size) {
    const char *name = log_name();
    int fd = name ? open_log(name, O_APPEND) : -1;
    if (fd >= 0) {
        (void)!write(fd, event, size);
        close(fd);
    } else if (name) {
        send_to_log(name, event, size);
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
    if (event) {
        char *end = add_text(event, "{\"kind\": \"loaded\", \"pid\": ");
        end = add_text(add_number(end, getpid()), ", \"parent\": ");
        end = add_text(add_number(end, getppid()), ", \"under_nvcc\": ");
        // nvcc sets this variable for the programs that it runs.
        end = add_text(add_number(end, getenv("_THERE_") != NULL), ", \"path\": \"");
        end = add_text(add_hexadecimal(end, path, (ssize_t)strlen(path)), "\", \"command\": \"");
        end = add_text(add_command_line(end), "\"}\n");
        add_event(event, end - event);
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
