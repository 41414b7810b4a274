"""Install the drop-in by patching CuPy's private functions.

CuPy still assembles each kernel's source and options, and still loads the result. For the kernels
that kcache serves, it turns off CuPy's disk cache and takes over the calls to NVRTC, nvcc and the
linker.
"""

import functools
import importlib
import inspect
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from kcache.clients.components import Components
from kcache.clients.cupy.calls import CupyResult, NotStored, NvccCall
from kcache.clients.cupy.client import CupyClient
from kcache.clients.cupy.dropin import DropIn, cupy_compiler, has_nvrtc, interception_suspended
from kcache.clients.nvrtc_calls import NvrtcCall
from kcache.clients.patching import ThreadState, by_name, wrap
from kcache.ipc import run_state
from kcache.model.reasons import Bypass, BypassReason
from kcache.model.request import UNNAMED
from kcache.util.errors import Cause, KcacheError, LoadError, SourceError
from kcache.util.logs import log


class _Route(ThreadState):
    """Per-thread state that the patches share while CuPy makes one module."""

    ours = False  # the module goes through kcache, with CuPy's disk cache turned off
    is_unnamed = False  # stock CuPy would name the source by a hash, in a new, empty folder
    bypass: Bypass | None = None  # why the whole module is left to CuPy
    lookup_only = False  # raise NotStored if the kernel is not cached, and don't compile it
    probing = False  # CuPy compiles an empty source, to learn the compiler's version
    has_jitified = False  # Jitify has prepared the source of the next NVRTC program
    is_creating = False  # CuPy is creating an NVRTC program; with no NVRTC, its handle is 0
    compiled: CupyResult | None = None  # for the link that may follow


route = _Route()


def answer(dropin: DropIn, source: str, call: NvrtcCall | NvccCall | Bypass) -> CupyResult | None:
    """Return kcache's result for a call, or report a bypass and return None to let CuPy compile.

    A bypass raises FrozenMissError after that report if the cache is frozen. In a lookup-only
    attempt, it raises NotStored and is not reported.
    """
    call = route.bypass or call
    result = call if isinstance(call, Bypass) else dropin.compile(call, route.lookup_only)
    if isinstance(result, CupyResult):
        return result
    if route.lookup_only:
        raise NotStored
    if not route.bypass:
        dropin.bypassed(result)
    dropin.before_stock_compile(source, result)
    return None


# The names in cupy.cuda.compiler that the patches rely on, and the parameters that each must have.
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


def install(components: Components) -> None:
    """Patch CuPy so that its compiles go through kcache. Raise LoadError if it can't be imported.

    An unrecognised release is left to the C library, if `kcache run` has set that up. Otherwise it
    compiles by itself after a warning, or, if the cache is frozen, this raises KcacheError.
    """
    try:
        if "cupy.cuda.compiler" not in sys.modules:
            importlib.import_module("cupy.cuda.compiler")
    except ImportError as error:
        raise LoadError(f"the drop-in needs CuPy: {error}") from None
    if is_recognised():
        components.clients[CupyClient.name].keeps_compiler = True
        patch(DropIn(components))
        components.prepare_for_misses()
        return
    if run_state.hook_library():
        # The C library will see CuPy's compiles, but only if CuPy's disk cache is off.
        os.environ["CUPY_CACHE_IN_MEMORY"] = "1"
        return
    problem = "kcache does not recognise this CuPy (it knows 13.6 to 14.3)"
    if components.settings.frozen:
        raise KcacheError(f"{problem}, so it can't keep it from compiling")
    log.warning("%s; CuPy will compile and cache by itself", problem)
    bypass = Bypass(BypassReason.UNKNOWN_RELEASE)
    count_unrecognised(functools.partial(components.reporter.bypassed, CupyClient.name, bypass))


def is_recognised() -> bool:
    compiler = cupy_compiler()
    try:
        return not compiler.runtime.is_hip and all(
            parameters <= inspect.signature(getattr(compiler, name)).parameters.keys()
            for name, parameters in _EXPECTED.items()
        )
    except (AttributeError, TypeError, ValueError):
        return False


def patch(dropin: DropIn) -> None:
    _patch_modules(dropin)
    _patch_nvrtc(dropin)
    _patch_nvcc(dropin)
    _patch_linker(dropin)


