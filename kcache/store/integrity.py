"""Check every entry file, and the index against the files."""

import os
from collections.abc import Callable, Iterator
from enum import Enum, auto
from typing import NamedTuple

from kcache.model.entry import Entry
from kcache.store import database, pins, releases
from kcache.store.files import SHARDS, Address, Store, decode_foreign
from kcache.store.index import Index, Row, equal
from kcache.util.errors import DamagedError, NewerFormatError


class Fault(Enum):
    """The kind of a problem."""

    DAMAGED_ENTRY = auto()
    UNREADABLE_ENTRY = auto()
    WRONG_ENTRY = auto()  # intact, but it does not recompile or load as it should
    INDEX = auto()
    PIN = auto()


class Problem(NamedTuple):
    """One thing that `verify` found."""

    fault: Fault
    key: str | None  # None if it is not about one entry
    name: str | None
    problem: str
    repaired: bool = False


def check(store: Store, repair: bool, visit: Callable[[Entry], None]) -> Iterator[Problem]:
    """Yield the problems in a store's files, index, pins and releases. `visit` gets intact files.

    With `repair`, delete damaged entries and correct wrong rows. A corrupt index is rebuilt even
    without it.
    """
    with Index(store) as index:
        yield from _check_entries(index, repair, visit)
    for name, pin in pins.read_all(store).items():
        if not pin.intact:
            # No repair can restore the keys that a damaged pin has lost.
            yield Problem(Fault.PIN, None, name, "damaged pin; make it again with `warm --pin`")
    for file in releases.paths_in(store):
        try:
            releases.read(file)
        except NewerFormatError:
            pass
        except DamagedError as error:
            if repair:
                with pins.lock(store):
                    releases.drop_damaged(store)
            problem = f"{error}; pull or import the release again"
            yield Problem(
                Fault.PIN, None, os.path.basename(file), problem, not os.path.exists(file)
            )


def _check_entries(index: Index, repair: bool, visit: Callable[[Entry], None]) -> Iterator[Problem]:
    index.check()
    for shard in SHARDS:
        rows = index.in_shard(shard)
        builds: dict[Address, list[Address]] = {address: [] for address in rows}
        for build in index.store.scan(shard):
            builds.setdefault(build.entry, []).append(build)
        for address, found in sorted(builds.items()):
            yield from _check_entry(index, address, found, rows.get(address), repair, visit)
    if index.was_corrupt:
        message = "the index was corrupt, and was rebuilt from the files"
        yield Problem(Fault.INDEX, None, None, message, repair)


def _check_entry(
    index: Index,
    address: Address,
    builds: list[Address],
    row: Row | None,
    repair: bool,
    visit: Callable[[Entry], None],
) -> list[Problem]:
    """Check each of an entry's builds. If they are all intact, check its row in the index."""
    store, name = index.store, row.name if row else None
    entry, size, problems = None, 0, []
    for build in builds:
        try:
            if file := store.open(build):
                entry, size = decode_foreign(file, build.key, build.request), size + file.size
                visit(entry)
        except OSError as error:
            problem = f"unreadable: {error.strerror}"
            problems.append(Problem(Fault.UNREADABLE_ENTRY, build.key, name, problem))
        except DamagedError as error:
            if repair:
                _remove_if_damaged(store, build)
                index.refresh([address])
            problem = f"damaged: {error}"
            problems.append(Problem(Fault.DAMAGED_ENTRY, build.key, name, problem, repair))
    return problems or list(filter(None, [_check_row(index, address, entry, size, row, repair)]))


def _remove_if_damaged(store: Store, build: Address) -> None:
    """Check a build again under the pins' lock, since a pull may have mended it, and remove it."""
    with pins.lock(store):
        try:
            if file := store.open(build):
                decode_foreign(file, build.key, build.request)
        except DamagedError:
            store.remove(build)


def _check_row(
    index: Index, address: Address, entry: Entry | None, size: int, row: Row | None, repair: bool
) -> Problem | None:
    store, name = index.store, row.name if row else None
    if not _disagreement(entry, size, row):
        return None
    # A writer marks the entry, changes the file, updates the index and unmarks it. Checking
    # again in that order distinguishes a write in progress from a fault.
    if store.is_pending(address):
        return None
    row = next(index.rows(equal("key", address.key)), None)
    problem = _disagreement(entry, size, row)
    if not problem or (store.size(address) or 0) != size or store.is_pending(address):
        return None
    if repair:
        index.refresh([address])
    return Problem(Fault.INDEX, address.key, entry.name if entry else name, problem, repair)


def _disagreement(entry: Entry | None, size: int, row: Row | None) -> str:
    """Return how an entry's file and its row in the index differ, or "" if they agree."""
    if not entry:
        return "missing: indexed, but its file is gone" if row else ""
    if not row:
        return "not indexed"
    filed = (database.storable(entry.name), entry.arch, entry.emit, entry.source_digest, size)
    indexed = (row.name, row.arch, row.emit, row.source, row.size)
    return "" if filed == indexed else "its row in the index is wrong"
