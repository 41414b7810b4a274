"""Intercept NVRTC's file system calls, and record every path that it tries.

NVRTC gets each header from a snapshot in canonical form. So it compiles exactly the text that
is hashed, even if the file is saved meanwhile, and never meets a byte-order mark or UTF-16.
"""

import ctypes
import errno
import os
from collections.abc import Callable
from ctypes import CFUNCTYPE, c_char_p, c_int, c_long, c_size_t, c_void_p
from functools import partial
from typing import Any

from kcache.model.request import IncludeContext
from kcache.tools.includes.trace import SENTINEL_FOLDER, Trace
from kcache.tools.nvrtc.library import Nvrtc, interpose, libc
from kcache.util import text

_STATUS_BYTES = 120  # of a `struct stat`: all its fields, on x86-64 and on AArch64
_LOCKING_BY_CALLER = 2
_FOPEN = CFUNCTYPE(c_void_p, c_char_p, c_char_p, use_errno=True)


class NvrtcTracer:
    """Hooks NVRTC's file and clock calls, and records its file accesses in a `Trace`.

    Create one per library, then call `start` before each compile and `finish` after it.
    """

    def __init__(self, nvrtc: Nvrtc, scratch: str) -> None:
        self._scratch = os.fsencode(f"{scratch}/")
        self.start(Trace(IncludeContext()))
        for function in (libc.fopen, libc.fmemopen):
            function.restype = c_void_p
        self._set_locking = getattr(libc, "__fsetlocking", None)
        libc.ftell.restype = c_long
        self.seconds = 0  # what NVRTC is told the time is
        self._callbacks = {
            "fclose": CFUNCTYPE(c_int, c_void_p)(self._guarded(self._close, 0)),
            "time": CFUNCTYPE(c_long, ctypes.POINTER(c_long))(self._time),
        }
        for name in ("remove", "unlink"):
            hook = partial(self._delete, getattr(libc, name))
            self._callbacks[name] = CFUNCTYPE(c_int, c_char_p, use_errno=True)(hook)
        for suffix in ("", "64"):
            self._callbacks[f"fopen{suffix}"] = _FOPEN(self._guarded(self._open, None))
            # Libraries built against a glibc before 2.33 pass a version number first.
            for name, first in ((f"stat{suffix}", []), (f"__xstat{suffix}", [c_int])):
                if real := getattr(libc, name, None):
                    prototype = CFUNCTYPE(c_int, *first, c_char_p, c_void_p, use_errno=True)
                    self._callbacks[name] = prototype(self._guarded(partial(self._stat, real), -1))
        interpose(nvrtc.library, nvrtc.path, self._callbacks)

    def start(self, trace: Trace, precompiled: bytes = b"") -> None:
        """Record the next compile in `trace`. `precompiled` is the path of its PCH, if any."""
        self._trace = trace
        self._precompiled = precompiled
        self._statuses: dict[bytes, tuple[str, bytes]] = {}  # by name: its path, and libc's answer
        self._streams: dict[int, str] = {}  # open headers, innermost last
        self._buffers: dict[int, bytes] = {}  # kept alive while libc reads from them
        self._chain: set[str] = set()  # the paths that the current search may try next
        self._last = self._statted = ""

    def finish(self) -> None:
        """Count the headers that are still open as read, since a fatal error leaves them open."""
        self._trace.read.update(self._streams.values())

    def _guarded(self, hook: Callable[..., Any], failure: int | None) -> Callable[..., Any]:
        """Wrap a hook so that an exception fails the trace, and NVRTC gets `failure`."""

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
            if not path.startswith(SENTINEL_FOLDER):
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
        # Record the path now: NVRTC never reopens a guarded header whose inode it knows.
        if path != trace.context.origin and trace.snapshot(path):
            self._note(path)
        return 0

    def _open(self, name: bytes, mode: bytes) -> int | None:
        trace = self._trace
        if name == self._precompiled and mode.startswith(b"w"):
            trace.at_header_stop = trace.continued(trace.context)
            mode = b"r+b"  # don't truncate: ext4 flushes a truncated file to disk when it is closed
        if name == self._precompiled or name.startswith(self._scratch):
            return int(libc.fopen(name, mode) or 0)
        path = self._statuses[name][0] if name in self._statuses else trace.located(name)
        # system information, not a header
        if path.startswith(("/proc/", "/sys/")) and path != self._statted:
            return int(libc.fopen(name, mode) or 0)
        if mode not in (b"r", b"rb"):
            trace.failure = f"its options write {text.decode(name)}, which can't be cached"
            ctypes.set_errno(errno.EACCES)
            return None
        if path != self._statted and path not in trace.files:  # a search calls stat first
            trace.absolute.add(path)
            self._last = path
        file = trace.snapshot(path)
        if not file or path == trace.context.origin:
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
        """Delete a file for NVRTC, but only pretend to delete the PCH.

        NVRTC deletes a PCH before writing it, but ours is already open and empty.
        """
        return 0 if name == self._precompiled else real(name)

    def _close(self, stream: int) -> int:
        if path := self._streams.pop(stream, None):
            self._chain, self._last = set(), ""
            if libc.ftell(c_void_p(stream)) > 0:
                self._trace.read.add(path)
        return int(libc.fclose(c_void_p(stream)))

    def _note(self, path: str) -> None:
        """Record that NVRTC tried `path`.

        In the sentinel folder, that starts a search along the -I folders, whose later steps need no
        record. Any other path is recorded as a direct probe by the file that is being read.
        """
        trace = self._trace
        if path == self._last:
            return
        self._last = path
        if path.startswith(f"{SENTINEL_FOLDER}/"):
            spelling = path.removeprefix(f"{SENTINEL_FOLDER}/")
            if not spelling.endswith(".stdh") or spelling[:-5] not in trace.searched:
                trace.searched.add(spelling)
                self._chain = {
                    f"{folder}/{spelling}{extension}"
                    for folder in trace.context.search
                    for extension in ("", ".stdh")
                }
        elif path in self._chain:
            self._chain.discard(path)
        else:
            trace.direct.add((next(reversed(self._streams.values()), trace.context.origin), path))

    def _time(self, result: Any) -> int:
        if result:
            result[0] = self.seconds
        return self.seconds
