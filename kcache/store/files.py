"""The files of a store. They are the source of truth, and the index is derived from them.

CACHEDIR.TAG
v1/entries/ab/abcd.../KEY   an entry, in the folder of its request
v1/entries/.../KEY.SUFFIX   another build of that entry, as a release or another user has it
v1/pending/REQUEST-KEY      empty marker: the index may not know that this entry came or went
v1/pins/NAME.pin            keys that prune spares
v1/releases-v1/FILE         a release document, which may be signed
v1/guessed/REQUEST          the miss reason of a speculative entry that no program has used yet
v1/misses.jsonl             the journal
v1/uses/NAME                a usage log: hits and counts that are not in the index yet
v1/locks/, v1/tmp/          files that are locked while in use; prune deletes the others
v1/index.sqlite
artifacts-v1/               artifacts, with an entries/, pending/, uses/ and index of their own
"""

import errno
import hashlib
import os
import re
import stat
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, Generic, NamedTuple, TypeVar

from kcache.model import entryfile
from kcache.model.entry import Entry
from kcache.model.stored import BODY, MAX_BYTES, Stored, checksum_in
from kcache.store.folder import TRANSIENT_ERRORS, Folder, listed, rename_if_absent, retried
from kcache.util import filesystem, text
from kcache.util.errors import DamagedError, KcacheError

if TYPE_CHECKING:
    from kcache.model.artifact import Artifact

BUCKET = "v1"  # the version of this layout, in a store and in a remote
DIGEST = re.compile(r"[0-9a-f]{64}")
SHARDS = tuple(f"{number:02x}" for number in range(256))

_BUILD = re.compile(r"[0-9a-f]{64}(\.[0-9a-f]{16})?")
_CHUNK_BYTES = 1 << 20
_PENDING = re.compile(r"[0-9a-f]{64}-[0-9a-f]{64}")

S = TypeVar("S", bound=Stored)


class Address(NamedTuple):
    """Where an entry is stored: the digest of its request, and its key.

    An entry may have several builds, which differ in their time, host or owner. `build` is the name
    of one build's file, or "" for all of them.
    """

    request: str
    key: str
    build: str = ""

    @property
    def entry(self) -> "Address":
        return Address(self.request, self.key)

    @classmethod
    def of(cls, entry: Stored) -> "Address":
        return cls(entry.request_digest, entry.key)


