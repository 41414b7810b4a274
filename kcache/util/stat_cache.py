"""Keep what was learned from some files for as long as their statuses stay the same, as git does.

No program can set a file's ctime, so an equal status means equal content. That fails only for a
file that is as new as its record, and on a file system that makes up or caches its times. No record
is kept of either. The files of a disk image have whatever ctime its maker gave them, so a record of
those holds only while that image stays mounted.
"""

import json
import os
import time
import zlib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from itertools import repeat, starmap
from operator import attrgetter
from typing import Any

from kcache.util import text

FOLDER = "stat-cache"  # in a bucket, with a user's id appended

_SETTLED_NANOSECONDS = 2 * 10**9  # two writes that are closer may leave a file the same ctime
_VERSION = 2  # of the records, and of the rules by which their values were found
_SLOTS = 1024  # a key's file follows from its hash, which bounds the folder
# The magic numbers of ext2 to ext4, XFS, Btrfs, ZFS, F2FS, tmpfs and overlayfs.
_WITH_TRUE_TIMES = {0xEF53, 0x58465342, 0x9123683E, 0x2FC12FC1, 0xF2F52010, 0x1021994, 0x794C7630}
_AT_FDCWD, _STATX_MNT_ID_UNIQUE = -100, 0x4000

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
                status = signature(os.stat(path))
                if status[-1] < settled and _has_true_times(path, status):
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
                paths, signatures, absent, mounts, value = json.loads(rest[len(label) :])
                statuses = Statuses(dict(zip(paths, map(tuple, signatures), strict=True)), absent)
                is_same_image = all(_mount_of(path) == mount for path, mount in mounts.items())
                return (statuses, value) if is_same_image and statuses.hold() else None
        return None

    def put(self, key: object, statuses: Statuses, value: object = None) -> None:
        """Keep a value that was learned from files whose statuses were settled before that."""
        files = list(zip(statuses.paths, statuses.signatures, strict=True))
        # An image of a file system, also one below an overlay, has whole seconds for its ctimes.
        in_images = {device: path for path, (device, *_, ctime) in files if ctime % 10**9 == 0}
        mounts = {path: _mount_of(path) for path in in_images.values()}
        if not (all(starmap(_has_true_times, files)) and all(mounts.values())):
            return
        path, label = self._slot(key)
        fields = [statuses.paths, statuses.signatures, statuses.absent, mounts, value]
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
    if (device := status[0]) not in _devices:
        _devices[device] = _file_system_of(path) in _WITH_TRUE_TIMES
    return _devices[device]


def _file_system_of(path: str) -> int:
    import ctypes

    status = (ctypes.c_long * 32)()  # struct statfs, whose first field is the magic number
    return 0 if ctypes.CDLL(None).statfs(os.fsencode(path), status) else status[0] & 0xFFFFFFFF


def _mount_of(path: str) -> str:
    """Return a name for a path's mount that no other mount ever has, or "" before Linux 6.8."""
    import ctypes

    status = (ctypes.c_uint64 * 32)()  # struct statx, with its mask first and the mount's id 19th
    statx = ctypes.CDLL(None).statx
    statx(_AT_FDCWD, os.fsencode(path), 0, _STATX_MNT_ID_UNIQUE, status)
    with suppress(OSError), open("/proc/sys/kernel/random/boot_id", "rb") as boot:
        return f"{boot.read().hex()} {status[18]}" if status[0] & _STATX_MNT_ID_UNIQUE else ""
    return ""
