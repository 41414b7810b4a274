"""The patches for CuPy's calls to NVRTC, which may not even be installed."""

import functools
from contextlib import suppress
from typing import Any

from kcache.clients.cupy.handler import Handler
from kcache.clients.cupy.routing import answer, cupy_compiler, route, wrap
from kcache.clients.fallback import Declined
from kcache.clients.native.aside import unseen
from kcache.clients.nvrtc_calls import STOP, NvrtcCall, remarks_in
from kcache.model.reasons import Bypass
from kcache.model.request import UNNAMED
from kcache.util.errors import Cause, RefusedError

_EMITS = {"cubin": "cubin", "ptx": "ptx", "lto": "ltoir"}


def patch(handler: Handler) -> None:
    compiler = cupy_compiler()

    @wrap(compiler.nvrtc, "getVersion")
    def version(original: Any) -> Any:
        if not _has_nvrtc() and handler.may_do_without_nvrtc():
            built_for = compiler.driver.get_build_version()
            return built_for // 1000, built_for % 1000 // 10
        return original()

    @wrap(compiler.nvrtc, "createProgram")
    def create_handle(original: Any, *args: Any, **kwargs: Any) -> Any:
        return original(*args, **kwargs) if _has_nvrtc() or not route.is_creating else 0

    @wrap(compiler, "_jitify_prep")
    def jitify(original: Any, source: str, *args: Any, **kwargs: Any) -> Any:
        answer(handler, source, Declined(Bypass.JITIFY))  # now, since its search takes a minute
        with unseen():
            prepared = original(source, *args, **kwargs)
        route.has_jitified = True
        return prepared

    @wrap(compiler._NVRTCProgram, "__init__")
    def create(original: Any, program: Any, *args: Any, **kwargs: Any) -> None:
        if route.is_unnamed and args[1:2] == ("",):  # or NVRTC would search the working directory
            args = (args[0], UNNAMED, *args[2:])
        program.kcache_is_jitified, route.has_jitified = route.has_jitified, False
        with route.set(is_creating=True):
            original(program, *args, **kwargs)
        program.kcache_has_headers = bool((args[2:3] and args[2]) or kwargs.get("headers"))

    @wrap(compiler._NVRTCProgram, "compile")
    def run_nvrtc(original: Any, program: Any, options: Any = (), log_stream: Any = None) -> Any:
        result = None
        try:
            if not (route.probing or program.kcache_is_jitified):
                result = answer(handler, program.src, _call_of(program, tuple(options)))
        except RefusedError as error:
            raise compiler.CompileException(error.log, program.src, program.name, options) from None
        if result is None:
            with unseen():
                return original(program, options, log_stream)
        if log_stream is not None:
            log_stream.write(result.log)
        route.compiled = result if route.ours else None
        return result.binary, dict(result.lowered_names) or None


def _call_of(program: Any, options: tuple[str, ...]) -> NvrtcCall | Declined:
    if program.kcache_has_headers:
        return Declined(Bypass.JITIFY)
    if program.method not in _EMITS:
        return Declined(Bypass.OPTIONS, cause=Cause.OUTPUT)
    names = program.name_expressions or ()
    return NvrtcCall(program.src, program.name, options, _EMITS[program.method], names)


@functools.cache
def _has_nvrtc() -> bool:
    get_version = cupy_compiler().nvrtc.getVersion
    try:
        return bool(getattr(get_version, "kcache_original", get_version)())
    except (RuntimeError, OSError, ImportError):
        return False


@functools.lru_cache(256)
def remarks_on(options: tuple[str, ...]) -> str | None:
    """The warnings of CuPy's own NVRTC about these options, or None if it refuses them."""
    if not _has_nvrtc():
        return ""
    nvrtc = cupy_compiler().nvrtc
    program = nvrtc.createProgram("", UNNAMED, (), ())
    try:
        with suppress(nvrtc.NVRTCError), unseen():
            nvrtc.compileProgram(program, (*options, STOP))
        return remarks_in(nvrtc.getProgramLog(program))
    finally:
        nvrtc.destroyProgram(program)
