"""File-system helpers: private folders, atomic replacement and in-memory files."""

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO

from kcache.util import libraries

CACHEDIR_TAG = (
    b"Signature: 8a477f597d28d172789f06886806bc55\n# This folder is a cache made by kcache.\n"
)


def temporary_parent() -> str:
    return os.path.abspath(os.environ.get("TMPDIR") or "/tmp")


def private_folder(parent: str, make: bool = True) -> str:
    """Return the path of `parent`/kcache-UID, which only this user may access. `make` creates it.

    Return "" if the folder is missing or is not private, as when another user has taken its name.
    """
    path = os.path.join(parent, f"kcache-{os.geteuid()}")
    if make:
        with suppress(OSError):
            os.mkdir(path, 0o700)
    return path if is_private(path) else ""


def is_private(path: str) -> bool:
    with suppress(OSError):
        status = os.lstat(path)
        mode = status.st_mode & ~stat.S_ISGID
        return (status.st_uid, mode) == (os.geteuid(), stat.S_IFDIR | 0o700)
    return False


def is_private_file(fd: int) -> bool:
    status = os.fstat(fd)
    return (status.st_uid, status.st_mode) == (os.geteuid(), stat.S_IFREG | 0o600)


def disk_usage(path: str) -> int:
    """Return the bytes of the blocks of a file, or of a folder and all that can be read in it."""
    total = 0
    with suppress(OSError):
        total += os.stat(path).st_blocks * 512
        with os.scandir(path) as children:
            for child in children:
                with suppress(OSError):
                    if child.is_dir(follow_symlinks=False):
                        total += disk_usage(child.path)
                    else:
                        total += child.stat(follow_symlinks=False).st_blocks * 512
    return total


@contextmanager
def replacing(path: str) -> Iterator[IO[bytes]]:
    """Yield a temporary file that atomically replaces `path` if the block succeeds.

    If `path` is a symbolic link, its target is replaced. Any OSError, even one from the block, is
    raised again with `path` as its file name.
    """
    import shutil  # imported late, since a hit imports this module too

    target = os.path.realpath(path)
    temporary = f"{os.path.dirname(target)}/.kcache-{os.urandom(6).hex()}"
    try:
        with open(temporary, "xb") as file:
            yield file
        with suppress(FileNotFoundError):
            shutil.copymode(target, temporary)
        os.replace(temporary, target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, path) from None
    finally:
        with suppress(OSError):
            os.unlink(temporary)


_CLOSE_ON_EXEC = 1


def memory_file(name: str) -> int:
    """Create an in-memory file, and return its descriptor.

    This calls libc, because conda's Python has no `os.memfd_create`.
    """
    import ctypes

    fd: int = libraries.libc().memfd_create(name.encode(), _CLOSE_ON_EXEC)
    if fd < 0:
        raise OSError(ctypes.get_errno(), "can't make a file in memory")
    return fd
