"""The index's SQLite file: its schema, and how it is opened, updated and discarded."""

import os
import sqlite3
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from kcache.model.request import IncludeContext
from kcache.model.stored import Stored
from kcache.store.files import Address, AnyBucket
from kcache.util.errors import DamagedError

FAILURES = (sqlite3.Error, OSError, DamagedError, UnicodeError, MemoryError)

# MIGRATIONS[n] takes schema version n to n + 1. Never change a released migration.
MIGRATIONS = [
    [
        """CREATE TABLE entries (
            key TEXT PRIMARY KEY, request TEXT NOT NULL, name TEXT NOT NULL, defines TEXT NOT NULL,
            arch TEXT NOT NULL, emit TEXT NOT NULL, source TEXT NOT NULL, size INTEGER NOT NULL,
            built REAL NOT NULL, last_used REAL NOT NULL, hits INTEGER NOT NULL,
            file TEXT NOT NULL, site TEXT NOT NULL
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


def path_in(store: AnyBucket) -> str:
    return f"{store.base}/index.sqlite"


def open_shared(store: AnyBucket, timeout: float) -> sqlite3.Connection:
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
            with transaction(db):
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
    db.execute("BEGIN IMMEDIATE")
    with db:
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


def discard(store: AnyBucket) -> None:
    for suffix in ("-journal", ""):
        with suppress(OSError):
            os.unlink(path_in(store) + suffix)


def storable(value: str) -> str:
    """Escape invalid Unicode, which file names may contain and SQLite rejects."""
    return value.encode(errors="backslashreplace").decode()


def refresh(db: sqlite3.Connection, store: AnyBucket, address: Address) -> bool:
    """Add or update an entry's row from its file, or drop the row if the file is gone or damaged.

    Return False only if the file is damaged. If it is unreadable, the row is left as it is.
    """
    try:
        entry, size = store.read(address), store.size(address)
    except DamagedError:
        drop(db, address.key)
        return False
    except OSError:
        return True
    if entry and size:
        _put(db, entry, size)
    else:
        drop(db, address.key)
    return True


def _put(db: sqlite3.Connection, entry: Stored, size: int) -> None:
    context = entry.built.context
    known = db.execute("SELECT last_used, hits, file, site FROM entries WHERE key = ?", [entry.key])
    use = known.fetchone() or (time.time(), 0, storable(context.file), context.as_row())
    drop(db, entry.key)
    row = (entry.key, entry.request_digest, storable(entry.name), storable(entry.defines))
    db.execute(
        "INSERT INTO entries VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
        (*row, entry.arch, entry.emit, entry.source_digest, size, entry.built.time, *use),
    )


def drop(db: sqlite3.Connection, key: str) -> None:
    db.execute("DELETE FROM entries WHERE key = ?", [key])


def note_use(
    db: sqlite3.Connection, key: str, hits: int, when: float, context: IncludeContext
) -> None:
    db.execute(
        "UPDATE entries SET hits = hits + ?, last_used = max(last_used, ?), site = ?,"
        " file = coalesce(nullif(?, ''), file) WHERE key = ?",
        (hits, when, context.as_row(), storable(context.file), key),
    )


def add_to_counter(db: sqlite3.Connection, name: str, amount: float) -> None:
    db.execute(
        "INSERT INTO counters VALUES (?, ?)"
        " ON CONFLICT (name) DO UPDATE SET value = value + excluded.value",
        (name, amount),
    )
