"""Whether an entry's includes still hold, with what was learned kept for the next entry."""

import os
from collections.abc import Callable, Mapping
from functools import cache

from kcache.model.entry import Includes
from kcache.model.request import Site
from kcache.tools.includes import File, Replay, Watch, folder_of, read_header


class Checker:
    """Decides whether includes still hold. Reads each toolkit header once in its life."""

    def __init__(self) -> None:
        self._toolkit: dict[str, File | None] = {}
        self._needs_name: dict[str, bool] = {}  # by the digest of the includes
        self._is_folder = cache(os.path.isdir)
        self._watches: dict[tuple[str, str, tuple[str, ...], str], Watch] = {}

    def forget(self) -> None:
        self._toolkit.clear()
        self._watches.clear()
        self._is_folder.cache_clear()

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
        if digest not in self._needs_name:
            self._needs_name[digest] = includes().condition("name") is not None
        origin = site.origin if self._needs_name[digest] else folder_of(site.origin)
        key = (digest, origin, site.search, site.cwd)
        watch = self._watches.get(key)
        if watch is None or not watch.holds():
            replay = self.replay(site)
            if any(replay.mismatches(includes())):
                return None
            if len(self._watches) > 256:
                self._watches.clear()
            watch = self._watches[key] = Watch(replay.seen, site)
        return watch
