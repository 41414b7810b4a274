"""The record of one compile's file accesses, with a snapshot of each header that it found."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from kcache.model.request import NO_FOLDER, IncludeContext
from kcache.tools.includes.headers import TOO_LARGE, HeaderFile, folder_of, read_header
from kcache.util import text
from kcache.util.cached import cached

# An empty folder that is put first in the search path. The compiler tries it for every name that
# it searches for, which shows how each name was spelled.
SENTINEL_FOLDER = "/dev/null/kcache"
_PER_PROCESS = (
    *(f"/proc/self/{name}/" for name in ("fd", "cwd", "root")),
    *("/proc/thread-self/", "/dev/fd/", "/dev/stdin"),
)


NOTES = ("read", "searched", "direct", "absolute", "relative")  # the sets among a trace's fields


@dataclass
class Trace:
    """The paths that one compile probed and read, and the content that it was given."""

    context: IncludeContext
    substitutes: Mapping[str, str] | None = None  # see `real_path`
    may_search_cwd: bool = True  # if False, only a relative -I folder gives a relative path
    files: dict[str, HeaderFile | None] = field(default_factory=dict)
    read: set[str] = field(default_factory=set)  # not merely probed
    searched: set[str] = field(default_factory=set)  # spellings that went down the search path
    direct: set[tuple[str, str]] = field(default_factory=set)  # other probes: (includer, path)
    probed: set[str] = field(default_factory=set)  # further paths that a lookup has to explain
    absolute: set[str] = field(default_factory=set)  # paths that were opened with no search
    relative: set[str] = field(default_factory=set)  # paths that start at the working directory
    failure: str = ""  # why the traced compile differs from what the compiler would do alone
    reliable: bool = True  # False if a header was deleted during the compile
    at_header_stop: "Trace | None" = None  # this trace when NVRTC wrote a precompiled header

    def continued(self, context: IncludeContext) -> "Trace":
        """Return a copy to go on tracing with, as if the source in `context` had made it."""
        old, new = self.context.origin, context.origin
        notes: dict[str, Any] = {name: set(getattr(self, name)) for name in NOTES}
        notes["direct"] = {(new if asker == old else asker, path) for asker, path in self.direct}
        return replace(self, context=context, files=dict(self.files), **notes)

    def problem(self) -> str:
        """Return why the compile's result is invalid, or "".

        A file that is too large is a problem only if it was read, not if it was merely probed.
        """
        if large := [path for path in self.read if self.files[path] == TOO_LARGE]:
            return f"{large[0]} is larger than the limit of {text.MAX_BYTES >> 20} MiB"
        return self.failure

    def texts(self) -> list[bytes]:
        """Return the bytes of each header that was read."""
        return [file.raw for path in self.read if (file := self.files.get(path))]

    def located(self, name: bytes) -> str:
        """Return the absolute form of a path that the compiler asks for.

        Also add a path that may start at the working directory to `relative`, and set `failure` for
        one that means another file in each process, such as /dev/stdin.
        """
        path = os.fsdecode(name)
        if path.startswith(_PER_PROCESS) and not self.context.origin.startswith(_PER_PROCESS):
            self.failure = f"{path} means another file in a worker than in the program"
        if path.startswith("__nv_") or path == ".":  # NVRTC's own names
            return self.in_cwd(path)
        is_relative = not path.startswith("/")
        if is_relative and self.context.cwd and self.may_search_cwd:
            self.relative.add(path)
        if path == self.context.display_name and not self.context.origin.startswith(NO_FOLDER):
            return self.context.origin
        for spelled, absolute in self._spelled_folders:
            if path.startswith(spelled) and (spelled or is_relative):
                return absolute + path[len(spelled) :]
        return self.in_cwd(path) if is_relative else path

    @cached
    def _spelled_folders(self) -> list[tuple[str, str]]:
        """The (spelling, absolute path) of each folder where the two differ, longest first."""
        context = self.context
        pairs = {context.spelled(f).removesuffix("/") + "/": f"{f}/" for f in context.search}
        if not context.origin.startswith(NO_FOLDER):
            name = context.display_name
            pairs[name[: name.rfind("/") + 1]] = f"{folder_of(context.origin)}/"
        differing = (pair for pair in pairs.items() if pair[0] != pair[1])
        return sorted(differing, key=lambda pair: -len(pair[0]))

    def in_cwd(self, path: str) -> str:
        return f"{self.context.cwd or NO_FOLDER}/{path}"

    def real_path(self, path: str) -> str:
        """Return the file to read when the compiler asks for `path`: normally `path` itself.

        `verify` sets `substitutes` to recompile from an entry's copies of the user's headers. A
        path outside the toolkit and installed packages then gives its substitute. If it has none,
        it gives a path that does not exist, so that today's files can't affect the compile.
        """
        if self.substitutes is None or path.startswith(self.context.toolkit_prefixes):
            return path
        return self.substitutes.get(path, SENTINEL_FOLDER)

    def snapshot(self, path: str) -> HeaderFile | None:
        """Return the header at `real_path(path)`, or None if no readable regular file is there.

        Return TOO_LARGE for a file over the size limit. Each path is read only once, so a compile
        sees one version.
        """
        if path not in self.files:
            self.files[path] = read_header(
                self.real_path(path), path.startswith(self.context.toolkit_prefixes)
            )
        return self.files[path]
