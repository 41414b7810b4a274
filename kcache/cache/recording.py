"""A recording: the requests that a program made, as JSON lines.

    {"format": "kcache-recording", "version": 1}
    {"cupy": "14.2.0"}                      one for each CuPy that recorded into it
    {"name": ..., "source": ..., ...}       one for each request; empty fields are left out

Processes append whole lines under a lock, and `tidy` sorts them afterwards.
"""

import json
import logging
import os
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import IO, Any

from kcache import atomic, locks, options, targets, text
from kcache.cache import portable
from kcache.cache.kernel import Recipe
from kcache.errors import KcacheError, UsageError
from kcache.request import Job, Site, digest_of

log = logging.getLogger("kcache")

VERSION = 1

_MAX_BYTES = 1 << 30
_HEADER = {"format": "kcache-recording", "version": VERSION}
_FIELDS: dict[str, type] = {
    **dict.fromkeys(("cupy", "name", "source", "emit", "file", "line", "line_name", "cwd"), str),
    **dict.fromkeys(("options", "name_expressions", "include"), list),
    "headers": dict,
    "cupy_headers": bool,
}

Line = dict[str, Any]


def is_recording(path: str) -> bool:
    try:
        start = text.read_regular(path, 255)[0]
    except (OSError, ValueError):
        return False
    return (
        path.endswith(".jsonl") or b"kcache-recording" in start.replace(b"\0", b"").split(b"\n")[0]
    )


def read(path: str) -> tuple[list[Recipe], set[str]]:
    """Its kernels, and the versions of CuPy that it was recorded with."""
    try:
        lines = _parse(text.read_regular(path, _MAX_BYTES)[0], path)
    except OSError as error:
        raise UsageError(f"can't read {path}: {error.strerror}") from None
    missing: set[str] = set()
    recipes = [_recipe(line, path, missing) for line in lines if "source" in line]
    for name in sorted(missing):
        log.warning("%s needs %s, which is not installed here; -I can stand in", path, name)
    if not recipes:
        raise UsageError(f"{path} holds no kernels")
    return recipes, {line["cupy"] for line in lines if "cupy" in line}


def _recipe(line: Line, path: str, missing: set[str]) -> Recipe:
    def place(recorded: str) -> str:
        found = recorded and portable.decode(recorded, os.path.dirname(path))
        if found is None:
            missing.add(recorded.partition("/")[0])
        return found or ""

    name = line.get("name", "kernel")
    try:
        parsed = options.parse(line.get("options", []))
        for option in parsed.options:
            if not options.is_harmless(option):
                raise UsageError(f"a recording may not pass {option}, which could write files")
        if parsed.folders or parsed.target:
            raise UsageError("a recording's options name no folder and no target")
    except UsageError as error:
        raise UsageError(f"{path}: {name}: {error}") from None
    search = tuple(filter(None, map(place, line.get("include", []))))
    file, cwd, line_path = (place(line.get(key, "")) for key in ("file", "cwd", "line"))
    return Recipe(
        line["source"],
        Site(
            file,
            search,
            (),
            cwd or os.path.dirname(path),
            re.sub('["\n]', "", line_path or line.get("line_name", "")),
        ),
        name,
        parsed.options,
        tuple(line.get("name_expressions", [])),
        line.get("headers", {}),
        line.get("emit"),
        cupy_options=False,  # they were recorded with the rest
        cupy_folders=line.get("cupy_headers", False),
    )


def _parse(data: bytes, path: str) -> list[Line]:
    if len(data) > _MAX_BYTES:
        raise UsageError(f"{path} is larger than the limit of {_MAX_BYTES >> 30} GiB")
    if not data.startswith(b'{"'):  # an editor has been at it
        data = text.canonical(data, path)
    rows = data.split(b"\n")
    lines: list[Line] = []
    for number, row in enumerate(rows, 1):
        try:
            if row.strip():
                lines.append(_checked(json.loads(row), is_first=not lines))
        except (ValueError, RecursionError):
            if number < len(rows) or not lines:
                problem = f"line {number} is not JSON" if lines else "not a kcache recording"
                raise UsageError(f"{path}: {problem}") from None
            log.warning("%s: the last line was cut short, and is left out", path)
        except UsageError as error:
            raise UsageError(f"{path}: line {number}: {error}") from None
    return lines[1:]


