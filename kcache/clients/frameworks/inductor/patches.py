"""Serve torch.compile's graphs, autograd graphs and tunings from the store.

A stored graph reaches Inductor as the answer of a remote cache, but the switches for remote caches
stay off. They are part of Inductor's keys, so its own folder would stop hitting.
"""

import base64
import os
import re
import sys
import time
from collections.abc import Callable
from types import ModuleType, SimpleNamespace
from typing import Any

from kcache.clients.frameworks import conditions, own_folder
from kcache.clients.frameworks.adapter import Adapter
from kcache.clients.patching import ThreadState, by_name, wrap
from kcache.ipc import run_state
from kcache.model.artifact import ArtifactRequest, Kind, hashed

adapter = Adapter("inductor")

_PICKLE = "graph.pickle"
_KEY_PART = re.compile(r"\[(\w+)\] (\w+)")  # a line of a key's explanation: a hash, and of what
_CPU_KERNEL = b"cpp_fused"  # starts the name of each
_LONGEST_CODE = 1 << 16
_NAME = "_kcache_name"  # the attribute that gives a tuning's cache its kernel's name


class _State(ThreadState):
    saving: Any = None  # the graph that Inductor is writing to its own folder
    request: ArtifactRequest | None = None  # of the last lookup
    has_missed = False  # a graph has missed, so the next compile is counted already


_state = _State()
_key_parts: dict[str, dict[str, str]] = {}  # by key, from its making until its lookup
_missed: dict[str, tuple[ArtifactRequest, float]] = {}  # by key, with the time, until it is saved


def install(module: ModuleType) -> None:
    """Patch one of the modules in `PATCHES`, which has just been imported."""
    if adapter.accepts(sys.modules["torch"].__version__, "2.11", "2.14"):
        with adapter.shielded():
            PATCHES[module.__name__](module)


