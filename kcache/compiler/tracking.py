"""Turn a trace, which is about paths, into lookups, which hold wherever the project is.

NVRTC remembers each (folder, spelling) that it has tried, so a repeated question leaves no
trace. An answer is therefore recorded for everyone who could have asked again unseen.
"""

import re
from collections import defaultdict
from collections.abc import Iterator

from kcache import options, text
from kcache.compiler.includes import Replay, folder_of, places, site_name
from kcache.compiler.tracer import Trace
from kcache.entry import ABSENT, SOURCE, Copy, Header, Includes, Kind, Lookup
from kcache.request import Request

_INCLUDE_NEXT = re.compile(rb'include_next[\s(]*[<"]([^>"\n]+)')
_ABSOLUTE_NAME = re.compile(rb'[<"](/[^>"\n]+)')


def derive(trace: Trace, request: Request) -> tuple[Includes, dict[int, Copy]]:
    """The includes of a compile, and copies of the user's headers among them."""
    record = _Record(trace)
    pre_included = options.values(request.options, "--pre-include")
    for spelling in pre_included:
        record.ask("absolute" if spelling.startswith("/") else "first", SOURCE, spelling)
    resolved_by_us = set(record.paths)
    for spelling in sorted(trace.searched):
        record.ask("search", SOURCE, spelling)
    for path in sorted((trace.absolute - resolved_by_us) | set(_spelled_absolute(trace, request))):
        if path.startswith("/"):
            record.ask("absolute", SOURCE, path)
    record.follow()
    if any(o.startswith("-Xcudafe") and not options.is_harmless(o) for o in request.options):
        record.ask("site", SOURCE, site_name(trace.site))  # it may add folders behind our back
    # The safety net. If the compiler looked somewhere for a reason that we can't name, then that
    # place has to stay as it is, and the entry holds for this very site alone.
    while unexplained := record.unexplained():
        record.ask("site", SOURCE, site_name(trace.site))
        record.ask("absolute", SOURCE, min(unexplained))
        record.follow()
    return record.finish()


def _spelled_absolute(trace: Trace, request: Request) -> Iterator[str]:
    """Absolute includes of files that were reached another way first, and so left no trace."""
    given = [request.source, *request.options, *dict(request.headers).values()]
    own = [trace.files[p] for p in trace.read if not p.startswith(trace.site.toolkit_prefixes)]
    for content in [*map(text.encode, given), *(file.raw for file in own if file)]:
        for name in map(text.decode, _ABSOLUTE_NAME.findall(content)):
            if name != trace.site.file and trace.files.get(name):
                yield name


class _Record:
    def __init__(self, trace: Trace) -> None:
        self.replay = Replay(trace.site, trace.snapshot)
        self.paths: dict[str, int] = {}
        self._trace = trace
        self._lookups: dict[tuple[Kind, int, str], int] = {}
        self._names: list[str] = []
        self._neighbours: dict[str, int] = {}
        self._unvisited = [(trace.site.file, SOURCE)]
        self._read_files = {file.identity for p in trace.read if (file := trace.files[p])}
        self._beside: dict[str, set[str]] = defaultdict(set)  # spellings by folder
        self._next: dict[str, set[str]] = defaultdict(set)  # spellings by asking file
        for asker, path in trace.direct:
            self._attribute(asker, path)

    def _attribute(self, asker: str, path: str) -> None:
        site = self._trace.site
        if path.endswith(".stdh") and (asker, path[:-5]) in self._trace.direct:
            return
        if not path.startswith("/"):  # from a string or an in-memory header, which have no folder
            if not site.file:
                self._beside[""].add(path)  # asked beside the source, should it become a file
        elif asker and path.startswith(f"{folder_of(asker)}/"):
            self._beside[folder_of(asker)].add(path[len(folder_of(asker)) + 1 :])
        elif asker != site.file and (homes := [f for f in site.search if path.startswith(f"{f}/")]):
            self._next[asker].update(path[len(home) + 1 :] for home in homes)

    def ask(self, kind: Kind, origin: int, spelling: str, origin_path: str = "") -> None:
        if (kind, origin, spelling) in self._lookups:
            return
        origin_name = self._names[origin] if origin != SOURCE else ""
        path = self.replay.find(kind, origin_path, spelling, origin_name)
        if path and path not in self.paths:
            self.paths[path] = len(self.paths)
            self._names.append(spelling)
            self._unvisited.append((path, self.paths[path]))
        self._lookups[kind, origin, spelling] = self.paths[path] if path else ABSENT

    def unexplained(self) -> set[str]:
        probed = {path for _, path in self._trace.direct if path.startswith("/")}
        return (probed | self._trace.read) - self.replay.seen.keys()

    def follow(self) -> None:
        """Ask what each file found so far may have asked."""
        trace = self._trace
        while self._unvisited:
            path, number = self._unvisited.pop(0)
            if number != SOURCE and path not in trace.read:
                continue
            folder = folder_of(path)
            if number == SOURCE or self._neighbours.setdefault(folder, number) == number:
                for spelling in sorted(self._beside[folder] | self._searched_in(folder)):
                    self.ask("beside", number, spelling, path)
            if number != SOURCE and (file := trace.files[path]):
                literal = _INCLUDE_NEXT.findall(file.raw) if b"include_next" in file.raw else []
                for spelling in sorted(self._next[path].union(map(text.decode, literal))):
                    self.ask("next", number, spelling, path)

    def _searched_in(self, folder: str) -> set[str]:
        """Spellings that a search tried in `folder`, which NVRTC then knows for its files too."""
        site = self._trace.site
        if folder not in site.search:
            return set()
        return {
            spelling
            for spelling in self._trace.searched
            if f"{folder}/{spelling}" in self._tried(spelling)
        }

    def _tried(self, spelling: str) -> Iterator[str]:
        for path in places(self._trace.site, "search", "", spelling):
            yield path
            if self.replay.at(path):
                return

    def finish(self) -> tuple[Includes, dict[int, Copy]]:
        trace = self._trace
        headers, copies = [], {}
        twins: dict[tuple[int, int], int] = {}
        for (path, number), name in zip(self.paths.items(), self._names, strict=True):
            file = trace.files[path]
            assert file is not None
            own = not path.startswith(trace.site.toolkit_prefixes)
            was_read = file.identity in self._read_files
            neighbour = self._neighbours[folder_of(path)] if path in trace.read else number
            twin = twins.setdefault(file.identity, number) if own else number
            headers.append(Header(name, file.digest if was_read else "", own, neighbour, twin))
            if own:
                content = text.canonical(file.raw, path) if was_read else b""
                copies[number] = Copy(path, text.decode(content))
        lookups = tuple(Lookup(*question, found) for question, found in self._lookups.items())
        return Includes(tuple(headers), lookups), copies