def _checked(line: Any, is_first: bool) -> Line:
    if is_first:
        if not isinstance(line, dict) or line.get("format") != _HEADER["format"]:
            raise UsageError("not a kcache recording")
        if line.get("version") != VERSION:
            raise UsageError(
                f"this kcache reads version {VERSION}, not {line.get('version')!r}; upgrade it"
            )
    elif not isinstance(line, dict) or not isinstance(line.get("source", line.get("cupy")), str):
        raise UsageError("not a kernel's record")
    for key, kind in _FIELDS.items():
        value = line.get(key, kind())
        items = value.values() if isinstance(value, dict) else value if kind is list else ()
        if not isinstance(value, kind) or not all(isinstance(item, str) for item in items):
            raise UsageError(f"{key!r} is malformed")
    if line.get("emit", "cubin") not in targets.EMITS:
        raise UsageError("'emit' is malformed")
    return dict(line)


def _identity(line: Line) -> str:
    return digest_of([("line", json.dumps(line | {"name": ""}, sort_keys=True))])


def _encoded(line: Line) -> bytes:
    return json.dumps(line).encode() + b"\n"


@contextmanager
def _exclusive(path: str) -> Iterator[IO[bytes]]:
    try:
        with locks.locked(path, 30), open(path, "ab+") as file:
            yield file
    except OSError as error:
        raise KcacheError(f"can't write the recording {path}: {error.strerror}") from None


def tidy(path: str) -> int:
    """Create the file, or sort it and drop what repeats. Returns the number of kernels."""
    if os.path.exists(path) and not os.path.isfile(path):
        raise UsageError(f"{path} is not a file")
    with _exclusive(path) as file:
        file.seek(0)
        unique: dict[str, Line] = {}
        for line in sorted(
            _parse(file.read(), path), key=lambda x: (x.get("name", ""), _encoded(x))
        ):
            unique.setdefault(_identity(line), line)
        with atomic.replacing(path) as tidied:
            tidied.writelines(map(_encoded, [_HEADER, *unique.values()]))
    return sum("source" in line for line in unique.values())


class Recorder:
    """Appends to a file that `tidy` has prepared."""

    def __init__(self, path: str, cupy_version: Callable[[], str]) -> None:
        self._path = path
        self._cupy_version = cupy_version
        self._lock = threading.Lock()
        self._jobs: set[tuple[str, Site]] = set()
        self._warned: set[str] = set()
        self._recorded: set[str] = set()
        self._last_read = (0, b"")  # where the last line that we saw starts, and that line

    def add(self, job: Job) -> None:
        with self._lock:
            if (job.request.digest, job.site) in self._jobs:
                return
            self._jobs.add((job.request.digest, job.site))
            if risky := [o for o in job.request.options if not options.is_harmless(o)]:
                self._warn(f"{job.name} is not recorded: a recording may not pass {risky[0]}")
                return
            lines = [{"cupy": self._cupy_version()}, self._line(job)]
            with _exclusive(self._path) as file:
                self._catch_up(file)
                file.writelines(_encoded(x) for x in lines if _identity(x) not in self._recorded)

    def _catch_up(self, file: IO[bytes]) -> None:
        offset, row = self._last_read
        file.seek(offset)
        if file.read(len(row)) != row:  # tidied since
            file.seek(0)
        while row := file.readline():
            offset = file.tell() - len(row)
            if not row.endswith(b"\n"):  # its writer was killed
                file.truncate(offset)
                break
            self._recorded.add(_identity(json.loads(row)))
            self._last_read = (offset, row)
        if not file.seek(0, os.SEEK_END):
            file.write(_encoded(_HEADER))

    def _line(self, job: Job) -> Line:
        request, site = job.request, job.site
        for path in options.values(request.options, "--pre-include"):
            if path.startswith("/"):
                self._warn(f"the recording holds the absolute path {path}; use -I and its name")
        if request.paths:
            self._warn(
                "paths are inputs under -G and -lineinfo, so warm where the program will run"
            )
        home = os.path.dirname(self._path)
        line = {
            "name": job.name,
            "options": list(request.options),
            "emit": request.emit if request.emit != "cubin" else "",
            "name_expressions": list(request.name_expressions),
            "cupy_headers": bool(site.toolkit),
            "include": list(filter(None, map(self._portable, site.own_folders))),
            "file": site.file and self._portable(site.file),
            "cwd": site.cwd and portable.encode(site.cwd, home),
            "line": site.line.startswith("/") and self._portable(site.line),
            "line_name": not site.line.startswith("/") and site.line,
            "headers": dict(request.headers),
        }
        return {key: value for key, value in line.items() if value} | {"source": request.source}

    def _portable(self, path: str) -> str | None:
        if not (encoded := portable.encode(path, os.path.dirname(self._path))):
            self._warn(
                f"{path} is left out of the recording, being neither beside it nor in a package;"
                " if headers are there, give `kcache warm` their folder with -I"
            )
        return encoded

    def _warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            log.warning("%s", message)
