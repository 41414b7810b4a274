"""Mend the files in Inductor's own folder, and keep damaged ones out of the store."""

import os
import sys
import time
from types import ModuleType
from typing import Any

from kcache.clients.frameworks import own_folder
from kcache.clients.frameworks.inductor.calls import adapter
from kcache.clients.patching import by_name

_STARTED = time.time() - 1  # a file's time may lag behind this clock
_LOCK_SECONDS = 600


def patch_sources(codecache: ModuleType) -> None:
    """Mend each generated source. Inductor names it by its hash, and never writes it again."""

    @adapter.wrap(codecache, "write", "content")
    def write(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        key, path = result = original(*args, **kwargs)
        with adapter.shielded():
            content = by_name(original, args, kwargs)["content"]
            own_folder.mend(path, content if isinstance(content, bytes) else content.encode())
            if path.endswith(".cpp") and _is_cut(library := f"{path.removesuffix('.cpp')}.so"):
                # Another process may be linking it just now, under this lock.
                lock = f"{codecache.get_lock_dir()}/{key}.lock"
                with sys.modules["torch.utils._filelock"].FileLock(lock, timeout=_LOCK_SECONDS):
                    if _is_cut(library):
                        os.unlink(library)
        return result

    @adapter.wrap(codecache.FxGraphCache, "cache_hit_post_compile", "graph")
    def load(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        with adapter.shielded():
            graph = by_name(original, args, kwargs)["graph"]
            if os.path.exists(path := codecache.get_path(graph.cache_key, "py")[2]):
                own_folder.mend(path, graph.source_code.encode())
        return original(*args, **kwargs)


def _is_cut(path: str) -> bool:
    return os.path.exists(path) and not own_folder.looks_whole(path, own_folder.read(path))


def patch_bundles(triton_bundler: ModuleType) -> None:
    bundler = triton_bundler.TritonBundler

    @adapter.wrap(bundler, "read_and_emit", "bundle")
    def emit(original: Any, bundle: Any) -> Any:
        """Mend the kernels that are in Triton's folder already."""
        with adapter.shielded():
            for kernel in bundle.kernel_artifacts:
                folder = _folder_of(kernel)
                for file in kernel.artifacts if os.path.isdir(folder) else ():
                    data = file.payload
                    if file.filename.endswith(".json"):
                        data = data.replace(bundler._REPLACE_BYTES, os.fsencode(folder))
                    own_folder.mend(os.path.join(folder, file.filename), data)
        return original(bundle)


def has_sound_kernels(graph: Any) -> bool:
    """Return whether the kernels that Inductor has bundled from Triton's folder may be stored.

    None may have been cut there. Unless kcache serves Triton, and so has just written or checked
    them, they must also be newer than this process.
    """
    triton = sys.modules.get("kcache.clients.frameworks.triton.calls")
    are_checked = triton and triton.adapter.is_serving and triton.has_stock_manager()
    for kernel in getattr(graph._triton_bundle, "kernel_artifacts", ()):
        for file in (x for x in kernel.artifacts if x.filename.endswith((".cubin", ".json"))):
            if not own_folder.looks_whole(file.filename, file.payload):
                return False
            if (
                not are_checked
                and os.path.getmtime(f"{_folder_of(kernel)}/{file.filename}") < _STARTED
            ):
                return False
    return True


def _folder_of(kernel: Any) -> str:
    device = sys.modules["torch"].cuda.current_device() if kernel.device is None else kernel.device
    base = sys.modules["torch._inductor.triton_bundler"].triton_cache_dir(device)
    return f"{base}/{kernel.kernel_hash}"
