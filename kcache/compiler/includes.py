"""Ask an entry's lookups again, at today's site, without a compiler."""

import os
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from typing import NamedTuple

from kcache import text
from kcache.entry import ABSENT, SOURCE, Includes, Kind, Lookup
from kcache.errors import UsageError
from kcache.request import Site, content_digest


class File(NamedTuple):
    """A header as it is on disk."""

    raw: bytes
    identity: tuple[int, int]
    digest: str  # of its canonical text


def read_header(path: str) -> File | None:
    """None where the compiler would find nothing."""
    try:
        raw, identity = text.read_regular(path)
    except OSError:
        return None
    try:
        return File(raw, identity, content_digest(text.canonical(raw, path)))
    except UsageError:
        return File(raw, identity, "unreadable")


def folder_of(path: str) -> str:
    return path.rpartition("/")[0]


def site_name(site: Site) -> str:
    return "\n".join((folder_of(site.file), site.cwd, *site.search))


def places(
    site: Site, kind: Kind, origin: str, spelling: str, origin_name: str = ""
) -> Iterator[str]:
    """The paths that NVRTC tries, in order, for the file at `origin` that was asked for by name."""
    if kind == "absolute":
        yield spelling
    folders = () if kind in ("absolute", "site") else site.search
    if kind == "first":
        folders = (site.cwd, *folders)
    elif kind == "beside" and origin:
        folders = (folder_of(origin), *folders)
    elif kind == "next" and (home := origin.removesuffix(f"/{origin_name}")) in folders:
        folders = folders[folders.index(home) + 1 :]
    has_extension = "." in spelling.rpartition("/")[2]
    for folder in folders:
        yield f"{folder}/{spelling}"
        if not has_extension:
            yield f"{folder}/{spelling}.stdh"


class Mismatch(NamedTuple):
    lookup: Lookup
    problem: str  # appeared, missing, edited, or relinked for a change among links and folders
    path: str  # what the lookup finds today
    hidden: str = ""  # a later place that still has the expected text


class Replay:
    """One pass over an include set. `seen` holds every place that it looked at."""

    def __init__(self, site: Site, read: Callable[[str], File | None] = read_header) -> None:
        self.seen: dict[str, File | None] = {}
        self._site = site
        self._read = read

    def at(self, path: str) -> File | None:
        if path not in self.seen:
            self.seen[path] = self._read(path)
        return self.seen[path]

    def find(self, kind: Kind, origin: str, spelling: str, origin_name: str = "") -> str:
        """The path that a lookup gives, or an empty string."""
        return next(filter(self.at, places(self._site, kind, origin, spelling, origin_name)), "")

    def mismatches(self, includes: Includes) -> Iterator[Mismatch]:
        paths = {SOURCE: self._site.file}
        twins: dict[tuple[int, int], int] = {}
        for lookup in includes.lookups:
            kind, origin, spelling, number = lookup
            if origin not in paths:
                continue  # that file is gone, which has been reported
            if kind == "site" and spelling != site_name(self._site):
                yield Mismatch(lookup, "relinked", "search path")
            asker = includes.headers[origin].name if origin != SOURCE else ""
            path = self.find(kind, paths[origin], spelling, asker)
            file = self.seen[path] if path else None
            if number == ABSENT:
                if file:
                    yield Mismatch(lookup, "appeared", path)
                continue
            if file is None:
                yield Mismatch(lookup, "missing", "")
                continue
            header = includes.headers[number]
            if header.digest not in ("", file.digest):
                tried = places(self._site, kind, paths[origin], spelling, asker)
                alike = (p for p in tried if (f := self.at(p)) and f.digest == header.digest)
                yield Mismatch(lookup, "edited", path, next(alike, ""))
                paths.setdefault(number, path)
            elif (
                paths.setdefault(number, path) != path
                or folder_of(paths.get(header.neighbour, path)) != folder_of(path)
                or (header.own and twins.setdefault(file.identity, number) != header.twin)
            ):
                yield Mismatch(lookup, "relinked", path)


class Watch:
    """The user's places that a match rests on, for checking it again cheaply."""

    def __init__(self, seen: Mapping[str, File | None], site: Site) -> None:
        toolkit = site.toolkit_prefixes
        own = {path: file for path, file in seen.items() if not path.startswith(toolkit)}
        self._files = [(path, (file.raw, file.identity)) for path, file in own.items() if file]
        empty = {path for path, file in own.items() if not file}
        self._not_files = {path for path in empty if os.access(path, os.F_OK)}
        self._absent = {_first_gap(path) for path in empty - self._not_files}

    def holds(self) -> bool:
        # Contents, never timestamps: they can be kept, and they lag on network file systems.
        try:
            unchanged = all(text.read_regular(path) == known for path, known in self._files)
        except OSError:
            return False
        appeared = any(os.access(path, os.F_OK) for path in self._absent)
        return unchanged and not appeared and not any(map(read_header, self._not_files))


def _first_gap(path: str) -> str:
    """The highest missing folder on the way to `path`: one check stands for all below it."""
    while (parent := folder_of(path)) and not os.access(parent, os.F_OK):
        path = parent
    return path


class Checker:
    """Decides whether includes still hold. Reads each toolkit header once in its life."""

    def __init__(self) -> None:
        self._toolkit: dict[str, File | None] = {}
        self._is_folder = cache(os.path.isdir)
        self._watches: dict[tuple[str, str, tuple[str, ...], str], Watch] = {}

    def replay(self, site: Site, stand_ins: Mapping[str, str] | None = None) -> Replay:
        """`stand_ins`, if given, are the files to read for all of the user's headers."""
        prefixes = site.toolkit_prefixes

        def read(path: str) -> File | None:
            if not path.startswith(prefixes):
                return read_header(path if stand_ins is None else stand_ins.get(path, ""))
            if path not in self._toolkit:  # most places are in folders that are not even there
                self._toolkit[path] = (
                    read_header(path) if self._is_folder(folder_of(path)) else None
                )
            return self._toolkit[path]

        return Replay(site, read)

    def check(self, digest: str, includes: Callable[[], Includes], site: Site) -> Watch | None:
        """A watch on the match, or None if there is no match."""
        key = (digest, folder_of(site.file) if site.file else "-", site.search, site.cwd)
        watch = self._watches.get(key)
        if watch is None or not watch.holds():
            replay = self.replay(site)
            if any(replay.mismatches(includes())):
                return None
            if len(self._watches) > 256:
                self._watches.clear()
            watch = self._watches[key] = Watch(replay.seen, site)
        return watch
