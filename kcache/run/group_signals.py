"""Tell whether a signal was sent to this process alone, or to its whole process group.

The kernel does not say. So a small process stays in the group with all signals blocked, and is
asked whether it has the signal too. That also covers a service manager that signals each process.
"""

import os
import select
import signal
import socket
import struct
import sys
from contextlib import suppress

_ANSWER_SECONDS = 5
_QUESTION = struct.Struct("2i")  # a signal's number and its sender
# It answers each question with 1 if that signal came, after waiting a moment for it. It forgets one
# that nobody has asked about for 0.2 s, since that was sent to it alone, as by `pkill python`.
# It waits for a first byte, so that it forgets nothing while its parent is still starting.
SCRIPT = """import os, select, struct, _signal
seen, idle = [], 0
def take(seconds):
    global idle
    while got := _signal.sigtimedwait(_signal.valid_signals(), seconds):
        seen.append(struct.pack("2i", got.si_signo, got.si_pid))
        idle = seconds = 0
os.read(0, 1)
while True:
    if not select.select([0], [], [], 0.1)[0]:
        idle += 1
        take(0)
        if idle > 1: seen.clear()
    elif asked := os.read(0, 8):
        idle = 0
        take(0)
        if asked not in seen: take(0.01)
        os.write(0, bytes([asked in seen]))
        if asked in seen: seen.remove(asked)
    else: break
"""


class GroupSignals:
    """Start it with all signals blocked, so that its process has them blocked from the start."""

    def __init__(self, pid: int, channel: socket.socket) -> None:
        self._pid, self._channel = pid, channel
        with suppress(OSError):
            channel.send(b"\0", socket.MSG_NOSIGNAL)

    @classmethod
    def start(cls, command: list[str]) -> "GroupSignals":
        """The process gets `command` as arguments, so that `pkill -f` takes it with the command."""
        pid, (ours, theirs) = 0, socket.socketpair()
        silenced = [(os.POSIX_SPAWN_OPEN, fd, os.devnull, os.O_WRONLY, 0) for fd in (1, 2)]
        with theirs, suppress(OSError):  # at a process limit, every signal counts as this one's
            pid = os.posix_spawn(
                sys.executable,
                [sys.executable, "-I", "-S", "-c", SCRIPT, *command],
                {k: v for k, v in os.environ.items() if k == "LD_LIBRARY_PATH"},
                file_actions=[(os.POSIX_SPAWN_DUP2, theirs.fileno(), 0), *silenced],
            )
        return cls(pid, ours)

    def has_received(self, received: signal.struct_siginfo) -> bool:
        with suppress(OSError):
            question = _QUESTION.pack(received.si_signo, received.si_pid)
            self._channel.send(question, socket.MSG_NOSIGNAL)
            if select.select([self._channel], [], [], _ANSWER_SECONDS)[0]:
                return self._channel.recv(1) == b"\1"
            self._channel.shutdown(socket.SHUT_RDWR)  # a late answer would be taken for the next
        return False

    def close(self) -> None:
        self._channel.close()
        with suppress(OSError):
            if self._pid and not os.waitpid(self._pid, os.WNOHANG)[0]:
                os.kill(self._pid, signal.SIGKILL)
                os.waitpid(self._pid, 0)
