"""Triton's cache manager: it writes kernels into Triton's folder, and serves tunings and launchers.

The folder stays as Triton lays it out, since Inductor reads it directly. No kernel is taken from
it.
"""

import json
import os
import time
import weakref
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, NamedTuple

from kcache.clients.frameworks import conditions, own_folder
from kcache.clients.frameworks.adapter import Adapter, components
from kcache.clients.frameworks.artifacts import ArtifactRequest, Conditions, Kind
from kcache.clients.frameworks.triton.calls import Tuning, Written, adapter, driver, state
from kcache.ipc.answer import Answer
from kcache.model.request import content_digest
from kcache.util import filesystem

_TUNING = ".autotune.json"
_LAUNCHER_WAIT_SECONDS = 30  # Triton does not say if gcc has failed, so this wait is short


class _Lookup(NamedTuple):
    """The lookup of a tuning or a launcher."""

    request: ArtifactRequest
    conditions: Conditions
    is_kept_by_triton: bool  # False for a tuning that the program has not asked to keep

    def accepts(self, found: Answer) -> bool:
        """Return False for a tuning that was not asked for, if some of a job's ranks may lack it.

        A rank that hits skips launches, which another rank may wait for.
        """
        return self.is_kept_by_triton or adapter.cache.is_released(found)


class Manager:
    """Triton's cache manager for one key. It wraps `folder`, which is Triton's own manager."""

    def __init__(self, folder: Any) -> None:
        self._folder = folder
        self._kernel: Written | None = None  # once the key has turned out to be a served kernel's
        self._started = time.monotonic()
        self._held = ExitStack()
        weakref.finalize(self, self._held.close)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._folder, name)

    def get_group(self, filename: str) -> Any:
        """Return None for a kernel that kcache serves, so that Triton runs its front end."""
        self._kernel = state.written
        if not self._kernel:
            return self._folder.get_group(filename)
        self._kernel.key = self._folder.key
        return None

    def put_group(self, filename: str, group: dict[str, str]) -> Any:
        if not self._kernel:
            return self._folder.put_group(filename, group)
        content = json.dumps({"child_paths": group}).encode()
        return own_folder.mend(self._path(f"__grp__{filename}"), content)

    def get_file(self, filename: str) -> str | None:
        """Return the path of a tuning or a launcher, or None to have Triton make it."""
        with adapter.shielded():
            if lookup := self._lookup(filename):
                path = self._find(filename, lookup)
                self._started = time.monotonic()
                return path
        found: str | None = self._folder.get_file(filename)
        return found

    def _find(self, filename: str, lookup: _Lookup) -> str | None:
        cache, (request, needs, is_kept) = adapter.cache, lookup
        files = cache.get(request, needs, lookup.accepts)
        if files is None and is_kept and cache.may_use_own_folder(request):
            data = own_folder.read(self._path(filename))
            if data and own_folder.looks_whole(filename, data):
                components().reporter.hit_in_own_folder(adapter.client)
                return self._served(filename, data, lookup)
        # Ranks don't wait for each other's tunings, since a kernel may need all ranks to run.
        if files is None and request.kind is Kind.LIBRARY:
            state.launcher_lock.close()  # which this thread still holds if its last build failed
            state.launcher_lock = self._held
            self._held.enter_context(cache.lock(request, _LAUNCHER_WAIT_SECONDS))
            files = cache.get(request, needs, lookup.accepts)
        return self._served(filename, files[filename], lookup) if files else None

    def put(self, data: Any, filename: str, binary: bool = True) -> str:
        content = data if isinstance(data, bytes) else str(data).encode()
        if self._kernel:
            self._kernel.files[filename] = content
            return own_folder.mend(self._path(filename), content)
        with adapter.shielded():
            if lookup := self._lookup(filename):
                seconds = time.monotonic() - self._started
                adapter.cache.missed(lookup.request, lookup.conditions)
                adapter.cache.put(lookup.request, lookup.conditions, {filename: content}, seconds)
                return self._served(filename, content, lookup)
        return str(self._folder.put(data, filename, binary))

    def _lookup(self, filename: str) -> _Lookup | None:
        """Describe a tuning or a launcher. Return None for a file that is left to Triton."""
        key = f"{self._folder.key}/{filename}"
        if filename.endswith(_TUNING) and state.tuning:
            needs = partial(_conditions_of, state.tuning, driver().get_current_device())
            request = state.tuning.request._replace(framework_key=key)
            return _Lookup(request, needs, state.tuning.is_asked_for)
        if filename.endswith(".so") and state.is_own_library and not Adapter.is_fresh_cache:
            name = filename.partition(".")[0]
            request = ArtifactRequest(adapter.client, Kind.LIBRARY, key, name, adapter.version)
            return _Lookup(request, conditions.of_host_code, True)
        return None

    def _served(self, filename: str, data: bytes, lookup: _Lookup) -> str:
        """Release any build lock, write a tuning or a launcher, and return its path.

        The path is that of a private copy if one can be made, since truncating a loaded library
        crashes the program. Triton's folder gets the file only if Triton would have kept it.
        """
        self._held.close()
        copy = ""
        with suppress(OSError):
            private = filesystem.private_folder(filesystem.temporary_parent())
            if private and not os.statvfs(private).f_flag & os.ST_NOEXEC:
                copy = own_folder.mend(f"{private}/triton/{content_digest(data)}/{filename}", data)
        if lookup.is_kept_by_triton or not copy:
            own_folder.mend(self._path(filename), data)
        return copy or self._path(filename)

    def _path(self, filename: str) -> str:
        return os.path.join(self._folder.cache_dir, filename)


def _conditions_of(tuning: Tuning, device: int) -> dict[str, str]:
    benchmark = {"do_bench": tuning.do_bench} if tuning.do_bench else {}
    return conditions.of_a_tuning(device) | benchmark
