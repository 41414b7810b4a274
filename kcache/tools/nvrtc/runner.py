"""Compile one job with a loaded NVRTC. Runs in a worker."""

import re

from kcache.model.entry import Inputs
from kcache.model.request import Clock, Compiler, Job
from kcache.tools import clock
from kcache.tools.includes import conditions
from kcache.tools.includes.headers import HeaderFile
from kcache.tools.includes.replay import Replay
from kcache.tools.includes.trace import Trace
from kcache.tools.nvrtc import advice, lookups, options
from kcache.tools.nvrtc.library import Nvrtc
from kcache.tools.nvrtc.pch.cache import PchCache
from kcache.tools.nvrtc.pch.heap import Heap
from kcache.tools.nvrtc.self_test import tracking_works
from kcache.tools.nvrtc.traced import CompileResult, TracedNvrtc
from kcache.tools.observed_library import ObservedLibrary
from kcache.tools.running import Features, RunOptions, ToolOutput
from kcache.tools.source_paths import line_directive
from kcache.util.errors import InternalError, NoCompilerError, UnknownTargetError

# NVRTC's errors for a target that it refuses, such as sm_80a, whose suffix that GPU lacks.
_REFUSED_TARGET = re.compile("invalid value for --gpu-architecture|with --nv_arch flag")


class NvrtcRunner:
    """Runs NVRTC with its includes traced, and with precompiled headers if they are asked for."""

    def __init__(self, compiler: Compiler, scratch: str) -> None:
        """Load NVRTC and self-test it. `scratch` is for temporary files, and need not exist."""
        self._library = ObservedLibrary(compiler, scratch)
        try:
            nvrtc = Nvrtc(self._library.functions, compiler.path, compiler.builtins)
        except OSError as error:
            raise NoCompilerError(f"can't load {compiler.path}: {error}") from None
        self._traced = TracedNvrtc(nvrtc, scratch)
        self._pch_cache = PchCache(self._traced, compiler, scratch)
        self._heap = Heap(nvrtc)
        tracks = tracking_works(self._traced)
        self.features = Features(nvrtc.capabilities(), tracks, tracks and self._heap.reserve())

    def run(self, job: Job, run_options: RunOptions) -> ToolOutput:
        request, with_pch = job.request, None
        self._traced.set_clock((job.clock or Clock()).seconds)
        if run_options.precompile and self.features.has_pch:
            pch_folder = run_options.pch_folder if self._heap.is_at_its_address else None
            with_pch = self._pch_cache.compile(job, run_options._replace(pch_folder=pch_folder))
        if with_pch and clock.macros_of(request, with_pch.trace.texts()):
            with_pch = None  # its headers may hold the time of an earlier compile
        source = line_directive(job.context) + request.source
        trace = Trace(job.context, run_options.substitutes)
        result = with_pch or self._traced.compile(request, source, trace)
        self._raise_unless_repeatable(job, result)
        if result.log and result.trace.searched and not job.context.search:
            # NVRTC words some messages differently when it has no include folder at all, so compile
            # again without the sentinel folder to get the caller's log.
            trace = Trace(job.context, run_options.substitutes, files=dict(result.trace.files))
            plain = self._traced.compile(request, source, trace, has_sentinel=False)
            result = result._replace(log=plain.log)
        binary = result.binary or b""
        output = ToolOutput(
            {kind: data for kind, data in [("ptx", result.ptx), (request.emit, binary)] if data},
            includes=None,
            lowered_names=result.lowered_names,
            log=result.log,
            report=result.report if binary else advice.for_compile_error(result, job.compiler.name),
            precompiled=bool(with_pch),
            stdout=result.stdout,
            stderr=result.stderr,
            unset_variables=self._library.unset_variables(),
            clock_macros=clock.macros_of(request, result.trace.texts()),
        )
        # An option that kcache does not know may clash with those that it adds.
        is_sure = binary or all(map(options.is_recordable, request.options))
        if not (self.features.tracks_includes and result.trace.reliable and is_sure):
            return output
        includes, copies = lookups.derive(result.trace, request)
        inputs, code = Inputs(request, includes, copies), result.ptx or binary
        kinds = [*lookups.condition_kinds(inputs, job.context, code, result.log)]
        package_headers = _package_headers(result.trace)
        kinds += sorted(set(lookups.condition_kinds_for_packages(package_headers, request, code)))
        if lookups.includes_itself(inputs, job.context):
            kinds.append("source name")
        includes = conditions.added(includes, kinds, job.context)
        includes = Replay(job.context, result.trace.snapshot).with_header_folders(includes)
        return output._replace(includes=includes, copies=copies)

    def _raise_unless_repeatable(self, job: Job, result: CompileResult) -> None:
        """Raise unless the result can be stored: a binary, or an error that would recur.

        Also raise if NVRTC rejects the target, if the binary is empty, or if `Trace.problem`
        reports a file access that kcache can't cache, such as reading /dev/stdin.
        """
        failed = f"{job.name} failed to compile"
        if problem := result.trace.problem():
            raise InternalError(failed, problem)
        if result.binary is None and _REFUSED_TARGET.search(result.log):
            known = self.features.capabilities
            raise UnknownTargetError.of(job.compiler.name, job.request.arch, known)
        if result.binary is None and not result.has_source_error:
            raise InternalError(failed, result.log)
        if result.binary == b"":
            problem = "with these options NVRTC makes no such output; for LTO IR, use --emit ltoir"
            raise InternalError(failed, problem)


def _package_headers(trace: Trace) -> dict[str, HeaderFile]:
    """Return the headers read from installed packages, by their path within the include folder."""
    folders = sorted((f"{folder}/" for folder in trace.context.packages), key=len)  # nearest last
    headers = {}
    for path in trace.read:
        parents = [folder for folder in folders if path.startswith(folder)]
        if parents and (file := trace.files[path]):
            headers[path.removeprefix(parents[-1])] = file
    return headers
