"""Serve the best configurations of Inductor's kernels, which it keeps in its folder by default."""

import os
from types import ModuleType
from typing import Any

from kcache.clients.frameworks import conditions, own_folder
from kcache.clients.frameworks.adapter import Adapter
from kcache.clients.frameworks.artifacts import ArtifactRequest, Kind
from kcache.clients.frameworks.inductor.calls import adapter, arch, known_files
from kcache.clients.patching import by_name

_NAME = "_kcache_name"  # the attribute that gives a tuning's cache its kernel's name

_reported: set[str] = set()  # the keys whose misses are counted


def patch(autotune_cache: ModuleType) -> None:
    cache_class = autotune_cache.AutotuneCache

    @adapter.wrap(cache_class, "create", "inductor_meta")
    def create(original: Any, *args: Any, **kwargs: Any) -> Any:
        if cache := original(*args, **kwargs):
            with adapter.shielded():
                name = by_name(original, args, kwargs)["inductor_meta"].get("kernel_name", "kernel")
                vars(cache)[_NAME] = str(name)
        return cache

    @adapter.wrap(cache_class, "_read")
    def read(original: Any, cache: Any) -> Any:
        with adapter.shielded():
            if (request := _request(cache)) and not _is_in_place(request, cache.local_cache[1]):
                if request.arch != "host":  # a compile worker, which has no GPU, never tunes
                    _report_miss(request)
                return None
        return original(cache)

    @adapter.wrap(cache_class, "save", "time_taken_ns")
    def save(original: Any, cache: Any, /, *args: Any, **kwargs: Any) -> None:
        original(cache, *args, **kwargs)
        with adapter.shielded():
            if request := _request(cache):
                _report_miss(request)
                seconds = by_name(original, (cache, *args), kwargs)["time_taken_ns"] / 1e9
                name, data = request.framework_key, own_folder.read(cache.local_cache[1])
                if data and own_folder.looks_whole(name, data):
                    adapter.cache.put(request, conditions.of_a_tuning, {name: data}, seconds)


def _is_in_place(request: ArtifactRequest, path: str) -> bool:
    """Write the stored tuning to `path`. Return whether Inductor may read that file."""
    if files := adapter.cache.get(request, conditions.of_a_tuning):
        own_folder.mend(path, files[request.framework_key])
        return True
    is_whole = own_folder.looks_whole(path, own_folder.read(path))
    return is_whole and adapter.cache.may_use_own_folder(request)


def _request(cache: Any) -> ArtifactRequest | None:
    if cache.remote_cache:
        adapter.stand_aside("the program has a remote cache of its own")
    if cache.remote_cache or not cache.local_cache or Adapter.is_fresh_cache:
        return None
    key, name = os.path.basename(cache.local_cache[1]), vars(cache).get(_NAME, "kernel")
    about = (name, adapter.version, arch())
    return ArtifactRequest(adapter.client, Kind.TUNING, key, *about, versions=tuple(known_files))


def _report_miss(request: ArtifactRequest) -> None:
    if request.framework_key not in _reported:
        _reported.add(request.framework_key)
        adapter.cache.missed(request, conditions.of_a_tuning)
