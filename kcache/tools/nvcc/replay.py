"""Replay lookups by the rules of gcc, nvcc's preprocessor, where they differ from NVRTC's.

Headers in the user's and the client's folders are tracked as for NVRTC. Each path that gcc tries in
its own folders, or in nvcc's, is a `system` lookup.
"""

import os
from collections.abc import Iterable, Iterator

from kcache.model.entry import ABSENT, SOURCE, Includes, Lookup
from kcache.model.request import IncludeContext, content_digest
from kcache.tools.includes.headers import HeaderFile, Read
from kcache.tools.includes.replay import Difference, Mismatch, Place, Replay
from kcache.util import text

_ROOT = "$CUDA"  # in place of the folder that nvcc is installed in, which may move


def portable(path: str, root: str) -> str:
    """Return the path with nvcc's installation folder, `root`, replaced by `$CUDA`."""
    inner = path.removeprefix(f"{root}/")
    return text.from_path(path if inner == path else f"{_ROOT}/{inner}")


class GccReplay(Replay):
    """A `Replay` by gcc's rules. `root` is CUDA's installation folder.

    It is "" if nvcc is not installed, and system headers are then assumed to be unchanged.
    """

    implied_endings = ()

    def __init__(self, context: IncludeContext, read: Read, read_system: Read, root: str) -> None:
        super().__init__(context, read, on_trust=not root)
        self._read_system = read_system
        self._root = root

    def leave_out(self, system_folders: Iterable[str]) -> list[str]:
        """Drop duplicates and system folders from the search path, as gcc does.

        gcc searches each folder once, and its own last. Return the system folders that the user
        named with -I.
        """
        system = set(map(_identity, system_folders))
        first = {_identity(folder): folder for folder in reversed(self.context.search)}
        folders = (folder for identity, folder in first.items() if identity not in system)
        self.search = tuple(sorted(folders, key=self.context.search.index))
        return [folder for folder in self.context.own_folders if _identity(folder) in system]

    def as_read(self, path: str, file: HeaderFile) -> HeaderFile:
        # gcc's `#pragma once` takes files with the same content and mtime for one file. And gcc
        # ends a line at a lone \r, so a file with \r\r\n is hashed as it is.
        identity = (file.modified, hash(file.raw)) if b"once" in file.raw else (-1, hash(path))
        digest = content_digest(file.raw) if b"\r\r\n" in file.raw else file.digest
        return file._replace(identity=identity, digest=digest)

    def places(self, kind: str, asker: Place, spelling: str) -> Iterator[tuple[str, int | None]]:
        for path, onward in super().places(kind, asker, spelling):
            yield path, 0 if onward is None and kind == "first" else onward

    def mismatches(self, includes: Includes) -> Iterator[Mismatch]:
        folders = (x.spelling for x in includes.lookups if x.kind == "system folder")
        # If the user names nvcc's own folder with -I, it is searched at that position. The lookups
        # can't tell whether the position matters, so only an entry that was built with exactly this
        # search path matches.
        if self.leave_out(map(self._local_path, folders)) and includes.condition("site") is None:
            yield Mismatch(Lookup("site", SOURCE, "", ABSENT), Difference.RELINKED, "search path")
        for mismatch in super().mismatches(includes):
            # A container with no nvcc may have some of CUDA's headers in a client's folder.
            is_in_toolkit = mismatch.path.startswith(self.context.toolkit_prefixes)
            if not (self.on_trust and is_in_toolkit and mismatch.problem is Difference.APPEARED):
                yield mismatch
        for lookup in () if self.on_trust else includes.lookups:
            if lookup.kind == "system":
                yield from self._system_mismatch(lookup, includes)

    def _system_mismatch(self, lookup: Lookup, includes: Includes) -> Iterator[Mismatch]:
        path = self._local_path(lookup.spelling)
        file = self.seen[path] = self._read_system(path)
        if lookup.found == ABSENT:
            if file:
                yield Mismatch(lookup, Difference.APPEARED, path)
        elif not file:
            yield Mismatch(lookup, Difference.MISSING, "")
        elif file.digest != includes.headers[lookup.found].digest:
            yield Mismatch(lookup, Difference.EDITED, path)

    def _local_path(self, spelling: str) -> str:
        """Return the local path for a spelling that `portable` made."""
        path = text.to_path(spelling)
        return self._root + path[len(_ROOT) :] if self._root and path.startswith(_ROOT) else path


def _identity(folder: str) -> object:
    try:
        status = os.stat(folder)
    except OSError:
        return folder
    return status.st_dev, status.st_ino
