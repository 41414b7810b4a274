"""A recording: the requests that a program made, as JSON lines.

    {"format": "kcache-recording", "version": 1}
    {"cupy": "14.2.0"}                      one for each CuPy that recorded into it
    {"name": ..., "source": ..., ...}       one for each request; empty fields are left out

`recorder.py` appends whole lines under a lock, and `tidy` sorts them afterwards.
"""

import io
import json
import logging
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import IO, Any

from kcache.inputs.recording import portable
from kcache.model import targets
from kcache.model.reasons import Verdict
from kcache.model.request import digest_of
from kcache.util import filesystem, lockfile, text
from kcache.util.errors import KcacheError, UsageError

log = logging.getLogger("kcache")

VERSION = 2  # written only where a line needs it, so that release 0.1.0 can read the others

_MAX_BYTES = 1 << 30
HEADER = {"format": "kcache-recording", "version": 1}
_FIELDS: dict[str, type] = {
    **dict.fromkeys(("cupy", "name", "source", "emit", "file", "line", "line_name", "cwd"), str),
    **dict.fromkeys(("arch", "program", "verdict", "home", "time", "target", "run"), str),
    **dict.fromkeys(("tool", "client", "library", "release", "output", "spelled_from"), str),
    **dict.fromkeys(("options", "name_expressions", "include"), list),
    **dict.fromkeys(("headers", "packages", "hashes", "binaries", "spelled"), dict),
    **dict.fromkeys(("cupy_headers", "missed"), bool),
    "count": int,
}
_PATTERNS = {
    "emit": "|".join([*targets.EMITS, re.escape(targets.BOTH), targets.ADDED]),
    "arch": rf"(sm_[0-9]{{2,3}}[af]|{targets.DEFAULT})?",
    "target": r"((sm|compute)_[0-9]{2,3}[af]?)?",
    "verdict": "|".join(Verdict),
    "client": r"[\w.+-]*",
    "tool": "nvrtc|nvcc|nvjitlink",
}
NOTES = ("release", "verdict", "packages", "hashes", "missed")  # what a line says of its kernel
OF_A_MISS = ("time", "target", "count", "run", "why")  # what a journal adds

Record = dict[str, Any]


def is_recording(path: str) -> bool:
    try:
        start = text.read_regular(path, 256, start_only=True)[0]
    except (OSError, ValueError):
        return False
    return (
        path.endswith(".jsonl") or b"kcache-recording" in start.replace(b"\0", b"").split(b"\n")[0]
    )


def read(path: str, warn: Callable[[str], None] = log.warning) -> list[Record]:
    """Its lines, checked and without the header."""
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
                records.append(checked(json.loads(row), is_first=not records))
        except (ValueError, RecursionError):
            if row.endswith(b"\n") or not records:
                problem = f"line {number} is not JSON" if records else "not a kcache recording"
                raise UsageError(f"{path}: {problem}") from None
            warn(f"{path}: the last line was cut short, and is left out")
        except UsageError as error:
            raise UsageError(f"{path}: line {number}: {error}") from None
    return [record for record in records if "format" not in record]


def checked(record: Any, is_first: bool = False) -> Record:
    """A header may come again, where one recording was appended to another."""
    if is_first or (isinstance(record, dict) and "format" in record):
        if not isinstance(record, dict) or record.get("format") != HEADER["format"]:
            raise UsageError("not a kcache recording")
        if record.get("version") not in range(1, VERSION + 1):
            raise UsageError(
                f"this kcache reads versions 1 and 2, not {record.get('version')!r}; upgrade it"
            )
    elif not isinstance(record, dict) or not isinstance(
        record.get("source", record.get("cupy")), str
    ):
        raise UsageError("not a kernel's record")
    for key, value in record.items():
        if key in _FIELDS and not _is_well_formed(key, value):
            raise UsageError(f"{key!r} is malformed")
    if not isinstance(parts := record.get("parts", {}), dict):
        raise UsageError("'parts' is malformed")
    if not all("source" in checked(part) for part in parts.values()):
        raise UsageError("'parts' is malformed")
    return dict(record)


