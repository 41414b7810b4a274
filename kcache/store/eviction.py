"""Remove entries and leftover files from a store, safely beside running jobs and other prunes."""

import os
import re
import time
from collections.abc import Callable, Container, Iterable
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, field
from itertools import islice, product

from kcache.model.entry import BUCKET
from kcache.store import builds, pins, releases, speculative
from kcache.store.files import DIGEST, SHARDS, Address, Store
from kcache.store.folder import BUCKETS
from kcache.store.index import Filter, Index, Row
from kcache.util import filesystem, locks, stat_cache
from kcache.util.logs import log

_TEMPORARY = re.compile(r"[0-9a-f]{64}(\.[0-9]+)?")
_EVICTION_LOCK_SECONDS = 2
_FIRST_BATCH, _LARGEST_BATCH = 16, 512  # how many entries go while the pins are locked


@dataclass
class Pruned:
    """What a prune did, or would do."""

    removed: int = 0
    freed_bytes: int = 0
    remaining: int = 0
    remaining_bytes: int = 0
    debris: int = 0  # damaged entries, and abandoned temporary and lock files
    pinned: int = 0  # entries that only a pin saved from removal
    undeletable: dict[str, str] = field(default_factory=dict)  # the error, by path
    unpinned: tuple[str, ...] = ()  # the names of the pins that were removed
    misses: int = 0  # records dropped from the journal
    headers: int = 0  # precompiled headers, which belong to the user and not to the store
    header_bytes: int = 0
    disk_bytes: int = 0  # what the file system charges for the store afterwards


def keep_size(store: Store, max_size: int, since: float, spared: Container[str] = ()) -> None:
    """Evict the least recently used down to `max_size`, going by the index alone.

    Pinned entries stay. So do the keys in `spared`, and what was built or used after the time
    `since`. Raise KcacheError soon if the pins are locked, since a program may be waiting to end.
    """
    with Index(store) as index:
        pruner = Pruner(index, lock_seconds=_EVICTION_LOCK_SECONDS)
        old = Filter("last_used < ?", (since,))
        pruner.remove(old, lambda row: row.key not in spared, down_to=max_size)


