"""A lock that needs no `flock`, which shared file systems may lack or keep to one node.

The lock is a file that names its holder. Use it only for brief work: waiters break it if it is
held for too long.
"""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from kcache.util import processes

_ABANDONED_SECONDS = 30  # the wait for a holder whose death can't be seen, as on another machine
_EMPTY_LOCK_SECONDS = 3  # the wait for a holder that was killed before it wrote its name


@contextmanager
def exclusive(path: str) -> Iterator[None]:
    claim = f"{_machine()} {os.getpid()} {os.urandom(8).hex()}"
    holder, since = "", time.monotonic()
    while not _take(path, claim):
        if (current := _holder(path)) != holder:
            holder, since = current, time.monotonic()
        elif _is_dead(holder) or time.monotonic() - since > _timeout_for(holder):
            _release(path, holder)
        time.sleep(0.002 + os.urandom(1)[0] / 25_000)  # at random, so that waiters take turns
    try:
        yield
    finally:
        _release(path, claim)


def _timeout_for(holder: str) -> float:
    return _ABANDONED_SECONDS if holder else _EMPTY_LOCK_SECONDS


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


def _is_dead(holder: str) -> bool:
    machine, _, pid = holder.rpartition(" ")[0].rpartition(" ")
    return machine == _machine() and pid.isdecimal() and not processes.is_running(int(pid))
