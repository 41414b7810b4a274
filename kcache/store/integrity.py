"""Check every entry file, and the index against the files."""

import os
from collections.abc import Callable, Iterator
from enum import Enum, auto
from typing import NamedTuple

from kcache.model.stored import Stored
from kcache.store import database, pins, releases
from kcache.store.files import SHARDS, Address, Store
from kcache.store.index import Index, Row, equal, indexes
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


def check(store: Store, repair: bool, visit: Callable[[Stored], None]) -> Iterator[Problem]:
    """Yield the problems in a store's files, indexes, pins and releases. `visit` gets intact files.

    With `repair`, delete damaged entries and correct wrong rows. A corrupt index is rebuilt even
    without it.
    """
    with indexes(store) as opened:
        for index in opened:
            yield from _check_bucket(index, repair, visit)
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
                os.unlink(file)
            problem = f"{error}; pull or import the release again"
            yield Problem(Fault.PIN, None, os.path.basename(file), problem, repair)


def _check_bucket(index: Index, repair: bool, visit: Callable[[Stored], None]) -> Iterator[Problem]:
    index.check()
    for shard in SHARDS:
        rows = index.in_shard(shard)
        for address in sorted({*index.store.scan(shard), *rows}):
            if problem := _check_entry(index, address, rows.get(address), repair, visit):
                yield problem
    if index.was_corrupt:
        message = "the index was corrupt, and was rebuilt from the files"
        yield Problem(Fault.INDEX, None, None, message, repair)


def _check_entry(
    index: Index, address: Address, row: Row | None, repair: bool, visit: Callable[[Stored], None]
) -> Problem | None:
    store, name = index.store, row.name if row else None
    try:
        data = store.read_bytes(address)
        entry = None if data is None else store.decode_foreign_at(data, address)
    except OSError as error:
        return Problem(Fault.UNREADABLE_ENTRY, address.key, name, f"unreadable: {error.strerror}")
    except DamagedError as error:
        if repair:
            store.remove(address)
            index.refresh([address])
        return Problem(Fault.DAMAGED_ENTRY, address.key, name, f"damaged: {error}", repair)
    size = len(data or b"")
    if entry:
        visit(entry)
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


def _disagreement(entry: Stored | None, size: int, row: Row | None) -> str:
    """Return how an entry's file and its row in the index differ, or "" if they agree."""
    if not entry:
        return "missing: indexed, but its file is gone" if row else ""
    if not row:
        return "not indexed"
    filed = (database.storable(entry.name), entry.arch, entry.emit, entry.source_digest, size)
    indexed = (row.name, row.arch, row.emit, row.source, row.size)
    return "" if filed == indexed else "its row in the index is wrong"
