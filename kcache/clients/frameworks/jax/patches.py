"""Serve JAX's executables from the store, at the point where JAX would have XLA compile one.

That is below JAX's own persistent cache, so a folder that the program has chosen is still read and
written as JAX decides.
"""

import os
from functools import partial
from types import ModuleType
from typing import TYPE_CHECKING, Any

from kcache.clients.frameworks.adapter import components
from kcache.clients.frameworks.jax import serialization
from kcache.clients.frameworks.jax.calls import adapter, private
from kcache.clients.patching import ThreadState, by_name
from kcache.ipc import run_state
from kcache.model.request import digest_of

if TYPE_CHECKING:
    from kcache.clients.frameworks.jax.compiles import Compile

_ARGUMENTS = ("backend", "computation", "devices", "compile_options", "host_callbacks")
_WRITE_SECONDS = 30


class _State(ThreadState):
    compile: "Compile | None" = None


_state = _State()


def install(jax: ModuleType) -> None:
    adapter.install(jax.__version__, _patch)


def _patch() -> None:
    compiler = private("compiler")
    serialization.install()

    @adapter.wrap(compiler, "compile_or_get_cached", *_ARGUMENTS, "executable_devices")
    def compile_or_get_cached(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        call = None
        with adapter.shielded():
            from kcache.clients.frameworks.jax.compiles import Compile

            if obstacle := _obstacle():
                adapter.stand_aside(obstacle)
                _report_data(by_name(original, args, kwargs)["computation"])
            else:
                call = Compile(by_name(original, args, kwargs))
        with _state.set(compile=call):
            executable = original(*args, **kwargs)
        with adapter.shielded():
            if call and not call.has_reached_xla:
                components().reporter.hit_in_own_folder(adapter.client)
        return executable

    @adapter.wrap(compiler, "_get_cache_key")
    def get_cache_key(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        key = original(*args, **kwargs)
        if _state.compile:
            _state.compile.key = key or ""
        return key

    @adapter.wrap(compiler, "_cache_read")
    def read_own_folder(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        with adapter.shielded():
            if _state.compile and not _state.compile.may_use_own_folder:
                return None, None
        return original(*args, **kwargs)

    @adapter.wrap(compiler, "backend_compile_and_load")
    def compile_and_load(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        call, run = _state.compile, partial(original, *args, **kwargs)
        with _state.set(compile=None):  # Python that XLA calls meanwhile may compile too
            return call.executable(run) if call else run()

    if adapter.has_a_shipped_folder:
        _let_every_process_write(compiler)


def _let_every_process_write(compiler: Any) -> None:
    """Have each process of `jax.distributed` fill the folder, and not only the first.

    The others have executables of their own. They take turns, since JAX writes its files in place.
    """

    @adapter.wrap(compiler, "_cache_write", "cache_key", "module_name", "executable", "backend")
    def write_own_folder(original: Any, /, *args: Any, **kwargs: Any) -> None:
        given = by_name(original, args, kwargs)
        key = given["cache_key"]
        with components().stores.own.lock(digest_of([("jax", key)]), _WRITE_SECONDS):
            original(*args, **kwargs)
            with adapter.shielded():
                if private("distributed").global_state.process_id and not given["host_callbacks"]:
                    made = (given["module_name"], given["executable"], given["backend"])
                    seconds = int(given["compile_time_secs"])
                    private("compilation_cache").put_executable_and_time(key, *made, seconds)


def _report_data(module: Any) -> None:
    """If folders are being recorded, tell `kcache run` that a module holds the program's arrays."""
    from kcache.clients.frameworks.jax import modules

    is_recording = run_state.FOLDERS in os.environ and run_state.paths_in(run_state.RECORDING)
    if is_recording and modules.Text(module).has_data:
        run_state.add_event("data", client=adapter.client)


def _obstacle() -> str:
    """Return why kcache must leave JAX alone, or ""."""
    if not private("config").enable_compilation_cache.value:
        return "the program has turned its compilation cache off"
    if private("distributed").global_state.num_processes > 1:
        # XLA's processes share out a compile's tuning, so those that miss wait for any that hit.
        return "processes of jax.distributed could hang unless all of them hit or all miss"
    return ""
