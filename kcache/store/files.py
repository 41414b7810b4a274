"""The files of a store. They are the source of truth, and the index is derived from them.

CACHEDIR.TAG
v1/entries/ab/abcd.../KEY   an entry, in the folder of its request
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
import os
import re
import stat
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any, ClassVar, Generic, NamedTuple, TypeVar

from kcache.model import entryfile
from kcache.model.entry import Entry
from kcache.model.stored import MAX_BYTES, Stored
from kcache.store.folder import TRANSIENT_ERRORS, Folder, listed, retried
from kcache.util import filesystem, text
from kcache.util.errors import DamagedError

if TYPE_CHECKING:
    from kcache.model.artifact import Artifact

BUCKET = "v1"  # the version of this layout, in a store and in a remote
DIGEST = re.compile(r"[0-9a-f]{64}")
SHARDS = tuple(f"{number:02x}" for number in range(256))

_PENDING = re.compile(r"[0-9a-f]{64}-[0-9a-f]{64}")

S = TypeVar("S", bound=Stored)


class Address(NamedTuple):
    """Where an entry is stored: the digest of its request, and its key."""

    request: str
    key: str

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
        return f"{self.folder(address.request)}/{address.key}"

    def candidates(self, request: str) -> list[Address]:
        """Return the entries for a request's digest, newest first; [] if they can't be listed."""
        with suppress(OSError):
            keys = list(filter(DIGEST.fullmatch, os.listdir(folder := self.folder(request))))
            if len(keys) > 1:
                with suppress(OSError):
                    keys = sorted(keys, key=lambda key: -os.stat(f"{folder}/{key}").st_mtime)
            return [Address(request, key) for key in keys]
        return []

    def read_bytes(self, address: Address) -> bytes | None:
        """Return the bytes of an entry's file, or None if it is gone.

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

    def read(self, address: Address) -> S | None:
        if (data := self.read_bytes(address)) is None:
            return None
        entry = self.decode(data)
        if Address.of(entry) != address:
            raise DamagedError("filed under another entry's name")
        return entry

    def is_ours(self, address: Address, data: bytes) -> bool:
        """Return whether this user or root owns the file, and it holds `data`.

        The bytes are compared so that the file can't be swapped between a read and this check.
        """
        with suppress(OSError):
            fd = os.open(self.path(address), os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
            with open(fd, "rb") as file:
                return os.fstat(fd).st_uid in (0, os.geteuid()) and file.read(len(data)) == data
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
        try:
            return os.stat(self.path(address)).st_size
        except OSError:
            return None

    def publish(self, address: Address, data: bytes) -> None:
        if len(data) > MAX_BYTES:
            raise OSError(errno.EFBIG, f"the entry is over {MAX_BYTES >> 20} MiB")
        with self._changing(address):
            try:
                self.write(self.path(address), data, withheld=self._withheld(data))
            except OSError as error:
                # NFS may report a failed rename although ours, or another writer's, succeeded.
                if error.errno not in TRANSIENT_ERRORS or self.size(address) is None:
                    raise

    def _withheld(self, data: bytes) -> int:
        """Return the permissions that the file with this content must not get."""
        return 0

    def remove(self, address: Address) -> bool:
        """Remove an entry. Return False if it was already gone, or lies behind a link."""
        if not self.owns(address):
            return False
        with self._changing(address):
            removed = retried(lambda: _unlink(self.path(address)))
        with suppress(OSError):
            os.rmdir(self.folder(address.request))
        return removed

    def scan(self, shard: str) -> Iterator[Address]:
        for folder in self.children(f"entries/{shard}", DIGEST):
            if folder.name.startswith(shard) and folder.is_dir(follow_symlinks=False):
                for file in listed(folder.path, DIGEST):
                    if file.is_file(follow_symlinks=False):
                        yield Address(folder.name, file.name)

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

        for path in map(self.path, addresses):
            with suppress(OSError, DamagedError):
                start = text.read_regular(path, artifact.HEAD, start_only=True)[0]
                size = min(artifact.head_end(start), MAX_BYTES)
                yield artifact.decode_head(text.read_regular(path, size, start_only=True)[0])

    def _withheld(self, data: bytes) -> int:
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