def _is_well_formed(key: str, value: Any) -> bool:
    if type(value) is not _FIELDS[key]:
        return False
    items = [*value, *value.values()] if isinstance(value, dict) else value
    if not isinstance(items, list | str):
        return True
    if isinstance(items, list) and not all(isinstance(item, str) for item in items):
        return False
    text.checked(items if isinstance(items, str) else "".join(items), repr(key))
    return key not in _PATTERNS or bool(re.fullmatch(_PATTERNS[key], str(value)))


def verdict(record: Record) -> Verdict:
    return Verdict(record.get("verdict", Verdict.COMPILED))


def is_from_a_journal(record: Record) -> bool:
    return "time" in record or "missed" in record


def identity(record: Record) -> str:
    """Equal for the lines of one kernel, whatever they call it or say of it."""
    said = ("name", *NOTES, *OF_A_MISS, "cupy") if "source" in record else ("name", *OF_A_MISS)
    own = {key: value for key, value in record.items() if key not in said}
    return digest_of([("line", json.dumps(own, sort_keys=True))])


def merged(earlier: Record, later: Record) -> Record:
    """One line for two of the same kernel: what the later says, where it says anything."""
    record = earlier | later
    record["verdict"] = verdict(earlier if verdict(later) is Verdict.UNTRIED else later)
    if record["verdict"] is Verdict.COMPILED:
        del record["verdict"]
    if "missed" not in later:
        record.pop("missed", None)
    for key in ("packages", "hashes"):
        if key in record:
            record[key] = dict(sorted((earlier.get(key, {}) | later.get(key, {})).items()))
    return record


def encoded(record: Record) -> bytes:
    return json.dumps(record).encode() + b"\n"


@contextmanager
def exclusive(path: str) -> Iterator[IO[bytes]]:
    folder, name = os.path.split(os.path.realpath(path))
    try:
        with lockfile.exclusive(f"{folder}/.{name[:200]}.lock"), open(path, "ab+") as file:
            yield file
    except OSError as error:
        raise KcacheError(f"can't write the recording {path}: {error.strerror}") from None


def compact(path: str) -> int:
    """Create the file, or sort it and drop what repeats. Returns the number of kernels."""
    if os.path.exists(path) and not os.path.isfile(path):
        raise UsageError(f"{path} is not a file")
    with exclusive(path):
        unique: dict[str, Record] = {}
        for record in (_folded(x, path) for x in read(path) if "source" in x or "time" not in x):
            if earlier := unique.get(key := identity(record)):
                earlier, record = (record, earlier) if "missed" in record else (earlier, record)
                names = [each["name"] for each in (earlier, record) if "name" in each]
                record = merged(earlier, record) | ({"name": min(names)} if names else {})
            unique[key] = record
        records = sorted(
            map(_in_order, unique.values()), key=lambda x: (x.get("name", ""), encoded(x))
        )
        is_plain = not any("tool" in record or "client" in record for record in records)
        header = HEADER if is_plain else HEADER | {"version": VERSION}
        with filesystem.replacing(path) as tidied:
            tidied.writelines(map(encoded, [header, *records]))
    return sum("source" in record for record in records)


def compact_if_possible(path: str) -> None:
    """For the end of a program. The file is whole either way, if it is still there."""
    with suppress(KcacheError, OSError):
        if os.path.exists(path):
            compact(path)


def _folded(record: Record, path: str) -> Record:
    """What remains of a journal's line once it is a part of a recording."""
    if "time" not in record:
        return record
    is_at_home = portable.home(record, path) == os.path.dirname(path)
    dropped = (*OF_A_MISS, "cupy", "home" * is_at_home)
    return {key: value for key, value in record.items() if key not in dropped} | {"missed": True}


def _in_order(record: Record) -> Record:
    """The source is long, so it comes last."""
    last = [key for key in (*NOTES, "source") if key in record]
    return {key: record[key] for key in [*(key for key in record if key not in last), *last]}
