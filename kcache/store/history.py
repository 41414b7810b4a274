"""What each program has asked for, and when: a table in the index, filled from the ledgers.

It is only a source of guesses, so nothing is lost with it.
"""

import sqlite3
from collections.abc import Mapping

_MOST_PROGRAMS = 128


def note(db: sqlite3.Connection, program: str, times: Mapping[str, float]) -> None:
    """`times` says when it first asked for each key."""
    # Outside the versioned schema, so that release 0.1.0 can go on using the same index.
    db.execute(
        "CREATE TABLE IF NOT EXISTS asked (program TEXT, key TEXT, time REAL NOT NULL,"
        " PRIMARY KEY (program, key)) WITHOUT ROWID"
    )
    if not db.execute("SELECT 1 FROM asked WHERE program = ?", [program]).fetchone():
        db.execute(
            "DELETE FROM asked WHERE program IN (SELECT program FROM asked GROUP BY program"
            f" ORDER BY max(time) DESC LIMIT -1 OFFSET {_MOST_PROGRAMS - 1})"
        )
    db.executemany(
        "REPLACE INTO asked VALUES (?, ?, ?)", [(program, *row) for row in times.items()]
    )


def forget_the_removed(db: sqlite3.Connection) -> None:
    if _exists(db):
        db.execute("DELETE FROM asked WHERE key NOT IN (SELECT key FROM entries)")


def around(db: sqlite3.Connection, key: str, program: str, slack: float, most: int) -> list[str]:
    """What was asked for along with an entry: by this program, or else by the last one that did.

    What came after it is first. What was last asked for over `slack` seconds before it is left out.
    """
    askers = "SELECT program, time FROM asked WHERE key = ? ORDER BY program = ? DESC, time DESC"
    if not _exists(db) or not (found := db.execute(askers, [key, program]).fetchone()):
        return []
    others = "SELECT key FROM asked WHERE program = ? AND time >= ? ORDER BY time < ?, time LIMIT ?"
    asker, when = found
    return [str(key) for (key,) in db.execute(others, [asker, when - slack, when, most])]


def _exists(db: sqlite3.Connection) -> bool:
    return bool(db.execute("SELECT 1 FROM sqlite_master WHERE name = 'asked'").fetchone())
