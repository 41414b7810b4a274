"""Whether an entry's includes still hold, with what was learned kept for the next entry."""

import os
from collections.abc import Mapping
from functools import cache

from kcache.model.entry import Entry, Lookup
from kcache.model.request import Compiler, Job, Site
from kcache.tools import tool
from kcache.tools.includes import conditions
from kcache.tools.includes.replay import File, Replay, Watch, folder_of, read_header


class Checker:
    """Decides whether includes still hold. Reads each toolkit header once in its life."""

    def __init__(self) -> None:
        self._toolkit: dict[str, File | None] = {}
        self._conditions: dict[str, tuple[Lookup, ...]] = {}  # by the digest of the includes
        self._is_folder = cache(os.path.isdir)
        self._watches: dict[object, Watch] = {}

    def forget(self) -> None:
        self._toolkit.clear()
        self._watches.clear()
        self._is_folder.cache_clear()

    def read_once(self, path: str) -> File | None:
        if path not in self._toolkit:  # most places are in folders that are not even there
            self._toolkit[path] = read_header(path) if self._is_folder(folder_of(path)) else None
        return self._toolkit[path]

    def replay(
        self, compiler: Compiler, site: Site, stand_ins: Mapping[str, str] | None = None
    ) -> Replay:
        """`stand_ins`, if given, are the files to read for all of the user's headers."""
        prefixes = site.toolkit_prefixes

        def read(path: str) -> File | None:
            if path.startswith(prefixes):
                return self.read_once(path)
            return read_header(path if stand_ins is None else stand_ins.get(path, ""))

        return tool.named(compiler.tool).replay(compiler, site, read, self.read_once)

    def check(self, entry: Entry, job: Job) -> Watch | None:
        """A watch on the match, or None if there is no match."""
        digest, compiler, site = entry.includes_digest, job.compiler, job.site
        if digest not in self._conditions:
            self._conditions[digest] = conditions.of(entry.inputs.includes)
        if not all(conditions.holds(condition, site) for condition in self._conditions[digest]):
            return None
        # The path is left out for NVRTC, which has no headers of its own.
        place = site.tool and compiler.path
        key = (digest, place, compiler.missing, folder_of(site.origin), site.search, site.cwd)
        watch = self._watches.get(key)
        if watch is None or not watch.holds():
            replay = self.replay(compiler, site)
            if any(replay.mismatches(entry.inputs.includes)):
                return None
            if len(self._watches) > 256:
                self._watches.clear()
            watch = self._watches[key] = Watch(replay.seen, site)
        return watch
