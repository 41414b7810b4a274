"""`push` and `pull`: copy many files between a store and a remote. remote.py has the layout."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import chain, islice, starmap
from typing import NamedTuple, TypeVar

from kcache.model.entry import Entry
from kcache.model.entryfile import MAX_BYTES, checksum, checksum_in
from kcache.store import pins, releases
from kcache.store.files import SHARDS, Address, Store, decode_foreign
from kcache.store.folder import BUCKETS
from kcache.store.releases import Release
from kcache.store.storage import Storage
from kcache.util import blobs
from kcache.util.blobs import Blob
from kcache.util.cached import cached
from kcache.util.errors import DamagedError, KcacheError, NewerFormatError, suggestion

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


class ObjectTransfer:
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

    def lacking(self, store: Store) -> tuple[list[Address], int]:
        """Return the store's files that the remote lacks, and the number of the others."""
        found = {build._replace(build="") for shard in SHARDS for build in store.scan(shard)}
        there = {path.partition(".")[0] for path in self._there}
        missing = [address for address in found if releases.path(address) not in there]
        return missing, len(found) - len(missing)

    def push_all(self, store: Store) -> Pushed:
        """Upload the store's intact files that the remote lacks."""

        def upload(address: Address) -> int:
            """Upload one file. Return its size, 0 if it has left the store, or -1 if damaged."""
            with suppress(DamagedError):
                entry = store.read(address, is_streamed=True)
                return self._upload(entry) if entry else 0
            return -1

        missing, present = self.lacking(store)
        sent = list(_in_parallel(upload, missing))
        self._there.update(map(releases.path, missing))
        sizes = [size for size in sent if size > 0]
        return Pushed(len(sizes), present, sum(sizes), sent.count(-1))

    def push(self, release: Release, read: Callable[[Address], Entry], force: bool) -> Pushed:
        """Upload a release's files, and its document last, so that nobody sees half of it.

        `read` returns the entry at an address. Unless `force` is set,
        refuse to replace another release of that name.
        """
        self._check_name_is_free(release, force)
        files, path = list(release.checksums()), _document(release.name)
        sizes = list(filter(None, _in_parallel(lambda x: self._upload(read(x)), files)))
        if not self._storage.create(path, document := blobs.of(release.encode())):
            self._check_name_is_free(release, force)  # again, since another push may have ended
            self._storage.put(path, document)
        return Pushed(len(sizes), len(release.files) - len(sizes), sum(sizes), 0)

    def _check_name_is_free(self, release: Release, force: bool) -> None:
        """Raise KcacheError if a push would lose a release or its signature, and is not forced."""
        data = self._prompt.get(_document(release.name), releases.MAX_BYTES)
        if force or not (data and releases.is_intact(data)):
            return
        try:
            other = releases.decode(data)
        except NewerFormatError:
            problem = f"has a release {release.name!r} of a later kcache"
        except DamagedError:
            return
        else:
            if other.signature and not release.signature:
                problem = f"has a signed release {other.name!r}, and this one is unsigned"
            elif other.name == release.name and other.document != release.document:
                problem = f"has a release {other.name!r} with other files"
            elif other.signature and other.signer != release.signer:
                problem = f"has a release {other.name!r} that another key has signed"
            else:
                return
        raise KcacheError(f"{self._url} {problem}; choose another name, or replace it with --force")

    def _upload(self, entry: Entry) -> int:
        """Make sure that the remote has these very bytes, and return how many were uploaded.

        If the remote may have another build of the key, another release may list that one. So it
        stays, and this file goes beside it.
        """
        usual, beside = _paths(entry, wanted := checksum(entry))
        if (found := self._checksum_at(usual, entry)) == wanted:
            return 0
        if found == "":
            self._storage.put(usual, entry.file)
        elif self._checksum_at(beside, entry) == wanted:
            return 0
        elif found or not self._storage.create(usual, entry.file):
            self._storage.put(beside, entry.file)
        return entry.file.size

    def _checksum_at(self, path: str, entry: Entry) -> str | None:
        """Return the checksum of the remote's build at `path`: "" if damaged, or None if absent."""
        if path not in self._there or (chunks := self._storage.stream(path, MAX_BYTES)) is None:
            return None
        with suppress(DamagedError):
            return checksum(decode_foreign(blobs.spooled(chunks), entry.key, entry.request_digest))
        return ""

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

    def files(self, release: Release, store: Store) -> Iterator[Entry]:
        """Yield each entry of a release, from `store` or else the remote.

        Raise DamagedError if the remote lacks a file, or has other bytes in its place. Downloads
        run ahead into temporary files.
        """

        def sources(address: Address, wanted: str) -> Iterator[Blob]:
            for build in store.builds(address):
                with suppress(OSError, DamagedError):
                    if store.checksum(build) == wanted and (file := store.open(build)):
                        yield file
            has_other_bytes = False
            for path in _paths(address, wanted):
                if (chunks := self._storage.stream(path, MAX_BYTES)) is not None:
                    start = next(chunks, b"")
                    if wanted.startswith(checksum_in(start)):
                        store.make_folder(folder := f"{store.shared}/tmp")
                        yield blobs.spooled(chain([start], chunks), folder)
                    has_other_bytes = True
            if has_other_bytes:
                raise _unusable(address, "damaged or altered")

        def fetch(listed: tuple[Address, str]) -> tuple[Address, Iterator[Blob]]:
            rest = sources(*listed)
            return listed[0], chain(list(islice(rest, 1)), rest)

        def checked(address: Address, found: Iterator[Blob]) -> Entry:
            for file in found:
                with suppress(DamagedError):
                    if release.lists(entry := decode_foreign(file, address.key)):
                        return entry
            raise _unusable(address, "missing")

        return starmap(checked, _in_parallel(fetch, list(release.checksums().items())))


def _unusable(address: Address, problem: str) -> DamagedError:
    return DamagedError(f"its entry {address.key[:12]} is {problem}; push it again")


def _paths(file: Entry | Address, its_checksum: str) -> tuple[str, str]:
    """Return a file's usual path in a remote, and its path if another build has taken that."""
    return releases.path(file), f"{releases.path(file)}.{its_checksum}"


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
