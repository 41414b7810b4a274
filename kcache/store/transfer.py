"""`push` and `pull`: copy many files between a store and a remote. remote.py has the layout."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import NamedTuple, TypeVar

from kcache.model.stored import MAX_BYTES, Stored, checksum
from kcache.store import pins, releases
from kcache.store.files import BUCKETS, SHARDS, Address, AnyBucket, Store
from kcache.store.releases import Release
from kcache.store.storage import Storage
from kcache.util.cached import cached
from kcache.util.errors import DamagedError, KcacheError, suggestion

_AT_ONCE = 16
_TIMEOUT_FACTOR = 6  # a failed lookup only costs a compile, but a failed transfer is final

T = TypeVar("T")
R = TypeVar("R")


class Pushed(NamedTuple):
    """What a push did: how many entries it uploaded, and how many the remote already had."""

    pushed: int
    present: int
    pushed_bytes: int
    damaged: int  # local entries that were skipped because they are damaged


class Transfer:
    """One push or pull. Its methods raise KcacheError on any failure."""

    def __init__(self, url: str, timeout: float, may_create: bool = False) -> None:
        """With `may_create`, make the folder of a file:// remote if it is missing."""
        if may_create and url.startswith("file://"):
            os.makedirs(url.removeprefix("file://"), exist_ok=True)
        self._url = url
        self._prompt = Storage(url, timeout, retries=2)  # for the first request, to fail soon
        self._storage = Storage(url, _TIMEOUT_FACTOR * timeout, retries=5)

    @cached
    def _there(self) -> set[str]:
        return {item.path for bucket in BUCKETS for item in self._prompt.list(bucket)}

    def lacking(self, store: Store) -> tuple[list[tuple[AnyBucket, Address]], int]:
        """Return the store's files that the remote lacks, and the number of the others."""
        buckets = store.buckets.values()
        found = [(b, address) for b in buckets for shard in SHARDS for address in b.scan(shard)]
        missing = [(b, at) for b, at in found if releases.path(b.name, at) not in self._there]
        return missing, len(found) - len(missing)

    def push_all(self, store: Store) -> Pushed:
        """Upload the store's intact files that the remote lacks."""

        def upload(file: tuple[AnyBucket, Address]) -> int:
            """Upload one file, and return its size.

            Return 0 if it has left the store or the remote has it by now, and -1 if it is damaged.
            """
            bucket, address = file
            with suppress(DamagedError):
                stored, path = bucket.read(address), releases.path(bucket.name, address)
                return len(stored.file) if stored and self._storage.create(path, stored.file) else 0
            return -1

        missing, present = self.lacking(store)
        sent = list(_in_parallel(upload, missing))
        self._there.update(releases.path(bucket.name, address) for bucket, address in missing)
        sizes = [size for size in sent if size > 0]
        return Pushed(len(sizes), present, sum(sizes), sent.count(-1))

    def push(self, release: Release, read: Callable[[str, Address], Stored]) -> Pushed:
        """Upload a release's files, and its document last, so that nobody sees half of it.

        `read` returns a file, given its bucket's name and its address.
        """
        if not release.signature and self._has_signed(release.name):
            problem = f"{self._url} has a signed release {release.name!r}, and this one is unsigned"
            raise KcacheError(f"{problem}; add --sign, or choose another name")
        upload = partial(self._upload_exactly, self._there, read)
        sizes = [size for size in _in_parallel(upload, list(release.addresses())) if size]
        self._storage.put(_document(release.name), release.encode())
        return Pushed(len(sizes), len(release.files) - len(sizes), sum(sizes), 0)

    def _has_signed(self, name: str) -> bool:
        with suppress(DamagedError):
            data = self._prompt.get(_document(name), releases.MAX_BYTES)
            return bool(data and releases.decode(data).signature)
        return False

    def _upload_exactly(
        self, there: set[str], read: Callable[[str, Address], Stored], file: tuple[str, Address]
    ) -> int:
        """Make sure that the remote has these very bytes, and return how many were uploaded.

        If the remote has another build of the key, an earlier release may list that one. So it
        stays, and this file goes beside it.
        """
        stored = read(*file)
        usual, beside = _paths(*file, checksum(stored))
        found = self._storage.get(usual, MAX_BYTES) if usual in there else None
        if found == stored.file:
            return 0
        if found is not None and not _is_intact(found, *file):
            self._storage.put(usual, stored.file)
        elif found is not None or not self._storage.create(usual, stored.file):
            if beside in there and self._storage.get(beside, MAX_BYTES) == stored.file:
                return 0
            self._storage.put(beside, stored.file)
        return len(stored.file)

    def release(self, name: str) -> Release:
        """Download a release's document. Raise DamagedError if it is bad."""
        if (data := self._prompt.get(_document(name), releases.MAX_BYTES)) is None:
            documents = (
                item.path.rpartition("/")[2] for item in self._prompt.list(releases.FOLDER)
            )
            known = [_name_of(document) for document in documents]
            hint = suggestion(name, known[-20:]) if known else "`kcache push --pin NAME` makes one"
            raise KcacheError(f"{self._url} has no release {name!r}; {hint}")
        if not data:
            raise DamagedError(f"its document is empty, or over {releases.MAX_BYTES >> 20} MiB")
        if (release := releases.decode(data)).name != name:
            raise DamagedError(f"its document is that of {release.name!r}")
        return release

    def files(self, release: Release, store: Store) -> Iterator[tuple[str, Stored]]:
        """Yield each file of a release with its bucket's name, from `store` or else the remote.

        Raise DamagedError if the remote lacks a file, or has other bytes in its place.
        """

        def fetch(file: tuple[str, Address]) -> tuple[str, Stored]:
            name, address = file
            bucket, problem = store.buckets[name], "missing"
            with suppress(DamagedError, OSError):
                if (stored := bucket.read(address)) and release.lists(name, stored):
                    return name, stored
            for path in _paths(name, address, release.files[releases.path(*file)]):
                if (data := self._storage.get(path, MAX_BYTES)) is not None:
                    problem = "damaged or altered"
                    with suppress(DamagedError):
                        if release.lists(name, stored := bucket.decode_foreign(data, address.key)):
                            return name, stored
            raise DamagedError(f"its entry {address.key[:12]} is {problem}; push it again")

        return _in_parallel(fetch, list(release.addresses()))


def _is_intact(data: bytes, bucket: str, address: Address) -> bool:
    with suppress(DamagedError):
        BUCKETS[bucket].decode_foreign_at(data, address)
        return True
    return False


def _paths(bucket: str, address: Address, its_checksum: str) -> tuple[str, str]:
    """Return a file's usual path in a remote, and its path if another build has taken that."""
    path = releases.path(bucket, address)
    return path, f"{path}.{its_checksum}"


def _document(name: str) -> str:
    """Return the path of a release's document. Object stores disagree on what % means in one."""
    return f"{releases.FOLDER}/{pins.quoted(name).replace('%', '+').replace('~', '+7E')}.release"


def _name_of(document: str) -> str:
    return pins.unquoted(document.removesuffix(".release").replace("+", "%"))


def _in_parallel(work: Callable[[T], R], items: Sequence[T]) -> Iterator[R]:
    """Yield `work(item)` for each item, in order, with a bounded number of results in memory."""
    yield from map(work, items[:1])  # alone, because a new bucket may stall on many uploads at once
    with ThreadPoolExecutor(_AT_ONCE) as threads:
        for start in range(1, len(items), 8 * _AT_ONCE):
            yield from threads.map(work, items[start : start + 8 * _AT_ONCE])
