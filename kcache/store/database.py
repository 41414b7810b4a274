"""The index's SQLite file: its schema, and how it is opened, updated and discarded."""

import json
import os
import sqlite3
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from kcache.model.entry import BUCKET, Entry
from kcache.model.request import IncludeContext
from kcache.store.files import Address, Store
from kcache.util.errors import DamagedError

FAILURES = (sqlite3.Error, OSError, DamagedError, UnicodeError, MemoryError)
Values = tuple[Any, ...]  # a row

# MIGRATIONS[n] takes schema version n to n + 1. Never change a released migration.
MIGRATIONS = [
    [
        """CREATE TABLE entries (
            key TEXT PRIMARY KEY, request TEXT NOT NULL, name TEXT NOT NULL, defines TEXT NOT NULL,
            arch TEXT NOT NULL, emit TEXT NOT NULL, source TEXT NOT NULL, size INTEGER NOT NULL,
            built REAL NOT NULL, last_used REAL NOT NULL, hits INTEGER NOT NULL,
            file TEXT NOT NULL, site TEXT NOT NULL, rebuildable INTEGER NOT NULL,
            failed INTEGER NOT NULL, used INTEGER NOT NULL
        )""",
        "CREATE INDEX by_name ON entries (name, key)",
        "CREATE INDEX by_size ON entries (size, key)",
        "CREATE INDEX by_built ON entries (built, key)",
        "CREATE INDEX by_last_used ON entries (last_used, key)",
        "CREATE INDEX by_source ON entries (source, built)",
        "CREATE INDEX by_file ON entries (file, built)",
        "CREATE INDEX by_request ON entries (request)",
        "CREATE TABLE counters (name TEXT PRIMARY KEY, value NUMERIC NOT NULL)",
        "CREATE TABLE totals (arch TEXT PRIMARY KEY, entries INTEGER, size INTEGER)",
        # When each program requested each entry, and the times of last use that lie in the future.
        """CREATE TABLE asked (
            program TEXT, key TEXT, time REAL NOT NULL, PRIMARY KEY (program, key)
        ) WITHOUT ROWID""",
        "CREATE TABLE ahead (key TEXT PRIMARY KEY, time REAL NOT NULL)",
        """CREATE TRIGGER added AFTER INSERT ON entries BEGIN
            INSERT INTO totals VALUES (new.arch, 1, new.size) ON CONFLICT (arch)
            DO UPDATE SET entries = entries + 1, size = size + new.size;
        END""",
        """CREATE TRIGGER removed AFTER DELETE ON entries BEGIN
            UPDATE totals SET entries = entries - 1, size = size - old.size WHERE arch = old.arch;
        END""",
    ]
]


class NewerSchemaError(sqlite3.OperationalError):
    """A later release wrote the index. This release neither uses nor deletes that file."""


def path_in(store: Store) -> str:
    return f"{store.root}/{BUCKET}/index.sqlite"


def open_shared(store: Store, timeout: float) -> sqlite3.Connection:
    if not os.path.exists(path := path_in(store)):
        os.close(store.create(path))  # SQLite would not make it group-writable
    return connect(path, timeout)


def connect(target: str, timeout: float = 0) -> sqlite3.Connection:
    is_uri = target.startswith("file:")
    # The rollback journal, unlike WAL, works on network and read-only file systems.
    db = sqlite3.connect(target, timeout=timeout, isolation_level=None, uri=is_uri)
    try:
        db.execute("PRAGMA synchronous = OFF")  # a corrupt index is rebuilt from the files
        db.execute("PRAGMA cache_size = -32768")
        if _version(db) < len(MIGRATIONS):
            db.execute("BEGIN IMMEDIATE")
            with db:
                for migration in MIGRATIONS[_version(db) :]:
                    for statement in migration:
                        db.execute(statement)
                db.execute(f"PRAGMA user_version = {len(MIGRATIONS)}")
    except BaseException:
        db.close()
        raise
    return db


