"""Compile one job into an entry. Runs in a worker."""

import os
import time
from collections.abc import Mapping

from kcache.clients.cupy.installation import identify
from kcache.model.entry import Entry, Includes, Inputs, Provenance
from kcache.model.request import Job, line_directive
from kcache.support import text
from kcache.support.errors import CompileError, CompilerReplacedError, RefusedError
from kcache.tools.binaries import holds_source_name
from kcache.tools.nvrtc import advice as hints
from kcache.tools.nvrtc import doubts
from kcache.tools.nvrtc.file_tracer import Trace
from kcache.tools.nvrtc.header_shelf import Shelf
from kcache.tools.nvrtc.heap import Heap
from kcache.tools.nvrtc.portable_lookups import derive
from kcache.tools.nvrtc.selfcheck import tracking_works
from kcache.tools.nvrtc.session import Result, Session


class Builder:
    def __init__(self, library: str, compiler: str, scratch: str) -> None:
        """`scratch` is the one place where NVRTC may write. It need not exist."""
        os.environ["TMPDIR"] = scratch
        self._compiler = compiler
        before = identify(library)
        self._session = Session(library, scratch)
        if {before, identify(library)} != {compiler}:
            raise CompilerReplacedError(library)
        self._shelf = Shelf(self._session, scratch)
        self._heap = Heap(self._session.nvrtc)
        self.capabilities = self._session.nvrtc.capabilities()
        self.tracks_includes = tracking_works(self._session)
        self.has_pch = self.tracks_includes and self._heap.reserve()

    def build(
        self, job: Job, timeout: float, precompile: bool, stand_ins: Mapping[str, str] | None
    ) -> Entry:
        started = time.process_time()
        source = line_directive(job.site, job.request.source) + job.request.source
        fast = self._shelf.compile(job, timeout) if precompile and self.has_pch else None
        result = fast or self._session.compile(job.request, source, Trace(job.site, stand_ins))
        seconds = round(time.process_time() - started, 3)
        binary = _check(job, result, self._compiler)
        inputs = Inputs(job.request, Includes(), {})
        if tracked := self.tracks_includes and result.trace.reliable:
            includes, copies = derive(result.trace, job.request)
            if job.request.is_relocatable and holds_source_name(binary, job.request.emit):
                includes = includes.with_condition(
                    "name", text.from_path(os.path.basename(job.site.origin))
                )
            inputs = doubts.cleared(Inputs(job.request, includes, copies), binary, self._compiler)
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
            binary=binary,
            load_inputs=lambda: inputs,
        )


def _check(job: Job, result: Result, compiler: str) -> bytes:
    failed = f"{job.name} failed to compile"
    if problem := result.trace.problem():
        raise CompileError(failed, problem)
    if result.binary is None:
        raise RefusedError(failed, result.log, hints.for_refusal(result, compiler))
    if not result.binary:
        no_output = "with these options NVRTC makes no such output; for LTO IR, use --emit ltoir"
        raise CompileError(failed, no_output)
    return result.binary
