"""The index's history of which program requested which entries, and when. Look-ahead reads it."""

import sqlite3
from collections.abc import Mapping

_MAX_PROGRAMS = 128


def note_requests(db: sqlite3.Connection, program: str, times: Mapping[str, float]) -> None:
    """Record when a program requested each key in `times`, replacing any time recorded before.

    `program` is the hash of its command line. The history is kept for only the most recent
    programs.
    """
    # Outside the versioned schema, so that release 0.1.0 can go on using the same index.
    db.execute(
        "CREATE TABLE IF NOT EXISTS asked (program TEXT, key TEXT, time REAL NOT NULL,"
        " PRIMARY KEY (program, key)) WITHOUT ROWID"
    )
    if not db.execute("SELECT 1 FROM asked WHERE program = ?", [program]).fetchone():
        db.execute(
            "DELETE FROM asked WHERE program IN (SELECT program FROM asked GROUP BY program"
            f" ORDER BY max(time) DESC LIMIT -1 OFFSET {_MAX_PROGRAMS - 1})"
        )
    rows = [(program, key, when) for key, when in times.items()]
    db.executemany("REPLACE INTO asked VALUES (?, ?, ?)", rows)


def note_use_by_a_program(db: sqlite3.Connection, key: str) -> None:
    db.execute("CREATE TABLE IF NOT EXISTS used (key TEXT PRIMARY KEY) WITHOUT ROWID")
    db.execute("INSERT OR IGNORE INTO used VALUES (?)", [key])


def is_used_by_a_program(db: sqlite3.Connection, key: str) -> bool:
    """Return whether any program has requested the entry, and not only `build` or `warm`."""
    sql = "SELECT 1 FROM used WHERE key = ?"
    return _has_table(db, "used") and bool(db.execute(sql, [key]).fetchone())


def forget_removed_entries(db: sqlite3.Connection) -> None:
    for table in ("asked", "used"):
        if _has_table(db, table):
            db.execute(f"DELETE FROM {table} WHERE key NOT IN (SELECT key FROM entries)")


def requested_with(
    db: sqlite3.Connection, key: str, program: str, slack: float, most: int
) -> list[str]:
    """Return up to `most` keys that a program requested along with `key`, including `key` itself.

    Use the history of `program`, a hash of a command line, if it has `key`, or else that of the
    last program to request `key`; return [] if none did. First come `key` and the later requests,
    then those from up to `slack` seconds before it, each group oldest first.
    """
    askers = "SELECT program, time FROM asked WHERE key = ? ORDER BY program = ? DESC, time DESC"
    found = _has_table(db, "asked") and db.execute(askers, [key, program]).fetchone()
    if not found:
        return []
    others = "SELECT key FROM asked WHERE program = ? AND time >= ? ORDER BY time < ?, time LIMIT ?"
    asker, when = found
    return [str(key) for (key,) in db.execute(others, [asker, when - slack, when, most])]


def _has_table(db: sqlite3.Connection, name: str) -> bool:
    return bool(db.execute("SELECT 1 FROM sqlite_master WHERE name = ?", [name]).fetchone())
