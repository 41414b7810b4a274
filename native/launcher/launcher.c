// The `kcache` command. It executes `kcache-python`, which is installed beside it and does all the
// work, except that plain_run.c may start the command of a `kcache run` by itself.
//
// `kcache run` must start its command with the signal dispositions that it inherited. But Python
// ignores SIGPIPE and SIGXFSZ at start-up, and keeps no record of their earlier state. So this
// launcher checks which of the two were ignored, and passes that on in an environment variable.

#include "plain_run.h"
#include "system.h"

#define SUFFIX "-python"
#define VARIABLE "_KCACHE_IGNORED_SIGNALS=" // as in kcache/run/environment.py
#define PROBLEM "kcache: error: can't run kcache-python, which belongs beside this program\n"

enum { SIGPIPE = 13, SIGXFSZ = 25, SIG_IGN = 1 };

static const char *if_ignored(int signal, const char *name) {
    static long action[4]; // the kernel's struct sigaction, whose first word is the handler
    system_call(SYS_rt_sigaction, signal, 0, (long)action, SIGNAL_SET_SIZE);
    return action[0] == SIG_IGN ? name : "";
}

// The kernel drops a signal for PID 1 unless that handles or blocks it. So block them all, and say
// so, until `kcache run` can pass them on.
static const char *block_signals_if_first(void) {
    static long before, all = -1;
    system_call(SYS_rt_sigprocmask, SIG_BLOCK, 0, (long)&before, SIGNAL_SET_SIZE);
    if (before || system_call(SYS_getpid, 0, 0, 0, 0) != 1) {
        return "";
    }
    system_call(SYS_rt_sigprocmask, SIG_BLOCK, (long)&all, 0, SIGNAL_SET_SIZE);
    return "BLOCKED";
}

// `stack` is the initial stack: argc, the arguments, a NULL, the environment, and another NULL.
__attribute__((used)) static void launch(char **stack) {
    static char path[PATH_MAX + sizeof SUFFIX], ignored[sizeof VARIABLE "SIGPIPE SIGXFSZ BLOCKED"];
    size_t count = (size_t)stack[0];
    long size = system_call(SYS_readlinkat, 0, (long)"/proc/self/exe", (long)path, PATH_MAX);
    append(path + (size > 0 ? size : 0), SUFFIX);
    const char *started = run_if_plain(stack + 1, stack + count + 2, path);

    char *end = append(append(ignored, VARIABLE), if_ignored(SIGPIPE, "SIGPIPE "));
    append(append(end, if_ignored(SIGXFSZ, "SIGXFSZ ")), block_signals_if_first());

    // Move the arguments down over argc, which makes room for one more environment variable.
    for (size_t i = 0; i <= count; i++) {
        stack[i] = stack[i + 1];
    }
    char **variables = stack + count + 1;
    variables[0] = started ? (char *)started : ignored;

    system_call(SYS_execve, (long)path, (long)stack, (long)variables, 0);
    system_call(SYS_write, 2, (long)PROBLEM, sizeof PROBLEM - 1, 0);
    system_call(SYS_exit, 127, 0, 0, 0);
}

#if defined(__x86_64__)
__asm__(".globl _start\n_start: mov %rsp, %rdi\ncall launch");
#else
__asm__(".globl _start\n_start: mov x0, sp\nbl launch");
#endif