def _patch_modules(dropin: DropIn) -> None:
    compiler = cupy_compiler()

    def through_kcache(original: Any, given: dict[str, Any]) -> Any:
        changed: dict[str, object] = {"cache_in_memory": True}
        if "extra_source" in given:  # large, and only hashed for CuPy's own cache
            changed["extra_source"] = None
        is_unnamed = not given["cache_in_memory"]
        with route.set(ours=True, is_unnamed=is_unnamed, bypass=None, compiled=None):
            return original(**given | changed)

    def through_cupy(original: Any, given: dict[str, Any], bypass: Bypass) -> Any:
        probes = getattr(compiler, "_empty_file_preprocess_cache", {})
        for key in [key for key, output in list(probes.items()) if not output]:
            # `preprocess` below skipped this probe, but CuPy's own cache keys need its result.
            probes.pop(key, None)
        with route.set(ours=False, is_unnamed=False, bypass=bypass):
            return original(**given)

    @wrap(compiler, "_compile_with_cache_cuda")
    def make_module(original: Any, *args: Any, **kwargs: Any) -> Any:
        given = by_name(original, args, kwargs)
        backend, options, lto = given["backend"], given["options"], given.get("to_ltoir", False)
        if bypass := dropin.bypass_for(backend, given["jitify"], options, lto):
            dropin.bypassed(bypass)
            return through_cupy(original, given, bypass)
        is_cooperative = given.get("enable_cooperative_groups")
        is_linked = not lto and (compiler._is_cudadevrt_needed(options) or is_cooperative)
        if (backend != "nvrtc" or is_linked) and dropin.may_use_own_cache():
            reason = BypassReason.DEVICE_LINKING if backend == "nvrtc" else BypassReason.NVCC
            with route.set(lookup_only=True):
                with suppress(NotStored):
                    return through_kcache(original, given)
                with suppress(NotStored):
                    module = through_cupy(original, given, Bypass(reason))
                    dropin.bypassed(Bypass(reason))
                    return module
        return through_kcache(original, given)

    @wrap(compiler, "_preprocess")
    def preprocess(original: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            with route.set(probing=True):
                return "" if route.ours else original(*args, **kwargs)
        except Exception:
            if route.lookup_only:  # with no compiler, CuPy can't even look in its own cache
                raise NotStored from None
            raise


def _patch_nvcc(dropin: DropIn) -> None:
    compiler = cupy_compiler()

    @wrap(compiler, "compile_using_nvcc")
    def run_nvcc(original: Any, *args: Any, **kwargs: Any) -> Any:
        given = by_name(original, args, kwargs)
        source, options = given["source"], tuple(given["options"])
        capability = str(given["arch"] or compiler._get_arch())
        is_separate = bool(given["separate_compilation"])
        call = NvccCall(source, options, capability, given["code_type"], is_separate)
        try:
            result = None if route.probing else answer(dropin, source, call)
        except SourceError as error:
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


def count_unrecognised(bypassed: Callable[[], None]) -> None:
    """Call `bypassed` for each module that an unrecognised CuPy compiles or takes from its cache.

    Do nothing if that CuPy lacks `_compile_module_with_cache`, which all known releases have.
    """
    if hasattr(cupy_compiler(), "_compile_module_with_cache"):

        @wrap(cupy_compiler(), "_compile_module_with_cache")
        def count(original: Any, *args: Any, **kwargs: Any) -> Any:
            bypassed()
            return original(*args, **kwargs)


_EMITS = {"cubin": "cubin", "ptx": "ptx", "lto": "ltoir"}


def _patch_nvrtc(dropin: DropIn) -> None:
    compiler = cupy_compiler()

    @wrap(compiler.nvrtc, "getVersion")
    def version(original: Any) -> Any:
        if not has_nvrtc() and dropin.may_do_without_nvrtc():
            built_for = compiler.driver.get_build_version()
            return built_for // 1000, built_for % 1000 // 10
        return original()

    @wrap(compiler.nvrtc, "createProgram")
    def create_handle(original: Any, *args: Any, **kwargs: Any) -> Any:
        return original(*args, **kwargs) if has_nvrtc() or not route.is_creating else 0

    @wrap(compiler, "_jitify_prep")
    def jitify(original: Any, source: str, *args: Any, **kwargs: Any) -> Any:
        # Report the bypass first, since Jitify's search for headers takes a minute.
        answer(dropin, source, Bypass(BypassReason.JITIFY))
        with interception_suspended():
            prepared = original(source, *args, **kwargs)
        route.has_jitified = True
        return prepared

    @wrap(compiler._NVRTCProgram, "__init__")
    def create(original: Any, program: Any, *args: Any, **kwargs: Any) -> None:
        # Give the source a name, or NVRTC would search the working directory for its includes.
        if route.is_unnamed and args[1:2] == ("",):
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
                result = answer(dropin, program.src, _call_of(program, tuple(options)))
        except SourceError as error:
            raise compiler.CompileException(error.log, program.src, program.name, options) from None
        if result is None:
            with interception_suspended():
                return original(program, options, log_stream)
        if log_stream is not None:
            log_stream.write(result.log)
        route.compiled = result if route.ours else None
        return result.binary, dict(result.lowered_names) or None


def _call_of(program: Any, options: tuple[str, ...]) -> NvrtcCall | Bypass:
    if program.kcache_has_headers:
        return Bypass(BypassReason.JITIFY)
    if program.method not in _EMITS:
        return Bypass(BypassReason.OPTIONS, cause=Cause.OUTPUT)
    names = program.name_expressions or ()
    return NvrtcCall(program.src, program.name, options, _EMITS[program.method], names)


def _patch_linker(dropin: DropIn) -> None:
    compiler, functions = cupy_compiler(), sys.modules["cupy.cuda.function"]

    class Functions:
        """Replaces cupy.cuda.function for cupy.cuda.compiler alone, to intercept `LinkState`."""

        def __getattr__(self, name: str) -> Any:
            if name == "LinkState" and route.compiled:
                return functools.partial(_LinkState, dropin, functions.LinkState)
            return getattr(functions, name)

    compiler.function = Functions()

    @wrap(compiler, "_get_cudadevrt_path")
    def device_runtime(original: Any) -> Any:
        return "" if route.compiled else original()  # a stored link does not need the file


class _LinkState:
    """Replaces CuPy's `LinkState` for code that kcache has just returned to CuPy.

    `complete` gets the link from kcache, and falls back to the driver's linker.
    """

    def __init__(self, dropin: DropIn, driver_link_state: Any) -> None:
        self._dropin = dropin
        self._driver_link_state = driver_link_state

    def add_ptr_data(self, *arguments: Any) -> None:
        self._code = arguments

    def add_ptr_file(self, _: str) -> None:
        pass

    def complete(self) -> Any:
        compiled, route.compiled = route.compiled, None
        if compiled and (linked := self._dropin.link(compiled)):
            return linked
        self._dropin.bypassed(Bypass(BypassReason.DEVICE_LINKING))
        state = self._driver_link_state()
        state.add_ptr_data(*self._code)
        state.add_ptr_file(cupy_compiler()._get_cudadevrt_path())
        return state.complete()
