"""The drop-in's hold on CuPy, by way of its private names.

CuPy still puts each kernel's source and options together, and still loads the result. kcache
turns off its disk cache, and takes the place of its calls to NVRTC, to nvcc and to the linker.
"""

import inspect
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from kcache.clients.cupy import link_patches, nvrtc_patches
from kcache.clients.cupy.handler import Handler, NotStored, NvccCall
from kcache.clients.cupy.routing import answer, by_name, cupy_compiler, route, wrap
from kcache.clients.fallback import Declined
from kcache.model.reasons import Bypass
from kcache.util.errors import RefusedError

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


def is_recognised() -> bool:
    compiler = cupy_compiler()
    try:
        return not compiler.runtime.is_hip and all(
            parameters <= inspect.signature(getattr(compiler, name)).parameters.keys()
            for name, parameters in _EXPECTED.items()
        )
    except (AttributeError, TypeError, ValueError):
        return False


def patch(handler: Handler) -> None:
    _patch_modules(handler)
    nvrtc_patches.patch(handler)
    _patch_nvcc(handler)
    link_patches.patch(handler)


def _patch_modules(handler: Handler) -> None:
    compiler = cupy_compiler()

    def through_kcache(original: Any, given: dict[str, Any]) -> Any:
        changed: dict[str, object] = {"cache_in_memory": True}
        if "extra_source" in given:  # large, and only hashed for CuPy's own cache
            changed["extra_source"] = None
        is_unnamed = not given["cache_in_memory"]
        with route.set(ours=True, is_unnamed=is_unnamed, declined=None, compiled=None):
            return original(**given | changed)

    def by_itself(original: Any, given: dict[str, Any], declined: Declined) -> Any:
        probes = getattr(compiler, "_empty_file_preprocess_cache", {})
        for key in [key for key, said in list(probes.items()) if not said]:
            probes.pop(key, None)  # it was skipped, and CuPy's own keys rest on it
        with route.set(ours=False, is_unnamed=False, declined=declined):
            return original(**given)

    @wrap(compiler, "_compile_with_cache_cuda")
    def make_module(original: Any, *args: Any, **kwargs: Any) -> Any:
        given = by_name(original, args, kwargs)
        backend, options, lto = given["backend"], given["options"], given.get("to_ltoir", False)
        if declined := handler.declines(backend, given["jitify"], options, lto):
            handler.bypassed(declined)
            return by_itself(original, given, declined)
        is_linked = not lto and (
            compiler._is_cudadevrt_needed(options) or given.get("enable_cooperative_groups")
        )
        if (backend != "nvrtc" or is_linked) and handler.may_use_own_cache():
            reason = Bypass.DEVICE_LINKING if backend == "nvrtc" else Bypass.NVCC
            with route.set(only_looks=True):
                with suppress(NotStored):
                    return through_kcache(original, given)
                with suppress(NotStored):
                    module = by_itself(original, given, Declined(reason))
                    handler.bypassed(Declined(reason))
                    return module
        return through_kcache(original, given)

    @wrap(compiler, "_preprocess")
    def preprocess(original: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            with route.set(probing=True):
                return "" if route.ours else original(*args, **kwargs)
        except Exception:
            if route.only_looks:  # with no compiler, CuPy can't even look in its own cache
                raise NotStored from None
            raise


def _patch_nvcc(handler: Handler) -> None:
    compiler = cupy_compiler()

    @wrap(compiler, "compile_using_nvcc")
    def run_nvcc(original: Any, *args: Any, **kwargs: Any) -> Any:
        given, result = by_name(original, args, kwargs), None
        source, options = given["source"], tuple(given["options"])
        capability, is_separate = (
            given["arch"] or compiler._get_arch(),
            given["separate_compilation"],
        )
        call = NvccCall(source, options, str(capability), given["code_type"], bool(is_separate))
        try:
            result = None if route.probing else answer(handler, source, call)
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


def count_unrecognised(bypassed: Callable[[], None]) -> None:
    """Count what an unknown CuPy compiles, if it still has the function that all others have."""
    if hasattr(cupy_compiler(), "_compile_module_with_cache"):

        @wrap(cupy_compiler(), "_compile_module_with_cache")
        def count(original: Any, *args: Any, **kwargs: Any) -> Any:
            bypassed()
            return original(*args, **kwargs)
