"""The drop-in's every use of CuPy's private names.

CuPy still puts each kernel's source and options together, and still loads the result. kcache
turns off its disk cache, and takes the place of the one call that goes to NVRTC.
"""

import functools
import inspect
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple, Protocol

from kcache.model.reasons import Bypass
from kcache.model.request import UNNAMED
from kcache.support.errors import RefusedError

_EMITS = {"cubin": "cubin", "ptx": "ptx", "lto": "ltoir"}
_EXPECTED = {
    "_compile_with_cache_cuda": {"source", "options", "backend", "jitify", "cache_in_memory"},
    "_preprocess": {"source", "options", "arch", "backend"},
    "_NVRTCProgram": {"src", "name", "headers", "name_expressions", "method"},
    "compile_using_nvcc": {"source"},
    "CompileException": {"msg", "source", "name", "options"},
}


class NvrtcCall(NamedTuple):
    """What CuPy hands to NVRTC."""

    source: str
    name: str
    options: tuple[str, ...]
    emit: str
    name_expressions: Sequence[str]


class Compiled(NamedTuple):
    """What NVRTC would hand back."""

    binary: bytes
    lowered_names: Mapping[str, str]
    log: str


class Handler(Protocol):
    """What the patched CuPy asks, and tells, at each compile."""

    def declines(
        self, backend: str, jitify: bool, options: Sequence[str], lto: bool
    ) -> Bypass | None:
        """The reason to leave a module to stock CuPy, if there is one."""

    def compile(self, call: NvrtcCall) -> Compiled | Bypass:
        """The result, or the reason to leave this compile to NVRTC."""

    def bypassed(self, reason: Bypass) -> None: ...
    def before_stock_compile(self, source: str, reason: Bypass) -> None: ...


class _Route(threading.local):
    """Which way the module that this thread is making has gone."""

    ours = False
    is_unnamed = False  # stock CuPy would name the source by a hash, in a new, empty folder
    stock_reason: Bypass | None = None
    probing = False  # CuPy compiles an empty source, to learn the compiler's version

    @contextmanager
    def set(self, **values: object) -> Iterator[None]:
        before = {name: getattr(self, name) for name in values}
        vars(self).update(values)
        try:
            yield
        finally:
            vars(self).update(before)


def _compiler() -> Any:
    # Not `from cupy.cuda import compiler`: this runs while CuPy is still being imported.
    return sys.modules["cupy.cuda.compiler"]


def is_recognised() -> bool:
    compiler = _compiler()
    try:
        return not compiler.runtime.is_hip and all(
            parameters <= inspect.signature(getattr(compiler, name)).parameters.keys()
            for name, parameters in _EXPECTED.items()
        )
    except (AttributeError, TypeError, ValueError):
        return False


def _wrap(owner: Any, name: str) -> Callable[[Callable[..., Any]], None]:
    """Replace a function, or an earlier replacement, by one that is handed the original."""

    def install(wrapper: Callable[..., Any]) -> None:
        original = getattr(owner, name)
        original = getattr(original, "kcache_original", original)

        @functools.wraps(original)
        def replacement(*args: Any, **kwargs: Any) -> Any:
            return wrapper(original, *args, **kwargs)

        vars(replacement)["kcache_original"] = original
        setattr(owner, name, replacement)

    return install


def patch(handler: Handler) -> None:
    compiler, route = _compiler(), _Route()
    parameters = inspect.signature(compiler._compile_with_cache_cuda).parameters
    defaults = {name: p.default for name, p in parameters.items() if p.default is not p.empty}

    @_wrap(compiler, "_compile_with_cache_cuda")
    def make_module(original: Any, *args: Any, **kwargs: Any) -> Any:
        given = defaults | dict(zip(parameters, args, strict=False)) | kwargs
        lto = given.get("to_ltoir", False)
        is_unnamed = not given["cache_in_memory"]
        if reason := handler.declines(given["backend"], given["jitify"], given["options"], lto):
            handler.bypassed(reason)
        else:
            given["cache_in_memory"] = True
            if "extra_source" in given:  # large, and only hashed for CuPy's own cache
                given["extra_source"] = None
        with route.set(ours=not reason, is_unnamed=is_unnamed and not reason, stock_reason=reason):
            return original(**given)

    @_wrap(compiler, "_preprocess")
    def preprocess(original: Any, *args: Any, **kwargs: Any) -> Any:
        with route.set(probing=True):
            return "" if route.ours else original(*args, **kwargs)

    @_wrap(compiler, "compile_using_nvcc")
    def run_nvcc(original: Any, source: str, *args: Any, **kwargs: Any) -> Any:
        if not route.probing:
            if not route.stock_reason:
                handler.bypassed(Bypass.NVCC)
            handler.before_stock_compile(source, Bypass.NVCC)
        return original(source, *args, **kwargs)

    @_wrap(compiler._NVRTCProgram, "__init__")
    def create(original: Any, program: Any, *args: Any, **kwargs: Any) -> None:
        if route.is_unnamed and args[1:2] == ("",):  # or NVRTC would search the working directory
            args = (args[0], UNNAMED, *args[2:])
        original(program, *args, **kwargs)
        program.kcache_has_headers = bool((args[2:3] and args[2]) or kwargs.get("headers"))

    @_wrap(compiler._NVRTCProgram, "compile")
    def run_nvrtc(original: Any, program: Any, options: Any = (), log_stream: Any = None) -> Any:
        if route.probing:
            return original(program, options, log_stream)
        result = route.stock_reason or _through(handler, program, options)
        if isinstance(result, Bypass):
            if not route.stock_reason:
                handler.bypassed(result)
            handler.before_stock_compile(program.src, result)
            return original(program, options, log_stream)
        if log_stream is not None:
            log_stream.write(result.log)
        return result.binary, dict(result.lowered_names) or None


def _through(handler: Handler, program: Any, options: Sequence[str]) -> Compiled | Bypass:
    if program.kcache_has_headers:
        return Bypass.JITIFY
    if program.method not in _EMITS:
        return Bypass.OPTIONS
    emit, names = _EMITS[program.method], program.name_expressions or ()
    try:
        return handler.compile(NvrtcCall(program.src, program.name, tuple(options), emit, names))
    except RefusedError as error:
        raise _compiler().CompileException(error.log, program.src, program.name, options) from None


@functools.lru_cache(256)
def remarks_on(options: tuple[str, ...]) -> str | None:
    """The warnings of CuPy's own NVRTC about these options, or None if it refuses them.

    An unknown option at the end stops it before it compiles anything.
    """
    nvrtc, stop = _compiler().nvrtc, "--kcache-stop"
    program = nvrtc.createProgram("", UNNAMED, (), ())
    try:
        with suppress(nvrtc.NVRTCError):
            nvrtc.compileProgram(program, (*options, stop))
        *remarks, last = nvrtc.getProgramLog(program).splitlines(keepends=True) or [""]
    finally:
        nvrtc.destroyProgram(program)
    return "".join(remarks) if stop in last else None


def count_unrecognised(bypassed: Callable[[], None]) -> None:
    """Count what an unknown CuPy compiles, if it still has the function that all others have."""
    if hasattr(_compiler(), "_compile_module_with_cache"):

        @_wrap(_compiler(), "_compile_module_with_cache")
        def count(original: Any, *args: Any, **kwargs: Any) -> Any:
            bypassed()
            return original(*args, **kwargs)
