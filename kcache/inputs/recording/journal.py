"""The journal: a recording of the kernels that programs missed, with when, where and why.

It is a file in the store. A user who can't write there gets a journal in a private temporary
folder.
"""

import json
import os
import time
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime

import msgspec

from kcache.inputs.recording import jsonl, portable, schema
from kcache.inputs.recording.schema import Record
from kcache.model.reasons import Change, Miss, Reason
from kcache.model.request import content_digest
from kcache.store.files import Store
from kcache.util import diffs, filesystem, text
from kcache.util.errors import UsageError

MAX_BYTES = 64 << 20
MAX_AGE_SECONDS = 30 * 86400
MAX_SOURCE_BYTES = MAX_BYTES // 16  # a longer source is left out of its record

_LOCK_SECONDS = 2
_MAX_CHANGES, _MAX_DIFF_LINES = 8, 40


class Journal:
    """The journal of one store, which many processes may append to.

    A writer that can't get the lock within 2 s turns to the journal's next place. Writers cut off
    any partial line that a killed one left.
    """

    def __init__(self, store: Store) -> None:
        self.path = _path_in(store)
        self._store = store

    def _locations(self, make: bool = False) -> Iterator[Store]:
        """Yield each place where the journal may be: the store, then the user's temporary folders.

        A temporary folder that does not exist is skipped, unless `make` asks to create it.
        """
        yield self._store
        name = f"misses-{content_digest(os.fsencode(os.path.realpath(self._store.root)))[:12]}"
        for parent in dict.fromkeys([filesystem.temporary_parent(), "/dev/shm"]):
            if folder := filesystem.private_folder(parent, make):
                yield Store(f"{folder}/{name}")

    def paths(self) -> list[str]:
        return [path for path in map(_path_in, self._locations()) if os.path.exists(path)]

    def add(self, record: Record) -> str:
        """Append a record to the first journal file that can be written, and return its path or "".

        A file that grows beyond `MAX_BYTES` is merged, and loses its oldest records as needed.
        """
        for place in self._locations(make=True):
            with suppress(OSError), place.exclusive(_path_in(place), _LOCK_SECONDS):
                if _append(place, jsonl.encoded(record)) > MAX_BYTES:
                    _rewrite(place, _recent(_read(place)))
                return _path_in(place)
        return ""

    def records(self, run: str = "") -> list[Record]:
        """Return one record for each kernel and target missed in the last 30 days, oldest first.

        If `run` is the id of a `kcache run --audit`, return only that run's misses.
        """
        found = (record for place in self._locations() for record in _read(place))
        return _recent([record for record in found if not run or record.get("run") == run])

    def prune(self, max_age: float | None, dry_run: bool) -> int:
        """Merge duplicate records, drop the old ones, and return how many merged records were old.

        `max_age` is in seconds. None, or anything over 30 days, means 30 days.
        """
        dropped = 0
        for place in self._locations():
            if os.path.isfile(path := _path_in(place)) and os.access(path, os.W_OK):
                # If it is locked, or the disk is full, the entries matter more.
                with suppress(OSError), place.exclusive(path, _LOCK_SECONDS):
                    records = merged(_read(place))
                    kept = _recent(records, MAX_AGE_SECONDS if max_age is None else max_age)
                    if not dry_run:
                        _rewrite(place, kept)
                    dropped += len(records) - len(kept)
        return dropped


def miss_fields(miss: Miss, target: str, run: str) -> Record:
    """Return the fields that the journal adds to a kernel's record for a miss that happens now.

    `run` is the id of the current `kcache run --audit`, or "" if there is none.
    """
    changes = [
        change._replace(diff=diffs.shortened(change.diff, _MAX_DIFF_LINES))._asdict()
        for change in miss.changes[:_MAX_CHANGES]
    ]
    details = {
        "kind": miss.kind,
        "reason": miss.explanation,
        "cause": miss.cause,
        "nearest": miss.nearest,
        "changes": changes,
    }
    now = _timestamp(time.time())
    return schema.without_empty_fields(time=now, target=target, count=1, run=run, why=details)


