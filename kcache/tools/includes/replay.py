"""Repeat an entry's header lookups in the caller's include context, without a compiler."""

from collections.abc import Iterator
from enum import Enum, auto
from typing import NamedTuple

from kcache.model.entry import ABSENT, SOURCE, Includes, Lookup
from kcache.model.request import IncludeContext
from kcache.tools.includes import conditions
from kcache.tools.includes.headers import HeaderFile, Read, folder_of, read_header
from kcache.util import text


class Place(NamedTuple):
    """The path of a header, and the position in the search path where it was found."""

    path: str
    onward: int | None = None  # index of the search folder where its #include_next starts, if any

    @property
    def onward_kind(self) -> str:
        """The kind of lookup that #include_next makes in the header found here."""
        return "restart" if self.onward is None else "next"


NOWHERE = Place("")
_FOUND_IN = "found in"  # a kind of `Lookup`


class SameFiles:
    """Finds the headers that are one file under several paths, as `#pragma once` would.

    Two toolkit headers are never matched with each other.
    """

    def __init__(self) -> None:
        self._first: dict[tuple[int, int], int] = {}
        self._first_own: dict[tuple[int, int], int] = {}

    def of(self, number: int, file: HeaderFile, own: bool) -> int:
        """Register header `number`, and return the first number that the same file has.

        `own` is true for a user's header. A toolkit header is compared only with the user's.
        """
        first = self._first.setdefault(file.identity, number)
        if own:
            self._first_own.setdefault(file.identity, number)
        return first if own else min(number, self._first_own.get(file.identity, number))


class Difference(Enum):
    """How a lookup's answer has changed."""

    APPEARED = auto()
    MISSING = auto()
    EDITED = auto()
    RENAMED = auto()  # the source has another name, and the result depends on it
    RESPELLED = auto()  # another condition fails, mostly on how the caller wrote a path
    RELINKED = auto()  # the same text, reached through other links or folders


class Mismatch(NamedTuple):
    """A lookup whose answer is no longer the recorded one."""

    lookup: Lookup
    problem: Difference
    path: str  # what is found now, or ""; for a condition, the new name, "search path" or ""
    hidden: str = ""  # a path later in the search, now shadowed, that has the expected text


def _unmet(condition: Lookup, context: IncludeContext) -> Mismatch:
    if condition.kind == "site":
        return Mismatch(condition, Difference.RELINKED, "search path")
    if condition.kind.endswith(("name", "called")):
        return Mismatch(condition, Difference.RENAMED, conditions.fact(condition.kind, context))
    return Mismatch(condition, Difference.RESPELLED, "")