class Pruner:
    """One prune: call `begin`, then `remove` for each criterion, then `finish`."""

    def __init__(
        self,
        index: Index,
        dry_run: bool = False,
        report: Callable[[Row], None] = lambda _: None,
        lock_seconds: float = pins.LOCK_SECONDS,
    ) -> None:
        """`report` gets each row that goes."""
        self._store, self._index = index.store, index
        self._dry_run = dry_run
        self._report = report
        self._lock_seconds = lock_seconds
        self._gone: set[str] = set()  # the keys that a dry run has pretended to remove
        self._gone_from_disk = 0  # the bytes that they take there
        self._spared: set[str] = set()
        self._result = Pruned()

    def begin(self, unpin: Iterable[str], keep_pins: int | None) -> None:
        """Release the pins that `pins.to_release` chooses, and clear the debris."""
        with self._locked():
            self._result.unpinned = pins.to_release(self._store, unpin, keep_pins)
            for name, pin in pins.read_all(self._store).items():
                if name in self._result.unpinned and not self._dry_run:
                    pins.remove(self._store, name)
                elif not pin.intact:
                    log.warning("the pin %r is damaged; make it again with `warm --pin`", name)
        self._drop_unneeded()
        self._clear_debris()

    def _locked(self) -> AbstractContextManager[None]:
        """Return the pins' lock, unless this prune can't change anything."""
        if self._dry_run or not self._store.exists():
            return nullcontext()
        return pins.lock(self._store, self._lock_seconds)

    def _drop_unneeded(self) -> None:
        if not self._dry_run:
            with self._locked():
                releases.drop_damaged(self._store)
                builds.drop_unneeded(self._store)

    def remove(
        self,
        where: Filter | None = None,
        test: Callable[[Row], bool] | None = None,
        down_to: int = -1,
    ) -> None:
        """Remove unpinned entries that match `where` and pass `test`, least recently used first.

        Stop once all of the store's entries total at most `down_to` bytes. By default, remove them
        all.
        """
        rows, size = self._index.rows(where, "used"), _FIRST_BATCH
        while self._remaining_bytes() > down_to and (batch := list(islice(rows, size))):
            chosen = [row for row in batch if row.key not in self._gone and (not test or test(row))]
            with self._locked():
                self._remove_rows(chosen, down_to)
            size = min(2 * size, _LARGEST_BATCH)

    def _remove_rows(self, rows: list[Row], down_to: int) -> None:
        result = self._result
        # A pin that this prune has released may have been pulled again since.
        pretended = result.unpinned if self._dry_run else ()
        kept = [pin for name, pin in pins.read_all(self._store).items() if name not in pretended]
        # Another prune may have removed entries since the rows were read.
        absent = {row for row in rows if self._store.size(row.address) is None}
        self._index.refresh([row.address for row in absent])
        remaining, removed = self._remaining_bytes(), []
        for row in rows:
            if remaining <= down_to:
                break
            if any(row.key in pin.keys for pin in kept):
                self._spared.add(row.key)
            elif row not in absent and self._delete(row.address):
                remaining -= row.size
                removed.append(row)
                result.removed += 1
                result.freed_bytes += row.size
                self._report(row)
        if self._dry_run:
            self._gone.update(row.key for row in removed)
            for row in removed:
                self._gone_from_disk += self._disk_bytes_of(row.address)
        else:
            self._index.refresh([row.address for row in removed])
            speculative.drop_removed(self._store, [row.request for row in removed])

    def _disk_bytes_of(self, address: Address) -> int:
        """Return the disk space that an entry takes, with its folder if it is alone there."""
        store, found = self._store, self._store.builds(address)
        if all(
            x in found for x in store.candidates(address.request) if x.bucket == found[0].bucket
        ):
            return filesystem.disk_usage(store.folder(address.request, found[0].bucket))
        return sum(filesystem.disk_usage(store.path(build)) for build in found)

    def _delete(self, address: Address) -> bool:
        try:
            return self._dry_run or self._store.remove(address)
        except OSError as error:  # one entry of another user's must not stop the rest
            path = self._store.path(self._store.builds(address)[0])
            self._result.undeletable[path] = error.strerror or str(error)
            return False

    def _remaining_bytes(self) -> int:
        return self._index.total()[1] - (self._result.freed_bytes if self._dry_run else 0)

    def finish(self) -> Pruned:
        result = self._result
        if not self._dry_run:
            if result.removed:
                self._drop_unneeded()
            self._index.drop_removed()
            speculative.drop_removed(self._store)
        result.remaining = self._index.total()[0] - len(self._gone)
        result.remaining_bytes = self._remaining_bytes()
        result.pinned = len(self._spared)
        result.disk_bytes = self._store.disk_bytes() - self._gone_from_disk
        return result

    def _clear_debris(self) -> None:
        store, damaged = self._store, self._index.synchronise()
        for build in (build for address in damaged for build in store.builds(address)):
            with self._locked():  # or a pull could mend the file just before it goes
                self._result.debris += store.is_damaged(build) and self._delete(build)
        self._index.refresh(damaged)
        for bucket, (folder, names) in product(BUCKETS, [("tmp", _TEMPORARY), ("locks", DIGEST)]):
            for file in store.children(f"{bucket}/{folder}", names):
                with suppress(OSError):
                    self._result.debris += _remove_if_unused(file.path, self._dry_run)
        if not self._dry_run:
            _remove_empty_folders(store)

    def drop_stat_cache(self, seconds: float) -> None:
        """Remove the users' records of statuses that are at least this old, as far as allowed."""
        users = self._store.children(BUCKET, re.compile(rf"{stat_cache.FOLDER}-\d+"))
        for user in () if self._dry_run else users:
            with suppress(OSError):
                for file in self._store.children(f"{BUCKET}/{user.name}", re.compile(r"\d+")):
                    if abs(time.time() - file.stat().st_mtime) >= seconds:
                        os.unlink(file)
                os.rmdir(user)


def _remove_if_unused(path: str, dry_run: bool) -> bool:
    """Remove a file unless it is locked. A staged one, NAME.NUMBER, is locked through NAME."""
    lock = os.path.splitext(path)[0]
    lock = lock if os.path.lexists(lock) else path
    with open(os.open(lock, os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK), "wb") as file:
        if locks.is_in_use(file.fileno()):
            return False
        if not dry_run and os.path.samestat(os.fstat(file.fileno()), os.stat(lock)):
            os.unlink(path)
    return True


def _remove_empty_folders(store: Store) -> None:
    for bucket, shard in product(BUCKETS, SHARDS):
        for folder in store.children(f"{bucket}/entries/{shard}", DIGEST):
            with suppress(OSError):
                os.rmdir(folder)
