"""Usage: hits, misses, and which program requested which entry.

A process appends each event at once to a usage log of its own in `uses/`, so the event survives a
kill, and a hit needs no thread, lock or SQLite. The next process that writes to the index absorbs
the logs into it.
"""

from __future__ import annotations

import atexit
import json
import os
import re
import threading
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import closing, suppress
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple

from kcache.model.reasons import BypassReason, Origin, Reason
from kcache.model.request import DEFAULT_CLIENT, IncludeContext, content_digest
from kcache.model.stored import Stored
from kcache.store.files import Address, AnyBucket
from kcache.util import caller
from kcache.util.errors import Cause, KcacheError
from kcache.util.logs import log

if TYPE_CHECKING:  # a hit does not import SQLite
    import sqlite3


HITS = "hits"
SECONDS_SAVED = "seconds saved"
SECONDS_LOST = "seconds lost"  # the part of the saved time that was spent compiling after all
SECONDS_COMPILING = "seconds compiling"
PROGRAM_USES, COMMAND_USES = "uses by programs", "uses by commands"  # such as `build` and `warm`
ADVISED = "advised"  # `warm` has said how programs come to use the store
MISS = "miss: "  # a prefix, followed by the reason
BYPASS = "bypass: "
CAUSE = "uncacheable: "  # followed by the cause; these add up to the bypasses for `options`
CLIENT = "client: "  # followed by the client's name and what is counted; CuPy has none
DETAIL = "detail: "  # followed by CLIENT/WHAT IS COUNTED/ORIGIN OR REASON
SPECULATIVE_BUILT, SPECULATIVE_USED = "guesses built", "guesses used"

_LOCK_SECONDS = 2.0
_FLUSH_SECONDS = 1
_MOST_WAITING_LOGS = 16
_BACKLOG_BYTES = 4 << 20  # a process flushes its log each time it has written this much

_as_row = lru_cache(64)(IncludeContext.as_row)  # most of a program's kernels share a context


