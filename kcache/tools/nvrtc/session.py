"""One NVRTC, with a tracer on it, and the one place where a job becomes its arguments."""

import os
from contextlib import suppress
from typing import NamedTuple

from kcache.model import targets
from kcache.model.request import NO_FOLDER, Request
from kcache.support import text
from kcache.tools import ptxas
from kcache.tools.nvrtc import options as nvrtc_options
from kcache.tools.nvrtc.file_tracer import Tracer
from kcache.tools.nvrtc.library import Nvrtc
from kcache.tools.trace import BEACON, Trace

# The second is of each #line, which NVRTC warns of even where it comes after the header.
_QUIET = ("--pch-messages=false", "--diag-suppress=20283")


class Result(NamedTuple):
    """One compile, with what it asked of the file system."""

    binary: bytes | None  # None if it failed
    lowered_names: dict[str, str]
    log: str  # as the user's options alone would give it
    report: str
    trace: Trace
    is_refused: bool
    ptx: bytes = b""  # if it was asked for beside a cubin


class Session:
    """Compiles one request at a time, and traces each."""

    def __init__(self, library: str, scratch: str) -> None:
        self.nvrtc = Nvrtc(library)
        self._tracer: Tracer | None = None
        with suppress(OSError):  # the self-check then fails
            self._tracer = Tracer(self.nvrtc, scratch)

    def compile(
        self,
        request: Request,
        source: str,
        trace: Trace,
        create: int | None = None,
        use: int | None = None,
    ) -> Result:
        """`create` and `use` are descriptors of a precompiled header, which nobody can swap."""
        header, extra = f"/proc/self/fd/{use if create is None else create}", []
        if (create, use) != (None, None):
            extra = [f"--{'use' if create is None else 'create'}-pch={header}", *_QUIET]
        if self._tracer:
            self._tracer.start(trace, header.encode())
        try:
            os.chdir(trace.site.cwd or "/")  # debug information spells relative paths from here
        except OSError:
            os.chdir("/")
        binary, lowered_names, log, is_refused, ptx = self.nvrtc.compile(
            source,
            text.from_path(trace.site.origin),
            [*self._options(request, trace), *extra],
            request.emit,
            request.name_expressions,
            request.headers,
        )
        if self._tracer:
            self._tracer.finish()
        log, report = ptxas.split_off_report(log, request.options)
        log = log.replace(f"{NO_FOLDER}/", "")
        return Result(binary, lowered_names, log, report, trace, is_refused, ptx)

    def _options(self, request: Request, trace: Trace) -> list[str]:
        options = [f"-I{text.from_path(folder)}" for folder in (BEACON, *trace.site.search)]
        options += request.options
        if request.arch != targets.DEFAULT:
            options.append(f"--gpu-architecture={request.arch}")
        if request.emit == "ltoir":
            options.append(nvrtc_options.LTO)
        if request.emit in ("cubin", targets.BOTH):
            options.append(ptxas.VERBOSE)
        if self.nvrtc.version >= (12, 9):
            options.append("--no-cache")
        return options