class Replay:
    """Repeats an entry's lookups by NVRTC's rules. `seen` holds what was at each path tried.

    Set `on_trust` if the compiler is not installed. A missing header is then a mismatch only if it
    is the user's, since the compiler's headers may be gone too.
    """

    implied_endings: tuple[str, ...] = (".stdh",)  # also tried for a name with no extension

    def __init__(
        self, context: IncludeContext, read: Read = read_header, on_trust: bool = False
    ) -> None:
        self.seen: dict[str, HeaderFile | None] = {}
        self.context = context
        self.search = context.search  # the folders that the compiler really searches
        self.on_trust = on_trust
        self._read = read

    def at(self, path: str) -> HeaderFile | None:
        if path not in self.seen:
            self.seen[path] = self._read(path)
        return self.seen[path]

    def as_read(self, path: str, file: HeaderFile) -> HeaderFile:
        """Return `file` unchanged. gcc's replay overrides this to adjust identity and digest."""
        return file

    def places(self, kind: str, asker: Place, spelling: str) -> Iterator[tuple[str, int | None]]:
        """Yield each path that the preprocessor tries for the name `spelling`, in order.

        Each comes with its `Place.onward`. `kind` is a kind of `Lookup`, and `asker` is the file
        with the include.
        """
        if kind == "absolute":
            yield spelling, None
        folders: list[tuple[str, int | None]] = []
        if kind in ("first", "cwd") and self.context.cwd:
            folders.append((self.context.cwd, None))
        elif kind in ("beside", "restart"):
            folders.append((folder_of(asker.path), 0))
        if kind in ("search", "beside", "next", "restart", "first"):
            start = (asker.onward or 0) if kind == "next" else 0
            folders += [(folder, n + 1) for n, folder in enumerate(self.search) if n >= start]
        endings = () if "." in spelling.rpartition("/")[2] else self.implied_endings
        for folder, onward in folders:
            yield f"{folder}/{spelling}", onward
            for ending in endings:
                yield f"{folder}/{spelling}{ending}", onward

    def find(self, kind: str, asker: Place, spelling: str) -> Place:
        for path, onward in self.places(kind, asker, spelling):
            if self.at(path):
                return Place(path, onward)
        return NOWHERE

    def _include_folder(self, place: Place) -> str:
        """Return the -I folder that led to `place`, as the caller spelled it, or "" if none did."""
        folder = self.search[place.onward - 1] if place.onward else ""
        return text.from_path(self.context.spelled(folder))

    def with_header_folders(self, includes: Includes) -> Includes:
        """Return the includes plus a "found in" lookup for each header whose path may be shown.

        The same text in another folder has another `__FILE__`, even under the same -I options.
        """
        kinds = {condition.kind for condition in conditions.of(includes)}
        if not any(kind.endswith(("own folders", "package folders")) for kind in kinds):
            return includes
        found, added = {SOURCE: Place(self.context.origin)}, []
        packages = tuple(f"{folder}/" for folder in self.context.packages)
        for kind, origin, spelling, number in includes.lookups:
            if number == ABSENT or number in found or origin not in found:
                continue
            place = found[number] = self.find(kind, found[origin], text.to_path(spelling))
            if place.path.startswith(packages):
                condition = "package folders"
            elif includes.headers[number].own:
                condition = "own folders"
            else:
                continue
            # The new lookup applies to the same callers as the condition on the header's folders.
            prefix = "" if condition in kinds else conditions.SHOWN
            if prefix + condition in kinds:
                folder = self._include_folder(place)
                added.append(Lookup(prefix + _FOUND_IN, number, folder, ABSENT))
        return Includes(includes.headers, (*includes.lookups, *added))

    def mismatches(self, includes: Includes) -> Iterator[Mismatch]:
        context, same_files = self.context, SameFiles()
        found = {SOURCE: Place(context.origin)}
        onward = {x.origin: x.kind for x in includes.lookups if x.kind in ("next", "restart")}
        for condition in conditions.of(includes):
            if not conditions.holds(condition, context):
                yield _unmet(condition, context)
        for lookup in includes.lookups:
            kind, origin, spelling, number = lookup
            if origin not in found:
                continue  # the including file is gone, which is already reported
            if kind == "system":
                continue  # only nvcc has these, and its replay checks them
            if kind.endswith(_FOUND_IN):
                applies = kind == _FOUND_IN or context.is_native
                if applies and self._include_folder(found[origin]) != spelling:
                    yield Mismatch(lookup, Difference.RELINKED, found[origin].path)
                continue
            spelling = text.to_path(spelling)
            place = self.find(kind, found[origin], spelling)
            file = self.seen[place.path] if place.path else None
            if number == ABSENT:
                if file:
                    yield Mismatch(lookup, Difference.APPEARED, place.path)
                continue
            if file is None:
                if includes.headers[number].own or not self.on_trust:
                    yield Mismatch(lookup, Difference.MISSING, "")
                continue
            file = self.as_read(place.path, file)
            header, first = includes.headers[number], found.setdefault(number, place)
            if header.digest not in ("", file.digest):
                tried = (path for path, _ in self.places(kind, found[origin], spelling))
                alike = (p for p in tried if (f := self.at(p)) and f.digest == header.digest)
                yield Mismatch(lookup, Difference.EDITED, place.path, next(alike, ""))
            elif (
                first.path != place.path
                or folder_of(found.get(header.same_folder, place).path) != folder_of(place.path)
                or same_files.of(number, file, header.own) != header.same_file
                or (number in onward and (first, onward[number]) != (place, place.onward_kind))
            ):
                yield Mismatch(lookup, Difference.RELINKED, place.path)
