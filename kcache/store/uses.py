"""Move what ledgers have written into the index, whatever their clocks said."""

import json
import os
import re
import sqlite3
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from kcache.model.request import Site
from kcache.store import database, history
from kcache.store.files import Store
from kcache.store.usage import HITS

_FILE = re.compile(r"[0-9a-f]{32}-[0-9]+")
_MAX_BYTES = 1 << 30
_CLOCK_SLACK_SECONDS = 60


class _Line(NamedTuple):
    """One line of a ledger: counts to add, and the entry that was used, if any."""

    time: float
    counts: dict[str, float]
    key: str
    site: Site | None


def are_waiting(db: sqlite3.Connection, store: Store) -> bool:
    """Whether `absorb` has anything to do."""
    now = time.time()
    has_ahead = db.execute("SELECT 1 FROM sqlite_master WHERE name = 'ahead'").fetchone()
    return bool(
        store.children("uses", _FILE)
        or db.execute("SELECT 1 FROM entries WHERE last_used > ?", [_beyond(now)]).fetchone()
        or (has_ahead and db.execute("SELECT 1 FROM ahead WHERE time <= ?", [now]).fetchone())
    )


def absorb(db: sqlite3.Connection, store: Store, remove: bool) -> None:
    """Call inside a transaction, which keeps two processes from counting one file."""
    counters: dict[str, float] = defaultdict(int)
    unindexed = {address.key: address for address in store.pending()}
    for file in store.children("uses", _FILE):
        first_asked: dict[str, float] = {}
        for when, counts, key, site in _lines(file.path, remove):
            if key in unindexed:
                database.refresh(db, store, unindexed.pop(key))
            if site:
                database.note_use(db, key, int(counts.get(HITS, 0)), when, site)
                first_asked.setdefault(key, min(when, time.time()))
            for name, amount in counts.items():
                counters[name] += amount
        if first_asked:
            history.note(db, file.name[:16], first_asked)
    for name, amount in counters.items():
        database.add_to_counter(db, name, amount)
    _set_the_future_aside(db, time.time())


def _lines(path: str, remove: bool) -> list[_Line]:
    try:
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW), "rb") as file:
            if remove:  # first, so that its writer can tell if a line came too late
                os.unlink(path)
            written = os.fstat(file.fileno())
            lines = list(_parsed(file.read(min(written.st_size, _MAX_BYTES)) or b""))
    except OSError:
        return []
    # The file system's clock is the one that all machines share, so it corrects the writer's.
    error = lines[-1].time - written.st_mtime if lines else 0
    if abs(error) > _CLOCK_SLACK_SECONDS:
        return [line._replace(time=line.time - error) for line in lines]
    return lines


def _parsed(data: bytes) -> Iterator[_Line]:
    for row in data.splitlines():
        with suppress(ValueError, TypeError, KeyError, AttributeError, OverflowError):  # damaged
            when, counts, key, site = json.loads(row)
            counts = {database.storable(name): float(n) for name, n in counts.items()}
            if all(0 <= number < 1e11 for number in (when, *counts.values())):
                yield _Line(when, counts, database.storable(key), site and Site.from_row(site))


def _beyond(now: float) -> float:
    return now + _CLOCK_SLACK_SECONDS


def _set_the_future_aside(db: sqlite3.Connection, now: float) -> None:
    """A use that has not happened yet counts as one of now, or it would never grow old.

    The wrong clock may be ours, though. So each such time is kept, and put back once it has come.
    """
    # Outside the versioned schema, so that release 0.1.0 can go on using the same index.
    db.execute("CREATE TABLE IF NOT EXISTS ahead (key TEXT PRIMARY KEY, time REAL NOT NULL)")
    db.execute(
        "UPDATE entries SET last_used = max(last_used, (SELECT time FROM ahead a"
        " WHERE a.key = entries.key)) WHERE key IN (SELECT key FROM ahead WHERE time <= ?)",
        [now],
    )
    db.execute("DELETE FROM ahead WHERE time <= ?", [now])
    later = [_beyond(now)]
    db.execute("REPLACE INTO ahead SELECT key, last_used FROM entries WHERE last_used > ?", later)
    db.execute("UPDATE entries SET last_used = ? WHERE last_used > ?", [now, *later])
