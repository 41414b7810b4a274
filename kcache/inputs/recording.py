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
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

from kcache.inputs import portable
from kcache.inputs.kernel import DEFAULT_TOOL, Recipe
from kcache.model import targets
from kcache.model.reasons import Verdict
from kcache.model.request import NO_FOLDER, Site, digest_of
from kcache.support import atomic, lockfile, text
from kcache.support.errors import KcacheError, UsageError
from kcache.tools import tool

log = logging.getLogger("kcache")

VERSION = 1

_MAX_BYTES = 1 << 30
HEADER = {"format": "kcache-recording", "version": VERSION}
_FIELDS: dict[str, type] = {
    **dict.fromkeys(("cupy", "name", "source", "emit", "file", "line", "line_name", "cwd"), str),
    **dict.fromkeys(("arch", "program", "verdict"), str),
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
        parsed = tool.named(DEFAULT_TOOL).parse(line.get("options", []))
        for option in parsed.options:
            if not tool.named(DEFAULT_TOOL).is_recordable(option):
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
        default_options=False,  # they were recorded with the rest
        default_folders=line.get("cupy_headers", False),
        own_target=line.get("arch", ""),
        verdict=_verdict(line),
    )


def _verdict(line: Line) -> Verdict:
    return Verdict(line.get("verdict", Verdict.COMPILED))


def _lines(path: str) -> list[Line]:
    try:
        data = text.read_regular(path, _MAX_BYTES)[0]
    except OSError as error:
        raise UsageError(f"can't read {path}: {error.strerror}") from None
    if not data.startswith(b'{"'):  # an editor has saved it in another encoding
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
        if not isinstance(line, dict) or line.get("format") != HEADER["format"]:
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
    if line.get("verdict", Verdict.COMPILED) not in list(Verdict):
        raise UsageError("'verdict' is malformed")
    return dict(line)


def identity(line: Line) -> str:
    """Equal for lines that differ only in their kernel's name."""
    return digest_of([("line", json.dumps(line | {"name": ""}, sort_keys=True))])


def encoded(line: Line) -> bytes:
    return json.dumps(line).encode() + b"\n"


@contextmanager
def exclusive(path: str) -> Iterator[IO[bytes]]:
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
    with exclusive(path):
        unique: dict[str, Line] = {}
        for line in sorted(_lines(path), key=lambda x: (x.get("name", ""), encoded(x))):
            unique.setdefault(identity(line), line)
        with atomic.replacing(path) as tidied:
            tidied.writelines(map(encoded, [HEADER, *unique.values()]))
    return sum("source" in line for line in unique.values())
