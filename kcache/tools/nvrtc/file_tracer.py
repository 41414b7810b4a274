"""Stand between NVRTC and the file system, and note every place that it looks.

NVRTC gets each header from a snapshot in canonical form. So it compiles exactly the text that
is hashed, even if the file is saved meanwhile, and never meets a byte-order mark or UTF-16.
"""

import ctypes
import errno
import os
from collections.abc import Callable, Mapping
from ctypes import CFUNCTYPE, c_char_p, c_int, c_long, c_size_t, c_void_p
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from kcache.model.request import NO_FOLDER, Site
from kcache.support import text
from kcache.tools.includes import TOO_LARGE, File, read_header
from kcache.tools.nvrtc.interpose import interpose, libc
from kcache.tools.nvrtc.library import Nvrtc

# An empty folder that is put first in the search path. NVRTC tries it for every name that it
# searches for, which shows how each name was spelled.
BEACON = "/dev/null/kcache"
_STATUS_BYTES = 120  # of a `struct stat`: all its fields, on x86-64 and on AArch64
_LOCKING_BY_CALLER = 2
_PER_PROCESS = (
    *(f"/proc/self/{name}/" for name in ("fd", "cwd", "root")),
    *("/proc/thread-self/", "/dev/fd/", "/dev/stdin"),
)


NOTES = ("read", "searched", "direct", "absolute", "relative")  # the sets among a trace's fields


@dataclass
class Trace:
    """What one compile asked of the file system."""

    site: Site
    stand_ins: Mapping[str, str] | None = None  # if given, the only files outside the toolkit
    files: dict[str, File | None] = field(default_factory=dict)
    read: set[str] = field(default_factory=set)  # not merely probed
    searched: set[str] = field(default_factory=set)  # spellings that went down the search path
    direct: set[tuple[str, str]] = field(
        default_factory=set
    )  # all other probes: who asked, and where
    absolute: set[str] = field(default_factory=set)
    relative: set[str] = field(default_factory=set)  # paths that start at the working directory
    failure: str = ""  # why the compile is not the one that NVRTC would have done alone
    reliable: bool = True
    at_header_stop: "Trace | None" = None  # as it was when NVRTC wrote a precompiled header

    def continued(self, site: Site) -> "Trace":
        """A copy, for a source at `site` that starts with what has been traced."""
        origin = self.site.origin
        notes: dict[str, Any] = {name: set(getattr(self, name)) for name in NOTES}
        notes["direct"] = {(site.origin if by == origin else by, path) for by, path in self.direct}
        return replace(self, site=site, files=dict(self.files), **notes)

    def problem(self) -> str:
        """Why the compile can't stand. A file that is too large may still be probed for."""
        if large := [path for path in self.read if self.files[path] == TOO_LARGE]:
            return f"{large[0]} is larger than the limit of {text.MAX_BYTES >> 20} MiB"
        return self.failure

    def located(self, name: bytes) -> str:
        """The absolute form of a path that NVRTC asks for."""
        if (path := os.fsdecode(name)).startswith("/"):
            if path.startswith(_PER_PROCESS) and not self.site.origin.startswith(_PER_PROCESS):
                self.failure = f"{path} means another file in a worker than in the program"
            return path
        if self.site.cwd and not path.startswith("__nv_") and path != ".":  # NVRTC's own names
            self.relative.add(path)
        return self.in_cwd(path)

    def in_cwd(self, path: str) -> str:
        return f"{self.site.cwd or NO_FOLDER}/{path}"

    def real_path(self, path: str) -> str:
        if self.stand_ins is None or path.startswith(self.site.toolkit_prefixes):
            return path
        return self.stand_ins.get(path, BEACON)

    def snapshot(self, path: str) -> File | None:
        if path not in self.files:
            self.files[path] = read_header(self.real_path(path))
        return self.files[path]


