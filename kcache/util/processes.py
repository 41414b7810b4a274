"""Check on other processes, and find the Python interpreter for starting new ones."""

import os
import struct
import sys
import time
from _socket import SO_PEERCRED, SOL_SOCKET, socket
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import TypeVar

from kcache.util.errors import NoCompilerError

_TICKS_PER_SECOND = os.sysconf("SC_CLK_TCK")
_PR_SET_CHILD_SUBREAPER, _PR_GET_CHILD_SUBREAPER = 36, 37
_INTERVAL_SECONDS, _FAIR_SHARE = 0.14, 0.4

T = TypeVar("T")


def is_running(pid: int) -> bool:
    """Return whether a process is running. A zombie is not, unless other threads of it live on."""
    if len(fields := _status(pid)) > 17:
        state, threads = fields[0], int(fields[17])
        return state != b"Z" or threads > 1
    try:
        os.kill(pid, 0)  # /proc may hide another user's processes
    except OSError as error:
        return not isinstance(error, ProcessLookupError)
    return True


def is_stopped(pid: int) -> bool:
    return _status(pid)[:1] == [b"T"]


def parent_of(pid: int) -> int:
    """Return the id of a process's parent, or 0 if that can't be told."""
    return int(fields[1]) if len(fields := _status(pid)) > 1 else 0


def adopt_orphans() -> None:
    """Make this process a subreaper: the new parent of any descendant whose own has ended."""
    import ctypes

    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)


@contextmanager
def not_adopting() -> Iterator[None]:
    """In this block, leave orphans to an ancestor, even if this process is a subreaper.

    A subreaper that adopted one of kcache's processes could wait for it, and it for the subreaper.
    """
    import ctypes

    prctl, is_subreaper = ctypes.CDLL(None).prctl, ctypes.c_int()
    prctl(_PR_GET_CHILD_SUBREAPER, ctypes.byref(is_subreaper))
    try:
        if is_subreaper:
            prctl(_PR_SET_CHILD_SUBREAPER, 0)
        yield
    finally:
        if is_subreaper:
            adopt_orphans()


def is_own_user(channel: socket) -> bool:
    """Return whether the process at the other end of a Unix socket runs as this user."""
    _, user, _ = struct.unpack("iII", channel.getsockopt(SOL_SOCKET, SO_PEERCRED, 12))
    return bool(user == os.geteuid())


class StarvationMonitor:
    """Detects that a runnable process is getting too little CPU time."""

    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._since: tuple[float, float] | None = None  # wall and CPU time at the interval's start

    def is_starved(self, matters: bool) -> bool:
        """Return True if an interval has just ended in which the process got under 40% of a core.

        Call this periodically. An interval lasts at least 0.14 s, and starts again whenever the
        process is not runnable, or the caller passes `matters=False` because nobody is waiting for
        it.
        """
        fields = _status(self._pid) if matters else []
        if fields[:1] != [b"R"]:
            self._since = None
            return False
        now, used = time.monotonic(), (int(fields[11]) + int(fields[12])) / _TICKS_PER_SECOND
        then, used_then = self._since = self._since or (now, used)
        if now - then < _INTERVAL_SECONDS:
            return False
        self._since = now, used
        return used - used_then < _FAIR_SHARE * (now - then)


def _status(pid: int) -> list[bytes]:
    """Return the fields of /proc/PID/stat after the name, or [] if they can't be read."""
    with suppress(OSError), open(f"/proc/{pid}/stat", "rb") as status:
        return status.read().rpartition(b")")[2].split()
    return []


def in_forks(work: Callable[[T], object], items: Sequence[T]) -> list[T]:
    """Call `work` for each item side by side, and return those that a fork has not finished.

    The first item is done in this process, which must have no other thread.
    """
    with ExitStack() as at_end:
        pipes = []
        for item in items[1:]:
            reading, writing = os.pipe()
            pipes.append(at_end.enter_context(open(reading, "rb")))
            with suppress(OSError):  # at a process limit
                if pid := os.fork():
                    at_end.callback(_reap, pid)
                else:
                    try:
                        work(item)
                        os.write(writing, b"1")
                    finally:
                        os._exit(0)
            os.close(writing)
        for item in items[:1]:
            work(item)
        return [item for item, pipe in zip(items[1:], pipes, strict=True) if not pipe.read()]


def _reap(pid: int) -> None:
    with suppress(ChildProcessError):  # SIGCHLD is being ignored
        os.waitpid(pid, 0)


def find_python() -> str:
    """Return the path of a Python interpreter of this version, or raise NoCompilerError.

    In a packaged app or an embedded Python, `sys.executable` is the app or is missing.
    """
    own = sys.executable or ""
    is_python = os.path.basename(own).startswith("python") and not getattr(sys, "frozen", False)
    version = f"{sys.version_info.major}.{sys.version_info.minor}"
    for path in (own if is_python else "", f"{sys.base_exec_prefix}/bin/python{version}"):
        if os.access(path, os.X_OK):
            return path
    raise NoCompilerError(f"this program has no Python {version} that could run the compiler")
