"""One NVRTC, with a tracer on it, and the one place where a job becomes its arguments."""

import re
from contextlib import suppress
from typing import NamedTuple

from kcache.compiler.includes import Replay
from kcache.compiler.nvrtc import Nvrtc
from kcache.compiler.tracer import BEACON, Trace, Tracer
from kcache.request import Request

STRING_NAME = "kernel.cu"

_REPORT = re.compile(r"^(?:ptxas info |(?:ptxas +\.)? +\d+ bytes stack frame).*\n", re.MULTILINE)


class Result(NamedTuple):
    binary: bytes | None  # None if it failed
    lowered_names: dict[str, str]
    log: str  # as the user's options alone would give it
    report: str
    trace: Trace


class Session:
    def __init__(self, library: str, scratch: str) -> None:
        self.nvrtc = Nvrtc(library)
        self._tracer: Tracer | None = None
        with suppress(OSError):  # the self-check then fails
            self._tracer = Tracer(self.nvrtc, scratch)

    def compile(self, request: Request, source: str, trace: Trace, *extra: str) -> Result:
        if self._tracer:
            self._tracer.start(trace)
        binary, lowered_names, log = self.nvrtc.compile(
            source,
            trace.site.file or STRING_NAME,
            [*self._options(request, trace), *extra],
            request.emit,
            request.name_expressions,
            request.headers,
        )
        report = "".join(_REPORT.findall(log))
        if not {"--ptxas-options=-v", "--ptxas-options=--verbose"}.intersection(request.options):
            log = _REPORT.sub("", log)
        return Result(binary, lowered_names, log, report, trace)

    def _options(self, request: Request, trace: Trace) -> list[str]:
        options = [f"-I{folder}" for folder in (BEACON, *trace.site.search)]
        for option in request.options:
            name = option.removeprefix("--pre-include=")
            if name != option and not name.startswith("/"):
                # Resolved here, because a worker does not share the caller's working directory.
                found = Replay(trace.site, trace.snapshot).find("first", "", name)
                option = f"--pre-include={found or name}"
            options.append(option)
        options.append(f"--gpu-architecture={request.arch}")
        if request.emit == "ltoir":
            options.append("--dlink-time-opt")
        if request.emit == "cubin":
            options.append("--ptxas-options=--verbose")
        if self.nvrtc.version >= (12, 9):
            options.append("--no-cache")
        return options
