#define _GNU_SOURCE
#include "traced_run.h"

#include "../trace_file.h"
#include "tags.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/signalfd.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <termios.h>
#include <unistd.h>

// A pipe or a terminal through which the child's stdout or stderr passes.
struct stream {
    int ours, theirs;
};

bool write_all(int fd, const char *bytes, size_t size) {
    while (size) {
        ssize_t done = write(fd, bytes, size);
        if (done < 0 && errno == EAGAIN) {
            poll(&(struct pollfd){.fd = fd, .events = POLLOUT}, 1, -1);
        } else if (done < 0 && errno != EINTR) {
            return false;
        }
        bytes += done > 0 ? done : 0, size -= done > 0 ? done : 0;
    }
    return true;
}

// Returns whether stdout and stderr are one file, in which the order of their lines shows.
static bool are_merged(void) {
    struct stat out, errors;
    return !fstat(STDOUT_FILENO, &out) && !fstat(STDERR_FILENO, &errors) &&
           out.st_dev == errors.st_dev && out.st_ino == errors.st_ino;
}

bool describe_streams(char *text, size_t size) {
    struct winsize window = {0};
    if (isatty(STDERR_FILENO)) {
        ioctl(isatty(STDIN_FILENO) ? STDIN_FILENO : STDERR_FILENO, TIOCGWINSZ, &window);
        (void)snprintf(text, size, "a terminal of %d columns%s", window.ws_col,
                       are_merged() ? "" : " for stderr");
    } else {
        (void)snprintf(text, size, "%s", are_merged() ? "merged" : "separate");
    }
    return fcntl(STDOUT_FILENO, F_GETFD) >= 0 && fcntl(STDERR_FILENO, F_GETFD) >= 0;
}

// Opens a stream for `fd`. A terminal gets a terminal, so that messages keep their colours.
static bool open_stream(int fd, struct stream *stream) {
    int ends[2] = {-1, -1};
    if (isatty(fd)) {
        char name[64];
        struct termios modes;
        struct winsize window;
        ends[0] = posix_openpt(O_RDWR | O_NOCTTY | O_CLOEXEC);
        if (ends[0] >= 0 && !unlockpt(ends[0]) && !ptsname_r(ends[0], name, sizeof name)) {
            ends[1] = open(name, O_RDWR | O_NOCTTY | O_CLOEXEC);
        }
        if (!tcgetattr(ends[1], &modes) && !ioctl(fd, TIOCGWINSZ, &window)) {
            modes.c_oflag &= ~OPOST; // the real terminal adds the carriage returns
            tcsetattr(ends[1], TCSANOW, &modes);
            ioctl(ends[1], TIOCSWINSZ, &window);
        }
    } else {
        (void)!pipe2(ends, O_CLOEXEC);
    }
    *stream = (struct stream){ends[0], ends[1]};
    return ends[1] >= 0 && !fcntl(ends[0], F_SETFL, O_NONBLOCK);
}

// Copies what is waiting in a stream to `fd`, and adds it to the result. Returns false at its end,
// or if `fd` has no reader left, which the child must then learn too.
static bool pass_output_on(int from, int fd, struct fields *result) {
    char part[1 << 14];
    ssize_t size = 0;
    while ((size = read(from, part, sizeof part)) > 0) {
        add_field(result, fd == STDOUT_FILENO ? PRINTED : PRINTED_ERRORS, part, size);
        if (!write_all(fd, part, size) && errno == EPIPE) {
            result->is_incomplete = true;
            return false;
        }
    }
    return size < 0 && errno == EAGAIN;
}

static char **variables_in(const struct fields *answer, char *last) {
    size_t count = 0;
    char **found = (char **)calloc(answer->size + 2, sizeof *found);
    for (struct field each = {0}; found && (each = next_field(answer, each)).bytes;) {
        if (each.tag == VARIABLE) {
            found[count++] = (char *)each.bytes;
        }
    }
    if (found) {
        found[count] = last;
    }
    return found;
}