class UsageLog:
    """One process's usage log.

    It is safe under threads and forks, and never raises for a store that can't be written.
    """

    def __init__(self, store: AnyBucket) -> None:
        self._store = store
        self.program = _program()
        self._name = self.program + os.urandom(8).hex()
        self._published: list[Address] = []
        self._needs_flush = False
        self._next_flush, self._flushing = 0.0, threading.Lock()

    def published(self, address: Address) -> None:
        self._published.append(address)
        self._flush_at_exit()

    def used(
        self,
        entry: Stored,
        context: IncludeContext,
        hit: Origin | None,
        saved: float = 0,
        by_a_program: bool = True,
    ) -> None:
        """Log a use of an entry. `hit` is where it was found, or None if the use is not a hit."""
        counts = {HITS: 1, SECONDS_SAVED: saved} if hit else {}
        counts[PROGRAM_USES if by_a_program else COMMAND_USES] = 1
        counts |= _client_counters(context.client, "hits", hit) if hit else {}
        self._append(counts, entry.key, context)

    def hit_in_own_folder(self, client: str) -> None:
        """Count a hit in a framework's own cache folder, for which the store has no file."""
        self._append({HITS: 1} | _client_counters(client, "hits", Origin.FRAMEWORK))

    def missed(self, reason: Reason, client: str) -> None:
        self._append({MISS + reason: 1} | _client_counters(client, "misses", reason))

    def speculated(self, was_used: bool) -> None:
        self._append({SPECULATIVE_USED if was_used else SPECULATIVE_BUILT: 1})

    def bypassed(self, reason: BypassReason, client: str, cause: Cause | None = None) -> None:
        counts = {BYPASS + reason: 1} | ({CAUSE + cause: 1} if cause else {})
        self._append(counts | _client_counters(client, "bypassed", reason))

    def compiled_again(self, seconds: float) -> None:
        """Take `seconds` off the time saved, since the real compiler had to run despite a hit."""
        self._append({SECONDS_LOST: seconds, SECONDS_COMPILING: seconds})

    def compiled(self, seconds: float) -> None:
        self._append({SECONDS_COMPILING: seconds})

    def advised(self) -> None:
        self._append({ADVISED: 1})

    def _append(
        self, counts: Mapping[str, float], key: str = "", context: IncludeContext | None = None
    ) -> None:
        place = _as_row(context) if context else "null"
        added = ", ".join([f'"{name}": {amount}' for name, amount in counts.items()])
        line = f'[{time.time()}, {{{added}}}, "{key}", {place}]\n'.encode()
        with suppress(OSError):
            status = self._write(line)
            if not status.st_nlink:  # another process absorbed and unlinked the file just now
                self._write(line)
            self._flush_at_exit()
            if status.st_size % _BACKLOG_BYTES < len(line) < status.st_size:
                self.flush()

    def _path(self) -> str:
        return f"{self._store.base}/uses/{self._name}-{os.getpid()}"

    def _write(self, line: bytes) -> os.stat_result:
        # Opened each time, because the program may close descriptors that it does not know.
        path = self._path()
        try:
            fd = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_NOFOLLOW)
        except FileNotFoundError:
            fd = self._store.create(path, os.O_APPEND)
        try:
            os.write(fd, line)
            return os.fstat(fd)
        finally:
            os.close(fd)

    def _flush_at_exit(self) -> None:
        if not self._needs_flush:
            self._needs_flush = True
            atexit.register(self._flush_if_due)

    def _flush_if_due(self) -> None:
        """Flush if this process has stored anything, or if logs are piling up.

        A run that only hits otherwise leaves its log to the next reader of the index, which spares
        it the import of SQLite and a wait for its lock.
        """
        waiting = 0
        with suppress(OSError):
            waiting = len(os.listdir(f"{self._store.base}/uses"))
        if self._published or waiting > _MOST_WAITING_LOGS:
            self.flush()

    def abandon(self) -> None:
        """Skip the flush at exit, and leave the log for the next process to absorb."""
        atexit.unregister(self._flush_if_due)

    def flush_periodically(self) -> None:
        """Flush all processes' logs, unless this method did so less than a second ago.

        The service calls this before it consults the index about a miss.
        """
        with self._flushing:
            if time.monotonic() > self._next_flush:
                self.flush(even_if_idle=True)
                self._next_flush = time.monotonic() + _FLUSH_SECONDS

    def flush(self, even_if_idle: bool = False) -> None:
        """Move the entries that this process published, and all processes' logs, into the index.

        Do nothing if this log has had no event since its last flush, unless `even_if_idle`. If the
        index is unavailable, everything stays on disk for the next process.
        """
        if not (self._needs_flush or even_if_idle):
            return
        from kcache.store import database  # SQLite is not needed for a hit

        self._needs_flush, store = False, self._store
        atexit.unregister(self._flush_if_due)
        published, self._published = self._published, []
        for _ in range(2):
            try:
                db = database.open_shared(store, _LOCK_SECONDS)
                with closing(db), database.transaction(db):
                    for address in published:
                        database.refresh(db, store, address)
                    absorb(db, store, remove=True)
            except database.FAILURES as error:
                log.debug("the index was not updated: %s", error)
                if not database.is_corrupt(error):
                    return
                database.discard(store)
            except KcacheError:  # the store is behind a link, so no process will read the log
                with suppress(OSError):
                    os.unlink(self._path())
                return
            else:
                for address in published:
                    store.clear_pending(address)
                return


def _client_counters(client: str, counted: str, detail: str) -> dict[str, int]:
    """Return 1 for each of a client's counters of one event. For CuPy, see `counts_by_client`."""
    if client.lower() == DEFAULT_CLIENT:
        return {f"{DETAIL}{DEFAULT_CLIENT}/{counted}/{detail}": 1}
    return {f"{CLIENT}{client} {counted}": 1, f"{DETAIL}{client}/{counted}/{detail}": 1}


def counts_starting(counters: Mapping[str, float], prefix: str) -> dict[str, int]:
    """Return the counters whose names start with `prefix`, by the rest of their names."""
    return {k.removeprefix(prefix): int(n) for k, n in counters.items() if k.startswith(prefix)}


def counts_by_client(counters: Mapping[str, float]) -> dict[str, dict[str, int]]:
    """Return {client: {"hits": n, "misses": n, "bypassed": n}} for the clients with any count.

    CuPy has no counters of its own, since earlier releases, which may share the store, keep only
    totals. So its counts are the totals minus those of the other clients.
    """
    prefixes = {"hits": HITS, "misses": MISS, "bypassed": BYPASS}
    rest = {kind: sum(counts_starting(counters, x).values()) for kind, x in prefixes.items()}
    clients = {DEFAULT_CLIENT: rest}
    for name, number in sorted(counts_starting(counters, CLIENT).items()):
        client, _, kind = name.rpartition(" ")
        if kind in prefixes:
            clients.setdefault(client, dict.fromkeys(prefixes, 0))[kind] = number
            rest[kind] -= number
    return {client: counts for client, counts in clients.items() if any(counts.values())}


