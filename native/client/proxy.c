// Each call to the proxy opens a new connection. No descriptor stays open between calls, so the
// program is free to fork or to close every descriptor. docs/internals/formats.md has the protocol.

#define _GNU_SOURCE
#include "proxy.h"
#include "tags.h"
#include "variables.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <sched.h>
#include <signal.h>
#include <spawn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

enum { VERSION = 4, SILENCE_SECONDS = 30, REST_SECONDS = 30, TRIES = 3, MOST_WORDS = 256 };
enum { POLL_MICROSECONDS = 2000 };
static const int64_t SECOND = 1000000;

// The fixed start of every message. A JSON head and a payload follow it.
struct __attribute__((packed)) start {
    char magic[2];
    uint16_t version;
    uint32_t head_size, payload_size;
};

// FNV-1a.
static uint64_t hash(const void *bytes, size_t size) {
    uint64_t sum = 0xcbf29ce484222325;
    for (size_t i = 0; i < size; i++) {
        sum = (sum ^ ((const unsigned char *)bytes)[i]) * 0x100000001b3;
    }
    return sum;
}

// Adler-32, chosen because the proxy can compute it quickly too, with zlib.
static uint32_t checksum(const char *bytes, size_t size) {
    uint64_t low = 1, high = 0;
    for (size_t i = 0; i < size; i++) {
        low += (unsigned char)bytes[i];
        high += low;
        if (i % 65536 == 65535 || i == size - 1) {
            low %= 65521, high %= 65521;
        }
    }
    return high << 16 | low;
}

// Writes the name of the proxy's abstract socket. The name holds a hash of variables and
// namespaces, so that processes share a proxy if they would read the same settings and see the same
// files.
static void name_proxy(char *name, size_t size) {
    static const char *const starts[] = {
        "KCACHE_",   "HOME=",   "XDG_", "LD_LIBRARY_PATH=", "AWS_", "AZURE_",
        "IDENTITY_", "GOOGLE_", "GCE_", "SERVICE_ACCOUNT",  "TZ="};
    static const char *const spaces[] = {"/proc/self/ns/mnt", "/proc/self/ns/pid"};
    uint64_t sum = 0;
    for (char **variable = variables(); variable && *variable; variable++) {
        for (size_t i = 0; i < sizeof starts / sizeof *starts; i++) {
            if (!strncmp(*variable, starts[i], strlen(starts[i]))) {
                sum += hash(*variable, strlen(*variable));
            }
        }
    }
    for (size_t i = 0; i < sizeof spaces / sizeof *spaces; i++) {
        char link[64];
        ssize_t length = readlink(spaces[i], link, sizeof link);
        sum += hash(link, length > 0 ? length : 0);
    }
    (void)snprintf(name, size, "kcache-proxy-%d-%u-%016lx", VERSION, geteuid(), sum);
}

// Connects to an abstract socket. Returns -1 if that fails, or if another user is listening on it.
static int connect_to(const char *name) {
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    struct timeval silence = {.tv_sec = SILENCE_SECONDS};
    struct ucred peer;
    socklen_t size = sizeof peer;
    memcpy(address.sun_path + 1, name, strlen(name));
    int channel = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (channel < 0) {
        return -1;
    }
    if (setsockopt(channel, SOL_SOCKET, SO_RCVTIMEO, &silence, sizeof silence) ||
        setsockopt(channel, SOL_SOCKET, SO_SNDTIMEO, &silence, sizeof silence) ||
        connect(channel, (struct sockaddr *)&address,
                offsetof(struct sockaddr_un, sun_path) + 1 + strlen(name)) ||
        getsockopt(channel, SOL_SOCKET, SO_PEERCRED, &peer, &size) || peer.uid != geteuid()) {
        close(channel);
        return -1;
    }
    return channel;
}

