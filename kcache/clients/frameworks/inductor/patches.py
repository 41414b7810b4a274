"""Patch the modules of Inductor and AOTAutograd, each as soon as the program has imported it."""

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from types import ModuleType
from typing import Any

from kcache.clients.frameworks.adapter import Adapter, components, rebind, require
from kcache.clients.frameworks.inductor import folder, graphs, requests, tunings
from kcache.clients.frameworks.inductor.calls import adapter, subject
from kcache.clients.patching import ThreadState, by_name
from kcache.ipc import run_state
from kcache.model import client_table

_COMPILERS = ("fw_compiler", "bw_compiler", "inference_compiler", "partition_fn")


class _State(ThreadState):
    saving: Any = None  # the graph that Inductor is writing to its own folder
    compilers: Sequence[object] = ()  # the functions that AOTAutograd hands its graphs to


_state = _State()


def install(module: ModuleType) -> None:
    """Patch one of the modules in `PATCHES`, which has been imported."""
    adapter.install(sys.modules["torch"].__version__, partial(PATCHES[module.__name__], module))


def _patch_graphs(codecache: ModuleType) -> None:
    _patch_cache(codecache.FxGraphCache, "_save_graph", "compiled_graph")
    folder.patch_sources(codecache)

    @adapter.wrap(codecache, "compiled_fx_graph_hash", "gm", "example_inputs", "fx_kwargs")
    def make_key(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        key, lines = result = original(*args, **kwargs)
        with adapter.shielded():
            if not Adapter.is_fresh_cache:
                graphs.expect(requests.of_a_graph(key, lines, by_name(original, args, kwargs)))
        return result

    @adapter.wrap(codecache.FxGraphCache, "_lookup_graph", "key")
    def look_up(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Count a miss even if Inductor turns down what it found, as for a new libdevice."""
        if graphs.state.load:  # an autograd graph is loading its parts
            return original(*args, **kwargs)
        with graphs.loading() as settle:
            result = original(*args, **kwargs)
            settle(result[0] is not None)
        return result


def _patch_autograd(autograd_cache: ModuleType) -> None:
    require(autograd_cache, "check_node_safe", "node")
    _patch_cache(autograd_cache.AOTAutogradCache, "save", "entry")

    @adapter.wrap(autograd_cache, "autograd_cache_key", "example_inputs", "config")
    def make_key(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        key, lines = result = original(*args, **kwargs)
        with adapter.shielded():
            if graphs.state.load and not Adapter.is_fresh_cache:
                given = by_name(original, args, kwargs)
                lookup = requests.of_an_autograd_graph(key, lines, given, _state.compilers)
                if isinstance(lookup, str):
                    graphs.refuse(key)
                    adapter.bypassed(subject().name, f"traced again: {lookup}", compiles=False)
                else:
                    graphs.expect(lookup)
        return result

    @adapter.wrap(autograd_cache.AOTAutogradCache, "try_load")
    def try_load(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        with graphs.loading() as settle:
            result = original(*args, **kwargs)
            settle((result[0] if isinstance(result, tuple) else result) is not None)
        return result


def _patch_tracer(aot_autograd: ModuleType) -> None:
    @adapter.wrap(aot_autograd, "aot_module_simplified", *_COMPILERS)
    def trace(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        given = by_name(original, args, kwargs)
        with _state.set(compilers=[given.get(name) for name in _COMPILERS]):
            return original(*args, **kwargs)

    rebind(aot_autograd, "aot_module_simplified")


def _patch_cache(cache_class: Any, save: str, saved: str) -> None:
    """Patch one of the two caches of guarded graphs. Its method `save` takes a graph as `saved`."""
    write_unpatched = cache_class._write_to_local_cache

    @adapter.wrap(cache_class, "find_guarded_entry", "key", "local", "remote_cache")
    def find(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        given = by_name(original, args, kwargs)
        if given["remote_cache"] is not None:
            adapter.stand_aside("the program has a remote cache of its own")
            graphs.state.has_missed = True
            return original(**given)

        def search(local: bool, remote: Any) -> Any:
            return original(**given | {"local": local, "remote_cache": remote})

        return graphs.find(given["key"], given["local"], search, write_unpatched)

    @adapter.wrap(cache_class, save, saved)
    def save_graph(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        with _state.set(saving=by_name(original, args, kwargs)[saved]):
            return original(*args, **kwargs)

    @adapter.wrap(cache_class, "_write_to_local_cache", "key", "content")
    def write(original: Any, key: str, content: bytes) -> None:
        with adapter.shielded():
            if _state.saving is None:  # the program has called `load_cache_artifacts`
                graphs.loaded_keys.add(key)
            else:
                graphs.put(key, _state.saving, content)
        original(key, content)


def _patch_compiles(compile_fx: ModuleType) -> None:
    @adapter.wrap(compile_fx, "fx_codegen_and_compile")
    def compile_graph(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not graphs.state.has_missed:
            why = "Inductor's cache is off, or can't hold this graph"
            why = "the program compiles under fresh_cache" if Adapter.is_fresh_cache else why
            with adapter.shielded():
                adapter.bypassed(subject().name, why)
        graphs.state.has_missed = False
        return original(*args, **kwargs)


def _patch_fresh_cache(utils: ModuleType) -> None:
    @adapter.wrap(utils, "fresh_cache")
    @contextmanager
    def fresh_cache(original: Any, /, *args: Any, **kwargs: Any) -> Iterator[Any]:
        before, Adapter.is_fresh_cache = Adapter.is_fresh_cache, True
        try:
            with original(*args, **kwargs) as value:
                yield value
        finally:
            Adapter.is_fresh_cache = before

    rebind(utils, "fresh_cache", "fresh_inductor_cache")


def _patch_workers(subproc_pool: ModuleType) -> None:
    @adapter.wrap(subproc_pool, "python_subprocess_env")
    def environment(original: Any) -> Any:
        """Have the compile workers use this process's cache. Their parent gives any warnings."""
        env = {"KCACHE_LOG": "error"} | original()
        with adapter.shielded():
            parts = components()
            env |= parts.settings.as_variables() | {
                run_state.CLIENTS: ",".join(parts.settings.enabled_clients),
                run_state.IMPORTS: client_table.watched_imports(),
                run_state.LAUNCHER: parts.launcher,
                "PYTHONPATH": os.pathsep.join([run_state.SITE, env["PYTHONPATH"]]),
            }
            if recordings := parts.reporter.recordings:
                env[run_state.RECORDING] = "\n".join(recordings)
        return env


# model/client_table.py lists the same modules.
PATCHES: dict[str, Callable[[ModuleType], None]] = {
    "torch._inductor.utils": _patch_fresh_cache,
    "torch._inductor.codecache": _patch_graphs,
    "torch._functorch._aot_autograd.autograd_cache": _patch_autograd,
    "torch._functorch.aot_autograd": _patch_tracer,
    "torch._inductor.compile_fx": _patch_compiles,
    "torch._inductor.triton_bundler": folder.patch_bundles,
    "torch._inductor.runtime.autotune_cache": tunings.patch,
    "torch._inductor.compile_worker.subproc_pool": _patch_workers,
}
