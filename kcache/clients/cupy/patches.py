"""The drop-in's every use of CuPy's private names.

CuPy still puts each kernel's source and options together, and still loads the result. kcache
turns off its disk cache, and takes the place of its calls to NVRTC, to nvcc and to the linker.
"""

import functools
import inspect
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple, Protocol

from kcache.clients.fallback import Declined
from kcache.clients.native.aside import unseen
from kcache.clients.nvrtc_calls import STOP, NvrtcCall, remarks_in
from kcache.model.reasons import Bypass
from kcache.model.request import UNNAMED, Job
from kcache.support.errors import RefusedError

_EMITS = {"cubin": "cubin", "ptx": "ptx", "lto": "ltoir"}
_EXPECTED = {
    "_compile_with_cache_cuda": {"source", "options", "backend", "jitify", "cache_in_memory"},
    "_preprocess": {"source", "options", "arch", "backend"},
    "_NVRTCProgram": {"src", "name", "headers", "name_expressions", "method"},
    "compile_using_nvcc": {"source", "options", "arch", "code_type", "separate_compilation"},
    "_jitify_prep": {"source"},
    "_get_cudadevrt_path": set(),
    "_is_cudadevrt_needed": {"options"},
    "CompileException": {"msg", "source", "name", "options"},
}


class NvccCall(NamedTuple):
    """What CuPy would run nvcc for."""

    source: str
    options: tuple[str, ...]
    capability: str  # such as 90
    emit: str
    is_separate: bool


class Compiled(NamedTuple):
    """What the compiler would hand back."""

    binary: bytes
    lowered_names: Mapping[str, str]
    log: str
    job: Job


class NotStored(Exception):
    """A module can't be made without a compile, and this was only a look."""


class Handler(Protocol):
    """What the patched CuPy asks, and tells, at each compile."""

    def declines(
        self, backend: str, jitify: bool, options: Sequence[str], lto: bool
    ) -> Declined | None:
        """The reason to leave a module to stock CuPy, if there is one."""

    def compile(self, call: NvrtcCall | NvccCall, only_if_known: bool) -> Compiled | Declined:
        """With `only_if_known`, raises NotStored for a request that has no entry at all."""

    def link(self, compiled: Compiled) -> bytes | None:
        """None to leave it to the driver."""

    def may_use_own_cache(self) -> bool:
        """Whether a kernel that release 0.1.0 left to CuPy may still come from CuPy's cache."""

    def may_do_without_nvrtc(self) -> bool: ...
    def bypassed(self, reason: Bypass) -> None: ...
    def before_stock_compile(self, source: str, declined: Declined) -> None: ...


class _Route(threading.local):
    """Which way the module that this thread is making has gone."""

    ours = False
    is_unnamed = False  # stock CuPy would name the source by a hash, in a new, empty folder
    declined: Declined | None = None
    only_looks = False  # in the store or in CuPy's cache, with no compile and no miss
    probing = False  # CuPy compiles an empty source, to learn the compiler's version
    has_jitified = False
    is_creating = False  # a program, which needs no NVRTC if kcache answers for it
    compiled: Compiled | None = None  # for the link that may follow

    @contextmanager
    def set(self, **values: object) -> Iterator[None]:
        before = {name: getattr(self, name) for name in values}
        vars(self).update(values)
        try:
            yield
        finally:
            vars(self).update(before)


_route = _Route()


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


@functools.cache
def _parameters(function: Callable[..., Any]) -> tuple[list[str], dict[str, Any]]:
    parameters = inspect.signature(function).parameters
    return [*parameters], {k: p.default for k, p in parameters.items() if p.default is not p.empty}


