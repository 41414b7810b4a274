"""Take over the times of use, the counts and the history that releases up to 0.3.0 have kept."""

import json
import os
import sqlite3
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import closing, suppress
from urllib.parse import quote

from kcache.model.request import DEFAULT_CLIENT, IncludeContext
from kcache.store import database, usage_reader
from kcache.store.counters import BYPASS, DETAIL, HITS, MISS, counts_starting
from kcache.store.files import Address, Store
from kcache.store.old_formats import ARTIFACTS, BUCKETS
from kcache.store.old_formats.entries import with_defaults
from kcache.store.usage_reader import Line

_CLIENT = "client: "  # starts the name of a client's total; CuPy had none
_TOTALS = {"hits": HITS, "misses": MISS, "bypassed": BYPASS}


def as_views(store: Store, buckets: tuple[str, ...] = BUCKETS) -> sqlite3.Connection:
    """Open the old indexes read-only, as today's tables. Their rows don't know compile errors."""
    db = sqlite3.connect("file::memory:", timeout=0.02, uri=True)
    db.create_function("upgraded", 1, _upgraded)
    known = "key, request, name, defines, arch, emit, source, size, built, last_used, hits, file"
    views = {"entries": [], "counters": [], "asked": ["SELECT 0 program, 0 key, 0 time WHERE 0"]}
    for number, bucket in enumerate(x for x in buckets if os.path.exists(_index_in(store, x))):
        path, old = quote(os.fsencode(_index_in(store, bucket))), f"old{number}"
        db.execute(f"ATTACH ? AS {old}", [f"file:{path}?mode=ro"])
        added = f"upgraded(site) site, {bucket != ARTIFACTS} rebuildable, 0 failed, hits > 0 used"
        for (table,) in db.execute(f"SELECT name FROM {old}.sqlite_master").fetchall():
            columns = f"{known}, {added}" if table == "entries" else "*"
            views.get(table, []).append(f"SELECT {columns} FROM {old}.{table}")
    for table, parts in views.items():
        db.execute(f"CREATE TEMP VIEW {table} AS {' UNION ALL '.join(parts)}")
    return db


def is_waiting(store: Store) -> bool:
    """Return whether `take_over` has work."""
    logs = (store.children(f"{x}/uses", usage_reader.LOG_NAME) for x in BUCKETS)
    indexes = (os.path.exists(_index_in(store, x)) for x in BUCKETS)
    return any(indexes) or any(logs) or any(map(store.pending, BUCKETS))


def take_over(db: sqlite3.Connection, store: Store, remove: bool) -> None:
    """Add the old indexes and usage logs to `db`. With `remove`, delete them, so they count once.

    Call this inside a transaction.
    """
    for bucket in BUCKETS:
        for address in store.pending(bucket):
            database.refresh(db, store, address)
            if remove:
                store.clear_pending(address, bucket)
        rows, counters, asked = _read(store, bucket, remove)
        for request, key, *use in rows:
            for head in store.heads([address := Address(request, key)]):
                database.put(db, head, store.size(address) or 0, last_used=0)
            db.execute(
                "UPDATE entries SET last_used = max(last_used, ?), hits = hits + ?, file = ?,"
                " site = ?, used = used OR ? WHERE key = ?",
                (*use, key),
            )
        db.executemany("INSERT OR IGNORE INTO asked VALUES (?, ?, ?)", asked)
        for name, amount in _by_client(counters).items():
            database.add_to_counter(db, name, amount)
        usage_reader.absorb(db, store, _logs(store, bucket, remove))


def _read(store: Store, bucket: str, remove: bool) -> tuple[list[database.Values], ...]:
    """Return the rows, counters and history of an old index. They are empty if it is unusable."""
    queries = (
        "SELECT request, key, last_used, hits, file, site, used FROM entries",
        "SELECT * FROM counters WHERE name != 'index complete'",
        "SELECT * FROM asked",
    )
    found: tuple[list[database.Values], ...] = ([], [], [])
    with suppress(OSError):
        try:
            with closing(as_views(store, (bucket,))) as old:
                found = tuple(old.execute(query).fetchall() for query in queries)
        except database.FAILURES as error:
            remove &= database.is_corrupt(error)
        if remove:
            os.unlink(_index_in(store, bucket))
        return found
    return [], [], []


def _logs(store: Store, bucket: str, remove: bool) -> Iterator[tuple[str, list[Line]]]:
    for program, lines in usage_reader.read_logs(store, remove, bucket):
        counted = (x._replace(counts=_by_client(x.counts)) for x in lines)
        yield program, [x._replace(context=x.context and with_defaults(x.context)) for x in counted]


def _by_client(old: Mapping[str, float] | list[database.Values]) -> dict[str, float]:
    """Return counters in which each hit, miss and bypass is also counted for its client.

    CuPy's are what the other clients leave of the totals. Releases up to 0.2.0 noted no details.
    """
    counters = {str(k): v for k, v in dict(old).items() if isinstance(v, int | float)}
    totals = Counter[tuple[str, str]]()
    for counted, prefix in _TOTALS.items():
        totals[DEFAULT_CLIENT, counted] = sum(counts_starting(counters, prefix).values())
    for name, number in counts_starting(counters, _CLIENT).items():
        client, _, counted = name.rpartition(" ")
        totals.update({(client, counted): number, (DEFAULT_CLIENT, counted): -number})
    for (client, counted), total in totals.items():
        start = f"{DETAIL}{client}/{counted}/"
        if (rest := total - sum(counts_starting(counters, start).values())) > 0:
            counters[f"{start}unknown"] = rest
    return {name: n for name, n in counters.items() if not name.startswith(_CLIENT)}


def _upgraded(site: str) -> str:
    with suppress(ValueError, TypeError):
        return json.dumps(with_defaults(IncludeContext.from_json(json.loads(site))))
    return ""


def _index_in(store: Store, bucket: str) -> str:
    return f"{store.root}/{bucket}/index.sqlite"
