"""Turn a trace, which has absolute paths, into lookups, which stay valid if the project moves.

A preprocessor remembers each (folder, spelling) that it has tried, and the path of each guarded
header that it has read, so a repeated include leaves no trace. A lookup is therefore recorded for
every file that could have repeated the include unseen.
"""

import os
import re
from collections import defaultdict
from collections.abc import Iterator

from kcache.model.entry import ABSENT, SOURCE, Copy, Header, Includes, Lookup
from kcache.model.request import Request
from kcache.tools.includes import conditions
from kcache.tools.includes.headers import HeaderFile, folder_of
from kcache.tools.includes.replay import NOWHERE, Place, Replay, SameFiles
from kcache.tools.includes.trace import Trace
from kcache.util import text
from kcache.util.cached import cached

_INCLUDE_NEXT = re.compile(rb'include_next[\s(]*[<"]([^>"\n]+)')
# An #include_next whose header name, or the directive itself, is in a macro, so the text does not
# say what it includes.
_HIDDEN_INCLUDE_NEXT = re.compile(rb'include_next(?![\s(]*[<"])|(?:define|-D).*include_next')
_COMPUTED_INCLUDE = re.compile(rb'(?:(?:#|%:)[ \t]*include\w*+|has_include\w*+)[\s(]*+[^<"]')
_ABSOLUTE_NAME = re.compile(rb'[<"](/[^>"\n]+)')


def _users_texts(trace: Trace, request: Request) -> Iterator[bytes]:
    yield from map(text.encode, [request.source, *request.options, *dict(request.headers).values()])
    for path in trace.read:
        if not path.startswith(trace.context.toolkit_prefixes) and (file := trace.files[path]):
            yield file.content


def _spliced(content: bytes) -> bytes:
    """Join the lines that end in a backslash, as the preprocessor does."""
    return content.replace(b"\\\n", b"")


