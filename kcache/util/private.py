"""Folders that only their user can have written to."""

import os
import stat
from contextlib import suppress


def temporary_parent() -> str:
    return os.path.abspath(os.environ.get("TMPDIR") or "/tmp")


def folder(parent: str, make: bool = True) -> str:
    """The user's folder in a place that all can write to. Empty if someone else has its name."""
    path = os.path.join(parent, f"kcache-{os.geteuid()}")
    if make:
        with suppress(OSError):
            os.mkdir(path, 0o700)
    return path if is_private(path) else ""


def is_private(path: str) -> bool:
    with suppress(OSError):
        status = os.lstat(path)
        return (status.st_uid, status.st_mode & ~stat.S_ISGID) == (
            os.geteuid(),
            stat.S_IFDIR | 0o700,
        )
    return False


def is_private_file(fd: int) -> bool:
    status = os.fstat(fd)
    return (status.st_uid, status.st_mode) == (os.geteuid(), stat.S_IFREG | 0o600)
