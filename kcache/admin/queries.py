"""Queries over the store and its layers, for `list`, `stats` and others. They change no entry."""

import heapq
from collections.abc import Iterator, Sequence
from contextlib import suppress
from operator import attrgetter
from typing import NamedTuple

from kcache.cache.lookup import Stores
from kcache.inputs.sources import resolved
from kcache.model import entryfile, targets
from kcache.store import pins, usage
from kcache.store.files import Store
from kcache.store.index import ORDERS, Filter, Index, Row, matching
from kcache.util import text, units
from kcache.util.errors import DamagedError, KcacheError

LIST_HINT = "`kcache list` shows what there is"


def rows(
    stores: Stores, pattern: str | None, arch: Sequence[str], order: str, limit: int | None = None
) -> Iterator[Row]:
    """Return the index rows of the entries that match `pattern` and are for a target in `arch`.

    `pattern` is a glob, a part of a name or the start of a key. An empty `pattern` or `arch`
    matches all. `limit` applies to each store. `order` is as in `select`.
    """
    wanted = [target for word in targets.parse(arch) for target in resolved(word)]
    return select(stores, matching(pattern, wanted), order, limit)


def select(stores: Stores, where: Filter, order: str, limit: int | None) -> Iterator[Row]:
    """Return the matching index rows of the store and its layers, at most `limit` from each.

    `order` is "name" (ascending), or "used", "built" or "size" (the latest or largest first).
    """
    descending = order != "name"

    def rows_of(store: Store) -> Iterator[Row]:
        with Index(store) as index:
            yield from index.rows(where, order, descending, limit)

    each = map(rows_of, stores)
    return heapq.merge(*each, key=attrgetter(ORDERS[order]), reverse=descending)


def is_compile_error(row: Row) -> bool:
    """Return whether the entry is a cached compile error. False if its file can't be read.

    This reads the start of the file. The index has no column for it, since earlier releases write
    to the index too.
    """
    with suppress(OSError):
        path = Store(row.store).path(row.address)
        return entryfile.is_compile_error(text.read_regular(path, 1024, start_only=True)[0])
    return False


def totals(stores: Stores) -> tuple[int, int]:
    """Return the number of entries in the store and its layers, and their size in bytes."""
    sums = [both for _, both in _totals_by_target(stores)]
    return sum(entries for entries, _ in sums), sum(size for _, size in sums)


def targets_in(stores: Stores) -> set[str]:
    return {target for target, _ in _totals_by_target(stores)}


def _totals_by_target(stores: Stores) -> Iterator[tuple[str, tuple[int, int]]]:
    for store in stores:
        with Index(store) as index:
            yield from index.totals().items()


class Statistics(NamedTuple):
    """One store's totals, and its counts since the index was created. The names appear in JSON."""

    size: int
    entries_by_target: dict[str, int]
    pins: dict[str, int]  # the number of entries in each pin
    hits: int
    misses_by_reason: dict[str, int]
    bypassed: dict[str, int]  # by reason
    uncacheable: dict[str, int]  # calls bypassed for an unsupported option or input, by cause
    seconds_saved: float
    guesses_built: int  # speculative compiles
    guesses_used: int  # speculative compiles that a program then asked for
    clients: dict[str, dict[str, int]]  # each client's hits, misses and bypasses


def statistics(store: Store) -> Statistics:
    with Index(store) as index:
        totals, counters = index.totals(), index.counters()

    saved = counters.get(usage.SECONDS_SAVED, 0) - counters.get(usage.SECONDS_LOST, 0)
    return Statistics(
        sum(size for _, size in totals.values()),
        {target: entries for target, (entries, _) in totals.items()},
        {name: len(pin.keys) for name, pin in pins.read_all(store).items()},
        int(counters.get(usage.HITS, 0)),
        usage.counts_starting(counters, usage.MISS),
        usage.counts_starting(counters, usage.BYPASS),
        usage.counts_starting(counters, usage.CAUSE),
        max(0, round(saved, 3)),
        int(counters.get(usage.SPECULATIVE_BUILT, 0)),
        int(counters.get(usage.SPECULATIVE_USED, 0)),
        usage.counts_by_client(counters),
    )


def rows_to_export(
    stores: Stores, pattern: str | None, arch: Sequence[str], pin: str | None
) -> list[Row]:
    """Return one row for each entry that matches `pattern`, `arch` and `pin`, sorted by key.

    Raise if nothing matches, or if `pin` is the only filter and some of its entries are gone.
    """
    pinned = None if pin is None else pins.read(stores.own, pin).keys
    matches = rows(stores, pattern, arch, "name")
    chosen = {row.key: row for row in matches if pinned is None or row.key in pinned}
    if not chosen:
        raise KcacheError(f"no entry matches, so no bundle was written; {LIST_HINT}")
    if pinned and not pattern and not arch and (lost := len(pinned - chosen.keys())):
        raise KcacheError(f"the store lacks {units.count(lost, 'entry')} of the pin; warm it again")
    return [chosen[key] for key in sorted(chosen)]


def entry_files(stores: Stores, rows: list[Row]) -> Iterator[tuple[str, bytes]]:
    """Yield each entry's key and the bytes of its file. Raise if an entry is damaged or gone."""
    for row in rows:
        with suppress(DamagedError):
            if entry := stores.by_root[row.store].read(row.address):
                yield row.key, entry.file
                continue
        raise KcacheError(f"entry {row.key[:12]} is damaged or gone; run `kcache verify --repair`")
