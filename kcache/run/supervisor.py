"""Run a command as a child process, give it each signal once, and end as it did."""

import ctypes
import os
import signal
import socket
from collections.abc import Callable
from contextlib import closing, suppress
from typing import Any

from kcache.run import environment
from kcache.run.group_signals import GroupSignals

_STOPPING = (signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU)
_SI_QUEUE = -1  # the signal came with a value
_PR_SET_PDEATHSIG = 1


def supervise(command: list[str], env: dict[str, str], on_start: Callable[[], None]) -> int:
    """Run the command, unless it runs already. Return its status, or -N if signal N ended it.

    `on_start` is called once the command runs. Any thread that it starts has all signals blocked.
    """
    on_child = signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    if started := environment.STARTED:
        channel = socket.socket(fileno=started.helper_fd)
        pid, group = started.pid, GroupSignals(started.helper_pid, channel)
        # Raise if the command has ended while SIGCHLD was ignored, since its status is then lost.
        os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    else:
        pid, group = _start(command, env, on_child), GroupSignals.start(command)
    with closing(group):
        on_start()
        return _pass_signals_on(pid, group)


def _pass_signals_on(pid: int, group: GroupSignals) -> int:
    """Forward signals until process `pid` ends, and stop with it under job control."""
    stop, is_stopped = 0, False  # the stop signal that was last received, and the command's state
    while True:
        while (change := os.waitpid(-1, os.WNOHANG | os.WUNTRACED | os.WCONTINUED))[0]:
            if change[0] != pid:  # as PID 1, reap orphans too
                continue
            if os.WIFEXITED(change[1]) or os.WIFSIGNALED(change[1]):
                return os.waitstatus_to_exitcode(change[1])
            is_stopped = os.WIFSTOPPED(change[1])
        if stop and is_stopped and not _is_overtaken(stop):
            _take_default_action(stop)
            signal.pthread_sigmask(signal.SIG_BLOCK, [stop])
            stop = 0
        received = signal.sigwaitinfo(signal.valid_signals())
        number = received.si_signo
        if number != signal.SIGCHLD or received.si_code <= 0:  # unless it is the kernel's news
            has_it = group.has_received(received) and os.getpgid(pid) == os.getpgrp()
            if not (has_it or _is_overtaken(number) or received.si_pid in (pid, os.getpid())):
                _forward(pid, received)
            stop = number if number in _STOPPING else 0 if number == signal.SIGCONT else stop


def _is_overtaken(number: int) -> bool:
    """Return whether a signal to stop or to go on has been cancelled by a later, opposite one."""
    opposites = _STOPPING if number == signal.SIGCONT else (signal.SIGCONT,) * (number in _STOPPING)
    return not signal.sigpending().isdisjoint(opposites)


def _forward(pid: int, received: signal.struct_siginfo) -> None:
    if received.si_code == _SI_QUEUE:  # the value lies where a child's status would
        ctypes.CDLL(None).sigqueue(pid, received.si_signo, ctypes.c_void_p(received.si_status))
    else:
        with suppress(PermissionError):  # it has become another user
            os.kill(pid, received.si_signo)


def _take_default_action(number: int) -> None:
    with suppress(OSError):
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
    signal.raise_signal(number)


def _start(command: list[str], env: dict[str, str], on_child: Any) -> int:
    """Fork and exec the command, and return its process id. Raise OSError if the exec fails.

    The command dies with this process, so that a `kill -9` meant for the command works. It gets the
    SIGCHLD handler `on_child`, which this process was started with.
    """
    parent, (reading, writing) = os.getpid(), os.pipe()
    if not (pid := os.fork()):
        try:
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
            if os.getppid() == parent:
                signal.signal(signal.SIGCHLD, on_child)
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
        _take_default_action(-status)
    return status if status >= 0 else 128 - status
