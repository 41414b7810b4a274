"""Tell whether a signal was sent to this process alone, or to its whole process group.

The kernel does not say. So a small process stays in the group with all signals blocked, and is
asked whether it has the signal too. That also covers a service manager that signals each process.
"""

import os
import select
import signal
import socket
import sys
from contextlib import suppress

_ANSWER_SECONDS = 5
# For each number that it reads, it waits a moment for that signal, and writes 1 if that came.
_SCRIPT = """import os, _signal
while asked := os.read(0, 1):
    os.write(0, bytes([bool(_signal.sigtimedwait(asked, 0.01))]))
"""


class GroupSignals:
    """Create it with all signals blocked, so that its process has them blocked from the start."""

    def __init__(self, command: list[str]) -> None:
        """The process gets `command` as arguments, so that `pkill -f` takes it with the command."""
        self._channel, theirs = socket.socketpair()
        self._pid = 0
        silenced = [(os.POSIX_SPAWN_OPEN, fd, os.devnull, os.O_WRONLY, 0) for fd in (1, 2)]
        with theirs, suppress(OSError):  # at a process limit, every signal counts as this one's
            self._pid = os.posix_spawn(
                sys.executable,
                [sys.executable, "-I", "-S", "-c", _SCRIPT, *command],
                {k: v for k, v in os.environ.items() if k == "LD_LIBRARY_PATH"},
                file_actions=[(os.POSIX_SPAWN_DUP2, theirs.fileno(), 0), *silenced],
            )

    def has_received(self, number: int) -> bool:
        with suppress(OSError):
            self._channel.send(bytes([number]), socket.MSG_NOSIGNAL)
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
