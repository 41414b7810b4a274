"""Precompiled headers, shared through a folder by the workers that one process forks.

NVRTC uses one whatever has happened to its headers, so each is kept with the trace of its
making. That trace is checked before every use, and the trace of the compile goes on from it.
"""

import marshal
import os
import re
import time
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from kcache.model.request import Job, Site
from kcache.support.locks import locked
from kcache.tools.includes import File, Watch
from kcache.tools.nvrtc import leading_includes
from kcache.tools.nvrtc.file_tracer import BEACON, Trace
from kcache.tools.nvrtc.session import Result, Session

_SHELF_BYTES = 1 << 30
_KEPT_IN_MEMORY = 8
_NOTES = (
    "read",
    "searched",
    "direct",
    "absolute",
    "relative",
)  # the fields of a trace that are sets
_QUIET = "--pch-messages=false"


class _Header(NamedTuple):
    """A precompiled header, with what it was made from."""

    path: str  # empty if making it failed
    trace: Trace
    watch: Watch
    macros: frozenset[str]  # those that it defines
    late_macros: frozenset[str]  # those of the job's that it mentions


class Shelf:
    """Makes each header once for all workers, and compiles with it while it is fresh."""

    def __init__(self, session: Session, folder: str) -> None:
        self._session = session
        self._folder = folder
        self._known: dict[str, _Header] = {}

    def compile(self, job: Job, timeout: float) -> Result | None:
        """None on any doubt, so that a plain compile has the last word."""
        parts = leading_includes.split(job.request, job.hints)
        header = self._fresh_header(job, parts, timeout)
        if header is None or not header.path or _order_matters(parts, header):
            return None
        result = self._session.compile(
            replace(job.request, options=parts.options),
            parts.joined(job.site),
            _continued(header.trace, job.site),
            f"--use-pch={header.path}",
            _QUIET,
        )
        doubt = (
            "precompiled header" in result.log
            or (parts.deferred and parts.deferred in result.log)
            or _has_two_names(header.trace, result.trace)
        )
        return result if result.binary and not doubt else None

    def _fresh_header(
        self, job: Job, parts: leading_includes.Split, timeout: float
    ) -> _Header | None:
        group = leading_includes.group(job, parts)
        header = self._known.pop(group, None)
        if not _usable(header):
            stem = f"{self._folder}/{group}"
            try:
                with locked(f"{stem}.lock", timeout) as held:
                    header = _load(stem, job) if held else None
                    if held and not _usable(header):
                        self._make(job, parts, stem)
                        header = _load(stem, job)
            except OSError:  # such as a full disk
                return None
        if header:
            self._known = dict([*self._known.items(), (group, header)][-_KEPT_IN_MEMORY:])
        return header

    def _make(self, job: Job, parts: leading_includes.Split, stem: str) -> None:
        self._make_room()
        path = f"{stem}-{time.monotonic_ns()}.pch"  # a worker may still be using an older one
        request = replace(job.request, options=parts.options, name_expressions=())
        made = self._session.compile(
            request, parts.prefix, Trace(job.site), f"--create-pch={path}", _QUIET
        )
        trace = made.trace
        # A warning in a header would be lost on those who use the result.
        usable = (
            made.binary
            and not made.log
            and trace.reliable
            and not trace.problem()
            and os.path.exists(path)
        )
        files = {name: file and tuple(file) for name, file in trace.files.items()}
        notes = {name: getattr(trace, name) for name in _NOTES}
        with open(f"{stem}.new", "wb") as file:
            marshal.dump((path if usable else "", trace.site.origin, files, notes), file)
        os.replace(f"{stem}.new", f"{stem}.trace")

    def _make_room(self) -> None:
        with suppress(FileNotFoundError):  # another worker is doing the same
            files = [file for file in os.scandir(self._folder) if not file.name.endswith(".lock")]
            room = _SHELF_BYTES
            for file in sorted(files, key=lambda file: -file.stat().st_mtime):
                room -= file.stat().st_size
                if room < 0:
                    os.unlink(file)


def _usable(header: _Header | None) -> bool:
    return bool(
        header and header.watch.holds() and (not header.path or os.path.exists(header.path))
    )


def _load(stem: str, job: Job) -> _Header | None:
    site = job.site
    try:
        with open(f"{stem}.trace", "rb") as stream:
            path, source, rows, notes = marshal.loads(stream.read())
    except FileNotFoundError:
        return None
    files = {name: row and File(*row) for name, row in rows.items()}
    trace = Trace(site._replace(file=source), files=files, **notes)
    content = b"\n".join(files[name].raw for name in trace.read)
    macros = frozenset(map(bytes.decode, re.findall(rb"define\s+(\w+)", content)))
    late_macros = frozenset(m for m in job.hints.late_macros if m.encode() in content)
    on_disk = {name: file for name, file in files.items() if _is_on_disk(name)}
    return _Header(path, trace, Watch(on_disk, site), macros, late_macros)


def _is_on_disk(name: str) -> bool:
    return not name.startswith(BEACON)


def _has_two_names(made: Trace, used: Trace) -> bool:
    """Whether a precompiled file was also reached through a link.

    `#pragma once` knows a file by its inode, but a precompiled header only by folder and name.
    A header in memory has the inode of its namesake in the working directory.
    """
    precompiled = {file.identity for file in made.files.values() if file}
    first: dict[tuple[int, int], str] = {}
    for path, file in used.files.items():
        if file and file.identity in precompiled:
            other = first.setdefault(file.identity, path)
            if other != path and _in_real_folder(other) != _in_real_folder(path):
                return True
    return False


def _in_real_folder(path: str) -> tuple[str, str]:
    folder, name = os.path.split(path)
    return os.path.realpath(folder), name


def _order_matters(parts: leading_includes.Split, header: _Header) -> bool:
    """Whether the includes may mean something else where `parts` has moved them."""
    if not parts.hoisted_over and not parts.deferred:
        return False
    toolkit = header.trace.site.toolkit_prefixes
    return bool(
        parts.hoisted_over & header.macros
        or parts.deferred in header.late_macros
        or not all(path.startswith(toolkit) for path in header.trace.read)
    )


def _continued(trace: Trace, site: Site) -> Trace:
    direct = {
        (site.origin if asker == trace.site.origin else asker, path) for asker, path in trace.direct
    }
    notes: dict[str, Any] = {name: set(getattr(trace, name)) for name in _NOTES}
    notes["direct"] = direct
    return Trace(site, files=dict(trace.files), **notes)
