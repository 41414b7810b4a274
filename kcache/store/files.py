"""The files of a store. They are the source of truth, and the index is derived from them.

CACHEDIR.TAG
v2/entries/ab/abcd.../KEY   an entry, in the folder of its request
v2/entries/.../KEY.SUFFIX   another build of that entry, as a release or another user has it
v2/pending/REQUEST-KEY      empty marker: the index may not know that this entry came or went
v2/uses/NAME                a usage log: hits and counts that are not in the index yet
v2/stat-cache-UID/NUMBER    what a user's lookups have learned from installed files
v2/index.sqlite
v1/pins/NAME.pin            keys that prune spares
v1/releases-v1/FILE         a release document, which may be signed
v1/guessed/REQUEST          the miss reason of a speculative entry that no program has used yet
v1/misses.jsonl             the journal
v1/locks/, v1/tmp/          files that are locked while in use; prune deletes the others

An entry in an old format lies in the `entries/` of that format's bucket.
"""

import errno
import hashlib
import os
import re
import stat
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import NamedTuple

from kcache.model import entryfile
from kcache.model.entry import BUCKET, Entry
from kcache.model.entryfile import BODY, MAX_BYTES, checksum_in
from kcache.store.folder import BUCKETS, TRANSIENT_ERRORS, Folder, listed, rename_if_absent, retried
from kcache.util import blobs, filesystem, text
from kcache.util.blobs import Blob
from kcache.util.errors import DamagedError, KcacheError

DIGEST = re.compile(r"[0-9a-f]{64}")
SHARDS = tuple(f"{number:02x}" for number in range(256))

_BUILD = re.compile(r"[0-9a-f]{64}(\.[0-9a-f]{16})?")
_PENDING = re.compile(r"[0-9a-f]{64}-[0-9a-f]{64}")


class Address(NamedTuple):
    """Where an entry is stored: the digest of its request, and its key.

    An entry may have several builds, which differ in their time, host or owner. `bucket` and
    `build` name the file of one. Without `build`, the address stands for all.
    """

    request: str
    key: str
    bucket: str = ""
    build: str = ""

    @property
    def entry(self) -> "Address":
        return Address(self.request, self.key)

    @classmethod
    def of(cls, entry: Entry) -> "Address":
        return cls(entry.request_digest, entry.key)


def decode(file: Blob, is_verified: bool = True) -> Entry:
    """Decode an entry's file in any format, or raise DamagedError. Only its head is unpacked."""
    decoder = entryfile.decode
    if file.read(0, len(entryfile.MAGIC)) != entryfile.MAGIC:
        from kcache.store.old_formats import entries

        decoder = entries.decode
    if is_verified:
        entryfile.verify_checksum(file)
    return decoder(file)


def decode_foreign(file: Blob, key: str, request: str = "") -> Entry:
    """Decode an untrusted file. Raise DamagedError unless its inputs give `key` and any request."""
    entryfile.check_foreign(entry := decode(file), key)
    if request not in ("", entry.request_digest):
        raise DamagedError("filed under another request")
    return entry


def withheld(entry: Entry) -> int:
    """Return the permissions that an entry's file must not get.

    Only the owner may write host code, since it is trusted for the owner's sake. Only the owner may
    read a program's data.
    """
    if entry.has_data:
        return stat.S_IRWXG | stat.S_IRWXO
    return stat.S_IWGRP | stat.S_IWOTH if entry.is_host_code else 0


