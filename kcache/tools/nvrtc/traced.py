"""NVRTC with a tracer installed. This is the one place that turns a request into its arguments."""

import os
from contextlib import suppress
from typing import NamedTuple

from kcache.model import targets
from kcache.model.request import NO_FOLDER, Request
from kcache.tools import ptxas
from kcache.tools.includes.trace import SENTINEL_FOLDER, Trace
from kcache.tools.nvrtc import options as nvrtc_options
from kcache.tools.nvrtc.library import Nvrtc
from kcache.tools.nvrtc.tracer import NvrtcTracer
from kcache.tools.observed_library import captured
from kcache.util import text

# Silence the messages that a PCH causes. 20283 is a warning about each #line, which NVRTC gives
# even for one that comes after the precompiled part.
_QUIET = ("--pch-messages=false", "--diag-suppress=20283")


class CompileResult(NamedTuple):
    """The result of one compile, with the trace of its file accesses."""

    binary: bytes | None  # None if it failed
    lowered_names: dict[str, str]
    log: str  # as the user's options alone would give it
    report: str
    trace: Trace
    has_source_error: bool
    ptx: bytes = b""  # if it was asked for beside a cubin
    stdout: str = ""
    stderr: str = ""


class TracedNvrtc:
    """Compiles one request at a time, and traces each."""

    def __init__(self, nvrtc: Nvrtc, scratch: str) -> None:
        self.nvrtc = nvrtc
        self._tracer: NvrtcTracer | None = None
        with suppress(OSError):  # the self-test then fails
            self._tracer = NvrtcTracer(self.nvrtc, scratch)

    def set_clock(self, seconds: int) -> None:
        """Set the time that `__DATE__` and `__TIME__` show in later compiles."""
        if self._tracer:
            self._tracer.seconds = seconds

    def compile(
        self,
        request: Request,
        source: str,
        trace: Trace,
        create: int | None = None,
        use: int | None = None,
        has_sentinel: bool = True,
    ) -> CompileResult:
        """Compile `source` in place of the request's own, and record file accesses in `trace`.

        `create` or `use` is the PCH to write or read. It is a descriptor, so that nobody can swap
        the file. `has_sentinel` puts an empty -I folder first, which shows the trace each name that
        is searched for.
        """
        context, header = trace.context, f"/proc/self/fd/{use if create is None else create}"
        folders = (SENTINEL_FOLDER, *context.search) if has_sentinel else context.search
        options = [f"-I{text.from_path(context.spelled(folder))}" for folder in folders]
        options += self._options(request)
        if (create, use) != (None, None):
            options += [f"--{'use' if create is None else 'create'}-pch={header}", *_QUIET]
        trace.may_search_cwd = bool(request.headers) or nvrtc_options.may_use_cwd(request.options)
        if self._tracer:
            self._tracer.start(trace, header.encode())
        cwd = context.spelled_from or context.cwd
        _enter(cwd)
        # A short name would start a search in the working directory, and could include itself.
        path = context.origin if context.origin.startswith(NO_FOLDER) else context.display_name
        name = text.from_path(path)
        with captured(1) as stdout, captured(2) as stderr:
            binary, lowered, log, has_source_error, ptx = self.nvrtc.compile(
                source, name, options, request.emit, request.name_expressions, request.headers
            )
            printed = stdout(), stderr()
        if self._tracer:
            self._tracer.finish()
        if request.paths and cwd and not _is_cwd(cwd):
            trace.failure = f"debug information holds the working directory, and {cwd} is missing"
        log, report = ptxas.split_off_report(log, request.options)
        log = log.replace(f"{NO_FOLDER}/", "")
        return CompileResult(binary, lowered, log, report, trace, has_source_error, ptx, *printed)

    def _options(self, request: Request) -> list[str]:
        options = list(request.options)
        if request.arch != targets.DEFAULT:
            options.append(f"--gpu-architecture={request.arch}")
        if request.emit == "ltoir":
            options.append(nvrtc_options.LTO)
        # From CUDA 13 on, this option shows in a cubin's notes. So it is left out for programs that
        # call NVRTC themselves, which never ask for a cubin alone.
        if request.emit == "cubin":
            options.append(ptxas.VERBOSE)
        if self.nvrtc.version >= (12, 9):
            options.append("--no-cache")
        return options


def _enter(folder: str) -> None:
    """Change to `folder`, or to / if it is "" or can't be entered. Set PWD to `folder` regardless.

    Debug information uses PWD for relative paths.
    """
    try:
        os.chdir(folder or "/")
    except OSError:
        os.chdir("/")
    os.environ["PWD"] = folder


def _is_cwd(folder: str) -> bool:
    try:
        return os.path.samefile(".", folder)
    except OSError:
        return False
