"""A lock that needs no `flock`, which shared file systems may lack or keep to one node.

The lock is a file that names its holder. Waiters break it if that holder has died. They can't see
the death of one on another machine, so they break its lock once that is too old.
"""

import errno
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from kcache.util import processes

_BRIEF_SECONDS, _LONG_SECONDS = 30, 3600  # how long a holder on another machine may keep the lock
_EMPTY_LOCK_SECONDS = 3  # the wait for a holder that was killed before it wrote its name


@contextmanager
def exclusive(path: str, timeout: float = 60, is_brief: bool = True) -> Iterator[None]:
    """Hold the lock, or raise TimeoutError if one holder keeps it for `timeout` seconds.

    `is_brief` says that holders need it only for a moment.
    """
    claim = f"{_machine()} {os.getpid()} {os.urandom(8).hex()}"
    holder, since = "", time.monotonic()
    while not _take(path, claim):
        if (current := _holder(path)) != holder:
            holder, since = current, time.monotonic()
        if _is_abandoned(path, holder, waited := time.monotonic() - since, is_brief):
            _release(path, holder)
        elif waited > max(timeout, 0 if holder else _EMPTY_LOCK_SECONDS):
            raise timed_out(path, timeout)
        time.sleep(0.002 + os.urandom(1)[0] / 25_000)  # at random, so that waiters take turns
    try:
        yield
    finally:
        _release(path, claim)


def timed_out(path: str, seconds: float) -> TimeoutError:
    return TimeoutError(errno.ETIMEDOUT, f"another process has kept {path} for {seconds:g} s")


def _is_abandoned(path: str, holder: str, waited: float, is_brief: bool) -> bool:
    machine, _, pid = holder.rpartition(" ")[0].rpartition(" ")
    if machine == _machine() and pid.isdecimal():
        return not processes.is_running(int(pid))
    if is_brief or not holder:
        return waited > (_BRIEF_SECONDS if holder else _EMPTY_LOCK_SECONDS)
    with suppress(OSError):
        return time.time() - os.stat(path).st_mtime > _LONG_SECONDS
    return False


def _take(path: str, claim: str) -> bool:
    try:
        with open(path, "x") as file:
            file.write(claim)
    except FileExistsError:
        return False
    except OSError:
        _release(path, "")  # a full disk leaves it empty
        raise
    return True


def _holder(path: str) -> str:
    with suppress(OSError), open(path, errors="replace") as file:
        return file.read(1000)
    return ""


def _release(path: str, holder: str) -> None:
    with suppress(FileNotFoundError):
        if _holder(path) == holder:
            os.unlink(path)


def _machine() -> str:
    """Return an id that is equal for processes on the same host and in the same PID namespace."""
    with suppress(OSError):
        return f"{os.uname().nodename}:{os.readlink('/proc/self/ns/pid')}"
    return os.uname().nodename
