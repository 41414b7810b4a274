"""Keep what was learned from some files for as long as their statuses stay the same, as git does.

No program can set a file's ctime, so an equal status means equal content. That fails only for a
file that is as new as its record, and on a file system that makes up or caches its times. No record
is kept of either.
"""

import json
import os
import time
import zlib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from itertools import repeat
from operator import attrgetter
from typing import Any

from kcache.util import text

FOLDER = "stat-cache"  # in a bucket, with a user's id appended

_SETTLED_NANOSECONDS = 2 * 10**9  # two writes that are closer may leave a file the same ctime
_VERSION = 1  # of the records, and of the rules by which their values were found
_SLOTS = 1024  # a key's file follows from its hash, which bounds the folder
# The magic numbers of ext2 to ext4, XFS, Btrfs, ZFS, F2FS, tmpfs and overlayfs.
_WITH_TRUE_TIMES = {0xEF53, 0x58465342, 0x9123683E, 0x2FC12FC1, 0xF2F52010, 0x1021994, 0x794C7630}

Signature = tuple[int, ...]
signature = attrgetter("st_dev", "st_ino", "st_size", "st_mtime_ns", "st_ctime_ns")


def settled_time() -> int:
    """Return the latest ctime of a file that, if read from now on, can't change unnoticed."""
    return time.time_ns() - _SETTLED_NANOSECONDS


class Statuses:
    """The signatures of some files, and paths at which there was nothing."""

    def __init__(self, files: Mapping[str, Signature], absent: Iterable[str] = ()) -> None:
        self.paths, self.signatures, self.absent = list(files), list(files.values()), list(absent)

    @classmethod
    def of(cls, paths: Iterable[str]) -> "Statuses":
        """Return the statuses of the files that a record may hold, before they are read."""
        settled, files = settled_time(), {}
        for path in paths:
            with suppress(OSError, ValueError):
                if (status := signature(os.stat(path)))[-1] < settled and _has_true_times(
                    path, status
                ):
                    files[path] = status
        return cls(files)

    def hold(self) -> bool:
        try:
            now = list(map(signature, map(os.stat, self.paths)))
        except OSError:
            return False
        return now == self.signatures and not any(map(os.access, self.absent, repeat(os.F_OK)))


class StatCache:
    """One user's records, in a bucket of a store. Any may be deleted, and none must be written."""

    def __init__(self, bucket: str) -> None:
        self._folder = f"{bucket}/{FOLDER}-{os.geteuid()}"

    def get(self, key: object) -> tuple[Statuses, Any] | None:
        """Return what was kept under a key that JSON can hold, if its files are unchanged."""
        with suppress(OSError, ValueError, TypeError):
            path, label = self._slot(key)
            data, status = text.read_regular(path)
            checksum, _, rest = data.partition(b"\n")
            is_ours = status.st_uid == os.geteuid() and rest.startswith(label)
            if is_ours and int(checksum) == zlib.crc32(rest):
                paths, signatures, absent, value = json.loads(rest[len(label) :])
                statuses = Statuses(dict(zip(paths, map(tuple, signatures), strict=True)), absent)
                return (statuses, value) if statuses.hold() else None
        return None

    def put(self, key: object, statuses: Statuses, value: object = None) -> None:
        """Keep a value that was learned from files whose statuses were settled before that."""
        if not all(map(_has_true_times, statuses.paths, statuses.signatures)):
            return
        path, label = self._slot(key)
        fields = [statuses.paths, statuses.signatures, statuses.absent, value]
        rest = label + json.dumps(fields, separators=(",", ":")).encode()
        with suppress(OSError):
            os.mkdir(self._folder, 0o755)
        # Written in place, since the checksum shows a record that is cut short or mixed.
        flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW | os.O_NONBLOCK
        with suppress(OSError):
            if os.lstat(self._folder).st_uid == os.geteuid():
                with open(os.open(path, flags, 0o600), "wb") as file:
                    file.write(b"%d\n%s" % (zlib.crc32(rest), rest))

    def _slot(self, key: object) -> tuple[str, bytes]:
        label = json.dumps([_VERSION, key]).encode() + b"\n"
        return f"{self._folder}/{zlib.crc32(label) % _SLOTS}", label


_devices: dict[int, bool] = {}  # whether each has a file system with true times


def _has_true_times(path: str, status: Signature) -> bool:
    device, *_, changed = status
    if device not in _devices:
        _devices[device] = _file_system_of(path) in _WITH_TRUE_TIMES
    # An image of a file system, also one below an overlay, has whole seconds for its ctimes.
    return _devices[device] and changed % 10**9 != 0


def _file_system_of(path: str) -> int:
    import ctypes

    status = (ctypes.c_long * 32)()  # struct statfs, whose first field is the magic number
    return 0 if ctypes.CDLL(None).statfs(os.fsencode(path), status) else status[0] & 0xFFFFFFFF
