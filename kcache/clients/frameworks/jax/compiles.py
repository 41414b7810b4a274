"""One compile that JAX asks XLA for: find its executable, or else store it once it is made."""

import copy
import os
import re
import time
from collections.abc import Callable, Mapping
from functools import cached_property, partial
from typing import Any

from kcache.clients.frameworks import conditions, defining_files
from kcache.clients.frameworks.adapter import components
from kcache.clients.frameworks.artifacts import ArtifactRequest, Kind
from kcache.clients.frameworks.jax import modules, serialization
from kcache.clients.frameworks.jax.calls import adapter, private
from kcache.model.entryfile import MAX_BYTES

_FILE = "executable"  # the compile's whole seconds in four bytes, then the serialized executable
_TIME_BYTES = 4
# XLA's options that write or read files, or print. A hit would skip that.
_HAS_EFFECTS = re.compile(r"dump|flagfile|_log|print|_(to|from|path|file|dir|directory)$")
_ONLY_A_PLACE = "xla_gpu_cuda_data_dir"
# JAX sets these to places in the program's own cache folder.
_IN_OWN_FOLDER = ("xla_gpu_per_fusion_autotune_cache_dir", "xla_gpu_kernel_cache_file")


class Compile:
    """A call of `compile_or_get_cached`. `given` are its arguments, by name."""

    def __init__(self, given: Mapping[str, Any]) -> None:
        self._given = given
        self._module, self._backend = given["computation"], given["backend"]
        self.name = str(self._module.operation.attributes["sym_name"]).strip('"')
        self.key = ""  # JAX's own, once it has made one
        self.has_reached_xla = False  # so the program's own cache folder has not answered

    @cached_property
    def _text(self) -> modules.Text:
        return modules.Text(self._module)

    @cached_property
    def _request(self) -> ArtifactRequest:
        """The request, without what only a miss or a recording needs."""
        arch = _arch_of(self._given["devices"].flat[0])
        key = self._key_without_own_folder() if _has_own_folder() else self.key
        return ArtifactRequest(
            adapter.client, Kind.EXECUTABLE, key, self.name, adapter.version, arch
        )

    def _key_without_own_folder(self) -> str:
        """Return the key that JAX would make if the program had no cache folder."""
        options = copy.deepcopy(self._given["compile_options"])
        debug_options = options.executable_build_options.debug_options
        for name in (name for name in _IN_OWN_FOLDER if getattr(debug_options, name)):
            setattr(debug_options, name, "")
        arguments = (self._module, self._given["devices"], options, self._backend)
        return str(private("compilation_cache").get_cache_key(*arguments))

    @property
    def may_use_own_folder(self) -> bool:
        return adapter.cache.may_use_own_folder(self._request)

    def executable(self, run: Callable[[], Any]) -> Any:
        """Return the stored executable, or else `run()`, which is XLA's compile."""
        self.has_reached_xla, obstacle = True, ""
        with adapter.shielded():
            obstacle = self._obstacle()
            if not obstacle and (served := self._served()):
                return served
        started = time.monotonic()
        with adapter.compiling():
            made = run()
        with adapter.shielded():
            if obstacle := obstacle or self._text.obstacle or self._put(made, started):
                adapter.bypassed(self.name, obstacle)
        return made

    def _obstacle(self) -> str:
        """Return why this compile must run, as far as that is known without printing its module."""
        options = self._given["compile_options"]
        flags = os.environ.get("XLA_FLAGS", "").split()
        if flags and not flags[0].startswith("--"):
            return "XLA_FLAGS names a file, which is not in the key"
        names = [flag.lstrip("-").partition("=")[0] for flag in flags if flag.startswith("--")]
        names += (name for name, _ in options.env_option_overrides)
        # XLA reads its variable once, so the program may have changed it since.
        names += (
            ["xla_dump_to"] if options.executable_build_options.debug_options.xla_dump_to else []
        )
        for name in names:
            if _HAS_EFFECTS.search(name) and name != _ONLY_A_PLACE:
                return f"with {name}, the compile has effects that a hit would skip"
        if self._given["host_callbacks"]:
            return "it calls back into Python, through an address that is part of its key"
        if private("config").enable_pgle.value:
            return "it is optimized with a profile of this very run"
        return "" if self.key else "XLA can't serialize it"

    def _conditions(self) -> dict[str, str]:
        is_for_cpu = self._request.arch == "host"
        return conditions.of_cpu_code() if is_for_cpu else conditions.of_host_code()

    def _served(self) -> Any:
        devices, options = self._given["executable_devices"], self._given["compile_options"]
        for found in adapter.cache.candidates(self._request, self._conditions):
            # In the old format, it may call Python, or hold data that others can read.
            if found.entry.is_old and (self._text.obstacle or self._text.has_data):
                continue
            read, started = partial(_serialized, found.entry.files), time.monotonic()
            try:
                executable = self._backend.deserialize_executable(read(), devices, options)
            except Exception:  # which the miss's reason will say
                continue
            serialization.remember(executable, read)
            # Printing the module takes time, so only a recording looks for its files again.
            versions = defining_files.as_loaded(found.entry.built.context.versions)
            versions = self._text.versions() if components().reporter.recordings else versions
            request = self._request._replace(versions=versions)
            adapter.cache.used(request, found, time.monotonic() - started)
            return executable
        return None

    def _put(self, executable: Any, started: float) -> str:
        """Count the miss and store the executable. Return why it can't be stored, or ""."""
        seconds = time.monotonic() - started
        try:
            data = int(seconds).to_bytes(_TIME_BYTES) + executable.serialize()
        except Exception as error:
            return f"XLA can't serialize it: {error}"
        if len(data) > MAX_BYTES:  # as with weights for constants, which don't compress
            return f"it is over {MAX_BYTES >> 20} MiB"
        operations = (each.attributes for each in self._module.body.operations)
        types = (str(each["function_type"]) for each in operations if "function_type" in each)
        details = {"function": self._text.function(self.name), "signature": next(types, "")}
        request = self._request._replace(details=details, versions=self._text.versions())
        adapter.cache.missed(request, self._conditions)
        has_data = self._text.has_data
        adapter.cache.put(request, self._conditions, {_FILE: data}, seconds, has_data=has_data)
        return ""


def _serialized(files: Mapping[str, bytes]) -> bytes:
    return files[_FILE][_TIME_BYTES:]


def _has_own_folder() -> bool:
    return bool(private("config").compilation_cache_dir.value)


def _arch_of(device: Any) -> str:
    if device.platform == "cpu":
        return "host"
    capability = str(getattr(device, "compute_capability", "")).replace(".", "")
    return f"sm_{capability}" if capability else str(device.platform)
