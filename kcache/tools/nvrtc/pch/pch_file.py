"""The PCH file: what NVRTC wrote, then the trace of its build as JSON, then a checksum.

NVRTC uses a PCH even if its headers have changed, so the trace is checked before each use.
"""

import json
import mmap
import os
import re
import struct
import threading
import zlib
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from kcache.model.request import Job
from kcache.tools.includes.headers import Freshness, HeaderFile
from kcache.tools.includes.replay import Replay
from kcache.tools.includes.trace import NOTES, SENTINEL_FOLDER, Trace

FORMAT = "2"  # hashed into each file's name, so releases with other formats never open it

_MOST_FACTS = 64 << 20  # bytes
_END = struct.Struct("<QI")  # the length of NVRTC's part, and the CRC-32 of all before this


class Pch(NamedTuple):
    """An open PCH file that was intact and fresh when it was loaded.

    Unless `is_usable`, it holds no precompiled header, and only records that the build failed.
    """

    fd: int
    signature: tuple[int, int]
    is_usable: bool  # if False, the file only records that building it is not worth another try
    maker: str  # a random id of the host process whose worker built it
    trace: Trace
    freshness: Freshness
    macros: frozenset[str]  # those that it defines
    late_macros: frozenset[str]  # the macros in `Hints.late_macros` that its headers mention

    def holds(self) -> bool:
        """Return whether the file, and the user's headers that it was built from, are unchanged."""
        return self.signature == _signature(self.fd) and self.freshness.holds()


def seal(fd: int, made: Trace, job: Job, maker: str) -> Pch:
    """Append `made`, the trace of the PCH's build, and a checksum to the file. Return the `Pch`.

    If the file was empty, the `Pch` is not usable, and only records that the build was tried.
    """
    content = b"\n".join(file.raw for path in made.read if (file := made.files[path]))
    facts = {
        "maker": maker,
        "origin": made.context.origin,
        "files": _described(made.files),
        "notes": {name: sorted(getattr(made, name)) for name in NOTES},
        "macros": b" ".join(set(re.findall(rb"define\s+(\w+)", content))).decode(),
        "late_macros": [macro for macro in job.hints.late_macros if macro.encode() in content],
    }
    size = os.fstat(fd).st_size
    with open(fd, "ab", closefd=False) as stream:
        stream.write(json.dumps(facts).encode())
        stream.flush()
        stream.write(_END.pack(size, _checksum(fd, os.fstat(fd).st_size)))
    return _pch(fd, _signature(fd), size, facts, made)


def load(fd: int, disk: Replay, is_known_intact: bool) -> Pch | None:
    """Load a PCH. Return None if it is damaged, or if a file that it was built from has changed.

    `disk` reads those files as they are now. `is_known_intact` skips the checksum.
    """
    malformed = (ValueError, LookupError, TypeError, OverflowError, struct.error)
    with suppress(OSError, RuntimeError, *malformed):
        signature = _signature(fd)
        end = signature[0] - _END.size
        size, checksum = _END.unpack(os.pread(fd, _END.size, end))
        facts = json.loads(os.pread(fd, min(end - size, _MOST_FACTS), size))
        found: list[int] = []
        summing = threading.Thread(
            target=lambda: found.append(checksum if is_known_intact else _checksum(fd, end))
        )
        summing.start()  # in parallel, since each check takes as long as a small compile
        trace = _trace_if_fresh(facts, disk)
        summing.join()
        if trace and found == [checksum]:
            return _pch(fd, signature, size, facts, trace)
    return None


def _checksum(fd: int, size: int) -> int:
    with mmap.mmap(fd, size, mmap.MAP_SHARED | mmap.MAP_POPULATE, mmap.PROT_READ) as data:
        return zlib.crc32(data)


def _pch(
    fd: int, signature: tuple[int, int], size: int, facts: Mapping[str, Any], trace: Trace
) -> Pch:
    on_disk = {path: file for path, file in trace.files.items() if _is_on_disk(path)}
    macros = frozenset(facts["macros"].split()), frozenset(facts["late_macros"])
    freshness = Freshness(on_disk)
    return Pch(fd, signature, size > 0, facts["maker"], trace, freshness, *macros)


def _trace_if_fresh(facts: Mapping[str, Any], disk: Replay) -> Trace | None:
    """Return the trace stored in `facts`, the file's JSON, or None if a traced file has changed.

    The toolkit's headers are checked too, since they may have been upgraded.
    """
    files = {path: disk.at(path) if _is_on_disk(path) else None for path in facts["files"]}
    if _described(files) != facts["files"]:
        return None
    notes: dict[str, Any] = {name: set() for name in NOTES}
    for name, values in notes.items():
        values.update(tuple(v) if isinstance(v, list) else v for v in facts["notes"][name])
    return Trace(disk.context._replace(file=facts["origin"]), files=files, **notes)


def _described(files: Mapping[str, HeaderFile | None]) -> dict[str, str | None]:
    """Return "DIGEST NUMBER" for each path, or None if it has no file.

    Paths to the same file share a number, since that matters to `#pragma once`.
    """
    numbers: dict[tuple[int, int], int] = {}
    return {
        path: file and f"{file.digest} {numbers.setdefault(file.identity, len(numbers))}"
        for path, file in files.items()
    }


def _is_on_disk(path: str) -> bool:
    return not path.startswith(SENTINEL_FOLDER)


def _signature(fd: int) -> tuple[int, int]:
    status = os.fstat(fd)
    return status.st_size, status.st_mtime_ns