class Tracer:
    """Install once for a library, then call `start` before each compile and `finish` after it."""

    def __init__(self, nvrtc: Nvrtc, scratch: str) -> None:
        self._scratch = os.fsencode(f"{scratch}/")
        self.start(Trace(Site()))
        for function in (libc.fopen, libc.fmemopen):
            function.restype = c_void_p
        self._set_locking = getattr(libc, "__fsetlocking", None)
        libc.ftell.restype = c_long
        self._callbacks = {
            "fclose": CFUNCTYPE(c_int, c_void_p)(self._guarded(self._close, 0)),
            "time": CFUNCTYPE(c_long, ctypes.POINTER(c_long))(_epoch),
        }
        for name in ("remove", "unlink"):
            hook = partial(self._delete, getattr(libc, name))
            self._callbacks[name] = CFUNCTYPE(c_int, c_char_p, use_errno=True)(hook)
        for suffix in ("", "64"):
            self._callbacks[f"fopen{suffix}"] = CFUNCTYPE(
                c_void_p, c_char_p, c_char_p, use_errno=True
            )(self._guarded(self._open, None))
            # Libraries built against a glibc before 2.33 pass a version number first.
            for name, first in ((f"stat{suffix}", []), (f"__xstat{suffix}", [c_int])):
                if real := getattr(libc, name, None):
                    self._callbacks[name] = CFUNCTYPE(
                        c_int, *first, c_char_p, c_void_p, use_errno=True
                    )(self._guarded(partial(self._stat, real), -1))
        interpose(nvrtc.library, nvrtc.path, self._callbacks)

    def start(self, trace: Trace, precompiled: bytes = b"") -> None:
        """`precompiled` is the path of a header that NVRTC is to read or write."""
        self._trace = trace
        self._precompiled = precompiled
        self._statuses: dict[bytes, tuple[str, bytes]] = {}  # by name: its path, and libc's answer
        self._streams: dict[int, str] = {}  # open headers, innermost last
        self._buffers: dict[int, bytes] = {}  # kept alive while libc reads from them
        self._chain: set[str] = set()  # where the current search may go on to
        self._last = self._statted = ""

    def finish(self) -> None:
        """A fatal error stops NVRTC in the middle of the headers that it has open."""
        self._trace.read.update(self._streams.values())

    def _guarded(self, hook: Callable[..., Any], failure: int | None) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            try:
                return hook(*arguments)
            except Exception as error:  # it can't be raised through C
                self._trace.failure = f"can't follow an include: {error}"
                return failure

        return call

    def _stat(self, real: Callable[..., int], *arguments: Any) -> int:
        *version, name, buffer = arguments
        if name not in self._statuses:
            if name == self._precompiled or name.startswith(self._scratch):
                return real(*version, name, c_void_p(buffer))
            path, status = self._trace.located(name), b""
            if not path.startswith(BEACON):
                real_path = os.fsencode(self._trace.real_path(path))
                if real(*version, real_path, c_void_p(buffer)) == 0:
                    status = ctypes.string_at(buffer, _STATUS_BYTES)
            self._statuses[name] = path, status
        (path, status), trace = self._statuses[name], self._trace
        self._statted = path
        if not status:
            if trace.files.setdefault(path, None):
                trace.reliable = False  # it was deleted during the compile
            ctypes.set_errno(errno.ENOENT)
            return -1
        ctypes.memmove(buffer, status, _STATUS_BYTES)
        # A guarded header that NVRTC knows by its inode is never opened again.
        if path != trace.site.origin and trace.snapshot(path):
            self._note(path)
        return 0

    def _open(self, name: bytes, mode: bytes) -> int | None:
        trace = self._trace
        if name == self._precompiled and mode.startswith(b"w"):
            trace.at_header_stop = trace.continued(trace.site)
            mode = b"r+b"  # ext4 would write a file that was truncated out to disk as it is closed
        if name == self._precompiled or name.startswith(self._scratch):
            return int(libc.fopen(name, mode) or 0)
        path = self._statuses[name][0] if name in self._statuses else trace.located(name)
        if path.startswith(("/proc/", "/sys/")) and path != self._statted:  # about the machine
            return int(libc.fopen(name, mode) or 0)
        if mode not in (b"r", b"rb"):
            trace.failure = f"its options write {text.decode(name)}, which can't be cached"
            ctypes.set_errno(errno.EACCES)
            return None
        if path != self._statted and path not in trace.files:  # a search calls stat first
            trace.absolute.add(path)
            self._last = path
        file = trace.snapshot(path)
        if not file or path == trace.site.origin:
            self._note(path)
        if not file:
            ctypes.set_errno(errno.ENOENT)
            return None
        content = file.content
        stream: int = libc.fmemopen(content, c_size_t(len(content)), b"r")
        if self._set_locking:  # NVRTC reads a character at a time
            self._set_locking(c_void_p(stream), _LOCKING_BY_CALLER)
        self._streams[stream] = self._last = path
        self._buffers[stream] = content
        if not content:
            trace.read.add(path)
        return stream

    def _delete(self, real: Callable[[bytes], int], name: bytes) -> int:
        """NVRTC deletes a precompiled header before it writes one, but ours is open and empty."""
        return 0 if name == self._precompiled else real(name)

    def _close(self, stream: int) -> int:
        if path := self._streams.pop(stream, None):
            self._chain, self._last = set(), ""
            if libc.ftell(c_void_p(stream)) > 0:
                self._trace.read.add(path)
        return int(libc.fclose(c_void_p(stream)))

    def _note(self, path: str) -> None:
        trace = self._trace
        if path == self._last:
            return
        self._last = path
        if path.startswith(f"{BEACON}/"):
            spelling = path.removeprefix(f"{BEACON}/")
            if not spelling.endswith(".stdh") or spelling[:-5] not in trace.searched:
                trace.searched.add(spelling)
                self._chain = {
                    f"{folder}/{spelling}{extension}"
                    for folder in trace.site.search
                    for extension in ("", ".stdh")
                }
        elif path in self._chain:
            self._chain.discard(path)
        else:
            trace.direct.add((next(reversed(self._streams.values()), trace.site.origin), path))


def _epoch(result: Any) -> int:
    """Hold the clock at zero, so that __DATE__ and __TIME__ are the same in every build."""
    if result:
        result[0] = 0
    return 0