def _by_name(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    names, defaults = _parameters(function)
    return defaults | dict(zip(names, args, strict=False)) | kwargs


def patch(handler: Handler) -> None:
    _patch_modules(handler)
    _patch_nvrtc(handler)
    _patch_nvcc(handler)
    _patch_linking(handler)


def _patch_modules(handler: Handler) -> None:
    compiler = _compiler()

    def through_kcache(original: Any, given: dict[str, Any]) -> Any:
        changed: dict[str, object] = {"cache_in_memory": True}
        if "extra_source" in given:  # large, and only hashed for CuPy's own cache
            changed["extra_source"] = None
        is_unnamed = not given["cache_in_memory"]
        with _route.set(ours=True, is_unnamed=is_unnamed, declined=None, compiled=None):
            return original(**given | changed)

    def by_itself(original: Any, given: dict[str, Any], declined: Declined) -> Any:
        probes = getattr(compiler, "_empty_file_preprocess_cache", {})
        for key in [key for key, answer in list(probes.items()) if not answer]:
            probes.pop(key, None)  # it was skipped, and CuPy's own keys rest on it
        with _route.set(ours=False, is_unnamed=False, declined=declined):
            return original(**given)

    @_wrap(compiler, "_compile_with_cache_cuda")
    def make_module(original: Any, *args: Any, **kwargs: Any) -> Any:
        given = _by_name(original, args, kwargs)
        backend, options, lto = given["backend"], given["options"], given.get("to_ltoir", False)
        if declined := handler.declines(backend, given["jitify"], options, lto):
            handler.bypassed(declined.reason)
            return by_itself(original, given, declined)
        is_linked = not lto and (
            compiler._is_cudadevrt_needed(options) or given.get("enable_cooperative_groups")
        )
        if (backend != "nvrtc" or is_linked) and handler.may_use_own_cache():
            reason = Bypass.DEVICE_LINKING if backend == "nvrtc" else Bypass.NVCC
            with _route.set(only_looks=True):
                with suppress(NotStored):
                    return through_kcache(original, given)
                with suppress(NotStored):
                    module = by_itself(original, given, Declined(reason))
                    handler.bypassed(reason)
                    return module
        return through_kcache(original, given)

    @_wrap(compiler, "_preprocess")
    def preprocess(original: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            with _route.set(probing=True):
                return "" if _route.ours else original(*args, **kwargs)
        except Exception:
            if _route.only_looks:  # with no compiler, CuPy can't even look in its own cache
                raise NotStored from None
            raise


def _answer(
    handler: Handler, source: str, call: NvrtcCall | NvccCall | Declined
) -> Compiled | None:
    """None once CuPy may go ahead and compile it by itself."""
    call = _route.declined or call
    result = call if isinstance(call, Declined) else handler.compile(call, _route.only_looks)
    if isinstance(result, Compiled):
        return result
    if _route.only_looks:
        raise NotStored
    if not _route.declined:
        handler.bypassed(result.reason)
    handler.before_stock_compile(source, result)
    return None


def _patch_nvrtc(handler: Handler) -> None:
    compiler = _compiler()

    @_wrap(compiler.nvrtc, "getVersion")
    def version(original: Any) -> Any:
        if not has_nvrtc() and handler.may_do_without_nvrtc():
            built_for = compiler.driver.get_build_version()
            return built_for // 1000, built_for % 1000 // 10
        return original()

    @_wrap(compiler.nvrtc, "createProgram")
    def create_handle(original: Any, *args: Any, **kwargs: Any) -> Any:
        return original(*args, **kwargs) if has_nvrtc() or not _route.is_creating else 0

    @_wrap(compiler, "_jitify_prep")
    def jitify(original: Any, source: str, *args: Any, **kwargs: Any) -> Any:
        _answer(handler, source, Declined(Bypass.JITIFY))  # now, since its search takes a minute
        with unseen():
            prepared = original(source, *args, **kwargs)
        _route.has_jitified = True
        return prepared

    @_wrap(compiler._NVRTCProgram, "__init__")
    def create(original: Any, program: Any, *args: Any, **kwargs: Any) -> None:
        if _route.is_unnamed and args[1:2] == ("",):  # or NVRTC would search the working directory
            args = (args[0], UNNAMED, *args[2:])
        program.kcache_is_jitified, _route.has_jitified = _route.has_jitified, False
        with _route.set(is_creating=True):
            original(program, *args, **kwargs)
        program.kcache_has_headers = bool((args[2:3] and args[2]) or kwargs.get("headers"))

    @_wrap(compiler._NVRTCProgram, "compile")
    def run_nvrtc(original: Any, program: Any, options: Any = (), log_stream: Any = None) -> Any:
        result = None
        try:
            if not (_route.probing or program.kcache_is_jitified):
                result = _answer(handler, program.src, _call_of(program, tuple(options)))
        except RefusedError as error:
            raise compiler.CompileException(error.log, program.src, program.name, options) from None
        if result is None:
            with unseen():
                return original(program, options, log_stream)
        if log_stream is not None:
            log_stream.write(result.log)
        _route.compiled = result if _route.ours else None
        return result.binary, dict(result.lowered_names) or None


def _call_of(program: Any, options: tuple[str, ...]) -> NvrtcCall | Declined:
    if program.kcache_has_headers:
        return Declined(Bypass.JITIFY)
    if program.method not in _EMITS:
        return Declined(Bypass.OPTIONS)
    names = program.name_expressions or ()
    return NvrtcCall(program.src, program.name, options, _EMITS[program.method], names)


def _patch_nvcc(handler: Handler) -> None:
    compiler = _compiler()

    @_wrap(compiler, "compile_using_nvcc")
    def run_nvcc(original: Any, *args: Any, **kwargs: Any) -> Any:
        given, result = _by_name(original, args, kwargs), None
        source, options = given["source"], tuple(given["options"])
        capability, is_separate = (
            given["arch"] or compiler._get_arch(),
            given["separate_compilation"],
        )
        call = NvccCall(source, options, str(capability), given["code_type"], bool(is_separate))
        try:
            result = None if _route.probing else _answer(handler, source, call)
        except RefusedError as error:
            said = f"`nvcc` command returns non-zero exit status. \nstdout/stderr: \n{error.log}"
            failure = compiler.CompileException(said, source, given["filename"], options, "nvcc")
            if compiler._get_bool_env_variable("CUPY_DUMP_CUDA_SOURCE_ON_ERROR", False):
                failure.dump(sys.stderr)
            raise failure from None
        if result is None:
            return original(*args, **kwargs)
        if given.get("log_stream") is not None:
            given["log_stream"].write(result.log)
        return result.binary


def _patch_linking(handler: Handler) -> None:
    compiler, functions = _compiler(), sys.modules["cupy.cuda.function"]

    class Functions:
        """That module as the compiler's sees it. To all others it stays as it is."""

        def __getattr__(self, name: str) -> Any:
            if name == "LinkState" and _route.compiled:
                return functools.partial(_LinkState, handler, functions.LinkState)
            return getattr(functions, name)

    compiler.function = Functions()

    @_wrap(compiler, "_get_cudadevrt_path")
    def device_runtime(original: Any) -> Any:
        return "" if _route.compiled else original()  # a stored link does not need the file


class _LinkState:
    """Takes the place of the driver's linker, for code that kcache has just answered with."""

    def __init__(self, handler: Handler, by_the_driver: Any) -> None:
        self._handler = handler
        self._by_the_driver = by_the_driver

    def add_ptr_data(self, *arguments: Any) -> None:
        self._code = arguments

    def add_ptr_file(self, _: str) -> None:
        pass

    def complete(self) -> Any:
        compiled, _route.compiled = _route.compiled, None
        if compiled and (linked := self._handler.link(compiled)):
            return linked
        self._handler.bypassed(Bypass.DEVICE_LINKING)
        state = self._by_the_driver()
        state.add_ptr_data(*self._code)
        state.add_ptr_file(_compiler()._get_cudadevrt_path())
        return state.complete()


@functools.cache
def has_nvrtc() -> bool:
    get_version = _compiler().nvrtc.getVersion
    try:
        return bool(getattr(get_version, "kcache_original", get_version)())
    except (RuntimeError, OSError, ImportError):
        return False


@functools.lru_cache(256)
def remarks_on(options: tuple[str, ...]) -> str | None:
    """The warnings of CuPy's own NVRTC about these options, or None if it refuses them."""
    if not has_nvrtc():
        return ""
    nvrtc = _compiler().nvrtc
    program = nvrtc.createProgram("", UNNAMED, (), ())
    try:
        with suppress(nvrtc.NVRTCError), unseen():
            nvrtc.compileProgram(program, (*options, STOP))
        return remarks_in(nvrtc.getProgramLog(program))
    finally:
        nvrtc.destroyProgram(program)


def count_unrecognised(bypassed: Callable[[], None]) -> None:
    """Count what an unknown CuPy compiles, if it still has the function that all others have."""
    if hasattr(_compiler(), "_compile_module_with_cache"):

        @_wrap(_compiler(), "_compile_module_with_cache")
        def count(original: Any, *args: Any, **kwargs: Any) -> Any:
            bypassed()
            return original(*args, **kwargs)