class Bucket(Folder, ABC, Generic[S]):
    """A versioned folder of a store, which holds one kind of file and has an index of its own.

    It is safe for concurrent processes, and if any of them is killed.
    """

    name: ClassVar[str]  # of the folder, in a store and in a remote

    def __init__(self, root: str, is_layer: bool = False) -> None:
        super().__init__(root, self.name)
        self.is_layer = is_layer

    @staticmethod
    @abstractmethod
    def decode(data: bytes) -> S:
        """Decode a file, or raise DamagedError."""

    @staticmethod
    @abstractmethod
    def decode_foreign(data: bytes, key: str) -> S:
        """Decode a file from elsewhere. Raise DamagedError unless `key` follows from its inputs."""

    @classmethod
    def decode_foreign_at(cls, data: bytes, address: Address) -> S:
        """Like `decode_foreign`, but also raise DamagedError if the file is another request's."""
        stored = cls.decode_foreign(data, address.key)
        if stored.request_digest != address.request:
            raise DamagedError("filed under another request")
        return stored

    def folder(self, request: str) -> str:
        return f"{self.base}/entries/{request[:2]}/{request}"

    def path(self, address: Address) -> str:
        return f"{self.folder(address.request)}/{address.build or address.key}"

    def candidates(self, request: str) -> list[Address]:
        """Return each build of a request's entries, newest first; [] if they can't be listed."""
        with suppress(OSError):
            names = list(filter(_BUILD.fullmatch, os.listdir(folder := self.folder(request))))
            if len(names) > 1:
                with suppress(OSError):
                    names = sorted(names, key=lambda name: -os.stat(f"{folder}/{name}").st_mtime)
            return [Address(request, name[:64], name) for name in names]
        return []

    def builds(self, address: Address) -> list[Address]:
        """Return the builds that an address stands for, newest first.

        If none is listed, return the usual name, since reading that tells why.
        """
        if address.build:
            return [address]
        found = [each for each in self.candidates(address.request) if each.key == address.key]
        return found or [address._replace(build=address.key)]

    def checksum(self, build: Address) -> str:
        """Return the checksum that a build's file claims, or "" if it can't be read."""
        with suppress(OSError):
            return checksum_in(text.read_regular(self.path(build), BODY, start_only=True)[0])
        return ""

    def read_bytes(self, address: Address) -> bytes | None:
        """Return the bytes of a build's file, or None if it is gone.

        Raise OSError if it is unreadable, and DamagedError if it is too large to be an entry.
        """

        def attempt() -> bytes | None:
            try:
                return text.read_regular(self.path(address), MAX_BYTES)[0]
            except FileNotFoundError:
                return None
            except OSError as error:
                if error.errno == errno.EFBIG:
                    raise DamagedError("larger than any entry") from None
                raise

        return retried(attempt)

    def read(self, address: Address, check: Callable[[Address, S], None] | None = None) -> S | None:
        """Return the newest build that is intact and passes `check`, or None if all are gone.

        If each is refused, raise the first one's OSError or KcacheError.
        """
        errors: list[Exception] = []
        for build in self.builds(address):
            try:
                if (data := self.read_bytes(build)) is None:
                    continue
                if Address.of(stored := self.decode(data)) != build.entry:
                    raise DamagedError("filed under another entry's name")
                if check:
                    check(build, stored)
                return stored
            except (OSError, KcacheError) as error:
                errors.append(error)
        if errors:
            raise errors[0]
        return None

    def is_damaged(self, build: Address) -> bool:
        """Return whether a build's file is known to be of no use to any user."""
        try:
            self.read(build)
        except DamagedError:
            return True
        except OSError:
            return os.path.lexists(self.path(build)) and not os.path.isfile(self.path(build))
        return False

    def holds(self, build: Address, data: bytes, must_be_ours: bool) -> bool:
        """Return whether a build's file holds `data`, and if asked, is this user's or root's.

        Both are checked on one descriptor, so that the file can't be swapped in between.
        """
        with suppress(OSError):
            fd = os.open(self.path(build), os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
            with open(fd, "rb") as file:
                if must_be_ours and os.fstat(fd).st_uid not in (0, os.geteuid()):
                    return False
                starts = range(0, len(data) + 1, _CHUNK_BYTES)
                return all(file.read(_CHUNK_BYTES) == data[n : n + _CHUNK_BYTES] for n in starts)
        return False

    def owns(self, address: Address) -> bool:
        """Return whether an entry's path has no symbolic link in it below the store's base.

        kcache must not delete a file that lies behind a link.
        """
        path = self.path(address)
        while path != self.base:
            if os.path.islink(path):
                return False
            path = os.path.dirname(path)
        return True

    def size(self, address: Address) -> int | None:
        """Return the bytes of all the builds at an address, or None if there is none."""
        sizes = []
        for build in self.builds(address):
            with suppress(OSError):
                sizes.append(os.stat(self.path(build)).st_size)
        return sum(sizes) if sizes else None

    def publish(self, address: Address, data: bytes) -> Address:
        """Add a build of an entry, as `place` does, and return its address."""
        if len(data) > MAX_BYTES:
            raise OSError(errno.EFBIG, f"the entry is over {MAX_BYTES >> 20} MiB")

        def attempt() -> Address:
            with self.temporary(data, withheld=self.withheld(data)) as temporary:
                return self.place(temporary, address, checksum_in(data))

        return retried(attempt)

    def place(self, source: str, address: Address, checksum: str) -> Address:
        """Move the file `source` into the bucket as a build of an entry, and return its address.

        It never replaces an intact build, which a release may list or another user may need. It
        goes beside that one, under a name that follows from its checksum and its owner.
        """
        build = address._replace(build=address.key)
        with self._changing(address):
            self.make_folder(self.folder(address.request))
            if rename_if_absent(source, self.path(build)):
                return build
            if not self.is_damaged(build):
                suffix = hashlib.sha256(f"{checksum} {os.geteuid()}".encode()).hexdigest()[:16]
                build = address._replace(build=f"{address.key}.{suffix}")
            try:
                os.replace(source, self.path(build))
            except OSError as error:
                # NFS may report a failed rename although ours, or another writer's, succeeded.
                if error.errno not in TRANSIENT_ERRORS or self.checksum(build) != checksum:
                    raise
        return build

    def withheld(self, data: bytes) -> int:
        """Return the permissions that the file with this content must not get."""
        return 0

    def remove(self, address: Address) -> bool:
        """Remove the builds at an address. Return False if they were gone, or lie behind a link."""
        if not (builds := list(filter(self.owns, self.builds(address)))):
            return False
        with self._changing(address):
            removed = [retried(partial(_unlink, self.path(build))) for build in builds]
        with suppress(OSError):
            os.rmdir(self.folder(address.request))
        return any(removed)

    def scan(self, shard: str) -> Iterator[Address]:
        """Yield each build in a shard."""
        for folder in self.children(f"entries/{shard}", DIGEST):
            if folder.name.startswith(shard) and folder.is_dir(follow_symlinks=False):
                for file in listed(folder.path, _BUILD):
                    if file.is_file(follow_symlinks=False):
                        yield Address(folder.name, file.name[:64], file.name)

    def pending(self) -> list[Address]:
        """Return the entries whose addition or removal may not be in the index yet."""
        return [Address(*file.name.split("-")) for file in self.children("pending", _PENDING)]

    def is_pending(self, address: Address) -> bool:
        return os.path.exists(self._marker(address))

    def clear_pending(self, address: Address) -> None:
        """Clear an entry's pending marker, once the index is up to date."""
        with suppress(OSError):
            os.unlink(self._marker(address))

    def _marker(self, address: Address) -> str:
        return f"{self.base}/pending/{address.request}-{address.key}"

    @contextmanager
    def _changing(self, address: Address) -> Iterator[None]:
        """Mark an entry as pending around a change, so that a kill can't hide it from the index."""

        def mark() -> None:
            with suppress(OSError):  # on a full disk the mark fails, and a removal must still work
                os.close(self.create(self._marker(address)))

        mark()
        yield
        mark()  # again, since a reader may have cleared the mark before the change was made


AnyBucket = Bucket[Any]


class Artifacts(Bucket["Artifact"]):
    """The bucket of artifacts. Releases up to 0.2.0 do not look into it."""

    name = "artifacts-v1"

    @staticmethod
    def decode(data: bytes) -> "Artifact":
        from kcache.model import artifact  # which CuPy's hits do without

        return artifact.decode(data)

    @staticmethod
    def decode_foreign(data: bytes, key: str) -> "Artifact":
        from kcache.model import artifact

        return artifact.decode_foreign(data, key)

    def heads(self, addresses: Iterable[Address]) -> Iterator["Artifact"]:
        """Yield the artifacts without their files, which may be large. Skip unreadable ones."""
        from kcache.model import artifact

        for path in (self.path(build) for each in addresses for build in self.builds(each)):
            with suppress(OSError, DamagedError):
                start = text.read_regular(path, artifact.HEAD, start_only=True)[0]
                size = min(artifact.head_end(start), MAX_BYTES)
                yield artifact.decode_head(text.read_regular(path, size, start_only=True)[0])

    def withheld(self, data: bytes) -> int:
        """Let only the owner write, since host code is trusted for its owner's sake.

        If the file holds a program's data, let only the owner read it too.
        """
        from kcache.model import artifact

        if artifact.decode_head(data).has_data:
            return stat.S_IRWXG | stat.S_IRWXO
        return stat.S_IWGRP | stat.S_IWOTH


class Store(Bucket[Entry]):
    """A store: the bucket of entries, which also holds the pins, releases and journal."""

    name = BUCKET
    decode = staticmethod(entryfile.decode)
    decode_foreign = staticmethod(entryfile.decode_foreign)

    def __init__(self, root: str, is_layer: bool = False) -> None:
        super().__init__(root, is_layer)
        self.artifacts = Artifacts(root, is_layer)
        self.buckets: dict[str, AnyBucket] = {self.name: self, Artifacts.name: self.artifacts}

    def exists(self) -> bool:
        return any(os.path.isdir(bucket.base) for bucket in self.buckets.values())

    def disk_bytes(self) -> int:
        """Return what the file system charges for the store's folders and files, as `du` does."""
        paths = [self.root, f"{self.root}/CACHEDIR.TAG"] if self.exists() else []
        outside = sum(os.stat(path).st_blocks * 512 for path in paths if os.path.exists(path))
        return outside + sum(filesystem.disk_usage(each.base) for each in self.buckets.values())


BUCKETS: dict[str, type[AnyBucket]] = {Store.name: Store, Artifacts.name: Artifacts}


def _unlink(path: str) -> bool:
    with suppress(FileNotFoundError):
        os.unlink(path)
        return True
    return False