def breakdown(counters: Mapping[str, float]) -> dict[str, dict[str, dict[str, int]]]:
    """Return `counts_by_client`, with each count split up by the hits' origin or by the reason.

    What releases up to 0.2.0 have counted goes under "unknown".
    """
    found: dict[str, dict[str, dict[str, int]]] = {}
    for client, totals in counts_by_client(counters).items():
        for counted, total in totals.items():
            parts = counts_starting(counters, f"{DETAIL}{client}/{counted}/")
            if (rest := total - sum(parts.values())) > 0:
                parts["unknown"] = rest
            found.setdefault(client, {})[counted] = parts
    return found


def _program() -> str:
    """Return 16 hex digits that identify the command line, ignoring folders and digits in it."""
    words = " ".join(word.rpartition("/")[2] for word in caller.command())
    return content_digest(re.sub("[0-9]", "", words).encode(errors="replace"))[:16]


_FILE = re.compile(r"[0-9a-f]{32}-[0-9]+")
_MAX_LOG_BYTES = 1 << 30
_CLOCK_SLACK_SECONDS = 60


class _Line(NamedTuple):
    """One line of a usage log: counts to add, and the entry that was used, if any."""

    time: float
    counts: dict[str, float]
    key: str
    context: IncludeContext | None


def has_backlog(db: sqlite3.Connection, store: AnyBucket) -> bool:
    """Return whether `absorb` has work: usage logs, or times of last use to clamp or restore."""
    now = time.time()
    has_ahead = db.execute("SELECT 1 FROM sqlite_master WHERE name = 'ahead'").fetchone()
    return bool(
        store.children("uses", _FILE)
        or db.execute("SELECT 1 FROM entries WHERE last_used > ?", [_cutoff(now)]).fetchone()
        or (has_ahead and db.execute("SELECT 1 FROM ahead WHERE time <= ?", [now]).fetchone())
    )


def absorb(db: sqlite3.Connection, store: AnyBucket, remove: bool) -> None:
    """Add all usage logs to the index, and with `remove` delete them.

    Call this inside a transaction, which keeps two processes from counting the same log.
    """
    from kcache.store import database, history

    counters: dict[str, float] = defaultdict(int)
    unindexed = {address.key: address for address in store.pending()}
    for file in store.children("uses", _FILE):
        first_asked: dict[str, float] = {}
        for when, counts, key, context in _lines(file.path, remove):
            if key in unindexed:
                database.refresh(db, store, unindexed.pop(key))
            if context:
                database.note_use(db, key, int(counts.get(HITS, 0)), when, context)
                first_asked.setdefault(key, min(when, time.time()))
                if COMMAND_USES not in counts:
                    history.note_use_by_a_program(db, key)
            for name, amount in counts.items():
                counters[name] += amount
        if first_asked:
            history.note_requests(db, file.name[:16], first_asked)
    for name, amount in counters.items():
        database.add_to_counter(db, name, amount)
    _clamp_future_times(db, time.time())


def _lines(path: str, remove: bool) -> list[_Line]:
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


def _parsed(data: bytes) -> Iterator[_Line]:
    from kcache.store.database import storable

    for row in data.splitlines():
        with suppress(ValueError, TypeError, KeyError, AttributeError, OverflowError):  # damaged
            when, counts, key, context = json.loads(row)
            counts = {storable(name): float(n) for name, n in counts.items()}
            if all(0 <= number < 1e11 for number in (when, *counts.values())):
                context = context and IncludeContext.from_row(context)
                yield _Line(when, counts, storable(key), context)


def _cutoff(now: float) -> float:
    """Return the time after which a use counts as being in the future."""
    return now + _CLOCK_SLACK_SECONDS


def _clamp_future_times(db: sqlite3.Connection, now: float) -> None:
    """Clamp future times of last use to now, so that a wrong clock can't prevent eviction.

    The wrong clock may be ours, so each such time is saved, and restored once it has passed.
    """
    # Outside the versioned schema, so that release 0.1.0 can go on using the same index.
    db.execute("CREATE TABLE IF NOT EXISTS ahead (key TEXT PRIMARY KEY, time REAL NOT NULL)")
    db.execute(
        "UPDATE entries SET last_used = max(last_used, (SELECT time FROM ahead a"
        " WHERE a.key = entries.key)) WHERE key IN (SELECT key FROM ahead WHERE time <= ?)",
        [now],
    )
    db.execute("DELETE FROM ahead WHERE time <= ?", [now])
    later = [_cutoff(now)]
    db.execute("REPLACE INTO ahead SELECT key, last_used FROM entries WHERE last_used > ?", later)
    db.execute("UPDATE entries SET last_used = ? WHERE last_used > ?", [now, *later])
