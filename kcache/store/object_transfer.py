"""`push` and `pull` for an object store or a folder. remote.py has the layout."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache, partial
from itertools import chain, islice, starmap
from typing import TypeVar

from kcache.model.entry import Entry
from kcache.model.entryfile import MAX_BYTES, checksum, checksum_in
from kcache.store import pins, releases
from kcache.store.files import SHARDS, Address, Store, decode_foreign
from kcache.store.folder import BUCKETS
from kcache.store.releases import Release
from kcache.store.storage import Storage
from kcache.store.transfer import (
    AT_ONCE,
    TIMEOUT_FACTOR,
    Pushed,
    Transfer,
    first_listed,
    scratch_folder,
    stored_builds,
    unusable,
)
from kcache.util import blobs
from kcache.util.blobs import Blob
from kcache.util.cached import cached
from kcache.util.errors import DamagedError

T = TypeVar("T")
R = TypeVar("R")


class ObjectTransfer(Transfer):
    """A transfer to or from s3://, gs://, az:// or file://."""

    def __init__(self, url: str, timeout: float, may_create: bool = False) -> None:
        """With `may_create`, make the folder of a file:// remote if it is missing."""
        if may_create and url.startswith("file://"):
            os.makedirs(url.removeprefix("file://"), exist_ok=True)
        super().__init__(url)
        self._prompt = Storage(url, timeout, retries=2)  # for the first request, to fail soon
        self._storage = Storage(url, TIMEOUT_FACTOR * timeout, retries=5)

    @cached
    def _there(self) -> dict[str, int]:
        """The size of each entry in the remote, by its path."""
        return {item.path: item.size for bucket in BUCKETS for item in self._prompt.list(bucket)}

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
        self._there.update(zip(map(releases.path, missing), sent, strict=True))
        sizes = [size for size in sent if size > 0]
        return Pushed(len(sizes), present, sum(sizes), sent.count(-1))

    def push(self, release: Release, read: Callable[[Address], Entry], force: bool) -> Pushed:
        self._check_name_is_free(release, force)
        files, path = list(release.checksums()), _path_of(release.name)
        sizes = list(filter(None, _in_parallel(lambda x: self._upload(read(x)), files)))
        if not self._storage.create(path, document := blobs.of(release.encode())):
            self._check_name_is_free(release, force)  # again, since another push may have ended
            self._storage.put(path, document)
        return Pushed(len(sizes), len(release.files) - len(sizes), sum(sizes), 0)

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

    def names(self) -> list[str]:
        paths = (item.path for item in self._prompt.list(releases.FOLDER))
        return sorted(_name_of(x.rpartition("/")[2]) for x in paths if x.endswith(".release"))

    def _document(self, name: str) -> bytes | None:
        return self._prompt.get(_path_of(name), releases.MAX_BYTES)

    def size(self, release: Release) -> int:
        paths = starmap(_paths, release.checksums().items())
        return sum(self._there.get(beside, self._there.get(usual, 0)) for usual, beside in paths)

    def files(self, release: Release, store: Store) -> Iterator[Entry]:
        """Downloads run ahead into temporary files, and only one entry at a time is unpacked."""
        scratch = cache(partial(scratch_folder, store))

        def sources(address: Address, wanted: str) -> Iterator[Blob]:
            yield from stored_builds(store, address, wanted)
            has_other_bytes = False
            for path in _paths(address, wanted):
                if (chunks := self._storage.stream(path, MAX_BYTES)) is not None:
                    start = next(chunks, b"")
                    if wanted.startswith(checksum_in(start)):
                        yield blobs.spooled(chain([start], chunks), scratch())
                    has_other_bytes = True
            if has_other_bytes:
                raise unusable(address, "damaged or altered")

        def fetch(listed: tuple[Address, str]) -> tuple[Address, Iterator[Blob]]:
            rest = sources(*listed)
            return listed[0], chain(list(islice(rest, 1)), rest)

        for address, found in _in_parallel(fetch, list(release.checksums().items())):
            if not (entry := first_listed(release, address, found)):
                raise unusable(address, "missing")
            yield entry


def _paths(file: Entry | Address, its_checksum: str) -> tuple[str, str]:
    """Return a file's usual path in a remote, and its path if another build has taken that."""
    return releases.path(file), f"{releases.path(file)}.{its_checksum}"


def _path_of(name: str) -> str:
    """Return the path of a release's document. Object stores disagree on what % means in one."""
    return f"{releases.FOLDER}/{pins.quoted(name).replace('%', '+').replace('~', '+7E')}.release"


def _name_of(document: str) -> str:
    return pins.unquoted(document.removesuffix(".release").replace("+", "%"))


def _in_parallel(work: Callable[[T], R], items: Sequence[T]) -> Iterator[R]:
    """Yield `work(item)` for each item, in order, with a bounded number of results in memory."""
    yield from map(work, items[:1])  # alone, because a new bucket may stall on many uploads at once
    with ThreadPoolExecutor(AT_ONCE) as threads:
        for start in range(1, len(items), 8 * AT_ONCE):
            yield from threads.map(work, items[start : start + 8 * AT_ONCE])