class LookupRecorder:
    """Works out the lookups of one compile from its trace.

    Call `ask` for each lookup that is known directly, then `follow`, then `finish`.
    """

    def __init__(self, trace: Trace, request: Request, replay: Replay) -> None:
        """`replay` has the compiler's search rules, and must read the trace's snapshots."""
        self.replay = replay
        self.explained: set[str] = set()  # probed paths that need no lookup
        self._trace = trace
        self._written = _spliced(b"\n".join(_users_texts(trace, request)))
        self.has_computed_include = self.mentions(_COMPUTED_INCLUDE)
        self._numbers: dict[Place, int] = {}  # the number of each header
        self._lookups: dict[tuple[str, int, str], int] = {}
        self._names: list[str] = []
        self._first_in_folder: dict[str, int] = {}
        self._unvisited = [(Place(trace.context.origin), SOURCE)]
        self._read_files = {self._file(path).identity for path in trace.read if trace.files[path]}
        self._beside: dict[str, set[str]] = defaultdict(set)  # spellings by folder
        self._next: dict[str, set[str]] = defaultdict(set)  # spellings by asking file
        for asker, path in trace.direct:
            self._attribute(asker, path)
        # The file that included a relative path may be an in-memory header, which a trace never
        # shows. So try every split of the path into a folder and a spelling.
        for path in trace.relative:
            for cut in (0, *(slash.end() for slash in re.finditer("/", path))):
                self._beside[folder_of(trace.in_cwd(path[:cut]))].add(path[cut:])
        is_hidden = b"include_next" in self._written and self.mentions(_HIDDEN_INCLUDE_NEXT)
        for path in trace.read:
            self._next[path] |= self._written_after_include_next(path, is_hidden)

    def _file(self, path: str) -> HeaderFile:
        file = self._trace.files[path]
        assert file is not None
        return self.replay.as_read(path, file)

    def _attribute(self, asker: str, path: str) -> None:
        """Note the quoted include or #include_next by which file `asker` may have tried `path`."""
        if path.endswith(".stdh") and (asker, path[:-5]) in self._trace.direct:
            return
        if path.startswith(f"{folder_of(asker)}/"):
            self._beside[folder_of(asker)].add(path[len(folder_of(asker)) + 1 :])
        elif asker != self._trace.context.origin:
            self._next[asker].update(self._spellings_of(path))

    def _spellings_of(self, path: str) -> Iterator[str]:
        """Yield `path` relative to each -I folder above it: the include names that lead to it."""
        prefixes = (f"{folder}/" for folder in self._trace.context.search)
        return (path.removeprefix(prefix) for prefix in prefixes if path.startswith(prefix))

    def _written_after_include_next(self, path: str, is_hidden: bool) -> set[str]:
        """Return the names that the header at `path` may give to #include_next.

        `is_hidden` means that the user's code has an #include_next behind a macro. Any name in the
        trace is then possible for one of the user's headers.
        """
        trace, file = self._trace, self._trace.files[path]
        is_own = not path.startswith(trace.context.toolkit_prefixes)
        if is_hidden and is_own:
            return trace.searched.union(*map(self._spellings_of, trace.files))
        if not file or not (is_own or b"include_next" in file.raw):
            return set()
        return set(map(os.fsdecode, _INCLUDE_NEXT.findall(_spliced(file.content))))

    def mentions(self, pattern: bytes | re.Pattern[bytes]) -> bool:
        """Return whether the user's source, options or headers match the pattern."""
        return bool(re.search(pattern, self._written))

    def absolute_names(self) -> set[str]:
        """Return the traced paths that the user's code spells out in full.

        An absolute include leaves no trace if its file was reached another way first.
        """
        names, trace = map(os.fsdecode, _ABSOLUTE_NAME.findall(self._written)), self._trace
        return {name for name in names if name != trace.context.origin and name in trace.files}

    def ask(self, kind: str, origin: int, spelling: str, asker: Place = NOWHERE) -> None:
        """Look up the name `spelling`, record the result, and queue a new header for `follow`.

        `kind` is a kind of `Lookup`. `origin` is the including header's number, or SOURCE, and
        `asker` is where that file was found.
        """
        if (kind, origin, spelling) in self._lookups:
            return
        place = self.replay.find(kind, asker, spelling)
        # How a header was found matters only to its #include_next.
        header = place if self._next.get(place.path) else Place(place.path)
        if place.path and header not in self._numbers:
            self._numbers[header] = len(self._numbers)
            self._names.append(text.from_path(spelling))
            self._unvisited.append((place, self._numbers[header]))
        self._lookups[kind, origin, spelling] = self._numbers.get(header, ABSENT)

    def tie_to_context(self) -> None:
        """Make the entry valid only with this source folder, working directory and -I folders."""
        self.ask("site", SOURCE, conditions.fact("site", self._trace.context))

    def _unexplained(self) -> set[str]:
        probed = self._trace.probed.union(path for _, path in self._trace.direct)
        return (probed - self.explained | self._trace.read) - self.replay.seen.keys()

    def follow(self) -> None:
        """Record the lookups that the source, and each header that it leads to, may have made."""
        while self._unvisited:
            place, number = self._unvisited.pop(0)
            if number != SOURCE and place.path not in self._trace.read:
                continue
            folder = folder_of(place.path)
            if number == SOURCE or self._first_in_folder.setdefault(folder, number) == number:
                untraced = self._searched_in(folder) | self._traced_below(folder)
                for spelling in sorted(self._beside[folder] | untraced):
                    self.ask("beside", number, spelling, place)
            for spelling in sorted(self._next[place.path]) if number != SOURCE else ():
                self.ask(place.onward_kind, number, spelling, place)
                if place.onward is None:  # also search from the start, in case it was <name>
                    self.ask("search", SOURCE, spelling)

    def _searched_in(self, folder: str) -> set[str]:
        """Return the include names that a search along the -I folders tried in `folder`.

        NVRTC remembers them, so a quoted include by a file in that folder leaves no trace.
        """
        trace = self._trace
        if folder not in trace.context.search:
            return set()
        onward = {spelling for spellings in self._next.values() for spelling in spellings}
        searched = {name for name in trace.searched if f"{folder}/{name}" in self._tried(name)}
        return searched | {name for name in onward if f"{folder}/{name}" in trace.files}

    def _traced_below(self, folder: str) -> set[str]:
        """Return the traced paths below `folder` that the user's code may name, relative to it.

        A file in `folder` may have tried one again with no trace, whether it holds a header or
        nothing. A toolkit's folder gives none.
        """
        if f"{folder}/".startswith(self._trace.context.toolkit_prefixes):
            return set()
        below = (path for path in self._trace.files if path.startswith(f"{folder}/"))
        spellings = (path[len(folder) + 1 :] for path in below)
        return {spelling for spelling in spellings if self._may_be_written(os.fsencode(spelling))}

    def _may_be_written(self, spelling: bytes) -> bool:
        if not self.has_computed_include:
            return b'"%s"' % spelling in self._written
        return self._words.issuperset(re.findall(rb"\w+", spelling))

    @cached
    def _words(self) -> set[bytes]:
        return {word[0] for word in re.finditer(rb"\w+", self._written)}

    def _tried(self, spelling: str) -> Iterator[str]:
        """Yield the paths that a search for `spelling` tries, up to the first that exists."""
        for path, _ in self.replay.places("search", NOWHERE, spelling):
            yield path
            if self.replay.at(path):
                return

    def finish(self) -> tuple[Includes, dict[int, Copy]]:
        """Return the includes, and copies of the user's headers among them by header number."""
        trace, same_files = self._trace, SameFiles()
        # If the compiler probed a path that no lookup explains, play safe: record that path as an
        # absolute lookup, and make the entry valid only in this include context.
        while unexplained := self._unexplained():
            self.tie_to_context()
            self.ask("absolute", SOURCE, min(unexplained))
            self.follow()
        headers, copies = [], {}
        for ((path, _), number), name in zip(self._numbers.items(), self._names, strict=True):
            file = self._file(path)
            own = not path.startswith(trace.context.toolkit_prefixes)
            was_read = file.identity in self._read_files
            same_folder = self._first_in_folder[folder_of(path)] if path in trace.read else number
            same_file = same_files.of(number, file, own)
            digest = file.digest if was_read else ""
            headers.append(Header(name, digest, own, same_folder, same_file))
            if own:
                copies[number] = Copy(path, text.decode(file.content if was_read else b""))
        lookups = tuple(
            Lookup(kind, origin, text.from_path(spelling), found)
            for (kind, origin, spelling), found in self._lookups.items()
        )
        return Includes(tuple(headers), lookups), copies
