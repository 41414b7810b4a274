"""Run a command as a child process, forward the usual signals to it, and end as it did."""

import ctypes
import os
import signal
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from kcache.run import environment

_FORWARDED = {
    signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM,
    signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM,
}  # fmt: skip
_FROM_THE_TERMINAL = 0x80  # SI_KERNEL
_PR_SET_PDEATHSIG = 1


def supervise(command: list[str], env: dict[str, str]) -> int:
    """Run the command and return its exit status, which is negative if a signal ended it."""
    waited = {*_FORWARDED, signal.SIGCHLD}
    on_child = signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    pid = _start(command, env, signal.pthread_sigmask(signal.SIG_BLOCK, waited), on_child)
    while True:
        received = signal.sigwaitinfo(waited)
        if received.si_signo == signal.SIGCHLD:
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:  # as PID 1, reap orphans too
                if ended[0] == pid:
                    return os.waitstatus_to_exitcode(ended[1])
        elif received.si_pid == pid:
            pass  # the command signalled its whole process group, so it has the signal already
        elif received.si_code != _FROM_THE_TERMINAL or received.si_signo == signal.SIGHUP:
            os.kill(pid, received.si_signo)  # the terminal sends Ctrl-C to the command directly


def _start(command: list[str], env: dict[str, str], mask: Iterable[int], on_child: Any) -> int:
    """Fork and exec the command, and return its process id. Raise OSError if the exec fails.

    The command dies with this process, so that a `kill -9` meant for the command works. It gets the
    signal mask `mask` and the SIGCHLD handler `on_child`, which this process was started with.
    """
    parent, (reading, writing) = os.getpid(), os.pipe()
    if not (pid := os.fork()):
        try:
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
            if os.getppid() == parent:
                signal.signal(signal.SIGCHLD, on_child)
                signal.pthread_sigmask(signal.SIG_SETMASK, mask)
                environment.exec_command(command, env)
        except OSError as error:
            os.write(writing, bytes([error.errno or 0]))
        finally:
            os._exit(1)
    os.close(writing)
    with open(reading, "rb") as pipe:
        if failure := pipe.read():  # the pipe closes unwritten once the command has started
            raise OSError(failure[0], os.strerror(failure[0]))
    return pid


def exit_like_command(status: int) -> int:
    """Return the command's `status` to exit with. If it is -N, die of signal N as the command did.

    If this process survives the signal, as PID 1 does, return 128 + N.
    """
    if status < 0:
        with suppress(OSError):
            signal.signal(-status, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [-status])
        os.kill(os.getpid(), -status)
    return status if status >= 0 else 128 - status
