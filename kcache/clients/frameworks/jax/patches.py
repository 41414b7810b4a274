"""Serve JAX's executables from the store, as its persistent compilation cache.

JAX's cache folder stays unset, so no path gets into its keys.
"""

import os
import sys
import time
from contextlib import ExitStack
from types import ModuleType, SimpleNamespace
from typing import Any

from kcache.clients.frameworks import conditions
from kcache.clients.frameworks.adapter import Adapter
from kcache.clients.patching import ThreadState, by_name, wrap
from kcache.model import stored
from kcache.model.artifact import ArtifactRequest, Kind

adapter = Adapter("jax")

_FILE = "executable"


class _Compile:
    """The cache that JAX sees during one compile. It has the methods of JAX's `CacheInterface`."""

    def __init__(self, request: ArtifactRequest, at_end: ExitStack) -> None:
        """`request` lacks its key. `at_end` is closed when JAX has the executable."""
        self._request = request
        self._needs = conditions.of_cpu_code if request.arch == "host" else conditions.of_host_code
        self._at_end = at_end
        self._started = time.monotonic()
        self.is_settled = False  # the executable was found, or was stored

    def get(self, key: str) -> bytes | None:
        with adapter.shielded():
            if files := adapter.cache.get(self._request._replace(framework_key=key), self._needs):
                self.is_settled = True
                return files[_FILE]
        self._at_end.enter_context(adapter.compiling())
        return None

    def put(self, key: str, value: bytes) -> None:
        if len(value) > stored.MAX_BYTES:  # as with weights for constants, which don't compress
            return
        request, self.is_settled = self._request._replace(framework_key=key), True
        with adapter.shielded():
            adapter.cache.missed(request, self._needs)
            adapter.cache.put(
                request, self._needs, {_FILE: value}, time.monotonic() - self._started
            )


class _State(ThreadState):
    compile: _Compile | None = None


_state = _State()


def install(jax: ModuleType) -> None:
    if not adapter.accepts(jax.__version__, "0.7", "0.11"):
        return
    compiler, cache, config = (
        sys.modules[f"jax._src.{x}"] for x in ("compiler", "compilation_cache", "config")
    )

    @wrap(compiler, "compile_or_get_cached")
    def compile_or_get_cached(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        request = None
        with adapter.shielded():
            if obstacle := _obstacle(config):
                adapter.stand_aside(obstacle)
            else:
                request = _request(SimpleNamespace(**by_name(original, args, kwargs)))
        if request is None:
            return original(*args, **kwargs)
        with ExitStack() as at_end:
            at_end.enter_context(_state.set(compile=(call := _Compile(request, at_end))))
            at_end.enter_context(config.persistent_cache_min_compile_time_secs(0))
            executable = original(*args, **kwargs)
        if not call.is_settled:
            adapter.bypassed(request.name, "it can't be serialized, or is over 256 MiB")
        return executable

    @wrap(cache, "_get_cache")
    def get_cache(original: Any, backend: Any) -> Any:
        return _state.compile or original(backend)

    def unless_serving(original: Any, data: bytes) -> Any:
        return data if _state.compile else original(data)  # the store compresses its files itself

    wrap(cache, "compress_executable")(unless_serving)
    wrap(cache, "decompress_executable")(unless_serving)

    def or_else(failure: Any) -> Any:
        """Return a wrapper that hides errors, of which JAX would warn only due to kcache."""

        def wrapper(original: Any, *args: Any, **kwargs: Any) -> Any:
            try:
                return original(*args, **kwargs)
            except Exception:
                if not _state.compile:
                    raise
                _state.compile.is_settled = False
                return failure

        return wrapper

    wrap(cache, "get_executable_and_time")(or_else((None, None)))
    wrap(cache, "put_executable_and_time")(or_else(None))


def _obstacle(config: Any) -> str:
    """Return why kcache must leave JAX's cache alone, or ""."""
    if config.compilation_cache_dir.value:
        return "the program has a compilation cache folder of its own"
    if not config.enable_compilation_cache.value:
        return "the program has turned its compilation cache off"
    if "xla_dump" in os.environ.get("XLA_FLAGS", ""):
        return "XLA is set to dump its compiles"
    if "jax.experimental.serialize_executable" in sys.modules:
        return "the program serializes executables, which XLA gets wrong for those from a cache"
    if sys.modules["jax._src.distributed"].global_state.num_processes > 1:
        # XLA's processes share out a compile's tuning, so those that miss wait for any that hit.
        return "processes of jax.distributed could hang unless all of them hit or all miss"
    return ""


def _request(call: Any) -> ArtifactRequest:
    """Describe a call of `compile_or_get_cached`, whose arguments are the attributes of `call`."""
    module, arch = call.computation, _arch_of(call.devices.flat[0])
    functions = (
        each.attributes for each in module.body.operations if "function_type" in each.attributes
    )
    details = {"signature": next((str(each["function_type"]) for each in functions), "")}
    name = str(module.operation.attributes["sym_name"]).strip('"')
    return ArtifactRequest(
        adapter.client, Kind.EXECUTABLE, "", name, adapter.version, arch, "", details
    )


def _arch_of(device: Any) -> str:
    if device.platform == "cpu":
        return "host"
    capability = str(getattr(device, "compute_capability", "")).replace(".", "")
    return f"sm_{capability}" if capability else str(device.platform)
