"""Compile one job with a loaded NVRTC. Runs in a worker."""

import os
import re

from kcache.model.entry import Inputs
from kcache.model.request import Compiler, Job
from kcache.support import text
from kcache.support.errors import (
    CompilerReplacedError,
    InternalError,
    NoCompilerError,
    UnknownTargetError,
)
from kcache.tools import tool
from kcache.tools.binaries import holds_source_name, holds_text
from kcache.tools.line_paths import line_directive
from kcache.tools.nvrtc import advice, doubts, options
from kcache.tools.nvrtc.header_shelf import Shelf
from kcache.tools.nvrtc.heap import Heap
from kcache.tools.nvrtc.lookups import derive
from kcache.tools.nvrtc.selfcheck import tracking_works
from kcache.tools.nvrtc.session import Result, Session
from kcache.tools.tool import Features, Product, Terms
from kcache.tools.trace import Trace

# What NVRTC says of a suffix that the GPU does not have, as in sm_80a.
_REFUSED_TARGET = re.compile("invalid value for --gpu-architecture|with --nv_arch flag")


class NvrtcRunner:
    """NVRTC with its includes followed, and with precompiled headers where they are asked for."""

    def __init__(self, compiler: Compiler, scratch: str) -> None:
        """`scratch` is the one place where NVRTC may write. It need not exist."""
        os.environ["TMPDIR"] = scratch
        identify = tool.named(compiler.tool).identify
        before = identify(compiler.path)
        try:
            self._session = Session(compiler.path, scratch)
        except OSError as error:
            raise NoCompilerError(f"can't load {compiler.path}: {error}") from None
        if {before, identify(compiler.path)} != {compiler}:
            raise CompilerReplacedError(compiler.path)
        self._shelf = Shelf(self._session, compiler, scratch)
        self._heap = Heap(self._session.nvrtc)
        tracks = tracking_works(self._session)
        self.features = Features(
            self._session.nvrtc.capabilities(), tracks, tracks and self._heap.reserve()
        )

    def run(self, job: Job, terms: Terms) -> Product:
        request, fast = job.request, None
        if terms.precompile and self.features.has_pch:
            kept = terms.kept if self._heap.is_at_its_address else None
            fast = self._shelf.compile(job, terms._replace(kept=kept))
        source = line_directive(job.site, request.source) + request.source
        result = fast or self._session.compile(request, source, Trace(job.site, terms.stand_ins))
        self._raise_unless_answered(job, result)
        binary = result.binary or b""
        product = Product(
            {kind: data for kind, data in [("ptx", result.ptx), (request.emit, binary)] if data},
            includes=None,
            lowered_names=result.lowered_names,
            log=result.log,
            report=result.report if binary else advice.for_refusal(result, job.compiler.name),
            precompiled=bool(fast),
        )
        # An option that kcache does not know may clash with those that it adds.
        is_sure = binary or all(map(options.is_recordable, request.options))
        if not (self.features.tracks_includes and result.trace.reliable and is_sure):
            return product
        includes, copies = derive(result.trace, request)
        is_relocatable = options.is_relocatable(request.options, request.emit)
        if is_relocatable and holds_source_name(binary, request.emit):
            name = text.from_path(os.path.basename(job.site.origin))
            includes = includes.with_condition("name", name)
        if job.site.client and _may_hold_its_name(job, result):
            includes = includes.with_condition("called", text.from_path(job.site.called))
        includes = doubts.cleared(Inputs(request, includes, copies), binary, job.compiler.identity)
        return product._replace(includes=includes, copies=copies)

    def _raise_unless_answered(self, job: Job, result: Result) -> None:
        failed = f"{job.name} failed to compile"
        if problem := result.trace.problem():
            raise InternalError(failed, problem)
        if result.binary is None and _REFUSED_TARGET.search(result.log):
            known = self.features.capabilities
            raise UnknownTargetError.of(job.compiler.name, job.request.arch, known)
        if result.binary is None and not result.is_refused:
            raise InternalError(failed, result.log)
        if result.binary == b"":
            raise InternalError(
                failed,
                "with these options NVRTC makes no such output; for LTO IR, use --emit ltoir",
            )


def _may_hold_its_name(job: Job, result: Result) -> bool:
    """As `assert` does. LTO IR can't be read, and code may only compute with `__FILE__`."""
    texts = [job.request.source, *job.request.options, *dict(job.request.headers).values()]
    is_named = any("__FILE__" in each or "__BASE_FILE__" in each for each in texts)
    return (
        is_named
        or job.request.emit == "ltoir"
        or holds_text(result.ptx or result.binary or b"", job.site.called)
    )
