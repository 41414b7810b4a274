"""Keep what was learned from some files for as long as their statuses stay the same, as git does.

No program can set a file's ctime, so an equal status means equal content. That fails only for a
file that is as new as its record, and on a file system that makes up or caches its times. No record
is kept of either. The files of a disk image have whatever ctime its maker gave them, so a record of
those holds only while that image stays mounted.
"""

import json
import os
import struct
import time
import zlib
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import cache
from itertools import starmap
from operator import attrgetter
from typing import Any

from kcache.util import libraries, text

FOLDER = "stat-cache"  # in a bucket, with a user's id appended

_SETTLED_NANOSECONDS = 2 * 10**9  # two writes that are closer may leave a file the same ctime
_VERSION = 3  # of the records, and of the rules by which their values were found
_SLOTS = 1024  # a key's file follows from its hash, which bounds the folder
# The magic numbers of ext2 to ext4, XFS, Btrfs, ZFS, F2FS, tmpfs and overlayfs.
_WITH_TRUE_TIMES = {0xEF53, 0x58465342, 0x9123683E, 0x2FC12FC1, 0xF2F52010, 0x1021994, 0x794C7630}
_AT_FDCWD, _STATX_MNT_ID_UNIQUE = -100, 0x4000

Signature = tuple[int, ...]
signature = attrgetter("st_dev", "st_ino", "st_size", "st_mtime_ns", "st_ctime_ns")
_ROW, _ABSENT = struct.Struct("5Q"), (0,) * 5


def settled_time() -> int:
    """Return the latest ctime of a file that, if read from now on, can't change unnoticed."""
    return time.time_ns() - _SETTLED_NANOSECONDS


class Statuses:
    """The signatures of some files, and paths at which there was nothing."""

    def __init__(self, paths: bytes = b"", signatures: bytes = b"") -> None:
        """The arguments are packed as native/statuses takes them."""
        self.paths, self.signatures = paths, signatures

    @classmethod
    def packed(cls, files: Mapping[str, Signature], absent: Iterable[str] = ()) -> "Statuses":
        paths = sorted([*files, *absent], key=os.path.split)  # so that each folder is opened once
        numbers = [x % 2**64 for path in paths for x in files.get(path, _ABSENT)]
        listed = os.fsencode("".join(f"{path}\0" for path in paths))
        return cls(listed, struct.pack(f"{len(numbers)}Q", *numbers))

    @classmethod
    def of(cls, paths: Iterable[str]) -> "Statuses":
        """Return the statuses of the files that a record may hold, before they are read."""
        settled, files = settled_time(), {}
        for path in paths:
            with suppress(OSError, ValueError):
                status = signature(os.stat(path))
                if status[-1] < settled and _has_true_times(path, status):
                    files[path] = status
        return cls.packed(files)

    @property
    def files(self) -> dict[str, Signature]:
        paths, rows = os.fsdecode(self.paths).split("\0")[:-1], _ROW.iter_unpack(self.signatures)
        return {path: row for path, row in zip(paths, rows, strict=True) if row != _ABSENT}

    def hold(self) -> bool:
        """Return whether nothing has changed, or False if kcache's library can't be loaded."""
        count = self.paths.count(0)
        with suppress(OSError):
            is_whole = len(self.signatures) == count * _ROW.size
            return is_whole and (not count or _native_check()(self.paths, self.signatures, count))
        return False


@cache
def _native_check() -> Callable[[bytes, bytes, int], bool]:
    import ctypes

    # With no library, "/" raises OSError, where "" would open the program itself.
    check = ctypes.CDLL(libraries.path("statuses") or "/").kcache_statuses_hold
    check.restype = ctypes.c_bool
    return check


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
                fields, _, packed = rest[len(label) :].partition(b"\n")
                size, mounts, value = json.loads(fields)
                statuses = Statuses(packed[:size], packed[size:])
                is_same_image = all(_mount_of(path) == mount for path, mount in mounts.items())
                return (statuses, value) if is_same_image and statuses.hold() else None
        return None

    def put(self, key: object, statuses: Statuses, value: object = None) -> None:
        """Keep a value that was learned from files whose statuses were settled before that."""
        files = statuses.files.items()
        # An image of a file system, also one below an overlay, has whole seconds for its ctimes.
        in_images = {device: path for path, (device, *_, ctime) in files if ctime % 10**9 == 0}
        mounts = {path: _mount_of(path) for path in in_images.values()}
        if not (all(starmap(_has_true_times, files)) and all(mounts.values())):
            return
        path, label = self._slot(key)
        fields = json.dumps([len(statuses.paths), mounts, value]).encode()
        rest = b"".join([label, fields, b"\n", statuses.paths, statuses.signatures])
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
    return 0 if libraries.libc().statfs(os.fsencode(path), status) else status[0] & 0xFFFFFFFF


def _mount_of(path: str) -> str:
    """Return a name for a path's mount that no other mount ever has, or "" before Linux 6.8."""
    import ctypes

    status = (ctypes.c_uint64 * 32)()  # struct statx, with its mask first and the mount's id 19th
    libraries.libc().statx(_AT_FDCWD, os.fsencode(path), 0, _STATX_MNT_ID_UNIQUE, status)
    with suppress(OSError), open("/proc/sys/kernel/random/boot_id", "rb") as boot:
        return f"{boot.read().hex()} {status[18]}" if status[0] & _STATX_MNT_ID_UNIQUE else ""
    return ""
