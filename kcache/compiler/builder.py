"""Compile one job into an entry. Runs in a worker."""

import os
import re
import time
from collections.abc import Mapping

from kcache.compiler.heap import Heap
from kcache.compiler.precompiled import Shelf
from kcache.compiler.selfcheck import tracking_works
from kcache.compiler.session import Result, Session
from kcache.compiler.tracer import Trace
from kcache.compiler.tracking import derive
from kcache.entry import Entry, Includes, Inputs, Provenance
from kcache.errors import CompileError
from kcache.request import Job, line_directive

_HOST_HEADER = re.compile(
    r'(?:cannot|could not) open source file "(c?(?:std(?:io|lib|int|def|arg|bool)|math|string'
    r"|assert|limits|float|time|inttypes|complex)(?:\.h)?|iostream|vector|algorithm|type_traits"
    r'|utility|memory|array|tuple|numeric|functional|(?:sys/\w+|unistd)\.h)"'
)


class Builder:
    def __init__(self, library: str, compiler: str, scratch: str) -> None:
        """`scratch` is the one place where NVRTC may write. It need not exist."""
        os.environ["TMPDIR"] = scratch
        self._compiler = compiler
        self._session = Session(library, scratch)
        self._shelf = Shelf(self._session, scratch)
        self._heap = Heap(self._session.nvrtc)
        self.capabilities = self._session.nvrtc.capabilities()
        self.tracks_includes = tracking_works(self._session)
        self.has_pch = self.tracks_includes and self._heap.reserve()

    def build(
        self, job: Job, timeout: float, precompile: bool, stand_ins: Mapping[str, str] | None
    ) -> Entry:
        started = time.process_time()
        source = line_directive(job.site.line) + job.request.source
        fast = self._shelf.compile(job, timeout) if precompile and self.has_pch else None
        result = fast or self._session.compile(job.request, source, Trace(job.site, stand_ins))
        seconds = round(time.process_time() - started, 3)
        if not result.binary or result.trace.refusals():
            raise CompileError(f"{job.name} failed to compile", _explained(result))
        inputs = Inputs(job.request, Includes(), {})
        if tracked := self.tracks_includes and result.trace.reliable:
            inputs = Inputs(job.request, *derive(result.trace, job.request))
        return Entry(
            request_digest=job.request.digest,
            compiler=self._compiler,
            includes_digest=inputs.includes.digest if tracked else "",
            source_digest=job.request.source_digest,
            name=job.name,
            defines=" ".join(job.request.defines),
            arch=job.request.arch,
            emit=job.request.emit,
            lowered_names=result.lowered_names,
            log=result.log,
            report=result.report,
            built=Provenance(job.site, os.uname().nodename, time.time(), seconds, bool(fast)),
            binary=result.binary,
            load_inputs=lambda: inputs,
        )


def _explained(result: Result) -> str:
    if refusals := result.trace.refusals():
        return "\n".join(refusals)
    if match := _HOST_HEADER.search(result.log):
        return (
            f"{result.log.rstrip()}\nhint: NVRTC has no host headers such as <{match[1]}>. printf,"
            " assert and the math functions are built in; <cuda/std/...> has much of the rest."
        )
    if result.binary == b"":
        return "with these options NVRTC makes no such output; for LTO IR, use --emit ltoir"
    return result.log
