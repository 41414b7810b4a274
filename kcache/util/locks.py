"""File locks that the operating system frees when their holder dies."""

import fcntl
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from enum import Enum

_ABANDONED_SECONDS = 3600  # without flock, a file of this age is taken to be unused

_held: set[int] = set()


def _drop_inherited() -> None:
    """Close the locks that a fork inherits, or they would stay held after the parent dies."""
    while _held:
        os.close(_held.pop())


os.register_at_fork(after_in_child=_drop_inherited)


def _create(path: str) -> int:
    return os.open(path, os.O_RDWR | os.O_CREAT, 0o666)


class LockResult(Enum):
    """The result of trying to take a lock. It is true only if the lock is held."""

    HELD = "held"
    BUSY = "busy"  # another holder kept the lock until the timeout
    UNAVAILABLE = "unavailable"  # the file can't be made or locked here

    def __bool__(self) -> bool:
        return self is LockResult.HELD


@contextmanager
def locked(
    path: str, timeout: float, opener: Callable[[str], int] = _create
) -> Iterator[LockResult]:
    """Try for `timeout` seconds to lock `path` against other threads and processes.

    The block runs even without the lock, so check the yielded result. `opener` opens or creates the
    file, and returns its descriptor. The holder may delete or replace the file.
    """
    fd = _acquire(path, time.monotonic() + timeout, opener)
    try:
        yield fd if isinstance(fd, LockResult) else LockResult.HELD
    finally:
        if not isinstance(fd, LockResult):
            _release(fd)


def is_in_use(fd: int) -> bool:
    """Return whether another holder has the file locked. If not, `fd` locks it until closed.

    Where flock does not work, lock nothing, and return whether the file changed in the last hour.
    """
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except OSError:
        return abs(time.time() - os.fstat(fd).st_mtime) < _ABANDONED_SECONDS
    return False


def _release(fd: int) -> None:
    with suppress(KeyError):
        _held.remove(fd)
        os.close(fd)


def _acquire(path: str, deadline: float, opener: Callable[[str], int]) -> int | LockResult:
    while True:
        try:
            _held.add(fd := opener(path))
        except OSError:
            return LockResult.UNAVAILABLE
        outcome = LockResult.BUSY
        try:
            _wait(fd, deadline)
            if os.path.samestat(os.fstat(fd), os.stat(path)):
                return fd
        except (FileNotFoundError, BlockingIOError):
            pass  # if the last holder deleted the file, the next pass locks a new one
        except OSError:
            outcome, deadline = LockResult.UNAVAILABLE, 0
        _release(fd)
        if time.monotonic() >= deadline:
            return outcome


def _wait(fd: int, deadline: float) -> None:
    while True:
        try:
            return fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if time.monotonic() >= deadline:
                raise
            time.sleep(0.01)
