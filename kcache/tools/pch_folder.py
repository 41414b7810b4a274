"""The folder that keeps a user's precompiled headers (PCH) from one run to the next.

A PCH is an image of the compiler's memory, so whoever can write one can run code as the user who
loads it. That is why the folder is not part of any store.
"""

import fcntl
import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from kcache.util import filesystem, locks

_LARGE_PCH_BYTES = 160 << 20
_NAME = re.compile(r"[0-9a-f]{32}\.(pch|new|probe|passed|failed)")


class PchUsage(NamedTuple):
    """A count of PCH files, and a size in bytes that includes temporary and self-test files."""

    headers: int = 0
    size: int = 0


class PchFolder(NamedTuple):
    """A folder of PCH files, and its size limit in bytes. A limit of 0 disables it."""

    folder: str
    limit: int

    @classmethod
    def of_user(cls, limit: int) -> "PchFolder":
        """Return the user's PCH folder. Its `folder` is empty for a user with no home folder."""
        from kcache.settings import cache_folder  # slow to import, and the service has no settings

        store = cache_folder()
        return cls(store and f"{store}-headers", limit)

    @property
    def fits_a_large_pch(self) -> bool:
        """Whether a large PCH fits the limit. If not, building one just for later runs is waste."""
        return self.limit >= _LARGE_PCH_BYTES

    def prepare(self) -> bool:
        """Create the folder if needed. Return whether it is enabled and private to this user."""
        if not (self.folder and self.limit):
            return False
        with suppress(OSError):
            os.makedirs(os.path.dirname(self.folder), exist_ok=True)
            os.mkdir(self.folder, 0o700)
            with open(f"{self.folder}/CACHEDIR.TAG", "xb") as file:
                file.write(filesystem.CACHEDIR_TAG)
        return filesystem.is_private(self.folder)

    def open(self, name: str) -> int | None:
        """Return a descriptor for reading a file in the folder.

        Return None if the folder is disabled, the file is missing, or either is not private to this
        user. The open file is checked too, since the folder could be swapped at any moment.
        """
        if not (self.limit and filesystem.is_private(self.folder)):
            return None
        with suppress(OSError):
            fd = os.open(f"{self.folder}/{name}", os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
            if filesystem.is_private_file(fd):
                return fd
            os.close(fd)
        return None

    def signature(self, name: str) -> tuple[int, int] | None:
        """Return a value that changes when the file is rebuilt, or None if it is missing."""
        with suppress(OSError):
            status = os.lstat(f"{self.folder}/{name}")
            return status.st_ino, status.st_mtime_ns
        return None

    @contextmanager
    def new_file(self) -> Iterator[tuple[int, str]]:
        """Yield the descriptor and path of a new file, and then delete it unless it was renamed."""
        path = f"{self.folder}/{os.urandom(16).hex()}.new"
        fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
        try:
            with suppress(OSError):
                fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)  # so that `trim` leaves it
            yield fd, path
        finally:
            os.close(fd)
            with suppress(OSError):
                os.unlink(path)

    def usage(self) -> PchUsage:
        return _usage_of(self._files())

    def trim(self, max_age: float | None = None, dry_run: bool = False) -> PchUsage:
        """Remove abandoned partial files, PCH files unused for `max_age` seconds, and any excess.

        Keep each file that still fits in the size limit: self-test files first, then PCH files,
        most recently used first. Return what was removed, or with `dry_run` what would be.
        """
        room, gone = self.limit, []
        for path, status in sorted(self._files(), key=_first_to_keep):
            is_old = max_age is not None and status.st_atime < time.time() - max_age
            is_old &= path.endswith(".pch")  # self-test files never expire: every PCH needs them
            if path.endswith(".new"):
                is_wanted = _is_being_written(path)
            else:
                is_wanted = not is_old and status.st_size <= room and self.limit > 0
                room -= status.st_size if is_wanted else 0
            with suppress(OSError):
                if not is_wanted:
                    if not dry_run:
                        os.unlink(path)
                    gone.append((path, status))
        return _usage_of(gone)

    def _files(self) -> list[tuple[str, os.stat_result]]:
        found = []
        with suppress(OSError):
            for name in os.listdir(self.folder) if filesystem.is_private(self.folder) else ():
                with suppress(FileNotFoundError):
                    if _NAME.fullmatch(name):
                        found.append((path := f"{self.folder}/{name}", os.lstat(path)))
        return found


def note_use(fd: int) -> None:
    """Set the file's access time, which `trim` goes by, since many file systems don't update it."""
    with suppress(OSError):
        os.utime(fd, ns=(time.time_ns(), os.fstat(fd).st_mtime_ns))


def _first_to_keep(file: tuple[str, os.stat_result]) -> tuple[bool, float]:
    return file[0].endswith(".pch"), -file[1].st_atime


def _usage_of(files: list[tuple[str, os.stat_result]]) -> PchUsage:
    headers = sum(path.endswith(".pch") for path, _ in files)
    return PchUsage(headers, sum(status.st_size for _, status in files))


def _is_being_written(path: str) -> bool:
    with suppress(OSError), open(path, "rb+") as file:
        return locks.is_in_use(file.fileno())
    return False
