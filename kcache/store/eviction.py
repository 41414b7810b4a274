"""Remove entries and leftover files from a store, safely beside running jobs and other prunes."""

import os
import re
from collections.abc import Callable, Iterable
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field

from kcache.store import pins, speculative
from kcache.store.files import DIGEST, SHARDS, Address, Store
from kcache.store.index import Filter, Index, Row
from kcache.util import locks
from kcache.util.logs import log

_LOCK = re.compile(r"[0-9a-f]{64}|pins")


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


class Pruner:
    """One prune: call `begin`, then `remove` for each criterion, then `finish`."""

    def __init__(
        self, index: Index, unpin: Iterable[str], dry_run: bool, report: Callable[[Row], None]
    ) -> None:
        self._index = index
        self._store = index.store
        self._dry_run = dry_run
        self._report = report
        self._gone: set[str] = set()  # the keys that a dry run has pretended to remove
        self._spared: set[str] = set()
        self._result = Pruned(unpinned=tuple(unpin))

    def begin(self) -> None:
        for name in self._result.unpinned:
            pins.read(self._store, name)
        for name, pin in pins.read_all(self._store).items():
            if name in self._result.unpinned and not self._dry_run:
                pins.remove(self._store, name)
            elif not pin.intact:
                log.warning("the pin %r is damaged; make it again with `warm --pin`", name)
        self._clear_debris(self._index.synchronise())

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
        after = None
        while self._remaining_bytes() > down_to:
            if not (page := self._index.page(where or Filter(), "used", False, after)):
                return
            after = page[-1]
            chosen = [row for row in page if row.key not in self._gone and (not test or test(row))]
            with nullcontext() if self._dry_run else pins.lock(self._store):
                self._remove_rows(chosen, down_to)

    def _remove_rows(self, rows: list[Row], down_to: int) -> None:
        result = self._result
        all_pins = pins.read_all(self._store)
        kept = [pin for name, pin in all_pins.items() if name not in result.unpinned]
        # Another prune may have removed entries since the page was read.
        absent = {row.address for row in rows if self._store.size(row.address) is None}
        self._index.refresh(list(absent))
        remaining, removed = self._remaining_bytes(), []
        for row in rows:
            if remaining <= down_to:
                break
            if any(row.key in pin.keys for pin in kept):
                self._spared.add(row.key)
            elif row.address not in absent and self._delete(row.address):
                remaining -= row.size
                removed.append(row.address)
                result.removed += 1
                result.freed_bytes += row.size
                self._report(row)
        if self._dry_run:
            self._gone.update(address.key for address in removed)
        else:
            self._index.refresh(removed)

    def _delete(self, address: Address) -> bool:
        try:
            return self._dry_run or self._store.remove(address)
        except OSError as error:  # one entry of another user's must not stop the rest
            self._result.undeletable[self._store.path(address)] = error.strerror or str(error)
            return False

    def _remaining_bytes(self) -> int:
        indexed = sum(size for _, size in self._index.totals().values())
        return indexed - (self._result.freed_bytes if self._dry_run else 0)

    def finish(self) -> Pruned:
        result = self._result
        if not self._dry_run:
            self._index.drop_removed()
            speculative.drop_removed(self._store)
        indexed = sum(entries for entries, _ in self._index.totals().values())
        result.remaining = indexed - len(self._gone)
        result.remaining_bytes = self._remaining_bytes()
        result.pinned = len(self._spared)
        return result

    def _clear_debris(self, damaged: list[Address]) -> None:
        store = self._store
        for address in damaged:
            self._result.debris += self._delete(address)
        self._index.refresh(damaged)
        for file in [*store.children("tmp", DIGEST), *store.children("locks", _LOCK)]:
            with suppress(OSError):
                self._result.debris += _remove_if_unused(file.path, self._dry_run)
        if not self._dry_run:
            _remove_empty_folders(store)


def _remove_if_unused(path: str, dry_run: bool) -> bool:
    with open(os.open(path, os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK), "wb") as file:
        if locks.is_in_use(file.fileno()):
            return False
        if not dry_run and os.path.samestat(os.fstat(file.fileno()), os.stat(path)):
            os.unlink(path)
    return True


def _remove_empty_folders(store: Store) -> None:
    for shard in SHARDS:
        for folder in store.children(f"entries/{shard}", DIGEST):
            with suppress(OSError):
                os.rmdir(folder)