// Runs the command that starts the proxy, and waits for it.
//
// `lines` holds one argument on each line. Its two empty lines are placeholders for the socket's
// name and for the proxy's first client. The command exits as soon as the
// socket is listening, and the proxy lives on in a fork that is not a child of this process.
static void start_proxy(const char *lines, char *name, pid_t first_client) {
    char *command = strdup(lines), *rest = command, *words[MOST_WORDS + 1] = {0}, client[32];
    (void)snprintf(client, sizeof client, "%d native", first_client);
    char *for_the_gap = name;
    for (int count = 0; rest && count < MOST_WORDS; count++) {
        char *word = strsep(&rest, "\n");
        words[count] = *word ? word : for_the_gap;
        for_the_gap = *word ? for_the_gap : client;
    }
    posix_spawn_file_actions_t actions;
    posix_spawnattr_t attributes;
    sigset_t none, all;
    sigemptyset(&none);
    sigfillset(&all);
    posix_spawn_file_actions_init(&actions);
    const char *level = value_of("KCACHE_LOG=");
    for (int fd = 0; fd < (level && !strcmp(level, "debug") ? 2 : 3); fd++) {
        posix_spawn_file_actions_addopen(&actions, fd, "/dev/null", O_RDWR, 0);
    }
    posix_spawnattr_init(&attributes);
    posix_spawnattr_setsigmask(&attributes, &none);
    posix_spawnattr_setsigdefault(&attributes, &all);
    posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP | POSIX_SPAWN_SETSIGMASK |
                                              POSIX_SPAWN_SETSIGDEF);
    // A subreaper that adopted the proxy could wait for it, and it for the subreaper.
    int is_subreaper = 0;
    if (!prctl(PR_GET_CHILD_SUBREAPER, &is_subreaper) && is_subreaper) {
        prctl(PR_SET_CHILD_SUBREAPER, 0UL);
    }
    pid_t pid = 0;
    if (command && !posix_spawn(&pid, words[0], &actions, &attributes, words, variables())) {
        while (waitpid(pid, NULL, 0) < 0 && errno == EINTR) {
        }
    }
    if (is_subreaper) {
        prctl(PR_SET_CHILD_SUBREAPER, 1UL);
    }
    posix_spawnattr_destroy(&attributes);
    posix_spawn_file_actions_destroy(&actions);
    free(command);
}

static bool send_all(int channel, const void *bytes, size_t size) {
    for (size_t done = 0; done < size;) {
        ssize_t more = send(channel, (const char *)bytes + done, size - done, MSG_NOSIGNAL);
        if (more < 0 && errno != EINTR) {
            return false;
        }
        done += more > 0 ? more : 0;
    }
    return true;
}

// In microseconds. Floating point would set the program's exception flags.
static int64_t now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * SECOND + time.tv_nsec / 1000;
}

// Receives exactly `size` bytes. Fails if the proxy sends nothing for SILENCE_SECONDS.
//
// The socket's own timeout is not enough: every signal restarts it, so under a profiler's timer it
// would never expire. A process that was stopped for a while also passes the deadline, so a
// non-blocking read still collects whatever the proxy has sent in the meantime.
static bool receive_all(int channel, void *bytes, size_t size) {
    int64_t deadline = now() + SILENCE_SECONDS * SECOND;
    for (size_t done = 0; done < size;) {
        int flags = now() > deadline ? MSG_DONTWAIT : 0;
        ssize_t more = recv(channel, (char *)bytes + done, size - done, flags);
        if (more > 0) {
            done += more;
            deadline = now() + SILENCE_SECONDS * SECOND;
        } else if (!more) {
            errno = ECONNRESET;
            return false;
        } else if (errno != EINTR) {
            return false;
        }
    }
    return true;
}

// Polls for an answer for up to 2 ms, in which most hits come. Waking a core that has gone to sleep
// can take longer than a hit does, and a link asks once for each of its inputs.
static void poll_briefly(int channel) {
    struct pollfd answer = {.fd = channel, .events = POLLIN};
    for (int64_t end = now() + POLL_MICROSECONDS; !poll(&answer, 1, 0) && now() < end;) {
        sched_yield();
    }
}

