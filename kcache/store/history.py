"""The index's history of which program requested which entries, and when. Look-ahead reads it."""

import sqlite3
from collections.abc import Mapping

_MAX_PROGRAMS = 128


def note_requests(db: sqlite3.Connection, program: str, times: Mapping[str, float]) -> None:
    """Record when a program requested each key in `times`, replacing any time recorded before.

    `program` is the hash of its command line. The history is kept for only the most recent
    programs.
    """
    if not db.execute("SELECT 1 FROM asked WHERE program = ?", [program]).fetchone():
        db.execute(
            "DELETE FROM asked WHERE program IN (SELECT program FROM asked GROUP BY program"
            f" ORDER BY max(time) DESC LIMIT -1 OFFSET {_MAX_PROGRAMS - 1})"
        )
    rows = [(program, key, when) for key, when in times.items()]
    db.executemany("REPLACE INTO asked VALUES (?, ?, ?)", rows)


def forget_removed_entries(db: sqlite3.Connection) -> None:
    db.execute("DELETE FROM asked WHERE key NOT IN (SELECT key FROM entries)")


def requested_with(
    db: sqlite3.Connection, key: str, program: str, slack: float, most: int
) -> list[str]:
    """Return up to `most` keys that a program requested along with `key`, including `key` itself.

    Use the history of `program`, a hash of a command line, if it has `key`, or else that of the
    last program to request `key`; return [] if none did. First come `key` and the later requests,
    then those from up to `slack` seconds before it, each group oldest first.
    """
    askers = "SELECT program, time FROM asked WHERE key = ? ORDER BY program = ? DESC, time DESC"
    if not (found := db.execute(askers, [key, program]).fetchone()):
        return []
    others = "SELECT key FROM asked WHERE program = ? AND time >= ? ORDER BY time < ?, time LIMIT ?"
    asker, when = found
    return [str(key) for (key,) in db.execute(others, [asker, when - slack, when, most])]