def _version(db: sqlite3.Connection) -> int:
    version: int = db.execute("PRAGMA user_version").fetchone()[0]
    if version > len(MIGRATIONS):
        raise NewerSchemaError("a newer kcache wrote the index")
    return version


@contextmanager
def transaction(db: sqlite3.Connection) -> Iterator[None]:
    """Hold the index's write lock. Raise at once if the index is read-only, as a layer's is."""
    db.execute("BEGIN IMMEDIATE")
    with db:
        db.execute("DELETE FROM counters WHERE 0")  # since BEGIN accepts a read-only file
        yield


def shrink(db: sqlite3.Connection) -> None:
    """Vacuum the database if most of its pages are free."""
    free = db.execute("PRAGMA freelist_count").fetchone()[0]
    total = db.execute("PRAGMA page_count").fetchone()[0]
    if 2 * free > total:
        with suppress(sqlite3.OperationalError):  # it is in use, or the disk is full
            db.execute("VACUUM")


def is_corrupt(error: Exception) -> bool:
    """Return whether one of `FAILURES` is taken to mean a corrupt index, which should be rebuilt.

    An index that is locked, read-only, on a full disk or from a newer release is not corrupt.
    """
    if not isinstance(error, sqlite3.OperationalError):
        return not isinstance(error, OSError)
    code = getattr(error, "sqlite_errorcode", sqlite3.SQLITE_ERROR)
    return code == sqlite3.SQLITE_ERROR and not isinstance(error, NewerSchemaError)


def discard(store: Store) -> None:
    for suffix in ("-journal", ""):
        with suppress(OSError):
            os.unlink(path_in(store) + suffix)


def storable(value: str) -> str:
    """Escape invalid Unicode, which file names may contain and SQLite rejects."""
    return value.encode(errors="backslashreplace").decode()


def refresh(db: sqlite3.Connection, store: Store, address: Address) -> bool:
    """Add or update an entry's row from its file, or drop the row if the file is gone or damaged.

    Return False only if the file is damaged. If it is unreadable, the row is left as it is.
    """
    try:
        entry, size = store.read(address, is_streamed=True), store.size(address)
    except DamagedError:
        drop(db, address.key)
        return False
    except OSError:
        return True
    if entry and size:
        put(db, entry, size, time.time())
    else:
        drop(db, address.key)
    return True


def put(db: sqlite3.Connection, entry: Entry, size: int, last_used: float) -> None:
    """Add or update an entry's row. `last_used` applies only if the entry is new to the index."""
    context, columns = entry.built.context, "last_used, hits, file, site, used"
    known = db.execute(f"SELECT {columns} FROM entries WHERE key = ?", [entry.key]).fetchone()
    *use, used = known or (last_used, 0, storable(context.file), json.dumps(context), False)
    drop(db, entry.key)
    names = (entry.key, entry.request_digest, storable(entry.name), storable(entry.defines))
    build = (entry.arch, entry.emit, entry.source_digest, size, entry.built.time)
    values = (*names, *build, *use, bool(entry.tool), entry.failed, used)
    db.execute(f"INSERT INTO entries VALUES ({', '.join('?' * len(values))})", values)


def drop(db: sqlite3.Connection, key: str) -> None:
    db.execute("DELETE FROM entries WHERE key = ?", [key])


def note_use(
    db: sqlite3.Connection,
    key: str,
    hits: int,
    when: float,
    context: IncludeContext,
    by_a_program: bool,
) -> None:
    db.execute(
        "UPDATE entries SET hits = hits + ?, last_used = max(last_used, ?), site = ?,"
        " file = coalesce(nullif(?, ''), file), used = used OR ? WHERE key = ?",
        (hits, when, json.dumps(context), storable(context.file), by_a_program, key),
    )


def add_to_counter(db: sqlite3.Connection, name: str, amount: float) -> None:
    db.execute(
        "INSERT INTO counters VALUES (?, ?)"
        " ON CONFLICT (name) DO UPDATE SET value = value + excluded.value",
        (name, amount),
    )