def why(record: Record) -> Miss:
    """Return a record's `why` field as a Miss, or one of kind NEW if it is absent or malformed."""
    with suppress(LookupError, TypeError, ValueError, msgspec.ValidationError):
        details = record["why"]
        changes = [[change[key] for key in Change._fields] for change in details["changes"]]
        kind, reason, cause, nearest = map(details.get, ("kind", "reason", "cause", "nearest"))
        return msgspec.convert([kind, reason, 0, cause, changes, nearest], Miss)
    return Miss(Reason.NEW, Reason.NEW.value)


def merged(records: list[Record]) -> list[Record]:
    """Return one record for each kernel and target, in order of last miss, with counts added up.

    Records with no `time`, which are not a journal's, are dropped.
    """
    unique: dict[object, Record] = {}
    for record in sorted((x for x in records if "time" in x), key=lambda record: record["time"]):
        # A record whose source was left out is told apart from others by its name.
        name = schema.is_kernel(record) or record.get("name")
        key = (schema.identity(record), record.get("target"), name)
        if earlier := unique.pop(key, None):
            count = earlier.get("count", 1) + record.get("count", 1)
            record = schema.merged(earlier, record) | {"count": count}
        unique[key] = record
    return list(unique.values())


def _recent(records: list[Record], max_age: float = MAX_AGE_SECONDS) -> list[Record]:
    since = _timestamp(max(0, time.time() - min(max_age, MAX_AGE_SECONDS)))
    return merged([record for record in records if record.get("time", "") > since])


def _timestamp(seconds: float) -> str:
    """Return the time as ISO 8601 in UTC, which sorts correctly as text."""
    moment = datetime.fromtimestamp(seconds, UTC)
    return moment.isoformat(timespec="milliseconds").replace("+00:00", "Z")


def _path_in(place: Store) -> str:
    return place.root + portable.JOURNAL_ENDING


def _append(place: Store, data: bytes) -> int:
    """Append whole lines to the journal in `place`, and return the file's new size.

    A new file gets a header first. Raise OSError if the data can't all be written.
    """
    with open(place.create(_path_in(place), os.O_APPEND), "r+b", buffering=0) as file:
        end = file.seek(0, os.SEEK_END)
        # A killed writer left a partial line.
        if end and os.pread(file.fileno(), 1, end - 1) != b"\n":
            file.seek(0)
            end = file.truncate(file.readall().rfind(b"\n") + 1)
        data = data if end else jsonl.encoded(schema.HEADER) + data
        if file.write(data) < len(data):
            file.truncate(end)
            raise OSError("the disk is full")
        return end + len(data)


def _read(place: Store) -> list[Record]:
    """Return the records of the journal in `place`, or [] if it is missing or unreadable.

    Damaged lines are skipped without a warning, since no user edits this file.
    """
    records = []
    with suppress(OSError):
        data = text.read_regular(_path_in(place), 2 * MAX_BYTES, start_only=True)[0]
        for row in data.split(b"\n"):
            with suppress(ValueError, RecursionError, UsageError):
                records.append(schema.checked(json.loads(row)))
    return [record for record in records if "format" not in record]


def _rewrite(place: Store, records: list[Record]) -> None:
    """Replace the journal with as many of the last `records` as fit in 3/4 of `MAX_BYTES`.

    If `records` is empty, delete the file.
    """
    if not records:
        return os.unlink(_path_in(place))
    rows, room = [], MAX_BYTES * 3 // 4
    for record in reversed(records):
        room -= len(row := jsonl.encoded(record))
        if room > 0:
            rows.append(row)
    return place.write(_path_in(place), jsonl.encoded(schema.HEADER) + b"".join(rows[::-1]))
