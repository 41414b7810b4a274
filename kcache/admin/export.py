"""Which entries go into a bundle."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

from kcache.admin import queries
from kcache.cache.lookup import Stores
from kcache.store import pins
from kcache.store.index import Row
from kcache.util import units
from kcache.util.errors import DamagedError, KcacheError


def choose(stores: Stores, pattern: str | None, arch: Sequence[str], pin: str | None) -> list[Row]:
    """In order of key. An empty bundle, or one short of its pin, is an error."""
    pinned = None if pin is None else pins.read(stores.own, pin).keys
    rows = queries.rows(stores, pattern, arch, "name")
    chosen = {row.key: row for row in rows if pinned is None or row.key in pinned}
    if not chosen:
        raise KcacheError(
            "no entry matches, so no bundle was written; `kcache list` shows what there is"
        )
    if pinned and not pattern and not arch and (lost := len(pinned - chosen.keys())):
        raise KcacheError(f"the store lacks {units.count(lost, 'entry')} of the pin; warm it again")
    return [chosen[key] for key in sorted(chosen)]


def files(stores: Stores, rows: list[Row]) -> Iterator[tuple[str, bytes]]:
    for row in rows:
        with suppress(DamagedError):
            if entry := stores.by_root[row.store].read(row.address):
                yield row.key, entry.file
                continue
        raise KcacheError(f"entry {row.key[:12]} is damaged or gone; run `kcache verify --repair`")
