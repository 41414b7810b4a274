"""The indexes of the store and its layers, read as one."""

import heapq
from collections.abc import Iterator, Sequence
from contextlib import suppress
from operator import attrgetter

from kcache.cache.lookup import Stores
from kcache.inputs.sources import resolved
from kcache.model import entryfile, targets
from kcache.store.files import Store
from kcache.store.index import ORDERS, Filter, Index, Row, matching
from kcache.util import text


def rows(
    stores: Stores,
    pattern: str | None,
    arch: Sequence[str],
    order: str,
    limit: int | None = None,
) -> Iterator[Row]:
    """Names ascend; in the other orders the latest or largest comes first."""
    wanted = [target for word in targets.parse(arch) for target in resolved(word)]
    return select(stores, matching(pattern, wanted), order, limit)


def select(stores: Stores, where: Filter, order: str, limit: int | None) -> Iterator[Row]:
    descending = order != "name"

    def rows_of(store: Store) -> Iterator[Row]:
        with Index(store) as index:
            yield from index.rows(where, order, descending, limit)

    each = map(rows_of, stores)
    return heapq.merge(*each, key=attrgetter(ORDERS[order]), reverse=descending)


def is_refusal(row: Row) -> bool:
    """The index does not say, since earlier releases write to it too. So this asks the file."""
    with suppress(OSError):
        path = Store(row.store).path(row.address)
        return entryfile.is_refusal(text.read_regular(path, 1024, start_only=True)[0])
    return False


def totals(stores: Stores) -> tuple[int, int]:
    """Entries and bytes."""
    sums = [both for _, both in _totals_by_target(stores)]
    return sum(entries for entries, _ in sums), sum(size for _, size in sums)


def targets_in(stores: Stores) -> set[str]:
    return {target for target, _ in _totals_by_target(stores)}


def _totals_by_target(stores: Stores) -> Iterator[tuple[str, tuple[int, int]]]:
    for store in stores:
        with Index(store) as index:
            yield from index.totals().items()
