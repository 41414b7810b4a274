"""File locks that the operating system frees when their holder dies."""

import fcntl
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

_held: set[int] = set()


def _drop_inherited() -> None:
    """A fork shares its parent's locks, and would keep them held after the parent's death."""
    while _held:
        os.close(_held.pop())


os.register_at_fork(after_in_child=_drop_inherited)


def _create(path: str) -> int:
    return os.open(path, os.O_RDWR | os.O_CREAT, 0o666)


@contextmanager
def locked(path: str, timeout: float, opener: Callable[[str], int] = _create) -> Iterator[bool]:
    """Hold `path` against other threads and processes, and yield whether that worked.

    It does not work after `timeout` seconds, or where the file can't be made or locked.
    The holder may delete or replace the file.
    """
    fd = _acquire(path, time.monotonic() + timeout, opener)
    try:
        yield fd is not None
    finally:
        if fd is not None:
            _release(fd)


def _release(fd: int) -> None:
    with suppress(KeyError):
        _held.remove(fd)
        os.close(fd)


def _acquire(path: str, deadline: float, opener: Callable[[str], int]) -> int | None:
    while True:
        try:
            _held.add(fd := opener(path))
        except OSError:
            return None
        try:
            _wait(fd, deadline)
            if os.path.samestat(os.fstat(fd), os.stat(path)):
                return fd
        except FileNotFoundError:
            pass  # the last holder deleted it, so lock its successor
        except OSError:
            deadline = 0
        _release(fd)
        if time.monotonic() >= deadline:
            return None


def _wait(fd: int, deadline: float) -> None:
    while True:
        try:
            return fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if time.monotonic() >= deadline:
                raise
            time.sleep(0.01)