class Store(Folder):
    """The entries in a store's folder. Safe for concurrent processes, and if any is killed."""

    def __init__(self, root: str, is_layer: bool = False) -> None:
        super().__init__(root)
        self.is_layer = is_layer

    def exists(self) -> bool:
        return any(os.path.isdir(f"{self.root}/{bucket}") for bucket in BUCKETS)

    def has_entries(self, buckets: Iterable[str] = BUCKETS) -> bool:
        return any(os.path.isdir(f"{self.root}/{bucket}/entries") for bucket in buckets)

    def disk_bytes(self) -> int:
        """Return what the file system charges for the store's folders and files, as `du` does."""
        paths = [self.root, f"{self.root}/CACHEDIR.TAG"] if self.exists() else []
        outside = sum(os.stat(path).st_blocks * 512 for path in paths if os.path.exists(path))
        return outside + sum(filesystem.disk_usage(f"{self.root}/{each}") for each in BUCKETS)

    def folder(self, request: str, bucket: str) -> str:
        return f"{self.root}/{bucket}/entries/{request[:2]}/{request}"

    def path(self, build: Address) -> str:
        return f"{self.folder(build.request, build.bucket)}/{build.build}"

    def candidates(self, request: str) -> list[Address]:
        """Return each build of a request's entries that can be listed, newest first."""
        found = []
        for bucket in BUCKETS:
            try:
                names = os.listdir(self.folder(request, bucket))
            except OSError:
                continue
            found += [Address(request, x[:64], bucket, x) for x in names if _BUILD.fullmatch(x)]
        if len(found) > 1:
            with suppress(OSError):
                found = sorted(found, key=lambda build: -os.stat(self.path(build)).st_mtime)
        return found

    def builds(self, address: Address) -> list[Address]:
        """Return the builds that an address stands for, newest first.

        If none is listed, return the usual names, since reading those tells why.
        """
        if address.build:
            return [address]
        found = [each for each in self.candidates(address.request) if each.key == address.key]
        return found or [address._replace(bucket=each, build=address.key) for each in BUCKETS]

    def checksum(self, build: Address) -> str:
        """Return the checksum that a build's file claims, or "" if it can't be read."""
        with suppress(OSError):
            return checksum_in(text.read_regular(self.path(build), BODY, start_only=True)[0])
        return ""

    def open(self, build: Address, is_streamed: bool = True) -> Blob | None:
        """Return a build's file, or None if it is gone. Unless `is_streamed`, read it all now.

        Raise OSError if it is unreadable, and DamagedError if it is too large to be an entry.
        """

        def attempt() -> Blob | None:
            try:
                return blobs.of_file(self.path(build), MAX_BYTES, is_streamed)
            except FileNotFoundError:
                return None
            except OSError as error:
                if error.errno == errno.EFBIG:
                    raise DamagedError("larger than any entry") from None
                raise

        return retried(attempt)

    def read(
        self,
        address: Address,
        check: Callable[[Address, Entry], None] | None = None,
        is_streamed: bool = False,
    ) -> Entry | None:
        """Return the newest build that is intact and passes `check`, or None if all are gone.

        If each is refused, raise the first one's OSError or KcacheError. A streamed entry is not
        held in memory. It is not for use as code, since its file could change after the checks.
        """
        errors: list[Exception] = []
        for build in self.builds(address):
            try:
                if not (file := self.open(build, is_streamed)):
                    continue
                if Address.of(entry := decode(file)) != build.entry:
                    raise DamagedError("filed under another entry's name")
                if check:
                    check(build, entry)
                return entry
            except (OSError, KcacheError) as error:
                errors.append(error)
        if errors:
            raise errors[0]
        return None

    def heads(self, addresses: Iterable[Address]) -> Iterator[Entry]:
        """Yield each readable build, having read only its head. Nothing in it is verified."""
        for build in (build for address in addresses for build in self.builds(address)):
            with suppress(OSError, DamagedError):
                head = decode(blobs.of_path(self.path(build)), is_verified=False)
                if Address.of(head) == build.entry:
                    yield head

    def is_damaged(self, build: Address) -> bool:
        """Return whether a build's file is known to be of no use to any user."""
        try:
            self.read(build, is_streamed=True)
        except DamagedError:
            return True
        except OSError:
            return os.path.lexists(self.path(build)) and not os.path.isfile(self.path(build))
        return False

    def is_ours(self, build: Address, entry: Entry) -> bool:
        """Return whether an entry was read from this user's or root's file, and through no link."""
        status = entry.file.status
        with suppress(OSError):
            is_same = status and os.path.samestat(status, os.lstat(self.path(build)))
            return bool(status and is_same and status.st_uid in (0, os.geteuid()))
        return False

    def owns(self, build: Address) -> bool:
        """Return whether a build's path has no symbolic link in it below its bucket.

        kcache must not delete a file that lies behind a link.
        """
        path = self.path(build)
        while path != f"{self.root}/{build.bucket}":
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

    def publish(self, entry: Entry) -> Address:
        """Add a build of an entry, as `place` does, and return its address."""
        if entry.file.size > MAX_BYTES:
            raise OSError(errno.EFBIG, f"the entry is over {MAX_BYTES >> 20} MiB")
        address = Address(entry.request_digest, entry.key, entry.bucket)

        def attempt() -> Address:
            with self.temporary(entry.file.chunks(), withheld=withheld(entry)) as temporary:
                return self.place(temporary, address, entryfile.checksum(entry))

        return retried(attempt)

    def place(self, source: str, address: Address, checksum: str) -> Address:
        """Move the file `source` into `address.bucket` as a build, and return its address.

        It never replaces an intact build, which a release may list or another user may need. It
        goes beside that one, under a name that follows from its checksum and its owner.
        """
        build = address._replace(build=address.key)
        with self._changing(address):
            self.make_folder(self.folder(address.request, address.bucket))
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

    def remove(self, address: Address) -> bool:
        """Remove the builds at an address. Return False if they were gone, or lie behind a link."""
        if not (builds := list(filter(self.owns, self.builds(address)))):
            return False
        with self._changing(address):
            removed = [retried(partial(_unlink, self.path(build))) for build in builds]
        with suppress(OSError):
            os.rmdir(self.folder(address.request, builds[0].bucket))
        return any(removed)

    def scan(self, shard: str) -> Iterator[Address]:
        """Yield each build in a shard."""
        for bucket in BUCKETS:
            for folder in self.children(f"{bucket}/entries/{shard}", DIGEST):
                if folder.name.startswith(shard) and folder.is_dir(follow_symlinks=False):
                    files = (
                        x for x in listed(folder.path, _BUILD) if x.is_file(follow_symlinks=False)
                    )
                    yield from (Address(folder.name, x.name[:64], bucket, x.name) for x in files)

    def pending(self, bucket: str = BUCKET) -> list[Address]:
        """Return the entries whose addition or removal may not be in the index yet."""
        return [Address(*x.name.split("-")) for x in self.children(f"{bucket}/pending", _PENDING)]

    def is_pending(self, address: Address) -> bool:
        return os.path.exists(self._marker(address))

    def clear_pending(self, address: Address, bucket: str = BUCKET) -> None:
        """Clear an entry's pending marker, once the index is up to date."""
        with suppress(OSError):
            os.unlink(self._marker(address, bucket))

    def _marker(self, address: Address, bucket: str = BUCKET) -> str:
        return f"{self.root}/{bucket}/pending/{address.request}-{address.key}"

    @contextmanager
    def _changing(self, address: Address) -> Iterator[None]:
        """Mark an entry as pending around a change, so that a kill can't hide it from the index."""

        def mark() -> None:
            with suppress(OSError):  # on a full disk the mark fails, and a removal must still work
                os.close(self.create(self._marker(address)))

        mark()
        yield
        mark()  # again, since a reader may have cleared the mark before the change was made


def _unlink(path: str) -> bool:
    with suppress(FileNotFoundError):
        os.unlink(path)
        return True
    return False
