"""Read the usage logs that usage.py writes, and add them to the index."""

import json
import os
import re
import sqlite3
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

from kcache.model.entry import BUCKET
from kcache.model.request import IncludeContext
from kcache.store import database, history
from kcache.store.counters import COMMAND_USES, HITS
from kcache.store.files import Store

LOG_NAME = re.compile(r"[0-9a-f]{32}-[0-9]+")
_MAX_LOG_BYTES = 1 << 30
_CLOCK_SLACK_SECONDS = 60


class Line(NamedTuple):
    """One line of a usage log: counts to add, and the entry that was used, if any."""

    time: float
    counts: dict[str, float]
    key: str
    context: IncludeContext | None


def has_backlog(db: sqlite3.Connection, store: Store) -> bool:
    """Return whether `catch_up` has work: usage logs, or times of last use to clamp or restore."""
    now = time.time()
    return bool(
        store.children(f"{BUCKET}/uses", LOG_NAME)
        or db.execute("SELECT 1 FROM entries WHERE last_used > ?", [_cutoff(now)]).fetchone()
        or db.execute("SELECT 1 FROM ahead WHERE time <= ?", [now]).fetchone()
    )


def catch_up(db: sqlite3.Connection, store: Store, remove: bool) -> None:
    """Add all usage logs to the index, and with `remove` delete them.

    Call this inside a transaction, which keeps two processes from counting the same log.
    """
    absorb(db, store, read_logs(store, remove))
    _clamp_future_times(db, time.time())


def read_logs(store: Store, remove: bool, bucket: str = BUCKET) -> Iterator[tuple[str, list[Line]]]:
    """Yield the id of each usage log's program, and the log's lines."""
    for file in store.children(f"{bucket}/uses", LOG_NAME):
        yield file.name[:16], _lines(file.path, remove)


def absorb(db: sqlite3.Connection, store: Store, logs: Iterable[tuple[str, list[Line]]]) -> None:
    counters: dict[str, float] = defaultdict(int)
    unindexed = {address.key: address for address in store.pending()}
    for program, lines in logs:
        first_asked: dict[str, float] = {}
        for when, counts, key, context in lines:
            if key in unindexed:
                database.refresh(db, store, unindexed.pop(key))
            if context:
                hits = int(counts.get(HITS, 0))
                database.note_use(db, key, hits, when, context, COMMAND_USES not in counts)
                first_asked.setdefault(key, min(when, time.time()))
            for name, amount in counts.items():
                counters[name] += amount
        if first_asked:
            history.note_requests(db, program, first_asked)
    for name, amount in counters.items():
        database.add_to_counter(db, name, amount)


def _lines(path: str, remove: bool) -> list[Line]:
    try:
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW), "rb") as file:
            if remove:  # before reading, so that the writer can tell if a line came too late
                os.unlink(path)
            written = os.fstat(file.fileno())
            lines = list(_parsed(file.read(min(written.st_size, _MAX_LOG_BYTES)) or b""))
    except OSError:
        return []
    # The file system's clock is the one that all machines share, so it corrects the writer's.
    error = lines[-1].time - written.st_mtime if lines else 0
    if abs(error) > _CLOCK_SLACK_SECONDS:
        return [line._replace(time=line.time - error) for line in lines]
    return lines


def _parsed(data: bytes) -> Iterator[Line]:
    for row in data.splitlines():
        with suppress(ValueError, TypeError, KeyError, AttributeError, OverflowError):  # damaged
            when, counts, key, context = json.loads(row)
            counts = {database.storable(name): float(n) for name, n in counts.items()}
            if all(0 <= number < 1e11 for number in (when, *counts.values())):
                context = context and IncludeContext.from_json(context)
                yield Line(when, counts, database.storable(key), context)


def _cutoff(now: float) -> float:
    """Return the time after which a use counts as being in the future."""
    return now + _CLOCK_SLACK_SECONDS


def _clamp_future_times(db: sqlite3.Connection, now: float) -> None:
    """Clamp future times of last use to now, so that a wrong clock can't prevent eviction.

    The wrong clock may be ours, so each such time is saved, and restored once it has passed.
    """
    db.execute(
        "UPDATE entries SET last_used = max(last_used, (SELECT time FROM ahead a"
        " WHERE a.key = entries.key)) WHERE key IN (SELECT key FROM ahead WHERE time <= ?)",
        [now],
    )
    db.execute("DELETE FROM ahead WHERE time <= ?", [now])
    later = [_cutoff(now)]
    db.execute("REPLACE INTO ahead SELECT key, last_used FROM entries WHERE last_used > ?", later)
    db.execute("UPDATE entries SET last_used = ? WHERE last_used > ?", [now, *later])