def _patch_graphs(codecache: ModuleType) -> None:
    _patch_cache(codecache.FxGraphCache, Kind.GRAPH, "_save_graph")
    wrap(codecache, "compiled_fx_graph_hash")(_note_key_parts)

    @wrap(codecache.FxGraphCache, "_lookup_graph")
    def look_up(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Count a miss if Inductor turns down a graph that it found, as for a new libdevice."""
        _state.request = None
        result = original(*args, **kwargs)
        with adapter.shielded():
            if result[0] is None and _state.request and not _state.has_missed:
                _note_miss(_state.request)
        return result


def _patch_autograd(autograd_cache: ModuleType) -> None:
    _patch_cache(autograd_cache.AOTAutogradCache, Kind.AUTOGRAD, "save")
    wrap(autograd_cache, "autograd_cache_key")(_note_key_parts)


def _note_key_parts(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Keep a key's graph and inputs, and a hash of each of its parts, to explain a miss with."""
    result = original(*args, **kwargs)
    with adapter.shielded():
        given = by_name(original, args, kwargs)
        graph, inputs = given.get("gm", given.get("mod")), given["example_inputs"]
        hashes: dict[str, str] = {}
        for match in filter(None, map(_KEY_PART.match, result[1])):
            hashes[match[2]] = hashes.get(match[2], "") + match[1]
        code = str(getattr(getattr(graph, "gm", graph), "code", "")).strip()
        _key_parts[result[0]] = {name: hashed(value) for name, value in hashes.items()} | {
            "signature": "\n".join(
                f"{x.dtype}{list(x.shape)}" for x in inputs if hasattr(x, "shape")
            ),
            "source": code if len(code) < _LONGEST_CODE else hashed(code),
        }
    return result


def _patch_cache(cache_class: Any, kind: Kind, save: str) -> None:
    """Patch one of Inductor's two caches of guarded graphs. `save` names its method for that."""

    @wrap(cache_class, "find_guarded_entry")
    def find(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        given = by_name(original, args, kwargs)
        if given["remote_cache"] is not None:
            adapter.stand_aside("the program has a remote cache of its own")
            _state.has_missed = True
            return original(**given)

        def search(local: bool, remote: Any) -> Any:
            return original(**given | {"local": local, "remote_cache": remote})

        return _find(kind, given["key"], given["local"], search)

    @wrap(cache_class, save)
    def save_graph(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        given = by_name(original, args, kwargs)
        with _state.set(saving=given.get("compiled_graph", given.get("entry"))):
            return original(*args, **kwargs)

    @wrap(cache_class, "_write_to_local_cache")
    def write(original: Any, key: str, content: bytes) -> None:
        with adapter.shielded():
            if _state.saving is not None and (missed := _missed.pop(key, None)):
                _put(*missed, _state.saving, content)
        original(key, content)


def _find(kind: Kind, key: str, local: bool, search: Callable[[bool, Any], Any]) -> Any:
    """Return the graph whose guards hold, its pickle and Inductor's notes, as `search` does.

    `search(local, remote)` is Inductor's lookup in its own folder and in a remote cache.
    """
    _state.request = request = None
    with adapter.shielded():
        about = (_traced_function(), adapter.version, _arch())
        request = ArtifactRequest(adapter.client, kind, key, *about, "", _key_parts.pop(key, {}))
        _state.request = request
        for needs in dict.fromkeys([_needs(request), _of_cpu_kernels]):
            for found in adapter.cache.candidates(request, needs):
                content = found.artifact.files[_PICKLE]
                answer = {"data": base64.b64encode(content)}
                if (result := search(False, SimpleNamespace(get={key: answer}.get)))[0]:
                    adapter.cache.used(found)
                    _note_cpu_kernels(content)
                    return result
    graph, content, _ = result = search(local, None)
    with adapter.shielded():
        if request and graph is None:
            _note_miss(request)
        elif request and _has_whole_kernels(graph):
            adapter.cache.adopt(
                request, _needs(request, content), {_PICKLE: content}, _guards(graph)
            )
    return result


def _note_miss(request: ArtifactRequest) -> None:
    _missed[request.framework_key] = request, time.monotonic()
    # An autograd graph is saved only once its backward pass has run, which may be never. So its
    # miss counts at that point, or an audit could never pass.
    if request.kind is Kind.GRAPH:
        _state.has_missed = True
        adapter.cache.missed(request, _needs(request))


def _put(request: ArtifactRequest, started: float, graph: Any, content: bytes) -> None:
    seconds, needs = time.monotonic() - started, _needs(request, content)
    if request.kind is Kind.AUTOGRAD:
        adapter.cache.missed(request, needs)
        seconds = 0  # most of it was its graphs' time, which is counted with them
    if _has_whole_kernels(graph):
        adapter.cache.put(request, needs, {_PICKLE: content}, seconds, _guards(graph))


def _needs(request: ArtifactRequest, pickled: bytes = b"") -> Callable[[], dict[str, str]]:
    """Return a graph's conditions. Its C++ has a vector width built in, which the key lacks."""
    is_for_this_cpu = request.arch == "host" or _CPU_KERNEL in pickled
    return _of_cpu_kernels if is_for_this_cpu else conditions.of_host_code


def _of_cpu_kernels() -> dict[str, str]:
    chosen = sys.modules["torch"].backends.cpu.get_cpu_capability()  # which a variable may lower
    return conditions.of_cpu_code() | {"instructions": str(chosen)}


def _note_cpu_kernels(pickled: bytes) -> None:
    if _CPU_KERNEL in pickled:
        why = "Inductor compiles them into its own folder"
        run_state.add_event("uncovered", client="CPU kernels", why=why, by_choice=True)


def _guards(graph: Any) -> str:
    return str(graph.guards_expr or "")


def _has_whole_kernels(graph: Any) -> bool:
    """Return False if a kernel that Inductor has bundled from Triton's folder was cut there."""
    kernels = getattr(getattr(graph, "_triton_bundle", None), "kernel_artifacts", ())
    files = (file for kernel in kernels for file in kernel.artifacts)
    binaries = (file for file in files if file.filename.endswith((".cubin", ".json")))
    return all(own_folder.looks_whole(file.filename, file.payload) for file in binaries)


def _traced_function() -> str:
    context = sys.modules["torch._guards"].TracingContext.try_get()
    return str(next((code.co_name for code in getattr(context, "traced_code", ())), "graph"))


def _arch() -> str:
    """Return the current GPU's target, or "host" if the program has not used one."""
    cuda = sys.modules["torch"].cuda
    if not cuda.is_initialized():
        return "host"
    major, minor = cuda.get_device_capability()
    return f"sm_{major}{minor}"


def _patch_compiles(compile_fx: ModuleType) -> None:
    @wrap(compile_fx, "fx_codegen_and_compile")
    def compile_graph(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not _state.has_missed:
            with adapter.shielded():
                why = "Inductor's cache is off, or can't hold this graph"
                adapter.bypassed(_traced_function(), why)
        _state.has_missed = False
        return original(*args, **kwargs)


def _patch_bundles(triton_bundler: ModuleType) -> None:
    bundler = triton_bundler.TritonBundler

    @wrap(bundler, "read_and_emit")
    def emit(original: Any, bundle: Any) -> Any:
        """Mend the kernels that are in Triton's folder already. Inductor would use them unseen."""
        with adapter.shielded():
            for kernel in bundle.kernel_artifacts:
                folder = os.path.join(
                    triton_bundler.triton_cache_dir(kernel.device), kernel.kernel_hash
                )
                for file in kernel.artifacts if os.path.isdir(folder) else ():
                    data = file.payload
                    if file.filename.endswith(".json"):
                        data = data.replace(bundler._REPLACE_BYTES, os.fsencode(folder))
                    own_folder.mend(os.path.join(folder, file.filename), data)
        return original(bundle)


def _patch_tunings(autotune_cache: ModuleType) -> None:
    cache_class = autotune_cache.AutotuneCache
    reported: set[str] = set()

    def request_of(cache: Any) -> ArtifactRequest | None:
        if cache.remote_cache:
            adapter.stand_aside("the program has a remote cache of its own")
        if cache.remote_cache or not cache.local_cache:
            return None
        key, name = os.path.basename(cache.local_cache[1]), vars(cache).get(_NAME, "kernel")
        return ArtifactRequest(adapter.client, Kind.TUNING, key, name, adapter.version, _arch())

    def report_miss(request: ArtifactRequest) -> None:
        if request.framework_key not in reported:
            reported.add(request.framework_key)
            adapter.cache.missed(request, conditions.of_a_tuning)

    @wrap(cache_class, "create")
    def create(original: Any, *args: Any, **kwargs: Any) -> Any:
        if cache := original(*args, **kwargs):
            meta = by_name(original, args, kwargs)["inductor_meta"]
            vars(cache)[_NAME] = str(meta.get("kernel_name", "kernel"))
        return cache

    @wrap(cache_class, "_read")
    def read(original: Any, cache: Any) -> Any:
        with adapter.shielded():
            if request := request_of(cache):
                path, needs = cache.local_cache[1], conditions.of_a_tuning
                if files := adapter.cache.get(request, needs):
                    own_folder.mend(path, files[request.framework_key])
                elif not own_folder.adopted(adapter.cache, request, needs, path):
                    if request.arch != "host":  # a compile worker, which has no GPU, never tunes
                        report_miss(request)
                    return None
        return original(cache)

    @wrap(cache_class, "save")
    def save(
        original: Any, cache: Any, config: Any, time_taken_ns: int, *args: Any, **kwargs: Any
    ) -> None:
        original(cache, config, time_taken_ns, *args, **kwargs)
        with adapter.shielded():
            if request := request_of(cache):
                report_miss(request)
                name, data = request.framework_key, own_folder.read(cache.local_cache[1])
                if data and own_folder.looks_whole(name, data):
                    adapter.cache.put(
                        request, conditions.of_a_tuning, {name: data}, time_taken_ns / 1e9
                    )


def _patch_workers(subproc_pool: ModuleType) -> None:
    @wrap(subproc_pool, "python_subprocess_env")
    def environment(original: Any) -> Any:
        """Have the compile workers load the adapters too. Their parent gives any warnings."""
        env = {"KCACHE_LOG": "error"} | original()
        return env | {"PYTHONPATH": os.pathsep.join([run_state.SITE, env["PYTHONPATH"]])}


# run/site/sitecustomize.py lists the same modules.
PATCHES: dict[str, Callable[[ModuleType], None]] = {
    "torch._inductor.codecache": _patch_graphs,
    "torch._functorch._aot_autograd.autograd_cache": _patch_autograd,
    "torch._inductor.compile_fx": _patch_compiles,
    "torch._inductor.triton_bundler": _patch_bundles,
    "torch._inductor.runtime.autotune_cache": _patch_tunings,
    "torch._inductor.compile_worker.subproc_pool": _patch_workers,
}
