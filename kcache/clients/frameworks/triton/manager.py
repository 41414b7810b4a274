"""Triton's cache manager: it serves kernels, tunings and launchers from the store.

Triton's folder stays as Triton lays it out, since Inductor reads it directly. It is filled or
mended from the store before Triton reads it.
"""

import json
import os
import sys
import time
import weakref
from contextlib import ExitStack, suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from kcache.clients.frameworks import conditions, own_folder
from kcache.clients.frameworks.adapter import components
from kcache.clients.frameworks.triton.calls import (
    Compile,
    adapter,
    is_debugging,
    kernel_request,
    state,
)
from kcache.model.artifact import ArtifactRequest, Kind
from kcache.model.request import content_digest
from kcache.util import filesystem

if TYPE_CHECKING:
    from kcache.cache.artifacts import Conditions

_TUNING = ".autotune.json"
_BINARIES = (".cubin", ".hsaco")
_LAUNCHER_WAIT_SECONDS = 30  # Triton does not say if gcc has failed, so this wait is short


class Manager:
    """Triton's cache manager for one key. It wraps `folder`, which is Triton's own manager."""

    def __init__(self, folder: Any) -> None:
        self._folder = folder
        self._call = state.compile
        self._request: ArtifactRequest | None = None  # of a kernel that Triton is compiling
        self._written: dict[str, bytes] = {}
        self._started = time.monotonic()
        self._held = ExitStack()
        weakref.finalize(self, self._held.close)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._folder, name)

    def get_group(self, filename: str) -> dict[str, str] | None:
        """Return the paths of a kernel's files, or None to have Triton compile it."""
        name = filename.removesuffix(".json")
        with adapter.shielded():
            if self._call and is_debugging(self._call):
                adapter.bypassed(name, "Triton is set to compile anyway, or to dump or override IR")
                self._call.at_end.enter_context(adapter.compiling())
            elif self._call:
                return self._get_kernel(self._call, kernel_request(self.key, name, self._call))
        found: dict[str, str] | None = self._folder.get_group(filename)
        return found

    def _get_kernel(self, call: Compile, request: ArtifactRequest) -> dict[str, str] | None:
        cache, metadata = adapter.cache, f"{request.name}.json"
        call.files = call.files or cache.get(request, conditions.none)
        if call.files is None:
            call.at_end.enter_context(cache.lock(request, components().settings.timeout))
            call.files = cache.get(request, conditions.none) or self._adopted(request, metadata)
        if call.files is not None:
            return self._mended(metadata, call.files)
        cache.missed(request, conditions.none)
        call.at_end.enter_context(adapter.compiling())
        self._request, self._started = request, time.monotonic()
        return None

    def _adopted(self, request: ArtifactRequest, metadata: str) -> dict[str, bytes] | None:
        """Store and return the kernel if Triton's own folder has it whole."""
        paths: dict[str, str] = {}
        with suppress(OSError, ValueError, AttributeError):
            paths = self._folder.get_group(metadata) or {}
        files = {name: own_folder.read(path) or b"" for name, path in paths.items()}
        is_complete = metadata in files and any(name.endswith(_BINARIES) for name in files)
        if is_complete and all(own_folder.looks_whole(*file) for file in files.items()):
            return files if adapter.cache.adopt(request, conditions.none, files) else None
        return None

    def _mended(self, metadata: str, files: dict[str, bytes]) -> dict[str, str]:
        """Write a kernel's files and its group file into Triton's folder. Return the paths."""
        paths = {name: own_folder.mend(self._path(name), data) for name, data in files.items()}
        own_folder.mend(
            self._path(f"__grp__{metadata}"), json.dumps({"child_paths": paths}).encode()
        )
        return paths

    def put_group(self, filename: str, group: dict[str, str]) -> Any:
        with adapter.shielded():
            if self._call and self._request:
                self._call.files = files = {name: self._written[name] for name in group}
                adapter.cache.put(self._request, conditions.none, files, self._seconds())
                return self._mended(filename, files)
        return self._folder.put_group(filename, group)

    def get_file(self, filename: str) -> str | None:
        """Return the path of a tuning or a launcher, or None to have Triton make it."""
        with adapter.shielded():
            if lookup := self._single_file(filename):
                data = self._get_single_file(filename, *lookup)
                self._started = time.monotonic()
                return None if data is None else self._served(filename, data)
        found: str | None = self._folder.get_file(filename)
        return found

    def _get_single_file(
        self, filename: str, request: ArtifactRequest, needs: "Conditions"
    ) -> bytes | None:
        cache = adapter.cache
        files = cache.get(request, needs)
        # Ranks don't wait for each other's tunings, since a kernel may need all ranks to run.
        if files is None and request.kind is Kind.LIBRARY:
            state.launcher_lock.close()  # which this thread still holds if its last build failed
            state.launcher_lock = self._held
            self._held.enter_context(cache.lock(request, _LAUNCHER_WAIT_SECONDS))
            files = cache.get(request, needs)
        return (
            files[filename]
            if files
            else own_folder.adopted(cache, request, needs, self._path(filename))
        )

    def put(self, data: Any, filename: str, binary: bool = True) -> str:
        data = data if isinstance(data, bytes) else str(data)
        with adapter.shielded():
            content = self._written[filename] = data if isinstance(data, bytes) else data.encode()
            if self._request:
                return own_folder.mend(self._path(filename), content)
            if lookup := self._single_file(filename):
                adapter.cache.missed(*lookup)
                adapter.cache.put(*lookup, {filename: content}, self._seconds())
                return self._served(filename, content)
        return str(self._folder.put(data, filename, binary))

    def _single_file(self, filename: str) -> tuple[ArtifactRequest, "Conditions"] | None:
        """Return the request and conditions of a tuning or a launcher; None for any other file."""
        key = f"{self.key}/{filename}"
        if filename.endswith(_TUNING) and state.tuning:
            device = sys.modules["triton.runtime"].driver.active.get_current_device()
            return state.tuning._replace(framework_key=key), partial(conditions.of_a_tuning, device)
        if filename.endswith(".so"):
            name = filename.partition(".")[0]
            request = ArtifactRequest(adapter.client, Kind.LIBRARY, key, name, adapter.version)
            return request, conditions.of_host_code
        return None

    def _served(self, filename: str, data: bytes) -> str:
        """Release any build lock, and write a tuning or a launcher into Triton's folder.

        Return the path of a second, private copy if one can be made, since truncating a loaded
        library crashes the program. Otherwise return the path in Triton's folder.
        """
        self._held.close()
        path = own_folder.mend(self._path(filename), data)
        with suppress(OSError):
            private = filesystem.private_folder(filesystem.temporary_parent())
            if private and not os.statvfs(private).f_flag & os.ST_NOEXEC:
                return own_folder.mend(f"{private}/triton/{content_digest(data)}/{filename}", data)
        return path

    def _path(self, filename: str) -> str:
        return os.path.join(self._folder.cache_dir, filename)

    def _seconds(self) -> float:
        return time.monotonic() - self._started
