"""Send an unmodified program's compiles through the engine, and never let kcache fail it."""

import importlib
import logging
import os
import sys
from collections.abc import Sequence
from functools import partial

from kcache.clients import callers
from kcache.clients.callers import Caller
from kcache.clients.cupy import calls, patches
from kcache.clients.cupy.client import CupyClient
from kcache.clients.cupy.patches import Compiled, NvrtcCall
from kcache.clients.cupy.read_ahead import ReadAhead
from kcache.clients.fallback import Fallback
from kcache.engine.engine import Engine
from kcache.inputs.naming import first_kernel
from kcache.model.reasons import Bypass
from kcache.support.errors import KcacheError, LoadError, UsageError
from kcache.tools.nvrtc import options as nvrtc_options
from kcache.tools.nvrtc.identity import NAME as NVRTC

log = logging.getLogger("kcache")


def install(engine: Engine, client: CupyClient) -> None:
    try:
        if "cupy.cuda.compiler" not in sys.modules:
            importlib.import_module("cupy.cuda.compiler")
    except ImportError as error:
        raise LoadError(f"the drop-in needs CuPy: {error}") from None
    if patches.is_recognised():
        client.keeps_compiler = True
        patches.patch(DropIn(engine, client))
        return
    problem = "kcache does not recognise this CuPy (it knows 13.6 to 14.3)"
    if engine.is_frozen:
        raise KcacheError(f"{problem}, so it can't keep it from compiling")
    log.warning("%s; CuPy will compile and cache by itself", problem)
    patches.count_unrecognised(partial(engine.stores.ledger.bypassed, Bypass.UNKNOWN_RELEASE))


class DropIn:
    """The `Handler` behind the patched CuPy. What it can't answer goes to CuPy's own NVRTC."""

    def __init__(self, engine: Engine, client: CupyClient) -> None:
        self._engine = engine
        self._client = client
        self._fallback = Fallback(engine, "CuPy")
        cupy_folder = os.path.dirname(sys.modules["cupy"].__file__ or "")
        self._read_ahead = ReadAhead(engine.stores, cupy_folder)

    def declines(
        self, backend: str, jitify: bool, options: Sequence[str], lto: bool
    ) -> Bypass | None:
        if backend != "nvrtc":
            return Bypass.NVCC
        if jitify or "-DCUPY_USE_JITIFY" in options:
            return Bypass.JITIFY
        try:
            parsed = nvrtc_options.parse(options).options
        except UsageError:
            return Bypass.OPTIONS
        if nvrtc_options.RELOCATABLE in parsed and not lto:
            return Bypass.DEVICE_LINKING
        return Bypass.OPTIONS if nvrtc_options.LTO in parsed and not lto else None

    def compile(self, call: NvrtcCall) -> Compiled | Bypass:
        self._read_ahead.stop()
        return self._fallback.attempt(partial(self._compile, call, callers.nearest()))

    def _compile(self, call: NvrtcCall, caller: Caller) -> Compiled:
        profile = self._client.profile(NVRTC)
        job, as_written = calls.job(call, profile, _name(call.source, caller))
        job = job.stamped(*caller.stamps, *(profile.stamps if job.is_generated else ()))
        # The job lacks what was overridden or dropped, and NVRTC may have something to say of that.
        is_verbatim = nvrtc_options.is_verbatim(call.options)
        if (remarks := "" if is_verbatim else patches.remarks_on(call.options)) is None:
            raise UsageError("NVRTC refuses its options")
        entry = self._engine.get(job).entry
        said = calls.log(entry.log, entry.built.site, job.site, as_written, remarks)
        if entry.refused:
            if not all(map(nvrtc_options.is_recordable, job.request.options)):
                raise UsageError("an option that kcache does not know may be the cause")
            raise entry.refusal(job.name, said)
        return Compiled(entry.binary, entry.lowered_names, said)

    def bypassed(self, reason: Bypass) -> None:
        self._fallback.count(reason)

    def before_stock_compile(self, source: str, reason: Bypass) -> None:
        self._fallback.permit(_name(source, callers.nearest()), reason)


def _name(source: str, caller: Caller) -> str:
    return f"{first_kernel(source)}@{caller.name}"
