"""A recording: the requests that a program made, as JSON lines.

    {"format": "kcache-recording", "version": 1}
    {"cupy": "14.2.0"}                      one for each CuPy that recorded into it
    {"name": ..., "source": ..., ...}       one for each request; empty fields are left out

Processes append whole lines under a lock, and `tidy` sorts them afterwards.
"""

import io
import json
import logging
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import IO, Any

from kcache.clients.cupy.installation import Toolchain
from kcache.inputs import portable
from kcache.inputs.kernel import Recipe
from kcache.model import targets
from kcache.model.request import NO_FOLDER, Job, Site, digest_of
from kcache.support import atomic, lockfile, text
from kcache.support.errors import KcacheError, UsageError
from kcache.tools.nvrtc import options

log = logging.getLogger("kcache")

VERSION = 1

_MAX_BYTES = 1 << 30
_HEADER = {"format": "kcache-recording", "version": VERSION}
_FIELDS: dict[str, type] = {
    **dict.fromkeys(("cupy", "name", "source", "emit", "file", "line", "line_name", "cwd"), str),
    **dict.fromkeys(("arch", "program"), str),
    **dict.fromkeys(("options", "name_expressions", "include"), list),
    "headers": dict,
    "cupy_headers": bool,
}

Line = dict[str, Any]


def is_recording(path: str) -> bool:
    try:
        start = text.read_regular(path, 256, start_only=True)[0]
    except (OSError, ValueError):
        return False
    return (
        path.endswith(".jsonl") or b"kcache-recording" in start.replace(b"\0", b"").split(b"\n")[0]
    )


def read(path: str) -> tuple[list[Recipe], set[str]]:
    """Its kernels, and the versions of CuPy that it was recorded with."""
    lines = _lines(path)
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
            if not options.is_recordable(option):
                raise UsageError(f"a recording may not pass {option}, which could write files")
        if parsed.folders or parsed.targets:
            raise UsageError("a recording's options name no folder and no target")
    except UsageError as error:
        raise UsageError(f"{path}: {name}: {error}") from None
    search = tuple(filter(None, map(place, line.get("include", []))))
    file, cwd, line_path = (place(line.get(key, "")) for key in ("file", "cwd", "line"))
    program = line.get("program", "")
    return Recipe(
        line["source"],
        Site(
            file,
            search,
            (),
            cwd or os.path.dirname(path),
            re.sub('["\n]', "", line_path or line.get("line_name", "")),
            place(program) if "/" in program else program and f"{NO_FOLDER}/{program}",
        ),
        name,
        parsed.options,
        tuple(line.get("name_expressions", [])),
        line.get("headers", {}),
        line.get("emit"),
        cupy_options=False,  # they were recorded with the rest
        cupy_folders=line.get("cupy_headers", False),
        own_target=line.get("arch", ""),
    )


def _lines(path: str) -> list[Line]:
    try:
        data = text.read_regular(path, _MAX_BYTES)[0]
    except OSError as error:
        raise UsageError(f"can't read {path}: {error.strerror}") from None
    if not data.startswith(b'{"'):  # an editor has been at it
        data = text.canonical(data, path)
    lines: list[Line] = []
    for number, row in enumerate(io.BytesIO(data), 1):
        try:
            if row.strip():
                lines.append(_checked(json.loads(row), is_first=not lines))
        except (ValueError, RecursionError):
            if row.endswith(b"\n") or not lines:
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
        keys = value if isinstance(value, dict) else ()
        text.checked(value if isinstance(value, str) else "".join([*keys, *items]), repr(key))
    if line.get("emit", "cubin") not in targets.EMITS:
        raise UsageError("'emit' is malformed")
    if not re.fullmatch(r"(sm_[0-9]{2,3}[af])?", line.get("arch", "")):
        raise UsageError("'arch' is malformed")
    return dict(line)


def _identity(line: Line) -> str:
    return digest_of([("line", json.dumps(line | {"name": ""}, sort_keys=True))])


def _encoded(line: Line) -> bytes:
    return json.dumps(line).encode() + b"\n"


