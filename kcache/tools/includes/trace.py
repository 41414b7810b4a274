"""What one compile asked of the file system, and the snapshots that it got in answer."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from kcache.model.request import NO_FOLDER, IncludeContext
from kcache.tools.includes.replay import TOO_LARGE, HeaderFile, folder_of, read_header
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
    """What one compile asked of the file system."""

    context: IncludeContext
    substitutes: Mapping[str, str] | None = None  # if given, the only files outside the toolkit
    may_search_cwd: bool = True  # or a relative path can only come from a relative folder
    files: dict[str, HeaderFile | None] = field(default_factory=dict)
    read: set[str] = field(default_factory=set)  # not merely probed
    searched: set[str] = field(default_factory=set)  # spellings that went down the search path
    direct: set[tuple[str, str]] = field(default_factory=set)  # other probes: who asked, and where
    probed: set[str] = field(default_factory=set)  # any more that need a lookup to explain them
    absolute: set[str] = field(default_factory=set)
    relative: set[str] = field(default_factory=set)  # paths that start at the working directory
    failure: str = ""  # why the compile is not the one that the compiler would have done alone
    reliable: bool = True
    at_header_stop: "Trace | None" = None  # as it was when NVRTC wrote a precompiled header

    def continued(self, context: IncludeContext) -> "Trace":
        """A copy, for a source at `site` that starts with what has been traced."""
        origin = self.context.origin
        notes: dict[str, Any] = {name: set(getattr(self, name)) for name in NOTES}
        notes["direct"] = {
            (context.origin if by == origin else by, path) for by, path in self.direct
        }
        return replace(self, context=context, files=dict(self.files), **notes)

    def problem(self) -> str:
        """Why the compile can't stand. A file that is too large may still be probed for."""
        if large := [path for path in self.read if self.files[path] == TOO_LARGE]:
            return f"{large[0]} is larger than the limit of {text.MAX_BYTES >> 20} MiB"
        return self.failure

    def located(self, name: bytes) -> str:
        """The absolute form of a path that NVRTC asks for."""
        path = os.fsdecode(name)
        if path.startswith(_PER_PROCESS) and not self.context.origin.startswith(_PER_PROCESS):
            self.failure = f"{path} means another file in a worker than in the program"
        if path.startswith("__nv_") or path == ".":  # NVRTC's own names
            return self.in_cwd(path)
        is_relative = not path.startswith("/")
        if is_relative and self.context.cwd and self.may_search_cwd:
            self.relative.add(path)
        if path == self.context.shown_origin and not self.context.origin.startswith(NO_FOLDER):
            return self.context.origin
        for spelled, absolute in self._spelled_folders:
            if path.startswith(spelled) and (spelled or is_relative):
                return absolute + path[len(spelled) :]
        return self.in_cwd(path) if is_relative else path

    @cached
    def _spelled_folders(self) -> list[tuple[str, str]]:
        """How the compiler spells each of the site's folders, with its path. Longest first."""
        context = self.context
        pairs = {
            context.spelled(each).removesuffix("/") + "/": f"{each}/" for each in context.search
        }
        if not context.origin.startswith(NO_FOLDER):
            name = context.shown_origin
            pairs[name[: name.rfind("/") + 1]] = f"{folder_of(context.origin)}/"
        differing = (pair for pair in pairs.items() if pair[0] != pair[1])
        return sorted(differing, key=lambda pair: -len(pair[0]))

    def in_cwd(self, path: str) -> str:
        return f"{self.context.cwd or NO_FOLDER}/{path}"

    def real_path(self, path: str) -> str:
        if self.substitutes is None or path.startswith(self.context.toolkit_prefixes):
            return path
        return self.substitutes.get(path, SENTINEL_FOLDER)

    def snapshot(self, path: str) -> HeaderFile | None:
        if path not in self.files:
            self.files[path] = read_header(self.real_path(path))
        return self.files[path]
