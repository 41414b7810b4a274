"""Queries over the store and its layers, for `list` and others. They change no entry."""

import heapq
from collections.abc import Iterator, Sequence
from operator import attrgetter

from kcache.cache.lookup import Stores
from kcache.inputs.sources import resolved
from kcache.model import targets
from kcache.settings import Settings
from kcache.store.files import Store
from kcache.store.index import ORDERS, Filter, Index, Row, matching
from kcache.util import driver

LIST_HINT = "`kcache list` shows what there is"


def rows(
    stores: Stores,
    pattern: str | None,
    arch: Sequence[str],
    order: str,
    limit: int | None = None,
    pin: str | None = None,
) -> Iterator[Row]:
    """Return the index rows of the entries that match `pattern` and are for a target in `arch`.

    `pattern` is a glob, a part of a name or the start of a key. An empty `pattern` or `arch`
    matches all. `pin` names a pin that must hold them. `order` is as in `select`. `limit` is only a
    hint that the caller needs no more rows than that.
    """
    wanted = resolved(targets.parse(arch))
    if pin is None:
        return select(stores, matching(pattern, wanted), order, limit)
    keys = stores.pin(pin).keys
    return (
        row for row in select(stores, matching(pattern, wanted), order, None) if row.key in keys
    )


def select(stores: Stores, where: Filter, order: str, limit: int | None) -> Iterator[Row]:
    """Return the matching index rows of the store and its layers, at most `limit` from each.

    `order` is "name" (ascending), or "used", "built" or "size" (the latest or largest first).
    """
    descending = order != "name"

    def rows_of(store: Store) -> Iterator[Row]:
        with Index(store) as index:
            yield from index.rows(where, order, descending, limit)

    return heapq.merge(*map(rows_of, stores), key=attrgetter(ORDERS[order]), reverse=descending)


def totals(stores: Stores) -> tuple[int, int]:
    """Return the number of entries in the store and its layers, and their size in bytes."""
    sums = [both for _, both in _totals_by_target(stores)]
    return sum(entries for entries, _ in sums), sum(size for _, size in sums)


def targets_in(stores: Stores) -> set[str]:
    """Return the GPU targets that the stores have entries for."""
    return {x for x, _ in _totals_by_target(stores) if x.startswith(("sm_", "compute_"))}


def with_a_target(settings: Settings, stores: Stores) -> Settings:
    """Return the settings, with the stores' targets as `arch` if there is none and no GPU."""
    if settings.arch or driver.gpus():
        return settings
    numbers = {targets.number(target) for target in targets_in(stores)} - {0}
    return settings._replace(arch=tuple(f"sm_{number}" for number in sorted(numbers)))


def _totals_by_target(stores: Stores) -> Iterator[tuple[str, tuple[int, int]]]:
    for store in stores:
        with Index(store) as index:
            yield from index.totals().items()
