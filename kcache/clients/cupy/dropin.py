"""Send an unmodified program's compiles through the pipeline."""

import importlib
import logging
import os
import sys
from collections.abc import Sequence

from kcache.clients.cupy import calls as cupy_calls
from kcache.clients.cupy import patches as cupy_private
from kcache.clients.cupy.patches import Call, Compiled
from kcache.clients.cupy.read_ahead import Prefetch
from kcache.engine.engine import Pipeline
from kcache.inputs.kernel import first_kernel
from kcache.launch import supervisor as launch
from kcache.model.entry import Entry
from kcache.model.request import Job, Site
from kcache.store import ledger
from kcache.support.errors import (
    CompileError,
    FrozenMissError,
    KcacheError,
    LoadError,
    NoCompilerError,
    RefusedError,
    UsageError,
)
from kcache.tools.nvrtc import options as nvrtc_options

log = logging.getLogger("kcache")

_LIBRARIES = ("kcache", "cupy", "cupyx", "cupy_backends", "contextlib", "functools")


def install(pipeline: Pipeline) -> None:
    try:
        if "cupy.cuda.compiler" not in sys.modules:
            importlib.import_module("cupy.cuda.compiler")
    except ImportError as error:
        raise LoadError(f"the drop-in needs CuPy: {error}") from None
    if cupy_private.is_recognised():
        pipeline.keeps_toolchain = True
        cupy_private.patch(DropIn(pipeline))
        launch.leave_mark(launch.HOOKED)
        return
    problem = "kcache does not recognise this CuPy (it knows 13.6 to 14.3)"
    if pipeline.settings.frozen:
        raise KcacheError(f"{problem}, so it can't keep it from compiling")
    log.warning("%s; CuPy will compile and cache by itself", problem)
    cupy_private.count_unrecognised(lambda: pipeline.ledger.count(f"{ledger.BYPASS}unknown CuPy"))


class DropIn:
    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline
        self._prefetch = Prefetch(pipeline, os.path.dirname(sys.modules["cupy"].__file__ or ""))

    def declines(self, backend: str, jitify: bool, options: Sequence[str], lto: bool) -> str | None:
        if backend != "nvrtc":
            return "nvcc"
        if jitify or "-DCUPY_USE_JITIFY" in options:
            return "jitify"
        try:
            parsed = nvrtc_options.parse(options).options
        except UsageError:
            return "options"
        if nvrtc_options.RELOCATABLE in parsed and not lto:
            return "device linking"
        return "options" if nvrtc_options.LTO in parsed and not lto else None

    def compile(self, call: Call) -> Compiled | str:
        self._prefetch.stop()
        try:
            job, as_written = cupy_calls.job(call, self._pipeline.toolchain, _name(call.source))
            if (remarks := cupy_private.remarks_on(call.options)) is None:
                return "options"
            entry = self._get(job, as_written, remarks)
        except UsageError as error:  # NVRTC's own words are what the program expects
            log.debug("left to CuPy: %s", error)
            return "options"
        except RefusedError:
            if all(map(nvrtc_options.is_recordable, job.request.options)):
                raise
            return "options"  # an option that kcache does not know may not work in a worker
        except (NoCompilerError, CompileError) as error:
            self._pipeline.warn_once("compiler", f"{error}; CuPy will compile by itself")
            return "no worker"
        except FrozenMissError:
            launch.leave_mark(launch.MISSED)
            raise
        said = cupy_calls.log(entry.log, entry.built.site, as_written, remarks)
        return Compiled(entry.binary, entry.lowered_names, said)

    def _get(self, job: Job, as_written: Site, remarks: str) -> Entry:
        try:
            return self._pipeline.get(job).entry
        except RefusedError as error:
            said = cupy_calls.log(error.log, job.site, as_written, remarks)
            raise RefusedError(error.args[0], said) from None

    def bypassed(self, reason: str) -> None:
        log.debug("left to CuPy: %s", reason)
        self._pipeline.ledger.count(ledger.BYPASS + reason)

    def before_stock_compile(self, source: str, reason: str) -> None:
        if self._pipeline.settings.frozen:
            launch.leave_mark(launch.MISSED)
            raise FrozenMissError(
                f"kcache is frozen, and CuPy would compile {_name(source)} by itself ({reason})."
                " kcache can't warm it; ship CuPy's own cache for it, or run unfrozen."
            )
        if self._pipeline.on_request:
            self._pipeline.warn_once(
                reason, f"{_name(source)} is not recorded: CuPy compiles it by itself ({reason})"
            )


def _name(source: str) -> str:
    """The source's first kernel, and the module that called into CuPy."""
    frame = sys._getframe()
    while frame.f_back and str(frame.f_globals.get("__name__")).partition(".")[0] in _LIBRARIES:
        frame = frame.f_back
    caller = str(frame.f_globals.get("__name__"))
    if caller in ("__main__", "__mp_main__"):
        script = os.path.basename(frame.f_globals.get("__file__") or "main")
        caller = script.removesuffix(".py")
    return f"{first_kernel(source)}@{caller}"