// Passes output and signals on until the child ends, and returns its wait status.
static int supervise(pid_t child, int signals, const struct stream *streams,
                     struct fields *result) {
    struct pollfd watched[] = {
        {signals, POLLIN, 0}, {streams[0].ours, POLLIN, 0}, {streams[1].ours, POLLIN, 0}};
    struct rusage used = {0};
    int status = 0;
    for (bool has_ended = false; !has_ended;) {
        struct signalfd_siginfo caught;
        poll(watched, 3, -1);
        while (read(signals, &caught, sizeof caught) > 0) {
            if (caught.ssi_signo != SIGCHLD && caught.ssi_signo != SIGPIPE) {
                kill(child, (int)caught.ssi_signo);
            }
        }
        has_ended = wait4(child, &status, WNOHANG, &used) != 0;
        for (int fd = STDOUT_FILENO; fd <= STDERR_FILENO; fd++) {
            if (watched[fd].fd >= 0 && !pass_output_on(watched[fd].fd, fd, result)) {
                close(watched[fd].fd);
                watched[fd].fd = -1;
            }
        }
    }
    sigset_t broken;
    sigemptyset(&broken), sigaddset(&broken, SIGPIPE);
    sigtimedwait(&broken, NULL, &(struct timespec){0}); // or it would end this process
    char text[80];
    long seconds = used.ru_utime.tv_sec + used.ru_stime.tv_sec;
    long microseconds = seconds * 1000000 + used.ru_utime.tv_usec + used.ru_stime.tv_usec;
    (void)snprintf(text, sizeof text, "%d %ld %ld", status, microseconds, used.ru_maxrss);
    add_text(result, ENDING, text);
    return status;
}

// Creates the file for the tracer's notes, and returns it mapped, or NULL.
static struct trace_file *create_trace(int *fd) {
    struct rlimit limit;
    if (getrlimit(RLIMIT_FSIZE, &limit) || limit.rlim_cur < sizeof(struct trace_file)) {
        return NULL; // or ftruncate would raise SIGXFSZ
    }
    *fd = memfd_create("kcache-trace", 0);
    void *start = *fd <= STDERR_FILENO || ftruncate(*fd, sizeof(struct trace_file))
                      ? MAP_FAILED
                      : mmap(NULL, sizeof(struct trace_file), PROT_READ, MAP_SHARED, *fd, 0);
    return start == MAP_FAILED ? NULL : start;
}

int run_traced(const char *program, char **words, const struct fields *answer,
               struct fields *result) {
    struct stream streams[] = {{-1, -1}, {-1, -1}}; // the first is unused if the two are merged
    int trace_fd = -1, status = -1;
    const struct trace_file *trace = create_trace(&trace_fd);
    char trace_variable[sizeof TRACE_VARIABLE + 16];
    (void)snprintf(trace_variable, sizeof trace_variable, TRACE_VARIABLE "=%d", trace_fd);
    char **variables = variables_in(answer, trace_variable);

    sigset_t caught, mask;
    sigemptyset(&caught);
    for (const int *each = (const int[]){SIGCHLD, SIGPIPE, SIGHUP, SIGINT, SIGQUIT, SIGTERM, 0};
         *each; each++) {
        sigaddset(&caught, *each);
    }
    sigprocmask(SIG_BLOCK, &caught, &mask);
    sighandler_t on_child = signal(SIGCHLD, SIG_DFL); // if it is ignored, there is no status
    int signals = signalfd(-1, &caught, SFD_NONBLOCK | SFD_CLOEXEC);

    bool is_merged = are_merged();
    bool is_ready = trace && variables && signals >= 0 && open_stream(STDERR_FILENO, &streams[1]) &&
                    (is_merged || open_stream(STDOUT_FILENO, &streams[0]));
    pid_t parent = getpid(), child = is_ready ? fork() : -1;
    if (child > 0) {
        close(streams[0].theirs), close(streams[1].theirs);
        status = supervise(child, signals, streams, result);
        add_field(result, TRACE, trace,
                  trace->size > sizeof trace->notes ? 0 : sizeof trace->size + trace->size);
    }
    (void)signal(SIGCHLD, on_child);
    sigprocmask(SIG_SETMASK, &mask, NULL);
    if (!child) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        dup2(streams[is_merged].theirs, STDOUT_FILENO);
        dup2(streams[1].theirs, STDERR_FILENO);
        if (getppid() == parent) {
            execve(program, words, variables);
            perror(program);
        }
        _exit(127);
    }
    close(trace_fd), close(signals);
    free((void *)variables);
    return status;
}

void end_as(int status) {
    if (WIFSIGNALED(status)) {
        setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0}); // the child has left its own
        (void)signal(WTERMSIG(status), SIG_DFL);
        (void)raise(WTERMSIG(status));
    }
    _exit(WIFSIGNALED(status) ? 128 + WTERMSIG(status) : WEXITSTATUS(status));
}
