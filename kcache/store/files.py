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
import fcntl
import os
import re
import stat
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any, ClassVar, Generic, NamedTuple, TypeVar

from kcache.model import entryfile
from kcache.model.entry import Entry
from kcache.model.stored import MAX_BYTES, Stored
from kcache.util import filesystem, text
from kcache.util.errors import DamagedError, KcacheError

if TYPE_CHECKING:
    from kcache.model.artifact import Artifact
    from kcache.util.locks import LockResult

BUCKET = "v1"  # the version of this layout, in a store and in a remote
DIGEST = re.compile(r"[0-9a-f]{64}")
SHARDS = tuple(f"{number:02x}" for number in range(256))

_PENDING = re.compile(r"[0-9a-f]{64}-[0-9a-f]{64}")
_TRANSIENT_ERRORS = (errno.ESTALE, errno.EBUSY, errno.EEXIST, errno.ENOENT, errno.EAGAIN)

T = TypeVar("T")
S = TypeVar("S", bound=Stored)


class Address(NamedTuple):
    """Where an entry is stored: the digest of its request, and its key."""

    request: str
    key: str

    @classmethod
    def of(cls, entry: Stored) -> "Address":
        return cls(entry.request_digest, entry.key)


def _retried(action: Callable[[], T]) -> T:
    """Call `action`, retrying on transient errors.

    Those come from network file systems, and from a concurrent prune that removes a folder.
    """
    for pause in (0, 0.01, 0.05, 0.2):
        try:
            return action()
        except OSError as error:
            if error.errno not in _TRANSIENT_ERRORS:
                raise
            time.sleep(pause)
    return action()


class Bucket(ABC, Generic[S]):
    """A versioned folder of a store, which holds one kind of file and has an index of its own.

    It is safe for concurrent processes, and if any of them is killed.
    """

    name: ClassVar[str]  # of the folder, in a store and in a remote

    def __init__(self, root: str, is_layer: bool = False) -> None:
        self.root = root
        self.base = f"{root}/{self.name}"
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

        return _retried(attempt)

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
                if error.errno not in _TRANSIENT_ERRORS or self.size(address) is None:
                    raise

    def _withheld(self, data: bytes) -> int:
        """Return the permissions that the file with this content must not get."""
        return 0

    def remove(self, address: Address) -> bool:
        """Remove an entry. Return False if it was already gone, or lies behind a link."""
        if not self.owns(address):
            return False
        with self._changing(address):
            removed = _retried(lambda: _unlink(self.path(address)))
        with suppress(OSError):
            os.rmdir(self.folder(address.request))
        return removed

    def scan(self, shard: str) -> Iterator[Address]:
        for folder in self.children(f"entries/{shard}", DIGEST):
            if folder.name.startswith(shard) and folder.is_dir(follow_symlinks=False):
                for file in _listed(folder.path, DIGEST):
                    if file.is_file(follow_symlinks=False):
                        yield Address(folder.name, file.name)

    def children(self, relative: str, pattern: re.Pattern[str]) -> list[os.DirEntry[str]]:
        """List the items whose names match `pattern` in `relative`, a folder below `base`.

        A folder that is missing or behind a symbolic link counts as empty. Raise KcacheError if
        `base` itself is a link.
        """
        path = self.base
        if os.path.islink(path):
            raise KcacheError(f"{path} is a link; name the real store with --cache-dir")
        for part in relative.split("/"):
            if os.path.islink(path := f"{path}/{part}"):
                return []
        return _listed(path, pattern)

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

    @contextmanager
    def lock(self, name: str, timeout: float) -> Iterator["LockResult"]:
        from kcache.util import locks  # a hit takes none

        with locks.locked(path := f"{self.base}/locks/{name}", timeout, self.create) as held:
            try:
                yield held
            finally:
                if held:
                    with suppress(OSError):
                        os.unlink(path)

    def write(self, path: str, data: bytes, durable: bool = False, withheld: int = 0) -> None:
        """Write `data` to `path` atomically. With `durable`, sync it to disk before the rename.

        The file never has the permissions `withheld`.
        """

        def attempt() -> None:
            temporary = f"{self.base}/tmp/{os.urandom(32).hex()}"
            try:
                with open(self.create(temporary, withheld=withheld), "wb") as file:
                    with suppress(OSError):
                        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)  # so prune leaves it
                    file.write(data)
                    file.flush()
                    if durable:
                        os.fsync(file)
                    os.close(os.dup(file.fileno()))  # NFS reports a full disk at close
                    self.make_folder(os.path.dirname(path))
                    os.replace(temporary, path)
            except BaseException:
                with suppress(OSError):
                    os.unlink(temporary)
                raise

        _retried(attempt)

    def create(self, path: str, flags: int = 0, withheld: int = 0) -> int:
        """Open a file for reading and writing, creating it and its folders if needed."""
        flags |= os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW
        try:
            fd = os.open(path, flags, 0o666 & ~withheld)
        except FileNotFoundError:
            self.make_folder(os.path.dirname(path))
            fd = os.open(path, flags, 0o666 & ~withheld)
        self._share(fd, (stat.S_IRGRP | stat.S_IWGRP) & ~withheld)
        return fd

    def make_folder(self, path: str) -> None:
        if os.path.isdir(path):
            return
        if path == self.base:
            os.makedirs(self.root, exist_ok=True)
        else:
            self.make_folder(os.path.dirname(path))
        with suppress(FileExistsError):
            os.mkdir(path)
            self._share(path, stat.S_IRWXG)
            if path == self.base:
                self._tag()

    def _tag(self) -> None:
        # Backups skip a tagged folder, so one that holds other files must not be tagged.
        alone = set(os.listdir(self.root)) <= {*BUCKETS, "CACHEDIR.TAG", "lost+found"}
        folder = self.root if alone else self.base
        with suppress(OSError), open(f"{folder}/CACHEDIR.TAG", "xb") as file:
            file.write(filesystem.CACHEDIR_TAG)

    def _share(self, target: int | str, bits: int) -> None:
        """Add the mode `bits` to a new path or descriptor, and give it the group of the store.

        Do so only if the store's root is group-writable and, unlike /tmp, not sticky.
        """
        with suppress(OSError):
            root = os.stat(self.root)
            if root.st_mode & stat.S_IWGRP and not root.st_mode & stat.S_ISVTX:
                os.chmod(target, stat.S_IMODE(os.stat(target).st_mode) | bits)
                os.chown(target, -1, root.st_gid)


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


def _listed(folder: str, pattern: re.Pattern[str]) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as listing:
            return [child for child in listing if pattern.fullmatch(child.name)]
    except (FileNotFoundError, NotADirectoryError):
        return []
