#include "command.h"

#include <linux/errno.h>
#include <linux/fcntl.h>
#include <linux/memfd.h>
#include <linux/prctl.h>
#include <linux/un.h>

#include "constants.h"
#include "system.h"
#include "texts.h"

enum { AF_UNIX = 1, SOCK_STREAM = 1, SOCK_DGRAM = 2, GRND_NONBLOCK = 1 };
enum { SIGKILL = 9, SIGCHLD = 17, MOST_ARGUMENTS = 4096 };
// The descriptors that Python takes over, and then those that only this process and its forks use.
enum { LOG, LOG_SOCKET, CHANNEL, HELPERS_CHANNEL, FAILURE_IN, FAILURE_OUT, DESCRIPTORS };

static int fds[DESCRIPTORS] = {-1, -1, -1, -1, -1, -1};
static long inherited_mask, inherited_action[4]; // the action is that of SIGCHLD

void execute(struct command command) {
    bool has_a_path = has_any(*command.arguments, "/");
    const char *folders = has_a_path ? "" : command.folders;
    long error = -ENOENT;
    for (const char *folder;
         (error == -ENOENT || error == -ENOTDIR) && (folder = next_item(&folders));) {
        const char *path = JOINED(folder, *folder ? "/" : "", *command.arguments);
        error = is_full() ? 0
                          : system_call(SYS_execve, (long)path, (long)command.arguments,
                                        (long)command.variables, 0);
    }
}

static void close_one(int which) {
    system_call(SYS_close, fds[which], 0, 0, 0);
    fds[which] = -1;
}

// Opens all of `fds`, with the log as in kcache/run/run_log.py. Returns the log's name, or NULL.
static const char *open_all(void) {
    static unsigned char random[24];
    static char name[sizeof "kcache-" + 2 * sizeof random];
    static struct sockaddr_un address = {AF_UNIX, ""};
    long got = system_call(SYS_getrandom, (long)random, sizeof random, GRND_NONBLOCK, 0);
    char *end = append(name, "kcache-");
    for (size_t i = 0; i < 2 * sizeof random; i++) {
        *end++ = "0123456789abcdef"[random[i / 2] >> (i % 2 * 4) & 15];
    }
    append(address.sun_path + 1, name);
    long address_size = sizeof address.sun_family + 1 + (sizeof name - 1) / 2;
    fds[LOG] = (int)system_call(SYS_memfd_create, (long)name, MFD_CLOEXEC, 0, 0);
    fds[LOG_SOCKET] = (int)system_call(SYS_socket, AF_UNIX, SOCK_DGRAM | O_CLOEXEC, 0, 0);
    bool has_failed =
        got != sizeof random || fds[LOG] <= 2 || // which Python would take for a standard stream
        system_call(SYS_ftruncate, fds[LOG], EVENTS_START, 0, 0) ||
        system_call(SYS_bind, fds[LOG_SOCKET], (long)&address, address_size, 0) ||
        system_call(SYS_socketpair, AF_UNIX, SOCK_STREAM | O_CLOEXEC, 0, (long)&fds[CHANNEL]) ||
        system_call(SYS_pipe2, (long)&fds[FAILURE_IN], O_CLOEXEC, 0, 0);
    return has_failed ? NULL : name;
}

static void hold_signals(void) {
    static long all = -1, default_action[4];
    system_call(SYS_rt_sigprocmask, SIG_BLOCK, (long)&all, (long)&inherited_mask, SIGNAL_SET_SIZE);
    system_call(SYS_rt_sigaction, SIGCHLD, (long)default_action, (long)inherited_action,
                SIGNAL_SET_SIZE);
}

static void restore_signals(void) {
    system_call(SYS_rt_sigaction, SIGCHLD, (long)inherited_action, 0, SIGNAL_SET_SIZE);
    system_call(SYS_rt_sigprocmask, SIG_SETMASK, (long)&inherited_mask, 0, SIGNAL_SET_SIZE);
}

// Returns the process id of the command, which dies with this process, or 0 if it can't be started.
static long fork_command(struct command command, long own_pid) {
    static char failure;
    long pid = system_call(SYS_clone, SIGCHLD, 0, 0, 0);
    if (!pid) {
        system_call(SYS_prctl, PR_SET_PDEATHSIG, SIGKILL, 0, 0);
        if (system_call(SYS_getppid, 0, 0, 0, 0) == own_pid) {
            restore_signals();
            execute(command);
        }
        system_call(SYS_write, fds[FAILURE_OUT], (long)&failure, 1, 0);
        system_call(SYS_exit, 1, 0, 0, 0);
    }
    close_one(FAILURE_OUT); // so that the pipe closes unwritten once the command has started
    if (pid > 0 && system_call(SYS_read, fds[FAILURE_IN], (long)&failure, 1, 0) == 1) {
        system_call(SYS_wait4, pid, 0, 0, 0);
        return 0;
    }
    return pid > 0 ? pid : 0;
}

// Starts the process of kcache/run/group_signals.py, and returns its id, or 0 at a process limit.
static long fork_helper(char **arguments, char **variables) {
    long pid = system_call(SYS_clone, SIGCHLD, 0, 0, 0);
    if (!pid) {
        static char *library_path[2];
        for (; *variables; variables++) {
            *library_path = after(*variables, "LD_LIBRARY_PATH=") ? *variables : *library_path;
        }
        long null = system_call(SYS_openat, AT_FDCWD, (long)"/dev/null", O_WRONLY | O_CLOEXEC, 0);
        for (int fd = 0; fd <= 2; fd++) {
            system_call(SYS_dup3, fd ? null : fds[HELPERS_CHANNEL], fd, 0, 0);
        }
        system_call(SYS_execve, (long)*arguments, (long)arguments, (long)library_path, 0);
        system_call(SYS_exit, 1, 0, 0, 0);
    }
    return pid > 0 ? pid : 0;
}

const char *start_as_child(struct command command, const char *python) {
    static char *helper[MOST_ARGUMENTS] = {NULL, "-I", "-S", "-c", GROUP_SIGNALS_SCRIPT};
    helper[0] = (char *)python;
    for (int i = 0; command.arguments[i] && 5 + i < MOST_ARGUMENTS - 1; i++) {
        helper[5 + i] = command.arguments[i];
    }
    long own_pid = system_call(SYS_getpid, 0, 0, 0, 0), pid = 0;
    const char *name = open_all();
    if (name) {
        char **end = command.variables;
        while (*end) {
            end++;
        }
        *end = JOINED("KCACHE_RUN_FLAGS=/proc/", decimal(own_pid), "/fd/", decimal(fds[LOG]), " ",
                      name);
        hold_signals();
        if (!(pid = fork_command(command, own_pid))) {
            restore_signals();
        }
    }
    if (!pid) {
        for (int which = 0; which < DESCRIPTORS; which++) {
            close_one(which);
        }
        return NULL;
    }
    long helper_pid = fork_helper(helper, command.variables);
    for (int which = LOG; which <= CHANNEL; which++) {
        system_call(SYS_fcntl, fds[which], F_SETFD, 0, 0);
    }
    return JOINED("_KCACHE_STARTED=", name, " ", decimal(pid), " ", decimal(helper_pid), " ",
                  decimal(fds[LOG]), " ", decimal(fds[LOG_SOCKET]), " ", decimal(fds[CHANNEL]));
}