// Receives the answer and checks it against the checksum at its end. Skips messages with no
// payload, which are the proxy's heartbeats while it works.
static bool receive_answer(int channel, struct fields *answer) {
    poll_briefly(channel);
    struct start start = {.payload_size = 0};
    while (!start.payload_size) {
        free_fields(answer);
        if (!receive_all(channel, &start, sizeof start) || memcmp(start.magic, "KC", 2) != 0 ||
            start.version != VERSION || start.head_size > MOST_BYTES ||
            start.payload_size > MOST_BYTES ||
            !(answer->bytes = malloc((size_t)start.head_size + start.payload_size + 1)) ||
            !receive_all(channel, answer->bytes, start.head_size) ||
            !receive_all(channel, answer->bytes, start.payload_size)) {
            return false;
        }
    }
    uint32_t sum = 0;
    if (start.payload_size < sizeof sum) {
        return false;
    }
    answer->size = start.payload_size - sizeof sum;
    memcpy(&sum, answer->bytes + answer->size, sizeof sum);
    return sum == checksum(answer->bytes, answer->size) && is_well_formed(answer);
}

static bool send_message(int channel, const char *type, pid_t client,
                         const struct fields *payload) {
    char head[96];
    int size = snprintf(head, sizeof head, "{\"type\":\"%s\",\"pid\":%d,\"token\":\"native\"}",
                        type, client);
    struct start start = {{'K', 'C'}, VERSION, size, payload->size};
    return send_all(channel, &start, sizeof start) && send_all(channel, head, size) &&
           send_all(channel, payload->bytes, payload->size);
}

// The client that last got an answer. A forked child inherits its parent's id here, and so sends
// no "leave" unless it has been answered itself.
static _Atomic pid_t served_process;

// At exit, tells the proxy that this process is leaving, and waits while the proxy writes the
// process's statistics, since nothing may be written on its behalf once it has ended.
__attribute__((destructor)) static void leave_proxy(void) {
    char name[64];
    name_proxy(name, sizeof name);
    int channel = served_process == getpid() ? connect_to(name) : -1;
    if (channel >= 0) {
        struct start reply;
        (void)(send_message(channel, "leave", getpid(), &(struct fields){0}) &&
               receive_all(channel, &reply, sizeof reply));
        close(channel);
    }
}

static void warn(const char *text, size_t size) { (void)!write(STDERR_FILENO, text, size); }

struct fields ask_proxy(const struct fields *call, pid_t client) {
    static const char warning[] =
        "kcache: warning: can't reach kcache's proxy; the program will compile by itself\n";
    // After a failure the proxy is not tried for REST_SECONDS, or every kernel would wait for it.
    static _Atomic int64_t rests_until;
    const char *command = value_of("KCACHE_RUN_SPAWN=");
    struct fields answer = {0};
    char name[64];
    name_proxy(name, sizeof name);
    for (int try = 0; try < TRIES && command && now() >= rests_until; try++) {
        int channel = connect_to(name);
        if (channel < 0) {
            start_proxy(command, name, client);
            channel = connect_to(name);
        }
        errno = 0;
        bool is_answered = channel >= 0 && send_message(channel, "call", client, call) &&
                           receive_answer(channel, &answer);
        bool is_stuck = errno == EAGAIN;
        if (channel >= 0) {
            shutdown(channel, SHUT_RDWR); // close is not enough if a fork holds the descriptor too
            close(channel);
        }
        if (is_answered) {
            served_process = client;
            struct field said = find_field(&answer, WARNINGS);
            if (said.size) {
                warn(said.bytes, said.size);
            }
            return answer;
        }
        free_fields(&answer);
        if (is_stuck) {
            break;
        }
    }
    if (!rests_until && command) {
        warn(warning, sizeof warning - 1);
    }
    rests_until = now() >= rests_until ? now() + REST_SECONDS * SECOND : rests_until;
    return answer;
}