@contextmanager
def _exclusive(path: str) -> Iterator[IO[bytes]]:
    folder, name = os.path.split(os.path.realpath(path))
    try:
        with lockfile.exclusive(f"{folder}/.{name[:200]}.lock"), open(path, "ab+") as file:
            yield file
    except OSError as error:
        raise KcacheError(f"can't write the recording {path}: {error.strerror}") from None


def tidy(path: str) -> int:
    """Create the file, or sort it and drop what repeats. Returns the number of kernels."""
    if os.path.exists(path) and not os.path.isfile(path):
        raise UsageError(f"{path} is not a file")
    with _exclusive(path):
        unique: dict[str, Line] = {}
        for line in sorted(_lines(path), key=lambda x: (x.get("name", ""), _encoded(x))):
            unique.setdefault(_identity(line), line)
        with atomic.replacing(path) as tidied:
            tidied.writelines(map(_encoded, [_HEADER, *unique.values()]))
    return sum("source" in line for line in unique.values())


class Recorder:
    """Appends to a file that `tidy` has prepared."""

    def __init__(self, path: str, toolchain: Callable[[], Toolchain]) -> None:
        self._path = path
        self._toolchain = toolchain
        self._jobs: set[tuple[str, Site]] = set()
        self._warned: set[str] = set()
        self._recorded: set[str] = set()
        self._last_read = (0, b"")  # where the last line that we saw starts, and that line

    def add(self, job: Job) -> None:
        if (job.request.digest, job.site) in self._jobs:
            return
        if risky := [o for o in job.request.options if not options.is_recordable(o)]:
            self._warn(f"{job.name} is not recorded: a recording may not pass {risky[0]}")
            return
        lines = [{"cupy": self._toolchain().cupy}, self._line(job)]
        with _exclusive(self._path) as file:  # which keeps this process's threads apart too
            self._catch_up(file)
            file.writelines(_encoded(x) for x in lines if _identity(x) not in self._recorded)
        self._jobs.add((job.request.digest, job.site))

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
        has_defaults, folders = self._folders(job)
        place = partial(self._portable, is_input=bool(request.paths))
        line = {
            "name": job.name,
            "options": list(request.options),
            "emit": request.emit if request.emit != "cubin" else "",
            "arch": targets.suffix(request.arch) and f"sm_{request.arch.partition('_')[2]}",
            "name_expressions": list(request.name_expressions),
            "cupy_headers": has_defaults,
            "include": list(filter(None, map(place, folders))),
            "file": site.file and place(site.file),
            "program": self._program(job),
            "cwd": site.cwd and place(site.cwd, is_wanted=False),
            "line": site.line.startswith("/") and place(site.line),
            "line_name": not site.line.startswith("/") and site.line,
            "headers": dict(request.headers),
        }
        return {key: value for key, value in line.items() if value} | {"source": request.source}

    def _folders(self, job: Job) -> tuple[bool, tuple[str, ...]]:
        """Whether RawModule's folders surround the others, and those others."""
        toolchain, site = self._toolchain(), job.site
        inner = site.search[len(toolchain.before) : len(site.search) - len(toolchain.after)]
        if site.toolkit and site.search == (*toolchain.before, *inner, *toolchain.after):
            return True, inner
        if job.request.paths:  # then the exact list is an input
            return False, site.search
        return bool(site.toolkit), site.own_folders

    def _program(self, job: Job) -> str | None:
        """The name that its caller gave a string, where that can make a difference."""
        name = job.site.name
        if name.startswith(f"{NO_FOLDER}/"):
            matters = job.request.paths or job.request.is_relocatable
            return os.path.basename(name) if matters else ""
        return name and self._portable(name, bool(job.request.paths), is_wanted=False)

    def _portable(self, path: str, is_input: bool, is_wanted: bool = True) -> str | None:
        """A path that is an input must come back as the same text, if only in the same place."""
        home = os.path.dirname(self._path)
        encoded = portable.encode(path, home)
        if is_input and not (encoded and portable.decode(encoded, home) == path):
            return path
        if not encoded and is_wanted and path not in self._toolchain().folders:
            self._warn(
                f"{path} is left out of the recording, being neither beside it nor in a package;"
                " if headers are there, give `kcache warm` their folder with -I"
            )
        return encoded

    def _warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            log.warning("%s", message)
