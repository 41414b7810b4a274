"""Read headers, and tell cheaply whether those that were read have changed."""

import errno
import os
from collections.abc import Callable, Mapping
from functools import cache
from itertools import starmap
from typing import NamedTuple

from kcache.model.request import content_digest
from kcache.util import stat_cache, text
from kcache.util.errors import UsageError


class HeaderFile(NamedTuple):
    """A header as it is on disk."""

    raw: bytes
    identity: tuple[int, int]  # (device, inode)
    digest: str  # of its canonical text
    modified: int = 0  # mtime in whole seconds
    # For a header of a package or the system: while its status has these, it is unchanged.
    # Empty for the user's, whose file system may show old times, and for one that was just written.
    signature: tuple[int, ...] = ()

    @property
    def content(self) -> bytes:
        """The text as UTF-8 with LF line ends and no byte-order mark, or `raw` if it isn't text."""
        return _compilable(self.raw)


TOO_LARGE = HeaderFile(b"#error this file is too large\n", (0, 0), "unreadable")


def _compilable(raw: bytes) -> bytes:
    try:
        return text.canonical(raw, "")
    except UsageError:  # not text as far as kcache can tell, so let the compiler judge
        return raw


def read_header(path: str, is_installed: bool = False) -> HeaderFile | None:
    """Read a header. Return None if there is no readable regular file at `path`.

    For a file over the size limit, return the placeholder TOO_LARGE. `is_installed` says that it
    belongs to a package or the system.
    """
    settled = stat_cache.settled_time()
    try:
        raw, status = text.read_regular(path)
    except OSError as error:
        return TOO_LARGE if error.errno == errno.EFBIG else None
    signature = (
        stat_cache.signature(status) if is_installed and status.st_ctime_ns < settled else ()
    )
    identity, modified = _identity(status)
    return HeaderFile(raw, identity, content_digest(_compilable(raw)), modified, signature)


def is_unchanged(path: str, file: HeaderFile) -> bool:
    """Return whether `file` is still at `path`, going by its signature, or else by its content."""
    try:
        if file.signature:
            return stat_cache.signature(os.stat(path)) == file.signature
        raw, status = text.read_regular(path)
    except OSError:
        return False
    return (raw, *_identity(status)) == (file.raw, file.identity, file.modified)


def _identity(status: os.stat_result) -> tuple[tuple[int, int], int]:
    return (status.st_dev, status.st_ino), status.st_mtime_ns // 10**9


class InstalledHeaders:
    """Reads the headers of packages and the system, and again only once they have changed."""

    def __init__(self) -> None:
        self._known: dict[str, HeaderFile] = {}

    def read(self, path: str) -> HeaderFile | None:
        if (file := self._known.get(path)) and file.signature and is_unchanged(path, file):
            return file
        # Most of the paths that a search tries don't exist, and `access` tells that fastest.
        if file := read_header(path, is_installed=True) if os.access(path, os.F_OK) else None:
            self._known[path] = file
        return file


def folder_of(path: str) -> str:
    return path.rpartition("/")[0]


Read = Callable[[str], HeaderFile | None]


class Freshness:
    """Rechecks a hit cheaply: its headers are unchanged, and no new one has appeared."""

    def __init__(self, seen: Mapping[str, HeaderFile | None]) -> None:
        self.files = {path: file for path, file in seen.items() if file and not file.signature}
        exists = cache(lambda path: os.access(path, os.F_OK))

        def topmost_missing(path: str) -> str:  # one check of that folder covers all below it
            while (parent := folder_of(path)) and not exists(parent):
                path = parent
            return path

        empty = {topmost_missing(path) for path, file in seen.items() if not file}
        self._not_files = set(filter(exists, empty))
        signed = {path: file.signature for path, file in seen.items() if file and file.signature}
        self.statuses = stat_cache.Statuses.packed(signed, empty - self._not_files)

    @classmethod
    def of(cls, statuses: stat_cache.Statuses) -> "Freshness":
        freshness = cls({})
        freshness.statuses = statuses
        return freshness

    @property
    def needs_reading(self) -> bool:
        """Whether `statuses` are not enough, as for the user's headers, which are in `files`."""
        return bool(self.files or self._not_files)

    def holds(self) -> bool:
        return (
            self.statuses.hold()
            and all(starmap(is_unchanged, self.files.items()))
            and not any(map(read_header, self._not_files))
        )
