"""Read, lock and compact a recording: the requests that a program made, as JSON lines.

    {"format": "kcache-recording", "version": 1}
    {"cupy": "14.2.0"}                      one for each CuPy that recorded into it
    {"name": ..., "source": ..., ...}       one for each request; empty fields are left out

`writer.py` appends whole lines under a lock, and `compact` sorts them afterwards.
"""

import io
import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import IO, cast

from kcache.inputs.recording import portable, schema
from kcache.inputs.recording.schema import HEADER, MISS_FIELDS, NOTES, Record, without
from kcache.util import filesystem, lockfile, text
from kcache.util.errors import KcacheError, UsageError
from kcache.util.logs import log

_MAX_BYTES = 1 << 30


def is_recording(path: str) -> bool:
    try:
        start = text.read_regular(path, 256, start_only=True)[0]
    except (OSError, ValueError):
        return False
    first_line = start.replace(b"\0", b"").split(b"\n")[0]
    return path.endswith(".jsonl") or b"kcache-recording" in first_line


def read(path: str, warn: Callable[[str], None] = log.warning) -> list[Record]:
    """Return a recording's records, without the header. Raise if it is unreadable or malformed.

    A last line that was cut short is only left out, with a message to `warn`.
    """
    try:
        data = text.read_regular(path, _MAX_BYTES)[0]
    except OSError as error:
        raise UsageError(f"can't read {path}: {error.strerror}") from None
    if not data.startswith(b'{"'):  # an editor has saved it in another encoding
        data = text.canonical(data, path)
    records: list[Record] = []
    for number, row in enumerate(io.BytesIO(data), 1):
        try:
            if row.strip():
                records.append(schema.checked(json.loads(row), is_first=not records))
        except (ValueError, RecursionError):
            if row.endswith(b"\n") or not records:
                problem = f"line {number} is not JSON" if records else "not a kcache recording"
                raise UsageError(f"{path}: {problem}") from None
            warn(f"{path}: the last line was cut short, and is left out")
        except UsageError as error:
            raise UsageError(f"{path}: line {number}: {error}") from None
    return [record for record in records if "format" not in record]


def encoded(record: Record) -> bytes:
    return json.dumps(record).encode() + b"\n"


@contextmanager
def exclusive(path: str) -> Iterator[IO[bytes]]:
    """Lock a recording, and open or create it for reading and appending.

    An OSError, also one from the `with` block, is raised as KcacheError.
    """
    folder, name = os.path.split(os.path.realpath(path))
    try:
        with lockfile.exclusive(f"{folder}/.{name[:200]}.lock"), open(path, "ab+") as file:
            yield file
    except OSError as error:
        raise KcacheError(f"can't write the recording {path}: {error.strerror}") from None


def compact(path: str, keep: Callable[[list[Record]], list[Record]] = list) -> int:
    """Sort a recording and merge its duplicates, or create it. Return the number of kernels.

    Records that came from a journal lose the details of their miss, or are dropped if `warm` has no
    use for them. `keep` is given all the records, and returns those that are to stay.
    """
    if os.path.exists(path) and not os.path.isfile(path):
        raise UsageError(f"{path} is not a file")
    with exclusive(path):
        unique: dict[str, Record] = {}
        usable = (x for x in keep(read(path)) if schema.is_kernel(x) or "time" not in x)
        for record in (_without_journal_fields(each, path) for each in usable):
            if earlier := unique.get(key := schema.identity(record)):
                earlier, record = (record, earlier) if "missed" in record else (earlier, record)
                names = [each["name"] for each in (earlier, record) if "name" in each]
                record = schema.merged(earlier, record)
                if names:
                    record["name"] = min(names)
            unique[key] = record
        records = [_in_order(record) for record in unique.values()]
        records.sort(key=lambda record: (record.get("name", ""), encoded(record)))
        with filesystem.replacing(path) as file:
            file.writelines(map(encoded, [HEADER, *records]))
    return sum(map(schema.is_kernel, records))


def _without_journal_fields(record: Record, path: str) -> Record:
    """Return a journal's record with `missed` in place of the miss's details; others unchanged.

    `path` is the recording that holds it. `home` is dropped too if that file's folder will do.
    """
    if "time" not in record:
        return record
    folded = without(record, *MISS_FIELDS, "cupy")
    if portable.home(record, path) == os.path.dirname(path):
        folded = without(folded, "home")
    return folded | {"missed": True}


def _in_order(record: Record) -> Record:
    """Return the record with its `NOTES` and `SCHEDULING` fields last, but for the long source."""
    values = dict(record)
    last = {key: values.pop(key) for key in (*NOTES, *schema.SCHEDULING, "source") if key in values}
    return cast(Record, values | last)
